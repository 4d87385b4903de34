//! Attention and its gradients.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::ATTENTION,
    code::{self, Code},
    launch::Launch,
    matmul::SIDE,
    reduce::Fold,
    source::Stage,
};
use crate::{
    base::{Reducer, Result},
    kernels::{Arg, Attended, Input, Op, Output, Step},
};

pub fn forward(gpu: &Gpu, call: &Attended, output: &Output) -> Result<()> {
    let [results, kept] = of_forward(call, output)?;
    run(gpu, call, Stage::Results, [results.clone(), results, kept], &[])
}

pub fn backward(
    gpu: &Gpu,
    call: &Attended,
    [forward, upstream]: [&Input; 2],
    output: &Output,
) -> Result<()> {
    let ([results, kept], shape, real) =
        (of_forward(call, forward)?, upstream.shape(), output.dtype());
    let scratch = gpu.scratch(upstream.len() / shape[3], real)?;
    let (dots, upstream) = (Operand::dense(&scratch, real, &shape[..3]), Operand::of(upstream)?);
    let product = Code::from_steps(
        &[Step::new(Op::MulOrZero, real, &[Arg::Input(0), Arg::Input(1)])],
        &[],
        0,
    );
    Fold::new(Reducer::Sum, real).run(
        gpu,
        &product,
        &[dots.clone(), results, upstream.clone()],
        shape,
        &[3],
    )?;

    let [dq, dk, dv] = [
        part(output, 0, call.queries.shape())?,
        part(output, call.queries.len(), call.keys.shape())?,
        part(output, call.queries.len() + call.keys.len(), call.values.shape())?,
    ];
    let more = [upstream, dots];
    run(gpu, call, Stage::OfQueries, [dq.clone(), dq, kept.clone()], &more)?;
    run(gpu, call, Stage::OfKeys, [dk, dv, kept], &more)
}

/// The results, and the centre and the factor of each query's exponentials.
fn of_forward<'a>(call: &Attended, vector: &'a Input) -> Result<[Operand<'a>; 2]> {
    let shape = call.queries.shape().with_extent(3, call.values.shape()[3]);
    let mut kept = part(vector, call.forward_lens()[0], &shape)?;
    kept.strides =
        [2 * shape[1] * shape[2], 2 * shape[2], 2, 1].map(|it| it as isize).into_iter().collect();
    Ok([part(vector, 0, &shape)?, kept])
}

/// What lies in a vector from `start` on, with its heads after its positions.
fn part<'a>(vector: &'a Input, start: usize, shape: &[usize]) -> Result<Operand<'a>> {
    let (whole, [heads, rows, width]) = (Operand::of(vector)?, [shape[1], shape[2], shape[3]]);
    let strides =
        [rows * heads * width, width, heads * width, 1].map(|it| it as isize).into_iter().collect();
    Ok(Operand { offset: whole.offset + start, strides, ..whole })
}

/// The operands are in the order of `source/attention.cl`.
fn run<'a>(
    gpu: &Gpu,
    call: &'a Attended,
    stage: Stage,
    first: [Operand<'a>; 3],
    last: &[Operand<'a>],
) -> Result<()> {
    let ([q, v], real) = ([&call.queries, &call.values].map(Input::shape), first[0].dtype);
    let mut operands = Operands::from_iter(first);
    for input in
        [&call.queries, &call.keys, &call.values, call.mask.as_ref().unwrap_or(&call.queries)]
    {
        operands.push(Operand::of(input)?);
    }
    operands.extend(last.iter().cloned());
    let (own, columns) = match stage {
        Stage::Results => (q, v[3]),
        Stage::OfQueries => (q, q[3]),
        Stage::OfKeys => (v, q[3].max(v[3])),
    };
    let sets: [Axes; 4] = std::array::from_fn(|axis| {
        Axis::of(&operands, axis, [q[0], q[1], q[2], v[2]][axis]).into()
    });
    Launch::new(&ATTENTION, &operands, &sets)
        .real(real)
        .writes(if stage == Stage::Results { 0b101 } else { 0b11 })
        .variant("STAGE", stage as u64)
        .variant("SPAN", 16)
        .variant("ALONG", 1)
        .constant("IS_CAUSAL", call.scoring.is_causal)
        .constant("HAS_MASK", call.mask.is_some())
        .constant("WIDTH", q[3] as u64)
        .constant("VALUE_WIDTH", v[3] as u64)
        .constant("ACROSS", columns.div_ceil(SIDE) as u64)
        .constant("KEY_HEADS", v[1] as u64)
        .constant("SHARING", (q[1] / v[1]) as u64)
        .count("QUERY_COUNT", q[2])
        .count("KEY_COUNT", v[2])
        .value("SCALE", code::float(call.scoring.scale, real))
        .run(gpu, own[0] * own[1] * own[2].div_ceil(SIDE) * columns.div_ceil(SIDE))
}
