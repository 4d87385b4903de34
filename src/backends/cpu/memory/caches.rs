//! The processor's caches: their size, and asking for memory before it is needed.

use std::{fs, ops::Range, ptr, sync::LazyLock};

use super::grid::Grid;
pub(crate) use crate::memory::{CACHE_LINE, prefetch, prefetch_bytes};

/// One core reads memory half as fast again from so many places at once as from one.
pub const STREAMS: usize = 4;

/// How far ahead of each it is then best asked for.
pub const AHEAD_BYTES: usize = 512;

/// The prefetch distance in bytes for a product's weights. A core with 64-byte vectors keeps more reads in flight, and a Zen 5 gains a fifth from the longer distance.
#[inline(always)]
pub const fn weights_ahead(vector_bytes: usize) -> usize {
    if vector_bytes == CACHE_LINE { 4 * AHEAD_BYTES } else { AHEAD_BYTES }
}

/// Those of one core, or a size that few cores are below where the system does not tell.
pub fn second_level_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| level_bytes(2).unwrap_or(512 << 10));
    *BYTES
}

/// Those that a core shares, or a size that few processors are above.
pub fn last_level_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| level_bytes(3).unwrap_or(64 << 20));
    *BYTES
}

fn level_bytes(level: usize) -> Option<usize> {
    let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size"));
    Some(1024 * text.ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()?)
}

/// Memory that is needed next, as walks that tiles take on the side: one step for every four terms.
pub struct Prefetcher {
    start: *const u8,
    step: isize,
    /// From the start of a walk to that of the next one, and of the fourth after.
    offsets: [isize; 2],
    walks: Range<usize>,
    /// For the tiles of narrow factors: the walks between two steps of the second offset, and the distance
    /// between the four addresses that each step fetches.
    period: usize,
    spread: isize,
    /// If not 0, narrow tiles also fetch what lies this many bytes from their elements of `c`.
    pub beside: isize,
}

/// Four addresses to prefetch with each word of a tile's terms.
pub struct Walk {
    pub start: *const u8,
    pub step: isize,
    pub spread: isize,
}

impl Prefetcher {
    /// For [`Prefetcher::beside`]: the distance from `c` to the first input of its epilogue that lies alike, or 0.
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

    /// `grid` has a row for each term. It gives nothing unless its rows or its columns are dense.
    pub fn of(grid: Grid) -> Prefetcher {
        let ([rows, columns], size) = (grid.size(), grid.dtype().size());
        let Some(start) = grid.start().filter(|_| rows > 0 && columns > 0) else {
            return Prefetcher::none();
        };
        let [down, across] = grid.strides().map(|stride| stride * size as isize);
        let (offsets, walks) = match grid.strides() {
            [1, _] => ([across, 4 * across], columns),
            // Four walks for each line of a row.
            [_, 1] => (
                [down, CACHE_LINE as isize],
                4 * (start.addr() % CACHE_LINE + columns * size).div_ceil(CACHE_LINE),
            ),
            _ => return Prefetcher::none(),
        };
        Prefetcher { start, step: 4 * down, offsets, walks: 0..walks, ..Prefetcher::none() }
    }

    /// All of `values` in their order, while so many rows meet as many others in panels of so many terms.
    pub fn along<T>(values: &[T], rows: usize, terms: usize) -> Prefetcher {
        // Few rows have few tiles to spread the work over.
        let step = if rows < 48 { CACHE_LINE } else { CACHE_LINE / 2 };
        let walk = (terms / 4).max(1) * step;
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

    /// So many panels like the `first`, which lie so many bytes apart, for tiles of so many terms.
    pub fn of_panels(first: &[u8], [count, distance]: [usize; 2], terms: usize) -> Prefetcher {
        let step = first.len().div_ceil(terms);
        let offsets = [first.len() / 4, distance].map(|bytes| bytes as isize);
        Prefetcher {
            start: first.as_ptr(),
            step: step as isize,
            offsets,
            walks: 0..4 * count,
            ..Prefetcher::none()
        }
    }

    /// `count` panels of narrow factors like the `first`, which lie `distance` bytes apart. Each four of them
    /// are fetched side by side, during as many tiles as `strips`. A word has `terms_in_word` terms.
    pub fn of_narrow_panels(
        first: &[u8],
        [count, distance]: [usize; 2],
        [strips, terms_in_word]: [usize; 2],
    ) -> Prefetcher {
        let step = CACHE_LINE.div_ceil(strips);
        let offsets = [first.len() / strips, 4 * distance].map(|bytes| bytes as isize);
        Prefetcher {
            start: first.as_ptr(),
            step: (step * 4 / terms_in_word) as isize,
            offsets,
            walks: 0..strips * count.div_ceil(4),
            period: strips,
            spread: distance as isize,
            beside: 0,
        }
    }

    /// As [`Prefetcher::next_walk`], for a tile that takes a step with each word of this many terms. After the
    /// last walk, it stays at `idle`.
    #[inline(always)]
    pub fn next_narrow_walk(&mut self, terms_in_word: usize, idle: *const u8, walk: &mut Walk) {
        // Field by field, since a copy of the whole would wait for all stores of the tile before.
        (walk.start, walk.step, walk.spread) = (idle, 0, 0);
        if let Some(number) = self.walks.next() {
            let [within, outer] =
                [number as u32 % self.period as u32, number as u32 / self.period as u32];
            walk.start = self.start.wrapping_offset(
                within as isize * self.offsets[0] + outer as isize * self.offsets[1],
            );
            (walk.step, walk.spread) = (self.step * terms_in_word as isize / 4, self.spread);
        }
    }

    /// Where the next walk starts, and its step in bytes.
    #[inline(always)]
    pub fn next_walk(&mut self) -> Option<(*const u8, isize)> {
        let walk = self.walks.next()?;
        let offset = (walk % 4) as isize * self.offsets[0] + (walk / 4) as isize * self.offsets[1];
        Some((self.start.wrapping_offset(offset), self.step))
    }
}
