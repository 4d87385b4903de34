//! Checks a call against its operation's contract.
//!
//! The built-in kernels rely on the contract to stay within the bounds of their operands. A wrapper may forward a call
//! to a kernel table that the call was not planned for, so calls from wrappers are always checked. Debug builds check
//! all calls.

use std::sync::Arc;

use super::{
    Arg, Call, FastPath, Fusion, GraphCapture, Images, Input, Kernels, Output, OutputDType, Pass,
    Program, Programs, Query, Spec, Step,
};
use crate::{
    base::{DType, Result, error},
    memory::Memory,
};

/// Checks each condition in turn, and returns an error that quotes the first one that is false.
macro_rules! require {
    ($($promise:expr),+ $(,)?) => {{$(
        $crate::base::ensure!($promise, Argument, "the call violates the requirement `{}`", stringify!($promise));
    )+}};
}
pub(crate) use require;

#[inline]
pub fn exactly<const N: usize>(inputs: &[Spec]) -> Result<&[Spec; N]> {
    inputs.try_into().map_err(|_| {
        error!(Argument, "the operation was given {} inputs, but takes {N}", inputs.len())
    })
}

/// A wrapper around a kernel table that rejects calls which violate their contract.
pub struct Checked {
    table: Box<dyn Kernels>,
    fusion: Fusion,
    is_on_host: bool,
}

// `Checked` exposes no `base`, because that would let callers bypass the checks. So it must implement every method.
#[warn(clippy::missing_trait_methods)]
impl Kernels for Checked {
    fn base(&self) -> Option<&dyn Kernels> {
        None
    }

    fn fast_path(&self) -> Option<Box<dyn FastPath>> {
        None
    }

    fn graph_capture(&self) -> Option<Arc<dyn GraphCapture>> {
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

    fn supports(&self, query: Query) -> bool {
        self.table.supports(query)
    }

    fn run(&self, call: Call) -> Result<()> {
        self.check(&call)
            .map_err(|error| error.during(format_args!("a call of `{}`", call.name())))?;
        self.table.run(call)
    }
}

impl Checked {
    pub fn new(table: Box<dyn Kernels>) -> Checked {
        Checked { fusion: table.fusion(), is_on_host: table.memory().is_none(), table }
    }

    /// Whether the operand is in this table's memory.
    fn holds(&self, operand: &Input) -> bool {
        !operand.is_counter() && operand.host_start().is_some() == self.is_on_host
    }

    pub fn check(&self, call: &Call) -> Result<()> {
        let (traits, passes, outputs) = (call.operation.traits(), call.passes, &call.outputs[..]);
        let operands = || call.inputs.iter().chain(outputs.iter().map(|output| &**output));
        require!(
            operands().all(|it| self.holds(it)),
            !outputs.is_empty() && (call.in_place > 0 || !traits.first_input.is_updated()),
            call.in_place == 0 || traits.first_input != super::FirstInput::Read,
            traits.images == Images::No || operands().all(|it| it.shape().len() == 4),
        );
        match traits.programs {
            Programs::None => require!(passes.is_empty()),
            Programs::Input(_) => require!(passes.len() == 1),
            Programs::Epilogue => require!(passes.len() <= usize::from(self.fusion.epilogues)),
            Programs::Outputs => return self.check_passes(call),
        }
        if let Programs::Input(_) = traits.programs {
            self.check_program(&passes[0], &[], None)?;
        }

        let inputs = call.input_specs();
        let shared = &inputs[..inputs.len().min(traits.shared.into())];
        let may_be_narrow =
            traits.factors > 0 && self.fusion.narrow_factors && call.precision.allows_bf16();
        let is_strict =
            traits.rounds_inputs && !may_be_narrow || traits.output_dtype == OutputDType::Moves;
        require!(
            shared.iter().all(|it| are_alike(it.dtype, shared[0].dtype, is_strict)),
            !traits.needs_floats || shared.iter().all(|it| it.dtype.is_float()),
        );
        let wanted = call.operation.infer(&inputs)?;
        let least = wanted.len() - usize::from(traits.has_optional_output);
        require!(
            (least..=wanted.len()).contains(&outputs.len()),
            outputs.iter().zip(&*wanted).all(|(output, spec)| *output.shape() == spec.shape),
        );
        if let (Programs::Epilogue, [epilogue]) = (traits.programs, passes) {
            return self.check_pass(epilogue, outputs, Some(wanted[0].dtype));
        }
        let is_strict = traits.output_dtype != OutputDType::Wide;
        require!(outputs.iter().zip(&*wanted).all(|(a, b)| are_alike(
            a.dtype(),
            b.dtype,
            is_strict
        )));
        Ok(())
    }

    fn check_passes(&self, call: &Call) -> Result<()> {
        let count: usize = call.passes.iter().map(|pass| pass.results.len()).sum();
        require!(call.inputs.is_empty() && count == call.outputs.len());
        let mut rest = &call.outputs[..];
        call.passes.iter().try_for_each(|pass| {
            let outputs = rest
                .split_off(..pass.results.len())
                .expect("the results match the outputs in number");
            self.check_pass(pass, outputs, None)
        })
    }

    fn check_pass(&self, pass: &Pass, outputs: &[Output], product: Option<DType>) -> Result<()> {
        let Pass { program, results, shape } = *pass;
        self.check_program(pass, outputs, product)?;
        require!(
            (1..=Pass::MAX_OUTPUTS).contains(&outputs.len()) && results.len() == outputs.len(),
            program.inputs.len() + outputs.len() - 1 <= self.fusion.inputs,
            outputs.len() > 1 || usize::from(results[0]) + 1 == program.steps.len(),
        );
        for (index, (output, result)) in outputs.iter().zip(results).enumerate() {
            let value = program.steps.get(usize::from(*result)).map(Step::result_dtype);
            require!(
                output.shape() == shape,
                value == Some(output.dtype().compute()) && !results[..index].contains(result),
            );
        }
        Ok(())
    }

    fn check_program(&self, pass: &Pass, outputs: &[Output], product: Option<DType>) -> Result<()> {
        let Program { steps, scalars, inputs } = pass.program;
        require!(
            (1..=self.fusion.steps).contains(&steps.len()) && inputs.len() <= self.fusion.inputs,
            scalars.len() <= 4 * steps.len() && pass.shape.count().is_ok(),
            inputs.iter().all(|it| it.shape() == pass.shape && (it.is_counter() || self.holds(it))),
        );
        for (index, step) in steps.iter().enumerate() {
            for (position, &arg) in step.args().iter().enumerate() {
                let wanted = step.dtype_of_arg(position);
                let given = match arg {
                    Arg::Input(at) => inputs.get(usize::from(at)).map(Input::dtype),
                    Arg::Scalar(at) => scalars.get(usize::from(at)).map(|_| wanted),
                    Arg::Step(at) => steps[..index].get(usize::from(at)).map(Step::result_dtype),
                    Arg::Output(at) => outputs.get(usize::from(at)).map(|output| output.dtype()),
                    Arg::Product => product,
                };
                require!(given.map(DType::compute) == Some(wanted));
            }
        }
        Ok(())
    }
}

fn are_alike(a: DType, b: DType, is_strict: bool) -> bool {
    if is_strict { a == b } else { a.compute() == b.compute() }
}
