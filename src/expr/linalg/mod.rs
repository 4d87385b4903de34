//! Linear algebra: the array API standard's `linalg` extension. Values and gradients match PyTorch's. This module needs
//! the Cargo feature `linalg`.
//!
//! Each function treats the last two axes as matrices, and broadcasts the batch axes before them. Operands are floats
//! of the same dtype, and 16-bit floats are computed in `f32`. On a GPU context the factorisations and solvers run on
//! the host.
//!
//! Where a function needs an invertible or a positive definite matrix, any other matrix is an `Argument` error that
//! names its index in the batch. A matrix that holds NaN or an infinity gives NaN.
//!
//! ```
//! use blobmath::*;
//!
//! let a = Blob::from_vec([2, 2], vec![4.0, 2.0, 2.0, 2.0])?;
//! let x = linalg::solve(&a, &[2.0, 0.0]);
//! assert_eq!(x.to_vec::<f64>()?, [1.0, -1.0]);
//! assert_eq!(linalg::det(&a).grad(&a).to_vec::<f64>()?, [2.0, -2.0, -2.0, 4.0]);
//! # Ok::<(), Error>(())
//! ```

mod factors;
mod measures;
mod products;
mod solvers;

pub use factors::{Factors, cholesky, eigh, eigvalsh, qr, svd, svdvals};
pub use measures::{MatrixNorm, det, matrix_norm, matrix_rank, slogdet, trace};
pub use products::{cross, matrix_power, outer};
pub use solvers::{cholesky_solve, inv, lstsq, pinv, solve, solve_triangular};

pub use super::op::Triangular;
use super::{Expr, compose, op::Linalg};
use crate::{
    base::{DType, Precision, Result, ensure},
    context::current::with_precision,
};

/// Builds a linear algebra operation with `M` results. It checks that the operands have the same float dtype and that
/// the first one holds matrices. `rule` receives the operands as `f32` or `f64`. It runs under `Precision::F32`, so no
/// matrix product in it or in its gradient uses reduced precision.
#[track_caller]
fn step<'a, const N: usize, const M: usize>(
    name: &'static str,
    args: [Expr<'a>; N],
    rule: impl FnOnce([Expr<'a>; N]) -> Result<[Expr<'a>; M]>,
) -> [Expr<'a>; M] {
    let mut results = None;
    let first = compose(name, args, |args| {
        let dtype =
            args.iter().try_fold(args[0].0.result, |all, it| all.unify(it.0.result))?.dtype();
        dtype.require_float("the matrix")?;
        size_of(&args[0])?;
        let wide = args.map(|it| it.cast(dtype.compute()));
        let narrow = |it: Expr<'a>| if it.own_dtype().is_float() { it.cast(dtype) } else { it };
        Ok(results.insert(with_precision(Precision::F32, || rule(wide))?.map(narrow))[0].clone())
    });
    results.unwrap_or_else(|| std::array::from_fn(|_| first.clone()))
}

/// [`step`] with one result.
#[track_caller]
fn single<'a, const N: usize>(
    name: &'static str,
    args: [Expr<'a>; N],
    rule: impl FnOnce([Expr<'a>; N]) -> Result<Expr<'a>>,
) -> Expr<'a> {
    let [result] = step(name, args, |args| rule(args).map(|it| [it]));
    result
}

/// The numbers of rows and columns of each matrix in `a`.
fn size_of(a: &Expr) -> Result<[usize; 2]> {
    let shape = a.extents()?;
    ensure!(shape.len() >= 2, Shape, "the matrix is {shape}, but must have at least 2 axes");
    Ok([shape[shape.len() - 2], shape[shape.len() - 1]])
}

fn square(a: Expr) -> Result<Expr> {
    let [rows, columns] = size_of(&a)?;
    ensure!(rows == columns, Shape, "the matrix is {}, but must be square", a.0.shape);
    Ok(a)
}

/// The LU factorisation of a square matrix: its factors and its pivots.
fn lu(a: Expr) -> Result<[Expr; 2]> {
    let [factors, pivots] = Expr::call(Linalg::Lu, [square(a)?]).outputs();
    Ok([factors, pivots.detach()])
}

/// Returns `rtol`, or its default. Singular values up to this fraction of the largest one count as 0. `a` must already
/// be `f32` or `f64`.
fn tolerance(a: &Expr, rtol: Option<f64>) -> Result<f64> {
    let ([rows, columns], is_double) = (size_of(a)?, a.own_dtype() == DType::F64);
    let rtol = rtol.unwrap_or(
        rows.max(columns) as f64 * if is_double { f64::EPSILON } else { f32::EPSILON.into() },
    );
    ensure!(rtol >= 0.0, Argument, "rtol is {rtol}, but must be 0 or more");
    Ok(rtol)
}
