//! The gradient rules that are too long for one line of the table in `rules`.

use std::f64::consts::PI;

use super::{
    point::Point,
    sum::{Part, Window, filled},
};
use crate::{
    base::{AxisSet, Dims, Reducer, Result, Shape, keepdims},
    expr::{
        Expr,
        compose::positions,
        concat,
        graph::{Kind, Link, Operation},
    },
};

/// Undoes a broadcast: sums `values` over the axes along which `shape` broadcasts to the shape of `values`.
pub fn summed_to<'a>(values: Expr<'a>, shape: &Shape) -> Expr<'a> {
    let Ok(own) = values.extents() else { return values };
    let extra = own.len() - shape.len();
    let repeats = |&axis: &usize| own[axis] != 1 && (axis < extra || shape[axis - extra] == 1);
    let axes = AxisSet::of((0..own.len()).filter(repeats));
    if axes.iter().next().is_none() {
        return values.reshape(shape);
    }
    values.reduced(Reducer::Sum, axes).reshape(shape)
}

/// Broadcasts the `result` of a reduction of `x` back along the reduced axes.
pub fn spread<'a>(result: Expr<'a>, x: &Expr, axes: AxisSet) -> Expr<'a> {
    result.reshape(axes.collapse(&x.0.shape)).broadcast(&x.0.shape)
}

/// The gradient of a maximum or a minimum. Elements that tie share it evenly.
pub fn extreme(Point { dy, y, x, .. }: Point, axes: AxisSet) -> Expr {
    let kept = axes.collapse(&x.0.shape);
    let wins = is_result(x, y.reshape(&kept));
    let ties = wins.clone().cast(dy.own_dtype().compute()).reduced(Reducer::Sum, axes);
    let share = (dy.clone().reshape(kept).cast(ties.own_dtype()) / ties).cast(dy.own_dtype());
    wins.select(share, 0)
}

/// Marks the elements of `x` that equal the `result` of a maximum or a minimum. A NaN always wins.
pub fn is_result<'a>(x: Expr<'a>, result: Expr<'a>) -> Expr<'a> {
    x.clone().eq(result) | x.is_nan()
}

/// The gradient of a `prod` reduction: for each element, the product of all the other elements. It uses no division, so
/// it is correct if some elements are 0.
pub fn product<'a>(Point { dy, x, .. }: Point<'a>, axes: AxisSet) -> Expr<'a> {
    let (shape, mut factors) = (x.0.shape.clone(), x);
    let mut gradient = dy.reshape(axes.collapse(&shape));
    for axis in axes.iter().filter(|&axis| shape[axis] > 1) {
        let (along, one) = (axis as isize, factors.0.shape.with_extent(axis, 1));
        let before = |x: Expr<'a>| {
            let ones = filled(1, x.own_dtype(), &one);
            concat(along, [ones, x.slice(along, ..shape[axis] - 1).cumprod(along)])
        };
        let after = before(factors.clone().flip(along)).flip(along);
        gradient = gradient.mul_or_zero(before(factors.clone())).mul_or_zero(after);
        factors = factors.prod(keepdims(along));
    }
    gradient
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

/// The gradient of a matrix product's left operand (`position` 0) or right operand (`position` 1).
pub fn matmul(Point { dy, x, other, .. }: Point, position: usize) -> Result<Part> {
    let (own, others) = (&x.0.shape, &other.0.shape);
    let full =
        if position == 0 { Shape::product(own, others) } else { Shape::product(others, own) }?;
    let dy = dy.reshape(&full);
    // The gradient is `leftᵀ right`, summed over the batch axes along which `x` is broadcast.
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
    // Compute the gradient in the operand's own layout, so that an update reads both arrays contiguously.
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

/// The gradient of `clamp` for the value (`position` 0), the lower bound (1) or the upper bound (2).
pub fn clamped(point: Point, position: usize) -> Expr {
    let [x, low, high] = [0, 1, 2].map(|position| point.arg(position));
    if position == 0 && low.0.constant.is_some() && high.0.constant.is_some() {
        // Nested selects need no arrays of bools. This is the gradient of ReLU6 and hardswish.
        let below_high = x.clone().lt(high).select(point.dy, 0);
        return summed_to(x.gt(low).select(below_high, 0), &point.x.0.shape);
    }
    let (is_open, is_closed) = (low.clone().lt(&high), low.clone().eq(&high));
    // At a tie, a bound that is an array shares the gradient with the value. At a scalar bound, the gradient is 0.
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

/// Computes `a / (a² + b²)` without overflow in the squares, and 0 at the origin.
pub fn over_squared_length<'a>(a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
    let length = a.clone().hypot(b);
    length.clone().eq(0).select(0, a / &length / length)
}

/// Computes `x - y`, but gives 0 for two equal infinities.
pub fn gap<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    (x.clone().eq(&y) & !x.clone().is_finite()).select(0, x - y)
}

pub fn gelu_tanh(x: Expr) -> Expr {
    let (scale, cubic) = ((8.0 / PI).sqrt(), x.clone().square() * 0.044715);
    let gate = (&x * scale * (&cubic + 1)).sigmoid();
    &gate + gate.clone().sigmoid_grad().mul_or_zero(x * scale * (cubic * 3 + 1))
}
