//! Matrix products of floats and unquantised integers: `MatMul`, `Gemm`, `Einsum` and related operators.

use super::{cast, plus, positions, table, times};
use crate::{
    DType, Expr, Result,
    base::{ensure, error},
    einsum,
    onnx::call::Call,
};

table! {
    "MatMul", "xw", "", One(|c| matmul(c.x(0)?, c.x(1)?));
    "Gemm", "xwx", "alpha:f beta:f transA transB", One(gemm);
    "ms.FusedMatMul", "xx", "alpha:f transA transB transBatchA transBatchB", One(fused_matmul);
    "GroupedMatMul", "xxhx", "transB", One(grouped_matmul);
    "Einsum", "x*", "equation:s", One(equation);
    #[cfg(feature = "linalg")]
    "Det", "x", "", Map(|x| crate::linalg::det(x));
}

/// Applies a matrix product with NumPy's rule for vectors: a vector `a` is a row, a vector `b` is a column, and the
/// added axis is removed from the result.
pub fn with_vectors<'a>(
    [a, b]: [Expr<'a>; 2],
    product: impl FnOnce(Expr<'a>, Expr<'a>) -> Result<Expr<'a>>,
) -> Result<Expr<'a>> {
    let (has_row, has_column) = (a.shape()?.len() == 1, b.shape()?.len() == 1);
    let y = product(
        if has_row { a.unsqueeze(0) } else { a },
        if has_column { b.unsqueeze(1) } else { b },
    )?;
    let y = if has_row { y.squeeze(-2) } else { y };
    Ok(if has_column { y.squeeze(-1) } else { y })
}

pub fn matmul<'a>(a: Expr<'a>, b: Expr<'a>) -> Result<Expr<'a>> {
    let dtype = a.dtype()?;
    with_vectors([a, b], |a, b| match dtype.is_float() {
        true => Ok(a.matmul(b)),
        false => Ok(cast((a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2), dtype)),
    })
}

/// Swaps the last two axes if the attribute `flag` is set. A vector is unchanged.
pub fn transposed_if<'a>(call: &Call, flag: &str, x: Expr<'a>) -> Expr<'a> {
    if call.flag(flag, false) && x.shape().is_ok_and(|it| it.len() >= 2) {
        x.swap_axes(-2, -1)
    } else {
        x
    }
}

fn gemm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let [a, b] = [
        transposed_if(call, "transA", call.x(0)?),
        transposed_if(call, "transB", call.ranked::<2>(1)?.0),
    ];
    let [alpha, beta] = ["alpha", "beta"].map(|name| call.float(name).unwrap_or(1.0));
    Ok(plus(
        times(matmul(a, b)?, alpha),
        call.optional(2)?.filter(|_| beta != 0.0).map(|c| times(c, beta)),
    ))
}

fn fused_matmul<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let factor = |index, batch_flag, flag| -> Result<Expr<'a>> {
        let x = call.x(index)?;
        Ok(transposed_if(
            call,
            flag,
            if call.flag(batch_flag, false) { x.move_axis(0, -2) } else { x },
        ))
    };
    let product = matmul(factor(0, "transBatchA", "transA")?, factor(1, "transBatchB", "transB")?)?;
    Ok(times(product, call.float("alpha").unwrap_or(1.0)))
}

/// Sorts the selections by group, so that each group needs only one matmul.
fn grouped_matmul<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, [rows, _]), (indices, [own, selections])) = (call.ranked(0)?, call.ranked(2)?);
    ensure!(own == rows, Shape, "it has {rows} rows, but indices for {own}");
    let weights = transposed_if(call, "transB", call.ranked::<3>(1)?.0);
    let (groups, width) = (call.integers(2)?, weights.shape()?[2]);
    if groups.is_empty() {
        return Ok(super::full(&[rows, selections, width], 0, x.dtype()?));
    }
    let mut order = Vec::from_iter(0..groups.len());
    order.sort_by_key(|&it| groups[it]);
    let vector = |all: &[usize]| {
        crate::Blob::from_vec([all.len()], all.iter().map(|&it| it as i64).collect())
            .map(Expr::from)
    };
    let products = order.chunk_by(|&a, &b| groups[a] == groups[b]).map(|members| {
        matmul(
            x.clone().take(0, vector(members)? / selections),
            weights.clone().index(0, groups[members[0]] as usize),
        )
    });
    let all = positions(order.len(), 0, 1);
    let places = all.clone().scatter(0, vector(&order)?, all).reshape([rows, selections]);
    let y = crate::concat(0, products.collect::<Result<Vec<_>>>()?).take(0, places);
    Ok(plus(y, call.optional(3)?.map(|bias| bias.take(0, indices))))
}

fn equation<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let text =
        call.text("equation").ok_or_else(|| error!(Format, "the attribute equation is missing"))?;
    let dtype = call.x(0)?.dtype()?;
    let operands =
        call.all()?.into_iter().map(|x| if dtype.is_float() { x } else { x.cast(DType::I64) });
    Ok(cast(einsum(&text.replace(' ', ""), operands), dtype))
}
