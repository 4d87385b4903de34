//! Builds the total gradient of each input of a scan from its gradient in one step.
//!
//! A weight's gradient is a sum of one thin matrix product for each step. Accumulating those would pass over the whole
//! weight in every step. So the loop stacks both operands instead, and one large matrix product runs after it. The
//! gradients that are sums or come from lookups are deferred in the same way.

use super::{OpenLoop, Steps, capture::ClosedLoop};
use crate::{
    base::{AxisSet, Combine, Reducer, Result, Shape},
    expr::{
        Expr,
        grad::{Part, Rows, filled, is_zeros},
        graph::{Link, Operation},
        op::Scatter,
    },
    memory::List,
    table::Op,
};

/// A value that can be built only once the backward loop's node exists.
type Later<'a, T = Expr<'a>> = Box<dyn FnOnce(&ClosedLoop<'a>) -> T + 'a>;

pub struct Totals<'a> {
    open: OpenLoop<'a>,
    steps: usize,
    /// The results of the backward loop's body: the next state, and the outputs to stack.
    next: List<Expr<'a>>,
    outputs: List<Expr<'a>>,
    parts: Vec<(usize, Later<'a, Part<'a>>)>,
}

impl<'a> Totals<'a> {
    pub fn new(open: OpenLoop<'a>, steps: usize) -> Self {
        Totals { open, steps, next: List::new(), outputs: List::new(), parts: Vec::new() }
    }

    /// Adds the gradient of the next part of the state. All calls of this must come before any call of `sum`.
    pub fn carry(&mut self, input: usize, gradient: Expr<'a>) {
        let index = self.next.len();
        self.next.push(gradient);
        self.give(input, Box::new(move |closed| closed.last(index)));
    }

    /// Adds the gradient of an input of which each step reads one row.
    pub fn stack(&mut self, input: usize, gradient: &Link<'a>) {
        let stacked = self.stacked(gradient);
        self.give(input, stacked);
    }

    /// Adds the gradient of an input that all steps share, which is the sum over the steps.
    pub fn sum(&mut self, input: usize, gradient: &Link<'a>) {
        let (mut terms, mut others) = (vec![gradient], Vec::new());
        while let Some(term) = terms.pop() {
            let is_sum = matches!(term.operation(), Some(Operation::Map(Op::Add)))
                && term.args.iter().all(|arg| arg.shape == term.shape && arg.result == term.result);
            if is_sum && !term.is_shared() {
                terms.extend(term.args.iter());
            } else if let Some(&Scatter { combine: Combine::Add, bounds, axis: 0 }) = term.call() {
                let [values, index] = [1, 2].map(|position| self.stacked(term.arg(position)));
                let rows = move |closed: &ClosedLoop<'a>| Rows {
                    axis: 0,
                    bounds,
                    index: index(closed).flatten(0),
                    values: merged(values(closed), 0),
                };
                self.parts.push((input, Box::new(|closed| Part::Rows(rows(closed)))));
                terms.push(term.arg(0));
            } else if let Some(total) = self.summed_after(term) {
                self.give(input, total);
            } else if !is_zeros(term) {
                others.push(Expr(term.clone()));
            }
        }
        if let Some(others) = others.into_iter().reduce(|sum, term| sum + term) {
            let (dtype, index) = (gradient.result.dtype(), self.open.carries());
            let so_far = self.open.carry(filled(0, dtype.compute(), &gradient.shape));
            self.next.push(others.cast(dtype.compute()) + so_far);
            self.give(input, Box::new(move |closed| closed.last(index).cast_unrounded(dtype)));
        }
    }

    fn give(&mut self, input: usize, gradient: Later<'a>) {
        self.parts.push((input, Box::new(|closed| gradient(closed).into())));
    }

    /// Returns the sum of `term` over all steps, if one operation on stacked values after the loop can compute it.
    fn summed_after(&mut self, term: &Link<'a>) -> Option<Later<'a>> {
        let shape = term.shape.clone();
        Some(match term.operation()? {
            view @ (Operation::Reshape | Operation::Swap(..)) => {
                let inner = self.summed_after(term.arg(0))?;
                Box::new(move |closed| Expr::node(view, [inner(closed)], shape))
            }
            Operation::Dot if term.args.iter().all(|factor| factor.shape.len() == 2) => {
                let [a, b] = [0, 1].map(|position| self.stacked(term.arg(position)));
                Box::new(move |closed| {
                    merged(a(closed).swap_axes(0, 1), 1).matmul(merged(b(closed), 0)).reshape(shape)
                })
            }
            Operation::Reduce(Reducer::Sum, axes) => {
                let (all, axes) = (
                    self.stacked(term.arg(0)),
                    AxisSet::of(axes.iter().map(|axis| axis + 1).chain([0])),
                );
                Box::new(move |closed| all(closed).reduced(Reducer::Sum, axes).reshape(shape))
            }
            _ => return None,
        })
    }

    /// Returns `value` for all steps, stacked. It is stored only once, however many views of it are requested.
    fn stacked(&mut self, value: &Link<'a>) -> Later<'a> {
        match (value.operation(), self.open.all_rows(value)) {
            (_, Some(all)) => Box::new(|_| all),
            (Some(Operation::Reshape), _) => {
                let (inner, shape) =
                    (self.stacked(value.arg(0)), value.shape.with_axis(0, self.steps));
                Box::new(|closed| inner(closed).reshape(shape))
            }
            (Some(Operation::Swap(a, b)), _) => {
                let inner = self.stacked(value.arg(0));
                Box::new(move |closed| {
                    inner(closed).swap_axes(isize::from(a) + 1, isize::from(b) + 1)
                })
            }
            _ => {
                let index = self
                    .outputs
                    .iter()
                    .position(|it| it.0.address() == value.address())
                    .unwrap_or_else(|| {
                        self.outputs.push(Expr(value.clone()));
                        self.outputs.len() - 1
                    });
                Box::new(move |closed| closed.stacked(index))
            }
        }
    }

    /// Builds the backward loop, and returns the contributions to the gradients, each with the index of its input.
    pub fn close(self, steps: Steps) -> Result<List<(usize, Part<'a>)>> {
        if self.parts.is_empty() {
            return Ok(List::new());
        }
        let mut next = self.next;
        let mut open = self.open;
        // A node needs at least one output, even if all the wanted gradients come from the forward loop's values alone.
        if next.is_empty() && self.outputs.is_empty() {
            next.push(open.carry(false.into()));
        }
        let closed = open.close(next, &self.outputs, steps)?;
        Ok(self.parts.into_iter().map(|(input, part)| (input, part(&closed))).collect())
    }
}

/// Merges `axis` and the following axis into one.
fn merged(value: Expr, axis: usize) -> Expr {
    let Ok(shape) = value.extents() else { return value };
    let merged: Shape = shape.without_axis(axis).with_extent(axis, shape[axis] * shape[axis + 1]);
    value.reshape(merged)
}
