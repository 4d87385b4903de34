//! Scalar functions of a matrix: determinant, trace, rank and norms.

use super::{lu, single, size_of, step, svdvals, tolerance};
use crate::{
    base::{error, keepdims},
    expr::{Expr, compose, op::Linalg},
};

/// Computes the determinant, as `torch.linalg.det` does. The gradient is correct for singular matrices too.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::det(Blob::from_vec([2, 2], vec![1.0, 2.0, 2.0, 1.0])?).item()?, -3.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn det<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    single("det", [a.into()], |[a]| {
        let [_, determinant] =
            Expr::call(Linalg::Determinant { is_logarithm: false }, lu(a)?).outputs();
        Ok(determinant)
    })
}

/// Computes the sign of the determinant and the logarithm of its absolute value, as `torch.linalg.slogdet` does. Unlike
/// [`det`], it does not overflow. For a singular matrix the results are 0 and `-inf`.
///
/// ```
/// # use blobmath::*;
/// let [sign, log] = linalg::slogdet(Expr::from(&[-1e300, 1e300]).diag(0));
/// assert_eq!((sign.item()?, log.item()?.round()), (-1.0, 1382.0));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn slogdet<'a>(a: impl Into<Expr<'a>>) -> [Expr<'a>; 2] {
    step("slogdet", [a.into()], |[a]| {
        Ok(Expr::call(Linalg::Determinant { is_logarithm: true }, lu(a)?).outputs())
    })
}

/// Sums the main diagonal of each matrix, as `numpy.linalg.trace` does. It takes any dtype. For another diagonal, use
/// `diagonal(offset).sum(-1)`.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::trace(range(0, 4, 1, 1).reshape([2, 2])).item()?, 3.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn trace<'a>(a: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("trace", [a.into()], |[a]| Ok(a.diagonal(0).sum(-1)))
}

/// Computes the rank of each matrix as an `i64`, as `torch.linalg.matrix_rank` does. The rank is the number of singular
/// values above the tolerance, and `rtol` means the same as in [`lstsq`](super::lstsq).
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::matrix_rank(Blob::full([3, 2], 1.0)?, None).item()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn matrix_rank<'a>(a: impl Into<Expr<'a>>, rtol: impl Into<Option<f64>>) -> Expr<'a> {
    single("matrix_rank", [a.into()], |[a]| {
        let (rtol, values) = (tolerance(&a, rtol.into())?, svdvals(a.detach()));
        let values = values
            .clone()
            .provided(!values.is_nan(), "a matrix holds NaN or an infinity, and so has no rank");
        Ok(values.clone().gt(values.norm(keepdims(-1), f64::INFINITY) * rtol).sum(-1))
    })
}

/// The norm that [`matrix_norm`] computes. A number converts to `MatrixNorm::Order`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatrixNorm {
    /// The square root of the sum of squares.
    Frobenius,
    /// The sum of the singular values.
    Nuclear,
    /// Order 1 is the largest column sum of absolute values, infinity is the largest row sum of absolute values, and 2
    /// is the largest singular value. The orders -1, `-inf` and -2 take the smallest instead.
    Order(f64),
}

impl<T: Into<f64>> From<T> for MatrixNorm {
    fn from(order: T) -> MatrixNorm {
        MatrixNorm::Order(order.into())
    }
}

/// Computes a norm of each matrix, as `torch.linalg.matrix_norm` does. For vector norms, use [`Expr::norm`].
///
/// ```
/// # use blobmath::*;
/// let a = Expr::from(&[3.0, -4.0]).diag(0);
/// assert_eq!(linalg::matrix_norm(&a, linalg::MatrixNorm::Frobenius).item()?, 5.0);
/// assert_eq!(linalg::matrix_norm(&a, 2).item()?, 4.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn matrix_norm<'a>(a: impl Into<Expr<'a>>, norm: impl Into<MatrixNorm>) -> Expr<'a> {
    single("matrix_norm", [a.into()], |[a]| {
        size_of(&a)?;
        let order = match norm.into() {
            MatrixNorm::Frobenius => return Ok(a.norm([-2, -1], 2)),
            MatrixNorm::Nuclear => return Ok(svdvals(a).sum(-1)),
            MatrixNorm::Order(order) => order,
        };
        let sizes = match order.abs() {
            1.0 => a.abs().sum(-2),
            2.0 => svdvals(a),
            f64::INFINITY => a.abs().sum(-1),
            _ => {
                return Err(error!(
                    Argument,
                    "the order is {order}, but must be 1, 2, infinity or one of their negatives"
                ));
            }
        };
        Ok(match order > 0.0 {
            true if sizes.extents()?.last() == Some(&0) => sizes.sum(-1),
            true => sizes.max(-1),
            false => sizes.min(-1),
        })
    })
}
