//! The reference kernel for reductions.

use std::cmp::Ordering;

use super::program::Interpreter;
use crate::{
    base::{DType, Reducer, Result, Scalar},
    table::{Op, ReduceCall, compare, is_nan},
};

pub fn reduce(
    ReduceCall { reducer, program, shape, axes, mut output }: ReduceCall<'_>,
) -> Result<()> {
    let kept: Vec<usize> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let count = axes.iter().map(|&axis| shape[axis]).product();
    let mut interpreter = Interpreter::new(program);
    for index in 0..output.len() {
        let first = spread(index, &kept, shape);
        let value = |step| interpreter.value(first + spread(step, axes, shape), &[], None);
        let mut failure = Ok(());
        let values = (0..count)
            .map(value)
            .map_while(|value| value.map_err(|error| failure = Err(error)).ok());
        let result = fold(reducer, program.dtype(), values, count);
        failure?;
        output.set(index, result)?;
    }
    Ok(())
}

/// Converts a row-major index over `axes` into a row-major index over the whole shape.
fn spread(mut index: usize, axes: &[usize], shape: &[usize]) -> usize {
    let mut whole = 0;
    for &axis in axes.iter().rev() {
        whole += index % shape[axis] * shape[axis + 1..].iter().product::<usize>();
        index /= shape[axis];
    }
    whole
}

fn fold(
    reducer: Reducer,
    dtype: DType,
    values: impl Iterator<Item = Scalar>,
    count: usize,
) -> Scalar {
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    let combine = |op: Op| move |x, y| op.apply(wide, [x, y, x, y]);
    match reducer {
        Reducer::Sum if dtype.is_float() => Scalar::Float(sum(values.map(Scalar::to_f64))),
        Reducer::Mean => Scalar::Float(mean(values.map(Scalar::to_f64), count as f64)),
        Reducer::Sum => values.fold(Scalar::Int(0), combine(Op::Add)),
        Reducer::Prod => values.fold(Scalar::Int(1), combine(Op::Mul)),
        Reducer::Max => extreme(Ordering::Greater, values).1,
        Reducer::Min => extreme(Ordering::Less, values).1,
        Reducer::ArgMax => Scalar::UInt(extreme(Ordering::Greater, values).0),
        Reducer::ArgMin => Scalar::UInt(extreme(Ordering::Less, values).0),
    }
}

fn mean(terms: impl Iterator<Item = f64>, count: f64) -> f64 {
    // The fallback sums `term / (2 * count)`. That is less accurate, but cannot overflow unless the mean does.
    let mut halves = 0.0;
    let total = sum(terms.inspect(|term| halves += term / (2.0 * count)));
    if total.is_finite() {
        total / count
    } else if halves.is_finite() {
        (2.0 * halves).clamp(f64::MIN, f64::MAX)
    } else {
        halves
    }
}

/// Returns the position and the value of the first NaN, or else of the first maximum or minimum.
fn extreme(side: Ordering, values: impl Iterator<Item = Scalar>) -> (u64, Scalar) {
    let beats = |new, best| !is_nan(best) && (is_nan(new) || compare(new, best) == Some(side));
    let best = (0..).zip(values).reduce(|best, new| if beats(new.1, best.1) { new } else { best });
    best.unwrap_or((0, Scalar::Float(f64::NAN)))
}

/// Pairwise summation. It works like a binary counter: each carry adds two partial sums of equally many terms.
pub fn sum(terms: impl Iterator<Item = f64>) -> f64 {
    let mut partials = [0.0; 64];
    let mut depth = 0;
    for (count, mut term) in (0u64..).zip(terms) {
        for _ in 0..count.trailing_ones() {
            depth -= 1;
            term += partials[depth];
        }
        partials[depth] = term;
        depth += 1;
    }
    partials[..depth].iter().rfold(0.0, |total, partial| total + partial)
}
