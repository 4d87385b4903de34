//! Normalisation operators: batch, instance, group, layer and RMS norms, and their variants.

use super::{
    cast, per_channel, plus, positions,
    shapes::{axes_of, signed},
    table, widened,
};
use crate::{DType, Expr, Pad, Result, base::ensure, keepdims, onnx::call::Call};

// Statistics are computed in at least `f32`, which is the default `stash_type`.
table! {
    "BatchNormalization", "xxxss>3", "epsilon:f momentum:f spatial=1 training_mode", Several(batch_norm);
    "InstanceNormalization", "xxx", "epsilon:f", One(instance_norm);
    "GroupNormalization", "xxx", "epsilon:f num_groups stash_type:d", One(group_norm);
    "LayerNormalization", "xxx>3", "axis epsilon:f stash_type:d", Several(layer_norm);
    "RMSNormalization", "xx", "axis epsilon:f stash_type:d", One(rms_norm);
    "SimplifiedLayerNormalization", "xx", "axis epsilon:f stash_type:d", One(rms_norm);
    "ms.SkipLayerNormalization", "xxxxx>4", "epsilon:f", Several(|c| skip_norm(c, true));
    "ms.SkipSimplifiedLayerNormalization", "xxxx>4", "epsilon:f", Several(|c| skip_norm(c, false));
    "ms.EmbedLayerNormalization", "ccwxxxxcc>3", "epsilon:f mask_index_type=0|1", Several(embed_norm);
    "MeanVarianceNormalization", "x", "axes:I epsilon:f", One(mean_variance);
    "LpNormalization", "x", "axis p=1|2", One(lp_norm);
    "LRN", "x", "alpha:f beta:f bias:f size", One(local_response);
}

fn epsilon(call: &Call) -> f64 {
    call.float("epsilon").unwrap_or(1e-5)
}

fn batch_norm<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (x, shape) = call.shaped(0)?;
    let (dtype, wide) = (x.dtype()?, widened(x.dtype()?));
    let x = cast(if shape.len() == 1 { x.unsqueeze(1) } else { x }, wide);
    let vector = |index| per_channel(cast(call.x(index)?, wide), shape.len());
    let finish = |y: Expr<'a>| cast(if shape.len() == 1 { y.squeeze(1) } else { y }, dtype);
    if !call.flag("training_mode", false) {
        let scale = call.derived(&[1, 4], || {
            Ok(vec![vector(1)? * (vector(4)?.detach() + epsilon(call)).rsqrt()])
        })?;
        // The mean is not folded into the bias, because a large mean would swamp the bias in rounding.
        return Ok(vec![finish((x - vector(3)?.detach()) * &scale[0] + vector(2)?)]);
    }
    let [y, mean, variance] = x.batch_norm_scaled(epsilon(call), Some([vector(1)?, vector(2)?]));
    let (kept, mut outputs) = (call.float("momentum").unwrap_or(0.9), vec![finish(y)]);
    for (index, statistic) in [(3, mean), (4, variance)] {
        let old = call.x(index)?;
        let addend = cast(statistic.flatten(0) * (1.0 - kept), old.dtype()?);
        if let Some(blob) = call.stored(index).filter(|_| call.keeps_gradients) {
            outputs[0] = outputs[0].clone().tracking(blob, kept, &addend);
        }
        outputs.push(old * kept + addend);
    }
    Ok(outputs)
}

/// Group normalisation. The scale and the bias have one element per channel, or in opset 18 one per group.
fn in_groups<'a>(call: &Call<'a>, groups: usize) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let y = x.group_norm(groups, epsilon(call));
    y.shape()?;
    let vector = |index| {
        let (vector, [len]) = call.ranked(index)?;
        per_channel(
            if len == shape[1] { vector } else { vector.repeat(0, shape[1] / groups) },
            shape.len(),
        )
    };
    Ok(y * vector(1)? + vector(2)?)
}

fn instance_norm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    in_groups(call, call.ranked::<1>(1)?.1[0])
}

fn group_norm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    in_groups(call, call.count("num_groups", None)?)
}

/// Normalises all the axes from `axis` on.
fn from_axis<'a>(call: &Call<'a>, norm: fn(Expr<'a>, f64) -> Expr<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let (axis, dtype) = (call.axis(-1, shape.len())?, x.dtype()?);
    let x = if call.dtype("stash_type", dtype)? == DType::F64 { cast(x, DType::F64) } else { x };
    let y = match axis + 1 == shape.len() {
        true => norm(x, epsilon(call)),
        false => norm(x.flatten(axis as isize), epsilon(call)).reshape(shape),
    };
    Ok(match call.optional(1)? {
        Some(scale) => cast(y, scale.dtype()?) * scale,
        None => cast(y, dtype),
    })
}

fn layer_norm<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let mut outputs = vec![plus(from_axis(call, Expr::layer_norm)?, call.optional(2)?)];
    if call.node.outputs.len() > 1 {
        let (x, shape) = call.shaped(0)?;
        let x = cast(x, call.dtype("stash_type", DType::F32)?);
        let axes = keepdims(&signed(&Vec::from_iter(call.axis(-1, shape.len())?..shape.len()))[..]);
        outputs.extend([x.clone().mean(axes.clone()), (x.var(axes, 0) + epsilon(call)).rsqrt()]);
    }
    Ok(outputs)
}

fn rms_norm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    from_axis(call, Expr::rms_norm)
}

fn skip_norm<'a>(call: &Call<'a>, centres: bool) -> Result<Vec<Expr<'a>>> {
    let eps = call.float("epsilon").unwrap_or(1e-12);
    let sum = plus(call.x(0)?, call.optional(if centres { 4 } else { 3 })?) + call.x(1)?;
    let y = match centres {
        true => plus(sum.clone().layer_norm(eps) * call.x(2)?, call.optional(3)?),
        false => sum.clone().rms_norm(eps) * call.x(2)?,
    };
    if call.node.outputs.len() == 1 {
        return Ok(vec![y]);
    }
    let wide = cast(sum.clone(), DType::F32);
    let mean = wide.clone().mean(keepdims(-1));
    let mean = if centres { mean } else { mean.zeros_like() };
    Ok(vec![y, mean.clone(), ((wide - mean).square().mean(keepdims(-1)) + eps).rsqrt(), sum])
}

fn embed_norm<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let (ids, [batch, len]) = call.ranked(0)?;
    let places = call.optional(8)?.unwrap_or_else(|| positions(len, 1, 2));
    let segments = call.optional(4)?.zip(call.optional(1)?).map(|(table, ids)| table.take(0, ids));
    let sum = plus(call.x(2)?.take(0, ids) + call.x(3)?.take(0, places), segments);
    let y =
        sum.clone().layer_norm(call.float("epsilon").unwrap_or(1e-12)) * call.x(5)? + call.x(6)?;
    let lens = call
        .optional(7)?
        .map_or_else(|| super::full(&[batch], 0, DType::I32), |mask| mask.eq(1).sum(1));
    Ok(vec![y, cast(lens, DType::I32), sum])
}

fn mean_variance<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let axes = signed(&axes_of(call.ints("axes").unwrap_or(&[0, 2, 3]), shape.len())?);
    let (dtype, axes) =
        (x.dtype()?, if axes.is_empty() { keepdims(..) } else { keepdims(&axes[..]) });
    let x = cast(x, widened(dtype));
    let deviation = x.clone().std(axes.clone(), 0) + call.float("epsilon").unwrap_or(1e-9);
    Ok(cast((&x - x.clone().mean(axes)) / deviation, dtype))
}

fn lp_norm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, shape) = call.shaped(0)?;
    let norm = x
        .clone()
        .norm(keepdims(call.axis(-1, shape.len())? as isize), call.int("p").unwrap_or(2) as f64);
    Ok(norm.clone().eq(0).select(0, x / norm))
}

fn local_response<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let ((x, shape), size) = (call.shaped(0)?, call.count("size", None)?);
    ensure!(shape.len() >= 2, Shape, "x is {shape}, but must have channels");
    let sums = x
        .clone()
        .square()
        .pad(1, [(size - 1) / 2, size / 2], Pad::Constant(0.0))
        .windows(1, size, 1)
        .sum(-1);
    let [alpha, beta, bias] = [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)]
        .map(|(name, it)| call.float(name).unwrap_or(it));
    Ok(x / (sums * (alpha / size as f64) + bias).pow(beta))
}
