//! The inner loop of a full AVX2 tile.
//!
//! It needs 15 of the 16 vector registers. From Rust source, the compiler's scheduling spills some
//! of them or not, as unrelated code changes, and a spill costs up to half the speed.
#![allow(unsafe_code)]

use std::arch::{asm, x86_64::*};

use super::terms::Terms;

/// A term's row of `b` is at `$b`. The other pieces of code come after each term and after four.
macro_rules! full_tile {
    ($terms:ident, $b:literal, $after_one:expr, $after_four:literal) => {
        match size_of::<T>() {
            4 => full_tile!($terms, $b, $after_one, $after_four; 4, "vbroadcastss", "vfmadd231ps"),
            _ => full_tile!($terms, $b, $after_one, $after_four; 8, "vbroadcastsd", "vfmadd231pd"),
        }
    };
    ($terms:ident, $b:literal, $after_one:expr, $after_four:literal; $size:literal, $broadcast:literal, $fma:literal) => {
        full_tile!($terms, $b, $after_one, $after_four; $size, $broadcast, $fma;
            "{upper}" "s0" "s1" s0 s1, "{upper} + {stride}" "s2" "s3" s2 s3,
            "{upper} + 2 * {stride}" "s4" "s5" s4 s5, "{lower}" "s6" "s7" s6 s7,
            "{lower} + {stride}" "s8" "s9" s8 s9, "{lower} + 2 * {stride}" "s10" "s11" s10 s11)
    };
    ($terms:ident, $b:literal, $after_one:expr, $after_four:literal; $size:literal, $broadcast:literal, $fma:literal;
        $($row:literal $left_name:literal $right_name:literal $left:ident $right:ident),*) => {{
        $(let (mut $left, mut $right) = (_mm256_setzero_ps(), _mm256_setzero_ps());)*
        // SAFETY: this reads `count` terms and may write their copy, for which the caller vouches.
        unsafe {
            asm!(
                ".p2align 5 /* {copy} */",
                "2:",
                "prefetcht0 [{ahead}]",
                "add {ahead}, {ahead_step}",
                ".irp term, 0, 1, 2, 3",
                concat!("vmovups {b0}, [", $b, "]"),
                concat!("vmovups {b1}, [", $b, " + 32]"),
                $(
                    concat!($broadcast, " {weight}, [", $row, " + \\term * ", $size, "]"),
                    concat!($fma, " {", $left_name, "}, {weight}, {b0}"),
                    concat!($fma, " {", $right_name, "}, {weight}, {b1}"),
                )*
                $after_one,
                ".endr",
                $after_four,
                concat!("add {upper}, 4 * ", $size),
                concat!("add {lower}, 4 * ", $size),
                "cmp {upper}, {end}",
                "jne 2b",
                upper = inout(reg) $terms.a => _,
                lower = inout(reg) $terms.a.wrapping_offset(3 * $terms.a_stride) => _,
                end = in(reg) $terms.a.wrapping_add($terms.count),
                stride = in(reg) $terms.a_stride * $size,
                b = inout(reg) $terms.b => _,
                b_stride = in(reg) $terms.b_stride * $size,
                copy = inout(reg) $terms.copy => _,
                ahead = inout(reg) $terms.ahead => _,
                ahead_step = in(reg) $terms.ahead_step,
                b0 = out(ymm_reg) _,
                b1 = out(ymm_reg) _,
                weight = out(ymm_reg) _,
                $($left = inout(ymm_reg) $left, $right = inout(ymm_reg) $right,)*
                options(nostack),
            );
        }
        [$([$left, $right]),*]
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
pub unsafe fn accumulate<T, const PACKS: bool>(terms: Terms<T>) -> [[__m256; 2]; 6] {
    if PACKS {
        full_tile!(
            terms,
            "{b}",
            concat!(
                "vmovups [{copy} + 64 * \\term], {b0}\n",
                "vmovups [{copy} + 64 * \\term + 32], {b1}\n",
                "add {b}, {b_stride}"
            ),
            "add {copy}, 4 * 64"
        )
    } else if terms.b_stride * size_of::<T>() as isize == 64 {
        // Every instruction counts where two threads share a core.
        full_tile!(terms, "{b} + 64 * \\term", "", "lea {b}, [{b} + 4 * {b_stride}]")
    } else {
        full_tile!(terms, "{b}", "add {b}, {b_stride}", "")
    }
}
