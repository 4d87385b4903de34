//! Writes each kernel's call, from the last to the first.
//!
//! In that order, the first call that reads a value is the one after which it is dead, and a
//! kernel whose outputs nobody has asked for by its turn is not needed.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{
    calls::{Call, Operand, Parameter, Place, Work, as_scaling},
    fuse::{Fused, Kernel},
    values::{Role, ValueId, Values, row_major},
};
use crate::{
    base::{DType, Relayout, Shape},
    expr::graph::Operation,
    kernels::{Arg, Op, Step},
    memory::Access,
};

/// Up to this cost, a value of one large operand is computed again rather than stored.
const MAX_REPEATED_COST: u32 = 4;

/// Calls in the reverse of their order, whose scratch goes by the numbers of its values.
pub struct Emitted {
    pub calls: Vec<Scheduled>,
    pub layouts: Vec<Relayout>,
    pub parameters: Vec<Parameter>,
    /// The dtype and the length of each copy of a destination. Their numbers follow the values'.
    pub snapshots: Vec<(DType, usize)>,
}

pub struct Scheduled {
    pub call: Call,
    pub is_last: bool,
    /// The scratch that no later call reads.
    pub dying: SmallVec<[ValueId; 2]>,
    /// Outputs that overwrite such scratch, each before it.
    pub in_place: SmallVec<[(ValueId, ValueId); 1]>,
}

struct Emitter<'a> {
    values: &'a Values,
    fused: &'a Fused,
    emitted: Emitted,
    layout_ids: FxHashMap<Relayout, u32>,
    snapshot_ids: FxHashMap<(u32, u32), ValueId>,
    /// Calls that copy destinations, which come just before those that write them.
    snapshot_calls: Vec<Scheduled>,
    is_needed: Vec<bool>,
    /// The arguments that the program under way has for values, by their paths.
    known: FxHashMap<(ValueId, Option<ValueId>), Arg>,
}

/// One call under way.
struct Draft {
    kernel: Kernel,
    /// The shape of the call's operands. A product's has the extents of 1 that stand for a vector.
    shape: Shape,
    scheduled: Scheduled,
}

enum Task {
    /// With the path, and whether it is a part of a value that is computed again.
    Visit(ValueId, Option<ValueId>, bool),
    /// Its arguments are on the stack.
    Finish(ValueId, Option<ValueId>, Op),
}

pub fn emit(values: &Values, fused: Fused) -> Emitted {
    let mut emitter = Emitter {
        values,
        fused: &fused,
        emitted: Emitted {
            calls: Vec::new(),
            layouts: Vec::new(),
            parameters: Vec::new(),
            snapshots: Vec::new(),
        },
        layout_ids: FxHashMap::default(),
        snapshot_ids: FxHashMap::default(),
        snapshot_calls: Vec::new(),
        is_needed: values
            .all
            .iter()
            .map(|it| it.is_result || matches!(it.role, Role::Store(_)))
            .collect(),
        known: FxHashMap::default(),
    };
    let last = fused.kernels.partition_point(|kernel| kernel.is_last);
    fused.kernels[..last].iter().for_each(|kernel| emitter.call(kernel));
    emitter.emitted.calls.append(&mut emitter.snapshot_calls);
    fused.kernels[last..].iter().for_each(|kernel| emitter.call(kernel));
    emitter.emitted
}

impl Emitter<'_> {
    fn call(&mut self, kernel: &Kernel) {
        let values = self.values;
        if !kernel.outputs.iter().any(|&output| self.is_needed[output as usize]) {
            return;
        }
        let head = kernel.head.map(|id| match values[id].role {
            Role::Apply(operation) => (&values[id], operation),
            _ => unreachable!("a head is an operation"),
        });
        let over = &values[kernel.over].shape;
        let (shape, output_shape) = match head {
            Some((dot, Operation::Dot)) => {
                let shape = Shape::product(&values[dot.args[0]].shape, &values[dot.args[1]].shape);
                let shape = shape.expect("the shapes were checked");
                (shape.clone(), shape)
            }
            Some((_, Operation::Reduce(_, axes))) => (over.clone(), axes.collapse(over)),
            _ => (over.clone(), over.clone()),
        };
        let mut draft =
            Draft { kernel: kernel.clone(), shape, scheduled: self.blank(kernel.is_last) };
        for &id in &kernel.outputs {
            let place = if let Role::Store(Some(index)) = values[id].role {
                Place::Destination(index)
            } else {
                Place::Slot(id)
            };
            let layout =
                values.layout(id).reshaped(&output_shape).expect("only extents of 1 differ");
            let output = Operand { place, layout: self.intern(layout) };
            draft.scheduled.call.outputs.push((output, Access::Overwrite));
        }

        self.known.clear();
        draft.scheduled.call.work = match head {
            Some((value, Operation::Reduce(reducer, axes))) => {
                let arg = self.visit(&mut draft, value.args[0]);
                draft.conclude(arg, values[value.args[0]].dtype);
                Work::Reduce(reducer, over.clone(), axes.iter().collect())
            }
            Some((value, Operation::Dot)) => {
                self.program(&mut draft);
                let batch = &output_shape[..output_shape.len() - 2];
                for &factor in &value.args {
                    let matrix = &values[factor].shape[values[factor].shape.len() - 2..];
                    let layout = values
                        .layout(factor)
                        .broadcast(&Shape::of(batch.iter().chain(matrix).copied()));
                    let operand = self.operand(&mut draft, factor, layout);
                    draft.scheduled.call.operands.push(operand);
                }
                Work::Product(None)
            }
            Some((value, operation)) => {
                for (position, &arg) in value.args.iter().enumerate() {
                    let layout = values.layout(arg);
                    if position == 0 && self.overwritten(&draft, arg, &layout).is_some() {
                        draft.scheduled.call.outputs[0].1 = Access::Update;
                    } else {
                        let operand = self.operand(&mut draft, arg, layout);
                        draft.scheduled.call.operands.push(operand);
                    }
                }
                Work::Rows(operation, value.node)
            }
            None => {
                self.program(&mut draft);
                Work::Eval
            }
        };
        let Draft { mut scheduled, .. } = draft;
        scheduled.call.scalars.end = self.emitted.parameters.len();
        self.reuse_dying(&mut scheduled);
        self.finish(scheduled);
    }

    fn blank(&self, is_last: bool) -> Scheduled {
        let first = self.emitted.parameters.len();
        let call = Call {
            work: Work::Eval,
            steps: Vec::new(),
            scalars: first..first,
            inputs: SmallVec::new(),
            operands: SmallVec::new(),
            outputs: SmallVec::new(),
            results: SmallVec::new(),
        };
        Scheduled { call, is_last, dying: SmallVec::new(), in_place: SmallVec::new() }
    }

    /// The steps for all outputs.
    fn program(&mut self, draft: &mut Draft) {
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
            None => matches!(self.values[base].role, Role::Apply(_)),
        }
    }

    fn visit(&mut self, draft: &mut Draft, root: ValueId) -> Arg {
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
            it.broadcast(&self.values[draft.kernel.over].shape).reshaped(&draft.shape)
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

    /// The output that `id` is, element for element, if it is a destination that this call writes.
    fn overwritten(&self, draft: &Draft, id: ValueId, layout: &Relayout) -> Option<usize> {
        let values = self.values;
        let Role::Leaf(place) = values[values[id].base].role else { return None };
        // A reduction cannot read its own output.
        let is_reduction = draft
            .kernel
            .head
            .is_some_and(|head| matches!(values[head].role, Role::Apply(Operation::Reduce(..))));
        let coincides = |output: &Operand| {
            self.emitted.layouts[output.layout as usize].result().coincides_with(layout.result())
        };
        draft
            .scheduled
            .call
            .outputs
            .iter()
            .position(|(output, _)| output.place == place && coincides(output))
            .filter(|_| !is_reduction)
    }

    /// A value in memory, which is not an output.
    fn operand(&mut self, draft: &mut Draft, id: ValueId, layout: Relayout) -> Operand {
        let base = self.values[id].base;
        let place = match self.values[base].role {
            Role::Leaf(Place::Destination(index)) if draft.kernel.is_last => {
                return self.snapshot(index, self.values[base].dtype, layout);
            }
            Role::Leaf(place) => place,
            _ => {
                if !std::mem::replace(&mut self.is_needed[base as usize], true) {
                    draft.scheduled.dying.push(base);
                }
                Place::Slot(base)
            }
        };
        Operand { place, layout: self.intern(layout) }
    }

    /// A copy of a destination that is read elsewhere than where it is written.
    fn snapshot(&mut self, destination: u32, dtype: DType, layout: Relayout) -> Operand {
        let (shape, distinct) = (layout.result().shape().clone(), layout.without_repeats());
        let (dense, from) = (row_major(distinct.result().shape()), self.intern(distinct));
        let next = (self.values.len() + self.emitted.snapshots.len()) as ValueId;
        let id = *self.snapshot_ids.entry((destination, from)).or_insert(next);
        if id == next {
            self.emitted.snapshots.push((dtype, dense.result().len()));
            let mut copy = self.blank(false);
            copy.call.steps.push(Step::new(Op::Copy, dtype, &[Arg::Input(0)]));
            copy.call.inputs.push(Operand { place: Place::Destination(destination), layout: from });
            let output = Operand { place: Place::Slot(id), layout: self.intern(dense.clone()) };
            copy.call.outputs.push((output, Access::Overwrite));
            self.snapshot_calls.push(copy);
        }
        Operand { place: Place::Slot(id), layout: self.intern(dense.broadcast(&shape)) }
    }

    /// Has outputs overwrite scratch that dies here, where the call reads that element by element.
    fn reuse_dying(&self, Scheduled { call, dying, in_place, .. }: &mut Scheduled) {
        let (values, layouts) = (self.values, &self.emitted.layouts);
        for output in 0..call.outputs.len() {
            let Operand { place: Place::Slot(id), layout } = call.outputs[output].0 else {
                continue;
            };
            let suits = |&old: &ValueId| {
                let mut reads = call
                    .inputs
                    .iter()
                    .chain(&call.operands)
                    .filter(|it| it.place == Place::Slot(old));
                let coincides = |it: &Operand| {
                    layouts[it.layout as usize]
                        .result()
                        .coincides_with(layouts[layout as usize].result())
                };
                (values[old].stored_dtype(), values[old].len())
                    == (values[id].stored_dtype(), values[id].len())
                    && reads.next().is_some_and(coincides)
                    && reads.next().is_none()
            };
            let Some(position) = dying.iter().position(suits) else { continue };
            let place = Place::Slot(dying[position]);
            match (&call.work, call.inputs.iter().position(|input| input.place == place)) {
                (Work::Rows(..), _) if call.operands[0].place == place => {
                    _ = call.operands.remove(0)
                }
                (Work::Eval | Work::Product(_), Some(input)) => {
                    let steps = Vec::from_iter(call.steps.iter().map(|step| {
                        step.with_args(|arg| match arg {
                            Arg::Input(at) if usize::from(at) == input => {
                                Arg::Output(output as u16)
                            }
                            Arg::Input(at) if usize::from(at) > input => Arg::Input(at - 1),
                            _ => arg,
                        })
                    }));
                    // A product that an epilogue reads beside its output would need scratch of its own.
                    if matches!(call.work, Work::Product(_)) && self.scaling(&steps, call).is_none()
                    {
                        continue;
                    }
                    call.steps = steps;
                    call.inputs.remove(input);
                }
                _ => continue,
            }
            call.outputs[output].1 = Access::Update;
            in_place.push((id, dying.remove(position)));
        }
    }

    fn scaling(&self, steps: &[Step], call: &Call) -> Option<[super::calls::Factor; 2]> {
        let [step] = steps else { return None };
        let is_zero =
            |index| self.emitted.parameters[call.scalars.start + usize::from(index)].is_zero;
        as_scaling(&with_destination(step), is_zero)
    }

    fn finish(&mut self, mut scheduled: Scheduled) {
        let call = &mut scheduled.call;
        if let Work::Product(_) = call.work {
            call.work = Work::Product(self.scaling(&call.steps, call));
        }
        if call.outputs.len() == 1 && !(scheduled.is_last && self.values.commits_together) {
            call.steps.iter_mut().for_each(|step| *step = with_destination(step));
        }
        self.emitted.calls.push(scheduled);
    }

    fn intern(&mut self, layout: Relayout) -> u32 {
        *self.layout_ids.entry(layout).or_insert_with_key(|layout| {
            self.emitted.layouts.push(layout.clone());
            self.emitted.layouts.len() as u32 - 1
        })
    }
}

/// The step as the entries with a single output take it.
fn with_destination(step: &Step) -> Step {
    step.with_args(|arg| if let Arg::Output(_) = arg { Arg::Destination } else { arg })
}

impl Draft {
    fn step(&mut self, op: Op, dtype: DType, args: &[Arg]) -> Arg {
        let steps = &mut self.scheduled.call.steps;
        steps.push(Step::new(op, dtype, args));
        Arg::Step(steps.len() as u16 - 1)
    }

    /// Makes `arg` the value of the next output, which needs a step of its own.
    fn conclude(&mut self, arg: Arg, dtype: DType) {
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
