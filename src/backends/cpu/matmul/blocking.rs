//! The sizes that a product is cut into.

use super::tile;
use crate::{
    backends::cpu::{
        memory::second_level_bytes,
        simd::{Isa, Real},
    },
    base::PANEL,
};

/// About so many terms of a sum are added in registers. A tile's rows of `a` then fit the first-level cache.
pub const DEPTH: usize = 256;

/// So many rows make up for packing `b` once more.
const LEAST_OWN_ROWS: usize = 96;

/// A product with few rows takes as long as loading `b` does.
pub fn cost<T>(rows: usize, columns: usize, terms: usize) -> usize {
    (columns * rows.max(4)).saturating_mul(terms + 8) / (64 / size_of::<T>())
}

/// Spreads the terms evenly, so that no slab is a sliver that pays a whole pass over `c`.
pub fn slab_depth(k: usize) -> usize {
    k.div_ceil(k.div_ceil(DEPTH + DEPTH / 8)).next_multiple_of(8)
}

/// Where few rows meet `b`, it `streams` past them and no slab of it need fit a cache.
pub fn block_width<T>(streams: bool) -> usize {
    // A packed slab fills half the second-level cache.
    let row_bytes = (second_level_bytes() / 2 / DEPTH / 256).clamp(2, 16) * 256;
    let bytes = if streams { 8192 } else { row_bytes };
    bytes / size_of::<T>()
}

/// What the blocks of a product must allow for.
#[derive(Clone, Copy)]
pub struct Needs {
    /// See [`block_width`].
    pub streams: bool,
    /// A thread keeps a block's sums in scratch.
    pub keeps_sums: bool,
    /// `a` is copied for each block that it meets.
    pub stages_a: bool,
    /// The factors are bf16 or bytes, and the terms count their words.
    pub is_narrow: bool,
}

/// The largest blocks that fit the caches and come out even among the threads.
pub fn block_size<T: Real>(
    isa: Isa,
    [m, n, k]: [usize; 3],
    planes: usize,
    threads: usize,
    Needs { streams, keeps_sums, stages_a, is_narrow }: Needs,
) -> [usize; 2] {
    // A little too wide costs less than another pass over `a`. A shallow slab has room for more.
    let max_width = block_width::<T>(streams) * 9 / 8;
    let panel = tile::panel_width::<T>(isa).max(PANEL * size_of::<f32>() / size_of::<T>());
    // The last level keeps up with one thread's tiles of 256 bits, and a slab there saves copies of `a`.
    let spills = stages_a
        && !keeps_sums
        && threads == 1
        && m >= 512
        && isa.tile_lanes::<u8>() == 32
        && second_level_bytes() <= 512 << 10;
    let max_width = max_width * if spills { 4 } else { (DEPTH / k.max(1)).clamp(1, 4) };
    let max_height = match keeps_sums {
        true if is_narrow => 384,
        true => 1020,
        false => usize::MAX,
    };
    let size = |[down, across]: [usize; 2]| {
        [m.div_ceil(down).next_multiple_of(tile::ROWS), n.div_ceil(across).next_multiple_of(panel)]
    };
    // A thread that has written whole rows finds them in its cache in the next element-wise pass.
    let bands = if planes == 1 && m >= threads * LEAST_OWN_ROWS { threads } else { 1 };
    let mut counts = [m.div_ceil(max_height).max(bands), n.div_ceil(max_width)];
    loop {
        let [height, width] = size(counts);
        let blocks = planes * m.div_ceil(height) * n.div_ceil(width);
        let can_split = [height > tile::ROWS, width > tile::widest_panel::<T>()];
        // Spare blocks let a thread that runs faster take more, and cost little while they are tall.
        let wants_spares = threads > 1 && height >= 320 && height * width >= 1 << 16;
        if wants_spares && blocks < 8 * threads {
            counts[0] += 1;
            continue;
        }
        if blocks.is_multiple_of(threads) || blocks >= 8 * threads || can_split == [false; 2] {
            return [height, width];
        }
        // Cutting the longer side leaves the threads the smaller factor to share.
        counts[usize::from(can_split[1] && (!can_split[0] || width > height))] += 1;
    }
}
