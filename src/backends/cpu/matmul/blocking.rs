//! Block sizes and the cost estimate of a matrix product.

use super::tile;
use crate::{
    backends::cpu::{
        memory::second_level_bytes,
        simd::{Isa, Real},
    },
    base::PANEL,
};

/// The nominal depth of a K block, which is accumulated in registers. At this depth, a tile's rows of `a` fit the L1
/// cache.
pub const DEPTH: usize = 256;

/// The fewest rows for which it pays a thread to pack its own copy of `b`.
const LEAST_OWN_ROWS: usize = 96;

/// Estimates the work of a product. With few rows, a product takes as long as loading `b` does.
pub fn cost<T>(rows: usize, columns: usize, k: usize) -> usize {
    columns.saturating_mul(rows.max(4)).saturating_mul(k + 8) / (64 / size_of::<T>())
}

/// Splits K into nearly equal K blocks. A very shallow last block would still cost a whole pass over `c`.
pub fn k_block_depth(k: usize) -> usize {
    k.div_ceil(k.div_ceil(DEPTH + DEPTH / 8)).next_multiple_of(8)
}

/// The number of columns in a block of the output. With few rows (`streams`), `b` is streamed from memory, so its K
/// blocks need not fit a cache.
pub fn block_width<T>(streams: bool) -> usize {
    // A packed K block fills half the L2 cache.
    let row_bytes = (second_level_bytes() / 2 / DEPTH / 256).clamp(2, 16) * 256;
    let bytes = if streams { 8192 } else { row_bytes };
    bytes / size_of::<T>()
}

/// The properties of a product that affect its block size.
#[derive(Clone, Copy)]
pub struct Needs {
    /// See [`block_width`].
    pub streams: bool,
    /// Whether a block is accumulated in scratch.
    pub keeps_sums: bool,
    /// Whether `a` is copied again for each block of columns.
    pub stages_a: bool,
    /// Whether the operands are bf16 or int8. K is then counted in 32-bit words.
    pub is_narrow: bool,
}

/// The largest block size that fits the caches and divides the work evenly among the threads.
pub fn block_size<T: Real>(
    isa: Isa,
    [m, n, k]: [usize; 3],
    planes: usize,
    threads: usize,
    Needs { streams, keeps_sums, stages_a, is_narrow }: Needs,
) -> [usize; 2] {
    // A slightly too wide block costs less than another pass over `a`. A shallow K block leaves room for more columns.
    let max_width = block_width::<T>(streams) * 9 / 8;
    let panel = tile::panel_width::<T>(isa).max(PANEL * size_of::<f32>() / size_of::<T>());
    // The last-level cache keeps up with a single thread's 256-bit tiles. Letting the K block spill into that cache
    // makes the blocks wider, so `a` is copied less often.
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
        // Extra blocks let a faster thread take more of the work, and cost little as long as the blocks stay tall.
        let wants_spares = threads > 1 && height >= 320 && height * width >= 1 << 16;
        if wants_spares && blocks < 8 * threads {
            counts[0] += 1;
            continue;
        }
        if blocks.is_multiple_of(threads) || blocks >= 8 * threads || can_split == [false; 2] {
            return [height, width];
        }
        // Split the longer side, so that the operand that the threads share is the smaller one.
        counts[usize::from(can_split[1] && (!can_split[0] || width > height))] += 1;
    }
}
