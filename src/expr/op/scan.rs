//! Running sums, products and extremes.

use super::{first, index::positions_along, one};
use crate::{
    base::{DType, Reducer, Result},
    expr::{
        Expr, assign, concat,
        grad::{Backward, filled, is_result},
        graph::{Definition, Flow},
        stack, update,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{FirstInput, Primitive, Spec, Traits, exactly, require},
};

/// Each element is the fold of those up to it along an axis. Sums do not drift.
///
/// Its one input may be in place. `Sum` and `Prod` take floats, `I64` or `U64`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scan {
    /// `Sum`, `Prod`, `Max` or `Min`.
    pub reducer: Reducer,
    /// Below the rank.
    pub axis: usize,
}

impl Primitive for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn traits(&self) -> Traits {
        Traits { first_input: FirstInput::MayOverwrite, ..Traits::ANY_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x] = exactly(inputs)?;
        require!(self.axis < x.shape.len() && self.reducer.result_dtype(x.dtype) == x.dtype);
        Ok([x.clone()].into())
    }
}

impl Definition for Scan {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([x], axis) = (first(inputs), self.axis);
        let shape = x.extents()?;
        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
        one(scan_in_pairs(x.reshape([outer, shape[axis], inner]), self.reducer)?.reshape(shape))
    }

    fn flow(&self, _: usize) -> Flow {
        if self.reducer == Reducer::Prod { Flow::Decomposed } else { Flow::Passes }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([x], dy, axis) = (at.inputs(), at.upstream(0), self.axis as isize);
        if self.reducer == Reducer::Sum {
            at.give(0, dy.flip(axis).cumsum(axis).flip(axis));
            return Ok(());
        }
        // Each result's gradient goes to the last element so far that equals it.
        let (zeros, places) =
            (filled(0, x.own_dtype(), &x.0.shape), positions_along(self.axis, &x.0.shape)?);
        let winners = is_result(x, at.output(0)).select(places, 0).cummax(axis);
        at.give(0, zeros.scatter_add(axis, winners, dy));
        Ok(())
    }
}

/// Along the middle one of three axes. The work is linear, and sums are pairwise.
fn scan_in_pairs<'a>(x: Expr<'a>, reducer: Reducer) -> Result<Expr<'a>> {
    let [outer, len, inner] = x.extents()?.dims()?;
    if len < 2 {
        return Ok(x);
    }
    let fold = |a: Expr<'a>, b: Expr<'a>| match reducer {
        Reducer::Sum => a + b,
        Reducer::Prod => a * b,
        Reducer::Max => a.maximum(b),
        _ => a.minimum(b),
    };
    let every_other = |start, count| x.clone().picked(1, start, 2, count);
    let (pairs, between) = (len / 2, (len - 1) / 2);
    let at_odd = scan_in_pairs(fold(every_other(0, pairs)?, every_other(1, pairs)?), reducer)?;
    let [followed, last] = at_odd.split(1, [between, pairs - between]);
    let at_even = fold(followed.clone(), every_other(2, between)?);
    let interleaved = stack(2, [followed, at_even]).reshape([outer, 2 * between, inner]);
    Ok(concat(1, [x.slice(1, ..1), interleaved, last]))
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(100, 1..=4) {
        let (dtype, axis) =
            (harness.dice.pick(&DType::ALL), harness.dice.below(shape.len()) as isize);
        let [small, special] =
            [Values::SMALL, Values::Special].map(|it| harness.input(&shape, dtype, it));
        let [y, sums] = [dtype, dtype.widest()].map(|it| harness.output(&shape, it, Values::SMALL));
        match harness.dice.below(4) {
            0 => harness.case("cumsum", Match::Exact, [&small], [&sums], |[x], [y]| {
                assign(y, x.cumsum(axis))
            }),
            1 => harness.case("cumprod in place", Match::Exact, [], [&sums], |[], [y]| {
                update(y, |x| x.sign().cumprod(axis))
            }),
            2 => harness.case("cummax", Match::Exact, [&special], [&y], |[x], [y]| {
                assign(y, x.cummax(axis))
            }),
            _ => harness.case("cummin in place", Match::Exact, [], [&y], |[], [y]| {
                update(y, |x| x.cummin(axis))
            }),
        }
    }
}
