//! Factorisations and solvers. Only the CPU has kernels for them.

mod gradients;

pub(in crate::expr) use gradients::{pseudoinverse, substitute};

use crate::{
    base::{DType, Result, Shape},
    expr::{
        grad::Backward,
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// A factorisation or a solver, applied to each matrix of a batch. The operands are all `f32` or all `f64`, and have
/// the same batch axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Linalg {
    Cholesky,
    /// The inputs are `a` and `b`.
    SolveTriangular {
        triangle: Triangular,
        is_transposed: bool,
    },
    /// Returns the LU factors and the pivots, which only the next three operations read. In the backward pass, the
    /// factors stand for the matrix itself.
    Lu,
    /// The inputs are the LU factors, the pivots and `b`.
    LuSolve {
        is_transposed: bool,
    },
    /// The inputs are the LU factors and the pivots.
    Inverse,
    /// The inputs are the LU factors and the pivots. The first output is the determinant's sign.
    Determinant {
        is_logarithm: bool,
    },
    Qr {
        is_full: bool,
    },
    Svd {
        is_full: bool,
    },
    SingularValues,
    Eigh,
    Eigenvalues,
    /// The inputs are `a` and `b`.
    LeastSquares {
        rtol: f64,
    },
}
use Linalg::*;

/// Which part of a matrix [`solve_triangular`](crate::linalg::solve_triangular) reads.
///
/// ```
/// # use blobmath::*;
/// let a = Blob::full([2, 2], 4.0)?;
/// let x = linalg::solve_triangular(&a, &[1.0, 1.0], linalg::Triangular::LOWER.unit_diagonal());
/// assert_eq!(x.to_vec::<f64>()?, [1.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Triangular {
    pub(crate) is_lower: bool,
    pub(crate) has_unit_diagonal: bool,
}

impl Triangular {
    /// The lower triangle, including the diagonal.
    pub const LOWER: Triangular = Triangular { is_lower: true, has_unit_diagonal: false };
    /// The upper triangle, including the diagonal.
    pub const UPPER: Triangular = Triangular { is_lower: false, has_unit_diagonal: false };

    /// Treats the diagonal as ones without reading it, like PyTorch's `unitriangular=True`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = linalg::solve_triangular(Blob::full([1, 1], 0.0)?, &[3.0], linalg::Triangular::UPPER.unit_diagonal());
    /// assert_eq!(x.item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub const fn unit_diagonal(self) -> Triangular {
        Triangular { has_unit_diagonal: true, ..self }
    }

    pub(crate) fn transposed(self) -> Triangular {
        Triangular { is_lower: !self.is_lower, ..self }
    }
}

impl Primitive for Linalg {
    fn name(&self) -> &'static str {
        match self {
            Cholesky => "cholesky",
            SolveTriangular { .. } => "solve_triangular",
            Lu => "lu",
            LuSolve { .. } => "lu_solve",
            Inverse => "inv",
            Determinant { .. } => "det",
            Qr { .. } => "qr",
            Svd { .. } => "svd",
            SingularValues => "svdvals",
            Eigh => "eigh",
            Eigenvalues => "eigvalsh",
            LeastSquares { .. } => "lstsq",
        }
    }

    fn traits(&self) -> Traits {
        Traits::ON_HOST
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        require!(!inputs.is_empty() && inputs[0].shape.len() >= 2);
        let (a, b) = (&inputs[0], &inputs[inputs.len() - 1]);
        let (leading, &[m, n]) =
            a.shape.split_last_chunk().expect("a matrix has at least two axes");
        let with = |last: &[usize]| a.with_shape(Shape::of(leading.iter().chain(last).copied()));
        let (k, sides) = (m.min(n), b.shape.last().copied().unwrap_or(0));
        require!(matches!(a.dtype, DType::F32 | DType::F64));
        require!(
            m == n || matches!(self, Qr { .. } | Svd { .. } | SingularValues | LeastSquares { .. })
        );
        match self {
            SolveTriangular { .. } | LeastSquares { .. } => {
                require!(inputs[1..] == [with(&[m, sides])])
            }
            LuSolve { .. } => require!(inputs[1..] == [with(&[n]), with(&[n, sides])]),
            Inverse | Determinant { .. } => require!(inputs[1..] == [with(&[n])]),
            _ => exactly::<1>(inputs).map(drop)?,
        }
        let outputs: &[&[usize]] = match self {
            Cholesky | Inverse => &[&[n, n]],
            SolveTriangular { .. } | LuSolve { .. } | LeastSquares { .. } => &[&[n, sides]],
            Lu => &[&[n, n], &[n]],
            Determinant { .. } => &[&[], &[]],
            Qr { is_full: true } => &[&[m, m], &[m, n]],
            Qr { is_full: false } => &[&[m, k], &[k, n]],
            Svd { is_full: true } => &[&[m, m], &[k], &[n, n]],
            Svd { is_full: false } => &[&[m, k], &[k], &[k, n]],
            SingularValues | Eigenvalues => &[&[k]],
            Eigh => &[&[n], &[n, n]],
        };
        Ok(outputs.iter().map(|last| with(last)).collect())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        let (a, b) = (&inputs[0], &inputs[inputs.len() - 1]);
        let (&[m, n], sides) = (a.shape.last_chunk()?, *b.shape.last()? as f64);
        let k = m.min(n) as f64;
        let per_element = match self {
            Cholesky => k / 3.0,
            SolveTriangular { .. } => sides,
            Lu => 2.0 * k / 3.0,
            LuSolve { .. } => 2.0 * sides,
            Inverse | Eigenvalues => 4.0 * k / 3.0,
            Determinant { .. } => return None,
            Qr { .. } | SingularValues => 8.0 * k / 3.0,
            Eigh => 5.0 * k,
            Svd { .. } => 10.0 * k,
            LeastSquares { .. } => 2.0 * k + 4.0 * sides,
        };
        Some(a.len() as f64 * per_element)
    }
}

impl Definition for Linalg {
    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        gradients::give(*self, at)
    }
}
