//! The sizes of the processor's caches, and software prefetching for the matmul micro-kernels.

use std::{fs, ops::Range, ptr, sync::LazyLock};

use super::grid::Grid;
pub(crate) use crate::memory::{CACHE_LINE, prefetch, prefetch_bytes};

/// The number of memory streams to read at once. One core reads 1.5 times as fast from this many streams as from one.
pub const STREAMS: usize = 4;

/// The best prefetch distance in bytes for each of those streams.
pub const AHEAD_BYTES: usize = 512;

/// The prefetch distance in bytes for a matmul's weights. A core with 64-byte vectors keeps more reads in flight, and a
/// Zen 5 gains a fifth from the longer distance.
#[inline(always)]
pub const fn weights_ahead(vector_bytes: usize) -> usize {
    if vector_bytes == CACHE_LINE { 4 * AHEAD_BYTES } else { AHEAD_BYTES }
}

/// The size of one core's L2 cache in bytes. If the system does not report it, this is a size that few cores fall
/// below.
pub fn second_level_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| level_bytes(2).unwrap_or(512 << 10));
    *BYTES
}

/// The size of the L3 cache that a core shares, in bytes. If the system does not report it, this is a size that few
/// processors exceed.
pub fn last_level_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| level_bytes(3).unwrap_or(64 << 20));
    *BYTES
}

fn level_bytes(level: usize) -> Option<usize> {
    let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size"));
    Some(1024 * text.ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()?)
}

/// Describes the memory that a matmul needs next, divided into *walks*. Each tile prefetches along one walk while it
/// computes, advancing one step for every four iterations along K.
pub struct Prefetcher {
    start: *const u8,
    step: isize,
    /// The byte offsets from the start of a walk to the start of the next walk, and to the start of the walk `period`
    /// later.
    offsets: [isize; 2],
    walks: Range<usize>,
    /// For bf16 and int8 tiles: `period` is the number of walks after which the second offset applies, and `spread` is
    /// the distance between the four addresses that each step prefetches.
    period: usize,
    spread: isize,
    /// If not 0, bf16 and int8 tiles also prefetch the memory this many bytes away from their elements of `c`.
    pub beside: isize,
}

/// Four addresses, `spread` bytes apart, that a bf16 or int8 tile prefetches for each 32-bit word along K.
pub struct Walk {
    pub start: *const u8,
    pub step: isize,
    pub spread: isize,
}

impl Prefetcher {
    /// The value for [`Prefetcher::beside`]: the byte distance from `c` to the first epilogue input with the same dtype
    /// and strides, or 0 if there is none.
    pub fn distance_to<'g>(c: Grid, mut inputs: impl Iterator<Item = Grid<'g>>) -> isize {
        let alike = inputs.find(|it| (it.dtype(), it.strides()) == (c.dtype(), c.strides()));
        alike.map_or(0, |it| it.address().addr().wrapping_sub(c.address().addr()).cast_signed())
    }

    #[inline]
    pub fn none() -> Prefetcher {
        Prefetcher {
            start: ptr::null(),
            step: 0,
            offsets: [0; 2],
            walks: 0..0,
            period: 4,
            spread: 0,
            beside: 0,
        }
    }

    /// Prefetches `grid`, whose rows run along K. Prefetches nothing unless its rows or its columns are contiguous.
    pub fn of(grid: Grid) -> Prefetcher {
        let ([rows, columns], size) = (grid.size(), grid.dtype().size());
        let Some(start) = grid.start().filter(|_| rows > 0 && columns > 0) else {
            return Prefetcher::none();
        };
        let [down, across] = grid.strides().map(|stride| stride * size as isize);
        let (offsets, walks) = match grid.strides() {
            [1, _] => ([across, 4 * across], columns),
            // Four walks for each cache line of a row.
            [_, 1] => (
                [down, CACHE_LINE as isize],
                4 * (start.addr() % CACHE_LINE + columns * size).div_ceil(CACHE_LINE),
            ),
            _ => return Prefetcher::none(),
        };
        Prefetcher { start, step: 4 * down, offsets, walks: 0..walks, ..Prefetcher::none() }
    }

    /// Prefetches all of `values` in order, while `rows` rows are multiplied by equally large panels of this `depth`.
    pub fn along<T>(values: &[T], rows: usize, depth: usize) -> Prefetcher {
        // With few rows there are few tiles to spread the prefetches over, so each step is longer.
        let step = if rows < 48 { CACHE_LINE } else { CACHE_LINE / 2 };
        let walk = (depth / 4).max(1) * step;
        let (offsets, walks) =
            ([1, 4].map(|walks| (walks * walk) as isize), size_of_val(values).div_ceil(walk));
        Prefetcher {
            start: values.as_ptr().cast(),
            step: step as isize,
            offsets,
            walks: 0..walks,
            ..Prefetcher::none()
        }
    }

    /// Prefetches `count` panels of the size of `first`, which lie `distance` bytes apart, from tiles of this `depth`.
    pub fn of_panels(first: &[u8], [count, distance]: [usize; 2], depth: usize) -> Prefetcher {
        let step = first.len().div_ceil(depth);
        let offsets = [first.len() / 4, distance].map(|bytes| bytes as isize);
        Prefetcher {
            start: first.as_ptr(),
            step: step as isize,
            offsets,
            walks: 0..4 * count,
            ..Prefetcher::none()
        }
    }

    /// Prefetches `count` bf16 or int8 panels of the size of `first`, which lie `distance` bytes apart. Each group of
    /// four panels is fetched side by side, spread over `strips` tiles. A 32-bit word holds `values_per_word`
    /// consecutive values along K.
    pub fn of_narrow_panels(
        first: &[u8],
        [count, distance]: [usize; 2],
        [strips, values_per_word]: [usize; 2],
    ) -> Prefetcher {
        let step = CACHE_LINE.div_ceil(strips);
        let offsets = [first.len() / strips, 4 * distance].map(|bytes| bytes as isize);
        Prefetcher {
            start: first.as_ptr(),
            step: (step * 4 / values_per_word) as isize,
            offsets,
            walks: 0..strips * count.div_ceil(4),
            period: strips,
            spread: distance as isize,
            beside: 0,
        }
    }

    /// Like [`Prefetcher::next_walk`], for a tile that takes one step for each word of `values_per_word` values. After
    /// the last walk, `walk` stays at the address `idle`.
    #[inline(always)]
    pub fn next_narrow_walk(&mut self, values_per_word: usize, idle: *const u8, walk: &mut Walk) {
        // Set the fields one by one, since copying a whole `Walk` would wait for all stores of the previous tile.
        (walk.start, walk.step, walk.spread) = (idle, 0, 0);
        if let Some(number) = self.walks.next() {
            let [within, outer] =
                [number as u32 % self.period as u32, number as u32 / self.period as u32];
            walk.start = self.start.wrapping_offset(
                within as isize * self.offsets[0] + outer as isize * self.offsets[1],
            );
            (walk.step, walk.spread) = (self.step * values_per_word as isize / 4, self.spread);
        }
    }

    /// Returns the start of the next walk and its step in bytes, or `None` after the last walk.
    #[inline(always)]
    pub fn next_walk(&mut self) -> Option<(*const u8, isize)> {
        let walk = self.walks.next()?;
        let offset = (walk % 4) as isize * self.offsets[0] + (walk / 4) as isize * self.offsets[1];
        Some((self.start.wrapping_offset(offset), self.step))
    }
}
