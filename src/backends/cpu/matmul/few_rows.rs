//! Multiplies a few rows by packed float weights, which are widened in registers.
//!
//! With one row and one panel, each multiply-add would wait for the previous one, so several panels are processed side
//! by side. Each sum is accumulated in the same order as in the tiled path, and gives the same bits.

use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use fearless_simd::prelude::*;

use super::{
    encoded::{Lane, with_lane},
    product::BlockProduct,
    right_operand::RightOperand,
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

/// With more rows than this, it is faster to widen each panel once, into the cache.
pub const MAX_ROWS: usize = 96;

/// The most elements of `a` that are copied when `a` does not have dense rows of the compute type.
const MAX_STAGED: usize = 1 << 17;

pub fn suits<T: Real>(product: &BlockProduct<T>, rows: usize) -> bool {
    if !product.a.has_rows_of::<T>() && rows * product.k() > MAX_STAGED {
        return false;
    }
    match product.b {
        RightOperand::Encoded(_) => rows <= MAX_ROWS && !product.arithmetic.is_narrow(),
        // With more rows or wider panels, the tiled path already keeps the processor busy.
        RightOperand::Packed(_) => {
            rows <= 2 && tile::panel_width::<T>(product.isa) * size_of::<T>() == CACHE_LINE
        }
        _ => false,
    }
}

/// Reserves the scratch for blocks of at most `rows` rows, with a depth of at most `k`.
pub fn reserve<T>(rows: usize, k: usize) -> Result<()> {
    Purpose::Operand.reserve::<T>(MAX_STAGED.min(rows.min(MAX_ROWS) * k))
}

pub fn multiply<T: Real>(product: &BlockProduct<T>, c: GridMut) {
    let ([rows, k], mut scratch) = (product.a.size(), Scratch::new(Purpose::Operand));
    let a = in_rows_of::<T>(product.isa, product.a, scratch.get(MAX_STAGED.min(rows * k)));
    let dtype =
        if let RightOperand::Encoded(b) = product.b { b.encoding.dtype() } else { T::DTYPE };
    with_lane!(dtype, multiply_as::<T>(product, a, c));
}

/// One K block of each of the panels that are processed side by side.
struct KBlock<'a, W> {
    panels: [&'a [W]; STREAMS],
    /// Where to prefetch: the distance in bytes from each panel's start, and how much that distance grows with each
    /// line.
    ahead: [usize; 2],
}

fn multiply_as<T: Real, W: Lane<T>>(product: &BlockProduct<T>, a: Grid, mut c: GridMut) {
    let ([m, n], lanes) = (c.size(), CACHE_LINE / size_of::<T>());
    // Each stream runs through panels that follow each other in memory.
    let (count, share) = (n.div_ceil(lanes), n.div_ceil(lanes * STREAMS));
    let strips = m.div_ceil(tile::ROWS);
    let mut sums = [[[T::default(); 16]; STREAMS]; tile::ROWS];
    for first in 0..share {
        for k_range in pieces(product.k(), product.depth) {
            // If there are fewer panels than streams, the last panel is repeated.
            let panels = std::array::from_fn(|at| {
                panel::<T, W>(product.b, k_range.clone(), (first + at * share).min(count - 1))
            });
            let (bytes, beta) = (size_of_val(panels[0]), product.beta_at(k_range.start));
            for (strip, rows) in pieces(m, tile::ROWS).enumerate() {
                // If there are several strips, each prefetches a share of the next K block.
                let start = if strips == 1 {
                    weights_ahead(product.isa.tile_lanes::<u8>())
                } else {
                    bytes + strip * bytes / strips
                };
                let k_block =
                    KBlock { panels, ahead: [start, (lanes * size_of::<W>()).div_ceil(strips)] };
                let a = a.rows(rows.clone()).columns(k_range.clone());
                match rows.len() {
                    1 => sum_strip::<T, W, 1>(product.isa, a, &k_block, &mut sums),
                    2 => sum_strip::<T, W, 2>(product.isa, a, &k_block, &mut sums),
                    3 | 4 => sum_strip::<T, W, 4>(product.isa, a, &k_block, &mut sums),
                    _ => sum_strip::<T, W, { tile::ROWS }>(product.isa, a, &k_block, &mut sums),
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

/// Multiplies up to `R` rows by as many panels at a time as the registers have room for.
fn sum_strip<T: Real, W: Lane<T>, const R: usize>(
    isa: Isa,
    a: Grid,
    k_block: &KBlock<W>,
    sums: &mut Sums<T>,
) {
    #[inline(always)]
    fn at_level<S: Simd, T: Real, W: Lane<T>, const R: usize>(
        simd: S,
        a: Grid,
        k_block: &KBlock<W>,
        sums: &mut Sums<T>,
    ) {
        if const { R == 1 || S::f32s::LEN == 16 } {
            side_by_side::<S, T, W, R, STREAMS>(simd, a, k_block, sums)
        } else if const { R == 2 } {
            side_by_side::<S, T, W, R, 2>(simd, a, k_block, sums)
        } else {
            side_by_side::<S, T, W, R, 1>(simd, a, k_block, sums)
        }
    }
    vectorize!(isa, simd => at_level::<_, T, W, R>(simd, a, k_block, sums))
}

/// Multiplies `R` rows by `P` panels at a time. If there are fewer than `R` rows, the last row is repeated.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]
fn side_by_side<S: Simd, T: Real, W: Lane<T>, const R: usize, const P: usize>(
    simd: S,
    a: Grid,
    k_block: &KBlock<W>,
    totals: &mut Sums<T>,
) {
    let ([m, len], lanes) = (a.size(), Wide::<S, T>::LEN);
    let (whole, [ahead, step]) = (len / W::VALUES, k_block.ahead);
    // Slicing all rows to the same length removes the bounds checks from the loop.
    let mut rows: [&[T]; R] = [&[]; R];
    for row in 0..R {
        rows[row] = &a.row(row.min(m - 1))[..len];
    }
    for first in (0..STREAMS).step_by(P) {
        let mut panels: [&[W]; P] = [&[]; P];
        for at in 0..P {
            panels[at] = &k_block.panels[first + at][..len.div_ceil(W::VALUES) * lanes];
        }
        let mut sums = [[Wide::<S, T>::splat(simd, T::default()); P]; R];
        macro_rules! add_k_step {
            ($line:expr, $which:expr) => {
                let mut b_vectors = sums[0];
                for at in 0..P {
                    b_vectors[at] = W::widen(simd, &panels[at][$line * lanes..][..lanes], $which);
                }
                for row in 0..R {
                    let a_value = Wide::<S, T>::splat(simd, rows[row][$line * W::VALUES + $which]);
                    for at in 0..P {
                        sums[row][at] = a_value.mul_add(b_vectors[at], sums[row][at]);
                    }
                }
            };
        }
        for line in 0..whole {
            for at in 0..P {
                prefetch(panels[at].as_ptr().wrapping_byte_add(ahead + line * step));
            }
            for which in 0..W::VALUES {
                // Without the fence, the compiler keeps each bf16 pair in a register for its second value, and has to
                // spill the sums.
                if const { R * P > 16 } {
                    compiler_fence(Ordering::SeqCst);
                }
                add_k_step!(line, which);
            }
        }
        if whole * W::VALUES < len {
            add_k_step!(whole, 0);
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

fn panel<'a, T: Real, W: Lane<T>>(
    b: RightOperand<'a, T>,
    k_block: Range<usize>,
    index: usize,
) -> &'a [W] {
    match b {
        RightOperand::Packed(packed) => bytemuck::cast_slice(packed.panel(k_block, index)),
        RightOperand::Encoded(encoded) => {
            bytemuck::cast_slice(encoded.part(k_block, 0..0).panel(index))
        }
        _ => unreachable!("only packed and encoded operands have panels of floats"),
    }
}
