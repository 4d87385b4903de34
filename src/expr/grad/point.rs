//! The values that a gradient rule receives.

use crate::expr::{Expr, graph::Link};

/// One step `y = f(a, b, c)`, and the upstream gradient `dy` of its result.
#[derive(Clone)]
pub struct Point<'a> {
    pub dy: Expr<'a>,
    pub y: Expr<'a>,
    /// The argument whose gradient is wanted.
    pub x: Expr<'a>,
    /// The second argument if `x` is the first, and otherwise the first argument.
    pub other: Expr<'a>,
}

impl<'a> Point<'a> {
    pub fn new(node: &Link<'a>, position: usize, dy: &Expr<'a>) -> Self {
        let other = node.args.get(usize::from(position == 0)).unwrap_or(node.arg(0));
        let [y, x, other] = [node, node.arg(position), other].map(|link| Expr(link.clone()));
        Point { dy: dy.clone(), y, x, other }
    }

    pub fn arg(&self, position: usize) -> Expr<'a> {
        Expr(self.y.0.arg(position).clone())
    }
}
