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
    /// The elements must lie row-major and without gaps.
    pub(crate) fn into_bytes(self) -> Result<&'a [u8]> {
        with_element!(self.dtype, T => self.into_slice::<T>("reading").map(bytemuck::cast_slice))
    }
}

#[cfg(feature = "mpi")]
impl<'a> super::ViewMut<'a> {
    /// The elements must lie row-major and without gaps. Only the bytes of other elements of the
    /// same dtype may be stored, since a `bool` has no others than 0 and 1.
    #[allow(unsafe_code)]
    pub(crate) fn into_mut_bytes(self) -> Result<&'a mut [u8]> {
        with_element!(self.dtype, T => {
            let elements = self.into_mut_slice::<T>("staging")?;
            // SAFETY: these are the same bytes, an element has no padding, and the caller stores valid ones.
            Ok(unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) })
        })
    }
}
