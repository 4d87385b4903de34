use super::{Expr, compose::position_dtype, graph::Builder};
use crate::{
    base::{DType, Element, Result, Scalar, ensure, error},
    blob::View,
};

/// Returns the vector `start + i * step` up to but excluding `stop`, like `torch.arange`, with each value repeated
/// `repeat` times. It takes no memory, unless it is broadcast so widely that storing it once is much faster.
///
/// Integers are counted exactly. Floats are computed in `f64`, and no value is at or past `stop` after rounding. A zero
/// step, a zero repeat or a non-finite argument gives an `Argument` error when the expression is evaluated.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(range(0, 3, 1, 2).eval()?.to_vec::<i32>()?, [0, 0, 1, 1, 2, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn range<T: Element>(start: T, stop: T, step: T, repeat: usize) -> Expr<'static> {
    let builder = Builder::here();
    build([start, stop, step].map(T::to_scalar), T::DTYPE, repeat)
        .unwrap_or_else(|error| Expr(builder.invalid(error.during("range"))))
}

#[track_caller]
fn build(
    arguments @ [start, stop, step]: [Scalar; 3],
    dtype: DType,
    repeat: usize,
) -> Result<Expr<'static>> {
    ensure!(dtype != DType::Bool, DType, "the arguments are bool, but must be numbers");
    let is_valid = arguments.iter().all(|x| x.to_f64().is_finite()) && step.to_f64() != 0.0;
    ensure!(
        is_valid,
        Argument,
        "start, stop and step are {start}, {stop} and {step}, but all must be finite, and step must not be 0"
    );
    ensure!(repeat > 0, Argument, "repeat is 0, but must be 1 or more");

    let count = if dtype.is_float() {
        count_floats(arguments.map(Scalar::to_f64), dtype)
    } else {
        let [start, stop, step] = arguments.map(|x| x.to_whole().unwrap_or_default());
        (((stop - start) * step.signum()).max(0) as u128).div_ceil(step.unsigned_abs())
    };
    let len = count.checked_mul(repeat as u128).and_then(|len| usize::try_from(len).ok());
    let mut index = View::counter(len.ok_or_else(|| {
        error!(Shape, "the length overflows: {count} values, each repeated {repeat} times")
    })?)?
    .expr();
    if repeat > 1 && count > 0 {
        index = index / repeat;
    }
    // Intermediate integers may wrap. That is harmless, because each final value fits in the dtype.
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    let scalar = |value: Scalar| Expr::scalar(value.cast(wide));
    let index = if wide.size() == 8 && wide.is_integer() {
        index
    } else {
        index.cast(position_dtype(count as usize))
    }
    .cast(wide);
    let scaled = if step.to_f64() == 1.0 { index } else { index * scalar(step) };
    let starts_at_zero = start.to_f64() == 0.0 && step.to_f64() > 0.0;
    Ok(if starts_at_zero { scaled } else { scaled + scalar(start) }.cast(dtype))
}

fn count_floats([start, stop, step]: [f64; 3], dtype: DType) -> u128 {
    let is_before_stop = |i: u128| {
        let value = Scalar::Float(start + i as f64 * step).cast(dtype).to_f64();
        if step > 0.0 { value < stop } else { value > stop }
    };
    // With a tiny step, very many values may round to `stop`. The values are monotonic, so use a binary search.
    let (mut low, mut high) = (0, ((stop - start) / step).ceil() as u128);
    while low < high {
        let middle = low.midpoint(high);
        if is_before_stop(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
