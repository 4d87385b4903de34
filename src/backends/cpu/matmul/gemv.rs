//! GEMV: the product of one row with a matrix. The matrix is read once, in memory order.

use fearless_simd::prelude::*;

use super::{blocking::DEPTH, product::BlockProduct};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, Purpose, Scratch, in_rows_of, pieces},
        simd::{Native, Real, Stored, Vector, lanes, vectorize, with_stored},
    },
    base::Result,
};

/// The depth of a K block when each output is a dot product along contiguous memory.
const DOT_DEPTH: usize = 4096;

/// This many elements are a whole number of vector pairs at every SIMD level.
const CHUNK: usize = 32;

pub fn suits(matrix: Grid) -> bool {
    matrix.has_dense_rows() || matrix.t().has_dense_rows()
}

pub fn reserve<T>(columns: usize, k: usize) -> Result<()> {
    Purpose::Operand.reserve::<T>(columns + k.min(DOT_DEPTH))
}

/// `b` is the right operand of `product`.
pub fn multiply<T: Real>(product: &BlockProduct<T>, b: Grid, c: GridMut) {
    with_stored!(b.dtype(), multiply_as::<T>(product, b, c));
}

fn multiply_as<T: Real, W: Stored<T>>(product: &BlockProduct<T>, b: Grid, mut c: GridMut) {
    let BlockProduct { isa, alpha, a, .. } = *product;
    let [k, n] = b.size();
    // The width of a block depends on the thread count, so the choice must not depend on it.
    let by_dots = b.strides()[0] == 1 || b.strides()[1] != 1 && k == 1;
    let depth = if by_dots { DOT_DEPTH } else { DEPTH };
    let mut scratch = Scratch::new(Purpose::Operand);
    let (sums, staged) = scratch.get::<T>(n + depth.min(k)).split_at_mut(n);

    for k_range in pieces(k, depth) {
        let (x, k_block) = (
            in_rows_of(isa, a.columns(k_range.clone()), staged).row::<T>(0),
            b.rows(k_range.clone()),
        );
        if by_dots {
            vectorize!(isa, simd => dot_each_row::<_, T, W>(simd, k_block.t(), x, sums));
        } else {
            vectorize!(isa, simd => add_rows::<_, T, W>(simd, k_block, x, sums));
        }
        let beta = product.beta_at(k_range.start);
        for (c, &sum) in c.row::<T>(0).iter_mut().zip(&*sums) {
            *c = if beta == T::default() { alpha * sum } else { alpha * sum + beta * *c };
        }
    }
}

#[inline(always)]
fn dot_each_row<S: Simd, T: Real, W: Stored<T>>(simd: S, rows: Grid, x: &[T], sums: &mut [T]) {
    if x.len() < 2 * lanes::<S, T>(simd) {
        for (sum, row) in sums.iter_mut().zip(rows.each_row::<W>()) {
            *sum = row
                .iter()
                .zip(x)
                .fold(T::default(), |sum, (&weight, &x)| sum + weight.widened() * x);
        }
        return;
    }
    let (fours, rest) = sums.as_chunks_mut::<4>();
    for (first, sums) in (0..).step_by(4).zip(fours.iter_mut()) {
        *sums = dots::<S, T, W, 4>(
            simd,
            [rows.row(first), rows.row(first + 1), rows.row(first + 2), rows.row(first + 3)],
            x,
        );
    }
    for (row, sum) in (4 * fours.len()..).zip(rest) {
        [*sum] = dots::<S, T, W, 1>(simd, [rows.row(row)], x);
    }
}

#[inline(always)]
fn dots<S: Simd, T: Real, W: Stored<T>, const R: usize>(
    simd: S,
    rows: [&[W]; R],
    x: &[T],
) -> [T; R] {
    let (lanes, zero) = (lanes::<S, T>(simd), Native::<S, T>::splat(simd, T::default()));
    let mut at = x.len() / CHUNK * CHUNK;
    // Slicing all rows to the same number of chunks removes the bounds checks from the loop.
    let (xs, mut chunks) = (x.as_chunks::<CHUNK>().0, [&[][..]; R]);
    for row in 0..R {
        chunks[row] = &rows[row].as_chunks::<CHUNK>().0[..xs.len()];
    }
    let mut sums = [[zero; 2]; R];
    for (chunk, xs) in xs.iter().enumerate() {
        for vector in 0..CHUNK / lanes {
            let x_part = Native::<S, T>::from_slice(simd, &xs[vector * lanes..][..lanes]);
            for row in 0..R {
                let weights: Native<S, T> = W::load(simd, &chunks[row][chunk][vector * lanes..]);
                sums[row][vector % 2] = x_part.mul_add(weights, sums[row][vector % 2]);
            }
        }
    }
    while at + 2 * lanes <= x.len() {
        for half in 0..2 {
            let x_part = Native::<S, T>::from_slice(simd, &x[at..at + lanes]);
            for (sums, row) in sums.iter_mut().zip(rows) {
                sums[half] =
                    x_part.mul_add(W::load::<S, Native<S, T>>(simd, &row[at..]), sums[half]);
            }
            at += lanes;
        }
    }
    let mut totals = [T::default(); R];
    for ((total, [even, odd]), row) in totals.iter_mut().zip(sums).zip(rows) {
        *total = (even + odd).reduce_sum();
        for (&weight, &x_part) in row[at..].iter().zip(&x[at..]) {
            *total += weight.widened() * x_part;
        }
    }
    totals
}

#[inline(always)]
fn add_rows<S: Simd, T: Real, W: Stored<T>>(simd: S, rows: Grid, x: &[T], sums: &mut [T]) {
    sums.fill(T::default());
    let (fours, rest) = x.as_chunks::<4>();
    for (first, weights) in (0..).step_by(4).zip(fours) {
        add_scaled::<S, T, W, 4>(simd, rows, first, weights, sums);
    }
    for (row, &weight) in (4 * fours.len()..).zip(rest) {
        add_scaled::<S, T, W, 1>(simd, rows, row, &[weight], sums);
    }
}

#[inline(always)]
fn add_scaled<S: Simd, T: Real, W: Stored<T>, const R: usize>(
    simd: S,
    grid: Grid,
    first: usize,
    weights: &[T; R],
    sums: &mut [T],
) {
    let (lanes, zero) = (lanes::<S, T>(simd), Native::<S, T>::splat(simd, T::default()));
    let mut scaled_rows = [(zero, &[][..]); R];
    for (index, scaled_row) in scaled_rows.iter_mut().enumerate() {
        *scaled_row = (
            Native::<S, T>::splat(simd, weights[index]),
            &grid.row::<W>(first + index)[..sums.len()],
        );
    }
    let mut at = 0;
    while at + lanes <= sums.len() {
        let mut sum = Native::<S, T>::from_slice(simd, &sums[at..at + lanes]);
        for (weight, row) in scaled_rows {
            sum = weight.mul_add(W::load::<S, Native<S, T>>(simd, &row[at..at + lanes]), sum);
        }
        sum.store_slice(&mut sums[at..at + lanes]);
        at += lanes;
    }
    if at < sums.len() {
        let mut sum = Vector::from_partial(&sums[at..], zero);
        for (weight, row) in scaled_rows {
            let last = |lane: usize| row.get(at + lane).map_or(T::default(), |it| it.widened());
            sum = weight.mul_add(Native::<S, T>::from_fn(simd, last), sum);
        }
        sum.store_partial(&mut sums[at..]);
    }
}
