//! The inner loop of a full tile, for AVX2 and AVX-512.
//!
//! It needs nearly all vector registers. From Rust source, the compiler's scheduling spills some of
//! them or not, as unrelated code changes, and a spill costs up to half the speed. It also adds a
//! third to the instructions, and each one counts where two threads share a core.
#![allow(unsafe_code)]

use std::arch::{asm, x86_64::*};

use super::terms::Terms;

/// Takes the zero and the class of the registers, those that hold a row of `b`, and the sums of each row.
macro_rules! full_tile {
    ($terms:ident, $($tile:tt)*) => {
        // Packed rows of `b` are reached by offsets alone.
        match (size_of::<T>(), !PACKS && $terms.b_stride * size_of::<T>() as isize == ROW_BYTES as isize) {
            (4, true) => full_tile!(@loop $terms, "s", true, $($tile)*),
            (4, false) => full_tile!(@loop $terms, "s", false, $($tile)*),
            (_, true) => full_tile!(@loop $terms, "d", true, $($tile)*),
            (_, false) => full_tile!(@loop $terms, "d", false, $($tile)*),
        }
    };
    (@loop $terms:ident, $precision:literal, $is_packed:literal, $zero:ident, $class:ident,
        [$($factor:ident at $offset:literal),*], $($row:literal: [$($sum:ident += $by:ident),*],)*) => {{
        $($(let mut $sum = $zero();)*)*
        // SAFETY: this reads `count` terms and may write their copy, for which the caller vouches.
        unsafe {
            asm!(
                ".p2align 5",
                "2:",
                "prefetcht0 [{ahead}]",
                "add {ahead}, {ahead_step}",
                ".irp term, 0, 1, 2, 3",
                $(concat!("vmovups {", stringify!($factor), "}, [{b} + {b_step} * \\term + ", $offset, "]"),)*
                $(
                    concat!("vbroadcasts", $precision, " {weight}, [", $row, " + {size} * \\term]"),
                    $(concat!("vfmadd231p", $precision, " {", stringify!($sum), "}, {weight}, {", stringify!($by), "}"),)*
                )*
                ".if {packs}",
                $(concat!("vmovups [{copy} + {row_bytes} * \\term + ", $offset, "], {", stringify!($factor), "}"),)*
                ".endif",
                ".ifeq {b_step}",
                "add {b}, {b_stride}",
                ".endif",
                ".endr",
                ".if {b_step}",
                "add {b}, 4 * {b_step}",
                ".endif",
                ".if {packs}",
                "add {copy}, 4 * {row_bytes}",
                ".endif",
                "add {upper}, 4 * {size}",
                "add {lower}, 4 * {size}",
                "cmp {upper}, {end}",
                "jne 2b",
                size = const size_of::<T>(),
                packs = const PACKS as u8,
                row_bytes = const ROW_BYTES,
                b_step = const if $is_packed { ROW_BYTES } else { 0 },
                upper = inout(reg) $terms.a => _,
                lower = inout(reg) $terms.a.wrapping_offset(3 * $terms.a_stride) => _,
                end = in(reg) $terms.a.wrapping_add($terms.count),
                stride = in(reg) $terms.a_stride * size_of::<T>() as isize,
                b = inout(reg) $terms.b => _,
                b_stride = in(reg) $terms.b_stride * size_of::<T>() as isize,
                copy = inout(reg) $terms.copy => _,
                ahead = inout(reg) $terms.ahead => _,
                ahead_step = in(reg) $terms.ahead_step,
                weight = out($class) _,
                $($factor = out($class) _,)*
                $($($sum = inout($class) $sum,)*)*
                options(nostack),
            );
        }
        [$([$($sum),*]),*]
    }};
}

/// The sums of six rows by two vectors of `f32` or `f64`, as bits.
///
/// # Safety
///
/// The processor must have AVX2 and FMA. `terms` must reach six rows of `a`, two vectors of `b` and,
/// if it `PACKS`, their copy. Their count must be a multiple of 4 other than 0.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub unsafe fn avx2<T, const PACKS: bool>(terms: Terms<T>) -> [[__m256; 2]; 6] {
    const ROW_BYTES: usize = 64;
    full_tile!(terms, _mm256_setzero_ps, ymm_reg, [b0 at 0, b1 at 32],
        "{upper}": [s00 += b0, s01 += b1],
        "{upper} + {stride}": [s10 += b0, s11 += b1],
        "{upper} + 2 * {stride}": [s20 += b0, s21 += b1],
        "{lower}": [s30 += b0, s31 += b1],
        "{lower} + {stride}": [s40 += b0, s41 += b1],
        "{lower} + 2 * {stride}": [s50 += b0, s51 += b1],
    )
}

/// # Safety
///
/// As for [`avx2`], with AVX-512F and four vectors.
#[inline]
#[target_feature(enable = "avx512f")]
pub unsafe fn avx512<T, const PACKS: bool>(terms: Terms<T>) -> [[__m512; 4]; 6] {
    const ROW_BYTES: usize = 256;
    full_tile!(terms, _mm512_setzero_ps, zmm_reg, [b0 at 0, b1 at 64, b2 at 128, b3 at 192],
        "{upper}": [s00 += b0, s01 += b1, s02 += b2, s03 += b3],
        "{upper} + {stride}": [s10 += b0, s11 += b1, s12 += b2, s13 += b3],
        "{upper} + 2 * {stride}": [s20 += b0, s21 += b1, s22 += b2, s23 += b3],
        "{lower}": [s30 += b0, s31 += b1, s32 += b2, s33 += b3],
        "{lower} + {stride}": [s40 += b0, s41 += b1, s42 += b2, s43 += b3],
        "{lower} + 2 * {stride}": [s50 += b0, s51 += b1, s52 += b2, s53 += b3],
    )
}
