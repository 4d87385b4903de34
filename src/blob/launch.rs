//! Programs over views, which run with no plan.

use super::{View, ViewMut};
use crate::{
    base::{Result, Scalar},
    context::Session,
    kernels::{Arg, Eval, Op, Program, Step},
    memory::{Access, List},
};

/// A program over views that have the shape it runs over.
#[derive(Clone, Copy)]
pub struct ViewProgram<'a> {
    pub steps: &'a [Step],
    pub scalars: &'a [Scalar],
    pub inputs: &'a [View<'a>],
}

impl ViewProgram<'_> {
    /// Calls `work` with the inputs current on the session's device.
    #[inline(always)]
    pub fn bind(self, session: &Session, work: impl FnOnce(Program) -> Result<()>) -> Result<()> {
        let mut inputs = List::with_capacity(self.inputs.len());
        for view in self.inputs {
            inputs.push(view.input(session)?);
        }
        work(Program { steps: self.steps, scalars: self.scalars, inputs: &inputs })
    }
}

#[inline]
pub fn eval(session: &Session, program: ViewProgram, output: &mut ViewMut) -> Result<()> {
    program.bind(session, |program| {
        output.write(
            session,
            Access::reading(program.uses(Arg::Destination)),
            #[inline(always)]
            |output| session.launch().eval(Eval { program, output }),
        )
    })
}

/// `from` has the shape of `to`.
pub fn copy(session: &Session, from: &View, to: &mut ViewMut) -> Result<()> {
    let steps = &[Step::new(Op::Copy, from.dtype(), &[Arg::Input(0)])];
    eval(session, ViewProgram { steps, scalars: &[], inputs: std::slice::from_ref(from) }, to)
}

pub fn fill(session: &Session, value: Scalar, to: &mut ViewMut) -> Result<()> {
    let steps = &[Step::new(Op::Copy, to.dtype(), &[Arg::Scalar(0)])];
    eval(session, ViewProgram { steps, scalars: &[value.cast(to.dtype())], inputs: &[] }, to)
}
