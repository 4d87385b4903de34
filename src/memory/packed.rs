use std::{any::Any, sync::OnceLock};

use super::{HostBuffer, Transfers};
use crate::base::{DType, Result};

/// Copies of a blob in the order in which the CPU's products read it.
#[derive(Default)]
pub(crate) struct PackedCopies {
    /// There is room for two: a matrix, and its transpose for the backward pass.
    slots: [OnceLock<(PackedKey, HostBuffer)>; 2],
    /// Present if the plain elements have been dropped.
    pub(super) only_copy: Option<Box<dyn Compressed>>,
}

/// A form of a blob's elements from which they can be had again.
pub(crate) trait Compressed: Any + Send + Sync {
    /// Sets all elements, in their stored order.
    fn decode(&self, dtype: DType, bytes: &mut [u8]) -> Result<()>;

    fn evict(&mut self, transfers: &Transfers) -> Result<()>;
}

/// Which elements a copy holds, and in panels of what width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedKey {
    pub offset: usize,
    pub size: [usize; 2],
    pub strides: [isize; 2],
    pub panel_width: usize,
    /// The dtype of the packed elements.
    pub dtype: DType,
    /// For the weights of a convolution: the extents and the strides of the taps, then the groups and
    /// a number for the method.
    pub window: [[isize; 2]; 3],
}

impl PackedCopies {
    pub(super) fn of_only_copy(copy: Box<dyn Compressed>) -> PackedCopies {
        PackedCopies { slots: Default::default(), only_copy: Some(copy) }
    }

    #[inline]
    pub fn only_copy(&self) -> Option<&dyn Compressed> {
        self.only_copy.as_deref()
    }

    /// The copy for `key`, made now if there is room and memory for it.
    pub fn get_or_pack(
        &self,
        key: PackedKey,
        mut pack: impl FnMut() -> Option<HostBuffer>,
    ) -> Option<&HostBuffer> {
        for slot in &self.slots {
            if slot.get().is_none() {
                // Another thread may win the slot meanwhile; the comparison below covers that.
                let _ = slot.set((key, pack()?));
            }
            if let Some((_, buffer)) = slot.get().filter(|(held, _)| *held == key) {
                return Some(buffer);
            }
        }
        None
    }
}
