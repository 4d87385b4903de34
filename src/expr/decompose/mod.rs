//! Decomposition: replaces a node by an equivalent graph of other operations.
//!
//! A graph walk decomposes a node when the kernel table lacks its operation, so decompositions are built only on
//! demand. The conformance suite checks that the tables which do have a kernel give the same results.

mod functions;
mod trigonometry;

use rustc_hash::FxHashMap;

use super::{
    Expr,
    graph::{Applied, Builder, Kind, Link, Mark, Node, Operation},
};
use crate::memory::Few;

/// The decompositions built during one walk. All outputs of a call share one decomposition.
#[derive(Default)]
pub struct Decompositions<'a>(FxHashMap<usize, Few<Link<'a>>>);

impl<'a> Decompositions<'a> {
    /// Returns the node's decomposition, if it has one.
    pub fn of(&mut self, node: &Node<'a>) -> Option<Link<'a>> {
        let _scope = node.caller.enter(node.name());
        let link = match &node.kind {
            Kind::Apply(Operation::Mark(Mark::OwnRule(_))) => node.arg(0).arg(0).clone(),
            Kind::Apply(Operation::Mark(_)) => node.arg(0).clone(),
            &Kind::Apply(Operation::Map(op)) => {
                let [x, y] = [0, node.args.len() - 1].map(|at| Expr(node.arg(at).clone()));
                functions::of(op, node.result, x, y).0
            }
            &Kind::Apply(Operation::Output(index)) => {
                let (call, applied) = (node.arg(0), node.arg(0).applied()?);
                let outputs =
                    self.0.entry(call.address()).or_insert_with(|| outputs(call, applied));
                Builder::first_invalid(outputs).or_else(|| outputs.get(index as usize).cloned())?
            }
            Kind::Call(applied) if applied.outputs.is_empty() => {
                outputs(node, applied).first()?.clone()
            }
            _ => return None,
        };
        debug_assert!(
            matches!(link.kind, Kind::Invalid(..))
                || link.shape == node.shape && link.result == node.result,
            "{} changes its shape or its dtype",
            node.name()
        );
        Some(link)
    }
}

fn outputs<'a>(call: &Node<'a>, applied: &Applied) -> Few<Link<'a>> {
    let inputs: Few<_> = call.args.iter().cloned().map(Expr).collect();
    match applied.operation.decompose(&inputs) {
        Ok(outputs) => outputs.iter().map(|output| output.0.clone()).collect(),
        Err(error) => [Builder(call.caller).refuse(call.name(), error)].into(),
    }
}
