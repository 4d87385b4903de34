//! The inner loop of a full tile, in assembly, for AVX2 and AVX-512.
//!
//! The loop needs nearly all vector registers. When it is compiled from Rust, unrelated changes decide whether some of
//! them are spilled, and a spill costs up to half the speed. The compiler also emits a third more instructions, which
//! matters when two threads share a core.
#![allow(unsafe_code)]

use std::arch::{asm, x86_64::*};

use super::operands::TileOperands;

/// Takes the operands, the function that gives a zero vector, the register class, the registers that hold a row of `b`,
/// and the address and the accumulators of each row of `a`.
macro_rules! full_tile {
    ($operands:ident, $($tile:tt)*) => {
        // Packed rows of `b` are addressed with constant offsets.
        match (size_of::<T>(), !PACKS && $operands.b_stride * size_of::<T>() as isize == ROW_BYTES as isize) {
            (4, true) => full_tile!(@loop $operands, "s", true, $($tile)*),
            (4, false) => full_tile!(@loop $operands, "s", false, $($tile)*),
            (_, true) => full_tile!(@loop $operands, "d", true, $($tile)*),
            (_, false) => full_tile!(@loop $operands, "d", false, $($tile)*),
        }
    };
    (@loop $operands:ident, $precision:literal, $is_packed:literal, $zero:ident, $class:ident,
        [$($b_vector:ident at $offset:literal),*], $($row:literal: [$($sum:ident += $by:ident),*],)*) => {{
        $($(let mut $sum = $zero();)*)*
        // SAFETY: this reads `count` columns of `a` and rows of `b`, and may write the copy of `b`. The caller vouches
        // for all three.
        unsafe {
            asm!(
                ".p2align 5",
                "2:",
                "prefetcht0 [{ahead}]",
                "add {ahead}, {ahead_step}",
                ".irp k, 0, 1, 2, 3",
                $(concat!("vmovups {", stringify!($b_vector), "}, [{b} + {b_step} * \\k + ", $offset, "]"),)*
                $(
                    concat!("vbroadcasts", $precision, " {weight}, [", $row, " + {size} * \\k]"),
                    $(concat!("vfmadd231p", $precision, " {", stringify!($sum), "}, {weight}, {", stringify!($by), "}"),)*
                )*
                ".if {packs}",
                $(concat!("vmovups [{copy} + {row_bytes} * \\k + ", $offset, "], {", stringify!($b_vector), "}"),)*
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
                upper = inout(reg) $operands.a => _,
                lower = inout(reg) $operands.a.wrapping_offset(3 * $operands.a_stride) => _,
                end = in(reg) $operands.a.wrapping_add($operands.count),
                stride = in(reg) $operands.a_stride * size_of::<T>() as isize,
                b = inout(reg) $operands.b => _,
                b_stride = in(reg) $operands.b_stride * size_of::<T>() as isize,
                copy = inout(reg) $operands.copy => _,
                ahead = inout(reg) $operands.ahead => _,
                ahead_step = in(reg) $operands.ahead_step,
                weight = out($class) _,
                $($b_vector = out($class) _,)*
                $($($sum = inout($class) $sum,)*)*
                options(nostack),
            );
        }
        [$([$($sum),*]),*]
    }};
}

/// Accumulates six rows by two vectors of `f32` or `f64`, and returns the bits of the sums.
///
/// # Safety
///
/// The processor must have AVX2 and FMA. `operands` must be valid for six rows of `a`, two vectors in each row of `b`
/// and, with `PACKS`, the copy of those vectors. `operands.count` must be a nonzero multiple of 4.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub unsafe fn avx2<T, const PACKS: bool>(operands: TileOperands<T>) -> [[__m256; 2]; 6] {
    const ROW_BYTES: usize = 64;
    full_tile!(operands, _mm256_setzero_ps, ymm_reg, [b0 at 0, b1 at 32],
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
pub unsafe fn avx512<T, const PACKS: bool>(operands: TileOperands<T>) -> [[__m512; 4]; 6] {
    const ROW_BYTES: usize = 256;
    full_tile!(operands, _mm512_setzero_ps, zmm_reg, [b0 at 0, b1 at 64, b2 at 128, b3 at 192],
        "{upper}": [s00 += b0, s01 += b1, s02 += b2, s03 += b3],
        "{upper} + {stride}": [s10 += b0, s11 += b1, s12 += b2, s13 += b3],
        "{upper} + 2 * {stride}": [s20 += b0, s21 += b1, s22 += b2, s23 += b3],
        "{lower}": [s30 += b0, s31 += b1, s32 += b2, s33 += b3],
        "{lower} + {stride}": [s40 += b0, s41 += b1, s42 += b2, s43 += b3],
        "{lower} + 2 * {stride}": [s50 += b0, s51 += b1, s52 += b2, s53 += b3],
    )
}
