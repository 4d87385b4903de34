//! Factorisations.

use super::{single, square, step};
use crate::expr::{Expr, op::Linalg};

/// How large the orthogonal factors of a matrix of `(m, n)` are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    /// With `min(m, n)` vectors: PyTorch's `mode="reduced"` and `full_matrices=False`.
    Reduced,
    /// Square: `mode="complete"` and `full_matrices=True`.
    Full,
}

/// The lower triangle `L` with `L Lᵀ = a`, for a symmetric and positive definite `a`. It reads only the lower triangle of `a`.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 2], vec![4.0, 2.0, 2.0, 10.0])?;
/// assert_eq!(linalg::cholesky(&a).to_vec::<f64>()?, [2.0, 0.0, 1.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cholesky<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    single("cholesky", [a.into()], |[a]| Ok(Expr::call(Linalg::Cholesky, [square(a)?])))
}

/// `[Q, R]` with `Q R = a`, where the columns of `Q` are orthonormal and `R` is an upper triangle. The gradient needs the first
/// `min(m, n)` columns to be independent, and for a tall matrix `Factors::Reduced`.
///
/// ```
/// # use blobmath::*;
/// let [q, r] = linalg::qr(Blob::from_vec([2, 1], vec![3.0, 4.0])?, linalg::Factors::Reduced);
/// assert_eq!((q.shape()?, r.item()?), ([2, 1].into(), -5.0));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn qr<'a>(a: impl Into<Expr<'a>>, factors: Factors) -> [Expr<'a>; 2] {
    step("qr", [a.into()], |[a]| {
        Ok(Expr::call(Linalg::Qr { is_full: factors == Factors::Full }, [a]).outputs())
    })
}

/// The singular value decomposition `[U, S, Vh]`, with `U diag(S) Vh = a`. `S` descends.
///
/// The sign of each pair of vectors is arbitrary. The vectors' gradient is large where two singular values are close.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 3], vec![1.0, 0.0, 0.0, 0.0, -2.0, 0.0])?;
/// let [u, s, vh] = linalg::svd(&a, linalg::Factors::Reduced);
/// assert_eq!(s.clone().to_vec::<f64>()?, [2.0, 1.0]);
/// assert_eq!((u * s).matmul(vh).to_vec::<f64>()?, a.to_vec::<f64>()?);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn svd<'a>(a: impl Into<Expr<'a>>, factors: Factors) -> [Expr<'a>; 3] {
    step("svd", [a.into()], |[a]| {
        Ok(Expr::call(Linalg::Svd { is_full: factors == Factors::Full }, [a]).outputs())
    })
}

/// The singular values alone, in descending order.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::svdvals(Expr::from(&[1.0, -2.0]).diag(0)).to_vec::<f64>()?, [2.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn svdvals<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    single("svdvals", [a.into()], |[a]| Ok(Expr::call(Linalg::SingularValues, [a])))
}

/// The eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns. It reads only the lower triangle.
///
/// The sign of each vector is arbitrary. The vectors' gradient is large where two eigenvalues are close.
///
/// ```
/// # use blobmath::*;
/// let [values, vectors] = linalg::eigh(Expr::from(&[2.0, -1.0]).diag(0));
/// assert_eq!(values.to_vec::<f64>()?, [-1.0, 2.0]);
/// assert_eq!(vectors.abs().to_vec::<f64>()?, [0.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn eigh<'a>(a: impl Into<Expr<'a>>) -> [Expr<'a>; 2] {
    step("eigh", [a.into()], |[a]| Ok(Expr::call(Linalg::Eigh, [square(a)?]).outputs()))
}

/// The eigenvalues of [`eigh`] alone.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::eigvalsh(Expr::from(&[2.0, -1.0]).diag(0)).to_vec::<f64>()?, [-1.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn eigvalsh<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    single("eigvalsh", [a.into()], |[a]| Ok(Expr::call(Linalg::Eigenvalues, [square(a)?])))
}
