//! What the descriptors' docs promise, as checks.
//!
//! The front end keeps these promises, and the built-in kernels rely on them to stay within their
//! operands. A wrapper may change a descriptor in safe code, so what it hands on is checked again.

use std::sync::Arc;

use super::{
    Arg, Attended, ClassLoss, Convolution, Distribution, Eval, Fused, FusedOp, Fusion, Gather,
    Gatherer, Input, Kernels, Matmul, Normalize, Offers, Output, Pass, Program, QuantizedCall,
    Random, Reading, Reduce, Scatter, ShortWay, Softmax, Sort, Source, Step, Targets,
};
use crate::{
    base::{DType, Reducer, Result, Shape, ensure, error},
    memory::Memory,
};

/// A table that refuses calls which break the contract.
pub struct Checked {
    table: Box<dyn Kernels>,
    fusion: Fusion,
    offers: Offers,
    is_on_host: bool,
}

macro_rules! require {
    ($($promise:expr),+ $(,)?) => {{$(
        ensure!($promise, Argument, "a kernel table handed on a call that breaks `{}`", stringify!($promise));
    )+}};
}

macro_rules! checked {
    ($($entry:ident($Call:ident) by $check:ident;)*) => {$(
        fn $entry(&self, call: $Call<'_>) -> Result<()> {
            self.$check(&call)?;
            self.table.$entry(call)
        }
    )*};
}

// It has no `base`, which would be a way around the checks. So it must name each entry.
#[warn(clippy::missing_trait_methods)]
impl Kernels for Checked {
    fn base(&self) -> Option<&dyn Kernels> {
        None
    }

    fn short_way(&self) -> Option<Box<dyn ShortWay>> {
        None
    }

    fn gatherer(&self) -> Option<Arc<dyn Gatherer>> {
        None
    }

    fn describe(&self) -> String {
        self.table.describe()
    }

    fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.table.memory()
    }

    fn fusion(&self) -> Fusion {
        self.fusion
    }

    fn offers(&self, op: FusedOp) -> bool {
        self.offers.has(op)
    }

    fn synchronize(&self) -> Result<()> {
        self.table.synchronize()
    }

    checked! {
        eval(Eval) by check_eval;
        reduce(Reduce) by check_reduce;
        matmul(Matmul) by check_matmul;
        softmax(Softmax) by check_softmax;
        normalize(Normalize) by check_normalize;
        loss(ClassLoss) by check_loss;
        random(Random) by check_random;
        gather(Gather) by check_gather;
        scatter(Scatter) by check_scatter;
        sort(Sort) by check_sort;
        fused(Fused) by check_fused;
    }
}

impl Checked {
    pub fn new(table: Box<dyn Kernels>) -> Checked {
        let offers = Offers::new(|op| table.offers(op));
        Checked { fusion: table.fusion(), offers, is_on_host: table.memory().is_none(), table }
    }

    fn reaches(&self, operand: &Input) -> bool {
        operand.is_counter() || operand.host_start().is_some() == self.is_on_host
    }

    /// Only a program's input may be a counter.
    fn holds(&self, operand: &Input) -> bool {
        !operand.is_counter() && self.reaches(operand)
    }

    /// Returns the dtype of its value. `others` gives those of the arguments that are not its own.
    fn check_program(
        &self,
        &Program { steps, scalars, inputs }: &Program,
        shape: &Shape,
        others: &dyn Fn(Arg) -> Option<DType>,
    ) -> Result<DType> {
        require!(
            steps.len() <= self.fusion.steps && inputs.len() <= self.fusion.inputs,
            scalars.len() <= 4 * steps.len(),
            inputs.iter().all(|input| input.shape() == shape && self.reaches(input)),
        );
        for (index, step) in steps.iter().enumerate() {
            for (position, &arg) in step.args().iter().enumerate() {
                let wanted = step.dtype_of_arg(position);
                let given = match arg {
                    Arg::Input(at) => inputs.get(usize::from(at)).map(Input::dtype),
                    Arg::Scalar(at) => scalars.get(usize::from(at)).map(|_| wanted),
                    Arg::Step(at) => steps[..index].get(usize::from(at)).map(Step::result_dtype),
                    _ => others(arg),
                };
                require!(given.map(DType::compute) == Some(wanted));
            }
        }
        steps.last().map(Step::result_dtype).ok_or_else(|| error!(Argument, "a program is empty"))
    }

    fn check_eval(&self, Eval { program, output }: &Eval) -> Result<()> {
        let value = self.check_program(program, output.shape(), &|arg| {
            (arg == Arg::Destination).then_some(output.dtype())
        })?;
        require!(self.reaches(output), value == output.dtype().compute());
        Ok(())
    }

    fn check_reduce(&self, call: &Reduce) -> Result<()> {
        let &Reduce { reducer, ref program, shape, axes, ref output } = call;
        let value = self.check_program(program, shape, &|_| None)?;
        let folded = |axis| if axes.contains(&axis) { 1 } else { shape[axis] };
        require!(
            self.reaches(output) && shape.count().is_ok(),
            axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < shape.len()),
            *output.shape() == Shape::of((0..shape.len()).map(folded)),
            output.dtype().compute() == reducer.result_dtype(value),
            !reducer.needs_an_element() || axes.iter().all(|&axis| shape[axis] > 0),
            if reducer.gives_position() {
                axes.len() == 1
            } else {
                value == output.dtype().compute()
            },
            reducer != Reducer::Mean || value.is_float(),
        );
        Ok(())
    }

    fn check_matmul(&self, call: &Matmul) -> Result<()> {
        require!(call.a.dtype() == call.b.dtype());
        self.check_product(call)
    }

    fn check_product(&self, Matmul { beta, a, b, epilogue, output, .. }: &Matmul) -> Result<()> {
        let shape = output.shape();
        require!(
            shape.len() >= 2 && a.shape().len() == shape.len(),
            a.dtype().is_float() && a.dtype().compute() == b.dtype().compute(),
            self.holds(a) && self.holds(b)
        );
        let (batch, m, n) =
            (&shape[..shape.len() - 2], shape[shape.len() - 2], shape[shape.len() - 1]);
        let k = a.shape()[a.shape().len() - 1];
        require!(
            epilogue.is_none() || *beta == 0.0,
            a.shape().split_last_chunk() == Some((batch, &[m, k])),
            b.shape().split_last_chunk() == Some((batch, &[k, n])),
        );
        self.check_epilogue(a, epilogue, output)
    }

    /// For a kernel that computes on elements like those of `source`.
    fn check_epilogue(
        &self,
        source: &Input,
        epilogue: &Option<Program>,
        output: &Output,
    ) -> Result<()> {
        require!(self.holds(source) && source.dtype().is_float() && self.reaches(output));
        let mut value = source.dtype().compute();
        if let Some(epilogue) = epilogue {
            require!(self.fusion.epilogues);
            let product = value;
            value = self.check_program(epilogue, output.shape(), &|arg| match arg {
                Arg::Destination => Some(output.dtype()),
                Arg::Product => Some(product),
                _ => None,
            })?;
        }
        require!(value == output.dtype().compute());
        Ok(())
    }

    fn check_pass(&self, Pass { program, results, outputs }: &Pass) -> Result<()> {
        require!(
            (1..=Pass::MAX_OUTPUTS).contains(&outputs.len()) && results.len() == outputs.len(),
            program.inputs.len() + outputs.len() - 1 <= self.fusion.inputs,
        );
        self.check_program(program, outputs[0].shape(), &|arg| match arg {
            Arg::Output(at) => outputs.get(usize::from(at)).map(|output| output.dtype()),
            _ => None,
        })?;
        for (index, (output, result)) in outputs.iter().zip(*results).enumerate() {
            let value = program.steps.get(usize::from(*result)).map(Step::result_dtype);
            require!(
                self.reaches(output) && output.shape() == outputs[0].shape(),
                value == Some(output.dtype().compute()) && !results[..index].contains(result),
            );
        }
        Ok(())
    }

    fn check_fused(&self, call: &Fused) -> Result<()> {
        require!(self.offers.has(call.op()));
        match call {
            Fused::EvalAll { passes } => passes.iter().try_for_each(|pass| self.check_pass(pass)),
            Fused::RmsNorm { source, output, .. } => self.check_rows(source, output, 0),
            Fused::SoftmaxBackward { axis, values, source, output, .. } => {
                self.check_lines(values, output, *axis).and(self.check_rows(source, output, *axis))
            }
            Fused::NormBackward { values, source, output, .. } => {
                self.check_lines(values, output, 0).and(self.check_rows(source, output, 0))
            }
            Fused::Scan { reducer, source, output } => {
                require!(
                    output.dtype() == output.dtype().widest(),
                    matches!(reducer, Reducer::Sum | Reducer::Prod | Reducer::Max | Reducer::Min),
                );
                self.check_lines(source.input().unwrap_or(output), output, 0)
            }
            Fused::Sort { input, output, .. } => {
                require!(input.dtype() == output.dtype());
                self.check_lines(input, output, 0)
            }
            Fused::ScatterMax { index, source, output, .. } => {
                require!(
                    source.dtype() == output.dtype(),
                    output.dtype() == output.dtype().widest().compute(),
                );
                self.check_moves(index, None, source, output)
            }
            Fused::Convolve { form, window, groups, factors: [a, b], epilogue, output } => {
                let [x, w, y] = form.roles([a, b, output]).map(|it| &it.shape()[..]);
                require!(
                    self.holds(b) && a.dtype() == b.dtype() && !a.is_empty() && !b.is_empty(),
                    [x, w, y].map(<[_]>::len) == [4; 3] && x[0] == y[0] && w[0] == y[1],
                    w[1] * groups == x[1] && w[0].is_multiple_of(*groups),
                    window.is_valid() && w[2..] == window.size.map(|taps| taps as usize),
                    epilogue.is_none() || *form != Convolution::Weights,
                );
                self.check_epilogue(a, epilogue, output)
            }
            Fused::MaxPool { window, input, epilogue, output } => {
                require!(window.is_valid() && is_pooled(input, output));
                self.check_epilogue(input, epilogue, output)
            }
            Fused::MaxPoolBackward { window, input, upstream, output } => {
                require!(
                    window.is_valid() && is_pooled(input, upstream),
                    input.shape() == output.shape()
                );
                self.check_epilogue(input, &None, output)
                    .and(self.check_epilogue(upstream, &None, output))
            }
            Fused::Attention { of, output } => {
                self.check_attention(of, output, of.forward_lens().iter().sum())
            }
            Fused::AttentionBackward { of, forward, upstream, output } => {
                require!(
                    self.holds(forward) && forward.layout().is_dense(),
                    forward.dtype() == output.dtype(),
                    forward.len() == of.forward_lens().iter().sum::<usize>(),
                    self.holds(upstream) && upstream.dtype() == of.queries.dtype(),
                    *upstream.shape() == of.queries.shape().with_extent(3, of.values.shape()[3]),
                );
                self.check_attention(of, output, of.queries.len() + of.keys.len() + of.values.len())
            }
            Fused::Rotary { input, turns, output, .. } => {
                self.check_lines(input, output, 0)?;
                let (last, real) = (input.shape().len() - 1, input.dtype().compute());
                let half = input.shape().with_extent(last, input.shape()[last] / 2);
                require!(
                    real.is_float() && 2 * half[last] == input.shape()[last],
                    turns
                        .iter()
                        .all(|it| self.holds(it) && it.dtype() == real && *it.shape() == half),
                );
                Ok(())
            }
            Fused::SumSquares { call, .. } => {
                require!(call.reducer == Reducer::Sum && call.output.dtype().is_float());
                self.check_reduce(call)
            }
            Fused::MixedMatmul { call } => self.check_product(call),
            // A wrapper cannot change it, but may hand it to a table of another kind.
            Fused::Routine { call } => {
                require!(call.operands.iter().all(|operand| self.holds(operand)));
                Ok(())
            }
            Fused::Quantized { call: QuantizedCall { panels, reading, output, .. } } => {
                require!(self.holds(panels));
                match reading {
                    Reading::Product { x, epilogue } => self.check_epilogue(x, epilogue, output),
                    Reading::Rows { .. } => Ok(()),
                }
            }
        }
    }

    fn check_attention(&self, of: &Attended, output: &Output, len: usize) -> Result<()> {
        let all = [&of.queries, &of.keys, &of.values];
        let ([q, k, v], dtype) = (all.map(Input::shape), of.queries.dtype());
        let fits = |mask: &Input| {
            let is_known = [DType::Bool, dtype.compute()].contains(&mask.dtype().compute());
            self.holds(mask) && is_known && *mask.shape() == q.with_extent(3, k[2])
        };
        require!(
            all.iter().all(|it| self.holds(it) && it.dtype() == dtype && !it.is_empty()),
            [q, k, v].map(|shape| shape.len()) == [4; 3] && k[..3] == v[..3],
            q[0] == k[0] && q[1].is_multiple_of(k[1]) && q[3] == k[3],
            dtype.is_float() && of.mask.iter().all(fits),
            self.reaches(output) && output.layout().is_dense(),
            output.dtype() == dtype.compute() && *output.shape() == [len],
        );
        Ok(())
    }

    fn check_rows(&self, source: &Source, output: &Output, axis: usize) -> Result<()> {
        require!(output.dtype().is_float());
        self.check_lines(source.input().unwrap_or(output), output, axis)
    }

    /// For a kernel that needs this axis.
    fn check_lines(&self, source: &Input, output: &Output, axis: usize) -> Result<()> {
        require!(
            self.reaches(output) && self.holds(source),
            axis < output.shape().len() && source.shape() == output.shape(),
            source.dtype().compute() == output.dtype().compute(),
        );
        Ok(())
    }

    fn check_softmax(&self, Softmax { axis, source, output, .. }: &Softmax) -> Result<()> {
        self.check_rows(source, output, *axis)
    }

    fn check_normalize(&self, Normalize { source, output, .. }: &Normalize) -> Result<()> {
        self.check_rows(source, output, 0)
    }

    fn check_loss(&self, call: &ClassLoss) -> Result<()> {
        let (scores, Targets { labels, classes, .. }) = match call {
            ClassLoss::CrossEntropy { logits, targets, loss, grad } => {
                let is_like_the_logits =
                    |it: &Output| self.reaches(it) && it.dtype() == logits.dtype();
                require!(
                    self.holds(logits) && logits.dtype().is_float() && logits.shape().len() >= 2,
                    is_like_the_logits(loss) && loss.shape().is_empty(),
                    grad.iter().all(|it| is_like_the_logits(it) && it.shape() == logits.shape()),
                );
                (logits.shape(), targets)
            }
            ClassLoss::SoftmaxGrad { probs, targets, grad } => {
                self.check_rows(probs, grad, 1)?;
                (grad.shape(), targets)
            }
        };
        require!(
            self.holds(labels),
            *labels.shape() == scores.without_axis(1) && *classes == scores[1]
        );
        Ok(())
    }

    fn check_random(&self, Random { distribution, output, .. }: &Random) -> Result<()> {
        let suits_the_dtype = match distribution {
            Distribution::Uniform { .. } | Distribution::Gaussian { .. } => {
                output.dtype().is_float()
            }
            Distribution::Bernoulli { .. } => true,
            Distribution::Permutation => output.dtype().is_integer(),
        };
        require!(self.reaches(output), suits_the_dtype);
        Ok(())
    }

    fn check_gather(&self, Gather { index, source, output, .. }: &Gather) -> Result<()> {
        require!(
            self.reaches(output) && self.holds(index) && self.holds(source),
            !output.shape().is_empty() && !source.shape().is_empty(),
            index.shape()[..] == output.shape()[..1] && index.dtype() != DType::Bool,
            source.shape()[1..] == output.shape()[1..] && source.dtype() == output.dtype(),
            source.shape()[0] > 0,
        );
        Ok(())
    }

    fn check_scatter(&self, call: &Scatter) -> Result<()> {
        let Scatter { accumulate, index, source_index, source, output, .. } = call;
        let adds_wider = *accumulate && source.dtype().compute() == output.dtype();
        require!(
            source.dtype() == output.dtype() || adds_wider,
            !accumulate || output.dtype() != DType::Bool,
        );
        self.check_moves(index, source_index.as_ref(), source, output)
    }

    fn check_moves(
        &self,
        index: &Input,
        source_index: Option<&Input>,
        source: &Input,
        output: &Output,
    ) -> Result<()> {
        require!(
            !output.shape().is_empty() && !source.shape().is_empty(),
            source_index.into_iter().chain([index, source]).all(|it| self.holds(it)),
        );
        let moves = source_index.map_or(&source.shape()[..1], |it| it.shape());
        require!(
            self.reaches(output),
            index.shape().len() == 1 && index.shape()[..] == *moves,
            source_index.into_iter().chain([index]).all(|it| it.dtype() != DType::Bool),
            source.shape()[1..] == output.shape()[1..] && source.shape()[0] > 0,
        );
        Ok(())
    }

    fn check_sort(&self, call: &Sort) -> Result<()> {
        match call {
            Sort::ByKey { keys, values, .. } => require!(
                self.reaches(keys) && self.reaches(values),
                keys.shape().len() == 1 && keys.shape() == values.shape(),
            ),
            Sort::TopK { input, values, indices } => {
                let rows = input.shape().split_last().zip(values.shape().split_last());
                require!(
                    self.holds(input) && self.reaches(values) && self.reaches(indices),
                    rows.is_some_and(|((n, batch), (k, same))| k <= n && batch == same),
                    indices.shape() == values.shape(),
                    values.dtype() == input.dtype() && indices.dtype() == DType::I64
                )
            }
        }
        Ok(())
    }
}

fn is_pooled(image: &Input, result: &Input) -> bool {
    let [image, result] = [image, result].map(Input::shape);
    [image.len(), result.len()] == [4; 2] && image[..2] == result[..2] && !image.contains(&0)
}
