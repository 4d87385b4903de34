//! Reorders the calls to lower the peak memory.
//!
//! The trace's order can keep many large values alive at once, such as the parts of a concat or the losses along a
//! recurrence. So this pass tries a second order, in which each value is computed just before its readers.

use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::{
    calls::{Operand, Place},
    emit::Scheduled,
};
use crate::base::DType;

/// A plan whose peak memory is at most this many bytes is not reordered.
const LEAST_PEAK: u128 = 64 << 10;

/// Reorders the calls if that lowers the peak size of their scratch by more than an eighth. Calls that write
/// destinations stay last.
pub fn by_memory(calls: &mut Vec<Scheduled>, sizes: &[(DType, usize)]) {
    let count = calls.partition_point(|it| !it.is_last);
    let before = peak(calls.iter(), sizes);
    if before <= LEAST_PEAK {
        return;
    }
    let order =
        Vec::from_iter(just_in_time(calls, count, sizes).into_iter().chain(count..calls.len()));
    if peak(order.iter().map(|&index| &calls[index]), sizes) < before - before / 8 {
        let mut old = Vec::from_iter(calls.drain(..).map(Some));
        calls.extend(
            order.into_iter().map(|index| old[index].take().expect("each call is scheduled once")),
        );
    }
}

/// Returns the most bytes that are live at once. A result counts only from its first use to its last, as scratch does.
fn peak<'a>(
    calls: impl DoubleEndedIterator<Item = &'a Scheduled> + Clone,
    sizes: &[(DType, usize)],
) -> u128 {
    let mut uses = vec![0u32; sizes.len()];
    calls.clone().flat_map(slots).for_each(|id| uses[id] += 1);
    let (mut is_held, mut held, mut peak) = (vec![false; sizes.len()], 0u128, 0);
    for call in calls {
        for id in slots(call).filter(|&id| !std::mem::replace(&mut is_held[id], true)) {
            held += bytes(sizes[id]);
        }
        peak = held.max(peak);
        for id in slots(call) {
            uses[id] -= 1;
            held -= if uses[id] == 0 { bytes(sizes[id]) } else { 0 };
        }
    }
    peak
}

fn bytes((dtype, len): (DType, usize)) -> u128 {
    dtype.size() as u128 * len as u128
}

fn slots(Scheduled { call, .. }: &Scheduled) -> impl Iterator<Item = usize> {
    let operands = call.reads().chain(call.outputs.iter().map(|(output, _)| output));
    operands.filter_map(|it| if let Place::Slot(id) = it.place { Some(id as usize) } else { None })
}

/// Schedules the first `count` calls from the last to the first. A call is ready once all its readers are scheduled. Of
/// the ready calls, the one with the largest outputs is picked, since that shortens their lifetime. Ties go to the call
/// that ends the longest chain of dependencies.
fn just_in_time(calls: &[Scheduled], count: usize, sizes: &[(DType, usize)]) -> Vec<usize> {
    // A destination that is updated in place before the last call is a dependency, just like scratch.
    let buffer = |operand: &Operand| match operand.place {
        Place::Slot(id) => Some(id as usize),
        Place::Destination(index) => Some(sizes.len() + index as usize),
        Place::View(_) => None,
    };
    let reads = |index: usize| calls[index].call.reads().filter_map(buffer);
    let writes = |index: usize| calls[index].call.outputs.iter().filter_map(|it| buffer(&it.0));
    let buffers =
        (0..count).flat_map(|it| reads(it).chain(writes(it))).max().map_or(0, |it| it + 1);

    let mut writers = vec![SmallVec::<[usize; 1]>::new(); buffers];
    let (mut readers, mut depth_of) = (vec![0u32; buffers], vec![0u32; buffers]);
    let mut depths = Vec::with_capacity(count);
    for index in 0..count {
        reads(index).for_each(|it| readers[it] += 1);
        let depth = 1 + reads(index).map(|it| depth_of[it]).max().unwrap_or(0);
        for it in writes(index) {
            writers[it].push(index);
            depth_of[it] = depth_of[it].max(depth);
        }
        depths.push(depth);
    }
    // For each call, the number of its outputs that still have an unscheduled reader.
    let mut waiting =
        Vec::from_iter((0..count).map(|it| writes(it).filter(|&it| readers[it] > 0).count()));
    let ranked = |index: usize| {
        let share =
            |it: usize| sizes.get(it).map_or(0, |&size| bytes(size) / writers[it].len() as u128);
        (writes(index).map(share).sum::<u128>(), depths[index], index)
    };
    let mut ready = BinaryHeap::from_iter((0..count).filter(|&it| waiting[it] == 0).map(ranked));
    let mut order = Vec::with_capacity(count);
    while let Some((.., index)) = ready.pop() {
        order.push(index);
        for it in reads(index) {
            readers[it] -= 1;
            for &writer in writers[it].iter().filter(|_| readers[it] == 0) {
                waiting[writer] -= 1;
                ready.extend((waiting[writer] == 0).then(|| ranked(writer)));
            }
        }
    }
    order.reverse();
    order
}
