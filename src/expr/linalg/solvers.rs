//! Systems of equations, and inverses.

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

/// The `x` with `a x = b`, by an LU factorisation with partial pivoting. `b` is `(.., n, k)`, or one vector of `(n,)`.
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
        system(lu(a)?, b, |[factors, pivots], b| {
            Expr::call(Linalg::LuSolve { is_transposed: false }, [factors, pivots, b])
        })
    })
}

/// As [`solve`], by substitution. It reads only one triangle of `a`.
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
        system([square(a)?], b, |[a], b| substitute(&a, triangle, false, b))
    })
}

/// As [`solve`], where `l` is the [`cholesky`](super::cholesky) factor of the matrix. The factor comes first here, as in every solver, and last
/// in PyTorch's `cholesky_solve`.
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
        system([square(l)?], b, |[l], b| {
            substitute(&l, Triangular::LOWER, true, substitute(&l, Triangular::LOWER, false, b))
        })
    })
}

/// The inverse. To multiply by it, [`solve`] is faster and more accurate.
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

/// The `x` for which `a x - b` is shortest, and of several such the shortest. `b` is `(.., m, k)`, or one vector of `(m,)`.
///
/// Singular values up to `rtol` times the greatest count as 0. For `None`, that is `max(m, n)` times the dtype's epsilon.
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
        system([a], b, |[a], b| Expr::call(Linalg::LeastSquares { rtol }, [a, b]))
    })
}

/// The Moore-Penrose pseudoinverse, with `rtol` as for [`lstsq`].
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

/// Gives `solver` operands with equal leading axes. The first of `parts` holds the matrices, and any others belong to those.
fn system<'a, const N: usize>(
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
        // One matrix serves all, so their right sides stand side by side.
        let x =
            solver(parts, b.reshape([count, rows, k]).swap_axes(0, 1).reshape([rows, count * k]));
        x.reshape([columns, count, k]).swap_axes(0, 1)
    } else {
        solver(parts.map(|it| it.clone().broadcast(with(&it.0.shape[own.len()..]))), b)
    };
    Ok(x.reshape(with(&[columns, k][..2 - usize::from(is_vector)])))
}
