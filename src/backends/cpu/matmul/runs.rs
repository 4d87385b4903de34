//! Multiplies one block of the output with the kernel that suits it. A long K is summed hierarchically, in runs of K
//! blocks and then in runs of runs, so that rounding errors do not build up.

use super::{
    blocking::DEPTH,
    few_rows, gemv, integers,
    product::{BlockProduct, Finish},
    right_operand::RightOperand,
    tiled,
};
use crate::{
    backends::cpu::{
        memory::{GridMut, Purpose, Scratch, clear, pieces},
        simd::Real,
    },
    base::Result,
};

/// How many K blocks, or runs of them, are added one after another.
const RUN: usize = 64;

/// The most sets of partial sums that a block needs besides its own, when K is `k`.
pub fn levels(k: usize) -> usize {
    k.saturating_sub(1)
        .checked_div(RUN * DEPTH / 2)
        .and_then(|runs| runs.checked_ilog(RUN))
        .map_or(0, |it| it as usize + 1)
}

/// Reserves the scratch for blocks of at most this size.
pub fn reserve<T: Real>(is_gemv: bool, size: [usize; 2], k: usize) -> Result<()> {
    Purpose::PartialSums.reserve::<T>(levels(k) * size[0] * size[1])?;
    if is_gemv { gemv::reserve::<T>(size[1], k) } else { tiled::reserve::<T>(size, k) }
}

/// Reserves the extra scratch that a packed right operand needs.
pub fn reserve_for_packed<T: Real>(rows: usize, k: usize) -> Result<()> {
    few_rows::reserve::<T>(rows, k.min(RUN * 2 * DEPTH)).and(integers::reserve())
}

/// If K is longer than one run, `beta` must be 0.
pub fn multiply<T: Real>(product: &BlockProduct<T>, mut c: GridMut, finish: Finish) {
    let ([m, n], k) = (c.size(), product.k());
    match product.b {
        _ if k == 0 && product.beta == T::of(0.0) => clear(c.reborrow()),
        _ if k == 0 => {
            (0..m).for_each(|row| c.row::<T>(row).iter_mut().for_each(|c| *c *= product.beta))
        }
        _ if k > RUN * product.depth => {
            let mut scratch = Scratch::new(Purpose::PartialSums);
            add_runs(product, c.reborrow(), scratch.get(levels(k) * m * n));
        }
        RightOperand::Strided(b) if product.is_gemv => gemv::multiply(product, b, c.reborrow()),
        RightOperand::Blocks(b, a) => integers::multiply(product.isa, a, b, c.reborrow()),
        _ if few_rows::suits(product, m) => few_rows::multiply(product, c.reborrow()),
        _ => return tiled::multiply(product, c, finish),
    }
    product.prefix.apply::<T>(product.isa, c.reborrow());
    finish(0..m, c);
}

fn add_runs<T: Real>(product: &BlockProduct<T>, mut c: GridMut, spare: &mut [T]) {
    let (size @ [m, n], k, mut run) = (c.size(), product.k(), RUN * product.depth);
    if k <= run {
        return multiply(product, c, &mut |_, _| {});
    }
    while run < k.div_ceil(RUN) {
        run *= RUN;
    }
    let (sums, spare) = spare.split_at_mut(m * n);
    add_runs(&product.part(0..run, 0..n), c.reborrow(), spare);
    for k_range in pieces(k, run).skip(1) {
        add_runs(&product.part(k_range, 0..n), GridMut::dense(sums, size), spare);
        for (row, sums) in sums.chunks(n).enumerate() {
            c.row::<T>(row).iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum);
        }
    }
}
