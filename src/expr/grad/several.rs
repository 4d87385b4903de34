//! Builds the gradients of one loss before they are evaluated, so that an optimiser can see which parameters have a
//! gradient.

use super::{expand, sum::is_zeros, tape};
use crate::{
    base::{Bounds, Combine, DType, Error, Order, Result, Side},
    blob::Blob,
    context::with_session,
    expr::{
        Expr, assign, concat,
        graph::{Arguments, Link},
        methods::require_loss,
        op::Scatter,
        plan::{Buffer, Roots},
    },
    memory::List,
};

pub struct Gradients<'a> {
    /// The loss, followed by the other values of the same forward pass.
    values: List<Link<'a>>,
    order: List<Link<'a>>,
}

/// The sparse gradient of an embedding table that was read only by `take`: row indices, which may repeat, and the
/// gradient of each row.
pub struct RowGradient<'a> {
    pub rows: Expr<'a>,
    pub values: Expr<'a>,
}

impl<'a> Gradients<'a> {
    /// Builds the backward pass of `values[0] * scale`. Also returns the gradient of each target, or `None` if no
    /// gradient reaches it.
    pub fn new(
        values: &[Expr<'a>],
        scale: Option<f64>,
        targets: &[Expr<'a>],
    ) -> Result<(Self, List<Option<Expr<'a>>>)> {
        let super::Expanded { roots: values, mut order } =
            expand(&values.iter().map(|it| &it.0).collect::<List<_>>())?;
        let loss = Expr(values[0].clone());
        loss.extents().and_then(|_| require_loss(&loss.0))?;
        let loss = scale.into_iter().fold(loss.fixed(), |loss, scale| loss * scale);
        let each = tape::gradients(&loss, targets, &mut order)?;
        Ok((Gradients { values, order }, each))
    }

    /// Returns the error for a target that no gradient reaches.
    pub fn why_unused(&self, target: &Expr) -> Error {
        tape::why_unused(&Expr(self.values[0].clone()), target)
    }

    /// Evaluates the forward values and then `more`, with one backward pass.
    pub fn eval(&self, more: &[Expr<'a>]) -> Result<List<Blob>> {
        let results: List<_> = self.values.iter().chain(more.iter().map(|it| &it.0)).collect();
        let roots = Roots { results: &results, order: &self.order };
        let blobs = with_session("eval_all", |session| {
            assign::run_expanded(session, roots, Arguments::NONE, &mut [])
        })?;
        Ok(blobs.into_iter().map(Buffer::into_inner).collect())
    }
}

impl<'a> RowGradient<'a> {
    /// Converts a gradient to its sparse form. Returns `None` if anything other than a `take` along the first axis
    /// contributes to it.
    pub fn of(gradient: &Expr<'a>) -> Option<Self> {
        let (mut rest, mut rows, mut values) = (&gradient.0, List::new(), List::new());
        while !is_zeros(rest) {
            let &Scatter { combine: Combine::Add, bounds: Bounds::Check, axis: 0 } = rest.call()?
            else {
                return None;
            };
            values.push(Expr(rest.arg(1).clone()));
            rows.push(Expr(rest.arg(2).clone()).cast(DType::I64));
            rest = rest.arg(0);
        }
        if rows.is_empty() {
            rows.push(Expr::from(0).cast(DType::I64).broadcast([0]));
            values.push(gradient.clone().slice(0, ..0));
        }
        Some(RowGradient { rows: concat(0, rows), values: concat(0, values) })
    }

    /// Sums the parts and sorts the rows. If a row repeats, its first occurrence gets its whole gradient, and the
    /// others get zeros.
    pub fn coalesced(parts: impl Iterator<Item = Self>) -> Self {
        let (rows, values): (Vec<_>, Vec<_>) = parts.map(|part| (part.rows, part.values)).unzip();
        let (rows, values) = (concat(0, rows), concat(0, values));
        let sorted = rows.clone().sort(0, Order::Ascending);
        let args =
            [values.clone().zeros_like(), values, sorted.clone().searchsorted(rows, Side::Left)];
        RowGradient {
            rows: sorted,
            values: Expr::call(
                Scatter { combine: Combine::Add, bounds: Bounds::Clip, axis: 0 },
                args,
            ),
        }
    }
}
