//! Rewrites a step of plain gradient descent on an embedding table, so that it touches only the rows that have a
//! gradient.

use super::sum::is_zeros;
use crate::{
    base::{Bounds, Combine, DType, Order, Result, Side},
    expr::{
        Expr,
        graph::{Argument, Kind, Link, Mark, Operation},
        op::{Gather, Scatter},
    },
    table::Op,
};

/// The rewrite applies if at most one row in this many is indexed. With more, a pass over all rows is faster than a
/// sort.
const MAX_SHARE: usize = 8;

/// If `root` is `table ± gradient * scalar`, where `table` is a destination and only a few of its rows have a gradient,
/// returns the same value as a scatter into the table.
pub fn on_rows_alone<'a>(root: &Link<'a>) -> Option<Link<'a>> {
    let Operation::Map(Op::Add | Op::Sub) = root.operation()? else { return None };
    let (table, step) = (root.arg(0), root.arg(1));
    let Kind::Argument(_, Argument::Destination(_)) = table.kind else { return None };
    let is_finite = |link: &Link| link.constant.is_some_and(|it| (it.to_f64() as f32).is_finite());
    let (gradient, factor) = match step.operation()? {
        Operation::Map(Op::Mul) if is_finite(step.arg(1)) => (step.arg(0), Some(step.arg(1))),
        Operation::Map(Op::Mul) if is_finite(step.arg(0)) => (step.arg(1), Some(step.arg(0))),
        _ => (step, None),
    };
    let Operation::Mark(Mark::Alias) = gradient.operation()? else { return None };
    let scatter = gradient.arg(0);
    let &Scatter { combine: Combine::Add, bounds: Bounds::Check, axis } = scatter.call()? else {
        return None;
    };
    let suits = is_zeros(scatter.arg(0))
        && matches!(table.result.dtype(), DType::F32 | DType::F64)
        && (&table.shape, &root.shape) == (&scatter.shape, &scatter.shape)
        && scatter.arg(2).shape[0] <= table.shape[axis] / MAX_SHARE;
    let _scope = root.caller.enter("grad");
    suits.then(|| rewritten(root, scatter, factor, axis).unwrap_or_else(Expr::from).0)
}

/// Builds the scatter. Each row's gradient is summed before the step, in the same order as in the dense update, so the
/// result is bit-identical.
fn rewritten<'a>(
    root: &Link<'a>,
    scatter: &Link<'a>,
    factor: Option<&Link<'a>>,
    axis: usize,
) -> Result<Expr<'a>> {
    let [table, values, index] =
        [root.arg(0), scatter.arg(1), scatter.arg(2)].map(|it| Expr(it.clone()));
    let (along, part) = (axis as isize, values.extents()?);
    let places = index.clone().sort(0, Order::Ascending).searchsorted(&index, Side::Left);
    let args = [values.clone().zeros_like(), values, places.clone()];
    let sums = Expr::call(Scatter { combine: Combine::Add, bounds: Bounds::Clip, axis }, args);
    let sums = Expr::call(Gather { bounds: Bounds::Clip, axis }, [sums, places]);
    let step = factor.into_iter().fold(sums, |sums, factor| sums * Expr(factor.clone()));
    let operation = root.operation().expect("the root is a sum or a difference");
    let rows = Expr::node(operation, [table.clone().take(along, &index), step], part);
    Ok(Expr::call(
        Scatter { combine: Combine::Replace, bounds: Bounds::Check, axis },
        [table, rows, index],
    ))
}
