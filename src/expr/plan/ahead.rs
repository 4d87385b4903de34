//! Prefetches the plan and the graph during a replay whose large operands evict them from the CPU's caches.
//!
//! Each call follows a chain of pointers to its nodes and their blobs. If those come from main memory, this takes as
//! long as a small kernel. So each pointer of the chain is prefetched a few instructions before the next one, while
//! earlier kernels run.

use super::{
    calls::{Call, Instruction, Place},
    trace::Trace,
};
use crate::{
    expr::graph::{Kind, Node},
    memory::prefetch_value,
};

/// The number of plan instructions between the prefetch of one pointer and the next. Each call takes about three
/// instructions.
const DISTANCE: usize = 3;

/// Prefetches what the next calls will need. `coming` holds the instructions that have not run yet.
pub fn prefetch_calls(coming: &[Instruction], trace: &Trace) {
    let call_after = |distances: usize| match coming.get(distances * DISTANCE) {
        Some(Instruction::Call(call)) => Some(&**call),
        _ => None,
    };
    call_after(3).into_iter().for_each(prefetch_value);
    if let Some(call) = call_after(2) {
        prefetch_value(&call.steps[..]);
        for_each_node(call, trace, |node| prefetch_value(node));
    }
    if let Some(call) = call_after(1) {
        for_each_node(call, trace, |node| match &node.kind {
            Kind::View(view) => view.prefetch_description(),
            Kind::Call(applied) => prefetch_value(&**applied),
            _ => {}
        });
    }
}

/// Visits the node of a call, and the node of each view that it reads.
fn for_each_node(call: &Call, trace: &Trace, visit: impl Fn(&Node)) {
    visit(trace.node(call.node));
    for operand in call.reads() {
        if let Place::View(node) = operand.place {
            visit(trace.node(node));
        }
    }
}

/// Prefetches the whole graph before it is dropped, since dropping it chases pointers from node to node.
pub fn prefetch_graph(trace: &Trace) {
    trace.entries.iter().for_each(|entry| prefetch_value(entry.node));
    trace.entries.iter().filter_map(|entry| entry.node.applied()).for_each(prefetch_value);
}
