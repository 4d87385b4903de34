//! Validates elements that exist only on a device, by running a reduction there instead of downloading them.

use smallvec::SmallVec;

use super::{Blob, View, launch::ViewProgram, view::Origin};
use crate::{
    base::{AxisSet, DType, Reducer, Result, Scalar, Shape},
    context::Session,
    table::{Arg, Op, Reduce, Step},
};

impl View<'_> {
    /// Whether the view is non-empty, and reading it on the host would need a download.
    pub(super) fn is_only_on_device(&self, session: &Session) -> bool {
        session.transfers.device.is_some()
            && matches!(self.origin, Origin::Stored(storage) if storage.current_host().is_none())
            && !self.is_empty()
    }
}

/// An element-wise program whose last step gives true for each valid element.
#[derive(Default)]
pub struct Condition {
    steps: SmallVec<[Step; 12]>,
    scalars: SmallVec<[Scalar; 4]>,
}

impl Condition {
    pub fn step(&mut self, op: Op, dtype: DType, args: &[Arg]) -> Arg {
        self.steps.push(Step::new(op, dtype, args));
        Arg::Step(self.steps.len() as u16 - 1)
    }

    pub fn scalar(&mut self, value: Scalar) -> Arg {
        self.scalars.push(value);
        Arg::Scalar(self.scalars.len() as u16 - 1)
    }

    /// Adds the step `op`, and combines its result with `so_far` by the boolean operation `joint`.
    pub fn join(&mut self, joint: Op, op: Op, dtype: DType, args: &[Arg], so_far: Arg) -> Arg {
        let answer = self.step(op, dtype, args);
        self.step(joint, DType::Bool, &[so_far, answer])
    }

    /// Returns whether the condition holds for all elements, evaluated on the device. The inputs must have the same
    /// shape, and satisfy [`View::is_only_on_device`]. Also returns false if the program has more steps than the kernel
    /// table supports.
    pub fn holds_on_device(&self, session: &Session, inputs: &[View]) -> Result<bool> {
        if self.steps.len() > session.fusion.steps {
            return Ok(false);
        }
        let shape = inputs[0].shape();
        let mut answer = Blob::unwritten(Shape::of(shape.iter().map(|_| 1)), DType::Bool)?;
        let program = ViewProgram { steps: &self.steps, scalars: &self.scalars, inputs };
        let all = Reduce { reducer: Reducer::Min, axes: AxisSet::of(0..shape.len()) };
        program.run(session, &all, Some(shape), &mut answer.view_mut())?;
        Ok(answer.view().into_host(&session.transfers)?.get(0)? == Scalar::Bool(true))
    }
}
