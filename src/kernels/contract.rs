//! What the descriptors' docs promise, as checks.
//!
//! The front end keeps these promises, and the built-in kernels rely on them to stay within their
//! operands. A wrapper may change a descriptor in safe code, so what it hands on is checked again.

use std::sync::Arc;

use super::{
    Arg, ClassLoss, Distribution, Eval, Fusion, Gather, Input, Kernels, Matmul, Normalize, Program,
    Random, Reduce, Scatter, ShortWay, Softmax, Sort, Step,
};
use crate::{
    base::{DType, Reducer, Result, Shape, ensure, error},
    memory::Memory,
};

/// A table that refuses calls which break the contract.
pub struct Checked {
    table: Box<dyn Kernels>,
    fusion: Fusion,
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

    fn describe(&self) -> String {
        self.table.describe()
    }

    fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.table.memory()
    }

    fn fusion(&self) -> Fusion {
        self.fusion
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
    }
}

impl Checked {
    pub fn new(table: Box<dyn Kernels>) -> Checked {
        Checked { fusion: table.fusion(), is_on_host: table.memory().is_none(), table }
    }

    fn reaches(&self, operand: &Input) -> bool {
        operand.is_counter() || operand.host_start().is_some() == self.is_on_host
    }

    /// Returns the dtype of its value. `others` has those of the destination and of the product.
    fn check_program(
        &self,
        &Program { steps, scalars, inputs }: &Program,
        shape: &Shape,
        others: [Option<DType>; 2],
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
                    Arg::Destination => others[0],
                    Arg::Product => others[1],
                };
                require!(given.map(DType::compute) == Some(wanted));
            }
        }
        steps.last().map(Step::result_dtype).ok_or_else(|| error!(Argument, "a program is empty"))
    }

    fn check_eval(&self, Eval { program, output }: &Eval) -> Result<()> {
        let value = self.check_program(program, output.shape(), [Some(output.dtype()), None])?;
        require!(self.reaches(output), value == output.dtype().compute());
        Ok(())
    }

    fn check_reduce(&self, call: &Reduce) -> Result<()> {
        let &Reduce { reducer, ref program, shape, axes, ref output } = call;
        let value = self.check_program(program, shape, [None; 2])?;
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

    fn check_matmul(&self, Matmul { beta, a, b, epilogue, output, .. }: &Matmul) -> Result<()> {
        let (shape, mut value) = (output.shape(), a.dtype().compute());
        let (batch, m, n) =
            (&shape[..shape.len() - 2], shape[shape.len() - 2], shape[shape.len() - 1]);
        let k = a.shape()[a.shape().len() - 1];
        require!(
            self.reaches(output),
            a.shape().split_last_chunk() == Some((batch, &[m, k])),
            b.shape().split_last_chunk() == Some((batch, &[k, n])),
        );
        if let Some(epilogue) = epilogue {
            require!(self.fusion.epilogues && *beta == 0.0);
            value = self.check_program(epilogue, shape, [Some(output.dtype()), Some(value)])?;
        }
        require!(value == output.dtype().compute());
        Ok(())
    }

    // The calls below have no program, and operands cannot be made or copied: a wrapper can only
    // exchange those of one call, and set its options.

    fn check_softmax(&self, Softmax { axis, output, .. }: &Softmax) -> Result<()> {
        require!(self.reaches(output), *axis < output.shape().len());
        Ok(())
    }

    fn check_normalize(&self, Normalize { output, .. }: &Normalize) -> Result<()> {
        require!(self.reaches(output));
        Ok(())
    }

    fn check_loss(&self, call: &ClassLoss) -> Result<()> {
        match call {
            ClassLoss::CrossEntropy { loss, .. } => {
                require!(self.reaches(loss), loss.shape().is_empty())
            }
            ClassLoss::SoftmaxGrad { grad, .. } => require!(self.reaches(grad)),
        }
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
            self.reaches(output),
            index.shape()[..] == output.shape()[..1] && index.dtype() != DType::Bool,
            source.shape()[1..] == output.shape()[1..] && source.dtype() == output.dtype(),
            source.shape()[0] > 0,
        );
        Ok(())
    }

    fn check_scatter(&self, call: &Scatter) -> Result<()> {
        let Scatter { accumulate, index, source_index, source, output, .. } = call;
        let moves = source_index.as_ref().map_or(&source.shape()[..1], |it| it.shape());
        let adds_wider = *accumulate && source.dtype().compute() == output.dtype();
        require!(
            self.reaches(output),
            index.shape().len() == 1 && index.shape()[..] == *moves,
            source_index.iter().chain([index]).all(|it| it.dtype() != DType::Bool),
            source.shape()[1..] == output.shape()[1..] && source.shape()[0] > 0,
            source.dtype() == output.dtype() || adds_wider,
            !accumulate || output.dtype() != DType::Bool,
        );
        Ok(())
    }

    fn check_sort(&self, call: &Sort) -> Result<()> {
        match call {
            Sort::ByKey { keys, .. } => require!(self.reaches(keys)),
            Sort::TopK { input, values, indices } => {
                require!(
                    self.reaches(values),
                    values.dtype() == input.dtype() && indices.dtype() == DType::I64
                )
            }
        }
        Ok(())
    }
}
