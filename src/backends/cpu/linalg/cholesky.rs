//! The Cholesky factorisation, which recursively splits the matrix in half.

use std::mem::MaybeUninit;

use faer::{
    Accum, MatMut, Par,
    dyn_stack::MemStack,
    linalg::{
        cholesky::llt::factor::{LltError, cholesky_in_place},
        matmul::{
            matmul,
            triangular::{self, BlockStructure},
        },
    },
    reborrow::*,
};

use super::{Number, by_columns_mut, by_rows_mut, dot, substitute, team::Team, unrolled};
use crate::{
    base::{Error, Result, error},
    expr::op::Triangular,
};

/// The largest number of rows for which plain loops are quicker than a call of `faer`.
const TINY: usize = 12;
/// The size of the blocks that `faer` factors.
const BLOCK: usize = 64;

/// Computes the Cholesky factor `l` from the lower triangle of `a`. Both matrices are row-major.
pub fn factor<T: Number>(team: Team, n: usize, a: &[T], l: &mut [T]) -> Result<()> {
    for (row, (from, to)) in a.chunks_exact(n).zip(l.chunks_exact_mut(n)).enumerate() {
        to.iter_mut()
            .zip(from)
            .enumerate()
            .for_each(|(at, (to, &from))| *to = if at <= row { from } else { T::of(0.0) });
    }
    let done = if n <= TINY {
        unrolled(
            n,
            #[inline(always)]
            |n| by_loops(&mut l[..n * n], n),
        )
    } else {
        by_halves(team, by_rows_mut(l, n, n), 0)
    };
    let is_finite =
        || (0..n).flat_map(|row| &a[row * n..][..=row]).all(|&it| it.into().is_finite());
    if done.is_err() && !is_finite() {
        (0..n).for_each(|row| l[row * n..][..=row].fill(T::of(f64::NAN)));
        return Ok(());
    }
    done
}

fn indefinite(row: usize) -> Error {
    error!(Argument, "is not positive definite: the factorisation fails at row {row}")
}

#[inline(always)]
fn by_loops<T: Number>(l: &mut [T], n: usize) -> Result<()> {
    for at in 0..n {
        let (row, below) = l[at * n..].split_at_mut(n);
        let square = row[at].into() - dot(&row[..at], &row[..at]).into();
        if !(square > 0.0 && square.is_finite()) {
            return Err(indefinite(at));
        }
        row[at] = T::of(square.sqrt());
        for other in below.chunks_exact_mut(n) {
            other[at] -= dot(&row[..at], other);
            other[at] /= row[at];
        }
    }
    Ok(())
}

/// Factors the diagonal block `a` in place. It starts at row `first` of the whole matrix, which errors report.
fn by_halves<T: Number>(team: Team, a: MatMut<T>, first: usize) -> Result<()> {
    let n = a.nrows();
    if n <= BLOCK {
        return block(a, first);
    }
    let half = (n / 2).next_multiple_of(16);
    let (mut top, _, mut left, mut bottom) = a.split_at_mut(half, half);
    by_halves(team, top.rb_mut(), first)?;
    let top = top.rb();
    team.strips(left.rb_mut().transpose_mut(), half * half, &|_, strip| {
        substitute(top, Triangular::LOWER, strip);
        Ok(())
    })?;
    let (left, minus) = (left.rb(), T::of(-1.0));
    team.strips(bottom.rb_mut().transpose_mut(), half * (n - half), &|start, strip| {
        let (own, whole) = (left.subrows(start, strip.ncols()), BlockStructure::Rectangular);
        let (before, rest) = strip.transpose_mut().split_at_col_mut(start);
        matmul(before, Accum::Add, own, left.subrows(0, start).transpose(), minus, Par::Seq);
        let square = rest.subcols_mut(0, own.nrows());
        triangular::matmul(
            square,
            BlockStructure::TriangularLower,
            Accum::Add,
            own,
            whole,
            own.transpose(),
            whole,
            minus,
            Par::Seq,
        );
        Ok(())
    })?;
    by_halves(team, bottom, first + half)
}

/// Factors a small block with `faer`, on a column-major copy because `faer`'s SIMD code needs that layout.
#[inline(never)]
fn block<T: Number>(mut a: MatMut<T>, first: usize) -> Result<()> {
    let (n, mut elements, mut workspace) =
        (a.nrows(), [T::of(0.0); BLOCK * BLOCK], [MaybeUninit::uninit(); 16 * BLOCK]);
    let mut copy = by_columns_mut(&mut elements[..n * n], n, n);
    copy.copy_from_triangular_lower(a.rb());
    cholesky_in_place(
        copy.rb_mut(),
        Default::default(),
        Par::Seq,
        MemStack::new(&mut workspace),
        Default::default(),
    )
    .map_err(|LltError::NonPositivePivot { index }| indefinite(first + index))?;
    a.copy_from_triangular_lower(copy);
    Ok(())
}
