//! A bottom-up pass that estimates the work below each value, which fusion needs before it decides from the top down.

use std::cmp::Reverse;

use super::values::{Role, ValueId, Values};

/// The cost in cycles of generating eight positions of a range.
const COUNTER_COST: u32 = 8;

/// Describes the tree of element-wise operations below a value. A shared subtree counts once for each use.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    /// The cost in cycles of computing eight elements.
    pub cost: u32,
    /// The number of operands that the tree reads from memory. Ranges and scalars do not count.
    pub streams: u32,
    /// The matrix product, or other operation with an epilogue, that this tree can be fused into.
    pub product: Option<EpilogueCandidate>,
    /// Whether the value must be stored, because its consumer is in the epilogue of another product.
    pub is_cut_off: bool,
    /// Its connected component: all values that are linked by element-wise operations of one shape have the same id
    /// here.
    pub component: ValueId,
}

/// An operation that could take an epilogue. The least candidate in the derived order gains the most from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EpilogueCandidate {
    /// The number of other products that its epilogue reads. All of them are in memory at once.
    others: u32,
    /// The K dimension. With a small K, storing the product is a large part of its time.
    k: u32,
    latest: Reverse<ValueId>,
}

pub fn estimate(values: &Values) -> Vec<Estimate> {
    let mut uses = vec![0u32; values.len()];
    for (id, value) in values.all.iter().enumerate().rev() {
        uses[id] += u32::from(value.is_wanted());
        if uses[id] > 0 {
            value.args.iter().for_each(|&arg| uses[arg as usize] += 1);
        }
    }

    let mut all = Vec::<Estimate>::with_capacity(values.len());
    for (id, value) in (0..).zip(&values.all) {
        let mut own = Estimate { streams: 1, component: id, ..Estimate::default() };
        match (value.role, value.op()) {
            _ if uses[id as usize] == 0 => {}
            (Role::Scalar(_), _) => own.streams = 0,
            (Role::Leaf(_), _) if value.is_counter => (own.cost, own.streams) = (COUNTER_COST, 0),
            _ if value.takes_epilogue() && values.limits.epilogues => {
                own.product =
                    Some(EpilogueCandidate { others: 0, k: value.k, latest: Reverse(id) });
            }
            (_, None) if value.is_view() => {
                let Estimate { cost, streams, .. } = all[value.args[0] as usize];
                own = Estimate { cost, streams, ..own };
            }
            (_, None) => {}
            (_, Some(op)) => {
                let args = || value.args.iter().map(|&arg| arg as usize);
                own.cost = args().fold(op.cost(), |sum, arg| sum.saturating_add(all[arg].cost));
                own.streams = args().fold(0, |sum, arg| all[arg].streams.saturating_add(sum));

                let alike = || {
                    args().filter(|&arg| {
                        values.all[arg].shape == value.shape && !values.all[arg].is_scalar()
                    })
                };
                let rivals = || alike().filter(|&arg| uses[arg] == 1);
                own.product = rivals().filter_map(|arg| all[arg].product).min();
                let winner = own.product;
                for arg in rivals() {
                    if let Some(product) = own
                        .product
                        .as_mut()
                        .filter(|_| all[arg].product.is_some_and(|it| Some(it) != winner))
                    {
                        (all[arg].is_cut_off, product.others) = (true, product.others + 1);
                    }
                }
                for arg in alike() {
                    if !all[arg].is_cut_off {
                        let root = component(&mut all, arg as ValueId);
                        if let Some(root) = all.get_mut(root as usize) {
                            root.component = id;
                        }
                    }
                }
            }
        }
        all.push(own);
    }
    // Each value points to itself or to a later value, so resolve the later values first.
    for id in (0..all.len()).rev() {
        all[id].component = all[all[id].component as usize].component;
    }
    all
}

/// Finds the latest value of a component: the "find" of union-find, with path halving.
fn component(all: &mut [Estimate], mut id: ValueId) -> ValueId {
    let next = |all: &[Estimate], id: ValueId| all.get(id as usize).map_or(id, |it| it.component);
    while next(all, id) != id {
        let further = next(all, next(all, id));
        (all[id as usize].component, id) = (further, further);
    }
    id
}
