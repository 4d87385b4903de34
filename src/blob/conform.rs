//! Reshapes operands, using a temporary copy if the strides cannot express the new shape.

use super::{Blob, View, ViewMut, launch::copy};
use crate::{
    base::{Result, Shape},
    context::Session,
};

impl<'a> View<'a> {
    /// Reshapes this view to `shape`, which has as many elements. If the strides cannot express it, the view is first
    /// copied into `spare`.
    #[inline]
    pub(crate) fn conform(
        self,
        session: &Session,
        shape: &Shape,
        spare: &'a mut Option<Blob>,
    ) -> Result<View<'a>> {
        if self.shape() == shape {
            return Ok(self);
        }
        match self.try_reshape(shape) {
            Some(view) => Ok(view),
            None => spare.insert(self.copied(session)?).reshape(shape),
        }
    }

    pub(crate) fn copied(&self, session: &Session) -> Result<Blob> {
        let mut blob = Blob::unwritten(self.shape().clone(), self.dtype)?;
        copy(session, self, &mut blob.view_mut())?;
        Ok(blob)
    }
}

impl ViewMut<'_> {
    /// Calls `work` to write this view reshaped to `shape`, which has as many elements. If the strides cannot express
    /// it, `work` writes a temporary blob, which is then copied back.
    #[inline]
    pub(crate) fn conform(
        &mut self,
        session: &Session,
        shape: &Shape,
        work: impl FnOnce(&mut ViewMut) -> Result<()>,
    ) -> Result<()> {
        if let Some(mut reshaped) = self.try_reshape(shape) {
            return work(&mut reshaped);
        }
        let mut spare = self.view().copied(session)?;
        work(&mut spare.view_mut().reshape(shape)?)?;
        copy(session, &spare.view(), self)
    }
}
