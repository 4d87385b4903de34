//! Emits the call for each fused kernel, from the last kernel to the first.
//!
//! This order also eliminates dead code: if no call emitted so far reads a kernel's outputs and none is a result, the
//! kernel is skipped.

mod operands;
mod program;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    calls::{Call, Coefficient, Operand, Parameter, Place, Work, as_scaling},
    fuse::{Fused, FusedKernel},
    order,
    values::{Role, ValueId, Values},
};
use crate::{
    base::{DType, Relayout, Shape},
    expr::graph::Operation,
    memory::Access,
    table::{Arg, FirstInput, Images, Op, Reduce, Step},
};

/// The calls in execution order. Scratch buffers are still identified by value ids, not by slots.
pub struct Emitted {
    pub calls: Vec<Scheduled>,
    pub layouts: Vec<Relayout>,
    pub parameters: Vec<Parameter>,
    /// The dtype and the length of each value, followed by those of each snapshot of a destination.
    pub sizes: Vec<(DType, usize)>,
}

pub struct Scheduled {
    pub call: Call,
    pub is_last: bool,
    /// The scratch values that this call uses and no later call reads.
    pub dying: SmallVec<[ValueId; 2]>,
    /// Pairs of an output and the dying scratch value that it overwrites.
    pub in_place: SmallVec<[(ValueId, ValueId); 1]>,
}

struct Emitter<'a> {
    values: &'a Values,
    fused: &'a Fused,
    emitted: Emitted,
    layout_ids: FxHashMap<Relayout, u32>,
    snapshot_ids: FxHashMap<(u32, u32), ValueId>,
    /// The calls that take snapshots of destinations. They run just before the calls that write the destinations.
    snapshot_calls: Vec<Scheduled>,
    is_needed: Vec<bool>,
    /// The argument that the current program already has for a value, keyed by the value and its path of views.
    known: FxHashMap<(ValueId, Option<ValueId>), Arg>,
}

/// The call that is being built.
struct Draft {
    kernel: FusedKernel,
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
            sizes: values.all.iter().map(|it| (it.stored_dtype(), it.len())).collect(),
        },
        layout_ids: FxHashMap::default(),
        snapshot_ids: FxHashMap::default(),
        snapshot_calls: Vec::new(),
        is_needed: values.all.iter().map(|it| it.is_wanted()).collect(),
        known: FxHashMap::default(),
    };
    let last = fused.kernels.partition_point(|kernel| kernel.is_last);
    fused.kernels[..last].iter().for_each(|kernel| emitter.call(kernel));
    emitter.emitted.calls.append(&mut emitter.snapshot_calls);
    fused.kernels[last..].iter().for_each(|kernel| emitter.call(kernel));
    emitter.emitted.calls.reverse();
    order::by_memory(&mut emitter.emitted.calls, &emitter.emitted.sizes);
    emitter.finish()
}

impl Emitter<'_> {
    fn call(&mut self, kernel: &FusedKernel) {
        let values = self.values;
        let head = kernel.head.map(|id| &values[id]);
        if !kernel.outputs.iter().any(|&output| self.is_needed[output as usize])
            || head.is_some_and(|it| matches!(it.role, Role::Apply(Operation::Concat(_))))
        {
            return;
        }
        let has_images =
            head.is_some_and(|it| matches!(it.role, Role::Call(it) if it.images != Images::No));
        let seen = |shape: &Shape| if has_images { shape.as_image() } else { shape.clone() };
        let axes = head.and_then(|it| it.reduced_axes());
        // A matrix product's call keeps the axes of size 1 that make a vector operand a matrix.
        let product = head.filter(|it| matches!(it.role, Role::Apply(Operation::Dot))).map(|dot| {
            Shape::product(&values[dot.args[0]].shape, &values[dot.args[1]].shape)
                .expect("the shapes were checked")
        });
        let shape = product.clone().unwrap_or_else(|| seen(&values[kernel.over].shape));
        let scheduled =
            self.blank(kernel.is_last, kernel.head.unwrap_or(kernel.outputs[0]), &shape);
        let mut draft = Draft { kernel: kernel.clone(), scheduled };
        for &id in &kernel.outputs {
            let place = match (values[id].role, values[id].updates) {
                (Role::Store(Some(index)), _) | (_, Some(index)) => Place::Destination(index),
                _ => Place::Slot(values[id].base),
            };
            let own = axes.map(|axes| axes.collapse(&shape)).or(product.clone());
            let layout =
                values.layout(id).reshaped(&own.unwrap_or_else(|| seen(&values[id].shape)));
            let output = Operand {
                place,
                layout: self.intern(layout.expect("the shapes differ only in axes of size 1")),
            };
            draft.scheduled.call.outputs.push((output, Access::Overwrite));
        }

        self.known.clear();
        match head {
            Some(head) if axes.is_some() => {
                let arg = self.visit(&mut draft, head.args[0]);
                draft.conclude(arg, values[head.args[0]].dtype);
            }
            _ if head.is_none_or(|head| head.takes_epilogue()) => self.program(&mut draft),
            _ => {}
        }
        let first_input = match head.map(|head| head.role) {
            Some(Role::Call(traits)) => traits.first_input,
            _ => FirstInput::Read,
        };
        for (position, &arg) in
            head.filter(|_| axes.is_none()).iter().flat_map(|it| &it.args).enumerate()
        {
            let (layout, own) = (values.layout(arg), &values[arg].shape);
            let layout = match &product {
                Some(product) => {
                    let (batch, matrix) = (&product[..product.len() - 2], &own[own.len() - 2..]);
                    layout.broadcast(&Shape::of(batch.iter().chain(matrix).copied()))
                }
                None => layout.reshaped(&seen(own)).expect("the reshape only adds axes of size 1"),
            };
            let may_overwrite = position == 0 && first_input != FirstInput::Read;
            if may_overwrite && self.overwritten(&draft, arg, &layout).is_some() {
                draft.scheduled.call.is_in_place = true;
                draft.scheduled.call.outputs[0].1 = Access::Update;
            } else {
                let operand = self.operand(&draft, arg, layout);
                draft.scheduled.call.operands.push(operand);
            }
        }
        let call = &mut draft.scheduled.call;
        call.work = match head.map(|head| head.role) {
            None => Work::Eval,
            Some(Role::Apply(Operation::Reduce(reducer, axes))) => {
                Work::Reduce(Reduce { reducer, axes })
            }
            Some(Role::Call(traits)) if traits.is_loop => Work::Loop,
            Some(Role::Call(_)) => Work::Node(first_input),
            _ => Work::Product([1.0, 0.0].map(Coefficient::Constant)),
        };
        call.needs_undo = head.is_some_and(|head| head.updates.is_some());
        call.scalars.end = self.emitted.parameters.len();
        self.emitted.calls.push(draft.scheduled);
    }

    fn blank(&self, is_last: bool, value: ValueId, shape: &Shape) -> Scheduled {
        let first = self.emitted.parameters.len();
        let call = Call {
            work: Work::Eval,
            node: self.values[value].node,
            steps: Vec::new(),
            shape: shape.clone(),
            scalars: first..first,
            inputs: SmallVec::new(),
            operands: SmallVec::new(),
            is_in_place: false,
            needs_undo: false,
            outputs: SmallVec::new(),
            results: SmallVec::new(),
        };
        Scheduled { call, is_last, dying: SmallVec::new(), in_place: SmallVec::new() }
    }

    fn scaling(&self, steps: &[Step], call: &Call) -> Option<[Coefficient; 2]> {
        let [step] = steps else { return None };
        let is_zero =
            |index| self.emitted.parameters[call.scalars.start + usize::from(index)].is_zero;
        as_scaling(step, is_zero)
    }

    /// With the order of the calls final, finds where each scratch value dies and lets outputs overwrite it. Then
    /// simplifies each epilogue to `alpha` and `beta`, or to nothing, where that is possible.
    fn finish(mut self) -> Emitted {
        let mut is_live = vec![false; self.emitted.sizes.len()];
        self.values.results.iter().for_each(|&(id, _)| is_live[id as usize] = true);
        let mut calls = std::mem::take(&mut self.emitted.calls);
        for scheduled in calls.iter_mut().rev() {
            let mut dies = |operand: &Operand| match operand.place {
                Place::Slot(id) if !std::mem::replace(&mut is_live[id as usize], true) => Some(id),
                _ => None,
            };
            scheduled.dying = scheduled.call.reads().filter_map(&mut dies).collect();
            self.reuse_dying(scheduled);
            let call = &mut scheduled.call;
            scheduled.dying.extend(call.outputs.iter().filter_map(|(output, _)| dies(output)));
            match (&call.work, self.scaling(&call.steps, call)) {
                (Work::Product(_), Some(factors)) => {
                    call.work = Work::Product(factors);
                    call.steps.clear();
                }
                _ if matches!(call.steps[..], [it] if it.op() == Op::Copy && it.args() == [Arg::Product]) => {
                    call.steps.clear()
                }
                _ => {}
            }
        }
        Emitted { calls, ..self.emitted }
    }

    fn intern(&mut self, layout: Relayout) -> u32 {
        *self.layout_ids.entry(layout).or_insert_with_key(|layout| {
            self.emitted.layouts.push(layout.clone());
            self.emitted.layouts.len() as u32 - 1
        })
    }
}
