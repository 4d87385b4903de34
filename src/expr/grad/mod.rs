//! Reverse-mode automatic differentiation, as a graph-to-graph pass.
//!
//! `loss.grad(&w)` only creates a `Grad` node. At evaluation, all `Grad` nodes of one loss are replaced together, so
//! that they share one backward pass. `tape` walks backwards through the loss, applies each step's rule from `rules` or
//! from its operation, and accumulates the contributions to each value's gradient in a `sum`. `leaves` relates the
//! views that share a storage.

mod backward;
mod check;
mod derivatives;
mod leaves;
mod point;
mod region;
mod rules;
mod several;
mod sparse;
mod sum;
mod tape;
#[cfg(test)]
mod tests;
mod tracked;
mod walk;

pub use backward::Backward;
pub use check::check_grad;
pub use derivatives::is_result;
pub use several::{Gradients, RowGradient};
pub use sum::{Part, Rows, filled, is_number, is_zeros};
pub use tape::pull_back;
pub use tracked::Tracked;
pub use walk::{Ids, Order, rebuild};

use super::{
    Expr,
    graph::{Builder, Link, Mark, Operation},
};
use crate::{base::Result, memory::List};

pub struct Expanded<'a> {
    pub roots: List<Link<'a>>,
    /// Each loss, followed by its backward steps. In this order, a layer's activations are freed as soon as its
    /// backward step is done.
    pub order: List<Link<'a>>,
}

/// Returns equivalent roots in which every [`Operation::Grad`] is replaced by its backward graph.
#[inline(never)]
pub fn expand<'a>(roots: &[&Link<'a>]) -> Result<Expanded<'a>> {
    let mut nodes = Order::new();
    for root in roots.iter().filter(|root| root.has_grad) {
        nodes.visit(root, |node, position| node.arg(position).has_grad)?;
    }
    let is_grad = |id: &usize| matches!(nodes[*id].operation(), Some(Operation::Grad));
    let loss_of = |id: usize| nodes[id].arg(0).address();
    let mut grads: List<usize> = (0..nodes.len()).filter(is_grad).collect();
    grads.sort_unstable_by_key(|&id| (loss_of(id), id));

    let (mut made, mut order) = (List::repeat(None, nodes.len()), List::new());
    let current = |made: &[Option<Link<'a>>], link: &Link<'a>| {
        let id = link.has_grad.then(|| nodes.id_of(link)).flatten();
        id.and_then(|id| made[id].as_ref()).unwrap_or(link).clone()
    };
    for id in 0..nodes.len() {
        let node = &nodes[id];
        if !is_grad(&id) {
            let args = node.args.iter().map(|arg| current(&made, arg)).collect();
            made[id] = Some(Builder::repeat(node, args));
        } else if made[id].is_none() {
            let group = &grads[grads.partition_point(|&it| loss_of(it) < loss_of(id))..];
            let group = &group[..group.partition_point(|&it| loss_of(it) == loss_of(id))];
            let loss = Expr(current(&made, node.arg(0)));
            let targets: List<_> =
                group.iter().map(|&it| Expr(current(&made, nodes[it].arg(1)))).collect();
            let _scope = node.caller.enter("grad");
            tracked::require_found(node.arg(0))
                .map_err(|error| error.of_call("grad", node.caller.location))?;
            let gradients = tape::gradients(&loss, &targets, &mut order)?;
            // Finding out why a target has no gradient takes a graph walk, so do it once and reuse the error.
            let mut refusal = None;
            for ((&id, gradient), target) in group.iter().zip(gradients).zip(targets) {
                let builder = Builder(nodes[id].caller);
                made[id] = Some(match gradient {
                    Some(it) => builder.step("grad", [it.0, loss.0.clone()], |builder, args| {
                        builder.apply(Operation::Mark(Mark::Alias), args, target.0.shape.clone())
                    }),
                    None => refusal
                        .get_or_insert_with(|| {
                            builder.refuse("grad", tape::why_unused(&loss, &target))
                        })
                        .clone(),
                });
            }
        }
    }
    let mut roots: List<_> = roots.iter().map(|root| current(&made, root)).collect();
    if let [root] = &mut roots[..] {
        *root = sparse::on_rows_alone(root).unwrap_or_else(|| root.clone());
    }
    Ok(Expanded { roots, order })
}
