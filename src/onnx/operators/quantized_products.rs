//! Exact integer matmuls and convolutions of quantised tensors, and `MatMulNBits` for low-bit weights.

use super::{
    along, cast,
    convolution::{convolve, window_and, window_of, with_bias},
    full, per_channel, plus, positions,
    products::{matmul, transposed_if, with_vectors},
    quantized::{requantized, span},
    table, times,
};
use crate::{
    Blob, DType, Encoding, Expr, Quantized, Result, base::ensure, current::on_host, f16, keepdims,
    onnx::call::Call,
};

table! {
    "MatMulInteger", "cccc", "", One(|c| product(c, Codes::of(c, [0, 2])?, [1, 3]));
    "QLinearMatMul", "cccccccc", "", One(|c| requantized(c, scaled(c, product(c, Codes::of(c, [0, 2])?, [3, 5])?, c.x(1)?, 4)?, 6));
    "ms.MatMulIntegerToFloat", "ccccccx", "transB", One(to_float);
    "ms.DynamicQuantizeMatMul", "ccccx", "", One(dynamic_matmul);
    "ms.QGemm", "ccccccccc", "alpha:f transA transB", One(gemm);
    "ConvInteger", "cccc", window_and!("group"), One(|c| integer_conv(c, [0, 2], [1, 3]));
    "QLinearConv", "ccccccccc", window_and!("group"), One(linear_conv);
    "fused.QuantizedConv", "ccccccx", window_and!("group"), One(conv_to_float);
    "ms.MatMulNBits", "xccc-x", "K N bits=2|4|8 block_size accuracy_level weight_prepacked=0", One(few_bits);
}

/// A quantised operand: its codes converted to `i8`, and its zero point as `i32`.
struct Codes<'a> {
    values: Expr<'a>,
    zero: Expr<'a>,
}

impl<'a> Codes<'a> {
    fn new(values: Expr<'a>, zero: Option<Expr<'a>>) -> Result<Self> {
        let (dtype, zero) = (values.dtype()?, zero.unwrap_or(0.into()).cast(DType::I32));
        ensure!(
            matches!(dtype, DType::I8 | DType::U8),
            DType,
            "an operand is {dtype}, but must be i8 or u8"
        );
        let zero = if zero.shape()?.iter().all(|&it| it == 1) { zero.reshape([]) } else { zero };
        Ok(match dtype {
            DType::U8 => Codes { values: (values ^ 128).cast(DType::I8), zero: zero - 128 },
            _ => Codes { values, zero },
        })
    }

    fn of(call: &Call<'a>, [values, zero]: [usize; 2]) -> Result<Self> {
        Codes::new(call.x(values)?, call.optional(zero)?)
    }
}

/// The operand that is usually constant, with the values that are precomputed from it.
struct Weights<'a> {
    codes: Codes<'a>,
    /// For each output, the sum of its weights after their zero point is subtracted.
    sums: Expr<'a>,
    has_zero: bool,
}

impl<'a> Weights<'a> {
    fn new(
        call: &Call<'a>,
        inputs: [usize; 2],
        sums: impl FnOnce(&Codes<'a>) -> Result<Expr<'a>>,
    ) -> Result<Self> {
        let (mut codes, is_unsigned) =
            (Codes::of(call, inputs)?, call.x(inputs[0])?.dtype()? == DType::U8);
        let derived = call.derived(&inputs, || {
            Ok([sums(&codes)?]
                .into_iter()
                .chain(is_unsigned.then(|| codes.values.clone()))
                .collect())
        })?;
        codes.values = derived.get(1).cloned().unwrap_or(codes.values);
        let is_plain = |zeros: &Blob| {
            zeros
                .view()
                .into_bytes()
                .is_ok_and(|all| all.iter().all(|&it| it == u8::from(is_unsigned) << 7))
        };
        let has_zero = if call.has(inputs[1]) {
            !call.stored(inputs[1]).is_some_and(is_plain)
        } else {
            is_unsigned
        };
        Ok(Weights { codes, sums: derived[0].clone(), has_zero })
    }
}

/// Turns a vector of per-row scales or zero points into a column, so that it broadcasts over the rows.
fn per_row(values: Expr) -> Result<Expr> {
    Ok(if matches!(values.shape()?[..], [len] if len > 1) { values.unsqueeze(1) } else { values })
}

fn product<'a>(call: &Call<'a>, a: Codes<'a>, b: [usize; 2]) -> Result<Expr<'a>> {
    with_vectors([a.values, call.x(b[0])?], |values, matrix| {
        let shape = matrix.shape()?;
        ensure!(shape.len() >= 2, Shape, "an operand is a scalar, but must have an axis");
        let as_matrix = |codes: &Codes<'a>| {
            let is_matrix = codes.values.shape().is_ok_and(|it| it == shape);
            transposed_if(
                call,
                "transB",
                if is_matrix {
                    codes.values.clone()
                } else {
                    codes.values.clone().reshape(&shape[..])
                },
            )
        };
        let depth = values.shape()?.last().map_or(0, |&it| it as i32);
        let sums = |x: Expr<'a>, axis: isize| x.sum(keepdims(axis)).cast(DType::I32);
        let b = Weights::new(call, b, |it| Ok(sums(as_matrix(it), -2) - &it.zero * depth))?;
        let product = values.clone().int_matmul(as_matrix(&b.codes)) - per_row(a.zero)? * b.sums;
        Ok(if b.has_zero { product - sums(values, -1) * b.codes.zero } else { product })
    })
}

fn scaled<'a>(
    call: &Call<'a>,
    sums: Expr<'a>,
    a_scale: Expr<'a>,
    b_scale: usize,
) -> Result<Expr<'a>> {
    Ok(sums.cast(DType::F32)
        * (cast(per_row(a_scale)?, DType::F32) * cast(call.x(b_scale)?, DType::F32)))
}

fn to_float<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let y = scaled(call, product(call, Codes::of(call, [0, 4])?, [1, 5])?, call.x(2)?, 3)?;
    Ok(plus(cast(y, call.x(2)?.dtype()?), call.optional(6)?))
}

fn dynamic_matmul<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let [codes, scale, zero] = span(call.x(0)?)?;
    Ok(plus(
        scaled(call, product(call, Codes::new(codes, Some(zero))?, [1, 3])?, scale, 2)?,
        call.optional(4)?,
    ))
}

fn gemm<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let a = Codes::new(transposed_if(call, "transA", call.x(0)?), call.optional(2)?)?;
    let y = scaled(call, plus(product(call, a, [3, 5])?, call.optional(6)?), call.x(1)?, 4)?;
    let y = times(y, call.float("alpha").unwrap_or(1.0));
    if call.has(7) { requantized(call, y, 7) } else { Ok(y) }
}

/// `f32` holds the sum of this many products of two bytes exactly.
const EXACT_DEPTH: usize = 258;

fn integer_conv<'a>(call: &Call<'a>, x: [usize; 2], weights: [usize; 2]) -> Result<Expr<'a>> {
    let (x, shape) = (Codes::of(call, x)?, call.x(weights[0])?.shape()?);
    let slide = window_of(call, &x.values, &call.x(weights[0])?)?.slide();
    let (rank, depth) = (shape.len(), shape[1..].iter().product::<usize>());
    let per_output =
        |values: Expr<'a>, axis| along(values.broadcast([shape[0]]), shape[0], axis, rank);
    if rank == 5 || call.count("group", 1)? > 1 {
        let (dtype, Codes { values, zero }) = (
            if rank < 5 && depth <= EXACT_DEPTH { DType::F32 } else { DType::F64 },
            Codes::of(call, weights)?,
        );
        let weights = call
            .derived(&weights, || Ok(vec![values.cast(dtype) - per_output(zero, 0).cast(dtype)]))?;
        return Ok(convolve(call, x.values.cast(dtype) - x.zero.cast(dtype), weights[0].clone())?
            .cast(DType::I32));
    }
    let sums = |it: &Codes<'a>| {
        it.values.clone().flatten(1).sum(1).cast(DType::I32) - &it.zero * depth as i32
    };
    let weights = Weights::new(call, weights, |it| Ok(per_output(sums(it), 1)))?;
    let y =
        x.values.clone().int_conv(weights.codes.values, &x.zero, slide) - &x.zero * weights.sums;
    if !weights.has_zero {
        return Ok(y);
    }
    // The weights' zero point is multiplied by the sum of all inputs under the window.
    let pixels = x.values.sum(keepdims(1)) - x.zero.clone().cast(DType::I64) * shape[1];
    let ones = full(&[&[1, 1], &shape[2..]].concat(), 1, DType::F64);
    let patches =
        pixels.cast(DType::F64).conv(ones, slide).cast(DType::I32) + x.zero * depth as i32;
    Ok(y - patches * per_output(weights.codes.zero, 1))
}

/// The inputs are the images, the weights, their two scales, their two zero points, and the bias.
fn conv_to_float<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (sums, scale) = (integer_conv(call, [0, 4], [1, 5])?, call.x(2)?.reshape([]) * call.x(3)?);
    let (dtype, rank) = (scale.dtype()?, sums.shape()?.len());
    with_bias(
        call,
        6,
        cast(sums.cast(DType::F32) * per_channel(cast(scale, DType::F32), rank)?, dtype),
    )
}

fn linear_conv<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let sums = with_bias(call, 8, integer_conv(call, [0, 2], [3, 5])?)?;
    let scale = per_channel(call.x(1)? * call.x(4)?, sums.shape()?.len())?;
    requantized(call, sums.cast(DType::F32) * scale, 6)
}

/// Unpacks the first `len` codes of `bits` bits from each row of bytes, lowest bits first.
fn unpacked(bytes: Expr, rows: usize, len: usize, bits: usize) -> Expr {
    let shifts = (positions(8 / bits, 0, 1) * bits).cast(DType::U8);
    ((bytes.reshape([rows, crate::INFER, 1]) >> shifts) & ((1 << bits) - 1))
        .flatten(1)
        .slice(1, ..len)
}

fn few_bits<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (depth, rows, bits, block) = (
        call.count("K", None)?,
        call.count("N", None)?,
        call.count("bits", 4)?,
        call.count("block_size", None)?,
    );
    let (x, blocks) = (call.x(0)?, depth.div_ceil(block));
    let dtype = x.dtype()?;
    let can_pack = call.are_fixed(&[1, 2, 3]) && dtype != DType::F64;
    if let Some(packed) = call.node.packed.get().filter(|_| can_pack) {
        return Ok(plus(packed.linear(x), call.optional(5)?));
    }
    let scales = call.x(2)?.reshape([rows, blocks, 1]);
    let zeros = match call.optional(3)? {
        Some(zeros) if zeros.dtype()? == DType::U8 => unpacked(zeros, rows, blocks, bits),
        zeros => zeros.unwrap_or_else(|| full(&[rows, blocks], 1 << (bits - 1), dtype)),
    };
    let codes = unpacked(call.x(1)?, rows, blocks * block, bits).reshape([rows, blocks, block]);
    let weights =
        (codes.clone().cast(dtype) - cast(zeros, dtype).reshape([rows, blocks, 1])) * &scales;
    let weights = weights.flatten(1).slice(1, ..depth);
    if !can_pack {
        return Ok(plus(matmul(x, weights.t())?, call.optional(5)?));
    }
    // Accuracy level 4 allows rounding the activations to int8, which the `Q4_0` kernel does.
    let keeps_blocks = call.int("accuracy_level") == Some(4)
        && bits == 4
        && !call.has(3)
        && block % 32 == 0
        && depth % block == 0;
    let pack = || match keeps_blocks {
        true => as_blocks(codes, scales.repeat(1, block / 32), [rows, depth]),
        false => Quantized::new(
            &weights.eval()?,
            if dtype == DType::F16 { Encoding::F16 } else { Encoding::F32 },
        ),
    };
    let packed = on_host(pack).map(|packed| call.node.packed.get_or_init(|| packed))?;
    Ok(plus(packed.linear(x), call.optional(5)?))
}

/// Repacks 4-bit codes as `Q4_0`. Each block is an `f16` scale and 16 bytes, and each byte holds one code from the
/// block's first half and one from its second half.
fn as_blocks(codes: Expr, scales: Expr, shape: [usize; 2]) -> Result<Quantized> {
    let halves = codes.reshape([crate::INFER, 2, 16]);
    let nibbles = (halves.clone().index(1, 0) | (halves.index(1, 1) << 4)).eval()?;
    let blocks = scales
        .cast(DType::F16)
        .to_vec::<f16>()?
        .into_iter()
        .zip(nibbles.view().into_bytes()?.chunks(16));
    let bytes =
        Vec::from_iter(blocks.flat_map(|(scale, codes)| {
            scale.to_le_bytes().into_iter().chain(codes.iter().copied())
        }));
    Quantized::from_bytes(shape, Encoding::Q4_0, &bytes)
}
