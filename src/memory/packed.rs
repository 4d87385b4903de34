use std::sync::OnceLock;

use super::HostBuffer;

/// Copies of a blob in the order in which the CPU's products read it.
///
/// There is room for two: a matrix, and its transpose for the backward pass.
#[derive(Default)]
pub(crate) struct PackedCopies([OnceLock<(PackedKey, HostBuffer)>; 2]);

/// Which elements a copy holds, and in panels of what width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedKey {
    pub offset: usize,
    pub size: [usize; 2],
    pub strides: [isize; 2],
    pub panel_width: usize,
    /// For the weights of a convolution: the extents and the strides of the taps, then the groups and
    /// a number for the method.
    pub window: [[isize; 2]; 3],
}

impl PackedCopies {
    /// The copy for `key`, made now if there is room and memory for it.
    pub fn get_or_pack(
        &self,
        key: PackedKey,
        mut pack: impl FnMut() -> Option<HostBuffer>,
    ) -> Option<&HostBuffer> {
        for slot in &self.0 {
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
