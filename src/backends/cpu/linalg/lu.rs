//! The LU factorisation with partial pivoting, and the solver, inverse and determinant that use it.
//!
//! A row-major matrix, read as column-major, is its own transpose. That transpose is what gets factored: `P Aᵀ = L U`.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul, reborrow::*};

use super::{
    Number, by_columns_mut, by_rows, by_rows_mut, column_mut, require_regular, substitute,
    subtract, team::Team, unrolled,
};
use crate::{backends::cpu::simd::vectorize_plainly, base::Result, expr::op::Triangular};

/// The width of the panels that plain loops factor.
const PANEL: usize = 16;
const UNIT_LOWER: Triangular = Triangular { is_lower: true, has_unit_diagonal: true };

/// Factors `a`. Step `i` swaps row `i` with row `i + pivots[i]`. A singular matrix is not an error here: a diagonal
/// element of `U` may be 0.
pub fn factor<T: Number>(team: Team, a: &[T], factors: &mut [T], pivots: &mut [T]) -> Result<()> {
    factors.copy_from_slice(a);
    if pivots.len() <= 4 {
        unrolled(
            pivots.len(),
            #[inline(always)]
            |n| panel(by_columns_mut(factors, n, n), pivots),
        );
        return Ok(());
    }
    by_halves(team, by_columns_mut(factors, pivots.len(), pivots.len()), pivots)
}

fn by_halves<T: Number>(team: Team, a: MatMut<T>, pivots: &mut [T]) -> Result<()> {
    let (m, n) = a.shape();
    if n <= PANEL {
        vectorize_plainly!(team.cpu.isa, panel(a, pivots));
        return Ok(());
    }
    let half = (n / 2).next_multiple_of(PANEL / 2);
    let ((mut left, mut right), (early, late)) =
        (a.split_at_col_mut(half), pivots.split_at_mut(half));
    by_halves(team, left.rb_mut(), early)?;
    let ((square, below), early) = (left.rb().split_at_row(half), &*early);
    team.strips(right.rb_mut(), (2 * m - half) * half, &|_, mut strip| {
        swap_rows(strip.rb_mut(), early);
        let (mut top, bottom) = strip.split_at_row_mut(half);
        substitute(square, UNIT_LOWER, top.rb_mut());
        matmul(bottom, Accum::Add, below, top.rb(), T::of(-1.0), Par::Seq);
        Ok(())
    })?;
    by_halves(team, right.subrows_mut(half, m - half), late)?;
    swap_rows(left.subrows_mut(half, m - half), late);
    Ok(())
}

fn swaps<T: Number>(pivots: &[T]) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    pivots.iter().enumerate().map(|(row, &offset)| (row, row + offset.into() as u32 as usize))
}

fn swap_rows<T: Number>(mut matrix: MatMut<T>, pivots: &[T]) {
    for at in 0..matrix.ncols() {
        let column = column_mut(matrix.rb_mut(), at);
        swaps(pivots).for_each(|(row, other)| column.swap(row, other));
    }
}

#[inline(always)]
fn panel<T: Number>(mut a: MatMut<T>, pivots: &mut [T]) {
    for at in 0..a.ncols() {
        let candidates = &column_mut(a.rb_mut(), at)[at..];
        let greatest =
            candidates.iter().fold(T::Rank::default(), |greatest, it| greatest.max(it.rank()));
        let offset = candidates.iter().position(|it| it.rank() == greatest).unwrap_or(0);
        pivots[at] = T::of(offset as f64);
        if offset > 0 {
            (0..a.ncols()).for_each(|it| column_mut(a.rb_mut(), it).swap(at, at + offset));
        }
        let (done, mut rest) = a.rb_mut().split_at_col_mut(at + 1);
        let (&mut pivot, multipliers) = column_mut(done, at)[at..]
            .split_first_mut()
            .expect("a panel has at least as many rows as columns");
        if !pivot.is_zero() {
            multipliers.iter_mut().for_each(|it| *it /= pivot);
        }
        for it in 0..rest.ncols() {
            let (above, below) = column_mut(rest.rb_mut(), it).split_at_mut(at + 1);
            subtract(below, above[at], multipliers);
        }
    }
}

/// The outputs of [`factor`].
pub struct Factors<'a, T> {
    lu: MatRef<'a, T>,
    pivots: &'a [T],
}

impl<'a, T: Number> Factors<'a, T> {
    pub fn new(factors: &'a [T], pivots: &'a [T]) -> Self {
        Factors { lu: by_rows(factors, pivots.len(), pivots.len()).transpose(), pivots }
    }

    /// Solves `A x = b`, or `Aᵀ x = b` if `is_transposed`. Both `b` and `x` are row-major.
    pub fn solve(&self, team: Team, is_transposed: bool, b: &[T], x: &mut [T]) -> Result<()> {
        require_regular(self.lu)?;
        let (lu, n) = (self.lu, self.pivots.len());
        let (lu, lower, upper) = match is_transposed {
            true => (lu, UNIT_LOWER, Triangular::UPPER),
            false => (lu.transpose(), Triangular::LOWER, UNIT_LOWER.transposed()),
        };
        x.copy_from_slice(b);
        if is_transposed {
            exchange(x, n, swaps(self.pivots));
        }
        team.strips(by_rows_mut(x, n, b.len() / n), 2 * n * n, &|_, mut x| {
            substitute(lu, lower, x.rb_mut());
            substitute(lu, upper, x);
            Ok(())
        })?;
        if !is_transposed {
            exchange(x, n, swaps(self.pivots).rev());
        }
        Ok(())
    }

    pub fn invert(&self, team: Team, x: &mut [T]) -> Result<()> {
        require_regular(self.lu)?;
        let (lu, n) = (self.lu.transpose(), self.pivots.len());
        x.fill(T::of(0.0));
        x.iter_mut().step_by(n + 1).for_each(|it| *it = T::of(1.0));
        team.strips(by_rows_mut(x, n, n), 2 * n * n, &|first, mut x| {
            // The identity is 0 above the diagonal, and the forward substitution leaves those zeros, so it can skip the
            // rows above `first`.
            substitute(
                lu.get(first.., first..),
                Triangular::LOWER,
                x.rb_mut().get_mut(first.., ..),
            );
            substitute(lu, UNIT_LOWER.transposed(), x);
            Ok(())
        })?;
        exchange(x, n, swaps(self.pivots).rev());
        Ok(())
    }

    /// Returns the determinant's sign, and either the determinant or the logarithm of its absolute value.
    pub fn determinant(&self, is_logarithm: bool) -> [f64; 2] {
        // The exponent is kept apart, so that no partial product overflows.
        let (mut product, mut exponent) = (1.0, 0);
        for (at, offset) in self.pivots.iter().enumerate() {
            let factor =
                if offset.is_zero() { self.lu[(at, at)] } else { -self.lu[(at, at)] }.into();
            if (1e-100..1e100).contains(&(product * factor).abs()) {
                product *= factor;
            } else {
                let [(first, early), (second, late)] = [product, factor].map(libm::frexp);
                (product, exponent) = (first * second, exponent + early + late);
            }
        }
        let value = match is_logarithm {
            true => libm::log(product.abs()) + f64::from(exponent) * std::f64::consts::LN_2,
            false => libm::ldexp(product, exponent) + 0.0,
        };
        [if product == 0.0 { 0.0 } else { product.signum() }, value]
    }
}

/// Swaps rows of a row-major matrix that has `n` rows.
fn exchange<T>(x: &mut [T], n: usize, swaps: impl Iterator<Item = (usize, usize)>) {
    let len = x.len() / n;
    for (row, other) in swaps.filter(|(row, other)| row != other) {
        let (before, after) = x.split_at_mut(other * len);
        before[row * len..][..len].swap_with_slice(&mut after[..len]);
    }
}
