//! Products with quantised blocks, by integer dot products.
//!
//! The rows of `a` are rounded to bytes once for the call (`rounding`). Then 32 terms of a few columns
//! are unpacked into registers (`groups`), and meet each row in turn (`dots`). Every lane is a column
//! of its own, and adds its groups in their order, so a row's bits do not depend on the others.

mod dots;
mod groups;
mod rounding;

use dots::{Dots, Task};
use fearless_simd::prelude::*;
use groups::{Blocks, Q4_0, Q4K, Q6K, Q8_0};
pub use rounding::{Rounded, Rounding};

use super::encoded::Encoded;
use crate::{
    backends::cpu::{
        memory::{CACHE_LINE, GridMut, pieces, prefetch},
        simd::Isa,
    },
    base::{Encoding, GROUP, PANEL},
};

/// The rows that meet a group once it is unpacked.
const BAND: usize = 64;

/// How far ahead of the reading the weights are asked for.
const AHEAD_BYTES: usize = 2048;

/// `c = a b`, where `c` has dense rows of `f32`s.
pub fn multiply(isa: Isa, a: Rounded, b: Encoded, c: GridMut) {
    match b.encoding {
        Encoding::Q8_0 => dots::run(isa, Product(Q8_0, a, b, c)),
        Encoding::Q4_0 => dots::run(isa, Product(Q4_0, a, b, c)),
        Encoding::Q4_K => dots::run(isa, Product(Q4K, a, b, c)),
        Encoding::Q6_K => dots::run(isa, Product(Q6K, a, b, c)),
        Encoding::F32 | Encoding::F16 | Encoding::BF16 => unreachable!("floats have no blocks"),
    }
}

struct Product<'a, B>(B, Rounded<'a>, Encoded<'a>, GridMut<'a>);

impl<B: Blocks> Task for Product<'_, B> {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, dots: D) {
        let Product(_, a, b, mut c) = self;
        let ([m, n], mut sums) = (c.size(), [[0.0; PANEL]; BAND]);
        for rows in pieces(m, m.div_ceil(m.div_ceil(BAND))) {
            let (a, sums) = (a.from([rows.start, 0]), &mut sums[..rows.len()]);
            for columns in pieces(n, PANEL) {
                let panel = b.panel(columns.start / PANEL);
                if let [only] = sums {
                    // On its own, it stays in registers.
                    let mut sum = [[0.0; PANEL]];
                    add_panel::<S, D, B>(dots, a, panel, &mut sum);
                    [*only] = sum;
                } else {
                    sums.fill([0.0; PANEL]);
                    add_panel::<S, D, B>(dots, a, panel, sums);
                }
                for (row, sums) in rows.clone().zip(&*sums) {
                    match &mut c.row::<f32>(row)[columns.clone()] {
                        line if line.len() == PANEL => line.copy_from_slice(sums),
                        line => line.iter_mut().zip(sums).for_each(|(c, &sum)| *c = sum),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_panel<S: Simd, D: Dots<S>, B: Blocks>(
    dots: D,
    a: Rounded,
    panel: &[u8],
    sums: &mut [[f32; PANEL]],
) {
    let (bytes, groups) = (PANEL * B::ENCODING.block_bytes(), B::ENCODING.block_len() / GROUP);
    let (simd, lanes, share) = (dots.simd(), S::f32s::LEN, bytes.div_ceil(groups));
    for (index, block) in panel.chunks_exact(bytes).enumerate() {
        for group in 0..groups {
            for line in 0..share.div_ceil(CACHE_LINE) {
                prefetch(
                    block.as_ptr().wrapping_add(AHEAD_BYTES + group * share + line * CACHE_LINE),
                );
            }
            let rows = a.group(index * groups + group, sums.len());
            for first in (0..PANEL / lanes).map(|vector| vector * lanes) {
                let weights = B::unpack(dots, groups::Columns::new(simd, block, first), group);
                for (terms, sums) in rows.iter().zip(&mut *sums) {
                    let sums = &mut sums[first..][..lanes];
                    B::add(dots, &weights, terms, S::f32s::from_slice(simd, sums))
                        .store_slice(sums);
                }
            }
        }
    }
}
