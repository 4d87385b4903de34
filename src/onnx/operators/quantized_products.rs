//! Products and convolutions of integer codes, which are exact, and of weights with a few bits.

use super::{
    along, cast,
    convolution::{Window, convolve, image_of, window_and, with_bias},
    full, per_channel, plus, positions,
    products::{matmul, transposed_if, with_vectors},
    quantized::{requantized, span},
    table, times,
};
use crate::{
    DType, Encoding, Expr, Quantized, Result,
    base::ensure,
    f16, keepdims,
    onnx::{call::Call, execute::on_host, tensors},
};

table! {
    "MatMulInteger", "cccc", "", One(|c| product(c, Codes::of(c, [0, 2])?, [1, 3]));
    "QLinearMatMul", "cccccccc", "", One(|c| requantized(c, scaled(c, product(c, Codes::of(c, [0, 2])?, [3, 5])?, c.x(1)?, 4)?, 6));
    "ms.MatMulIntegerToFloat", "ccccccx", "transB", One(to_float);
    "ms.DynamicQuantizeMatMul", "ccccx", "", One(dynamic_matmul);
    "ms.QGemm", "ccccccccc", "alpha:f transA transB", One(gemm);
    "ConvInteger", "cccc", window_and!("group"), One(|c| integer_conv(c, [0, 2], [1, 3]));
    "QLinearConv", "ccccccccc", window_and!("group"), One(linear_conv);
    "ms.MatMulNBits", "xccc-x", "K N bits=2|4|8 block_size accuracy_level weight_prepacked=0", One(few_bits);
}

/// Bytes as `i8`s, and the `i32` code of 0.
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
            "a factor is {dtype}, but must be i8 or u8"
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

    /// The sums along an axis, after the zero point is subtracted.
    fn sums(&self, axis: isize) -> Result<Expr<'a>> {
        let shape = self.values.shape()?;
        let terms = shape[shape.len().wrapping_add_signed(axis)] as i32;
        Ok(self.values.clone().sum(keepdims(axis)).cast(DType::I32) - &self.zero * terms)
    }
}

/// The factor that is usually constant, with what is worked out once for it.
struct Weights<'a> {
    codes: Codes<'a>,
    sums: Expr<'a>,
    has_zero: bool,
}

impl<'a> Weights<'a> {
    /// `arrange` makes matrices of the codes, whose terms lie along `axis`.
    fn new(
        call: &Call<'a>,
        inputs: [usize; 2],
        axis: isize,
        arrange: impl Fn(Codes<'a>) -> Result<Codes<'a>>,
    ) -> Result<Self> {
        let (mut codes, is_unsigned) =
            (arrange(Codes::of(call, inputs)?)?, call.x(inputs[0])?.dtype()? == DType::U8);
        let derived = call.derived(&inputs, || {
            Ok([codes.sums(axis)?]
                .into_iter()
                .chain(is_unsigned.then(|| codes.values.clone()))
                .collect())
        })?;
        codes.values = derived.get(1).cloned().unwrap_or(codes.values);
        let is_plain =
            |all: Vec<i64>| all.iter().all(|&it| it == if is_unsigned { 128 } else { 0 });
        let has_zero = if call.has(inputs[1]) {
            !call.integers(inputs[1]).is_ok_and(is_plain)
        } else {
            is_unsigned
        };
        Ok(Weights { codes, sums: derived[0].clone(), has_zero })
    }

    /// Takes the zero points out of the plain product with `other`, whose terms lie along `axis`.
    fn corrected(&self, product: Expr<'a>, other: &Codes<'a>, axis: isize) -> Expr<'a> {
        let product = product - &other.zero * &self.sums;
        if self.has_zero {
            product - other.values.clone().sum(keepdims(axis)).cast(DType::I32) * &self.codes.zero
        } else {
            product
        }
    }
}

/// A vector has a scale or a zero point for each row.
fn per_row(values: Expr) -> Result<Expr> {
    Ok(if matches!(values.shape()?[..], [len] if len > 1) { values.unsqueeze(1) } else { values })
}

fn product<'a>(call: &Call<'a>, a: Codes<'a>, b: [usize; 2]) -> Result<Expr<'a>> {
    with_vectors([a.values, call.x(b[0])?], |values, matrix| {
        let (a, shape) = (Codes { values, zero: per_row(a.zero)? }, matrix.shape()?);
        ensure!(shape.len() >= 2, Shape, "a factor must have an axis");
        let b = Weights::new(call, b, -2, |it| {
            Ok(Codes { values: transposed_if(call, "transB", it.values.reshape(&shape[..])), ..it })
        })?;
        // With one matrix of weights, all rows are one product.
        let (own, weights) = (a.values.shape()?, b.codes.values.clone());
        let product = match own.split_last() {
            Some((&terms, outer)) if shape.len() == 2 => {
                let rows =
                    a.values.clone().reshape([outer.iter().product(), terms]).int_matmul(weights);
                rows.clone().reshape([outer, &rows.shape()?[1..]].concat())
            }
            _ => a.values.clone().int_matmul(weights),
        };
        Ok(b.corrected(product, &a, -1))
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
const EXACT_TERMS: usize = 258;

fn integer_conv<'a>(call: &Call<'a>, x: [usize; 2], weights: [usize; 2]) -> Result<Expr<'a>> {
    let (shape, own, groups) =
        (call.x(x[0])?.shape()?, call.x(weights[0])?.shape()?, call.count("group", 1)?);
    let (x, window) =
        (Codes::of(call, x)?, Window::new(call, image_of(&shape)?, Some(image_of(&own)?))?);
    let (terms, outputs) = (own[1..].iter().product(), own[0] / groups);
    let per_output = |zero: Expr<'a>, shape: &[usize]| zero.broadcast([own[0]]).reshape(shape);
    let centred =
        |values: Expr<'a>, zero: Expr<'a>| values.cast(DType::F32) - zero.cast(DType::F32);
    let Codes { values, zero } = Codes::of(call, weights)?;
    let as_floats = centred(values, along(per_output(zero, &own[..1]), own[0], 0, own.len()));
    let as_floats = convolve(call, centred(x.values.clone(), x.zero.clone()), as_floats)?;
    if own[1] == 1 && terms <= EXACT_TERMS {
        return Ok(as_floats.cast(DType::I32));
    }
    let result = as_floats.shape()?;
    let is_inside = window.padded(full(&[&[1, 1], &shape[2..]].concat(), true, DType::Bool), 0.0);
    let mut patches =
        is_inside.select(window.padded(x.values, 0.0), x.zero.clone().cast(DType::I8));
    for axis in 0..window.size.len() {
        patches = patches
            .windows(2 + axis as isize, window.reach(axis), window.strides[axis])
            .step(-1, window.dilations[axis] as isize);
    }
    let order =
        Vec::from_iter((0..2).chain(shape.len()..2 * shape.len() - 2).chain(2..shape.len()));
    let patches = Codes {
        values: patches.permute(&order).reshape([
            shape[0],
            groups,
            terms,
            result[2..].iter().product(),
        ]),
        ..x
    };
    let weights = Weights::new(call, weights, -1, |Codes { values, zero }| {
        Ok(Codes {
            values: values.reshape([groups, outputs, terms]),
            zero: per_output(zero, &[groups, outputs, 1]),
        })
    })?;
    Ok(weights
        .corrected(weights.codes.values.clone().int_matmul(&patches.values), &patches, -2)
        .reshape(result))
}

fn linear_conv<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let sums = with_bias(call, 8, integer_conv(call, [0, 2], [3, 5])?)?;
    let scale = per_channel(call.x(1)? * call.x(4)?, sums.shape()?.len())?;
    requantized(call, sums.cast(DType::F32) * scale, 6)
}

/// The first `len` codes in each row of bytes, lowest bits first.
fn unpacked(bytes: Expr, rows: usize, len: usize, bits: usize) -> Expr {
    let shifts = (positions(8 / bits, 0, 1) * bits).cast(DType::U8);
    ((bytes.reshape([rows, crate::INFER, 1]) >> shifts) & ((1 << bits) - 1))
        .flatten(1)
        .slice(1, ..len)
}

fn few_bits<'a>(call: &Call<'a>) -> Result<Expr<'a>> {
    let (terms, rows, bits, block) = (
        call.count("K", None)?,
        call.count("N", None)?,
        call.count("bits", 4)?,
        call.count("block_size", None)?,
    );
    let (x, blocks) = (call.x(0)?, terms.div_ceil(block));
    let (dtype, scales) = (x.dtype()?, call.x(2)?.reshape([rows, blocks, 1]));
    let zeros = match call.optional(3)? {
        Some(zeros) if zeros.dtype()? == DType::U8 => unpacked(zeros, rows, blocks, bits),
        zeros => zeros.unwrap_or_else(|| full(&[rows, blocks], 1 << (bits - 1), dtype)),
    };
    let codes = unpacked(call.x(1)?, rows, blocks * block, bits).reshape([rows, blocks, block]);
    let weights =
        (codes.clone().cast(dtype) - cast(zeros, dtype).reshape([rows, blocks, 1])) * &scales;
    let weights = weights.flatten(1).slice(1, ..terms);
    if !call.are_fixed(&[1, 2, 3]) || dtype == DType::F64 {
        return Ok(plus(matmul(x, weights.t())?, call.optional(5)?));
    }
    // Level 4 lets the activations be rounded to bytes, which the product with blocks does.
    let keeps_blocks = call.int("accuracy_level") == Some(4)
        && bits == 4
        && !call.has(3)
        && block % 32 == 0
        && terms % block == 0;
    let pack = || match keeps_blocks {
        true => as_blocks(codes, scales.repeat(1, block / 32), [rows, terms]),
        false => Quantized::new(
            &weights.eval()?,
            if dtype == DType::F16 { Encoding::F16 } else { Encoding::F32 },
        ),
    };
    let packed = match call.node.packed.get() {
        Some(packed) => packed,
        None => on_host(pack).map(|packed| call.node.packed.get_or_init(|| packed))?,
    };
    Ok(plus(packed.linear(x), call.optional(5)?))
}

/// A block of `Q4_0` is an `f16` scale, and 16 bytes that each hold a code of its first half and one of its second.
fn as_blocks(codes: Expr, scales: Expr, shape: [usize; 2]) -> Result<Quantized> {
    let halves = codes.reshape([crate::INFER, 2, 16]);
    let nibbles = (halves.clone().index(1, 0) | (halves.index(1, 1) << 4)).eval()?;
    let blocks = scales
        .cast(DType::F16)
        .to_vec::<f16>()?
        .into_iter()
        .zip(tensors::bytes(&nibbles)?.chunks(16));
    let bytes =
        Vec::from_iter(blocks.flat_map(|(scale, codes)| {
            scale.to_le_bytes().into_iter().chain(codes.iter().copied())
        }));
    Quantized::from_bytes(shape, Encoding::Q4_0, &bytes)
}
