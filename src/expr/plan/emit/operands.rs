//! Decides where a call reads its operands from, and which of them its outputs may overwrite.

use super::{Draft, Emitter, Scheduled};
use crate::{
    base::Relayout,
    expr::{
        graph::Operation,
        plan::{
            calls::{Operand, Place, Work},
            values::{Role, ValueId, row_major},
        },
    },
    memory::Access,
    table::{Arg, FirstInput, Op, Step},
};

impl Emitter<'_> {
    /// If `id` in `layout` is, element for element, a destination that this call writes, returns the index of that
    /// output.
    pub(super) fn overwritten(
        &self,
        draft: &Draft,
        id: ValueId,
        layout: &Relayout,
    ) -> Option<usize> {
        let values = self.values;
        let Role::Leaf(place) = values[values[id].base].role else { return None };
        // A reduction cannot read its own output.
        let is_reduction =
            draft.kernel.head.is_some_and(|head| values[head].reduced_axes().is_some());
        let coincides =
            |output: &Operand| self.emitted.layouts[output.layout as usize].coincides_with(layout);
        draft
            .scheduled
            .call
            .outputs
            .iter()
            .position(|(output, _)| output.place == place && coincides(output))
            .filter(|_| !is_reduction)
    }

    /// Returns the operand for a value that the call reads from memory, and that is not one of its outputs.
    pub(super) fn operand(&mut self, draft: &Draft, id: ValueId, layout: Relayout) -> Operand {
        let base = self.values[id].base;
        self.is_needed[base as usize] = true;
        let place = match self.values[base].role {
            Role::Leaf(Place::Destination(index)) if draft.kernel.is_last => {
                return self.snapshot(index, base, layout);
            }
            Role::Leaf(place) => place,
            _ => self.values[base].updates.map_or(Place::Slot(base), Place::Destination),
        };
        Operand { place, layout: self.intern(layout) }
    }

    /// Returns a copy of a destination's old value, for a call that reads it at other positions than it writes.
    fn snapshot(&mut self, destination: u32, leaf: ValueId, layout: Relayout) -> Operand {
        let dtype = self.values[leaf].dtype;
        let (shape, distinct) = (layout.result().shape().clone(), layout.without_repeats());
        let (dense, from) = (row_major(distinct.result().shape()), self.intern(distinct));
        let next = self.emitted.sizes.len() as ValueId;
        let id = *self.snapshot_ids.entry((destination, from)).or_insert(next);
        if id == next {
            self.emitted.sizes.push((dtype, dense.result().len()));
            let mut copy = self.blank(false, leaf, dense.result().shape());
            copy.call.results.push(0);
            copy.call.steps.push(Step::new(Op::Copy, dtype, &[Arg::Input(0)]));
            copy.call.inputs.push(Operand { place: Place::Destination(destination), layout: from });
            let output = Operand { place: Place::Slot(id), layout: self.intern(dense.clone()) };
            copy.call.outputs.push((output, Access::Overwrite));
            self.snapshot_calls.push(copy);
        }
        Operand { place: Place::Slot(id), layout: self.intern(dense.broadcast(&shape)) }
    }

    /// Makes outputs overwrite scratch that dies in this call, if the call reads each element only where it writes it.
    pub(super) fn reuse_dying(&self, Scheduled { call, dying, in_place, .. }: &mut Scheduled) {
        let (values, layouts) = (self.values, &self.emitted.layouts);
        for output in 0..call.outputs.len() {
            let Operand { place: Place::Slot(id), layout } = call.outputs[output].0 else {
                continue;
            };
            if values
                .all
                .get(id as usize)
                .is_none_or(|it| matches!(it.role, Role::Apply(Operation::Concat(_))))
            {
                continue;
            }
            let suits = |&old: &ValueId| {
                let mut reads = call.reads().filter(|it| it.place == Place::Slot(old));
                let coincides = |it: &Operand| {
                    layouts[it.layout as usize].coincides_with(&layouts[layout as usize])
                };
                self.emitted.sizes[old as usize] == self.emitted.sizes[id as usize]
                    && reads.next().is_some_and(coincides)
                    && reads.next().is_none()
            };
            let Some(position) = dying.iter().position(suits) else { continue };
            let place = Place::Slot(dying[position]);
            match (&call.work, call.inputs.iter().position(|input| input.place == place)) {
                (&Work::Node(first_input), _)
                    if first_input != FirstInput::Read
                        && !call.is_in_place
                        && call.operands[0].place == place =>
                {
                    call.operands.remove(0);
                    call.is_in_place = true;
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
                    // If the epilogue reads the output's old value, and is more than `alpha` and `beta`, the matrix
                    // product would need scratch of its own.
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
}
