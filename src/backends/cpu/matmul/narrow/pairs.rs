//! Rounds matrices to pairs of bf16, with AVX-512.
//!
//! Here a *line* is a row of `a` or a column of `b`, so each line runs along K. If K is contiguous in memory, a loaded
//! vector holds 16 words of one line. If neighbouring lines are contiguous instead, a vector holds one word from each
//! of 16 lines. When the destination needs the other arrangement, tiles of 16 x 16 words are transposed.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crate::{
    backends::cpu::{memory::Grid, simd::Isa},
    base::{DType, PANEL},
};

const LANES: usize = PANEL;

/// Writes each line as a row, padded with zeros to whole vectors. The rows lie `pitch` words apart. Returns false if
/// the processor, the dtype or the strides are not supported.
pub fn into_rows(isa: Isa, lines: Grid, rows: &mut [u32], pitch: usize) -> bool {
    let [count, k] = lines.size();
    assert!(pitch >= k.div_ceil(2).next_multiple_of(LANES) && rows.len() >= count * pitch);
    // SAFETY: there is room for each row.
    unsafe { convert::<false>(isa, lines, rows.as_mut_ptr(), pitch) }
}

/// Writes every 16 lines as one panel. Returns false if the processor, the dtype or the strides are not supported, or
/// if `panels` is too short.
pub fn into_panels(isa: Isa, lines: Grid, panels: &mut [u32]) -> bool {
    let [count, k] = lines.size();
    let panel_words = k.div_ceil(2) * PANEL;
    // SAFETY: there is room for each panel.
    panels.len() >= count.div_ceil(PANEL) * panel_words
        && unsafe { convert::<true>(isa, lines, panels.as_mut_ptr(), panel_words) }
}

/// # Safety
///
/// `to` must have room for all panels or rows, which lie `pitch` words apart.
unsafe fn convert<const PANELS: bool>(isa: Isa, lines: Grid, to: *mut u32, pitch: usize) -> bool {
    let is_dense = lines.has_dense_rows() || lines.t().has_dense_rows();
    // SAFETY: `isa.dot_units.bf16` shows that the processor has the instructions, the grid has the matched dtype, and
    // the caller vouches for `to`.
    unsafe {
        match lines.dtype() {
            _ if !isa.dot_units.bf16 || !is_dense => return false,
            DType::F32 => run::<f32, PANELS>(lines, to, pitch),
            DType::BF16 => run::<u16, PANELS>(lines, to, pitch),
            _ => return false,
        }
    }
    true
}

/// # Safety
///
/// As for [`convert`]. The grid must hold `T`s, with one stride of 1, and the processor must have these features.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
unsafe fn run<T, const PANELS: bool>(lines: Grid, to: *mut u32, pitch: usize) {
    let ([count, k], [down, across]) = (lines.size(), lines.strides());
    let (start, words) = (lines.address().cast_const().cast::<T>(), k.div_ceil(2));
    let at = |line: usize, k_index: usize| {
        start.wrapping_offset(line as isize * down + k_index as isize * across)
    };
    // The address at which a vector is stored. The vector holds one word of each line of a panel, or 16 words of one
    // row.
    let place = |line: usize, word: usize| match PANELS {
        true => to.wrapping_add(line / PANEL * pitch + word * PANEL).cast(),
        false => to.wrapping_add(line * pitch + word).cast(),
    };
    let zip = vector(const { zipping::<32>(0, LANES) });
    // With `is_whole`, the lengths are constants, so the loads need no masks.
    macro_rules! of_one_line {
        ($line:expr, $word:expr, $is_whole:expr) => {{
            let left = if $is_whole {
                2 * LANES
            } else if $line < count {
                k - 2 * $word
            } else {
                0
            };
            let first = at($line, 0).wrapping_add(2 * $word);
            join(first, left, first.wrapping_add(LANES), left.saturating_sub(LANES))
        }};
    }
    macro_rules! of_one_word {
        ($line:expr, $word:expr, $is_whole:expr) => {{
            let len = |k_index: usize| {
                if $is_whole {
                    LANES
                } else if k_index < k {
                    count - $line
                } else {
                    0
                }
            };
            let [even, odd] = [2 * $word, 2 * $word + 1];
            let pair = join(
                at(0, even).wrapping_add($line),
                len(even),
                at(0, odd).wrapping_add($line),
                len(odd),
            );
            _mm512_permutexvar_epi16(zip, pair)
        }};
    }
    macro_rules! transpose_tile {
        ($line:ident, $word:ident, |$index:ident, $is_whole:ident| $vector:expr, $is_inside:expr, $place:expr) => {
            let mut tile = [_mm512_setzero_si512(); LANES];
            if $line + LANES <= count && 2 * ($word + LANES) <= k {
                let $is_whole = true;
                for $index in 0..LANES {
                    tile[$index] = $vector;
                }
                let tile = transposed(tile);
                for $index in 0..LANES {
                    _mm512_storeu_si512($place, tile[$index]);
                }
                continue;
            }
            let $is_whole = false;
            for $index in 0..LANES {
                tile[$index] = $vector;
            }
            let tile = transposed(tile);
            for $index in (0..LANES).take_while(|$index| $is_inside) {
                _mm512_storeu_si512($place, tile[$index]);
            }
        };
    }
    // SAFETY: the masks keep all loads within the grid, and the caller vouches that `to` has room for all lines and
    // words.
    unsafe {
        match (lines.has_dense_rows(), PANELS) {
            (true, false) => {
                for line in 0..count {
                    let whole = k / (2 * LANES);
                    for word in (0..whole).map(|it| it * LANES) {
                        _mm512_storeu_si512(place(line, word), of_one_line!(line, word, true));
                    }
                    if whole * LANES < words {
                        _mm512_storeu_si512(
                            place(line, whole * LANES),
                            of_one_line!(line, whole * LANES, false),
                        );
                    }
                }
            }
            // Reading only a few contiguous rows at a time keeps the reads sequential.
            (false, true) => {
                for first in (0..words).step_by(4) {
                    for line in (0..count).step_by(LANES) {
                        if line + LANES <= count && 2 * (first + 4) <= k {
                            for word in (0..4).map(|it| first + it) {
                                _mm512_storeu_si512(
                                    place(line, word),
                                    of_one_word!(line, word, true),
                                );
                            }
                            continue;
                        }
                        for word in first..words.min(first + 4) {
                            _mm512_storeu_si512(place(line, word), of_one_word!(line, word, false));
                        }
                    }
                }
            }
            (true, true) => {
                for line in (0..count).step_by(LANES) {
                    for word in (0..words).step_by(LANES) {
                        transpose_tile!(
                            line,
                            word,
                            |index, is_whole| of_one_line!(line + index, word, is_whole),
                            word + index < words,
                            place(line, word + index)
                        );
                    }
                }
            }
            (false, false) => {
                for word in (0..words).step_by(LANES) {
                    for line in (0..count).step_by(LANES) {
                        transpose_tile!(
                            line,
                            word,
                            |index, is_whole| of_one_word!(line, word + index, is_whole),
                            line + index < count,
                            place(line + index, word)
                        );
                    }
                }
            }
        }
    }
}

/// Loads up to 16 elements from each of two addresses, as bf16. The remaining lanes are 0.
///
/// # Safety
///
/// Each pointer must be valid for its `len` elements, or for 16 if `len` is greater.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
unsafe fn join<T>(low: *const T, low_len: usize, high: *const T, high_len: usize) -> __m512i {
    let [low_mask, high_mask] =
        [low_len, high_len].map(|len| ((1u32 << len.min(LANES)) - 1) as u16);
    // SAFETY: the masks keep the loads within those elements. Both vector types are 64 plain bytes.
    unsafe {
        if size_of::<T>() == 4 {
            let (low, high) = (
                _mm512_maskz_loadu_ps(low_mask, low.cast()),
                _mm512_maskz_loadu_ps(high_mask, high.cast()),
            );
            return std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
        }
        let low = _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(low_mask, low.cast()));
        _mm512_inserti64x4::<1>(low, _mm256_maskz_loadu_epi16(high_mask, high.cast()))
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn transposed(mut tile: [__m512i; LANES]) -> [__m512i; LANES] {
    let indices = const { [zipping::<LANES>(0, LANES), zipping::<LANES>(LANES / 2, LANES)] };
    let [low, high] = [vector(indices[0].map(u32::from)), vector(indices[1].map(u32::from))];
    for _ in 0..LANES.ilog2() {
        let before = tile;
        for index in 0..LANES / 2 {
            let (a, b) = (before[index], before[index + LANES / 2]);
            tile[2 * index] = _mm512_permutex2var_epi32(a, low, b);
            tile[2 * index + 1] = _mm512_permutex2var_epi32(a, high, b);
        }
    }
    tile
}

#[inline]
#[target_feature(enable = "avx512f")]
fn vector<T: bytemuck::Pod, const N: usize>(lanes: [T; N]) -> __m512i {
    assert!(size_of_val(&lanes) == 64);
    // SAFETY: the lanes are 64 initialised bytes.
    unsafe { _mm512_loadu_si512(lanes.as_ptr().cast()) }
}

/// The indices that interleave two runs. One run starts at `first`, and the other `distance` later.
const fn zipping<const N: usize>(first: usize, distance: usize) -> [u16; N] {
    let (mut indices, mut at) = ([0; N], 0);
    while at < N {
        indices[at] = (first + at / 2 + at % 2 * distance) as u16;
        at += 1;
    }
    indices
}
