//! Multiplies one block. A long sum is made of runs, then of runs of those, so that it does not drift.

use super::{
    blocking::DEPTH,
    factor::Factor,
    few_rows, gemv, integers,
    product::{Finish, Product},
    tiled,
};
use crate::{
    backends::cpu::{
        memory::{GridMut, Purpose, Scratch, clear, pieces},
        simd::Real,
    },
    base::Result,
};

/// So many slabs, or runs, are added one after another.
const RUN: usize = 64;

/// The sets of sums that a block with so many terms keeps beside its own, at most.
pub fn levels(terms: usize) -> usize {
    terms
        .saturating_sub(1)
        .checked_div(RUN * DEPTH / 2)
        .and_then(|runs| runs.checked_ilog(RUN))
        .map_or(0, |it| it as usize + 1)
}

/// Reserves the scratch for blocks of at most this size.
pub fn reserve<T: Real>(is_gemv: bool, size: [usize; 2], terms: usize) -> Result<()> {
    Purpose::PartialSums.reserve::<T>(levels(terms) * size[0] * size[1])?;
    if is_gemv { gemv::reserve::<T>(size[1], terms) } else { tiled::reserve::<T>(size, terms) }
}

/// What a packed factor needs beside that.
pub fn reserve_for_packed<T: Real>(rows: usize, terms: usize) -> Result<()> {
    few_rows::reserve::<T>(rows, terms.min(RUN * 2 * DEPTH)).and(integers::reserve())
}

/// With more terms than a run has, `beta` must be 0.
pub fn multiply<T: Real>(product: &Product<T>, mut c: GridMut, finish: Finish) {
    let ([m, n], k) = (c.size(), product.terms());
    match product.b {
        _ if k == 0 && product.beta == T::of(0.0) => clear(c.reborrow()),
        _ if k == 0 => {
            (0..m).for_each(|row| c.row::<T>(row).iter_mut().for_each(|c| *c *= product.beta))
        }
        _ if k > RUN * product.depth => {
            let mut scratch = Scratch::new(Purpose::PartialSums);
            add_runs(product, c.reborrow(), scratch.get(levels(k) * m * n));
        }
        Factor::Strided(b) if product.is_gemv => gemv::multiply(product, b, c.reborrow()),
        Factor::Blocks(b, a) => integers::multiply(product.isa, a, b, c.reborrow()),
        _ if few_rows::suits(product, m) => few_rows::multiply(product, c.reborrow()),
        _ => return tiled::multiply(product, c, finish),
    }
    product.prefix.apply::<T>(product.isa, c.reborrow());
    finish(0..m, c);
}

fn add_runs<T: Real>(product: &Product<T>, mut c: GridMut, spare: &mut [T]) {
    let (size @ [m, n], k, mut run) = (c.size(), product.terms(), RUN * product.depth);
    if k <= run {
        return multiply(product, c, &mut |_, _| {});
    }
    while run < k.div_ceil(RUN) {
        run *= RUN;
    }
    let (sums, spare) = spare.split_at_mut(m * n);
    add_runs(&product.part(0..run, 0..n), c.reborrow(), spare);
    for terms in pieces(k, run).skip(1) {
        add_runs(&product.part(terms, 0..n), GridMut::dense(sums, size), spare);
        for (row, sums) in sums.chunks(n).enumerate() {
            c.row::<T>(row).iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
        }
    }
}
