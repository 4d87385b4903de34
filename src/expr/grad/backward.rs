//! The context that an operation's gradient rule receives.

use super::sum::{OutputGradient, Part, filled};
use crate::{
    expr::{
        Expr,
        graph::{Builder, Link},
    },
    memory::List,
};

/// One call during the backward pass, with the upstream gradients of its outputs.
pub struct Backward<'b, 'a> {
    pub(super) node: &'b Link<'a>,
    /// The outputs that have an upstream gradient. An output that several `Output` nodes read appears once for each of
    /// them.
    pub(super) seen: &'b [OutputGradient<'a>],
    pub(super) wants: &'b dyn Fn(usize) -> bool,
    pub(super) parts: &'b mut List<(usize, Part<'a>)>,
}

impl<'a> Backward<'_, 'a> {
    /// Returns the first `N` inputs.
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

    /// Returns the upstream gradient of an output, or `None` if the loss does not depend on that output.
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

    /// Whether this input depends on a target of the differentiation. If not, the rule need not give it a gradient.
    pub fn wants(&self, input: usize) -> bool {
        (self.wants)(input)
    }

    pub fn give(&mut self, input: usize, part: impl Into<Part<'a>>) {
        if self.wants(input) {
            self.parts.push((input, part.into()));
        }
    }
}
