//! From graphs to kernel calls.
//!
//! Each evaluation walks its graph once (`trace`), which gives the key of its plan (`cache`), and
//! then launches that plan's calls (`replay`). A plan is made by five passes, each about linear in the
//! nodes: `lower` settles dtypes, `fuse` gives each value to a kernel, `emit` writes the kernels'
//! programs, `order` moves calls where that saves memory, and `slots` places their results in memory.

mod ahead;
mod cache;
mod calls;
mod emit;
mod estimate;
mod fuse;
mod lower;
mod order;
mod replay;
mod slots;
mod trace;
mod values;

use calls::Plan;
pub use replay::Buffer;
pub use trace::Roots;
use trace::{Trace, Walk};

use super::graph::{Arguments, Keeper};
use crate::{base::Result, blob::ViewMut, context::Session, memory::List};

/// Computes the first roots into the destinations, and the others into new blobs.
pub fn run(
    session: &Session,
    roots: Roots,
    arguments: Arguments,
    destinations: &mut [ViewMut],
) -> Result<List<Buffer>> {
    cache::with(session, |cache| {
        let (keeper, decompositions) = (&Keeper::new(), Default::default());
        let walk =
            Walk { session, decompositions, keeper, replaced: 0, visited: &mut cache.visited };
        let trace = Trace::new(walk, roots, arguments, destinations)?;
        let make = |destinations: &[ViewMut]| -> Result<Plan> {
            let values = lower::lower(session, &trace, destinations)?;
            let fused = fuse::fuse(session, &values);
            session.plans_made.update(|plans| plans + 1);
            slots::place(emit::emit(&values, fused), &values)
        };
        match cache.plans.get(&trace.key) {
            Some(plan) => {
                let Some(gatherer) = &session.gatherer else {
                    return replay::replay(session, plan, &trace, destinations);
                };
                gatherer.begin();
                let results = replay::replay(session, plan, &trace, destinations);
                gatherer.end().and(results)
            }
            None => {
                let plan = make(destinations)?;
                let results = replay::replay(session, &plan, &trace, destinations);
                cache.plans.insert(&trace.key, plan);
                results
            }
        }
    })
}
