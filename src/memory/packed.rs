//! Copies of a blob's weights that are pre-packed into panels for the CPU's matmul and convolution kernels.

use std::{any::Any, sync::OnceLock};

use super::{HostBuffer, Transfers};
use crate::base::{DType, Result};

/// Copies of a blob, packed in the order in which the CPU's matmul kernels read it.
#[derive(Default)]
pub(crate) struct PackedCopies {
    /// There is room for two copies: a matrix, and its transpose for the backward pass.
    slots: [OnceLock<(PackedKey, Parts)>; 2],
    /// The compressed copy, if the blob's plain elements have been dropped.
    pub(super) only_copy: Option<Box<dyn Compressed>>,
}

/// A compressed representation from which a blob's elements can be decoded.
pub(crate) trait Compressed: Any + Send + Sync {
    /// Decodes all elements into `bytes`, in the blob's storage order.
    fn decode(&self, dtype: DType, bytes: &mut [u8]) -> Result<()>;

    fn evict(&mut self, transfers: &Transfers) -> Result<()>;
}

/// The parts of one packed copy. There is usually one, but a transposed convolution packs the filter taps of each
/// stride phase separately.
type Parts = Box<[OnceLock<HostBuffer>]>;

/// Identifies a packed copy: which elements it holds, and how they are packed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedKey {
    pub offset: usize,
    pub size: [usize; 2],
    pub strides: [isize; 2],
    pub panel_width: usize,
    /// The dtype of the packed elements.
    pub dtype: DType,
    /// For the weights of a convolution, four pairs: the filter's height and width, the strides of those two axes, the
    /// steps between the taps of one stride phase, and finally the group count and a number for the algorithm.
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

    /// Returns the copy for `key`, and calls `pack` to make it on first use. Returns `None` if both slots hold other
    /// keys, or if there is no memory for the copy.
    pub fn get_or_pack(
        &self,
        key: PackedKey,
        pack: impl FnOnce() -> Option<HostBuffer>,
    ) -> Option<&HostBuffer> {
        self.part_or_pack(key, [0, 1], pack)
    }

    /// Like [`PackedCopies::get_or_pack`], for part `index` of a copy that has up to `count` parts.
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
                // Packing may wait for helper threads, so it runs without a lock. If another thread finishes first,
                // that thread's copy is used.
                return parts[index]
                    .get()
                    .or_else(|| pack().map(|it| parts[index].get_or_init(|| it)));
            }
        }
        None
    }
}
