//! The rules that are too long for a line of the table.

use std::f64::consts::PI;

use super::{
    point::Point,
    sum::{Part, Rows, Window, filled, is_number},
    walk::substitute,
};
use crate::{
    base::{
        AxisSet, Bounds, Combine, DType, Dims, Loss, Reducer, Result, Shape, Squares, keepdims,
    },
    expr::{
        Expr,
        compose::positions,
        concat,
        graph::{Builder, Kind, Link, Operation},
        methods::scatter_along,
    },
    kernels::Op,
};

/// The sums over the axes along which `shape` broadcasts to that of `values`.
pub fn summed_to<'a>(values: Expr<'a>, shape: &Shape) -> Expr<'a> {
    let Ok(own) = values.extents() else { return values };
    let extra = own.len() - shape.len();
    let repeats = |&axis: &usize| own[axis] != 1 && (axis < extra || shape[axis - extra] == 1);
    let axes = AxisSet::of((0..own.len()).filter(repeats));
    if axes.iter().next().is_none() {
        return values.reshape(shape);
    }
    values.reduced(Operation::Reduce(Reducer::Sum, axes)).reshape(shape)
}

/// The result of reducing `x`, repeated along the axes.
pub fn spread<'a>(result: Expr<'a>, x: &Expr, axes: AxisSet) -> Expr<'a> {
    result.reshape(axes.collapse(&x.0.shape)).broadcast(&x.0.shape)
}

/// A root of 0 has the gradient 0.
pub fn squares(Point { dy, y, x, .. }: Point, squares: Squares, axes: AxisSet) -> Expr {
    let kept = axes.collapse(&x.0.shape);
    let (dy, y) = (dy.reshape(&kept), y.reshape(kept));
    match squares.takes_root {
        // Dividing `x` by the root first cannot overflow or underflow.
        true => (dy.div_or_zero(squares.divisor.into())).mul_or_zero(x.div_or_zero(y)),
        false => dy.div_or_zero((squares.divisor / 2.0).into()).mul_or_zero(x),
    }
}

/// The elements that tie for a maximum or a minimum share its gradient evenly.
pub fn extreme(Point { dy, y, x, .. }: Point, axes: AxisSet) -> Expr {
    let kept = axes.collapse(&x.0.shape);
    let wins = is_result(x, y.reshape(&kept));
    let ties =
        wins.clone().cast(dy.own_dtype().compute()).reduced(Operation::Reduce(Reducer::Sum, axes));
    let share = (dy.clone().reshape(kept).cast(ties.own_dtype()) / ties).cast(dy.own_dtype());
    wins.select(share, 0)
}

/// A NaN wins every maximum and minimum.
fn is_result<'a>(x: Expr<'a>, result: Expr<'a>) -> Expr<'a> {
    x.clone().eq(result) | x.is_nan()
}

/// The product of all the others, found without a division, so that zeros do no harm.
pub fn product<'a>(Point { dy, x, .. }: Point<'a>, axes: AxisSet) -> Expr<'a> {
    let (shape, mut factors) = (x.0.shape.clone(), x);
    let mut slope = dy.reshape(axes.collapse(&shape));
    for axis in axes.iter().filter(|&axis| shape[axis] > 1) {
        let (along, one) = (axis as isize, factors.0.shape.with_extent(axis, 1));
        let before = |x: Expr<'a>| {
            let ones = filled(1, x.own_dtype(), &one);
            concat(along, [ones, x.slice(along, ..shape[axis] - 1).cumprod(along)])
        };
        let after = before(factors.clone().flip(along)).flip(along);
        slope = slope.mul_or_zero(before(factors.clone())).mul_or_zero(after);
        factors = factors.prod(keepdims(along));
    }
    slope
}

/// Each result's gradient goes to the last element so far that equals it.
pub fn running_extreme(Point { dy, y, x, .. }: Point, axis: usize) -> Result<Part> {
    let zeros = filled(0, x.own_dtype(), &x.0.shape);
    let places = along(positions(x.0.shape[axis])?, axis, &x.0.shape);
    let winners = is_result(x, y).select(places, 0).cummax(axis as isize);
    scatter_along(Combine::Add, axis as isize, [zeros, winners, dy]).map(Part::Whole)
}

/// A vector, as that axis of an array of the rank of `shape`.
fn along<'a>(vector: Expr<'a>, axis: usize, shape: &Shape) -> Expr<'a> {
    vector.reshape(Shape::of((0..shape.len()).map(|it| if it == axis { shape[it] } else { 1 })))
}

pub fn slice(Point { dy, .. }: Point, axis: u8, start: usize, step: isize) -> Result<Part> {
    let (axis, shape, stride) = (usize::from(axis), dy.extents()?, step.unsigned_abs());
    let (len, dtype) = (shape[axis], dy.own_dtype());
    let span = (len - 1) * stride + 1;
    let (start, mut values) =
        if step < 0 { (start + 1 - span, dy.flip(axis as isize)) } else { (start, dy) };
    if span > len {
        let inner = shape[axis + 1..].iter().product();
        let rows = shape.count()? / inner;
        let gaps = filled(0, dtype, &[rows, stride - 1, inner].into());
        values = concat(1, [values.reshape([rows, 1, inner]), gaps])
            .reshape(shape.with_extent(axis, len * stride))
            .picked(axis, 0, 1, span)?;
    }
    Ok(Part::Window(Window { axis, start, end: start + span, values }))
}

pub fn diagonal(Point { dy, x, .. }: Point) -> Result<Part> {
    let (shape, last) = (&x.0.shape, x.0.shape.len() - 1);
    let [rows, columns] = [shape[last - 1], shape[last]];
    let is_on = positions(rows)?.unsqueeze(1).eq(positions(columns)?);
    Ok(Part::Whole(is_on.select(dy.unsqueeze(if rows <= columns { -1 } else { -2 }), 0)))
}

pub fn rows(Point { dy, other, .. }: Point, bounds: Bounds, axis: u8) -> Part {
    Part::Rows(Rows { axis, bounds, index: other, values: dy })
}

/// For the target at position 0, or the source at 1.
pub fn scattered<'a>(
    point: Point<'a>,
    position: usize,
    (combine, bounds, axis): (Combine, Bounds, u8),
) -> Result<Part<'a>> {
    let [target, source, index] = [0, 1, 2].map(|position| point.arg(position));
    let (Point { dy, y, .. }, at) = (point, usize::from(axis));
    let (dtype, count) = (dy.own_dtype(), source.0.shape[at]);
    let take = |from: Expr<'a>| {
        let shape = from.extents()?.with_extent(at, count);
        Ok(Expr::node(Operation::Gather(bounds, axis), [from, index.clone()], shape))
    };
    let put = |combine, into: Expr<'a>, values| {
        let shape = into.0.shape.clone();
        Expr::node(Operation::Scatter(combine, bounds, axis), [into, values, index.clone()], shape)
    };
    Ok(Part::Whole(match (combine, position) {
        (Combine::Add, _) => take(dy)?,
        (Combine::Replace, 0) => put(combine, dy, filled(0, dtype, &source.0.shape)),
        (Combine::Replace, _) => {
            // Of equal indices, the last one stays.
            let turns = along(positions(count)?, at, &source.0.shape);
            let places = turns.extents()?.with_extent(at, target.0.shape[at]);
            let last = put(combine, filled(0, DType::I64, &places), turns.clone());
            take(last)?.eq(turns).select(take(dy)?, 0)
        }
        (Combine::Max, _) => {
            let wins = [is_result(target, y.clone()), is_result(source, take(y)?)];
            let [stays, comes] = wins.clone().map(|wins| wins.cast(dtype));
            let share = dy / put(Combine::Add, stays, comes);
            wins[position].clone().select(if position == 0 { share } else { take(share)? }, 0)
        }
    }))
}

/// For the left factor of a product at position 0, or the right at 1.
pub fn factor(Point { dy, x, other, .. }: Point, position: usize) -> Result<Part> {
    let (own, others) = (&x.0.shape, &other.0.shape);
    let full =
        if position == 0 { Shape::product(own, others) } else { Shape::product(others, own) }?;
    let dy = dy.reshape(&full);
    // The gradient is `left` transposed times `right`, summed over the axes that `x` repeats along.
    let mut sides = if position == 0 { [turned(dy), turned(other)] } else { [other, dy] };
    let (batch, extra) = (full.len() - 2, full.len() - own.len());
    let repeats = |&axis: &usize| full[axis] > 1 && (axis < extra || own[axis - extra] == 1);
    if (0..batch).any(|axis| repeats(&axis)) {
        let kept = (0..batch).filter(|axis| !repeats(axis));
        let (summed, matrix) = ((0..batch).filter(repeats), [batch, batch + 1]);
        let order: Dims<usize> = kept.clone().chain(summed).chain(matrix).collect();
        for side in &mut sides {
            let shape = side.extents()?;
            let ones = std::iter::repeat_n(1, full.len() - shape.len());
            let shape = Shape::of(ones.chain(shape.iter().copied()));
            let stack = kept.clone().map(|axis| shape[axis]);
            let inner = order[stack.clone().count()..=batch].iter().map(|&it| shape[it]).product();
            let folded = Shape::of(stack.chain([inner, shape[batch + 1]]));
            *side = side.clone().reshape(&shape).permute(&order).reshape(folded);
        }
    }
    // In the layout of the factor, an update reads both along their rows.
    let [left, right] = sides;
    let product = match is_column_major(&x.0) {
        true => turned(turned(right).matmul(left)),
        false => turned(left).matmul(right),
    };
    Ok(Part::Whole(product.reshape(own)))
}

fn turned(matrices: Expr) -> Expr {
    matrices.swap_axes(-1, -2)
}

fn is_column_major(matrices: &Link) -> bool {
    let last = matrices.shape.len() - 1;
    match &matrices.kind {
        Kind::View(view) => matches!(view.layout().strides(), &[.., 1, across] if across > 1),
        &Kind::Apply(Operation::Swap(a, b)) => usize::from(a.min(b)) == last - 1,
        _ => false,
    }
}

pub fn backward<'a>(operation: Operation, dy: Expr<'a>, values: Expr<'a>) -> Expr<'a> {
    let shape = values.0.shape.clone();
    Expr::node(operation, [dy, values], shape)
}

/// `values`, with zeros where the label is ignored. The classes are on axis 1.
pub fn counted_rows<'a>(values: Expr<'a>, labels: Expr<'a>, options: Loss) -> Expr<'a> {
    match options.ignored {
        Some(ignored) => labels.unsqueeze(1).cast(DType::I64).eq(ignored).select(0, values),
        None => values,
    }
}

/// How the gradient of the mean cross-entropy changes with the logits.
pub fn curvature(Point { dy, x, other: labels, .. }: Point, options: Loss) -> Expr {
    let (wide, rows) = (x.own_dtype().compute(), x.0.shape.with_extent(1, 1));
    let count = counted_rows(filled(1, wide, &rows), labels.clone(), options).sum(..).maximum(1);
    let change = backward(Operation::SoftmaxBackward { axis: 1, log: false }, dy, x.softmax(1));
    counted_rows(change / count, labels, options)
}

/// The user's expression for this input, with the gradient in place of the closure's argument.
pub fn own_rule(point: Point) -> Result<Part> {
    let Point { dy, y, .. } = &point;
    // A loss's own gradient is 1, and a product with that would cost a pass.
    let made = substitute(y.0.arg(2), [y.0.upstream(), &dy.0], |step, args| match &args {
        [Some(factor), Some(one), None]
            if matches!(step.operation(), Some(Operation::Map(Op::Mul | Op::MulOrZero)))
                && is_number(one, 1)
                && factor.result == step.result =>
        {
            factor.clone()
        }
        _ => Builder::repeat(step, args),
    })?;
    Ok(Part::Whole(Expr(made)))
}

/// For the value at position 0, the lower bound at 1, or the upper at 2.
pub fn clamped(point: Point, position: usize) -> Expr {
    let [x, low, high] = [0, 1, 2].map(|position| point.arg(position));
    let (is_open, is_closed) = (low.clone().lt(&high), low.clone().eq(&high));
    // A bound that is an array shares a tie. At a bare number, the gradient is 0.
    let [at_low, at_high] = [&low, &high]
        .map(|bound| bound.0.constant.map_or_else(|| x.clone().eq(bound), |_| false.into()));
    let (wins, ties) = match position {
        0 => (x.clone().gt(low) & x.lt(high) | is_closed & &at_low, at_low | at_high),
        1 => (x.lt(low) & (is_closed | &is_open), at_low),
        _ => (x.gt(&high) | low.gt(high), at_high),
    };
    let Point { dy, x: wanted, .. } = point;
    summed_to(wins.select(&dy, (ties & is_open).select(&dy * 0.5, 0)), &wanted.0.shape)
}

pub fn halved_at_ties(Point { dy, x, other, .. }: Point) -> Expr {
    x.eq(other).select(&dy * 0.5, dy)
}

/// `a / (a² + b²)`, where no square overflows, and 0 at the origin.
pub fn over_squared_length<'a>(a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
    let length = a.clone().hypot(b);
    length.clone().eq(0).select(0, a / &length / length)
}

/// `x - y`, but 0 for two equal infinities.
pub fn gap<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    (x.clone().eq(&y) & !x.clone().is_finite()).select(0, x - y)
}

pub fn gelu_tanh(x: Expr) -> Expr {
    let (scale, cubic) = ((8.0 / PI).sqrt(), x.clone().square() * 0.044715);
    let gate = (&x * scale * (&cubic + 1)).sigmoid();
    &gate + gate.clone().sigmoid_grad().mul_or_zero(x * scale * (cubic * 3 + 1))
}
