//! The argsort of one line of keys.

use bytemuck::cast_slice_mut;

use super::{
    keys::ascend,
    radix::{self, Entry},
};
use crate::backends::cpu::{
    Cpu,
    simd::{Integer, Isa},
};

/// Whether a key and its position fit in one word.
fn is_packed(width: usize, len: usize) -> bool {
    width <= 4 && u32::try_from(len).is_ok()
}

/// The number of `u64` words of scratch that [`positions`] needs for `len` keys of `width` bytes.
pub fn room(width: usize, len: usize) -> usize {
    len.saturating_mul(if is_packed(width, len) { 2 } else { 4 })
}

/// Writes the positions that sort `keys` to the start of `room`, and returns them. Returns `None` if the keys are
/// already in ascending order. It uses several threads if `cpu` is given.
pub fn positions<'a, K: Integer>(
    isa: Isa,
    cpu: Option<&Cpu>,
    keys: &[K],
    room: &'a mut [u64],
) -> Option<&'a mut [u64]> {
    let len = keys.len();
    if ascend(isa, keys) {
        return None;
    }
    if const { K::BITS <= 16 } && len >= 32 * size_of::<K>() {
        let (sorted, spare) = room[..2 * len].split_at_mut(len);
        let all = keys.iter().map(|key| key.bits()).zip(0..);
        if K::BITS == 8 {
            by_byte(
                all.clone().map(|(key, _)| key as u8),
                all.map(|(key, at)| (key as u8, at)),
                sorted,
            );
        } else {
            // The key's high byte is packed with the position, for the second pass.
            by_byte(
                all.clone().map(|(key, _)| key as u8),
                all.clone().map(|(key, at)| (key as u8, at << 8 | key >> 8)),
                spare,
            );
            by_byte(
                all.map(|(key, _)| (key >> 8) as u8),
                spare.iter().map(|&it| (it as u8, it >> 8)),
                sorted,
            );
        }
    } else if is_packed(size_of::<K>(), len) {
        let (entries, spare) = room[..2 * len].split_at_mut(len);
        for ((entry, key), position) in entries.iter_mut().zip(keys).zip(0..) {
            *entry = key.bits() << 32 | position;
        }
        radix::sort(cpu, entries, spare, 32);
        entries.iter_mut().for_each(|entry| *entry &= u64::from(u32::MAX));
    } else {
        let (entries, spare) = cast_slice_mut::<_, Entry>(&mut room[..4 * len]).split_at_mut(len);
        for ((entry, key), position) in entries.iter_mut().zip(keys).zip(0..) {
            *entry = [key.bits(), position];
        }
        radix::sort(cpu, entries, spare, 0);
        (0..len).for_each(|index| room[index] = room[2 * index + 1]);
    }
    Some(&mut room[..len])
}

/// A stable counting sort of `items` by their byte. `bytes` must yield the same bytes as `items`, in any order.
#[inline(always)]
fn by_byte(
    bytes: impl Iterator<Item = u8>,
    items: impl Iterator<Item = (u8, u64)>,
    sorted: &mut [u64],
) {
    let mut next = [0usize; 256];
    bytes.for_each(|byte| next[usize::from(byte)] += 1);
    next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    for (byte, item) in items {
        let place = &mut next[usize::from(byte)];
        sorted[*place] = item;
        *place += 1;
    }
}
