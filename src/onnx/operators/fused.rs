//! The fused operators that [patterns](crate::onnx::patterns) create. Patterns are matched before shapes are known, so
//! if the shapes do not suit the fused kernel, the rule falls back to the original operations.

use super::{
    attention::{in_pairs, rotate_pairs},
    cast, plus,
    products::matmul,
    table,
};
use crate::{
    Attend, Expr, Result, concat,
    onnx::call::{Call, axis_of},
};

table! {
    "fused.LayerNorm", "x", "axis epsilon:f", One(|c| norm(c, Expr::layer_norm));
    "fused.RmsNorm", "x", "axis epsilon:f", One(|c| norm(c, Expr::rms_norm));
    "fused.Atan2", "xx", "", One(atan2);
    "fused.Rotary", "xxxxx", "axis", One(rotary);
    "fused.Attention", "xxxxh*", "axis skips_nan targets:I powers:I", One(attention);
}

fn norm<'a>(call: &Call<'a>, rule: fn(Expr<'a>, f64) -> Expr<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let (axis, eps) = (call.axis(-1, shape.len())?, call.float("epsilon").unwrap_or(0.0));
    Ok(if axis + 1 == shape.len() {
        rule(x, eps)
    } else {
        rule(x.swap_axes(axis as isize, -1), eps).swap_axes(axis as isize, -1)
    })
}

/// Like the original pattern, this gives -π where `y` is 0 and `x` is negative. But where both are 0 it gives 0, as
/// PyTorch does. The pattern's NaN would spoil a phase spectrum wherever an FFT gives an exact zero.
fn atan2<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (y, x) = (call.x(0)?, call.x(1)?);
    Ok((-(0 - y)).atan2(x + 0))
}

/// The inputs are `x`, the cosines, the sines, and the two parts of `x` along some axis.
fn rotary<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), (cos, sin)) = (call.shaped(0)?, (call.x(1)?, call.x(2)?));
    let (axis, width) = (call.axis(-1, shape.len())?, shape[shape.len() - 1]);
    let last = |index| call.x(index)?.shape().map(|it| it.last().copied().unwrap_or(0));
    if axis + 1 == shape.len()
        && width > 0
        && [last(1)?, last(2)?, 2 * last(3)?, 2 * last(4)?] == [width; 4]
    {
        return rotate_pairs(x, [in_pairs(cos, false)?, in_pairs(sin, false)?], false);
    }
    Ok(x * cos + concat(axis as isize, [-call.x(4)?, call.x(3)?]) * sin)
}

/// The inputs are the queries, the transposed keys, the values, the additive mask, and then any scale factors. Each
/// factor has a power of 1 or -1, and a target: 0 for the queries, 1 for the keys and 2 for the scores.
fn attention<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (mut factors, v, mask) = ([call.x(0)?, call.x(1)?], call.x(2)?, call.optional(3)?);
    let (dtype, result) = (factors[0].dtype()?, v.dtype()?);
    let (v, mask) = (cast(v, dtype), mask.map(|it| cast(it, dtype)));
    let (mut scale, mut of_scores) = (1.0, Vec::new());
    let listed = call
        .ints("targets")
        .unwrap_or_default()
        .iter()
        .zip(call.ints("powers").unwrap_or_default());
    for ((&target, &power), index) in listed.zip(4..) {
        let (factor, shape) = call.shaped(index)?;
        let factor = if power < 0 { factor.recip() } else { factor };
        match (&shape[..], factors.get_mut(target as usize)) {
            ([] | [1], _) => scale *= call.blob(index)?.item()?.powi(power as i32),
            (_, Some(target)) => *target = &*target * factor,
            (_, None) => of_scores.push(factor),
        }
    }
    let [q, k] = factors;
    let scores = matmul(q.clone(), k.clone())? * scale;
    let shape = scores.shape()?;
    let scores =
        plus(of_scores.iter().fold(scores, |scores, factor| scores * factor), mask.clone());
    let axis = axis_of(call.int("axis").unwrap_or(-1), scores.shape()?.len())?;
    let has_batch = |x: &Expr| {
        x.shape().is_ok_and(|it| it.len() == shape.len() && it.starts_with(&shape[..it.len() - 2]))
    };
    let suits = shape.len() >= 2
        && axis + 1 == shape.len()
        && !shape.contains(&0)
        && scale.is_finite()
        && of_scores.is_empty();
    if suits && scores.shape()? == shape && [&q, &k, &v].into_iter().all(has_batch) {
        let how = mask.into_iter().fold(Attend::new().scale(scale), Attend::mask);
        return Ok(cast(q.attention(k.swap_axes(-2, -1), v, how), result));
    }
    // Before opset 13, softmax flattens all axes from `axis` on.
    let weights = match call.node.opset < 13 {
        true => scores.clone().flatten(axis as isize).softmax(-1).reshape(scores.shape()?),
        false => scores.softmax(axis as isize),
    };
    matmul(
        if call.flag("skips_nan", false) {
            weights.clone().is_nan().select(0, weights)
        } else {
            weights
        },
        v,
    )
    .map(|y| cast(y, result))
}
