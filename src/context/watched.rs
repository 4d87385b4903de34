//! The table of a context that profiles: it times each call, and says what work that was.

use std::time::Instant;

use super::profile::{Profiler, Work};
use crate::{
    base::Result,
    kernels::{
        Arg, Attended, ClassLoss, Convolution, Eval, Fused, FusedOp, Gather, Input, Kernels,
        Matmul, Normalize, Output, Pass, QuantizedCall, Random, Reading, Reduce, Scatter, Softmax,
        Sort, Source,
    },
};

pub struct Watched {
    pub table: Box<dyn Kernels>,
    pub profiler: Profiler,
}

macro_rules! timed {
    ($($entry:ident($call:ident: $Call:ident) => $work:expr;)*) => {$(
        fn $entry(&self, $call: $Call<'_>) -> Result<()> {
            let (work, start) = ($work, Instant::now());
            self.table.$entry($call)?;
            self.table.synchronize()?;
            self.profiler.record(work, start.elapsed());
            Ok(())
        }
    )*};
}

impl Kernels for Watched {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.table)
    }

    fn offers(&self, op: FusedOp) -> bool {
        self.table.offers(op)
    }

    timed! {
        eval(call: Eval) => {
            let old = call.program.uses(Arg::Destination).then_some(&*call.output);
            moving("eval", &[&call.output], call.program.inputs.iter().chain(old).chain([&*call.output]))
        };
        reduce(call: Reduce) => reducing(&call);
        matmul(call: Matmul) => multiplying(&call);
        softmax(call: Softmax) => along_rows("softmax", &call.source, &call.output);
        normalize(call: Normalize) => along_rows("normalize", &call.source, &call.output);
        loss(call: ClassLoss) => match &call {
            ClassLoss::CrossEntropy { logits, grad, .. } => {
                moving("loss", &[logits], [logits].into_iter().chain(grad.as_deref()))
            }
            ClassLoss::SoftmaxGrad { probs, grad, .. } => along_rows("loss", probs, grad),
        };
        random(call: Random) => moving("random", &[&call.output], [&*call.output]);
        // Of the table, only the rows that are selected count.
        gather(call: Gather) => {
            moving("gather", &[&call.source, &call.index], [&call.index, &call.output, &call.output])
        };
        scatter(call: Scatter) => {
            let operands = [&call.index, &call.source, &call.source].into_iter();
            moving("scatter", &[&call.output, &call.index], operands.chain(call.accumulate.then_some(&call.source)))
        };
        sort(call: Sort) => match &call {
            Sort::ByKey { keys, values, .. } => moving("sort", &[keys], [&**keys, keys, values, values]),
            Sort::TopK { input, values, indices } => moving("sort", &[input, values], [input, values, indices]),
        };
        fused(call: Fused) => fused(&call);
    }
}

fn fused(call: &Fused) -> Work {
    match call {
        Fused::EvalAll { passes } => {
            let largest = passes.iter().map(|pass| &*pass.outputs[0]).max_by_key(|it| it.len());
            moving("eval_all", largest.as_slice(), passes.iter().flat_map(operands_of))
        }
        Fused::RmsNorm { source, output, .. } => along_rows("rms_norm", source, output),
        Fused::SoftmaxBackward { values, output, .. } => {
            moving("softmax_backward", &[output], [values, output, output])
        }
        Fused::NormBackward { values, output, .. } => {
            moving("norm_backward", &[output], [values, output, output])
        }
        Fused::Scan { source, output, .. } => along_rows("scan", source, output),
        Fused::Sort { input, output, .. } => moving("sort", &[input], [input, output]),
        Fused::ScatterMax { index, source, output, .. } => {
            moving("scatter", &[output, index], [index, source, source, source])
        }
        Fused::Convolve { form, factors: [a, b], output, .. } => {
            let [_, w, y] = form.roles([a, b, output]);
            let name = match form {
                Convolution::Forward => "conv",
                Convolution::Transposed => "conv_transpose",
                Convolution::Weights => "conv_weights",
            };
            let flops = 2.0 * y.len() as f64 * (w.len() / w.shape()[0]) as f64;
            Work { flops, ..moving(name, &[a, b], [a, b, output]) }
        }
        Fused::MaxPool { input, output, .. } => moving("max_pool", &[input], [input, output]),
        Fused::MaxPoolBackward { input, upstream, output, .. } => {
            moving("max_pool_backward", &[input], [input, upstream, output])
        }
        Fused::Attention { of, output } => attending("attention", of, output, [1, 1]),
        Fused::AttentionBackward { of, output, .. } => {
            attending("attention_backward", of, output, [3, 2])
        }
        Fused::Rotary { input, output, .. } => moving("rotary", &[input], [input, output]),
        Fused::SumSquares { call, .. } => reducing(call),
        Fused::MixedMatmul { call } => multiplying(call),
        Fused::Quantized { call } => reading(call),
        Fused::Routine { call } => moving(
            call.routine.name(),
            &[&call.output],
            call.operands.iter().chain([&*call.output]),
        ),
    }
}

fn reducing(Reduce { program, shape, output, .. }: &Reduce) -> Work {
    Work {
        shapes: format!("{} {shape} to {}", program.dtype(), output.shape()),
        ..moving("reduce", &[], program.inputs.iter().chain([&**output]))
    }
}

fn multiplying(Matmul { a, b, output, .. }: &Matmul) -> Work {
    let flops = 2.0 * output.len() as f64 * a.shape()[a.shape().len() - 1] as f64;
    Work { flops, ..moving("matmul", &[a, b], [a, b, output]) }
}

fn reading(call: &QuantizedCall) -> Work {
    let QuantizedCall { encoding, panels, rows, reading, output } = call;
    let (other, work) = match reading {
        Reading::Product { x, .. } => {
            let flops = 2.0 * output.len() as f64 * call.terms() as f64;
            (x, Work { flops, ..moving("linear", &[], [x, panels, output]) })
        }
        Reading::Rows { index } => (index, moving("dequantize", &[], [index, output])),
    };
    Work { shapes: format!("{encoding} ({rows},{}) {}", call.terms(), other.shape()), ..work }
}

/// With so many products over the width of the keys, and over that of the values.
fn attending(kernel: &'static str, of: &Attended, output: &Output, products: [usize; 2]) -> Work {
    let Attended { scoring, queries, keys, values, .. } = of;
    let (q, v) = (queries.shape(), values.shape());
    let seen = (0..q[2]).map(|query| scoring.seen(query, [q[2], v[2]]) as f64).sum::<f64>();
    let flops = 2.0 * seen * (q[0] * q[1] * (products[0] * q[3] + products[1] * v[3])) as f64;
    Work { flops, ..moving(kernel, &[queries, keys], [queries, keys, values, output]) }
}

fn along_rows(kernel: &'static str, source: &Source, output: &Output) -> Work {
    moving(kernel, &[output], [source.input().unwrap_or(output), output])
}

/// The first operand's dtype, and each one's shape.
fn describe(operands: &[&Input]) -> String {
    let dtype = operands.first().map(|first| first.dtype().to_string()).unwrap_or_default();
    operands.iter().fold(dtype, |text, operand| format!("{text} {}", operand.shape()))
}

/// One pass over each operand. What a broadcast repeats counts once.
fn moving<'a>(
    kernel: &'static str,
    shown: &[&Input],
    operands: impl IntoIterator<Item = &'a Input<'a>>,
) -> Work {
    let in_memory = operands.into_iter().filter(|operand| !operand.is_counter());
    let bytes =
        in_memory.map(|it| it.layout().without_repeats().len() as f64 * it.dtype().size() as f64);
    Work { kernel, shapes: describe(shown), flops: 0.0, bytes: bytes.sum() }
}

/// An output that is read too comes twice.
fn operands_of<'a>(pass: &'a Pass) -> impl Iterator<Item = &'a Input<'a>> {
    let is_read = |(index, _): &(u16, _)| pass.program.uses(Arg::Output(*index));
    let old = (0..).zip(pass.outputs.iter()).filter(is_read).map(|(_, output)| output);
    pass.program.inputs.iter().chain(pass.outputs.iter().chain(old).map(|output| &**output))
}
