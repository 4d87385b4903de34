//! Cumulative sums, products, maxima and minima.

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

/// An inclusive prefix scan along an axis, like `torch.cumsum`: each element is the reduction of all elements up to it.
/// Rounding errors in long sums do not build up.
///
/// Its one input may be overwritten in place. `Sum` and `Prod` take floats, `I64` or `U64`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scan {
    /// `Sum`, `Prod`, `Max` or `Min`.
    pub reducer: Reducer,
    /// The axis to scan, which is less than the rank.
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
        let [scanned] = scan_in_pairs(first(inputs), self.axis, &|[a], [b]| {
            [match self.reducer {
                Reducer::Sum => a + b,
                Reducer::Prod => a * b,
                Reducer::Max => a.maximum(b),
                _ => a.minimum(b),
            }]
        })?;
        one(scanned)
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
        // The gradient of each running maximum or minimum goes to the latest element so far that equals it.
        let (zeros, places) =
            (filled(0, x.own_dtype(), &x.0.shape), positions_along(self.axis, &x.0.shape)?);
        let winners = is_result(x, at.output(0)).select(places, 0).cummax(axis);
        at.give(0, zeros.scatter_add(axis, winners, dy));
        Ok(())
    }
}

/// An associative function of an earlier and a later element, each of which has `N` parts.
type Fold<'f, 'a, const N: usize> = &'f dyn Fn([Expr<'a>; N], [Expr<'a>; N]) -> [Expr<'a>; N];

/// Computes the prefix scan by `fold` of arrays of one shape along an axis. It combines pairs recursively, so the work
/// is linear and sums are pairwise.
pub fn scan_in_pairs<'a, const N: usize>(
    parts: [Expr<'a>; N],
    axis: usize,
    fold: Fold<'_, 'a, N>,
) -> Result<[Expr<'a>; N]> {
    let shape = parts[0].extents()?;
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
    let len = shape[axis];
    if len < 2 {
        return Ok(parts);
    }
    let parts = parts.map(|x| x.reshape([outer, len, inner]));
    let every_other = |start: usize, count: usize| {
        parts.clone().map(|x| x.picked(1, start, 2, count).unwrap_or_else(Expr::failed))
    };
    let (pairs, between) = (len / 2, (len - 1) / 2);
    let at_odd = scan_in_pairs(fold(every_other(0, pairs), every_other(1, pairs)), 1, fold)?;
    let followed = at_odd.clone().map(|x| x.slice(1, ..between));
    let at_even = fold(followed.clone(), every_other(2, between));
    Ok(std::array::from_fn(|part| {
        let interleaved =
            stack(2, [&followed[part], &at_even[part]]).reshape([outer, 2 * between, inner]);
        let (first, last) =
            (parts[part].clone().slice(1, ..1), at_odd[part].clone().slice(1, between..));
        concat(1, [first, interleaved, last]).reshape(&shape)
    }))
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
