//! Places a plan's scratch buffers in one arena, if that takes much less memory than separate buffers of each size.

use rustc_hash::FxHashMap;

use super::calls::{Instruction, Plan};
use crate::{base::DType, memory::Ranges};

/// The smallest buffer that goes into the arena. Smaller buffers stay in the CPU's caches anyway.
const LEAST_BYTES: usize = 16 << 10;

/// The most buffers that may be live in the arena at once, since finding a gap takes time linear in their number. A
/// plan that holds more, as in training, gains little from an arena.
const MOST_IN_USE: usize = 64;

pub fn assign(plan: &mut Plan) {
    // The last buffer of a slot may become a result. A result outlives the replay, so it cannot be in the arena.
    let (mut becomes_result, mut result_bytes) = (vec![false; plan.slots], 0usize);
    plan.results.iter().for_each(|&(slot, _)| becomes_result[slot as usize] = true);
    let mut chosen = vec![None; plan.instructions.len()];
    for (instruction, chosen) in plan.instructions.iter().zip(&mut chosen).rev() {
        if let &Instruction::Allocate { slot, dtype, len, .. } = instruction {
            let bytes = len.saturating_mul(dtype.size());
            match std::mem::take(&mut becomes_result[slot as usize]) {
                true => result_bytes = result_bytes.saturating_add(bytes),
                false => {
                    *chosen = Some(bytes).filter(|_| {
                        (LEAST_BYTES..=isize::MAX as usize / 128).contains(&bytes)
                            && dtype != DType::Bool
                    })
                }
            }
        }
    }

    let (mut ranges, mut held) = (Ranges::new(), vec![None; plan.slots]);
    // Track the total size that separate buffers would need, and how many buffers of each size would be idle.
    let (mut arena_bytes, mut separate_bytes, mut idle) =
        (0, 0usize, FxHashMap::<usize, usize>::default());
    for (instruction, chosen) in plan.instructions.iter().zip(&chosen) {
        match (instruction, *chosen) {
            (_, Some(_)) if ranges.len() == MOST_IN_USE => return,
            (&Instruction::Allocate { slot, .. }, Some(bytes)) => {
                let (range, idle) = (ranges.take(bytes), idle.entry(bytes).or_default());
                separate_bytes = separate_bytes.saturating_add(if *idle == 0 { bytes } else { 0 });
                (arena_bytes, *idle) = (range.end.max(arena_bytes), idle.saturating_sub(1));
                held[slot as usize] = Some((range.start, bytes));
            }
            (&Instruction::Free(slot), _) => {
                if let Some((start, bytes)) = held[slot as usize].take() {
                    ranges.give_back(start);
                    *idle.entry(bytes).or_default() += 1;
                }
            }
            _ => {}
        }
    }
    // Results count against the arena, because they cannot reuse the memory of dead scratch inside it.
    if arena_bytes.saturating_add(result_bytes) > separate_bytes / 4 * 3 {
        return;
    }
    plan.arena_bytes = arena_bytes;
    for (instruction, chosen) in plan.instructions.iter_mut().zip(chosen) {
        if let Instruction::Allocate { is_in_arena, .. } = instruction {
            *is_in_arena = chosen.is_some();
        }
    }
}
