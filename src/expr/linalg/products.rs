//! Cross products, outer products and matrix powers. The matrix product is [`Expr::matmul`].

use super::{inv, size_of, square};
use crate::{
    base::ensure,
    expr::{Expr, compose, eye, stack},
};

/// Computes the cross product of 3-element vectors along the last axis, as `torch.linalg.cross` does. It takes any
/// numeric dtype.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::cross(&[1, 0, 0], &[0, 1, 0]).to_vec::<i32>()?, [0, 0, 1]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cross<'a>(x: impl Into<Expr<'a>>, y: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("cross", [x.into(), y.into()], |[x, y]| {
        let [first, second] = [x.extents()?, y.extents()?];
        ensure!(
            first.last() == Some(&3) && second.last() == Some(&3),
            Shape,
            "x is {first} and y is {second}, but the last axis of both must have size 3"
        );
        let term = |i: usize, j: usize| x.clone().index(-1, i % 3) * y.clone().index(-1, j % 3);
        Ok(stack(-1, [0, 1, 2].map(|at| term(at + 1, at + 2) - term(at + 2, at + 1))))
    })
}

/// Computes the outer product along the last axes, like a batched `torch.outer`. Shapes `(.., m)` and `(.., n)` give
/// `(.., m, n)`.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linalg::outer(&[1, 2], &[1, 10]).to_vec::<i32>()?, [1, 10, 2, 20]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn outer<'a>(x: impl Into<Expr<'a>>, y: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("outer", [x.into(), y.into()], |[x, y]| {
        let [first, second] = [x.extents()?, y.extents()?];
        ensure!(
            !first.is_empty() && !second.is_empty(),
            Shape,
            "x is {first} and y is {second}, but both must have at least 1 axis"
        );
        Ok(x.unsqueeze(-1) * y.unsqueeze(-2))
    })
}

/// Raises a square matrix to an integer power by repeated squaring, as `torch.linalg.matrix_power` does. A negative
/// power uses the inverse of the matrix.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::from_vec([2, 2], vec![1.0, 1.0, 1.0, 0.0])?;
/// assert_eq!(linalg::matrix_power(&a, 10).to_vec::<f64>()?, [89.0, 55.0, 55.0, 34.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn matrix_power<'a>(a: impl Into<Expr<'a>>, power: i64) -> Expr<'a> {
    compose("matrix_power", [a.into()], |[a]| {
        let (a, count) = (square(a)?, power.unsigned_abs());
        let Some(bits) = count.checked_ilog2() else {
            return Ok(eye(size_of(&a)?, a.own_dtype()).broadcast(a.extents()?));
        };
        let base = if power < 0 { inv(a) } else { a };
        Ok((0..bits).rev().fold(base.clone(), |result, bit| {
            let squared = result.clone().matmul(result);
            if count >> bit & 1 == 1 { squared.matmul(&base) } else { squared }
        }))
    })
}
