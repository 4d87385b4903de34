//! The fused operations along an axis.

use crate::{
    base::{AxisSet, Bounds, Combine, DType, Order, Reducer, Result, Squares, keepdims},
    expr::{Expr, concat, graph::Operation, methods::scatter_along, stack},
};

/// With extent 1 on the axes.
pub fn sum_squares<'a>(x: Expr<'a>, squares: Squares, axes: AxisSet) -> Expr<'a> {
    let (dtype, wide) = (x.own_dtype(), x.own_dtype().compute());
    let total = |x: Expr<'a>| x.square().reduced(Operation::Reduce(Reducer::Sum, axes));
    let (plain, factor) = (total(x.clone().cast(wide)), Squares::rescaling(dtype));
    let scale =
        plain.clone().lt(Squares::least_sum(dtype)).select(factor, Expr::from(1).cast(wide));
    let scale = (plain / squares.divisor).is_finite().select(scale, factor.recip());
    let quotient = total(x.cast(wide) * &scale) / squares.divisor;
    match squares.takes_root {
        true => quotient.sqrt() / scale,
        false => quotient / &scale / scale,
    }
    .cast_unrounded(dtype)
}

pub fn rms_norm(x: Expr, eps: f64) -> Expr {
    if x.0.shape.last() == Some(&0) {
        return x * 1.0;
    }
    let [normal, _] = normalised(x, eps);
    normal
}

/// The rows over their root mean square, then that root.
fn normalised(x: Expr, eps: f64) -> [Expr; 2] {
    // In this unit no square overflows or vanishes.
    let unit = x.clone().abs().max(keepdims(-1)).maximum(eps.sqrt()).detach();
    let x = x / &unit;
    let root = (x.clone().square().mean(keepdims(-1)) + (eps.sqrt() / &unit).square()).sqrt();
    [x / &root, root * unit]
}

pub fn norm_backward<'a>(dy: Expr<'a>, x: Expr<'a>, eps: f64, centres: bool) -> Expr<'a> {
    let mean = |rows: Expr<'a>| rows.mean(keepdims(-1));
    let centred = |rows: Expr<'a>| if centres { &rows - mean(rows.clone()) } else { rows };
    // The second mean is what the first lost to rounding.
    let [normal, root] = normalised(centred(centred(x)), eps);
    let along = mean(dy.clone().mul_or_zero(normal.clone()));
    (centred(dy) - normal.mul_or_zero(along)).div_or_zero(root)
}

pub fn softmax_backward<'a>(dy: Expr<'a>, y: Expr<'a>, axis: u8, log: bool) -> Expr<'a> {
    let total = |rows: Expr<'a>| rows.sum(keepdims(isize::from(axis)));
    match log {
        true => &dy - y.exp().mul_or_zero(total(dy.clone())),
        false => y.clone().mul_or_zero(&dy - total(dy.clone().mul_or_zero(y))),
    }
}

pub fn scan(x: Expr, reducer: Reducer, axis: usize) -> Result<Expr> {
    let shape = x.extents()?;
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
    Ok(scan_in_pairs(x.reshape([outer, shape[axis], inner]), reducer)?.reshape(shape))
}

/// Along the middle one of three axes. The work is linear, and sums are pairwise.
fn scan_in_pairs<'a>(x: Expr<'a>, reducer: Reducer) -> Result<Expr<'a>> {
    let [outer, len, inner] = x.extents()?.dims()?;
    if len < 2 {
        return Ok(x);
    }
    let fold = |a: Expr<'a>, b: Expr<'a>| match reducer {
        Reducer::Sum => a + b,
        Reducer::Prod => a * b,
        Reducer::Max => a.maximum(b),
        _ => a.minimum(b),
    };
    let every_other = |start, count| x.clone().picked(1, start, 2, count);
    let (pairs, between) = (len / 2, (len - 1) / 2);
    let at_odd = scan_in_pairs(fold(every_other(0, pairs)?, every_other(1, pairs)?), reducer)?;
    let [followed, last] = at_odd.split(1, [between, pairs - between]);
    let at_even = fold(followed.clone(), every_other(2, between)?);
    let interleaved = stack(2, [followed, at_even]).reshape([outer, 2 * between, inner]);
    Ok(concat(1, [x.slice(1, ..1), interleaved, last]))
}

pub fn sort(x: Expr, order: Order, axis: u8) -> Result<Expr> {
    let positions = x.clone().argsort(axis.into(), order);
    x.gather_along(axis.into(), Bounds::Clip, positions)
}

/// In ascending order, the last value for each place is its greatest.
pub fn scatter_max(axis: u8, [target, source, index]: [Expr; 3]) -> Result<Expr> {
    // An error names an index by its position before the sort.
    let checked = index.clone().check_below(target.0.shape[usize::from(axis)]);
    let index = index.cast(DType::I64) + checked;
    let order = source.clone().argsort(axis.into(), Order::Ascending);
    let sorted = source.gather_along(axis.into(), Bounds::Clip, order.clone())?;
    let args = [target.clone(), index.take(0, order), sorted];
    Ok(scatter_along(Combine::Replace, axis.into(), args)?.maximum(target))
}
