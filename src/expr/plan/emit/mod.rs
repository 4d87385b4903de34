//! Writes each kernel's call, from the last to the first.
//!
//! In that order, the first call that reads a value is the one after which it is dead, and a
//! kernel whose outputs nobody has asked for by its turn is not needed.

mod operands;
mod program;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    calls::{Call, Factor, Operand, Parameter, Place, Work, as_scaling},
    fuse::{Fused, Kernel},
    values::{Role, ValueId, Values},
};
use crate::{
    base::{DType, Relayout, Shape},
    expr::graph::Operation,
    kernels::{Arg, Step},
    memory::Access,
};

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
            Some((_, Operation::Concat(_))) => return,
            Some((dot, Operation::Dot)) => {
                let shape = Shape::product(&values[dot.args[0]].shape, &values[dot.args[1]].shape);
                let shape = shape.expect("the shapes were checked");
                (shape.clone(), shape)
            }
            Some((_, Operation::Reduce(_, axes) | Operation::SumSquares(_, axes))) => {
                (over.clone(), axes.collapse(over))
            }
            Some((_, operation)) if has_window(operation) => (over.as_image(), over.as_image()),
            _ => (over.clone(), over.clone()),
        };
        let scheduled = self.blank(kernel.is_last, kernel.head.unwrap_or(kernel.outputs[0]));
        let mut draft = Draft { kernel: kernel.clone(), shape, scheduled };
        for &id in &kernel.outputs {
            let place = if let Role::Store(Some(index)) = values[id].role {
                Place::Destination(index)
            } else {
                Place::Slot(values[id].base)
            };
            let layout =
                values.layout(id).reshaped(&output_shape).expect("only extents of 1 differ");
            let output = Operand { place, layout: self.intern(layout) };
            draft.scheduled.call.outputs.push((output, Access::Overwrite));
        }

        self.known.clear();
        draft.scheduled.call.work = match head {
            Some((
                value,
                operation @ (Operation::Reduce(_, axes) | Operation::SumSquares(_, axes)),
            )) => {
                let arg = self.visit(&mut draft, value.args[0]);
                draft.conclude(arg, values[value.args[0]].dtype);
                Work::Reduce(operation, over.clone(), axes.iter().collect())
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
            Some((value, Operation::Linear(encoding))) => {
                self.program(&mut draft);
                for &arg in &value.args {
                    let operand = self.operand(&mut draft, arg, values.layout(arg));
                    draft.scheduled.call.operands.push(operand);
                }
                Work::Linear(encoding)
            }
            Some((value, operation)) if has_window(operation) => {
                self.program(&mut draft);
                for &arg in &value.args {
                    let layout = values.layout(arg).reshaped(&values[arg].shape.as_image());
                    let operand =
                        self.operand(&mut draft, arg, layout.expect("it gains an extent of 1"));
                    draft.scheduled.call.operands.push(operand);
                }
                Work::Window(operation)
            }
            Some((value, operation)) => {
                for (position, &arg) in value.args.iter().enumerate() {
                    let layout = values.layout(arg);
                    if position == 0
                        && operation.can_run_in_place()
                        && self.overwritten(&draft, arg, &layout).is_some()
                    {
                        draft.scheduled.call.outputs[0].1 = Access::Update;
                    } else {
                        let operand = self.operand(&mut draft, arg, layout);
                        draft.scheduled.call.operands.push(operand);
                    }
                }
                Work::Plain(operation)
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

    fn blank(&self, is_last: bool, value: ValueId) -> Scheduled {
        let first = self.emitted.parameters.len();
        let call = Call {
            work: Work::Eval,
            node: self.values[value].node,
            steps: Vec::new(),
            scalars: first..first,
            inputs: SmallVec::new(),
            operands: SmallVec::new(),
            outputs: SmallVec::new(),
            results: SmallVec::new(),
        };
        Scheduled { call, is_last, dying: SmallVec::new(), in_place: SmallVec::new() }
    }

    fn scaling(&self, steps: &[Step], call: &Call) -> Option<[Factor; 2]> {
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

fn has_window(operation: Operation) -> bool {
    operation.gives_images() || matches!(operation, Operation::Convolve(..))
}
