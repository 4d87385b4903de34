//! Lowers calls: the operations that the planner knows only by their traits.

use smallvec::SmallVec;

use super::Lowering;
use crate::{
    base::{DType, Result},
    expr::{
        graph::{Applied, Typing},
        plan::{
            calls::Place,
            trace::Entry,
            values::{Role, ValueId},
        },
    },
    memory::Few,
    table::{FirstInput, Op, OutputDType, Programs, Spec, Traits},
};

impl Lowering<'_, '_> {
    /// Lowers a call, and returns the value of its first output. The other outputs have the following ids.
    pub(super) fn call(
        &mut self,
        entry: &Entry,
        applied: &Applied,
        dtype: DType,
        args: &[ValueId],
    ) -> Result<ValueId> {
        let (Applied { traits, outputs, operation }, role) = (applied, Role::Call(applied.traits));
        let specs: Few<Spec> = args.iter().map(|&arg| self.spec(arg)).collect();
        // If the operands are all scalars, their dtype is known only at this point, so check it here.
        if let Typing::Loose(_) = entry.node.result {
            if traits.needs_floats {
                dtype.require_float("the operand")?;
            }
            operation.infer(&specs)?;
        }
        let inputs = self.inputs(traits, args);
        let head = self.push(role, &inputs, &entry.node.shape, dtype);
        let is_optional = |index: usize| traits.has_optional_output && index + 1 == outputs.len();
        for (index, Spec { shape, dtype }) in outputs.iter().enumerate().skip(1) {
            if !is_optional(index) || self.outputs_read[self.node as usize] as usize > index {
                let is_unread =
                    traits.is_loop && !self.loop_outputs_read.contains(&(self.node, index));
                let shape = if is_unread { &[0].into() } else { shape };
                let output = self.push(Role::Output, &[head], shape, *dtype);
                self.values.all[output as usize].is_exact = self.is_exact(role, &inputs, *dtype);
            }
        }
        let sums = 2.0 * self.values[head].len().max(1) as f64;
        self.values.all[head as usize].k = (operation.flops(&specs).unwrap_or(0.0) / sums) as u32;
        if traits.first_input == FirstInput::UpdatesSlice {
            self.update_in_place(entry, head);
        }
        Ok(head)
    }

    /// Returns the arguments in the dtypes and layouts that the kernel needs.
    fn inputs(&mut self, traits: &Traits, args: &[ValueId]) -> SmallVec<[ValueId; 4]> {
        let (shared, mut inputs) = (usize::from(traits.shared), SmallVec::from_slice(args));
        for (position, input) in inputs.iter_mut().enumerate() {
            let dtype = self.values[*input].dtype;
            *input = match traits.programs {
                Programs::Input(_) => *input,
                _ if traits.has_host_kernel => self.dense(*input, dtype),
                _ if traits.is_loop || traits.rounds_inputs && position < shared => {
                    self.rounded(*input, dtype)
                }
                _ => self.in_memory(*input),
            };
        }
        let are_exact = inputs[..shared].iter().all(|&input| self.values[input].is_exact);
        if traits.output_dtype == OutputDType::Accumulates
            || traits.output_dtype == OutputDType::Moves && !are_exact
        {
            inputs[..shared].iter_mut().for_each(|input| *input = self.widened(*input));
        }
        inputs
    }

    fn dense(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let x = self.rounded(x, dtype);
        if self.values.layout(x).result().is_dense() {
            return x;
        }
        let copy = self.map(Op::Copy, x, dtype);
        self.values.all[copy as usize].layout = None;
        copy
    }

    /// Makes `head` write directly into its destination, if it is that destination's new value and the only reader of
    /// the old value.
    fn update_in_place(&mut self, entry: &Entry, head: ValueId) {
        let target = &self.values[self.values[head].args[0]];
        if let Role::Leaf(Place::Destination(index)) = target.role
            && self.trace.roots[index as usize] == self.node
            && self.uses[self.trace.args(entry)[0] as usize] == 1
        {
            let layout = target.layout.clone();
            let value = &mut self.values.all[head as usize];
            (value.updates, value.layout) = (Some(index), layout);
        }
    }
}
