//! Matrix factorisations and solvers, built on `faer`.
//!
//! Each call of `faer` runs on one thread. Our threads divide up the matrices of a batch, or the strips of one large
//! matrix. The strips' borders depend only on the shapes, so results are bit-identical for any thread count.

mod batch;
mod cholesky;
mod least_squares;
mod lu;
mod qr;
mod spectral;
mod team;

use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, SubAssign};

use batch::Batch;
use bytemuck::Pod;
use faer::{
    MatMut, MatRef, Par,
    dyn_stack::{MemBuffer, StackReq},
    linalg::triangular_solve::{
        solve_lower_triangular_in_place, solve_unit_lower_triangular_in_place,
        solve_unit_upper_triangular_in_place, solve_upper_triangular_in_place,
    },
    traits::RealField,
};

use super::Cpu;
use crate::{
    base::{DType, Element, Result, ensure, error},
    expr::op::{Linalg, Triangular},
    table::Call,
};

/// `f32` or `f64`.
trait Number:
    RealField
    + Element
    + Pod
    + Into<f64>
    + Add<Output = Self>
    + Neg<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
{
    fn of(value: f64) -> Self;

    /// An integer key that orders values by magnitude, with NaN above infinity.
    type Rank: Ord + Copy + Default;
    fn rank(self) -> Self::Rank;

    fn is_zero(self) -> bool {
        self.into() == 0.0
    }
}

macro_rules! numbers {
    ($($T:ty: $Rank:ty),*) => {$(
        impl Number for $T {
            #[inline(always)]
            fn of(value: f64) -> $T {
                value as $T
            }

            type Rank = $Rank;

            #[inline(always)]
            fn rank(self) -> $Rank {
                self.abs().to_bits().cast_signed()
            }
        }
    )*};
}
numbers!(f32: i32, f64: i64);

pub fn run(cpu: &Cpu, &operation: &Linalg, call: Call) -> Result<()> {
    match call.inputs()[0].dtype() {
        DType::F32 => run_as::<f32>(Batch::new(cpu, operation, call)),
        _ => run_as::<f64>(Batch::new(cpu, operation, call)),
    }
}

fn run_as<T: Number>(batch: Batch) -> Result<()> {
    let [m, n] = batch.size;
    match batch.operation {
        Linalg::Cholesky => {
            batch.each(0, &|team, _, [a], [l]| cholesky::factor::<T>(team, n, a, l))
        }
        Linalg::SolveTriangular { triangle, is_transposed } => {
            batch.each::<T, 2, 1>(0, &|team, _, [a, b], [x]| {
                let a = by_rows(a, n, n);
                if !triangle.has_unit_diagonal {
                    require_regular(a)?;
                }
                x.copy_from_slice(b);
                let (a, triangle) = if is_transposed {
                    (a.transpose(), triangle.transposed())
                } else {
                    (a, triangle)
                };
                team.strips(by_rows_mut(x, n, b.len() / n), n * n, &|_, x| {
                    substitute(a, triangle, x);
                    Ok(())
                })
            })
        }
        Linalg::Lu => batch
            .each(0, &|team, _, [a], [factors, pivots]| lu::factor::<T>(team, a, factors, pivots)),
        Linalg::LuSolve { is_transposed } => {
            batch.each(0, &|team, _, [factors, pivots, b], [x]| {
                lu::Factors::<T>::new(factors, pivots).solve(team, is_transposed, b, x)
            })
        }
        Linalg::Inverse => batch.each(0, &|team, _, [factors, pivots], [x]| {
            lu::Factors::<T>::new(factors, pivots).invert(team, x)
        }),
        Linalg::Determinant { is_logarithm } => {
            batch.each(0, &|_, _, [factors, pivots], [sign, value]| {
                [sign[0], value[0]] =
                    lu::Factors::<T>::new(factors, pivots).determinant(is_logarithm).map(T::of);
                Ok(())
            })
        }
        Linalg::Qr { is_full } => {
            let columns = if is_full { m } else { m.min(n) };
            batch.each(qr::scratch([m, n]) + m * columns, &|team, scratch, [a], [q, r]| {
                qr::decompose::<T>(team, scratch, [m, n, columns], a, [q, r])
            })
        }
        Linalg::Svd { is_full } => batch.each(
            spectral::svd_scratch([m, n], Some(is_full)),
            &|team, scratch, [a], [u, s, vh]| {
                spectral::svd::<T>(team, scratch, [m, n], a, s, Some((is_full, [u, vh])))
            },
        ),
        Linalg::SingularValues => batch
            .each(spectral::svd_scratch([m, n], None), &|team, scratch, [a], [s]| {
                spectral::svd::<T>(team, scratch, [m, n], a, s, None)
            }),
        Linalg::Eigh => batch.each(2 * n * n, &|team, scratch, [a], [values, vectors]| {
            spectral::eigh::<T>(team, scratch, a, values, Some(vectors))
        }),
        Linalg::Eigenvalues => batch.each(n * n, &|team, scratch, [a], [values]| {
            spectral::eigh::<T>(team, scratch, a, values, None)
        }),
        Linalg::LeastSquares { rtol } => {
            let size = [m, n, batch.right_sides()];
            batch.each(least_squares::scratch(size), &|team, scratch, [a, b], [x]| {
                least_squares::solve::<T>(team, scratch, size, rtol, [a, b], x)
            })
        }
    }
}

fn by_rows<T>(values: &[T], rows: usize, columns: usize) -> MatRef<'_, T> {
    MatRef::from_row_major_slice(values, rows, columns)
}

fn by_rows_mut<T>(values: &mut [T], rows: usize, columns: usize) -> MatMut<'_, T> {
    MatMut::from_row_major_slice_mut(values, rows, columns)
}

fn by_columns_mut<T>(values: &mut [T], rows: usize, columns: usize) -> MatMut<'_, T> {
    MatMut::from_column_major_slice_mut(values, rows, columns)
}

/// Column `at` of a column-major matrix, as a slice.
#[inline(always)]
fn column<T>(matrix: MatRef<'_, T>, at: usize) -> &[T] {
    matrix.col(at).try_as_col_major().expect("the matrix is column-major").as_slice()
}

#[inline(always)]
fn column_mut<T>(matrix: MatMut<'_, T>, at: usize) -> &mut [T] {
    matrix.col_mut(at).try_as_col_major_mut().expect("the matrix is column-major").as_slice_mut()
}

/// Takes the next `len` elements of scratch.
fn take<'s, T>(scratch: &mut &'s mut [T], len: usize) -> &'s mut [T] {
    scratch.split_off_mut(..len).expect("enough scratch was reserved")
}

/// Allocates the workspace that a `faer` function requests.
fn workspace(request: StackReq) -> Result<MemBuffer> {
    MemBuffer::try_new(request)
        .map_err(|_| error!(OutOfMemory, "the system refused memory for the workspace"))
}

/// `y -= factor * x`
#[inline(always)]
fn subtract<T: Number>(y: &mut [T], factor: T, x: &[T]) {
    y.iter_mut().zip(x).for_each(|(y, &x)| *y -= factor * x);
}

#[inline(always)]
fn dot<T: Number>(x: &[T], y: &[T]) -> T {
    let ((xs, x_rest), (ys, y_rest), mut sum) =
        (x.as_chunks::<8>(), y[..x.len()].as_chunks::<8>(), T::of(0.0));
    if !xs.is_empty() {
        let mut lanes = [sum; 8];
        for (x, y) in xs.iter().zip(ys) {
            (0..8).for_each(|lane| lanes[lane] += x[lane] * y[lane]);
        }
        // Without `black_box`, the compiler vectorises the loop to suit this final sum, with half as many lanes.
        let [a, b, c, d, e, f, g, h] = std::hint::black_box(lanes);
        sum = ((a + e) + (c + g)) + ((b + f) + (d + h));
    }
    x_rest.iter().zip(y_rest).for_each(|(&x, &y)| sum += x * y);
    sum
}

/// Runs `work` on `n`, which becomes a constant for 2x2 to 4x4 matrices, so that the loops unroll.
#[inline(always)]
fn unrolled<R>(n: usize, work: impl FnOnce(usize) -> R) -> R {
    match n {
        2 => work(2),
        3 => work(3),
        4 => work(4),
        _ => work(n),
    }
}

fn require_regular<T: Number>(triangle: MatRef<T>) -> Result<()> {
    ensure!((0..triangle.nrows()).all(|at| !triangle[(at, at)].is_zero()), Argument, "is singular");
    Ok(())
}

/// Solves a triangular system in place: `x` holds the right-hand sides before, and the solution after.
fn substitute<T: Number>(a: MatRef<T>, triangle: Triangular, x: MatMut<T>) {
    match (triangle.is_lower, triangle.has_unit_diagonal) {
        (true, false) => solve_lower_triangular_in_place(a, x, Par::Seq),
        (true, true) => solve_unit_lower_triangular_in_place(a, x, Par::Seq),
        (false, false) => solve_upper_triangular_in_place(a, x, Par::Seq),
        (false, true) => solve_unit_upper_triangular_in_place(a, x, Par::Seq),
    }
}
