//! The micro-kernels for bf16 and int8 operands, and the choice among them.
//!
//! | operands | sums | instruction | tile |
//! |---|---|---|---|
//! | bf16 by bf16 | `f32` | AMX's `tdpbf16ps` | 32 x 32 |
//! | | | `vdpbf16ps` | 6 x 64 |
//! | `i8` by `u8` | `i32` | AMX's `tdpbsud` | 32 x 32 |
//! | | | `vpdpbusd` | 6 x 64 |
//! | | | the best of `integers::dots`: VNNI on 256 bits, AVX2, `sdot` or 16-bit products | 32 x 16 |
#![allow(unsafe_code)]

use std::slice;

use fearless_simd::prelude::*;

#[cfg(target_arch = "x86_64")]
use super::{amx, avx512};
use super::{operand_dtype, store::Target};
use crate::{
    backends::cpu::{
        matmul::integers::dots::{self, Dots, DotsTask},
        memory::{Walk, prefetch},
        simd::Isa,
    },
    base::{DType, Encoding, GROUP, PANEL, codes},
};

#[derive(Clone, Copy)]
pub struct MicroKernel {
    pub isa: Isa,
    /// How `b` is packed. This also determines the types of the operands and of the sums.
    pub encoding: Encoding,
    /// The most rows and panels of a tile.
    pub tile: [usize; 2],
    /// The offset that the bytes of `b` have when the kernel multiplies them. It is 0 for kernels that remove the
    /// stored offset as they load.
    pub offset: i32,
    /// Whether the kernel applies the target's prefix. The prefix's operands must then cover the tile.
    pub applies_prefix: bool,
    /// Computes one tile, using the `Sums` as scratch.
    ///
    /// # Safety
    ///
    /// The tile must have at least one row and one panel, and at most the counts in `tile`. Its pointers must be valid
    /// for all of them. It must have at least one word along K, and for int8 a multiple of eight words. The target must
    /// have the same rows, its columns must end in the last panel, and nothing else may access it. For int8, the target
    /// must also point to a start and a scale for each row, and to a scale for each column.
    pub run_tile: unsafe fn(&Tile, &Target, &mut Sums),
}

/// The operands of one tile. Distances are in bytes.
pub struct Tile {
    pub isa: Isa,
    pub a: *const u8,
    pub a_stride: isize,
    pub b: *const u8,
    pub panel_bytes: usize,
    /// The number of rows and the number of panels.
    pub size: [usize; 2],
    pub words: usize,
    pub ahead: Walk,
}

/// The sums of the largest tile, as `i32`s or as the bits of `f32`s.
#[repr(align(64))]
pub struct Sums(pub [[i32; PANEL]; 64]);

impl Sums {
    pub const ZEROS: Sums = Sums([[0; PANEL]; 64]);
}

#[inline]
pub fn has_fast_bf16(isa: Isa) -> bool {
    #[cfg(target_arch = "x86_64")]
    if isa.dot_units.amx {
        return amx::is_usable();
    }
    isa.dot_units.bf16_is_fast
}

impl MicroKernel {
    /// The best micro-kernel for an output of this dtype. `BF16` requires [`has_fast_bf16`].
    #[inline]
    pub fn best(isa: Isa, encoding: Encoding, output: DType) -> MicroKernel {
        #[cfg(target_arch = "x86_64")]
        {
            let amx = (isa.dot_units.amx && amx::is_usable()).then(|| amx::kernel(isa, encoding));
            if let Some(kernel) = amx.or_else(|| avx512::kernel(isa, encoding)) {
                return kernel;
            }
        }
        assert!(encoding == Encoding::I8, "this processor has no bf16 dot-product instructions");
        MicroKernel::portable(isa, output == DType::I32)
    }

    /// An exact kernel also takes -128 in `a`. On AVX2 that needs other instructions, and so another offset.
    pub(super) fn portable(isa: Isa, is_exact: bool) -> MicroKernel {
        let (encoding, mut offset) = (Encoding::I8, 0);
        run_dots(isa, is_exact, &mut offset);
        MicroKernel {
            isa,
            encoding,
            tile: [32, 1],
            offset,
            applies_prefix: false,
            run_tile: if is_exact { run_portably::<true> } else { run_portably::<false> },
        }
    }

    #[inline(always)]
    pub fn values_in_word(self) -> usize {
        4 / operand_dtype(self.encoding).size()
    }
}

/// The offset of a kernel that takes the bytes of `b` as they are stored.
#[cfg(target_arch = "x86_64")]
pub const UNSIGNED: i32 = codes::OFFSET as i32;

fn run_dots(isa: Isa, is_exact: bool, task: impl DotsTask) {
    if is_exact { dots::run_exactly(isa, task) } else { dots::run(isa, task) }
}

/// # Safety
///
/// As for [`MicroKernel::run_tile`].
unsafe fn run_portably<const IS_EXACT: bool>(tile: &Tile, target: &Target, sums: &mut Sums) {
    run_dots(tile.isa, IS_EXACT, Portably(tile, sums));
    // SAFETY: the caller vouches for the target.
    unsafe { target.store::<true>(tile, sums, 1) }
}

/// Only [`run_portably`] constructs this type, so the tile is valid.
struct Portably<'a>(&'a Tile, &'a mut Sums);

impl DotsTask for Portably<'_> {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, dots: D) {
        const WORDS: usize = GROUP / 4;
        let (Portably(tile, sums), simd, lanes) = (self, dots.simd(), S::i32s::LEN);
        let flip = if D::TAKES_SIGNED { i32::from_ne_bytes([codes::OFFSET as u8; 4]) } else { 0 };
        let sums = &mut sums.0[..tile.size[0]];
        sums.fill([0; PANEL]);
        // SAFETY: the tile has one panel of `tile.words` words along K.
        let panel = unsafe { slice::from_raw_parts(tile.b, tile.words * 4 * PANEL) };
        for (group, lines) in panel.chunks_exact(GROUP * PANEL).enumerate() {
            (0..WORDS).for_each(|line| {
                prefetch(lines.as_ptr().wrapping_add((2 * WORDS + line) * 4 * PANEL))
            });
            for first in (0..PANEL).step_by(lanes) {
                let mut codes = [S::i32s::splat(simd, 0); WORDS];
                for (word, codes) in codes.iter_mut().enumerate() {
                    let bytes = &lines[4 * (word * PANEL + first)..][..4 * lanes];
                    *codes = S::u8s::from_slice(simd, bytes).bitcast::<S::i32s>() ^ flip;
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let start = tile.a.wrapping_offset(row as isize * tile.a_stride);
                    // SAFETY: the tile has this row, with as many words as the panel.
                    let activations =
                        unsafe { start.cast::<[i32; WORDS]>().add(group).read_unaligned() };
                    let sums = &mut sums[first..][..lanes];
                    (S::i32s::from_slice(simd, sums) + dots.add(8, 0, &codes, &activations))
                        .store_slice(sums);
                }
            }
        }
    }
}
