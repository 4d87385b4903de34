use std::{any::Any, sync::OnceLock};

use super::{HostBuffer, Transfers};
use crate::base::{DType, Result};

/// Copies of a blob in the order in which the CPU's products read it.
#[derive(Default)]
pub(crate) struct PackedCopies {
    /// There is room for two: a matrix, and its transpose for the backward pass.
    slots: [OnceLock<(PackedKey, Parts)>; 2],
    /// Present if the plain elements have been dropped.
    pub(super) only_copy: Option<Box<dyn Compressed>>,
}

/// A form of a blob's elements from which they can be had again.
pub(crate) trait Compressed: Any + Send + Sync {
    /// Sets all elements, in their stored order.
    fn decode(&self, dtype: DType, bytes: &mut [u8]) -> Result<()>;

    fn evict(&mut self, transfers: &Transfers) -> Result<()>;
}

/// A transposed convolution packs the taps of each phase by themselves.
type Parts = Box<[OnceLock<HostBuffer>]>;

/// Which elements a copy holds, and in panels of what width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedKey {
    pub offset: usize,
    pub size: [usize; 2],
    pub strides: [isize; 2],
    pub panel_width: usize,
    /// The dtype of the packed elements.
    pub dtype: DType,
    /// For the weights of a convolution: the extents and the strides of the taps, the steps between those of a
    /// phase, and then the groups and a number for the method.
    pub window: [[isize; 2]; 4],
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
        pack: impl FnOnce() -> Option<HostBuffer>,
    ) -> Option<&HostBuffer> {
        self.part_or_pack(key, [0, 1], pack)
    }

    /// The same, for one part of a copy that has up to `count`.
    pub fn part_or_pack(
        &self,
        key: PackedKey,
        [index, count]: [usize; 2],
        pack: impl FnOnce() -> Option<HostBuffer>,
    ) -> Option<&HostBuffer> {
        for slot in &self.slots {
            let (held, parts) =
                slot.get_or_init(|| (key, (0..count).map(|_| OnceLock::new()).collect()));
            if *held == key {
                // Packing may wait for helpers, so it holds no lock. Another thread may be quicker.
                return parts[index]
                    .get()
                    .or_else(|| pack().map(|it| parts[index].get_or_init(|| it)));
            }
        }
        None
    }
}
