//! Random operators. They sample from the generator of the calling thread's context, so a node's own `seed` is not
//! supported.

use super::table;
use crate::{
    Blob, DType, Expr, Result,
    base::ensure,
    onnx::{call::Call, tensors},
    sample_gaussian, sample_uniform, sample_with_replacement,
};

table! {
    "RandomNormal", "", "shape:I dtype:d mean:f scale:f", [Random] One(normal);
    "RandomNormalLike", "c", "dtype:d mean:f scale:f", [Random] One(normal);
    "RandomUniform", "", "shape:I dtype:d low:f high:f", [Random] One(uniform);
    "RandomUniformLike", "c", "dtype:d low:f high:f", [Random] One(uniform);
    "Bernoulli", "c", "dtype:d", [Random] One(bernoulli);
    "Multinomial", "h", "dtype:d sample_size", [Random] One(multinomial);
    "Dropout", "xhh>2", "ratio:f seed", [Random] Several(dropout);
}

fn result(call: &Call) -> Result<Blob> {
    match call.optional(0)? {
        Some(like) => Blob::zeros(like.shape()?, call.dtype("dtype", like.dtype()?)?),
        None => Blob::zeros(
            tensors::extents(call.ints("shape").unwrap_or_default())?,
            call.dtype("dtype", DType::F32)?,
        ),
    }
}

fn normal<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let mut blob = result(call)?;
    sample_gaussian(
        call.float("mean").unwrap_or(0.0),
        call.float("scale").unwrap_or(1.0),
        &mut blob,
    )
    .map(|()| blob.into())
}

fn uniform<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let mut blob = result(call)?;
    sample_uniform(call.float("low").unwrap_or(0.0), call.float("high").unwrap_or(1.0), &mut blob)
        .map(|()| blob.into())
}

fn bernoulli<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (probabilities, shape) = call.shaped(0)?;
    let dtype = call.dtype("dtype", probabilities.dtype()?)?;
    Ok(Expr::from(Blob::uniform(shape, 0, 1)?).lt(probabilities.cast(DType::F32)).cast(dtype))
}

fn multinomial<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let shape = [call.ranked::<2>(0)?.1[0], call.count("sample_size", 1)?];
    tensors::checked_len(&shape)?;
    let mut classes = Blob::zeros(shape, call.dtype("dtype", DType::I32)?)?;
    sample_with_replacement(call.blob(0)?, &mut classes).map(|()| classes.into())
}

fn dropout<'a>(call: &Call<'a>) -> Result<Vec<Expr<'a>>> {
    let ((x, shape), ratio) = (call.shaped(0)?, call.number_or(1, 0.5)?);
    if call.integer_or(2, 0)? == 0 || ratio == 0.0 {
        let dtype = if call.node.opset < 10 { x.dtype()? } else { DType::Bool };
        return Ok(vec![x, super::full(&shape, 1, dtype)]);
    }
    ensure!(
        call.int("seed").is_none(),
        Unsupported,
        "the attribute seed is not supported: use `current::seed`"
    );
    ensure!(
        (0.0..1.0).contains(&ratio),
        Argument,
        "the ratio is {ratio}, but must be from 0 to below 1"
    );
    let is_kept = Expr::from(Blob::uniform(shape, 0, 1)?).ge(ratio);
    Ok(vec![is_kept.clone().select(x / (1.0 - ratio), 0), is_kept])
}
