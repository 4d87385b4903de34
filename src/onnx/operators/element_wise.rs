//! Arithmetic, comparisons, activations and conversions.

use super::{cast, table, times};
use crate::{
    Blob, DType, Expr, Result,
    base::{ensure, error},
    onnx::call::Call,
};

table! {
    "Abs", "x", "", Map(|x| x.abs());
    "Acos", "x", "", Map(|x| x.acos());
    "Acosh", "x", "", Map(|x| x.acosh());
    "Asin", "x", "", Map(|x| x.asin());
    "Asinh", "x", "", Map(|x| x.asinh());
    "Atan", "x", "", Map(|x| x.atan());
    "Atanh", "x", "", Map(|x| x.atanh());
    "BitwiseNot", "x", "", Map(|x| !x);
    "Ceil", "x", "", Map(|x| x.ceil());
    "Cos", "x", "", Map(|x| x.cos());
    "Cosh", "x", "", Map(|x| x.cosh());
    "Erf", "x", "", Map(|x| x.erf());
    "Exp", "x", "", Map(|x| x.exp());
    "Expm1", "x", "", Map(|x| x.expm1());
    "Floor", "x", "", Map(|x| x.floor());
    "HardSwish", "x", "", Map(|x| x.hardswish());
    "IsNaN", "x", "", Map(|x| x.is_nan());
    "Log", "x", "", Map(|x| x.log());
    "Log1p", "x", "", Map(|x| x.log1p());
    "Mish", "x", "", Map(|x| x.mish());
    "Neg", "x", "", Map(|x| -x);
    "Not", "x", "", Map(|x| !x);
    "Reciprocal", "x", "", Map(|x| x.recip());
    "Relu", "x", "", Map(|x| x.relu());
    "Round", "x", "", Map(|x| x.round());
    "Sigmoid", "x", "", Map(|x| x.sigmoid());
    "Sign", "x", "", Map(|x| x.sign());
    "Sin", "x", "", Map(|x| x.sin());
    "Sinh", "x", "", Map(|x| x.sinh());
    "Softplus", "x", "", Map(|x| x.softplus());
    "Softsign", "x", "", Map(|x| &x / (x.clone().abs() + 1));
    "Sqrt", "x", "", Map(|x| x.sqrt());
    "Tan", "x", "", Map(|x| x.tan());
    "Tanh", "x", "", Map(|x| x.tanh());
    "ms.Gelu", "x", "", Map(|x| x.gelu());

    "Add", "xx", "", Zip(|a, b| a + b);
    "Sub", "xx", "", Zip(|a, b| a - b);
    "Mul", "xx", "", Zip(|a, b| a * b);
    "Div", "xx", "", Zip(|a, b| a / b);
    "And", "xx", "", Zip(|a, b| a & b);
    "Or", "xx", "", Zip(|a, b| a | b);
    "Xor", "xx", "", Zip(|a, b| a ^ b);
    "BitwiseAnd", "xx", "", Zip(|a, b| a & b);
    "BitwiseOr", "xx", "", Zip(|a, b| a | b);
    "BitwiseXor", "xx", "", Zip(|a, b| a ^ b);
    "Equal", "cc", "", Zip(|a, b| a.eq(b));
    "Greater", "cc", "", Zip(|a, b| a.gt(b));
    "GreaterOrEqual", "cc", "", Zip(|a, b| a.ge(b));
    "Less", "cc", "", Zip(|a, b| a.lt(b));
    "LessOrEqual", "cc", "", Zip(|a, b| a.le(b));
    "PRelu", "xx", "", One(|c| Ok(c.x(0)?.gt(0).select(c.x(0)?, c.x(0)? * c.operand(1)?)));
    "ms.BiasGelu", "xx", "", Zip(|a, b| (a + b).gelu());
    "ms.FastGelu", "xx", "", One(|c| Ok(super::plus(c.x(0)?, c.optional(1)?).gelu_tanh()));

    "Max", "x*", "", One(|c| fold(c, Expr::maximum));
    "Min", "x*", "", One(|c| fold(c, Expr::minimum));
    "Sum", "x*", "", One(|c| fold(c, |a, b| a + b));
    "Mean", "x*", "", One(|c| Ok(fold(c, |a, b| a + b)? / c.inputs.len()));
    "Pow", "xc", "", One(pow);
    "Mod", "xx", "fmod", One(modulo);
    "BitShift", "xx", "direction=left|right", One(shift);
    "Where", "cxx", "", One(select);
    "Clip", "xcc", "min:f max:f", One(clip);
    "IsInf", "x", "detect_negative detect_positive", One(is_inf);

    "Elu", "x", "alpha:f", One(|c| activation(c, "elu"));
    "LeakyRelu", "x", "alpha:f", One(|c| activation(c, "leakyrelu"));
    "HardSigmoid", "x", "alpha:f beta:f", One(|c| activation(c, "hardsigmoid"));
    "ThresholdedRelu", "x", "alpha:f", One(|c| activation(c, "thresholdedrelu"));
    "Celu", "x", "alpha:f", One(celu);
    "Selu", "x", "alpha:f gamma:f", One(selu);
    "Shrink", "x", "bias:f lambd:f", One(shrink);
    "Gelu", "x", "approximate=none|tanh", One(gelu);
    "GeGLU", "xx", "approximate=none|tanh", One(|c| Ok(gelu(c)? * c.x(1)?));
    "Swish", "x", "alpha:f", One(|c| swish(c, 1.0));
    "SwiGLU", "xx", "alpha:f", One(|c| Ok(swish(c, 1.0)? * c.x(1)?));
    "ms.QuickGelu", "x", "alpha:f", One(|c| swish(c, 1.702));

    // `saturate` and `round_mode` apply only to 8-bit floats.
    "Cast", "x", "to:d saturate round_mode:s", One(|c| Ok(cast(c.x(0)?, c.dtype("to", None)?)));
    "CastLike", "xc", "saturate round_mode:s", One(|c| Ok(cast(c.x(0)?, c.x(1)?.dtype()?)));
    "BitCast", "h", "to:d", One(bit_cast);
}

fn fold<'a>(call: &Call<'a>, combine: fn(Expr<'a>, Expr<'a>) -> Expr<'a>) -> Result<Expr<'a>> {
    (1..call.inputs.len()).try_fold(call.x(0)?, |all, index| Ok(combine(all, call.operand(index)?)))
}

fn pow<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, y) = (call.x(0)?, call.x(1)?);
    let dtype = x.dtype()?;
    Ok(match call.number(1) {
        Some(1.0) => x,
        Some(2.0) => x.square(),
        Some(3.0) => x.clone().square() * x,
        Some(0.5) if dtype.is_float() => x.sqrt(),
        Some(exponent) if dtype.is_float() => x.pow(exponent),
        _ if dtype.is_float() || !y.dtype()?.is_float() => x.pow(cast(y, dtype)),
        _ => x.cast(DType::F64).pow(cast(y, DType::F64)).cast(dtype),
    })
}

fn modulo<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let [a, b] = call.pair()?;
    Ok(match call.flag("fmod", false) {
        false => a.remainder(b),
        true if call.x(0)?.dtype()?.is_float() => a.fmod(b),
        true => &a - &a / &b * b,
    })
}

fn shift<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let [a, b] = call.pair()?;
    let direction = call
        .text("direction")
        .ok_or_else(|| error!(Format, "the attribute direction is missing"))?;
    Ok(if direction == "left" { a << b } else { a >> b })
}

fn select<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let dtype = call.x(1)?.dtype()?;
    Ok(call.x(0)?.select(call.operand(1)?, call.operand(2)?).cast(dtype))
}

fn clip<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let bound = |index, name| match call.has(index) {
        true => call.operand(index).map(Some),
        false => Ok(call.float(name).map(Expr::from)),
    };
    let x = call.x(0)?;
    Ok(match (bound(1, "min")?, bound(2, "max")?) {
        (Some(low), Some(high)) => x.clamp(low, high),
        (Some(low), None) => x.maximum(low),
        (None, Some(high)) => x.minimum(high),
        (None, None) => x,
    })
}

fn is_inf<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let x = call.x(0)?;
    Ok(match ["detect_negative", "detect_positive"].map(|name| call.flag(name, true)) {
        [true, true] => x.is_inf(),
        [true, false] => x.eq(f64::NEG_INFINITY),
        [false, true] => x.eq(f64::INFINITY),
        [false, false] => x.is_inf().zeros_like(),
    })
}

fn activation<'a>(call: &Call<'a>, name: &str) -> Result<Expr<'a>> {
    let activate = activation_named(
        name,
        &mut call.float("alpha").into_iter(),
        &mut call.float("beta").into_iter(),
    );
    Ok(activate(call.x(0)?))
}

/// Looks up an activation by the name that the recurrent operators use. It consumes from `alphas` and `betas` only the
/// parameters that this activation has.
pub fn activation_named<'n>(
    name: &'n str,
    alphas: &mut dyn Iterator<Item = f64>,
    betas: &mut dyn Iterator<Item = f64>,
) -> impl Fn(Expr) -> Expr + use<'n> {
    let [alpha, beta] = match name {
        "leakyrelu" => [alphas.next().unwrap_or(0.01), 0.0],
        "elu" | "thresholdedrelu" => [alphas.next().unwrap_or(1.0), 0.0],
        "hardsigmoid" => [alphas.next().unwrap_or(0.2), betas.next().unwrap_or(0.5)],
        "affine" => [alphas.next().unwrap_or(1.0), betas.next().unwrap_or(0.0)],
        "scaledtanh" => [alphas.next().unwrap_or(1.0), betas.next().unwrap_or(1.0)],
        _ => [0.0; 2],
    };
    move |x| match name {
        "leakyrelu" => x.leaky_relu(alpha),
        "elu" => x.elu(alpha),
        "thresholdedrelu" => x.clone().gt(alpha).select(x, 0),
        "hardsigmoid" => (x * alpha + beta).clamp(0, 1),
        "affine" => x * alpha + beta,
        "scaledtanh" => (x * beta).tanh() * alpha,
        "relu" => x.relu(),
        "sigmoid" => x.sigmoid(),
        "softplus" => x.softplus(),
        "softsign" => &x / (x.clone().abs() + 1),
        _ => x.tanh(),
    }
}

fn celu<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, alpha) = (call.x(0)?, call.float("alpha").unwrap_or(1.0));
    Ok(x.clone().gt(0).select(&x, (&x / alpha).expm1() * alpha))
}

fn selu<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let alpha = call.float("alpha").unwrap_or(1.673_263_192_176_818_8);
    Ok(call.x(0)?.elu(alpha) * call.float("gamma").unwrap_or(1.050_701_022_148_132_3))
}

fn shrink<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (x, bias) = (call.x(0)?, call.float("bias").unwrap_or(0.0));
    Ok(x.clone()
        .abs()
        .gt(call.float("lambd").unwrap_or(0.5))
        .select(&x - x.clone().sign() * bias, 0))
}

fn gelu<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    call.x(0).map(if call.text("approximate") == Some("tanh") {
        Expr::gelu_tanh
    } else {
        Expr::gelu
    })
}

fn swish<'a>(call: &Call<'a>, default: f64) -> Result<Expr<'a>> {
    let (x, alpha) = (call.x(0)?, call.float("alpha").unwrap_or(default));
    Ok(if alpha == 1.0 { x.silu() } else { times(x.clone(), alpha).sigmoid() * x })
}

fn bit_cast<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (blob, dtype) = (call.blob(0)?, call.dtype("to", None)?);
    ensure!(
        blob.dtype().size() == dtype.size(),
        DType,
        "{} and {dtype} differ in size",
        blob.dtype()
    );
    let copy = |bytes: &mut [u8]| blob.view().into_bytes().map(|from| bytes.copy_from_slice(from));
    Blob::from_bytes(blob.shape().clone(), dtype, copy).map(Expr::from)
}
