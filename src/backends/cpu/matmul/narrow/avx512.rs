//! The AVX-512 micro-kernels for bf16 (`vdpbf16ps`) and int8 (`vpdpbusd`), with tiles of up to six rows by four panels.
//!
//! The loop needs 29 of the 32 registers, so it is written in assembly, like the loop of the `f32` micro-kernel.
#![allow(unsafe_code)]

use std::arch::{asm, x86_64::*};

use super::{
    kernels::{MicroKernel, Sums, Tile, UNSIGNED},
    store::Target,
};
use crate::{
    backends::cpu::{matmul::registers::Place, simd::Isa},
    base::{Encoding, PANEL},
};

#[inline]
pub fn kernel(isa: Isa, encoding: Encoding) -> Option<MicroKernel> {
    let (has_it, run_tile): (_, unsafe fn(&Tile, &Target, &mut Sums)) = match encoding {
        Encoding::I8 => (isa.dot_units.vnni, run_tile::<true>),
        _ => (isa.dot_units.bf16, run_tile::<false>),
    };
    (has_it && isa.avx512f.is_some()).then_some(MicroKernel {
        isa,
        encoding,
        tile: [6, 4],
        offset: UNSIGNED,
        applies_prefix: true,
        run_tile,
    })
}

/// # Safety
///
/// As for [`MicroKernel::run_tile`]. The processor must have the instruction.
unsafe fn run_tile<const BYTES: bool>(tile: &Tile, target: &Target, _: &mut Sums) {
    macro_rules! table {
        ($($rows:literal)*) => {
            [$([sum::<BYTES, $rows, 1>, sum::<BYTES, $rows, 2>, sum::<BYTES, $rows, 3>, sum::<BYTES, $rows, 4>]),*]
        };
    }
    type Row = [unsafe fn(&Tile, &Target); 4];
    let table: &[Row; 6] = const { &table!(1 2 3 4 5 6) };
    // SAFETY: the caller vouches for the tile, and the chosen function is the one for the tile's size.
    unsafe { table[tile.size[0] - 1][tile.size[1] - 1](tile, target) }
}

/// # Safety
///
/// As for [`run_tile`], with a tile of `ROWS` rows and `PANELS` panels.
#[target_feature(enable = "avx512f")]
unsafe fn sum<const BYTES: bool, const ROWS: usize, const PANELS: usize>(
    tile: &Tile,
    target: &Target,
) {
    /// Takes the address of each panel's line, then for each row its address and the registers of its sums.
    macro_rules! tile {
        ([$($line:literal: $b:literal),*] $($row:literal at $a:literal: [$($panel:literal: $sum:literal in $register:tt),*])*) => {{
            let mut sums = [[_mm512_setzero_si512(); 4]; 6];
            asm!(
                $($(concat!("vpxord zmm", $sum, ", zmm", $sum, ", zmm", $sum),)*)*
                ".p2align 5",
                "2:",
                $(
                    concat!(".if {panels} > ", $line),
                    concat!("vmovups zmm", $line, ", [", $b, "]"),
                    concat!("prefetcht0 [", $b, " + 512]"),
                    ".endif",
                )*
                "prefetcht1 [{ahead}]",
                "prefetcht1 [{ahead} + {spread}]",
                "prefetcht1 [{ahead} + 2 * {spread}]",
                "prefetcht1 [{ahead} + {three_spreads}]",
                $(
                    concat!(".if {rows} > ", $row),
                    concat!("vpbroadcastd zmm4, dword ptr [", $a, "]"),
                    $(
                        concat!(".if {panels} > ", $panel),
                        ".if {bytes}",
                        concat!("vpdpbusd zmm", $sum, ", zmm", $panel, ", zmm4"),
                        ".else",
                        concat!("vdpbf16ps zmm", $sum, ", zmm", $panel, ", zmm4"),
                        ".endif",
                        ".endif",
                    )*
                    ".endif",
                )*
                "add {b}, 64",
                "add {ahead}, {step}",
                "add {upper}, 4",
                "add {lower}, 4",
                "dec {words}",
                "jnz 2b",
                bytes = const BYTES as u8,
                rows = const ROWS,
                panels = const PANELS,
                upper = inout(reg) tile.a => _,
                lower = inout(reg) tile.a.wrapping_offset(3 * tile.a_stride) => _,
                stride = in(reg) tile.a_stride,
                b = inout(reg) tile.b => _,
                panel = in(reg) tile.panel_bytes,
                three_panels = in(reg) 3 * tile.panel_bytes,
                words = inout(reg) tile.words => _,
                ahead = inout(reg) tile.ahead.start => _,
                step = in(reg) tile.ahead.step,
                spread = in(reg) tile.ahead.spread,
                three_spreads = in(reg) 3 * tile.ahead.spread,
                out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _, out("zmm4") _,
                $($(out($register) sums[$row][$panel],)*)*
                options(nostack, readonly),
            );
            store::<BYTES, ROWS, PANELS>(tile, target, sums);
        }};
    }
    // SAFETY: this reads the tile's words and writes its target. The caller vouches for both and for the instruction.
    unsafe {
        tile!(
            [0: "{b}", 1: "{b} + {panel}", 2: "{b} + 2 * {panel}", 3: "{b} + {three_panels}"]
            0 at "{upper}": [0: 8 in "zmm8", 1: 9 in "zmm9", 2: 10 in "zmm10", 3: 11 in "zmm11"]
            1 at "{upper} + {stride}": [0: 12 in "zmm12", 1: 13 in "zmm13", 2: 14 in "zmm14", 3: 15 in "zmm15"]
            2 at "{upper} + 2 * {stride}": [0: 16 in "zmm16", 1: 17 in "zmm17", 2: 18 in "zmm18", 3: 19 in "zmm19"]
            3 at "{lower}": [0: 20 in "zmm20", 1: 21 in "zmm21", 2: 22 in "zmm22", 3: 23 in "zmm23"]
            4 at "{lower} + {stride}": [0: 24 in "zmm24", 1: 25 in "zmm25", 2: 26 in "zmm26", 3: 27 in "zmm27"]
            5 at "{lower} + 2 * {stride}": [0: 28 in "zmm28", 1: 29 in "zmm29", 2: 30 in "zmm30", 3: 31 in "zmm31"]
        );
    }
}

/// As [`Target::store`], for sums that are still in their registers. It also applies the epilogue's prefix.
///
/// # Safety
///
/// As for [`sum`].
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]
unsafe fn store<const BYTES: bool, const ROWS: usize, const PANELS: usize>(
    tile: &Tile,
    target: &Target,
    sums: [[__m512i; 4]; 6],
) {
    let (&Target { start, stride, corner, scale: [alpha, beta], .. }, last_len) =
        (target, target.columns - (PANELS - 1) * PANEL);
    // SAFETY: the caller vouches for AVX-512F, for the tile's elements of `c` and of the prefix's operands, and with
    // int8 for the row starts and the scales.
    unsafe {
        let (unit, mut values) =
            (tile.isa.avx512f.unwrap_unchecked(), [[_mm512_setzero_ps(); PANELS]; ROWS]);
        if BYTES && target.is_exact {
            for row in 0..ROWS {
                let offset = _mm512_set1_epi32(*target.row_starts.add(row));
                for panel in 0..PANELS {
                    let c = start.offset(row as isize * stride).add(panel * PANEL).cast::<i32>();
                    let mask = if panel + 1 == PANELS {
                        ((1u32 << last_len) - 1) as u16
                    } else {
                        u16::MAX
                    };
                    let old = _mm512_maskz_loadu_epi32(if beta == 0.0 { 0 } else { mask }, c);
                    _mm512_mask_storeu_epi32(
                        c,
                        mask,
                        _mm512_add_epi32(_mm512_add_epi32(sums[row][panel], offset), old),
                    );
                }
            }
            return;
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                values[row][panel] = if BYTES {
                    let sums = _mm512_add_epi32(
                        sums[row][panel],
                        _mm512_set1_epi32(*target.row_starts.add(row)),
                    );
                    let scales =
                        _mm512_loadu_ps(target.column_scales.add(panel * tile.panel_bytes).cast());
                    let scaled = _mm512_mul_ps(
                        _mm512_cvtepi32_ps(sums),
                        _mm512_mul_ps(scales, _mm512_set1_ps(alpha)),
                    );
                    _mm512_mul_ps(scaled, _mm512_set1_ps(*target.row_scales.add(row)))
                } else {
                    _mm512_mul_ps(_mm512_castsi512_ps(sums[row][panel]), _mm512_set1_ps(alpha))
                };
            }
        }
        Place { start, stride, corner, rows: ROWS, last_len }.store(
            unit,
            values,
            beta,
            &target.prefix,
        );
    }
}
