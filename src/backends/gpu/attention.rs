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
    backends::shared::Attended,
    base::{Reducer, Result},
    expr::op::{Attention, AttentionBackward},
    table::{Arg, Call, Input, Op, Step},
};

pub fn forward(gpu: &Gpu, attention: &Attention, call: Call) -> Result<()> {
    let (results, kept) = (by_heads(&call.outputs[0])?, Operand::of(&call.outputs[1])?);
    let attended = Attended::new(attention, call.inputs, call.inputs.get(3));
    run(gpu, &attended, Stage::Results, [results.clone(), results, kept], &[])
}

pub fn backward(
    gpu: &Gpu,
    op: &AttentionBackward,
    Call { inputs, outputs, .. }: Call,
) -> Result<()> {
    let (call, upstream) = (&Attended::new(&op.attention, inputs, inputs.get(6)), &inputs[3]);
    let (results, kept) = (by_heads(&inputs[4])?, Operand::of(&inputs[5])?);
    let (shape, real) = (upstream.shape(), kept.dtype);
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

    let [dq, dk, dv] = [by_heads(&outputs[0])?, by_heads(&outputs[1])?, by_heads(&outputs[2])?];
    let more = [upstream, dots];
    run(gpu, call, Stage::OfQueries, [dq.clone(), dq, kept.clone()], &more)?;
    run(gpu, call, Stage::OfKeys, [dk, dv, kept], &more)
}

/// An operand that has its heads after its positions, as the kernels see it.
fn by_heads<'a>(input: &'a Input) -> Result<Operand<'a>> {
    let mut operand = Operand::of(input)?;
    operand.strides.swap(1, 2);
    Ok(operand)
}

/// The operands are in the order of `source/attention.cl`.
fn run<'a>(
    gpu: &Gpu,
    call: &'a Attended,
    stage: Stage,
    first: [Operand<'a>; 3],
    last: &[Operand<'a>],
) -> Result<()> {
    let ([q, v], real) = ([call.queries, &call.values].map(Input::shape), first[0].dtype);
    let mut operands = Operands::from_iter(first);
    for input in [call.queries, &call.keys, &call.values, call.mask.unwrap_or(call.queries)] {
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
        .constant("HAS_DROPOUT", call.scoring.dropout.is_some())
        .constant("WIDTH", q[3] as u64)
        .constant("VALUE_WIDTH", v[3] as u64)
        .constant("ACROSS", columns.div_ceil(SIDE) as u64)
        .constant("KEY_HEADS", v[1] as u64)
        .constant("SHARING", (q[1] / v[1]) as u64)
        .count("QUERY_COUNT", q[2])
        .count("KEY_COUNT", v[2])
        .value(
            "DROP_SEED",
            call.scoring
                .dropout
                .map_or(0, |it| u64::from(it.seed[0]) | u64::from(it.seed[1]) << 32),
        )
        .value("DROP_THRESHOLD", call.scoring.dropout.map_or(0, |it| it.threshold.into()))
        .value("SCALE", code::float(call.scoring.scale, real))
        .run(gpu, own[0] * own[1] * own[2].div_ceil(SIDE) * columns.div_ceil(SIDE))
}
