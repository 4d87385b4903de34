//! Loops with a carried state, each of which is one node.
//!
//! A body is built once, on placeholders. `capture` makes it a graph of its own, in which all that it reads from
//! outside is an input of the node. `gradient` builds the reverse loop, and `plan/looping.rs` runs both.

mod capture;
mod gradient;
mod operation;
mod totals;

use capture::Open;
pub use operation::{Body, Input, Loop, Steps};

use super::{Expr, Many, grad::filled, graph::Builder, methods::listed};
use crate::{
    base::{DType, Error, Result, ensure},
    context::current,
    memory::List,
    table::Spec,
};

/// Runs `body` for each position along the first axis of the `xs`, with a state that it carries from step to step.
///
/// `body` gets the state and one row of each of the `xs`. It gives the next state, in the same shapes and dtypes,
/// and any outputs. The result is the last state, and each output stacked along a new first axis.
///
/// The closure is called once, to build the step, which is also planned once for any length. It may use any
/// blob or expression from outside, and gradients reach those too. What depends on neither the state nor the rows is
/// computed once, before the loop. It cannot draw random numbers: draw them outside, and pass them among the `xs`.
///
/// ```
/// # use blobmath::*;
/// let (decay, xs) = (Blob::full([], 0.5)?, Blob::from_vec([3], vec![4.0, 2.0, 6.0])?);
/// let ([last], [all]) = scan([0.0], [&xs], |[h], [x]| {
///     let h = h * &decay + x;
///     ([h.clone()], [h])
/// });
/// assert_eq!(all.to_vec::<f64>()?, [4.0, 4.0, 8.0]);
/// assert_eq!(last.grad(&decay).item()?, 6.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn scan<'a, S, X, Y>(
    state: S,
    xs: X,
    body: impl FnOnce(S::Of<Expr<'a>>, X::Of<Expr<'a>>) -> (S::Of<Expr<'a>>, Y),
) -> (S::Of<Expr<'a>>, Y::Of<Expr<'a>>)
where
    S: Many<Item: Into<Expr<'a>>>,
    X: Many<Item: Into<Expr<'a>>>,
    Y: Many<Item = Expr<'a>>,
{
    scan_in(Steps::Forward, state, xs, body)
}

/// As [`scan`], from the last position to the first. Each output stays at the position of its input.
///
/// ```
/// # use blobmath::*;
/// let (_, [sums]) = scan_reversed([0], [&[1i64, 2, 3]], |[sum], [x]| ([&sum + &x], [sum + x]));
/// assert_eq!(sums.to_vec::<i64>()?, [6, 5, 3]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn scan_reversed<'a, S, X, Y>(
    state: S,
    xs: X,
    body: impl FnOnce(S::Of<Expr<'a>>, X::Of<Expr<'a>>) -> (S::Of<Expr<'a>>, Y),
) -> (S::Of<Expr<'a>>, Y::Of<Expr<'a>>)
where
    S: Many<Item: Into<Expr<'a>>>,
    X: Many<Item: Into<Expr<'a>>>,
    Y: Many<Item = Expr<'a>>,
{
    scan_in(Steps::Reversed, state, xs, body)
}

/// Replaces the state by what `body` gives, for as long as `condition` is true of it, and returns the last state.
///
/// The closures are built as the body of a [`scan`] is. The condition is one bool, for which a GPU is waited for in
/// each step. The loop has no gradient.
///
/// ```
/// # use blobmath::*;
/// let [_, halvings] = while_loop([40i64, 0], |[x, _]| x.gt(1), |[x, count]| [x / 2, count + 1]);
/// assert_eq!(halvings.item()?, 5.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn while_loop<'a, S: Many<Item: Into<Expr<'a>>>>(
    state: S,
    condition: impl Fn(S::Of<Expr<'a>>) -> Expr<'a>,
    body: impl FnOnce(S::Of<Expr<'a>>) -> S::Of<Expr<'a>>,
) -> S::Of<Expr<'a>> {
    let (mut open, first) = (Open::new(), listed(state));
    let first: List<_> = first.into_iter().map(Expr::fixed).collect();
    let holds = |state: &[Expr<'a>]| match state.len() == first.len() {
        true => {
            let verdict = condition(S::collect(state.iter().cloned()));
            let verdict = if verdict.0.shape.iter().all(|&extent| extent == 1) {
                verdict.reshape([])
            } else {
                verdict
            };
            verdict.fitted("the condition", &Spec { shape: [].into(), dtype: DType::Bool })
        }
        false => Ok(false.into()),
    };
    // The condition is carried in front of the user's state.
    let verdict = holds(&first);
    let _ = open.carry(verdict.as_ref().map_or(false.into(), Expr::clone).fixed());
    let state: List<_> = first.iter().map(|it| open.carry(it.clone())).collect();
    let generator = current::rng_state();
    let next = listed(body(S::collect(state.into_iter())));
    let closed = verdict.and_then(|_| require_step(&first, &next, generator)).and_then(|next| {
        open.close([holds(&next)?].into_iter().chain(next).collect(), &[], Steps::While)
    });
    match closed {
        Ok(closed) => S::collect((1..=first.len()).map(|index| closed.last(index))),
        Err(error) => S::collect(std::iter::repeat_n(refused("while_loop", error), first.len())),
    }
}

#[track_caller]
fn scan_in<'a, S, X, Y>(
    steps: fn(usize) -> Steps,
    state: S,
    xs: X,
    body: impl FnOnce(S::Of<Expr<'a>>, X::Of<Expr<'a>>) -> (S::Of<Expr<'a>>, Y),
) -> (S::Of<Expr<'a>>, Y::Of<Expr<'a>>)
where
    S: Many<Item: Into<Expr<'a>>>,
    X: Many<Item: Into<Expr<'a>>>,
    Y: Many<Item = Expr<'a>>,
{
    let (mut open, first, xs) = (Open::new(), listed(state), listed(xs));
    let state: List<_> = first.iter().map(|it| open.carry(it.clone())).collect();
    let rows: List<_> = xs.iter().map(|it| open.row(it.clone())).collect();
    let generator = current::rng_state();
    let (next, ys) = body(S::collect(state.into_iter()), X::collect(rows.into_iter()));
    let (next, ys) = (listed(next), listed(ys));
    let mut results = match finish_scan(open, steps, [&first, &xs, &next, &ys], generator) {
        Ok(results) => results,
        Err(error) => List::repeat(refused("scan", error), first.len() + ys.len()),
    }
    .into_iter();
    (S::collect(results.by_ref().take(first.len())), Y::collect(results))
}

/// The last state, and then the stacked outputs.
fn finish_scan<'a>(
    open: Open<'a>,
    steps: fn(usize) -> Steps,
    [first, xs, next, ys]: [&[Expr<'a>]; 4],
    generator: Result<[u64; 2]>,
) -> Result<List<Expr<'a>>> {
    ensure!(
        !xs.is_empty(),
        Argument,
        "there are no xs to take the number of steps from: pass a `range`"
    );
    let (shape, mut results) = (xs[0].extents()?, List::new());
    for (index, x) in xs.iter().enumerate() {
        let own = x.extents()?;
        ensure!(!own.is_empty(), Shape, "xs[{index}] is {own}, but must have an axis of steps");
        ensure!(
            own[0] == shape[0],
            Shape,
            "xs[0] is {shape} and xs[{index}] is {own}, but they must have one first extent"
        );
    }
    let next = require_step(first, next, generator)?;
    if shape[0] == 0 || first.len() + ys.len() == 0 {
        results.extend(first.iter().cloned().map(Expr::fixed));
        for y in ys {
            results.push(filled(0, y.own_dtype(), &y.extents()?.with_axis(0, 0)));
        }
        return Ok(results);
    }
    let closed = open.close(next, ys, steps(shape[0]))?;
    results.extend((0..first.len()).map(|index| closed.last(index)));
    results.extend((0..ys.len()).map(|index| closed.stacked(index)));
    Ok(results)
}

/// Checks what a user's body gave for the `next` state. `generator` is from before the body was called.
fn require_step<'a>(
    first: &[Expr<'a>],
    next: &[Expr<'a>],
    generator: Result<[u64; 2]>,
) -> Result<List<Expr<'a>>> {
    let (given, wanted) = (next.len(), first.len());
    ensure!(given == wanted, Argument, "the body gives {given} values for a state of {wanted}");
    ensure!(
        generator? == current::rng_state()?,
        Argument,
        "the body draws random numbers, which would be the same in every step: draw them before the loop, and pass them in"
    );
    let fitted = |(index, (next, first)): (usize, (&Expr<'a>, &Expr))| {
        first.extents()?;
        next.clone().fitted(format_args!("the next value of state {index}"), &first.spec())
    };
    next.iter().zip(first).enumerate().map(fitted).collect()
}

#[track_caller]
fn refused(name: &'static str, error: Error) -> Expr<'static> {
    Expr(Builder::here().refuse(name, error))
}
