//! Places scratch in slots, each of which holds a buffer from its first writer to its last reader.
//!
//! A buffer passes straight from one call to the next where that needs the same. Otherwise it goes
//! back to the context's cache at once, which serves all sizes near it.

use super::{
    calls::{Instruction, Place, Plan},
    emit::{Emitted, Scheduled},
    values::{ValueId, Values},
};
use crate::base::{Layout, Result, Shape};

pub fn place(
    Emitted { calls, layouts, parameters, snapshots }: Emitted,
    values: &Values,
) -> Result<Plan> {
    let size = |id: ValueId| match values.all.get(id as usize) {
        Some(value) => (value.stored_dtype(), value.len()),
        None => snapshots[id as usize - values.len()],
    };
    let mut slot_of = vec![u32::MAX; values.len() + snapshots.len()];
    let (mut instructions, mut commit) = (Vec::with_capacity(calls.len()), Vec::new());
    // The values that died in the call before, and the slots without a buffer.
    let (mut dead, mut vacant, mut slots) = (Vec::<ValueId>::new(), Vec::new(), 0);

    for Scheduled { mut call, is_last, dying, in_place } in calls.into_iter().rev() {
        let mut fresh = Vec::new();
        for (output, _) in &call.outputs {
            let Place::Slot(id) = output.place else { continue };
            // An earlier part of this concat has been written.
            if slot_of[id as usize] != u32::MAX {
                continue;
            }
            let overwritten = in_place.iter().find(|pair| pair.0 == id).map(|pair| pair.1);
            let inherited = || {
                dead.iter().position(|&old| size(old) == size(id)).map(|at| dead.swap_remove(at))
            };
            match overwritten.or_else(inherited) {
                Some(old) => slot_of[id as usize] = slot_of[old as usize],
                None => fresh.push(id),
            }
        }
        for slot in dead.drain(..).map(|id| slot_of[id as usize]) {
            instructions.push(Instruction::Free(slot));
            vacant.push(slot);
        }
        for id in fresh {
            let slot = vacant.pop().unwrap_or(slots);
            let (dtype, len) = size(id);
            (slot_of[id as usize], slots) = (slot, slots.max(slot + 1));
            instructions.push(Instruction::Allocate { slot, dtype, len });
        }

        let outputs = call.outputs.iter_mut().map(|(output, _)| output);
        for operand in call.inputs.iter_mut().chain(&mut call.operands).chain(outputs) {
            if let Place::Slot(id) = &mut operand.place {
                *id = slot_of[*id as usize];
            }
        }
        let is_empty = layouts[call.outputs[0].0.layout as usize].result().len() == 0;
        if is_last && values.commits_together {
            commit.extend((!is_empty).then_some(call));
            continue;
        }
        dead.extend(dying);
        match call.outputs.len() {
            1 => instructions.push(Instruction::Call(Box::new(call))),
            _ => instructions.extend((!is_empty).then(|| Instruction::EvalAll(vec![call]))),
        }
    }
    instructions.extend((!commit.is_empty()).then_some(Instruction::EvalAll(commit)));

    let result =
        |(id, shape): &(ValueId, Shape)| Ok((slot_of[*id as usize], Layout::dense(shape.clone())?));
    let results = values.results.iter().map(result).collect::<Result<_>>()?;
    Ok(Plan { instructions, layouts, parameters, slots: slots as usize, results })
}
