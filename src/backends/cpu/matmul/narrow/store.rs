//! Scales the sums of a tile, and adds them to `c`.
#![allow(unsafe_code)]

use std::slice;

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::kernels::{Sums, Tile};
use crate::{
    backends::cpu::{
        epilogue::Prefix,
        memory::prefetch,
        simd::{Vector, vectorize},
    },
    base::PANEL,
};

/// The elements of `c` for one tile, which become `alpha sums + beta c`.
///
/// An int8 sum first has its row's start added, and is then multiplied by the scales of its column and its row.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub start: *mut f32,
    pub stride: isize,
    pub columns: usize,
    /// `[alpha, beta]`
    pub scale: [f32; 2],
    /// Whether the elements are `i32`s. They then get no scales, and `beta` is 0 or 1.
    pub is_exact: bool,
    /// The prefix, for kernels that apply it. `corner` is the row and the column at which the tile starts in the
    /// prefix's operands.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub prefix: Prefix<'a, f32>,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub corner: [usize; 2],
    pub row_scales: *const f32,
    pub row_starts: *const i32,
    /// The first panel's scales. Each later panel's scales lie one panel further on.
    pub column_scales: *const u8,
}

impl Target<'_> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> *mut f32 {
        self.start.wrapping_offset(row as isize * self.stride)
    }

    /// Prefetches the memory that lies `offset` bytes from the target's elements.
    #[inline(always)]
    pub fn prefetch(&self, rows: usize, offset: isize) {
        for row in 0..rows {
            let start = self.row(row).wrapping_byte_offset(offset);
            (0..4).for_each(|line| prefetch(start.wrapping_add(line * PANEL)));
        }
    }

    /// Stores sums that are in memory. Each row of `sums` has room for `pitch` panels.
    ///
    /// # Safety
    ///
    /// The target must belong to the tile, as [`MicroKernel::run_tile`](super::MicroKernel::run_tile) describes.
    pub unsafe fn store<const BYTES: bool>(&self, tile: &Tile, sums: &Sums, pitch: usize) {
        let (rows, [alpha, beta]) =
            (sums.0.chunks(pitch).take(tile.size[0]).enumerate(), self.scale);
        // SAFETY: the caller vouches for each row, and with int8 for each start and scale.
        vectorize!(tile.isa, simd => unsafe {
            for (row, sums) in rows {
                let c = slice::from_raw_parts_mut(self.row(row), self.columns);
                let (start, scale) = if BYTES { (*self.row_starts.add(row), *self.row_scales.add(row)) } else { (0, 1.0) };
                if BYTES && self.is_exact {
                    for (c, &sum) in bytemuck::cast_slice_mut::<_, i32>(c).iter_mut().zip(sums.as_flattened()) {
                        *c = if beta == 0.0 { 0 } else { *c }.wrapping_add(sum + start);
                    }
                    continue;
                }
                for (panel, (c, sums)) in c.chunks_mut(PANEL).zip(sums).enumerate() {
                    let sums = i32x16::from_slice(simd, sums);
                    let product = if BYTES {
                        let scales = self.column_scales.add(panel * tile.panel_bytes).cast::<[f32; PANEL]>();
                        let factors = f32x16::from_slice(simd, &scales.read_unaligned()) * alpha;
                        (sums + start).to_float::<f32x16<_>>() * factors * scale
                    } else {
                        sums.bitcast::<f32x16<_>>() * alpha
                    };
                    match (c.len() == PANEL, beta == 0.0) {
                        (true, true) => product.store_slice(c),
                        (true, false) => (f32x16::from_slice(simd, c) * beta + product).store_slice(c),
                        (false, true) => product.store_partial(c),
                        (false, false) => (f32x16::from_partial(c, product) * beta + product).store_partial(c),
                    }
                }
            }
        })
    }
}
