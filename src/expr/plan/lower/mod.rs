//! Lowers a trace to the planner's values: resolves the dtypes of scalars, and fits each root to its destination or
//! result.

mod calls;
mod images;
mod joins;
mod narrow;
mod nodes;
mod roots;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::{
    trace::{Entry, NodeId, Trace},
    values::{ValueId, Values},
};
use crate::{
    base::{DType, Relayout, Result, sort_positions_by_key},
    blob::ViewMut,
    context::Session,
    expr::graph::{Kind, Operation, Typing},
    table::{Images, Op},
};

/// The most inputs of a program. More would gain nothing, and each input takes scratch memory on the CPU.
const MAX_INPUTS: usize = 256;

struct Lowering<'a, 't> {
    session: &'a Session,
    trace: &'a Trace<'t>,
    values: Values,
    /// For each node, the number of its uses as an argument or a root.
    uses: Vec<u32>,
    /// For each node, whether it is an argument of a concat.
    is_joined: Vec<bool>,
    /// Whether the graph has a convolution or a pooling.
    has_images: bool,
    /// For each call, one more than the index of the last output that is read.
    outputs_read: Vec<u32>,
    /// The outputs of loops that are read, as pairs of the loop's node and the output's index.
    loop_outputs_read: FxHashSet<(NodeId, usize)>,
    /// The root and the layout of its destination, if the root is a concat whose parts can all be written there by one
    /// call.
    joined_in_place: Option<(NodeId, Relayout)>,
    /// The node that is being lowered.
    node: NodeId,
}

pub fn lower(session: &Session, trace: &Trace, destinations: &[ViewMut]) -> Result<Values> {
    let root_dtype = |index: usize| {
        let typing = trace.node(trace.roots[index]).result;
        destinations.get(index).map_or(typing.dtype(), |it| typing.when_asked(it.dtype()))
    };
    // `needed` has a bit for each dtype that a node is needed in. A cloned scalar may be needed in several.
    let (mut needed, mut uses) = (vec![0u16; trace.entries.len()], vec![0; trace.entries.len()]);
    for (index, &root) in trace.roots.iter().enumerate() {
        needed[root as usize] |= 1 << root_dtype(index) as u16;
        uses[root as usize] += 1;
    }
    let (mut is_joined, mut outputs_read) = (vec![false; uses.len()], vec![0; uses.len()]);
    let mut loop_outputs_read = FxHashSet::default();
    for (id, entry) in trace.entries.iter().enumerate().rev() {
        for &arg in trace.args(entry) {
            if let Kind::Apply(Operation::Output(index)) = entry.node.kind {
                outputs_read[arg as usize] = outputs_read[arg as usize].max(index + 1);
                let is_loop = trace.node(arg).applied().is_some_and(|it| it.traits.is_loop);
                loop_outputs_read.extend(is_loop.then_some((arg, index as usize)));
            }
            uses[arg as usize] += 1;
            is_joined[arg as usize] |= matches!(entry.node.kind, Kind::Apply(Operation::Concat(_)));
        }
        for dtype in dtypes(needed[id]).filter(|&dtype| !is_parameter(entry, dtype)) {
            for (position, &arg) in trace.args(entry).iter().enumerate() {
                needed[arg as usize] |= 1 << dtype_of_arg(trace, entry, dtype, position) as u16;
            }
        }
    }

    let values = Values {
        all: Vec::with_capacity(trace.entries.len() + trace.roots.len()),
        results: vec![(0, [].into()); trace.roots.len() - destinations.len()],
        limits: session
            .fusion
            .programs(session.fusion.steps, session.fusion.inputs.min(MAX_INPUTS)),
        commits_together: destinations.len() > 1,
    };
    let writes_images =
        |it: &Entry| it.node.applied().is_some_and(|it| it.traits.images == Images::Writes);
    let has_images = trace.entries.iter().any(writes_images);
    let joined_in_place = match (&trace.roots[..], destinations) {
        (&[root], [destination]) if session.transfers.device.is_none() => {
            let node = trace.node(root);
            let fits = node.shape == *destination.shape() && root_dtype(0) == destination.dtype();
            (fits && matches!(node.kind, Kind::Apply(Operation::Concat(_))))
                .then(|| (root, Relayout::identity(destination.layout())))
        }
        _ => None,
    };
    let mut lowering = Lowering {
        session,
        trace,
        values,
        uses,
        is_joined,
        has_images,
        outputs_read,
        loop_outputs_read,
        joined_in_place,
        node: 0,
    };
    // `made` lists each node's values in the order of their dtypes, and `starts` says where each node's values begin.
    let (mut made, mut starts) = (Vec::<ValueId>::new(), Vec::with_capacity(needed.len()));
    let position = |starts: &[usize], id: NodeId, dtype: DType| {
        starts[id as usize]
            + (needed[id as usize] & ((1 << dtype as u16) - 1)).count_ones() as usize
    };
    // Store each result as early as possible, which frees the values that it is computed from. Store the destinations
    // last.
    let mut roots =
        Vec::from_iter(usize::from(lowering.joined_in_place.is_some())..trace.roots.len());
    sort_positions_by_key(&mut roots, |index| (index < destinations.len(), trace.roots[index]));
    let mut roots = roots.into_iter().peekable();

    for (id, entry) in (0..).zip(trace.entries.iter()) {
        lowering.node = id;
        starts.push(made.len());
        for dtype in dtypes(needed[id as usize]) {
            let arg = |(at, &arg): (usize, &NodeId)| {
                made[position(&starts, arg, dtype_of_arg(trace, entry, dtype, at))]
            };
            let taken = if is_parameter(entry, dtype) { &[] } else { trace.args(entry) };
            let args: SmallVec<[ValueId; 4]> = taken.iter().enumerate().map(arg).collect();
            let value = lowering.value(entry, dtype, &args, destinations);
            made.push(value.map_err(|error| error.at(entry.node.caller.location))?);
        }
        let is_last = id as usize + 1 == trace.entries.len();
        while let Some(index) = roots
            .next_if(|&index| is_last || index >= destinations.len() && trace.roots[index] == id)
        {
            let root = trace.roots[index];
            let value = made[position(&starts, root, root_dtype(index))];
            let stored = lowering.store(index, value, destinations);
            stored.map_err(|error| {
                match trace.roots.len() {
                    1 => error,
                    _ => error.during(format_args!("value {index}")),
                }
                .at(trace.node(root).caller.location)
            })?;
        }
    }
    lowering.narrow_factors();
    Ok(lowering.values)
}

fn dtypes(bits: u16) -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(move |&dtype| bits >> dtype as u16 & 1 == 1)
}

/// Whether the node becomes a scalar argument of the plan. In an integer dtype, arithmetic on scalars alone is folded
/// into one scalar, which that dtype must be able to hold.
fn is_parameter(entry: &Entry, dtype: DType) -> bool {
    matches!(entry.node.kind, Kind::Scalar) || entry.node.constant.is_some() && !dtype.is_float()
}

/// Returns the dtype of the argument at `position` when `entry` is computed in `dtype`.
fn dtype_of_arg(trace: &Trace, entry: &Entry, dtype: DType, position: usize) -> DType {
    let own = trace.node(trace.args(entry)[position]).result;
    own.when_asked(match (&entry.node.kind, position, entry.node.result) {
        (Kind::Apply(Operation::Map(Op::Select)), 0, _) => DType::Bool,
        (Kind::Call(applied), ..) if position >= applied.traits.shared.into() => own.dtype(),
        (_, _, Typing::Loose(_)) => dtype,
        (_, _, Typing::Fixed(_)) => entry.node.operands.dtype(),
    })
}
