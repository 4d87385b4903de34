//! The Householder QR factorisation, stored in `faer`'s blocked format.
//!
//! `faer`'s own factorisation is not used. It treats the rest of a column as 0 once that falls below `16 ε · rows`
//! times the column's norm, which in `f32` drops real data from a tall matrix.

use faer::{
    Accum, ColMut, Conj, MatMut, MatRef, Par,
    dyn_stack::MemStack,
    linalg::{
        householder::{
            apply_block_householder_on_the_left_in_place_scratch as block_scratch,
            apply_block_householder_on_the_left_in_place_with_conj as apply_block,
            apply_block_householder_transpose_on_the_left_in_place_with_conj as apply_block_transposed,
            make_householder_in_place,
        },
        matmul::{
            matmul,
            triangular::{self, BlockStructure},
        },
    },
    reborrow::*,
};

use super::{
    Number, by_columns_mut, by_rows_mut, column, column_mut, dot, subtract, take, team::Team,
    workspace,
};
use crate::{backends::cpu::simd::vectorize_plainly, base::Result};

/// The width of the panels that plain loops factor.
const PANEL: usize = 8;

/// The number of Householder reflections that are applied together as one block.
fn block([m, n]: [usize; 2]) -> usize {
    match m.min(n) {
        _ if m * n <= 48 * 48 => 1,
        0..=4 => 1,
        5..=96 => 16,
        97..=384 => 32,
        385..=1280 => 64,
        _ => 128,
    }
}

/// The elements of scratch that [`Qr::new`] needs, including the matrix itself.
pub fn scratch([m, n]: [usize; 2]) -> usize {
    m * n + block([m, n]) * m.min(n)
}

/// `a` is `(m, n)`, `q` is `(m, columns)` and `r` is `(columns, n)`. All three are row-major.
pub fn decompose<T: Number>(
    team: Team,
    mut scratch: &mut [T],
    [m, n, columns]: [usize; 3],
    a: &[T],
    [q, r]: [&mut [T]; 2],
) -> Result<()> {
    let matrix = take(&mut scratch, m * n);
    team.transpose(a, [m, n], matrix);
    let qr = Qr::new(team, by_columns_mut(matrix, m, n), &mut scratch)?;
    r.fill(T::of(0.0));
    by_rows_mut(r, columns, n).copy_from_triangular_upper(qr.packed.subrows(0, columns));

    let basis = take(&mut scratch, m * columns);
    basis.fill(T::of(0.0));
    basis.iter_mut().step_by(m + 1).for_each(|it| *it = T::of(1.0));
    qr.reflect_all(false, true, by_columns_mut(basis, m, columns))?;
    team.transpose(basis, [columns, m], q);
    Ok(())
}

pub struct Qr<'a, T> {
    team: Team<'a>,
    /// `R` in the upper triangle, and the Householder vectors below it. The leading 1 of each vector is not stored.
    pub packed: MatRef<'a, T>,
    /// For each block of Householder vectors `V`, the upper triangular `T` such that the block's reflections together
    /// equal `I - V T⁻¹ Vᵀ`.
    factors: MatRef<'a, T>,
}

impl<'a, T: Number> Qr<'a, T> {
    /// Factors a column-major matrix in place.
    pub fn new<'s: 'a>(
        team: Team<'a>,
        mut a: MatMut<'a, T>,
        scratch: &mut &'s mut [T],
    ) -> Result<Self> {
        let (m, n) = a.shape();
        let (block, count) = (block([m, n]), m.min(n));
        let mut factors = by_columns_mut(take(scratch, block * count), block, count);
        if block == 1 {
            vectorize_plainly!(
                team.cpu.isa,
                (0..count).for_each(
                    #[inline(always)]
                    |at| factors[(0, at)] = eliminate(a.rb_mut(), at)
                )
            );
        } else {
            for first in (0..count).step_by(block) {
                let width = block.min(count - first);
                let (mut vectors, rest) =
                    a.rb_mut().get_mut(first.., first..).split_at_col_mut(width);
                let mut factor = factors.rb_mut().submatrix_mut(0, first, width, width);
                by_halves(team, vectors.rb_mut(), factor.rb_mut())?;
                reflect(team, [vectors.rb(), factor.rb()], true, rest)?;
            }
        }
        Ok(Qr { team, packed: a.into_const(), factors: factors.into_const() })
    }

    /// Multiplies the column-major matrix `x` from the left by the square `Q`, or by its transpose, in place.
    pub fn apply(&self, is_transposed: bool, x: MatMut<T>) -> Result<()> {
        self.reflect_all(is_transposed, false, x)
    }

    /// Applies all reflections to `x`. If `x` starts as an identity, later reflections leave its earlier columns
    /// unchanged, so those columns are skipped.
    fn reflect_all(&self, is_transposed: bool, is_identity: bool, mut x: MatMut<T>) -> Result<()> {
        let (block, count) = self.factors.shape();
        let blocks = count.div_ceil(block);
        let mut steps =
            (0..blocks).map(|step| block * if is_transposed { step } else { blocks - 1 - step });
        if block == 1 {
            vectorize_plainly!(self.team.cpu.isa, {
                for at in steps {
                    let x = x.rb_mut().get_mut(at.., if is_identity { at } else { 0 }..);
                    reflect_once(&column(self.packed, at)[at + 1..], self.factors[(0, at)], x);
                }
            });
            return Ok(());
        }
        steps.try_for_each(|first| {
            let width = block.min(count - first);
            let reflections = [
                self.packed.get(first.., first..first + width),
                self.factors.submatrix(0, first, width, width),
            ];
            reflect(
                self.team,
                reflections,
                is_transposed,
                x.rb_mut().get_mut(first.., if is_identity { first } else { 0 }..),
            )
        })
    }
}

/// Reflects the columns from `at` onwards so that column `at` becomes 0 below the diagonal. Returns the reflection's
/// `tau`.
#[inline(always)]
fn eliminate<T: Number>(a: MatMut<T>, at: usize) -> T {
    let (own, rest) = a.get_mut(at.., at..).split_at_col_mut(1);
    let own = column_mut(own, 0);
    let tau = reflection(own);
    reflect_once(&own[1..], tau, rest);
    tau
}

fn by_halves<T: Number>(team: Team, mut a: MatMut<T>, mut factor: MatMut<T>) -> Result<()> {
    let n = a.ncols();
    if n <= PANEL {
        vectorize_plainly!(team.cpu.isa, {
            for at in 0..n {
                factor[(at, at)] = eliminate(a.rb_mut(), at);
                for earlier in 0..at {
                    factor[(earlier, at)] =
                        product(&column(a.rb(), at)[at + 1..], &column(a.rb(), earlier)[at..]);
                }
            }
        });
        return Ok(());
    }
    let half = (n / 2).next_multiple_of(PANEL);
    let ((mut left, mut right), (mut early, mut between, _, late)) =
        (a.split_at_col_mut(half), factor.split_at_mut(half, half));
    by_halves(team, left.rb_mut(), early.rb_mut())?;
    reflect(team, [left.rb(), early.rb()], true, right.rb_mut())?;
    by_halves(team, right.rb_mut().get_mut(half.., ..), late)?;

    let (left, right, one, whole) =
        (left.rb(), right.rb(), T::of(1.0), BlockStructure::Rectangular);
    let (beside, unit) = (left.get(half..n, ..).transpose(), BlockStructure::UnitTriangularLower);
    triangular::matmul(
        between.rb_mut(),
        whole,
        Accum::Replace,
        beside,
        whole,
        right.get(half..n, ..),
        unit,
        one,
        Par::Seq,
    );
    matmul(between, Accum::Add, left.get(n.., ..).transpose(), right.get(n.., ..), one, Par::Seq);
    Ok(())
}

/// Computes the Householder reflection `I - v vᵀ / tau` that zeroes all but the first element of `column`, and returns
/// `tau`. The first element becomes the column's norm, with the sign that LAPACK gives it. The other elements become
/// the tail of `v`.
#[inline(always)]
fn reflection<T: Number>(column: &mut [T]) -> T {
    let (head, tail) = column.split_first_mut().expect("the column includes its diagonal element");
    let (first, squares): (f64, f64) = ((*head).into(), dot(tail, tail).into());
    if !(1e-30..1e30).contains(&squares) || first.abs() > 1e15 {
        return if tail.is_empty() {
            T::of(f64::INFINITY)
        } else {
            make_householder_in_place(head, ColMut::from_slice_mut(tail)).tau
        };
    }
    let length = (first * first + squares).sqrt().copysign(first + 0.0);
    let scale = T::of((first + length).recip());
    tail.iter_mut().for_each(|it| *it *= scale);
    *head = T::of(-length);
    T::of(length / (first + length))
}

/// The dot product of `x` and a Householder vector, which is a 1 followed by `tail`.
#[inline(always)]
fn product<T: Number>(tail: &[T], x: &[T]) -> T {
    dot(tail, &x[1..]) + x[0]
}

#[inline(always)]
fn reflect_once<T: Number>(tail: &[T], tau: T, mut x: MatMut<T>) {
    let inverse = T::of(1.0) / tau;
    for at in 0..x.ncols() {
        let x = column_mut(x.rb_mut(), at);
        let share = product(tail, x) * inverse;
        x[0] -= share;
        subtract(&mut x[1..], share, tail);
    }
}

fn reflect<T: Number>(
    team: Team,
    [vectors, factor]: [MatRef<T>; 2],
    is_transposed: bool,
    x: MatMut<T>,
) -> Result<()> {
    let (m, width) = vectors.shape();
    if x.ncols() == 0 {
        return Ok(());
    }
    team.strips(x, 4 * m * width, &|_, x| {
        let mut workspace = workspace(block_scratch::<T>(m, width, x.ncols()))?;
        let apply = if is_transposed { apply_block_transposed::<T> } else { apply_block::<T> };
        apply(vectors, factor, Conj::No, x, Par::Seq, MemStack::new(&mut workspace));
        Ok(())
    })
}
