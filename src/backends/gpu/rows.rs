//! Launches the row-wise kernel: softmax, the norms, their gradients, and the losses.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::ROWS,
    code::{self, Code},
    eval,
    launch::Launch,
    reduce::Fold,
    source::{RowOp, Sweep},
    teams::{SHARE, Teams},
};
use crate::{
    base::{Bounds, DType, Reducer, Result, Scalar},
    expr::op::{CrossEntropy, Norm, NormBackward, Softmax, SoftmaxBackward, SoftmaxGrad, Targets},
    table::{Arg, Call, Input, Op, Output, Step},
};

/// With fewer work-groups than this, long rows are split to reach this number. It is a constant rather than a device
/// query, so that the bits of a result depend only on the shape.
const ENOUGH_GROUPS: usize = 512;

struct Rows<'a> {
    task: RowOp,
    axis: usize,
    source: &'a Input<'a>,
    output: Option<&'a Output<'a>>,
    eps: f64,
    centres: bool,
    /// The upstream gradient of a backward operation.
    upstream: Option<&'a Input<'a>>,
    targets: Option<&'a Targets<'a>>,
}

impl<'a> Rows<'a> {
    /// Without a `source`, the operation runs in place on the output.
    fn new(task: RowOp, axis: usize, source: Option<&'a Input>, output: &'a Output) -> Self {
        Rows {
            task,
            axis,
            source: source.unwrap_or(output),
            output: Some(output),
            eps: 0.0,
            centres: true,
            upstream: None,
            targets: None,
        }
    }

    /// The call's first input is the upstream gradient, and its last input holds the values from the forward pass.
    fn backward(task: RowOp, axis: usize, call: &'a Call) -> Self {
        let output = &call.outputs[0];
        Rows {
            upstream: call.source().or(Some(output)),
            ..Rows::new(task, axis, call.inputs.last(), output)
        }
    }

    /// The passes over a row that come before the final pass, which writes the results.
    fn sweeps(&self) -> &'static [Sweep] {
        use Sweep::*;
        match (self.task, self.centres) {
            (RowOp::Softmax, _) => &[Greatest, Exponentials],
            (RowOp::LogSoftmax, _) => &[Greatest, Ties, Exponentials],
            (RowOp::CrossEntropy, _) => &[Greatest, Ties, Gaps, Exponentials],
            (RowOp::Normalize, true) => &[Largest, Sum, Residues, Squares],
            (RowOp::Normalize, false) => &[Largest, Squares],
            (RowOp::NormBackward, true) => &[Largest, Sum, Residues, Squares, Gradients, Products],
            (RowOp::NormBackward, false) => &[Largest, Squares, Products],
            (RowOp::SoftmaxBackward, _) => &[Products],
            (RowOp::LogSoftmaxBackward, _) => &[Gradients],
            (RowOp::SoftmaxGrad, _) => &[],
        }
    }

    /// `scratch` is used only by cross-entropy. It holds each row's loss, and the number of rows that are not ignored.
    fn run(&self, gpu: &Gpu, scratch: &[Operand<'a>]) -> Result<()> {
        let (shape, dtype) = (self.source.shape(), self.source.dtype());
        let mut operands = Operand::all(self.source, &[])?;
        operands.push(Operand::of(self.output.map_or(self.source, |output| output))?);
        if let Some(targets) = self.targets {
            let mut labels = Operand::of(targets.labels())?;
            labels.strides.insert(1, 0);
            operands.push(labels);
        }
        operands.extend(self.upstream.map(Operand::of).transpose()?);
        operands.extend(scratch.iter().cloned());

        let sets = |operands: &[Operand]| {
            let others = (0..shape.len()).filter(|&axis| axis != self.axis);
            let line = Axis::of(operands, self.axis, shape[self.axis]);
            [Axes::following(operands, 0, shape, others), Axes::default(), line.into()]
        };
        let (mut axes, quads) = (sets(&operands), shape[self.axis].div_ceil(4));
        let teams = Teams::new(axes[0].count(), quads, axes[2].distance(0) <= axes[0].distance(0));
        let turns = quads.div_ceil(teams.span);
        let wanted = if turns > 2 * SHARE { (ENOUGH_GROUPS / teams.groups()).max(1) } else { 1 };
        let segment = teams.span * turns.div_ceil(wanted).max(SHARE);
        let (segments, real) = (quads.div_ceil(segment), dtype.compute());
        let (is_split, totals) = (segments > 1, teams.items * Sweep::Results as usize * segments);
        let partials = is_split.then(|| gpu.scratch(totals, real)).transpose()?;
        let mut operands: Operands = operands.iter().cloned().collect();
        if let Some(partials) = &partials {
            operands.push(Operand::dense(partials, real, &[]));
            axes = sets(&operands);
        }

        let (at_label, elsewhere) = self.targets.map_or((0.0, 0.0), Targets::weights);
        let ignored = self.targets.and_then(ignored_label);
        let held = if is_split { 0 } else { turns.min(SHARE).next_power_of_two() };
        let writes = 0b1000
            | u64::from(self.output.is_some()) << 1
            | u64::from(is_split) << (operands.len() - 1);
        let earlier = if is_split { self.sweeps() } else { &[] };
        earlier.iter().chain(&[Sweep::Results]).try_for_each(|&until| {
            teams
                .set(Launch::new(&ROWS, &operands, &axes).quads())
                .real(dtype)
                .writes(writes)
                .variant("TASK", self.task as u64)
                .variant("STAGES", self.sweeps().iter().map(|&sweep| 1 << sweep as u8).sum())
                .variant("MAX_HELD", SHARE as u64)
                .constant("HELD", held as u64)
                .constant("IS_LONG", turns > SHARE)
                .constant("IS_SPLIT", is_split)
                .constant("HAS_OUTPUT", self.output.is_some())
                .constant("BOUNDS", self.targets.map_or(Bounds::Check, Targets::bounds) as u64)
                .constant("IGNORES", ignored.is_some())
                .value("IGNORED", ignored.map_or(0, |(label, dtype)| code::value(label, dtype)))
                .value("AT_LABEL", code::float(at_label, dtype))
                .value("ELSEWHERE", code::float(elsewhere, dtype))
                .value("EPS", code::float(self.eps, dtype))
                .value("UNTIL", until as u64)
                .count("SEGMENTS", segments)
                .count("SEGMENT_QUADS", segment)
                .run(gpu, teams.groups() * segments)
        })
    }
}

pub fn softmax(gpu: &Gpu, &Softmax { axis, log }: &Softmax, call: Call) -> Result<()> {
    let task = if log { RowOp::LogSoftmax } else { RowOp::Softmax };
    Rows::new(task, axis, call.source(), &call.outputs[0]).run(gpu, &[])
}

pub fn softmax_backward(
    gpu: &Gpu,
    &SoftmaxBackward { axis, log }: &SoftmaxBackward,
    call: Call,
) -> Result<()> {
    let task = if log { RowOp::LogSoftmaxBackward } else { RowOp::SoftmaxBackward };
    Rows::backward(task, axis, &call).run(gpu, &[])
}

pub fn norm(gpu: &Gpu, &Norm { eps, centres }: &Norm, call: Call) -> Result<()> {
    let last = call.outputs.shape().len() - 1;
    Rows { eps, centres, ..Rows::new(RowOp::Normalize, last, call.source(), &call.outputs[0]) }
        .run(gpu, &[])
}

pub fn norm_backward(gpu: &Gpu, op: &NormBackward, call: Call) -> Result<()> {
    let (Norm { eps, centres }, last) = (op.norm, call.outputs.shape().len() - 1);
    Rows { eps, centres, ..Rows::backward(RowOp::NormBackward, last, &call) }.run(gpu, &[])
}

pub fn softmax_grad(gpu: &Gpu, _: &SoftmaxGrad, call: Call) -> Result<()> {
    let targets = Targets::of(&call);
    Rows {
        targets: targets.as_ref(),
        ..Rows::new(RowOp::SoftmaxGrad, 1, call.source(), &call.outputs[0])
    }
    .run(gpu, &[])
}

pub fn cross_entropy(gpu: &Gpu, _: &CrossEntropy, call: Call) -> Result<()> {
    let targets = &Targets::of(&call).expect("a cross-entropy call has targets");
    let (logits, loss, grad) = (&call.inputs[0], &call.outputs[0], call.outputs.get(1));
    let (labels, real, mean) = (targets.labels(), logits.dtype().compute(), Operand::of(loss)?);
    if logits.is_empty() {
        let zero =
            Code::from_steps(&[Step::new(Op::Copy, real, &[Arg::Scalar(0)])], &[Scalar::Int(0)], 0);
        return eval::run(gpu, &zero, &[mean], &[]);
    }
    let (losses, counted) = (gpu.scratch(labels.len(), real)?, gpu.scratch(1, DType::I64)?);
    let counted = Operand::dense(&counted, DType::I64, &[]);
    if let Some((ignored, dtype)) = ignored_label(targets) {
        let steps = [
            Step::new(Op::Ne, dtype, &[Arg::Input(0), Arg::Scalar(0)]),
            Step::new(Op::Cast(DType::I64), DType::Bool, &[Arg::Step(0)]),
        ];
        let (operands, axes) =
            ([counted.clone(), Operand::of(labels)?], Vec::from_iter(0..labels.shape().len()));
        Fold::new(Reducer::Sum, DType::I64).run(
            gpu,
            &Code::from_steps(&steps, &[ignored], 0),
            &operands,
            labels.shape(),
            &axes,
        )?;
    }
    let rows = Rows {
        task: RowOp::CrossEntropy,
        axis: 1,
        source: logits,
        output: grad,
        eps: 0.0,
        centres: true,
        upstream: None,
        targets: Some(targets),
    };
    rows.run(gpu, &[Operand::dense(&losses, real, &[]), counted])?;
    let operands = [mean, Operand::dense(&losses, real, &[labels.len()])];
    Fold::new(Reducer::Sum, real).run(gpu, &Code::copy(real), &operands, &[labels.len()], &[0])
}

/// The ignored label and the labels' dtype, if that dtype can represent the label.
fn ignored_label(targets: &Targets) -> Option<(Scalar, DType)> {
    let dtype = targets.labels().dtype();
    Some((Scalar::Int(targets.ignored()?).exactly_as(dtype)?, dtype))
}
