//! What an operation's own gradient is given.

use super::sum::{Part, Seen, filled};
use crate::{
    expr::{
        Expr,
        graph::{Builder, Link},
    },
    memory::List,
};

/// One call, and the gradients of its outputs.
pub struct Backward<'b, 'a> {
    pub(super) node: &'b Link<'a>,
    /// The outputs that have a gradient. One that is read by several nodes comes once for each.
    pub(super) seen: &'b [Seen<'a>],
    pub(super) wants: &'b dyn Fn(usize) -> bool,
    pub(super) parts: &'b mut List<(usize, Part<'a>)>,
}

impl<'a> Backward<'_, 'a> {
    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> [Expr<'a>; N] {
        std::array::from_fn(|position| Expr(self.node.arg(position).clone()))
    }

    pub fn all_inputs(&self) -> impl Iterator<Item = Expr<'a>> {
        self.node.args.iter().cloned().map(Expr)
    }

    pub fn output_count(&self) -> usize {
        self.node.applied().map_or(1, |applied| applied.outputs.len().max(1))
    }

    pub fn output(&self, index: usize) -> Expr<'a> {
        let seen = self.seen.iter().find(|it| it.index == index).map(|it| it.output.clone());
        Expr(seen.unwrap_or_else(|| Builder(self.node.caller).output(self.node, index)))
    }

    /// The gradient of an output, unless the loss does not depend on it.
    pub fn upstream_if_any(&self, index: usize) -> Option<Expr<'a>> {
        let gradients = self.seen.iter().filter(|it| it.index == index);
        gradients.map(|it| it.gradient.clone()).reduce(|sum, gradient| sum + gradient)
    }

    pub fn upstream(&self, index: usize) -> Expr<'a> {
        self.upstream_if_any(index).unwrap_or_else(|| {
            let output = self.output(index);
            filled(0, output.own_dtype(), &output.0.shape)
        })
    }

    /// Whether a target depends on this input. One that is not wanted need not be given a gradient.
    pub fn wants(&self, input: usize) -> bool {
        (self.wants)(input)
    }

    pub fn give(&mut self, input: usize, part: impl Into<Part<'a>>) {
        if self.wants(input) {
            self.parts.push((input, part.into()));
        }
    }
}
