//! Quantisation and dequantisation between floats and integer codes, and the element-wise `QLinear` operators.

use super::{along, cast, shapes::signed, table, widened};
use crate::{
    DType, Expr, Result,
    base::ensure,
    keepdims,
    onnx::call::{Call, count_of},
};

table! {
    "QuantizeLinear", "ccc", "axis block_size output_dtype:d precision:d saturate", One(quantize_linear);
    "DequantizeLinear", "ccc", "axis block_size output_dtype:d", One(dequantize_linear);
    "ms.QuantizeLinear", "ccc", "axis", One(quantize_linear);
    "ms.DequantizeLinear", "ccc", "axis", One(dequantize_linear);
    "DynamicQuantizeLinear", "c>3", "", Several(dynamic_quantize);
    "ms.QLinearAdd", "cccccccc", "", One(|c| requantized(c, decoded(c, 0)? + decoded(c, 3)?, 6));
    "ms.QLinearMul", "cccccccc", "", One(|c| requantized(c, decoded(c, 0)? * decoded(c, 3)?, 6));
    "ms.QLinearSigmoid", "ccccc", "", One(|c| requantized(c, decoded(c, 0)?.sigmoid(), 3));
    "ms.QLinearLeakyRelu", "ccccc", "alpha:f", One(|c| requantized(c, decoded(c, 0)?.leaky_relu(c.float("alpha").unwrap_or(0.01)), 3));
    "ms.QLinearGlobalAveragePool", "ccccc", "channels_last=0", One(average);
}

/// The scale or zero point at `index`, reshaped to broadcast against the first input.
fn spread<'a>(call: &Call<'a>, index: usize) -> Result<Option<Expr<'a>>> {
    let Some(values) = call.optional(index)? else { return Ok(None) };
    let (own, shape) = (values.shape()?, call.x(0)?.shape()?);
    if own.iter().all(|&it| it == 1) {
        return Ok(Some(values.reshape([])));
    }
    let axis = call.axis(1, shape.len())?;
    Ok(Some(match count_of("block_size", call.int("block_size").unwrap_or(0), 0)? {
        0 => along(values, shape[axis], axis, shape.len()),
        block => {
            values.repeat(axis as isize, block.min(shape[axis])).slice(axis as isize, ..shape[axis])
        }
    }))
}

/// Rounds `steps`, which is the input divided by the scale, and adds the zero point.
fn encode<'a>(steps: Expr<'a>, zero: Option<Expr<'a>>, dtype: DType) -> Result<Expr<'a>> {
    ensure!(!dtype.is_float(), Unsupported, "codes of {dtype} are not supported");
    let wide = widened(steps.dtype()?);
    Ok(super::plus(cast(steps.round(), wide), zero.map(|it| it.cast(wide))).cast(dtype))
}

fn decode<'a>(codes: Expr<'a>, scale: Expr<'a>, zero: Option<Expr<'a>>) -> Expr<'a> {
    zero.into_iter().fold(codes.cast(DType::F32), |x, zero| x - zero.cast(DType::F32))
        * cast(scale, DType::F32)
}

fn quantize_linear<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (scale, zero) = (spread(call, 1)?.map_or_else(|| call.x(1), Ok)?, spread(call, 2)?);
    let dtype = call.dtype("output_dtype", zero.as_ref().map_or(Ok(DType::U8), Expr::dtype)?)?;
    let precision = call.dtype("precision", scale.dtype()?)?;
    encode(cast(call.x(0)?, precision) / cast(scale, precision), zero, dtype)
}

fn dequantize_linear<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let scale = spread(call, 1)?.map_or_else(|| call.x(1), Ok)?;
    let dtype = call.dtype("output_dtype", scale.dtype()?)?;
    Ok(cast(decode(call.x(0)?, scale, spread(call, 2)?), dtype))
}

/// Dynamic quantisation to `u8`. Returns the codes, the scale and the zero point, for a range that covers all values
/// and 0.
pub fn span(x: Expr) -> Result<[Expr; 3]> {
    let [low, high] = match x.shape()?.contains(&0) {
        true => [(); 2].map(|()| Expr::from(0).cast(DType::F32)),
        false => [x.clone().min(..).minimum(0), x.clone().max(..).maximum(0)],
    };
    let scale = high.clone().eq(&low).select(1, (high - &low) / 255);
    let zero = (-low / &scale).round().cast(DType::U8);
    Ok([encode(x / &scale, Some(zero.clone()), DType::U8)?, scale, zero])
}

fn dynamic_quantize<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    span(call.x(0)?).map(Vec::from)
}

/// Dequantises the input at `index`. The next two inputs are its scale and its zero point.
fn decoded<'a>(call: &Call<'a>, index: usize) -> Result<Expr<'a>> {
    Ok(decode(
        call.x(index)?,
        call.x(index + 1)?.reshape([]),
        call.optional(index + 2)?.map(|it| it.reshape([])),
    ))
}

/// Quantises `y`, using the input at `index` as the scale and the next input as the zero point.
pub fn requantized<'a>(call: &Call<'a>, y: Expr<'a>, index: usize) -> Result<Expr<'a>> {
    let zero = call.optional(index + 1)?.map(|it| it.reshape([]));
    let dtype = zero.as_ref().unwrap_or(&call.x(0)?).dtype()?;
    encode(y / cast(call.x(index)?.reshape([]), DType::F32), zero, dtype)
}

fn average<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let axes = signed(&Vec::from_iter(2..call.x(0)?.shape()?.len()));
    requantized(call, decoded(call, 0)?.mean(keepdims(&axes[..])), 3)
}
