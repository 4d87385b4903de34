//! Reductions, cumulative sums and products, and softmax.

use super::{
    cast, full, positions,
    shapes::{axes_of, signed},
    table,
};
use crate::{
    Axes, DType, Expr, Pad, Result, keepdims,
    onnx::call::{Call, axis_of},
};

const REDUCE: &str = "axes:I keepdims noop_with_empty_axes";

table! {
    "ReduceSum", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(x.sum(axes))));
    "ReduceProd", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(x.prod(axes))));
    "ReduceMean", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(floats(x)?.mean(axes))));
    "ReduceMax", "xh", REDUCE, One(|c| reduce(c, |x, axes| extreme(x, axes, Expr::max, f64::NEG_INFINITY)));
    "ReduceMin", "xh", REDUCE, One(|c| reduce(c, |x, axes| extreme(x, axes, Expr::min, f64::INFINITY)));
    "ReduceL1", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(x.abs().sum(axes))));
    "ReduceL2", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(floats(x)?.norm(axes, 2))));
    "ReduceSumSquare", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(x.square().sum(axes))));
    "ReduceLogSum", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(floats(x)?.sum(axes).log())));
    "ReduceLogSumExp", "xh", REDUCE, One(|c| reduce(c, |x, axes| Ok(floats(x)?.logsumexp(axes))));
    "ArgMax", "c", "axis keepdims select_last_index", One(|c| position(c, Expr::argmax));
    "ArgMin", "c", "axis keepdims select_last_index", One(|c| position(c, Expr::argmin));
    "CumSum", "xh", "exclusive reverse", One(|c| running(c, Expr::cumsum, 0.0));
    "CumProd", "xh", "exclusive reverse", One(|c| running(c, Expr::cumprod, 1.0));
    "LogCumSumExp", "x", "axis", One(|c| Ok(c.x(0)?.logcumsumexp(c.axis(0, c.x(0)?.shape()?.len())? as isize)));
    "Softmax", "x", "axis", One(|c| over_rows(c, |x, axis| Ok(x.softmax(axis))));
    "LogSoftmax", "x", "axis", One(|c| over_rows(c, |x, axis| Ok(x.log_softmax(axis))));
    "Hardmax", "x", "axis", One(|c| over_rows(c, hardmax));
}

fn floats(x: Expr) -> Result<Expr> {
    Ok(if x.dtype()?.is_float() { x } else { x.cast(DType::F64) })
}

fn reduce<'a>(call: &Call<'a>, rule: fn(Expr<'a>, Axes) -> Result<Expr<'a>>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let (dtype, mut axes) =
        (x.dtype()?, axes_of(&call.list(1, "axes")?.unwrap_or_default(), shape.len())?);
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false) {
        axes.extend(0..shape.len());
    }
    let axes = &signed(&axes)[..];
    Ok(cast(
        rule(x, if call.flag("keepdims", true) { keepdims(axes) } else { axes.into() })?,
        dtype,
    ))
}

fn extreme<'a>(
    x: Expr<'a>,
    axes: Axes,
    rule: fn(Expr<'a>, Axes) -> Expr<'a>,
    of_nothing: f64,
) -> Result<Expr<'a>> {
    let dtype = x.dtype()?;
    if !x.shape()?.contains(&0) {
        return Ok(rule(x, axes));
    }
    let value = if dtype == DType::Bool { of_nothing.max(0.0) } else { of_nothing };
    Ok(full(&x.sum(axes).shape()?, value, dtype))
}

fn position<'a>(call: &Call<'a>, rule: fn(Expr<'a>, Axes) -> Expr<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let axis = call.axis(0, shape.len())? as isize;
    let axes = if call.flag("keepdims", true) { keepdims(axis) } else { axis.into() };
    Ok(match call.flag("select_last_index", false) {
        true => shape[axis as usize] as i64 - 1 - rule(x.flip(axis), axes),
        false => rule(x, axes),
    })
}

fn running<'a>(
    call: &Call<'a>,
    rule: fn(Expr<'a>, isize) -> Expr<'a>,
    first: f64,
) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let (dtype, axis) = (x.dtype()?, axis_of(call.integer(1)?, shape.len())?);
    let turned = |x: Expr<'a>| if call.flag("reverse", false) { x.flip(axis as isize) } else { x };
    let mut x = turned(x);
    if call.flag("exclusive", false) {
        x = x.pad(axis as isize, [1, 0], Pad::Constant(first)).slice(axis as isize, ..shape[axis]);
    }
    Ok(cast(turned(rule(x, axis as isize)), dtype))
}

/// Applies `rule` along `axis`. Before opset 13, all axes from `axis` on are flattened into one first.
fn over_rows<'a>(
    call: &Call<'a>,
    rule: fn(Expr<'a>, isize) -> Result<Expr<'a>>,
) -> Result<Expr<'a>> {
    let ((x, shape), is_old) = (call.shaped(0)?, call.node.opset < 13);
    let axis = call.axis(if is_old { 1 } else { -1 }, shape.len())?;
    match is_old && axis + 1 < shape.len() {
        true => Ok(rule(x.flatten(axis as isize), axis as isize)?.reshape(shape)),
        false => rule(x, axis as isize),
    }
}

fn hardmax(x: Expr, axis: isize) -> Result<Expr> {
    let (shape, dtype) = (x.shape()?, x.dtype()?);
    Ok(x.argmax(keepdims(axis))
        .eq(positions(shape[axis as usize], axis as usize, shape.len()))
        .cast(dtype))
}
