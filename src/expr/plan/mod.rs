//! The planner, which compiles expression graphs into kernel calls.
//!
//! Each evaluation walks its graph once (`trace`), looks up its plan by the resulting key (`cache`), and launches the
//! plan's calls (`replay`). On a cache miss, five passes build the plan, each in about linear time in the number of
//! nodes: `lower` resolves dtypes, `fuse` assigns each value to a kernel, `emit` writes the kernels' programs, `order`
//! reorders calls where that saves memory, and `slots` assigns buffers to their results.

mod ahead;
mod arena;
mod cache;
mod calls;
mod emit;
mod estimate;
mod fuse;
mod looping;
mod lower;
mod order;
mod replay;
mod slots;
mod trace;
mod values;

use std::sync::Arc;

use calls::Plan;
pub use replay::Buffer;
pub use trace::Roots;
use trace::{Trace, Walk};

use super::graph::{Arguments, Keeper};
use crate::{base::Result, blob::ViewMut, context::Session, memory::List};

/// Evaluates the first `destinations.len()` roots into the destinations, and the remaining roots into new blobs.
pub fn run(
    session: &Session,
    roots: Roots,
    arguments: Arguments,
    destinations: &mut [ViewMut],
) -> Result<List<Buffer>> {
    let keeper = &Keeper::new();
    let Planned { trace, plan, is_new } =
        planned(session, keeper, roots, arguments, destinations, Results::New)?;
    let mut replay = || replay::replay(session, &plan, &trace, arguments.views, destinations);
    // A loop may make any number of launches, so it is not worth deferring them for graph capture.
    let Some(graph_capture) = session.graph_capture.as_ref().filter(|_| !is_new && !plan.has_loop)
    else {
        return replay();
    };
    graph_capture.begin();
    let results = replay();
    graph_capture.end().and(results)
}

/// Where a plan stores the roots that have no destination.
#[derive(Clone, Copy, PartialEq)]
enum Results {
    New,
    /// In flat vectors that each replay receives as its destinations. An error may leave them partly written.
    Given,
}

struct Planned<'t> {
    trace: Trace<'t>,
    plan: Arc<Plan>,
    is_new: bool,
}

/// Looks up the plan, or builds it. The cache is unlocked before the replay, because a loop looks up its body's plan
/// during the replay.
#[inline(always)]
fn planned<'t>(
    session: &Session,
    keeper: &'t Keeper,
    roots: Roots<'_, 't>,
    arguments: Arguments<'t>,
    destinations: &[ViewMut],
    results: Results,
) -> Result<Planned<'t>> {
    cache::with(session, |cache| {
        let decompositions = Default::default();
        let walk =
            Walk { session, decompositions, keeper, replaced: 0, visited: &mut cache.visited };
        let mut trace = Trace::new(walk, roots, arguments, destinations)?;
        trace.key.push(results as u64);
        if let Some(plan) = cache.plans.get(&trace.key) {
            return Ok(Planned { trace, plan, is_new: false });
        }
        let plan = make(session, &trace, destinations, results)?;
        cache.plans.insert(&trace.key, plan.clone());
        Ok(Planned { trace, plan, is_new: true })
    })
}

fn make(
    session: &Session,
    trace: &Trace,
    destinations: &[ViewMut],
    results: Results,
) -> Result<Arc<Plan>> {
    let values = lower::lower(session, trace, destinations)?;
    let fused = fuse::fuse(session, &values);
    session.plans_made.update(|plans| plans + 1);
    let mut plan = slots::place(emit::emit(&values, fused), &values)?;
    if results == Results::Given {
        slots::give_results(&mut plan);
    }
    if session.transfers.device.is_none() && !session.transfers.cache.has_limit() {
        arena::assign(&mut plan);
    }
    Ok(Arc::new(plan))
}
