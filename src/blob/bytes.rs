//! Elements as the bytes of a file or a message, in the host's byte order.

use super::{Blob, View};
use crate::{
    base::{DType, Layout, Result, Shape, with_element},
    context::with_session,
    memory::Storage,
};

impl Blob {
    /// A blob on the host, whose bytes `fill` sets.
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
    /// Makes the host's copy current.
    #[cfg(feature = "io")]
    pub(crate) fn fetch(&self) -> Result<()> {
        self.reborrow().into_readable("reading").map(drop)
    }

    /// The elements must lie row-major and without gaps.
    pub(crate) fn into_bytes(self) -> Result<&'a [u8]> {
        with_element!(self.dtype, T => self.into_slice::<T>("reading").map(bytemuck::cast_slice))
    }
}
