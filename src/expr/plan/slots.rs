//! Assigns scratch values to slots. A slot holds a buffer from the value's first writer to its last reader.
//!
//! A dead buffer passes directly to the next call if that call needs the same dtype and length. A few small buffers are
//! also kept for later calls, since getting a buffer takes as long as a small kernel. Every other buffer returns at
//! once to the context's buffer cache, which can reuse it for any similar size.

use rustc_hash::FxHashMap;

use super::{
    calls::{Instruction, Operand, Place, Plan, Work},
    emit::{Emitted, Scheduled},
    values::{ValueId, Values},
};
use crate::base::{Layout, Result, Shape};

/// About the size of the last-level cache that one thread can count on.
const CACHED_BYTES: usize = 16 << 20;

/// The most dead buffers that are kept for a later call, and the most elements in each of them.
const MAX_WAITING: usize = 8;
const MAX_WAITING_LEN: usize = 4096;

pub fn place(
    Emitted { calls, layouts, parameters, sizes }: Emitted,
    values: &Values,
) -> Result<Plan> {
    let size = |id: ValueId| sizes[id as usize];
    let mut slot_of = vec![u32::MAX; sizes.len()];
    let (mut instructions, mut commit) = (Vec::with_capacity(calls.len()), Vec::new());
    // `dead` lists the dead values that still have their buffers, and `vacant` lists the slots without a buffer.
    let (mut dead, mut vacant, mut slots) = (Vec::<ValueId>::new(), Vec::new(), 0);

    let mut last_wanted = FxHashMap::default();
    for (index, Scheduled { call, in_place, .. }) in calls.iter().enumerate() {
        for (output, _) in call.outputs.iter().filter(|_| in_place.is_empty()) {
            if let Place::Slot(id) = output.place
                && size(id).1 <= MAX_WAITING_LEN
            {
                last_wanted.insert(size(id), index);
            }
        }
    }

    for (index, Scheduled { mut call, is_last, dying, in_place }) in calls.into_iter().enumerate() {
        let mut fresh = Vec::new();
        for (output, _) in &call.outputs {
            let Place::Slot(id) = output.place else { continue };
            // The value already has a slot if it is a concat of which an earlier part has been written.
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
        let mut waiting = 0;
        dead.retain(|&id| {
            let waits = waiting < MAX_WAITING
                && last_wanted.get(&size(id)).is_some_and(|&last| last > index);
            if waits {
                waiting += 1;
            } else {
                instructions.push(Instruction::Free(slot_of[id as usize]));
                vacant.push(slot_of[id as usize]);
            }
            waits
        });
        for id in fresh {
            let slot = vacant.pop().unwrap_or(slots);
            let (dtype, len) = size(id);
            (slot_of[id as usize], slots) = (slot, slots.max(slot + 1));
            instructions.push(Instruction::Allocate { slot, dtype, len, is_in_arena: false });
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
        instructions.push(Instruction::Call(Box::new(call)));
    }
    instructions.extend((!commit.is_empty()).then_some(Instruction::Commit(commit)));

    let result =
        |(id, shape): &(ValueId, Shape)| Ok((slot_of[*id as usize], Layout::dense(shape.clone())?));
    let results = values.results.iter().map(result).collect::<Result<_>>()?;
    let bytes = values
        .all
        .iter()
        .filter(|it| !it.is_view())
        .map(|it| it.len().saturating_mul(it.dtype.size()));
    let evicts_itself = bytes.fold(0, usize::saturating_add) > CACHED_BYTES;
    let has_loop = instructions
        .iter()
        .any(|it| matches!(it, Instruction::Call(call) if matches!(call.work, Work::Loop)));
    Ok(Plan {
        instructions,
        layouts,
        parameters,
        slots: slots as usize,
        arena_bytes: 0,
        evicts_itself,
        has_loop,
        results,
    })
}

/// Turns each result into a destination. From the last allocation of the result's slot on, that destination replaces
/// the slot.
pub fn give_results(plan: &mut Plan) {
    let mut destination_of = vec![None; plan.slots];
    for (index, (slot, _)) in (0..).zip(plan.results.drain(..)) {
        destination_of[slot as usize] = Some(index);
    }
    plan.instructions.reverse();
    plan.instructions.retain_mut(|instruction| match instruction {
        Instruction::Allocate { slot, .. } => destination_of[*slot as usize].take().is_none(),
        Instruction::Call(call) => {
            let outputs = call.outputs.iter_mut().map(|(output, _)| output);
            for Operand { place, .. } in
                call.inputs.iter_mut().chain(&mut call.operands).chain(outputs)
            {
                if let Place::Slot(slot) = *place {
                    *place = destination_of[slot as usize].map_or(*place, Place::Destination);
                }
            }
            true
        }
        _ => true,
    });
    plan.instructions.reverse();
}
