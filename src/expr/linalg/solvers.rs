//! Solvers for linear systems and least squares, and matrix inverses.

use super::{Triangular, lu, single, size_of, square, tolerance};
use crate::{
    base::{Result, Shape, ensure, error},
    expr::{
        Expr,
        op::{
            Linalg,
            linalg::{pseudoinverse, substitute},
        },
    },
};

/// Solves `a x = b` for `x`, as `torch.linalg.solve` does. It uses an LU factorisation with partial pivoting. `b` has
/// shape `(.., n, k)`, or is a single vector of shape `(n,)`.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 2], vec![0.0, 2.0, 4.0, 0.0])?;
/// assert_eq!(linalg::solve(&a, &[2.0, 2.0]).to_vec::<f64>()?, [0.5, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn solve<'a>(a: impl Into<Expr<'a>>, b: impl Into<Expr<'a>>) -> Expr<'a> {
    single("solve", [a.into(), b.into()], |[a, b]| {
        solve_batched(lu(a)?, b, |[factors, pivots], b| {
            Expr::call(Linalg::LuSolve { is_transposed: false }, [factors, pivots, b])
        })
    })
}

/// Solves `a x = b` for a triangular `a` by substitution, as `torch.linalg.solve_triangular` does. It reads only the
/// given `triangle` of `a`. The shapes are the same as for [`solve`].
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 2], vec![2.0, 0.0, 1.0, 1.0])?;
/// assert_eq!(linalg::solve_triangular(&a, &[2.0, 4.0], linalg::Triangular::LOWER).to_vec::<f64>()?, [1.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn solve_triangular<'a>(
    a: impl Into<Expr<'a>>,
    b: impl Into<Expr<'a>>,
    triangle: Triangular,
) -> Expr<'a> {
    single("solve_triangular", [a.into(), b.into()], |[a, b]| {
        solve_batched([square(a)?], b, |[a], b| substitute(&a, triangle, false, b))
    })
}

/// Solves `a x = b`, given the [`cholesky`](super::cholesky) factor `l` of `a`. The shapes are the same as for
/// [`solve`].
///
/// The factor is the first argument, like the matrix in every solver here. In `torch.cholesky_solve` it comes after
/// `b`.
///
/// ```
/// # use blobmath::*;
/// let l = linalg::cholesky(Blob::from_vec([2, 2], vec![4.0, 2.0, 2.0, 2.0])?);
/// assert_eq!(linalg::cholesky_solve(l, &[2.0, 0.0]).to_vec::<f64>()?, [1.0, -1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cholesky_solve<'a>(l: impl Into<Expr<'a>>, b: impl Into<Expr<'a>>) -> Expr<'a> {
    single("cholesky_solve", [l.into(), b.into()], |[l, b]| {
        solve_batched([square(l)?], b, |[l], b| {
            substitute(&l, Triangular::LOWER, true, substitute(&l, Triangular::LOWER, false, b))
        })
    })
}

/// Computes the inverse of a matrix, as `torch.linalg.inv` does. To multiply by an inverse, use [`solve`], which is
/// faster and more accurate.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::inv(Expr::from(&[2.0, 4.0]).diag(0)).to_vec::<f64>()?, [0.5, 0.0, 0.0, 0.25]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn inv<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    single("inv", [a.into()], |[a]| Ok(Expr::call(Linalg::Inverse, lu(a)?)))
}

/// Solves a least-squares problem, as `torch.linalg.lstsq` does: it finds the `x` that minimises the norm of `a x - b`.
/// If there are several, it returns the `x` of smallest norm. `b` has shape `(.., m, k)`, or is a single vector of
/// shape `(m,)`.
///
/// Singular values up to `rtol` times the largest one count as 0. With `None`, `rtol` is `max(m, n)` times the machine
/// epsilon of the compute dtype.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::full([2, 1], 1.0)?;
/// assert!((linalg::lstsq(&a, &[1.0, 2.0], None).item()? - 1.5).abs() < 1e-12);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn lstsq<'a>(
    a: impl Into<Expr<'a>>,
    b: impl Into<Expr<'a>>,
    rtol: impl Into<Option<f64>>,
) -> Expr<'a> {
    single("lstsq", [a.into(), b.into()], |[a, b]| {
        let rtol = tolerance(&a, rtol.into())?;
        solve_batched([a], b, |[a], b| Expr::call(Linalg::LeastSquares { rtol }, [a, b]))
    })
}

/// Computes the Moore-Penrose pseudoinverse, as `torch.linalg.pinv` does. `rtol` means the same as in [`lstsq`].
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::pinv(Expr::from(&[2.0, 0.0]).diag(0), None).to_vec::<f64>()?, [0.5, 0.0, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn pinv<'a>(a: impl Into<Expr<'a>>, rtol: impl Into<Option<f64>>) -> Expr<'a> {
    single("pinv", [a.into()], |[a]| pseudoinverse(a.clone(), tolerance(&a, rtol.into())?))
}

/// Broadcasts the batch axes of `parts` and `b` together, and calls `solver` on them. `parts[0]` holds the matrices.
/// Any other part, such as the pivots, has the same batch axes as the matrices.
fn solve_batched<'a, const N: usize>(
    parts: [Expr<'a>; N],
    b: Expr<'a>,
    solver: impl FnOnce([Expr<'a>; N], Expr<'a>) -> Expr<'a>,
) -> Result<Expr<'a>> {
    let (matrices, given, [rows, columns]) =
        (parts[0].extents()?, b.extents()?, size_of(&parts[0])?);
    let is_vector = given.len() == 1;
    let sides = if is_vector { given.with_axis(1, 1) } else { given.clone() };
    ensure!(
        sides.len() >= 2 && sides[sides.len() - 2] == rows,
        Shape,
        "the matrix is {matrices} and b is {given}, but b must be ({rows},) or (.., {rows}, k)"
    );
    let (own, other, k) =
        (&matrices[..matrices.len() - 2], &sides[..sides.len() - 2], sides[sides.len() - 1]);
    let leading = Shape::broadcast(own, other).ok_or_else(|| {
        error!(
            Shape,
            "the matrix is {matrices} and b is {given}, but their leading axes must broadcast"
        )
    })?;
    let with = |last: &[usize]| Shape::of(leading.iter().chain(last).copied());
    let (b, count) = (b.reshape(&sides).broadcast(with(&[rows, k])), leading.count()?);
    b.extents()?;
    let x = if own.is_empty() && count > 1 {
        // The whole batch shares one matrix, so all right-hand sides become the columns of a single system.
        let x =
            solver(parts, b.reshape([count, rows, k]).swap_axes(0, 1).reshape([rows, count * k]));
        x.reshape([columns, count, k]).swap_axes(0, 1)
    } else {
        solver(parts.map(|it| it.clone().broadcast(with(&it.0.shape[own.len()..]))), b)
    };
    Ok(x.reshape(with(&[columns, k][..2 - usize::from(is_vector)])))
}
