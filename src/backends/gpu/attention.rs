//! Launches the attention kernels, forward and backward.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{ATTENTION, FEW_QUERIES, KernelSource},
    code::{self, Code},
    few_queries::FewQueries,
    launch::Launch,
    matmul::SIDE,
    reduce::Fold,
    source::Stage,
    via_gemm,
};
use crate::{
    backends::shared::Attended,
    base::{Reducer, Result},
    expr::op::{Attention, AttentionBackward},
    table::{Arg, Call, Input, Op, Step},
};

/// With at most this many queries per head, a tile of 64 rows would be nearly empty, so `few_queries` is used.
pub const FEW: usize = 4;

pub fn forward(gpu: &Gpu, attention: &Attention, call: Call) -> Result<()> {
    let (results, kept) = (by_heads(&call.outputs[0])?, Operand::of(&call.outputs[1])?);
    let attended = &Attended::new(attention, call.inputs, call.inputs.get(3));
    let [q, v] = [attended.queries, &attended.values].map(Input::shape);
    if q[2] <= FEW && attention.dropout.is_none() {
        let sizes = FewQueries {
            rows: q[0] * q[1] * q[2],
            keys: v[2],
            value_width: v[3],
            real: kept.dtype,
        };
        return sizes.run(gpu, &|scratch, run| {
            let first = [results.clone(), scratch.unwrap_or_else(|| results.clone()), kept.clone()];
            run(&mut AttentionOperands::new(attended, operands(attended, first, &[])?)
                .launch(&FEW_QUERIES, Stage::Results))
        });
    }
    let redoes = via_gemm::attention::suits(gpu, attended, call.precision);
    if redoes {
        via_gemm::attention::forward(gpu, attended, call.precision, [&results, &kept])?;
    }
    by_tiles(gpu, attended, (Stage::Results, redoes), [results.clone(), results, kept], &[])
}

pub fn backward(
    gpu: &Gpu,
    op: &AttentionBackward,
    Call { inputs, outputs, precision, .. }: Call,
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

    let gradients = [by_heads(&outputs[0])?, by_heads(&outputs[1])?, by_heads(&outputs[2])?];
    let (more, redoes) = ([upstream, dots], via_gemm::attention::suits(gpu, call, precision));
    if redoes {
        via_gemm::attention::backward(gpu, call, precision, &gradients, &kept, &more)?;
    }
    let [dq, dk, dv] = gradients;
    by_tiles(gpu, call, (Stage::OfQueries, redoes), [dq.clone(), dq, kept.clone()], &more)?;
    by_tiles(gpu, call, (Stage::OfKeys, redoes), [dk, dv, kept], &more)
}

/// Swaps an operand from `(batch, positions, heads, ..)` to the `(batch, heads, positions, ..)` order that the kernels
/// use.
fn by_heads<'a>(input: &'a Input) -> Result<Operand<'a>> {
    let mut operand = Operand::of(input)?;
    operand.strides.swap(1, 2);
    Ok(operand)
}

/// Runs the tiled attention kernel. If `redoes` is set, the outputs have already been computed, and the kernel
/// recomputes only the tiles that hold infinity or NaN.
fn by_tiles<'a>(
    gpu: &Gpu,
    call: &'a Attended,
    (stage, redoes): (Stage, bool),
    first: [Operand<'a>; 3],
    last: &[Operand<'a>],
) -> Result<()> {
    let [q, v] = [call.queries, &call.values].map(Input::shape);
    let (own, columns) = match stage {
        Stage::Results => (q, v[3]),
        Stage::OfQueries => (q, q[3]),
        Stage::OfKeys => (v, q[3].max(v[3])),
    };
    AttentionOperands::new(call, operands(call, first, last)?)
        .launch(&ATTENTION, stage)
        .variant("SPAN", 16)
        .variant("REDOES", redoes.into())
        .constant("ACROSS", columns.div_ceil(SIDE) as u64)
        .run(gpu, own[0] * own[1] * own[2].div_ceil(SIDE) * columns.div_ceil(SIDE))
}

/// Lists the operands in the order that `source/scores.cl` expects: `first`, then the call's inputs, then `last`.
pub fn operands<'a>(
    call: &'a Attended,
    first: [Operand<'a>; 3],
    last: &[Operand<'a>],
) -> Result<Operands<'a>> {
    let inputs = [call.queries, &call.keys, &call.values, call.mask.unwrap_or(call.queries)];
    first
        .into_iter()
        .map(Ok)
        .chain(inputs.map(Operand::of))
        .chain(last.iter().cloned().map(Ok))
        .collect()
}

/// The operands, axis sets and settings that `source/scores.cl` reads.
pub struct AttentionOperands<'a> {
    call: &'a Attended<'a>,
    operands: Operands<'a>,
    sets: [Axes; 4],
}

impl<'a> AttentionOperands<'a> {
    pub fn new(call: &'a Attended<'a>, operands: Operands<'a>) -> Self {
        let [q, v] = [call.queries, &call.values].map(Input::shape);
        let sets = std::array::from_fn(|axis| {
            Axis::of(&operands, axis, [q[0], q[1], q[2], v[2]][axis]).into()
        });
        AttentionOperands { call, operands, sets }
    }

    pub fn launch(&self, kernel: &'static KernelSource, stage: Stage) -> Launch<'_> {
        let (call, mut launch) = (self.call, Launch::new(kernel, &self.operands, &self.sets));
        let ([q, v], real) =
            ([call.queries, &call.values].map(Input::shape), call.queries.dtype().compute());
        let dropout = call.scoring.dropout;
        launch
            .real(real)
            .writes(if stage == Stage::Results { 0b111 } else { 0b11 })
            .cost_of_each(q[3] + v[3])
            .variant("STAGE", stage as u64)
            .variant("ALONG", 1)
            .constant("IS_CAUSAL", call.scoring.is_causal)
            .constant("HAS_MASK", call.mask.is_some())
            .constant("HAS_DROPOUT", dropout.is_some())
            .constant("WIDTH", q[3] as u64)
            .constant("VALUE_WIDTH", v[3] as u64)
            .constant("KEY_HEADS", v[1] as u64)
            .constant("SHARING", (q[1] / v[1]) as u64)
            .count("QUERY_COUNT", q[2])
            .count("KEY_COUNT", v[2])
            .value(
                "DROP_SEED",
                dropout.map_or(0, |it| u64::from(it.seed[0]) | u64::from(it.seed[1]) << 32),
            )
            .value("DROP_THRESHOLD", dropout.map_or(0, |it| it.threshold.into()))
            .value("SCALE", code::float(call.scoring.scale, real));
        launch
    }
}
