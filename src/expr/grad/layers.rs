//! The rules of convolutions, attention, rotations and quantised products.

use super::{point::Point, slopes::summed_to, sum::Part};
use crate::{
    base::{Convolution, Encoding, Pairs, Result, Scoring, Window},
    expr::{
        Expr,
        compose::positions,
        decompose::attention::{Parts, paired},
        graph::Operation,
    },
};

/// Each of the three forms has the other two for its gradients.
pub fn convolved(
    p: Point,
    position: usize,
    (form, window, groups): (Convolution, Window, u32),
) -> Expr {
    use Convolution::*;
    let (form, factors) = match (form, position) {
        (Forward, 0) => (Transposed, [p.dy, p.other]),
        (Forward, _) => (Weights, [p.other, p.dy]),
        (Transposed, 0) => (Forward, [p.dy, p.other]),
        (Transposed, _) => (Weights, [p.dy, p.other]),
        (Weights, 0) => (Transposed, [p.other, p.dy]),
        (Weights, _) => (Forward, [p.other, p.dy]),
    };
    Expr::node(Operation::Convolve(form, window, groups), factors, p.x.0.shape.clone())
}

pub fn unbundled(p: Point, position: usize) -> Result<Part> {
    let start: usize = (0..position).map(|at| p.y.0.arg(at).shape.iter().product::<usize>()).sum();
    let [n, heads, rows, width] = p.x.0.shape.dims()?;
    let own = p.dy.slice(0, start..start + p.x.0.shape.count()?);
    Ok(Part::Whole(own.reshape([n, rows, heads, width]).swap_axes(1, 2)))
}

pub fn attended(Point { dy, y, x, .. }: Point, scoring: Scoring) -> Expr {
    let (operation, shape) = (Operation::AttentionBackward(scoring), x.0.shape.clone());
    let mask = y.0.args[1].clone();
    let results = Expr::bundle([y, dy]);
    match mask {
        Some(mask) => Expr::node(operation, [x, results, Expr(mask)], shape),
        None => Expr::node(operation, [x, results], shape),
    }
}

/// This one takes memory for all the scores.
pub fn mask(Point { dy, y, x, .. }: Point, scoring: Scoring) -> Expr {
    summed_to(Parts::of(&y.0, scoring).of_scores(dy), &x.0.shape).cast(x.own_dtype())
}

pub fn turned(p: Point, position: usize, pairs: Pairs) -> Result<Part> {
    if position == 0 {
        let args = [p.dy.clone(), p.arg(1), -p.arg(2)];
        return Ok(Part::Whole(Expr::node(Operation::Rotary(pairs), args, p.x.0.shape.clone())));
    }
    let ((dy, axis), (x, _)) = (paired(p.dy, pairs)?, paired(p.other, pairs)?);
    let [[da, db], [a, b]] = [dy, x].map(|it| [it.clone().index(axis, 0), it.index(axis, 1)]);
    Ok(Part::Whole(match position {
        1 => da.mul_or_zero(a) + db.mul_or_zero(b),
        _ => db.mul_or_zero(a) - da.mul_or_zero(b),
    }))
}

/// As if `x` had not been rounded. The weights are dequantised a band at a time.
pub fn through_quantized(Point { dy, x, other, .. }: Point, encoding: Encoding) -> Result<Part> {
    const BAND_WEIGHTS: usize = 1 << 22;
    let [rows, terms] = [&dy, &x].map(|it| it.0.shape[it.0.shape.len() - 1]);
    let (all, height) = (positions(rows)?, BAND_WEIGHTS.div_ceil(terms));
    let bands = (0..rows).step_by(height).map(|first| {
        let band = first..rows.min(first + height);
        let weights = other.clone().dequantized(encoding, rows, all.clone().slice(0, band.clone()));
        dy.clone().slice(-1, band).matmul(weights)
    });
    Ok(Part::Whole(bands.reduce(|sum, band| sum + band).expect("a matrix has rows")))
}
