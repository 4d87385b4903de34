//! The steps of one call.

use smallvec::{SmallVec, smallvec};

use super::{Draft, Emitter};
use crate::{
    base::DType,
    expr::plan::values::{Role, ValueId},
    memory::Access,
    table::{Arg, Op, Step},
};

/// Up to this cost, a value of one large operand is computed again rather than stored.
const MAX_REPEATED_COST: u32 = 4;

enum Task {
    /// With the path, and whether it is a part of a value that is computed again.
    Visit(ValueId, Option<ValueId>, bool),
    /// Its arguments are on the stack.
    Finish(ValueId, Option<ValueId>, Op),
}

impl Emitter<'_> {
    /// The steps for all outputs.
    pub(super) fn program(&mut self, draft: &mut Draft) {
        // Those that others read were joined later, and so come first.
        let outputs = draft.kernel.outputs.clone();
        for &id in outputs.iter().rev() {
            let value = &self.values[id];
            let mut top = if let Role::Store(_) = value.role { value.args[0] } else { id };
            // The store rounds to a 16-bit output by itself.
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

    /// Whether the call computes a value, rather than finding it in memory.
    fn is_inside(&self, draft: &Draft, id: ValueId) -> bool {
        let base = self.values[id].base;
        match self.fused.stored_by[base as usize] {
            Some(_) => draft.kernel.outputs.contains(&id),
            None => self.values[base].is_computed(),
        }
    }

    pub(super) fn visit(&mut self, draft: &mut Draft, root: ValueId) -> Arg {
        let values = self.values;
        let (mut tasks, mut stack): (SmallVec<[Task; 16]>, SmallVec<[Arg; 16]>) =
            (smallvec![Task::Visit(root, None, false)], SmallVec::new());
        while let Some(task) = tasks.pop() {
            let (id, path, arg) = match task {
                Task::Finish(id, path, op) => {
                    let first = stack.len() - op.arity();
                    let dtype = values[values[id].args[op.arity() - 1]].dtype;
                    let arg = draft.step(op, dtype, &stack[first..]);
                    stack.truncate(first);
                    (id, path, arg)
                }
                Task::Visit(id, path, is_repeated) => {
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
                                        .map(|op| Task::Finish(id, path, op)),
                                );
                                let is_repeated = is_repeated || !is_inside;
                                tasks.extend(
                                    values[id]
                                        .args
                                        .iter()
                                        .rev()
                                        .map(|&arg| Task::Visit(arg, inner, is_repeated)),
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

    /// Decides whether to compute a stored value again, and if so makes room for it.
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
        let layout = layout.expect("its reader was inlined only if strides can follow");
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

    /// Makes `arg` the value of the next output, which needs a step of its own.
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
