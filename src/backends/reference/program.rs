//! The reference interpreter of element-wise programs, which computes one element at a time.

use crate::{
    base::{Result, Scalar, error},
    table::{Arg, Call, Output, Program},
};

pub fn passes(call: Call) -> Result<()> {
    let mut all = call.outputs.into_iter();
    for pass in call.passes {
        let mut outputs = Vec::from_iter(all.by_ref().take(pass.results.len()));
        let mut interpreter = Interpreter::new(pass.program);
        for index in 0..outputs[0].len() {
            interpreter.value(index, &outputs, None)?;
            for (output, &step) in outputs.iter_mut().zip(pass.results) {
                output.set(index, interpreter.results[usize::from(step)])?;
            }
        }
    }
    Ok(())
}

pub struct Interpreter<'a> {
    program: Program<'a>,
    results: Vec<Scalar>,
}

impl<'a> Interpreter<'a> {
    pub fn new(program: Program<'a>) -> Self {
        Interpreter { program, results: Vec::new() }
    }

    /// Evaluates the program for the element at row-major position `index`.
    pub fn value(
        &mut self,
        index: usize,
        outputs: &[Output],
        product: Option<Scalar>,
    ) -> Result<Scalar> {
        let Program { steps, scalars, inputs } = self.program;
        let missing = || error!(Argument, "the program takes an argument that this call lacks");
        self.results.clear();
        for step in steps {
            let mut values = [Scalar::Bool(false); 4];
            for (value, &arg) in values.iter_mut().zip(step.args()) {
                *value = match arg {
                    Arg::Input(slot) => inputs[usize::from(slot)].get(index)?,
                    Arg::Scalar(slot) => scalars[usize::from(slot)],
                    Arg::Step(slot) => self.results[usize::from(slot)],
                    Arg::Output(slot) => {
                        outputs.get(usize::from(slot)).ok_or_else(missing)?.get(index)?
                    }
                    Arg::Product => product.ok_or_else(missing)?,
                };
            }
            self.results.push(step.op().apply(step.dtype(), values));
        }
        Ok(self.results[steps.len() - 1])
    }
}
