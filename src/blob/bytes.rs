//! Access to elements as raw bytes in the host's byte order, for files and messages.

use super::{Blob, View};
use crate::{
    base::{DType, Layout, Result, Shape, with_element},
    context::with_session,
    memory::Storage,
};

impl Blob {
    /// Creates a blob on the host, and calls `fill` to write its bytes.
    pub(crate) fn from_bytes(
        shape: Shape,
        dtype: DType,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Blob> {
        let layout = Layout::dense(shape)?;
        let cache = with_session("allocating", |session| Ok(session.transfers.cache.clone()))?;
        Ok(Blob::holding(Storage::from_bytes(dtype, layout.len(), &cache, fill)?, dtype, layout))
    }
}

impl<'a> View<'a> {
    /// Downloads the elements if the host's copy is out of date.
    #[cfg(feature = "io")]
    pub(crate) fn fetch(&self) -> Result<()> {
        self.reborrow().into_readable("reading").map(drop)
    }

    /// Returns the elements as bytes. They must be contiguous and in row-major order.
    pub(crate) fn into_bytes(self) -> Result<&'a [u8]> {
        with_element!(self.dtype, T => self.into_slice::<T>("reading").map(bytemuck::cast_slice))
    }
}
