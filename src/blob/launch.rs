//! Builds a kernel `Call` from views, and runs it.

use std::slice;

use super::{View, ViewMut};
use crate::{
    base::{Precision, Result, Scalar, Shape},
    context::Session,
    memory::{Access, List},
    table::{Arg, Call, Eval, Input, Op, Outputs, Pass, Primitive, Program, Step},
};

/// An element-wise program whose inputs are views. Each view already has the shape that the program runs over.
#[derive(Clone, Copy)]
pub struct ViewProgram<'a> {
    pub steps: &'a [Step],
    pub scalars: &'a [Scalar],
    pub inputs: &'a [View<'a>],
}

impl ViewProgram<'_> {
    /// Runs `operation` with this program as its only pass. The pass runs over `shape`, or over the output's shape if
    /// `shape` is `None`.
    #[inline(always)]
    pub fn run(
        self,
        session: &Session,
        operation: &dyn Primitive,
        shape: Option<&Shape>,
        output: &mut ViewMut,
    ) -> Result<()> {
        let mut inputs = List::with_capacity(self.inputs.len());
        for view in self.inputs {
            inputs.push(view.input(session)?);
        }
        let program = Program { steps: self.steps, scalars: self.scalars, inputs: &inputs };
        let results = &[self.steps.len() as u16 - 1];
        output.write(
            session,
            Access::reading(program.uses(Arg::Output(0))),
            #[inline(always)]
            |output| {
                let outputs = Outputs::new(slice::from_mut(output));
                let passes = &[Pass { program, shape: shape.unwrap_or(outputs.shape()), results }];
                let precision = Precision::F32;
                session.run(Call {
                    operation,
                    inputs: &[],
                    passes,
                    outputs,
                    in_place: 0,
                    precision,
                })
            },
        )
    }
}

#[inline]
pub fn eval(session: &Session, program: ViewProgram, output: &mut ViewMut) -> Result<()> {
    program.run(session, &Eval, None, output)
}

/// Runs an operation that has no program. Outputs with `Access::Update` are updated in place, and count as the
/// operation's first inputs.
#[inline]
pub fn run<const N: usize>(
    session: &Session,
    operation: &dyn Primitive,
    inputs: [Input; N],
    outputs: &mut [(ViewMut, Access)],
) -> Result<()> {
    let in_place = outputs.iter().filter(|(_, access)| *access == Access::Update).count();
    ViewMut::write_all(session, outputs, |outputs| {
        session.run(Call { in_place, ..Call::new(operation, &inputs, &[], outputs) })
    })
}

/// Copies `from` into `to`, which must have the same shape.
pub fn copy(session: &Session, from: &View, to: &mut ViewMut) -> Result<()> {
    let steps = &[Step::new(Op::Copy, from.dtype(), &[Arg::Input(0)])];
    eval(session, ViewProgram { steps, scalars: &[], inputs: slice::from_ref(from) }, to)
}

pub fn fill(session: &Session, value: Scalar, to: &mut ViewMut) -> Result<()> {
    let steps = &[Step::new(Op::Copy, to.dtype(), &[Arg::Scalar(0)])];
    eval(session, ViewProgram { steps, scalars: &[value.cast(to.dtype())], inputs: &[] }, to)
}
