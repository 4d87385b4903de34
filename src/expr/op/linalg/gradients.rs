//! The gradients of factorisations and solvers. The gradient of a symmetric input is symmetric, as in PyTorch.

use super::{
    Linalg::{self, *},
    Triangular,
};
use crate::{
    base::{DType, Result, ensure, keepdims},
    expr::{Expr, concat, eye, grad::Backward},
};

pub fn give(operation: Linalg, at: &mut Backward) -> Result<()> {
    let [a] = at.inputs();
    let gradient = match operation {
        Cholesky => cholesky(at.output(0), at.upstream(0)),
        SolveTriangular { triangle, is_transposed } => {
            let of_b = substitute(&a, triangle, !is_transposed, at.upstream(0));
            at.give(1, of_b.clone());
            let (whole, skipped) = (
                of_system(of_b, at.output(0), is_transposed),
                isize::from(triangle.has_unit_diagonal),
            );
            if triangle.is_lower { whole.tril(-skipped) } else { whole.triu(skipped) }
        }
        Lu => at.upstream(0),
        LuSolve { is_transposed } => {
            let [_, pivots] = at.inputs();
            let of_b =
                Expr::call(LuSolve { is_transposed: !is_transposed }, [a, pivots, at.upstream(0)]);
            at.give(2, of_b.clone());
            of_system(of_b, at.output(0), is_transposed)
        }
        Inverse => of_system(mt(at.output(0)).matmul(at.upstream(0)), at.output(0), false),
        Determinant { is_logarithm } => {
            let Some(dy) = at.upstream_if_any(1) else { return Ok(()) };
            let lu: [_; 2] = at.inputs();
            let (dy, lu) = if is_logarithm { (dy, lu) } else { without_zero_pivots(dy, lu) };
            dy.unsqueeze(-1).unsqueeze(-1).mul_or_zero(mt(Expr::call(Inverse, lu)))
        }
        Qr { is_full } => {
            qr(a, is_full, [0, 1].map(|it| at.output(it)), [0, 1].map(|it| at.upstream(it)))?
        }
        Svd { .. } => svd(
            [0, 1, 2].map(|it| at.output(it)),
            at.upstream(1),
            [0, 2].map(|it| at.upstream_if_any(it)),
        )?,
        SingularValues => {
            svd(Expr::call(Svd { is_full: false }, [a]).outputs(), at.upstream(0), [None, None])?
        }
        Eigh => eigh([0, 1].map(|it| at.output(it)), at.upstream(0), at.upstream_if_any(1))?,
        Eigenvalues => eigh(Expr::call(Eigh, [a]).outputs(), at.upstream(0), None)?,
        LeastSquares { rtol } => {
            let ([_, b], x, dx, inverse) =
                (at.inputs(), at.output(0), at.upstream(0), pseudoinverse(a.clone(), rtol)?);
            let of_b = mt(&inverse).matmul(&dx);
            at.give(1, of_b.clone());
            let of_residual = (b - a.clone().matmul(&x)).matmul(mt(inverse.clone().matmul(&of_b)));
            let of_null_space = mt(inverse).matmul(&x).matmul(mt(dx - mt(a).matmul(&of_b)));
            of_system(of_b, x, false) + of_residual + of_null_space
        }
    };
    at.give(0, gradient);
    Ok(())
}

/// The transpose of each matrix.
fn mt<'a>(x: impl Into<Expr<'a>>) -> Expr<'a> {
    x.into().swap_axes(-1, -2)
}

pub fn substitute<'a>(
    a: &Expr<'a>,
    triangle: Triangular,
    is_transposed: bool,
    b: Expr<'a>,
) -> Expr<'a> {
    Expr::call(SolveTriangular { triangle, is_transposed }, [a.clone(), b])
}

/// Computes the pseudoinverse by least squares against an identity matrix. A tall matrix is transposed first, so that
/// the identity is the smaller one.
pub fn pseudoinverse(a: Expr, rtol: f64) -> Result<Expr> {
    let shape = a.extents()?;
    let [rows, columns] = [shape.axis(-2)?, shape.axis(-1)?];
    if shape[rows] > shape[columns] {
        return pseudoinverse(mt(a), rtol).map(mt);
    }
    let identity =
        eye([shape[rows]; 2], a.own_dtype()).broadcast(shape.with_extent(columns, shape[rows]));
    Ok(Expr::call(LeastSquares { rtol }, [a, identity]))
}

/// Returns the gradient of `a` in the system `a x = b`, given the gradient of `b` and the solution `x`.
fn of_system<'a>(of_b: Expr<'a>, x: Expr<'a>, is_transposed: bool) -> Expr<'a> {
    -if is_transposed { x.matmul(mt(of_b)) } else { of_b.matmul(mt(x)) }
}

/// Returns the symmetric matrices that have the same lower triangles as `x`.
fn mirrored(x: Expr) -> Expr {
    x.clone().tril(0) + mt(x.tril(-1))
}

fn cholesky<'a>(l: Expr<'a>, dl: Expr<'a>) -> Expr<'a> {
    let half = substitute(&l, Triangular::LOWER, true, mirrored(mt(&l).matmul(dl.tril(0))) * 0.5);
    substitute(&l, Triangular::LOWER, true, mt(half))
}

/// A determinant's gradient is the determinant times the transposed inverse. At a singular matrix that product has a
/// limit, and replacing the zero pivots by values the size of a rounding error comes as close to it as the dtype
/// allows. Returns `dy` times the determinant, and the adjusted LU factors.
fn without_zero_pivots<'a>(
    dy: Expr<'a>,
    [factors, pivots]: [Expr<'a>; 2],
) -> (Expr<'a>, [Expr<'a>; 2]) {
    let epsilon =
        if factors.own_dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let diagonal = factors.clone().detach().diagonal(0);
    let greatest = diagonal.clone().norm(keepdims(-1), f64::INFINITY);
    let tiny = greatest.clone().gt(0).select(greatest, 1) * epsilon;
    let lu = [factors + diagonal.eq(0).select(tiny, 0).diag_embed(0), pivots];
    let [_, determinant] = Expr::call(Determinant { is_logarithm: false }, lu.clone()).outputs();
    (dy * determinant, lu)
}

fn qr<'a>(
    a: Expr<'a>,
    is_full: bool,
    [q, r]: [Expr<'a>; 2],
    [dq, dr]: [Expr<'a>; 2],
) -> Result<Expr<'a>> {
    let shape = a.extents()?;
    let [m, n] = [shape[shape.len() - 2], shape[shape.len() - 1]];
    ensure!(
        !is_full || m <= n,
        Unsupported,
        "the full factors of a tall matrix have no gradient: use `Factors::Reduced`"
    );
    // `q` depends only on the first `k` columns of `a`. The other columns are only multiplied by `qᵀ`.
    let k = m.min(n);
    let (square, [dr, d_rest]) = (r.slice(-1, ..k), dr.triu(0).split(-1, [k, n - k]));
    let dq = if n > k { dq + a.slice(-1, k..).matmul(mt(&d_rest)) } else { dq };
    let middle = mirrored(square.clone().matmul(mt(dr)) - mt(&dq).matmul(&q));
    let of_square =
        mt(substitute(&square, Triangular::UPPER, false, mt(dq + q.clone().matmul(middle))));
    Ok(if n > k { concat(-1, [of_square, q.matmul(d_rest)]) } else { of_square })
}

/// Computes `x - xᵀ`, divided by the gaps `values[j] - values[i]`. If two values are equal, and the loss does not
/// depend on how their vectors are chosen, the quotient is 0.
fn over_gaps<'a>(x: Expr<'a>, values: &Expr<'a>) -> Result<Expr<'a>> {
    let k = *values.extents()?.last().expect("the values have at least one axis");
    let gaps =
        values.clone().unsqueeze(-2) - values.clone().unsqueeze(-1) + eye([k, k], x.own_dtype());
    Ok((&x - mt(&x)).div_or_zero(gaps))
}

fn eigh<'a>(
    [values, vectors]: [Expr<'a>; 2],
    d_values: Expr<'a>,
    d_vectors: Option<Expr<'a>>,
) -> Result<Expr<'a>> {
    let mut left = &vectors * d_values.unsqueeze(-2);
    if let Some(d_vectors) = d_vectors {
        left = left
            + vectors.clone().matmul(over_gaps(mt(&vectors).matmul(d_vectors), &values)? * 0.5);
    }
    Ok(left.matmul(mt(vectors)))
}

/// As in PyTorch, the singular vectors beyond the number of singular values pass no gradient.
fn svd<'a>(
    [u, s, vh]: [Expr<'a>; 3],
    ds: Expr<'a>,
    [du, dvh]: [Option<Expr<'a>>; 2],
) -> Result<Expr<'a>> {
    let k = *s.extents()?.last().expect("the values have at least one axis");
    let (u, v, row) = (u.slice(-1, ..k), mt(vh).slice(-1, ..k), s.clone().unsqueeze(-2));
    // The contribution of the gradient of one set of singular vectors, as a matrix that is then multiplied by the other
    // set.
    let part = |basis: &Expr<'a>, gradient: Expr<'a>| {
        let (gradient, shape) = (gradient.slice(-1, ..k), basis.extents()?);
        let inside = mt(basis).matmul(&gradient);
        let turn = basis
            .clone()
            .matmul((over_gaps(inside.clone(), &s)? * &row).div_or_zero(&row + mt(&row)));
        let is_square = shape[shape.len() - 2] == k;
        Result::Ok(if is_square {
            turn
        } else {
            turn + (gradient - basis.clone().matmul(inside)).div_or_zero(row.clone())
        })
    };
    let mut left = &u * ds.unsqueeze(-2);
    if let Some(du) = du {
        left = left + part(&u, du)?;
    }
    let gradient = left.matmul(mt(&v));
    Ok(match dvh {
        Some(dvh) => gradient + u.matmul(mt(part(&v, mt(dvh))?)),
        None => gradient,
    })
}
