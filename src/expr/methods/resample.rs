//! Resizes images with any interpolation filter, one axis at a time.

use crate::{
    base::{Bounds, DType, Resize, Result},
    expr::{Expr, compose::positions},
};

/// Up to this many taps, a chain of element-wise additions is faster than a reduction.
const FEW_TAPS: usize = 16;

/// Resizes the spatial axes of `(n, channels, ..)` to `size`. If `scale` is given, the samples are `1 / scale` input
/// elements apart.
pub(super) fn resample<'a>(
    x: Expr<'a>,
    size: &[usize],
    scale: Option<f64>,
    how: Resize,
) -> Result<Expr<'a>> {
    let (image, dtype) = (x.extents()?, x.own_dtype());
    let (mut x, mut is_transposed) = (x.fixed(), false);
    for (&from, &to) in image[2..].iter().zip(size) {
        if from != to {
            let spacing = scale.map_or([from as f64, to as f64], |scale| [1.0, scale]);
            if is_transposed {
                // This identity gather stores the transposed array once, since the code below reads each element
                // several times.
                x = x.gather(2, Bounds::Clip, positions(from)?)?;
            }
            x = along_first_axis(x, to, spacing, how)?;
        }
        // Rotate each spatial axis to the front in turn, where a gather copies long contiguous runs.
        (x, is_transposed) = (x.move_axis(2, -1), true);
    }
    Ok(x.cast(dtype))
}

/// Resizes the first spatial axis to `to` elements. The distance between samples is `over / under`. The division comes
/// last, so that whole-number positions stay exact.
fn along_first_axis<'a>(
    x: Expr<'a>,
    to: usize,
    [over, under]: [f64; 2],
    how: Resize,
) -> Result<Expr<'a>> {
    let (shape, dtype, at) = (x.extents()?, x.own_dtype(), positions(to)?.cast(DType::F64));
    // Element `i` covers the interval from `i` to `i + 1`.
    let centres = match how {
        Resize::Nearest => at * over / under,
        _ if how.aligns_corners() => at * (shape[2] - 1) / (to - 1).max(1) + 0.5,
        _ => (at + 0.5) * over / under,
    };
    if how.taps() == 1 {
        return x.gather(2, Bounds::Clip, centres.floor().cast(DType::I64));
    }
    dtype.require_float("x")?;
    let stretch = if how.is_antialiased() { (over / under).max(1.0) } else { 1.0 };
    let (centres, span) = (centres.unsqueeze(1), how.taps() as f64 * stretch);
    let places =
        (&centres - (span - 1.0) / 2.0).floor() + positions(span.ceil() as usize)?.cast(DType::F64);
    let mut weights = filter((&places + 0.5 - centres) / stretch, how);
    if how.is_antialiased() {
        weights = (places.clone().ge(0) & places.clone().lt(shape[2])).select(weights, 0);
        weights = &weights / weights.clone().sum(1).unsqueeze(1);
    }
    let weights = (3..shape.len()).fold(weights.cast(dtype.compute()), |it, _| it.unsqueeze(-1));
    let (x, places, taps) =
        (x.cast(dtype.compute()), places.cast(DType::I64), span.ceil() as usize);
    if taps > FEW_TAPS {
        return Ok(x.gather(2, Bounds::Clip, places)?.mul_or_zero(weights).sum(3));
    }
    let term = |tap| {
        Result::Ok(
            x.clone()
                .gather(2, Bounds::Clip, places.clone().index(1, tap))?
                .mul_or_zero(weights.clone().index(1, tap)),
        )
    };
    (1..taps).try_fold(term(0)?, |sum, tap| Ok(sum + term(tap)?))
}

/// The weight of a neighbour at this distance, by the triangle filter or Keys's cubic filter.
fn filter(distance: Expr, how: Resize) -> Expr {
    let distance = distance.abs();
    if how.taps() == 2 {
        return (1 - distance).maximum(0);
    }
    let [near, far] = cubic(&distance, if how.is_antialiased() { -0.5 } else { -0.75 });
    distance.clone().lt(1).select(near, distance.lt(2).select(far, 0))
}

/// The two pieces of Keys's cubic filter: for distances below 1, and from 1 to 2. `a` is its derivative at distance 1.
pub(super) fn cubic<'a>(distance: &Expr<'a>, a: f64) -> [Expr<'a>; 2] {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance.clone().square() + 1;
    [near, (distance - 1) * (distance - 2).square() * a]
}
