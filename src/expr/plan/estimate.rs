//! What fusion needs to know of the work under each value, before it decides from the top down.

use std::cmp::Reverse;

use super::values::{Role, ValueId, Values};

/// The cycles in which eight positions are written out.
const COUNTER_COST: u32 = 8;

/// Of the element-wise tree under a value, in which shared parts count for each use.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    /// The cycles that eight elements take.
    pub cost: u32,
    /// Its operands in memory. Ranges and scalars are not.
    pub streams: u32,
    /// The product that it can be the epilogue of.
    pub product: Option<Product>,
    /// Whether it must be stored, because its user is another product's epilogue.
    pub is_cut_off: bool,
    /// The values that are linked to this one element by element all have the same.
    pub component: ValueId,
}

/// The least gains most from an epilogue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Product {
    /// The other products that its epilogue reads, all of which are in memory at once.
    others: u32,
    /// With few terms, storing the product is much of its time.
    terms: u32,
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
                own.product = Some(Product { others: 0, terms: value.terms, latest: Reverse(id) });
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
    // Each points to a later one, so those are settled first.
    for id in (0..all.len()).rev() {
        all[id].component = all[all[id].component as usize].component;
    }
    all
}

/// Follows the links to the latest value of a component, and halves the way there.
fn component(all: &mut [Estimate], mut id: ValueId) -> ValueId {
    let next = |all: &[Estimate], id: ValueId| all.get(id as usize).map_or(id, |it| it.component);
    while next(all, id) != id {
        let further = next(all, next(all, id));
        (all[id as usize].component, id) = (further, further);
    }
    id
}
