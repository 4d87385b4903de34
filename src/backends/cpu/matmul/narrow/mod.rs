//! Matrix products with bf16 and int8 ("narrow") operands.
//!
//! Both types pack neighbouring values along K into 32-bit words, two or four to a word, and one instruction adds the
//! dot product of two words to a lane's sum. So both use the same operand layout: `a` as rows of words (`left`), and
//! `b` as the panels of `base/encoding.rs` (`pack`). Only the micro-kernel differs (`kernels`).
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
mod kernels;
mod left;
mod pack;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod store;
#[cfg(test)]
mod tests;

pub use bytes::RoundedImages;
pub use kernels::{MicroKernel, has_fast_bf16};
use kernels::{Sums, Tile};
use left::MAX_WORDS;
pub use left::{Left, MAX_ROWS, reserve};
pub use pack::pack_panels;
use store::Target;

use super::encoded::Encoded;
use crate::{
    backends::cpu::{
        epilogue::Prefix,
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, Walk, pieces},
        simd::Isa,
    },
    base::{DType, Encoding, PANEL},
};

/// How many rows of `a` are rounded at once. This is a multiple of every micro-kernel's tile height.
pub const BAND: usize = 96;

/// Computes `c = alpha a b + beta c` and then applies the prefix. `c` has dense rows of `f32` or `i32`. With `i32`, the
/// operands are int8 without scales, `alpha` is 1, `beta` is 0 or 1, and there is no prefix.
pub fn multiply(
    isa: Isa,
    [alpha, beta]: [f32; 2],
    prefix: &Prefix,
    a: Grid,
    b: Encoded,
    mut c: GridMut,
    prefetcher: &mut Prefetcher,
) {
    let ([m, k], mut scratch) = (a.size(), Scratch::new(Purpose::Narrow));
    let kernel = MicroKernel::best(isa, b.encoding, c.view().dtype());
    for k_range in pieces(k, MAX_WORDS * kernel.values_in_word()) {
        let scale = [alpha, if k_range.start == 0 { beta } else { 1.0 }];
        let b = b.k_block(k_range.clone(), k, 0..b.size()[1]);
        for rows in pieces(m, BAND) {
            let left =
                Left::new(kernel, a.rows(rows.clone()).columns(k_range.clone()), &mut scratch);
            left.multiply(
                scale,
                &prefix.only_if(k_range.end == k).at([rows.start, 0]),
                b,
                c.rows(rows),
                prefetcher,
            );
        }
    }
}

/// A prefetcher that fetches `next` while `rows` rows are multiplied by panels of the same size as `next`.
pub fn prefetcher_of(isa: Isa, next: Encoded, rows: usize) -> Prefetcher {
    let kernel = MicroKernel::best(isa, next.encoding, DType::F32);
    Prefetcher::of_narrow_panels(
        next.panel(0),
        [next.size()[1].div_ceil(PANEL), next.panel_bytes()],
        [rows.div_ceil(kernel.tile[0]), kernel.values_in_word()],
    )
}

impl Left<'_> {
    /// As [`multiply`], for these rows.
    pub fn multiply(
        &self,
        scale: [f32; 2],
        prefix: &Prefix,
        b: Encoded,
        mut c: GridMut,
        prefetcher: &mut Prefetcher,
    ) {
        let in_registers = self.kernel.applies_prefix;
        self.run_tiles(
            scale,
            prefix.only_if(in_registers).checked(c.size()),
            b,
            c.reborrow(),
            prefetcher,
        );
        prefix.only_if(!in_registers).apply::<f32>(self.kernel.isa, c);
    }

    /// The prefix must have been checked against the size of `c`.
    fn run_tiles(
        &self,
        scale: [f32; 2],
        prefix: Prefix<f32>,
        b: Encoded,
        c: GridMut,
        prefetcher: &mut Prefetcher,
    ) {
        let (kernel, c, [m, n]) = (self.kernel, c.view(), c.size());
        let (values_in_word, [height, panels]) = (kernel.values_in_word(), kernel.tile);
        let (words, last_panel) = (self.rows.size()[1] / values_in_word, b.panel((n - 1) / PANEL));
        assert!(b.encoding == kernel.encoding && b.size()[1] == n && self.rows.size()[0] == m);
        assert!(words > 0 && last_panel.len() == words * size_of::<[u32; PANEL]>());
        let is_exact = c.has_rows_of::<i32>();
        assert!(is_exact || c.has_rows_of::<f32>());
        let (a_stride, c_stride) =
            (self.rows.strides()[0] * self.rows.dtype().size() as isize, c.strides()[0]);
        let (b_start, column_scales, panel_bytes) =
            (b.panel(0).as_ptr(), b.header(0).as_ptr(), b.panel_bytes());
        let target = Target {
            start: c.address().cast(),
            stride: c_stride,
            columns: 0,
            scale,
            is_exact,
            prefix,
            corner: [0; 2],
            row_scales: self.scales.as_ptr(),
            row_starts: self.starts.as_ptr(),
            column_scales,
        };
        let (mut sums, ahead) = (Sums::ZEROS, Walk { start: b_start, step: 0, spread: 0 });
        let (isa, a) = (kernel.isa, self.rows.address());
        let mut tile =
            Tile { isa, a, a_stride, b: b_start, panel_bytes, size: [0; 2], words, ahead };
        let mut own = target;
        for rows in strips(m, height) {
            tile.a = a.wrapping_offset(rows.start as isize * a_stride);
            own.row_scales = target.row_scales.wrapping_add(rows.start);
            own.row_starts = target.row_starts.wrapping_add(rows.start);
            let mut first = 0;
            while first < n {
                let skipped = first / PANEL * panel_bytes;
                (own.start, own.corner) =
                    (target.row(rows.start).wrapping_add(first), [rows.start, first]);
                (own.columns, own.column_scales) =
                    ((n - first).min(panels * PANEL), column_scales.wrapping_add(skipped));
                (tile.b, tile.size) =
                    (b_start.wrapping_add(skipped), [rows.len(), own.columns.div_ceil(PANEL)]);
                prefetcher.next_narrow_walk(values_in_word, tile.b, &mut tile.ahead);
                if words >= 16 {
                    own.prefetch(rows.len(), 0);
                }
                if prefetcher.beside != 0 {
                    own.prefetch(rows.len(), prefetcher.beside);
                }
                // SAFETY: the assertions above show that `a` has these rows and their scales, `b` these panels of
                // `words` words and their scales, and `c` these elements. `c` came as a `GridMut`, so access is
                // exclusive. `kernel` is for this processor, and the tile is no larger than `kernel.tile`.
                unsafe { (kernel.run_tile)(&tile, &own, &mut sums) };
                first += own.columns;
            }
        }
    }
}

/// Cuts the rows into strips of `height`. A last strip of one or two rows would stall on the latency of its own sums,
/// so it is evened out with the strip before it.
#[inline(always)]
fn strips(rows: usize, height: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut first = 0;
    std::iter::from_fn(move || {
        let left = rows - first;
        let shares = height < 16 && (height + 1..height + 3).contains(&left);
        let len = if shares { left / 2 } else { left.min(height) };
        first += len;
        (len > 0).then_some(first - len..first)
    })
}

/// The dtype of the values in an encoding's words.
fn operand_dtype(encoding: Encoding) -> DType {
    if encoding == Encoding::I8 { DType::I8 } else { DType::BF16 }
}
