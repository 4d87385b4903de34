//! A few rows by packed floats, which widen in registers.
//!
//! One row and one panel would wait for their own sums, so several panels go side by side. Each sum is
//! made in the order of the tiles, and has their bits.

use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use fearless_simd::prelude::*;

use super::{
    encoded::{Lane, with_lane},
    factor::Factor,
    product::Product,
    tile,
};
use crate::{
    backends::cpu::{
        memory::{
            CACHE_LINE, Grid, GridMut, Purpose, STREAMS, Scratch, in_rows_of, pieces, prefetch,
            weights_ahead,
        },
        simd::{Isa, Real, Wide, vectorize},
    },
    base::Result,
};

/// With more rows, it is faster to widen each panel once, into the cache.
pub const MAX_ROWS: usize = 96;

/// The most elements of `a` that are copied, where they are not dense rows of the product's type.
const MAX_STAGED: usize = 1 << 17;

pub fn suits<T: Real>(product: &Product<T>, rows: usize) -> bool {
    if !product.a.has_rows_of::<T>() && rows * product.terms() > MAX_STAGED {
        return false;
    }
    match product.b {
        Factor::Encoded(_) => rows <= MAX_ROWS && !product.arithmetic.is_narrow(),
        // More rows, or wider panels, keep the tiles busy.
        Factor::Packed(_) => {
            rows <= 2 && tile::panel_width::<T>(product.isa) * size_of::<T>() == CACHE_LINE
        }
        _ => false,
    }
}

/// For blocks of at most `rows` rows, and runs of at most `terms` terms.
pub fn reserve<T>(rows: usize, terms: usize) -> Result<()> {
    Purpose::Operand.reserve::<T>(MAX_STAGED.min(rows.min(MAX_ROWS) * terms))
}

pub fn multiply<T: Real>(product: &Product<T>, c: GridMut) {
    let ([rows, terms], mut scratch) = (product.a.size(), Scratch::new(Purpose::Operand));
    let a = in_rows_of::<T>(product.isa, product.a, scratch.get(MAX_STAGED.min(rows * terms)));
    let dtype = if let Factor::Encoded(b) = product.b { b.encoding.dtype() } else { T::DTYPE };
    with_lane!(dtype, multiply_as::<T>(product, a, c));
}

/// One slab of the panels that go side by side.
struct Slab<'a, W> {
    panels: [&'a [W]; STREAMS],
    /// What to prefetch: its distance in bytes from each panel's start, and by how much that grows with each line.
    ahead: [usize; 2],
}

fn multiply_as<T: Real, W: Lane<T>>(product: &Product<T>, a: Grid, mut c: GridMut) {
    let ([m, n], lanes) = (c.size(), CACHE_LINE / size_of::<T>());
    // Each stream runs through panels that follow each other in memory.
    let (count, share) = (n.div_ceil(lanes), n.div_ceil(lanes * STREAMS));
    let strips = m.div_ceil(tile::ROWS);
    let mut sums = [[[T::default(); 16]; STREAMS]; tile::ROWS];
    for first in 0..share {
        for terms in pieces(product.terms(), product.depth) {
            // Where there are fewer panels, the last stands in for the others.
            let panels = std::array::from_fn(|at| {
                panel::<T, W>(product.b, terms.clone(), (first + at * share).min(count - 1))
            });
            let (bytes, beta) = (size_of_val(panels[0]), product.beta_at(terms.start));
            for (strip, rows) in pieces(m, tile::ROWS).enumerate() {
                // Several strips share out the fetching of the next slab.
                let start = if strips == 1 {
                    weights_ahead(product.isa.tile_lanes::<u8>())
                } else {
                    bytes + strip * bytes / strips
                };
                let slab =
                    Slab { panels, ahead: [start, (lanes * size_of::<W>()).div_ceil(strips)] };
                let a = a.rows(rows.clone()).columns(terms.clone());
                match rows.len() {
                    1 => sum_strip::<T, W, 1>(product.isa, a, &slab, &mut sums),
                    2 => sum_strip::<T, W, 2>(product.isa, a, &slab, &mut sums),
                    3 | 4 => sum_strip::<T, W, 4>(product.isa, a, &slab, &mut sums),
                    _ => sum_strip::<T, W, { tile::ROWS }>(product.isa, a, &slab, &mut sums),
                }
                for (row, sums) in rows.zip(&sums) {
                    let lines = c.row::<T>(row).chunks_mut(lanes).skip(first).step_by(share);
                    for (line, sums) in lines.zip(sums) {
                        add(line, sums, [product.alpha, beta]);
                    }
                }
            }
        }
    }
}

/// The sums of each row of a strip, for each panel.
type Sums<T> = [[[T; 16]; STREAMS]; tile::ROWS];

/// Up to `R` rows, by as many panels at a time as the registers have room for.
fn sum_strip<T: Real, W: Lane<T>, const R: usize>(
    isa: Isa,
    a: Grid,
    slab: &Slab<W>,
    sums: &mut Sums<T>,
) {
    #[inline(always)]
    fn at_level<S: Simd, T: Real, W: Lane<T>, const R: usize>(
        simd: S,
        a: Grid,
        slab: &Slab<W>,
        sums: &mut Sums<T>,
    ) {
        if const { R == 1 || S::f32s::LEN == 16 } {
            side_by_side::<S, T, W, R, STREAMS>(simd, a, slab, sums)
        } else if const { R == 2 } {
            side_by_side::<S, T, W, R, 2>(simd, a, slab, sums)
        } else {
            side_by_side::<S, T, W, R, 1>(simd, a, slab, sums)
        }
    }
    vectorize!(isa, simd => at_level::<_, T, W, R>(simd, a, slab, sums))
}

/// `R` rows by `P` panels at a time. Where there are fewer rows, the last stands in for the others.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]
fn side_by_side<S: Simd, T: Real, W: Lane<T>, const R: usize, const P: usize>(
    simd: S,
    a: Grid,
    slab: &Slab<W>,
    totals: &mut Sums<T>,
) {
    let ([m, len], lanes) = (a.size(), Wide::<S, T>::LEN);
    let (whole, [ahead, step]) = (len / W::TERMS, slab.ahead);
    // As they are equally long, the loop has no bounds to check.
    let mut rows: [&[T]; R] = [&[]; R];
    for row in 0..R {
        rows[row] = &a.row(row.min(m - 1))[..len];
    }
    for first in (0..STREAMS).step_by(P) {
        let mut panels: [&[W]; P] = [&[]; P];
        for at in 0..P {
            panels[at] = &slab.panels[first + at][..len.div_ceil(W::TERMS) * lanes];
        }
        let mut sums = [[Wide::<S, T>::splat(simd, T::default()); P]; R];
        macro_rules! add_term {
            ($line:expr, $which:expr) => {
                let mut factors = sums[0];
                for at in 0..P {
                    factors[at] = W::widen(simd, &panels[at][$line * lanes..][..lanes], $which);
                }
                for row in 0..R {
                    let term = Wide::<S, T>::splat(simd, rows[row][$line * W::TERMS + $which]);
                    for at in 0..P {
                        sums[row][at] = term.mul_add(factors[at], sums[row][at]);
                    }
                }
            };
        }
        for line in 0..whole {
            for at in 0..P {
                prefetch(panels[at].as_ptr().wrapping_byte_add(ahead + line * step));
            }
            for which in 0..W::TERMS {
                // Or else the compiler holds each pair for its second term, and has to spill the sums.
                if const { R * P > 16 } {
                    compiler_fence(Ordering::SeqCst);
                }
                add_term!(line, which);
            }
        }
        if whole * W::TERMS < len {
            add_term!(whole, 0);
        }
        for row in 0..R {
            for at in 0..P {
                sums[row][at].store_slice(&mut totals[row][first + at][..lanes]);
            }
        }
    }
}

#[inline(always)]
fn add<T: Real>(line: &mut [T], sums: &[T], [alpha, beta]: [T; 2]) {
    for (c, &sum) in line.iter_mut().zip(sums) {
        *c = if beta == T::default() { sum * alpha } else { beta * *c + sum * alpha };
    }
}

fn panel<'a, T: Real, W: Lane<T>>(b: Factor<'a, T>, slab: Range<usize>, index: usize) -> &'a [W] {
    match b {
        Factor::Packed(packed) => bytemuck::cast_slice(packed.panel(slab, index)),
        Factor::Encoded(encoded) => bytemuck::cast_slice(encoded.part(slab, 0..0).panel(index)),
        _ => unreachable!("no other factor has panels of floats"),
    }
}
