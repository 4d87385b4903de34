//! Rounds matrices to pairs of bf16, with AVX-512.
//!
//! A matrix has *lines*, which are the rows of `a` or the columns of `b`, and terms along each. Where its terms are
//! neighbours in memory, a vector of words comes from one line. Where its lines are, a vector has one word of
//! each of 16 lines. A destination that needs the other kind gets squares of 16 vectors transposed.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crate::{
    backends::cpu::{memory::Grid, simd::Isa},
    base::{DType, PANEL},
};

const LANES: usize = PANEL;

/// Writes each line as a row of `pitch` words, which is padded with zeros to whole vectors. Returns whether it could.
pub fn into_rows(isa: Isa, lines: Grid, rows: &mut [u32], pitch: usize) -> bool {
    let [count, terms] = lines.size();
    assert!(pitch >= terms.div_ceil(2).next_multiple_of(LANES) && rows.len() >= count * pitch);
    // SAFETY: there is room for each row.
    unsafe { convert::<false>(isa, lines, rows.as_mut_ptr(), pitch) }
}

/// Writes each 16 lines as a panel. Returns whether it could.
pub fn into_panels(isa: Isa, lines: Grid, panels: &mut [u32]) -> bool {
    let [count, terms] = lines.size();
    let panel_words = terms.div_ceil(2) * PANEL;
    // SAFETY: there is room for each panel.
    panels.len() >= count.div_ceil(PANEL) * panel_words
        && unsafe { convert::<true>(isa, lines, panels.as_mut_ptr(), panel_words) }
}

/// # Safety
///
/// `to` must have room for all panels or rows, which lie `pitch` words apart.
unsafe fn convert<const PANELS: bool>(isa: Isa, lines: Grid, to: *mut u32, pitch: usize) -> bool {
    let is_dense = lines.has_dense_rows() || lines.t().has_dense_rows();
    // SAFETY: the flag shows the instructions, the grid has this dtype, and the caller vouches for `to`.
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
    let ([count, terms], [down, across]) = (lines.size(), lines.strides());
    let (start, words) = (lines.address().cast_const().cast::<T>(), terms.div_ceil(2));
    let at = |line: usize, term: usize| {
        start.wrapping_offset(line as isize * down + term as isize * across)
    };
    // Where a vector is stored. It holds one word of each line of a panel, or 16 words of one row.
    let place = |line: usize, word: usize| match PANELS {
        true => to.wrapping_add(line / PANEL * pitch + word * PANEL).cast(),
        false => to.wrapping_add(line * pitch + word).cast(),
    };
    let zip = vector(const { zipping::<32>(0, LANES) });
    // Each vector is made by code without masks if it `is_whole`.
    macro_rules! of_one_line {
        ($line:expr, $word:expr, $is_whole:expr) => {{
            let left = if $is_whole {
                2 * LANES
            } else if $line < count {
                terms - 2 * $word
            } else {
                0
            };
            let first = at($line, 0).wrapping_add(2 * $word);
            join(first, left, first.wrapping_add(LANES), left.saturating_sub(LANES))
        }};
    }
    macro_rules! of_one_word {
        ($line:expr, $word:expr, $is_whole:expr) => {{
            let len = |term: usize| {
                if $is_whole {
                    LANES
                } else if term < terms {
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
    macro_rules! square {
        ($line:ident, $word:ident, |$index:ident, $is_whole:ident| $vector:expr, $is_inside:expr, $place:expr) => {
            let mut square = [_mm512_setzero_si512(); LANES];
            if $line + LANES <= count && 2 * ($word + LANES) <= terms {
                let $is_whole = true;
                for $index in 0..LANES {
                    square[$index] = $vector;
                }
                let square = transposed(square);
                for $index in 0..LANES {
                    _mm512_storeu_si512($place, square[$index]);
                }
                continue;
            }
            let $is_whole = false;
            for $index in 0..LANES {
                square[$index] = $vector;
            }
            let square = transposed(square);
            for $index in (0..LANES).take_while(|$index| $is_inside) {
                _mm512_storeu_si512($place, square[$index]);
            }
        };
    }
    // SAFETY: the masks keep all loads within the grid, and the caller vouches for the places of its lines and words.
    unsafe {
        match (lines.has_dense_rows(), PANELS) {
            (true, false) => {
                for line in 0..count {
                    let whole = terms / (2 * LANES);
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
            // Few rows of memory at a time keep the reads sequential.
            (false, true) => {
                for first in (0..words).step_by(4) {
                    for line in (0..count).step_by(LANES) {
                        if line + LANES <= count && 2 * (first + 4) <= terms {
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
                        square!(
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
                        square!(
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

/// Up to 16 elements from each of two places, as bf16. The others are 0.
///
/// # Safety
///
/// Each pointer must reach its `len` elements, or 16 of them.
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
fn transposed(mut square: [__m512i; LANES]) -> [__m512i; LANES] {
    let indices = const { [zipping::<LANES>(0, LANES), zipping::<LANES>(LANES / 2, LANES)] };
    let [low, high] = [vector(indices[0].map(u32::from)), vector(indices[1].map(u32::from))];
    for _ in 0..LANES.ilog2() {
        let before = square;
        for index in 0..LANES / 2 {
            let (a, b) = (before[index], before[index + LANES / 2]);
            square[2 * index] = _mm512_permutex2var_epi32(a, low, b);
            square[2 * index + 1] = _mm512_permutex2var_epi32(a, high, b);
        }
    }
    square
}

#[inline]
#[target_feature(enable = "avx512f")]
fn vector<T: bytemuck::Pod, const N: usize>(lanes: [T; N]) -> __m512i {
    assert!(size_of_val(&lanes) == 64);
    // SAFETY: the lanes are 64 initialised bytes.
    unsafe { _mm512_loadu_si512(lanes.as_ptr().cast()) }
}

/// The indices that take turns between two runs. The first starts at `first`, and the second `distance` later.
const fn zipping<const N: usize>(first: usize, distance: usize) -> [u16; N] {
    let (mut indices, mut at) = ([0; N], 0);
    while at < N {
        indices[at] = (first + at / 2 + at % 2 * distance) as u16;
        at += 1;
    }
    indices
}
