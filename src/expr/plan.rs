//! Decides what the one kernel that computes a value is given.
//!
//! Whatever stands in its way is answered with [`Needs`]: a reduction under an element-wise step, a
//! reshape that strides cannot express, a program too large for the table, or a destination that is
//! read elsewhere than where it is written. That value goes to scratch, and planning starts again.

use smallvec::SmallVec;

use super::{
    graph::{Form, ValueId},
    planner::{Located, Needs, Planner},
    region::Region,
};
use crate::{
    base::{DType, Shape},
    kernels::Arg,
};

/// The operands of one kernel. The form of the value says which kernel that is.
#[derive(Default)]
pub struct Plan {
    pub region: Region,
    /// The factors of the region's product, or what a row-wise kernel reads. `None` is the output.
    pub operands: SmallVec<[Option<Located>; 2]>,
}

impl<'g> Planner<'_, 'g> {
    /// Fills `plan` for computing `id` into an output of this shape and dtype.
    pub fn plan(
        &self,
        plan: &mut Plan,
        id: ValueId,
        shape: &Shape,
        dtype: DType,
    ) -> Result<(), Needs> {
        let value = &self.graph[id];
        match self.kernel_of(id, shape) {
            Some(Form::Reduce(..)) => {
                let input = value.args[0];
                let lowered = plan.region.lower(self, input, &self.graph[input].shape, None);
                // A reduction cannot read its own output, but its small result can go through scratch.
                let reads_output = match lowered {
                    Err(Needs(first)) => self.refuse_destination(first).is_err(),
                    Ok(()) => {
                        plan.region.steps.iter().any(|step| step.args().contains(&Arg::Destination))
                    }
                };
                if reads_output { Err(Needs(id)) } else { lowered }
            }
            Some(_) => {
                for (position, &arg) in value.args.iter().enumerate() {
                    let located = self.locate(arg)?;
                    let is_output = self.is_output(&located)?;
                    if is_output && position > 0 {
                        return Err(Needs(located.value));
                    }
                    plan.operands.push((!is_output).then_some(located));
                }
                Ok(())
            }
            None => {
                plan.region.lower(self, id, shape, Some(dtype))?;
                let Some(product) = plan.region.product else { return Ok(()) };
                let fits = self.fusion.epilogues || plan.region.as_scaling().is_some();
                if !fits || self.is_needed_beyond(product, id) {
                    return Err(Needs(product));
                }
                for &factor in &self.graph[product].args {
                    let located = self.locate(factor)?;
                    self.refuse_destination(located.value)?;
                    plan.operands.push(Some(located));
                }
                Ok(())
            }
        }
    }

    /// The form of `id`, if a reduction or row-wise kernel computes it straight into `shape`.
    pub fn kernel_of(&self, id: ValueId, shape: &Shape) -> Option<Form<'g>> {
        let has_kernel = |form: &Form| {
            matches!(
                form,
                Form::Reduce(..) | Form::Softmax { .. } | Form::SoftmaxGrad(_) | Form::Normalize(_)
            )
        };
        self.form(id).filter(|form| has_kernel(form) && self.graph[id].shape == *shape)
    }

    /// A value as strides over memory, for a kernel that takes no program.
    fn locate(&self, mut id: ValueId) -> Result<Located, Needs> {
        let mut frames = SmallVec::<[ValueId; 8]>::new();
        while let Some(form) = self.form(id) {
            let (Form::Swap(..) | Form::Reshape) = form else { return Err(Needs(id)) };
            frames.push(id);
            id = self.graph[id].args[0];
        }
        let mut located = Located { value: id, layout: None };
        frames.iter().rev().try_for_each(|&frame| self.relay(&mut located, frame))?;
        Ok(located)
    }

    /// Whether anything but `user` still has to read `value`.
    fn is_needed_beyond(&self, value: ValueId, user: ValueId) -> bool {
        if self.is_last || value == user {
            return false;
        }
        let mut is_needed = SmallVec::<[bool; 64]>::from_elem(false, self.graph.len());
        is_needed[self.graph.root as usize] = true;
        for id in (value + 1..=self.graph.root).rev() {
            if is_needed[id as usize] && id != user && self.form(id).is_some() {
                self.graph[id].args.iter().for_each(|&arg| is_needed[arg as usize] = true);
            }
        }
        is_needed[value as usize]
    }
}
