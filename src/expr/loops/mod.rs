//! Loops with a carried state. A whole loop is one node of the graph.
//!
//! The body is built once, on placeholders. `capture` turns it into a separate graph, and everything that it reads from
//! outside becomes an input of the loop's node. `gradient` builds the backward loop, and `plan/looping.rs` runs both
//! loops.

mod capture;
mod gradient;
mod operation;
mod totals;

use capture::OpenLoop;
pub use operation::{Body, Input, Loop, Steps};

use super::{Expr, Many, grad::filled, graph::Builder, methods::listed};
use crate::{
    base::{DType, Error, Result, ensure},
    context::current,
    memory::List,
    table::Spec,
};

/// Runs `body` for each position along the first axis of the `xs`, and carries a state from step to step, like
/// `jax.lax.scan`.
///
/// `body` receives the state and one row of each of the `xs`. It returns the next state, with the same shapes and
/// dtypes, and any outputs. The result is the final state, and each output stacked along a new first axis.
///
/// The closure is called only once, to build the step, and the step is planned once for any length. The closure may use
/// any blob or expression from outside, and gradients reach those too. Anything that depends on neither the state nor
/// the rows is computed once, before the loop. The closure cannot sample random numbers: sample them outside, and pass
/// them among the `xs`.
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

/// Like [`scan`], but runs from the last position to the first. Each output stays at the position of its input.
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

/// Repeatedly replaces the state by the result of `body` while `condition` is true of it, and returns the final state,
/// like `jax.lax.while_loop`.
///
/// The closures follow the same rules as the body of a [`scan`]. The condition must be a single bool. On a GPU, the
/// host waits for it in each step. The loop has no gradient.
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
    let (mut open, first) = (OpenLoop::new(), listed(state));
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
    // The condition is carried as the first value of the state, before the user's values.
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
    let (mut open, first, xs) = (OpenLoop::new(), listed(state), listed(xs));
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

/// Returns the final state, followed by the stacked outputs.
fn finish_scan<'a>(
    open: OpenLoop<'a>,
    steps: fn(usize) -> Steps,
    [first, xs, next, ys]: [&[Expr<'a>]; 4],
    generator: Result<[u64; 2]>,
) -> Result<List<Expr<'a>>> {
    ensure!(
        !xs.is_empty(),
        Argument,
        "xs is empty, but must have an array whose first axis gives the number of steps: pass a `range`"
    );
    let (shape, mut results) = (xs[0].extents()?, List::new());
    for (index, x) in xs.iter().enumerate() {
        let own = x.extents()?;
        ensure!(
            !own.is_empty(),
            Shape,
            "xs[{index}] is {own}, but must have a first axis to scan over"
        );
        ensure!(
            own[0] == shape[0],
            Shape,
            "xs[0] is {shape} and xs[{index}] is {own}, but their first axes must have the same size"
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

/// Checks the `next` state that a user's body returned. `generator` is the random generator's state from before the
/// body was called.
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
