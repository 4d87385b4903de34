//! Matrix factorisations: Cholesky, QR, SVD and the symmetric eigendecomposition.

use super::{single, square, step};
use crate::expr::{Expr, op::Linalg};

/// The size of the orthogonal factors that [`qr`] and [`svd`] return for an `(m, n)` matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    /// Each orthogonal factor has `min(m, n)` vectors, as with PyTorch's `mode="reduced"` and `full_matrices=False`.
    Reduced,
    /// The orthogonal factors are square, as with PyTorch's `mode="complete"` and `full_matrices=True`.
    Full,
}

/// Computes the Cholesky factorisation, as `torch.linalg.cholesky` does: the lower triangular `L` with `L Lᵀ = a`. `a`
/// must be symmetric and positive definite, and only its lower triangle is read.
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

/// Computes the QR factorisation `[Q, R]`, as `torch.linalg.qr` does. `Q R = a`, the columns of `Q` are orthonormal,
/// and `R` is upper triangular.
///
/// The gradient requires the first `min(m, n)` columns of `a` to be linearly independent. For a tall matrix it also
/// requires `Factors::Reduced`.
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

/// Computes the singular value decomposition `[U, S, Vh]`, as `torch.linalg.svd` does. `U diag(S) Vh = a`, and `S` is
/// in descending order.
///
/// The sign of each pair of singular vectors is arbitrary. The gradient through the vectors is large where two singular
/// values are close.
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

/// Computes only the singular values, in descending order, as `torch.linalg.svdvals` does.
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

/// Computes the eigenvalues and eigenvectors of a symmetric matrix, as `torch.linalg.eigh` does. The eigenvalues are in
/// ascending order, and the eigenvectors are the columns of the second result. Only the lower triangle of `a` is read.
///
/// The sign of each eigenvector is arbitrary. The gradient through the eigenvectors is large where two eigenvalues are
/// close.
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

/// Computes only the eigenvalues of [`eigh`], as `torch.linalg.eigvalsh` does.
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
