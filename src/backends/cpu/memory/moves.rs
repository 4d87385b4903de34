//! The inner loops of strided copies.
#![allow(unsafe_code)]

use bytemuck::Pod;

use super::{
    caches::prefetch_bytes,
    grid::{Grid, GridMut},
};
use crate::{
    backends::cpu::simd::{Isa, vectorize_plainly},
    base::DType,
};

/// A copy between two grids of the same size and element width, with exclusive access to the target. `from` and `to`
/// each hold a start address and a row step in bytes.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// For a gather: the indices of the source rows to copy, and the source's row count. `None` copies all rows in
    /// order.
    picks: Option<(&'a [usize], usize)>,
    from: (*const u8, isize),
    to: (*mut u8, isize),
    count: usize,
    bytes: usize,
    width: usize,
}

impl<'a> Rows<'a> {
    /// `to` must have dense rows.
    #[inline]
    fn new(from: Grid, to: GridMut) -> Rows<'a> {
        let (to, width) = (to.into_view(), from.dtype().size());
        assert!(from.size() == to.size() && from.dtype() == to.dtype());
        assert!(to.has_dense_rows() && to.dtype() != DType::Bool);
        let place = |grid: Grid| {
            (
                grid.start().expect("the grid is in memory, not a counter"),
                grid.strides()[0] * width as isize,
            )
        };
        let ((start, step), [count, columns]) = (place(from), to.size());
        Rows {
            picks: None,
            from: (start, step),
            to: place(to),
            count,
            bytes: columns * width,
            width,
        }
    }

    #[inline(always)]
    fn starts(self) -> impl Iterator<Item = (*const u8, *mut u8)> {
        let Rows { picks, from, to, .. } = self;
        (0..self.count).map(move |row| {
            let source = picks.map_or(row, |(picks, count)| {
                assert!(picks[row] < count);
                picks[row]
            });
            (
                from.0.wrapping_offset(source as isize * from.1),
                to.0.wrapping_offset(row as isize * to.1),
            )
        })
    }

    /// Copies or fills each row with moves whose size is the largest supported power of two that fits the row. The last
    /// move overlaps the one before it.
    ///
    /// # Safety
    ///
    /// If `FILLS` is set, each source row must have at least one element. Otherwise the source rows must be contiguous.
    #[inline(always)]
    unsafe fn run<const FILLS: bool>(self) {
        // SAFETY: the caller vouches for the source, and each move size is at most the size of a row.
        unsafe {
            match self.bytes {
                0 => {}
                1 => self.run_by::<1, FILLS>(),
                2..4 => self.run_by::<2, FILLS>(),
                4..8 => self.run_by::<4, FILLS>(),
                8..16 => self.run_by::<8, FILLS>(),
                16..32 => self.run_by::<16, FILLS>(),
                32..128 => self.run_by::<32, FILLS>(),
                _ => self.run_by::<128, FILLS>(),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Rows::run`], with rows of at least `N` bytes.
    #[inline(always)]
    unsafe fn run_by<const N: usize, const FILLS: bool>(self) {
        let last = self.bytes - N;
        for (from, to) in self.starts() {
            // SAFETY: each move lies within its row.
            unsafe {
                let words = [if FILLS { repeated(from, self.width) } else { 0 }; 16];
                if FILLS && N == 128 && self.bytes >= 1024 && words[0] == words[0].rotate_left(8) {
                    to.write_bytes(words[0] as u8, self.bytes);
                    continue;
                }
                let put = |at: usize| {
                    let from = if FILLS { words.as_ptr().cast() } else { from.add(at) };
                    to.add(at).cast::<[u8; N]>().write(from.cast::<[u8; N]>().read())
                };
                put(0);
                if N >= 32 {
                    let mut at = N;
                    while at < last {
                        put(at);
                        at += N;
                    }
                }
                put(last);
            }
        }
    }
}

/// Reads an element of `width` bytes, and repeats it to fill a `u64`.
///
/// # Safety
///
/// `element` must point to an element of that width.
#[inline(always)]
unsafe fn repeated(element: *const u8, width: usize) -> u64 {
    // SAFETY: the caller vouches for the element.
    unsafe {
        match width {
            1 => u64::from(element.read()) * 0x0101_0101_0101_0101,
            2 => u64::from(element.cast::<u16>().read()) * 0x0001_0001_0001_0001,
            4 => u64::from(element.cast::<u32>().read()) * 0x0000_0001_0000_0001,
            _ => element.cast::<u64>().read(),
        }
    }
}

/// Copies between two grids whose rows are contiguous.
pub fn copy_rows(isa: Isa, from: Grid, to: GridMut) {
    assert!(from.has_dense_rows());
    copy_dense(isa, Rows::new(from, to));
}

/// Copies row `picks[i]` of `from` to row `i` of `to`. Both grids must have contiguous rows.
pub fn pick_rows(isa: Isa, from: Grid, picks: &[usize], to: GridMut) {
    assert!(from.has_dense_rows() && from.size()[1] == to.size()[1]);
    assert!(from.dtype() == to.view().dtype());
    // SAFETY: only bools are copied to bools.
    let (from, to) = (from.as_bits(), unsafe { to.into_bits() });
    let (mut rows, step) = (Rows::new(from.repeated(to.size()), to), from.strides()[0]);
    (rows.picks, rows.from.1) = (Some((picks, from.size()[0])), step * rows.width as isize);
    copy_dense(isa, rows);
}

fn copy_dense(isa: Isa, rows: Rows) {
    // SAFETY: the source is dense, and an output overlaps no input.
    unsafe {
        match rows.bytes {
            ..256 => vectorize_plainly!(isa, rows.run::<false>()),
            bytes => {
                // The hardware prefetcher cannot predict where a gathered row starts, so prefetch it.
                let mut ahead = rows.starts().skip(4).take_while(|_| rows.picks.is_some());
                for (from, to) in rows.starts() {
                    if let Some((later, _)) = ahead.next() {
                        prefetch_bytes(later, 256);
                    }
                    to.copy_from_nonoverlapping(from, bytes);
                }
            }
        }
    }
}

/// Fills each contiguous row of `to` with the first element of the matching row of `from`.
pub fn fill_rows(isa: Isa, from: Grid, to: GridMut) {
    let rows = Rows::new(from, to);
    // SAFETY: the grids have the same size, so if a row of `to` has elements, so has the matching row of `from`.
    vectorize_plainly!(isa, unsafe { rows.run::<true>() });
}

/// Copies element by element along the rows, for any strides.
pub fn copy_lines<W: Pod>(from: Grid, to: GridMut) {
    let to = to.into_view();
    assert!(from.size() == to.size() && from.dtype() == to.dtype());
    assert!(size_of::<W>() == to.dtype().size() && to.dtype() != DType::Bool);
    let [source, target] =
        [from, to].map(|it| it.start().expect("the grid is in memory, not a counter").cast::<W>());
    let ([rows, columns], [from, to]) = (to.size(), [from, to].map(Grid::strides));
    for row in 0..rows as isize {
        let (mut source, mut target) =
            (source.wrapping_offset(row * from[0]), target.wrapping_offset(row * to[0]));
        let mut next = || {
            // SAFETY: this is called once for each column, and `to` came as a `GridMut`.
            unsafe { target.write(source.read()) };
            (source, target) = (source.wrapping_offset(from[1]), target.wrapping_offset(to[1]));
        };
        (0..columns / 4).for_each(|_| (0..4).for_each(|_| next()));
        (0..columns % 4).for_each(|_| next());
    }
}

/// Copies with vector shuffles if `from` has long rows with a small stride. Returns whether it did the copy.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn copy_stepped(isa: Isa, from: Grid, to: GridMut) -> bool {
    #[cfg(target_arch = "x86_64")]
    if let Ok(step @ 2..=stepped::MOST) = usize::try_from(from.strides()[1])
        && isa.level.as_avx2().is_some()
        && let rows = Rows::new(from, to)
        && step * rows.width <= 16
        && rows.bytes > 32
    {
        // SAFETY: the condition above checks everything that `stepped::copy` requires.
        unsafe { stepped::copy(rows, step) };
        return true;
    }
    false
}

#[cfg(target_arch = "x86_64")]
mod stepped {
    use std::arch::{asm, x86_64::*};

    use super::Rows;
    use crate::backends::cpu::memory::prefetch;

    pub const MOST: usize = 8;

    /// For each element width and step, the shuffle masks that collect 16 bytes of elements from `step` vectors of 16
    /// bytes.
    static SHUFFLES: [[[[u8; 16]; MOST]; MOST + 1]; 4] = {
        let (mut all, mut index) = ([[[[0x80; 16]; MOST]; MOST + 1]; 4], 0);
        while index < 4 * MOST * 16 {
            let (power, step, byte) = (index / (MOST * 16), index / 16 % MOST + 1, index % 16);
            let source = (byte >> power << power) * step + byte % (1 << power);
            all[power][step][source / 16][byte] = (source % 16) as u8;
            index += 1;
        }
        all
    };

    /// # Safety
    ///
    /// The processor must have AVX2. The source's elements must be `step` elements apart, which must be at most 16
    /// bytes, and a row must have more than 32 bytes.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(rows: Rows, step: usize) {
        let shuffles = &SHUFFLES[rows.width.ilog2() as usize][step];
        // SAFETY: the caller vouches for AVX2, the step and the rows.
        unsafe {
            let in_order = |x| _mm256_castpd_si256(_mm256_permute4x64_pd::<0xd8>(x));
            let pair = |from: *const u8| [load_with_gaps(from), load_with_gaps(from.add(32))];
            match (step, rows.width) {
                (2, 4) => copy_by(rows, 2, |from| {
                    let [x, y] = pair(from).map(|it| _mm256_castsi256_ps(it));
                    in_order(_mm256_castps_pd(_mm256_shuffle_ps::<0x88>(x, y)))
                }),
                (2, 8) => copy_by(rows, 2, |from| {
                    let [x, y] = pair(from);
                    in_order(_mm256_castsi256_pd(_mm256_unpacklo_epi64(x, y)))
                }),
                (2, _) => copy_shuffled(rows, &shuffles[..2]),
                (3, _) => copy_shuffled(rows, &shuffles[..3]),
                _ => copy_shuffled(rows, &shuffles[..step]),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`copy`], where the step is the number of `shuffles`.
    #[inline(always)]
    unsafe fn copy_shuffled(rows: Rows, shuffles: &[[u8; 16]]) {
        let (step, mut masks) = (shuffles.len(), [bytemuck::Zeroable::zeroed(); MOST]);
        masks.iter_mut().zip(shuffles).for_each(|(mask, &half)| *mask = bytemuck::cast([half; 2]));
        // SAFETY: the caller vouches for the rows, and this loads no more than `copy_by` allows.
        unsafe {
            copy_by(
                rows,
                step,
                #[inline(always)]
                |from| {
                    let mut all = _mm256_setzero_si256();
                    for (part, &mask) in masks[..step].iter().enumerate() {
                        let low = from.add(16 * part);
                        let both = load_halves_with_gaps(low, low.add(16 * step));
                        all = _mm256_or_si256(all, _mm256_shuffle_epi8(both, mask));
                    }
                    all
                },
            )
        }
    }

    /// # Safety
    ///
    /// As for [`copy`]. `gather` may load `step` times 32 bytes, and returns the source elements among them.
    #[inline(always)]
    unsafe fn copy_by(rows: Rows, step: usize, gather: impl Fn(*const u8) -> __m256i) {
        // The last element is copied separately, so that the last vector's loads do not run past it.
        let end = rows.bytes - rows.width;
        for (from, to) in rows.starts() {
            // SAFETY: all that is loaded lies between the first and the last element of the row.
            unsafe {
                let mut at = 0;
                while at < end - 32 {
                    // The next tile's first cache lines arrive while this tile is computed.
                    prefetch(from.wrapping_add(at * step + 2048));
                    _mm256_storeu_si256(to.add(at).cast(), gather(from.add(at * step)));
                    at += 32;
                }
                _mm256_storeu_si256(to.add(end - 32).cast(), gather(from.add((end - 32) * step)));
                let last = super::repeated(from.add(end * step), rows.width);
                let (to, before) = (to.add(rows.bytes - 8).cast::<u64>(), 8 * (8 - rows.width));
                to.write_unaligned(to.read_unaligned() & ((1 << before) - 1) | last << before);
            }
        }
    }

    /// Loads 32 bytes, including the gaps between elements, which another view may be writing. A load in Rust would be
    /// a data race, whereas inline assembly counts as returning arbitrary bytes for the gaps.
    ///
    /// # Safety
    ///
    /// 32 bytes must be mapped at `from`.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load_with_gaps(from: *const u8) -> __m256i {
        let all;
        // SAFETY: the caller vouches that 32 bytes are mapped at `from`.
        unsafe {
            asm!(
                "vmovdqu {all}, [{from}]",
                all = out(ymm_reg) all, from = in(reg) from,
                options(pure, readonly, nostack, preserves_flags),
            )
        };
        all
    }

    /// # Safety
    ///
    /// As for [`load_with_gaps`], with 16 bytes at each of `low` and `high`.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load_halves_with_gaps(low: *const u8, high: *const u8) -> __m256i {
        let both;
        // SAFETY: the caller vouches that 16 bytes are mapped at each.
        unsafe {
            asm!(
                "vmovdqu {both:x}, [{low}]",
                "vinserti128 {both}, {both}, [{high}], 1",
                both = out(ymm_reg) both, low = in(reg) low, high = in(reg) high,
                options(pure, readonly, nostack, preserves_flags),
            )
        };
        both
    }
}
