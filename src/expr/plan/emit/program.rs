//! Emits the element-wise program of one call.

use smallvec::{SmallVec, smallvec};

use super::{Draft, Emitter};
use crate::{
    base::DType,
    expr::plan::values::{Role, ValueId},
    memory::Access,
    table::{Arg, Op, Step},
};

/// A value with at most this cost and one large operand is recomputed by each reader rather than stored.
const MAX_REPEATED_COST: u32 = 4;

enum EmitTask {
    /// Visits a value. The other fields are its path of views, and whether it is part of a value that is being
    /// recomputed.
    Visit(ValueId, Option<ValueId>, bool),
    /// Emits the step for a value whose arguments are on the stack.
    Finish(ValueId, Option<ValueId>, Op),
}

impl Emitter<'_> {
    /// Emits the steps that compute all of the kernel's outputs.
    pub(super) fn program(&mut self, draft: &mut Draft) {
        // An output that other outputs read joined the kernel after them, so emit the outputs in reverse.
        let outputs = draft.kernel.outputs.clone();
        for &id in outputs.iter().rev() {
            let value = &self.values[id];
            let mut top = if let Role::Store(_) = value.role { value.args[0] } else { id };
            // Skip a final cast to a 16-bit output, since the store does that rounding.
            if self.values[top].op() == Some(Op::Cast(value.stored_dtype()))
                && self.is_inside(draft, top)
                && self.values[self.values[top].args[0]].dtype.compute() == value.dtype.compute()
            {
                top = self.values[top].args[0];
            }
            let arg = self.visit(draft, top);
            draft.conclude(arg, value.dtype);
        }
        draft.scheduled.call.results.reverse();
    }

    /// Whether this call computes the value, rather than reading it from memory.
    fn is_inside(&self, draft: &Draft, id: ValueId) -> bool {
        let base = self.values[id].base;
        match self.fused.stored_by[base as usize] {
            Some(_) => draft.kernel.outputs.contains(&id),
            None => self.values[base].is_computed(),
        }
    }

    pub(super) fn visit(&mut self, draft: &mut Draft, root: ValueId) -> Arg {
        let values = self.values;
        let (mut tasks, mut stack): (SmallVec<[EmitTask; 16]>, SmallVec<[Arg; 16]>) =
            (smallvec![EmitTask::Visit(root, None, false)], SmallVec::new());
        while let Some(task) = tasks.pop() {
            let (id, path, arg) = match task {
                EmitTask::Finish(id, path, op) => {
                    let first = stack.len() - op.arity();
                    let dtype = values[values[id].args[op.arity() - 1]].dtype;
                    let arg = draft.step(op, dtype, &stack[first..]);
                    stack.truncate(first);
                    (id, path, arg)
                }
                EmitTask::Visit(id, path, is_repeated) => {
                    match (self.known.get(&(id, path)), values[id].role) {
                        (Some(&arg), _) => (id, path, arg),
                        (_, Role::Scalar(parameter)) => {
                            let index =
                                self.emitted.parameters.len() - draft.scheduled.call.scalars.start;
                            self.emitted.parameters.push(parameter);
                            (id, path, Arg::Scalar(index as u16))
                        }
                        _ if draft.kernel.head == Some(id) => (id, path, Arg::Product),
                        _ => {
                            let is_inside = self.is_inside(draft, id);
                            if is_inside || !is_repeated && self.repeats(draft, id) {
                                let inner = if values[id].is_view() { Some(id) } else { path };
                                tasks.extend(
                                    values[id]
                                        .op()
                                        .filter(|&op| op != Op::Copy)
                                        .map(|op| EmitTask::Finish(id, path, op)),
                                );
                                let is_repeated = is_repeated || !is_inside;
                                tasks.extend(
                                    values[id]
                                        .args
                                        .iter()
                                        .rev()
                                        .map(|&arg| EmitTask::Visit(arg, inner, is_repeated)),
                                );
                                continue;
                            }
                            (id, path, self.input(draft, id, path))
                        }
                    }
                }
            };
            self.known.insert((id, path), arg);
            stack.push(arg);
        }
        stack[0]
    }

    /// Decides whether this call recomputes a stored value. If so, reserves the steps and the inputs for it.
    fn repeats(&self, draft: &mut Draft, id: ValueId) -> bool {
        let (values, index) = (self.values, id as usize);
        let Some(own) =
            self.fused.stored_by[index].map(|kernel| &self.fused.kernels[kernel as usize])
        else {
            return false;
        };
        let repeats = !self.is_needed[index]
            && self.fused.is_read_plainly[index]
            && (own.head, own.outputs.len()) == (None, 1)
            && own.cost <= MAX_REPEATED_COST
            && own.large_inputs <= 1
            && draft.kernel.has_room(values, [own.steps, own.inputs, 0]);
        if repeats {
            draft.kernel.steps += own.steps;
            draft.kernel.inputs += own.inputs;
        }
        repeats
    }

    fn input(&mut self, draft: &mut Draft, id: ValueId, path: Option<ValueId>) -> Arg {
        let layout = self.fused.follow(self.values, self.values.layout(id), path);
        let layout = layout.and_then(|it| {
            it.broadcast(&self.values[draft.kernel.over].shape)
                .reshaped(&draft.scheduled.call.shape)
        });
        let layout = layout.expect("a value is inlined only if strides can express its inputs");
        if let Some(output) = self.overwritten(draft, id, &layout) {
            draft.scheduled.call.outputs[output].1 = Access::Update;
            return Arg::Output(output as u16);
        }
        let operand = self.operand(draft, id, layout);
        draft.scheduled.call.inputs.push(operand);
        Arg::Input(draft.scheduled.call.inputs.len() as u16 - 1)
    }
}

impl Draft {
    fn step(&mut self, op: Op, dtype: DType, args: &[Arg]) -> Arg {
        let steps = &mut self.scheduled.call.steps;
        steps.push(Step::new(op, dtype, args));
        Arg::Step(steps.len() as u16 - 1)
    }

    /// Makes `arg` the value of the next output. Each output needs a distinct step, so this may add a copy.
    pub(super) fn conclude(&mut self, arg: Arg, dtype: DType) {
        match arg {
            Arg::Step(index) if !self.scheduled.call.results.contains(&index) => {
                self.scheduled.call.results.push(index)
            }
            _ => {
                let copy = self.step(Op::Copy, dtype, &[arg]);
                self.conclude(copy, dtype);
            }
        }
    }
}
