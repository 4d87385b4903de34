//! Stable sorts, and searches in sorted arrays. NaN is the greatest key, and -0 equals 0.

use super::{first, one};
use crate::{
    base::{Bounds, DType, Order, Result, Side, ensure},
    expr::{
        Expr, assign,
        grad::Backward,
        graph::{Definition, Flow},
    },
    harness::{BORDERS, Harness, Match, Values},
    memory::Few,
    table::{FirstInput, Primitive, Spec, Traits, exactly, require},
};

/// Sorts its one input along an axis. The sort is stable, NaN is the greatest key, and -0 equals 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sort {
    /// Ascending or descending.
    pub order: Order,
    /// The axis to sort along, which is less than the rank.
    pub axis: usize,
}

impl Primitive for Sort {
    fn name(&self) -> &'static str {
        "sort"
    }

    fn traits(&self) -> Traits {
        Traits::MOVES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        Ok([keys(inputs, self.axis)?.clone()].into())
    }
}

impl Definition for Sort {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x] = first(inputs);
        let positions = x.clone().argsort(self.axis as isize, self.order);
        one(x.gather_along(self.axis, Bounds::Clip, positions)?)
    }
}

/// Returns the `I64` positions that a [`Sort`] would take its elements from, like `torch.argsort`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ArgSort {
    /// Ascending or descending.
    pub order: Order,
    /// The axis to sort along, which is less than the rank.
    pub axis: usize,
}

impl Primitive for ArgSort {
    fn name(&self) -> &'static str {
        "argsort"
    }

    fn traits(&self) -> Traits {
        Traits::OWN_DTYPE
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        Ok([keys(inputs, self.axis)?.with_dtype(DType::I64)].into())
    }
}

impl Definition for ArgSort {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([x], axis) = (first(inputs), self.axis as isize);
        let k = x.0.shape[self.axis];
        let greatest = |x| {
            let [_, positions] = Expr::call(TopK { k, axis: self.axis }, [x]).outputs();
            positions
        };
        one(match self.order {
            Order::Descending => greatest(x),
            // Flip the input, sort in descending order and flip back, so that equal elements keep their order.
            Order::Ascending => k as i64 - 1 - greatest(x.flip(axis)).flip(axis),
        })
    }
}

/// Returns the first `k` elements of a descending [`Sort`] and their `I64` positions, like `torch.topk`. It has no
/// decomposition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TopK {
    /// The number of elements to return, which is at most the size of the axis.
    pub k: usize,
    /// The axis to select along, which is less than the rank.
    pub axis: usize,
}

impl Primitive for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn traits(&self) -> Traits {
        Traits::MOVES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let (TopK { k, axis }, x) = (*self, keys(inputs, self.axis)?);
        ensure!(
            k <= x.shape[axis],
            Argument,
            "k is {k}, but must not exceed axis {axis} of {}",
            x.shape
        );
        let values = x.with_shape(x.shape.with_extent(axis, k));
        Ok([values.clone(), values.with_dtype(DType::I64)].into())
    }
}

impl Definition for TopK {
    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let [x] = at.inputs();
        at.give(0, x.zeros_like().scatter(self.axis as isize, at.output(1), at.upstream(0)));
        Ok(())
    }
}

fn keys(inputs: &[Spec], axis: usize) -> Result<&Spec> {
    let [x] = exactly(inputs)?;
    require!(axis < x.shape.len());
    Ok(x)
}

/// Sorts keys as [`Sort`] does, and reorders the values in the same way.
///
/// The keys and the values are vectors of the same length and of any dtype. Both are updated in place. It has no
/// decomposition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SortByKey {
    /// Ascending or descending.
    pub order: Order,
    /// Whether equal keys are ordered by their values.
    pub values_break_ties: bool,
}

impl Primitive for SortByKey {
    fn name(&self) -> &'static str {
        "sort_by_key"
    }

    fn traits(&self) -> Traits {
        Traits { first_input: FirstInput::Updates, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [keys, values] = exactly(inputs)?;
        require!(keys.shape.len() == 1 && keys.shape == values.shape);
        Ok([keys.clone(), values.clone()].into())
    }
}

/// Finds for each value the `I64` position at which it would be inserted into an ascending vector, like
/// `torch.searchsorted`.
///
/// The inputs are the sorted vector, which is not empty, and the values, which have the same dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Search {
    /// Whether a value goes before or after the elements that equal it.
    pub side: Side,
}

impl Primitive for Search {
    fn name(&self) -> &'static str {
        "searchsorted"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, rounds_inputs: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [sorted, values] = exactly(inputs)?;
        require!(sorted.shape.len() == 1 && sorted.len() > 0);
        Ok([values.with_dtype(DType::I64)].into())
    }
}

impl Definition for Search {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [sorted, values] = first(inputs);
        one(bisect(sorted, values, self.side)?)
    }
}

/// Runs a binary search for all values at once, along the last axis of `sorted`.
pub fn bisect<'a>(sorted: Expr<'a>, values: Expr<'a>, side: Side) -> Result<Expr<'a>> {
    let (shape, has_nan) =
        (sorted.extents()?, sorted.0.result.unify(values.0.result)?.dtype().is_float());
    let goes_before = |element: Expr<'a>| match side {
        Side::Left if has_nan => !(element.clone().ge(&values) | element.is_nan()),
        Side::Left => element.lt(&values),
        Side::Right if has_nan => element.le(&values) | values.clone().is_nan(),
        Side::Right => element.le(&values),
    };
    let last = shape.len() - 1;
    // Invariant: the answer is in `first..first + left`.
    let (mut first, mut left) = (Expr::from(0).cast(DType::I64), shape[last] + 1);
    while left > 1 {
        let half = left / 2;
        let rest = sorted.clone().slice(-1, half - 1..);
        let probes = match first.0.shape.is_empty() && last > 0 {
            true => rest.slice(-1, ..1),
            false if last > 0 => rest.gather_along(last, Bounds::Clip, first.clone())?,
            false => rest.gather(0, Bounds::Clip, first.clone())?,
        };
        first = first + goes_before(probes).select(half, 0);
        left -= half;
    }
    Ok(first.broadcast(&values.0.shape))
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(100, 1..=4) {
        let (dtype, axis) =
            (harness.dice.pick(&DType::ALL), harness.dice.below(shape.len()) as isize);
        let values = harness.dice.pick(&[Values::SMALL, Values::Special]);
        let x = harness.input(&shape, dtype, values);
        let [y, positions] =
            [dtype, DType::I64].map(|it| harness.output(&shape, it, Values::SMALL));
        let order = harness.dice.pick(&[Order::Ascending, Order::Descending]);
        harness.case("sort", Match::Exact, [&x], [&y], |[x], [y]| assign(y, x.sort(axis, order)));
        harness.case("argsort", Match::Exact, [&x], [&positions], |[x], [y]| {
            assign(y, x.argsort(axis, order))
        });

        let (len, side) =
            (harness.dice.pick(&BORDERS), harness.dice.pick(&[Side::Left, Side::Right]));
        let keys = harness.input([len], dtype, Values::Special);
        harness.case("searchsorted", Match::Exact, [&keys, &x], [&positions], |[keys, x], [y]| {
            assign(y, keys.sort(0, Order::Ascending).searchsorted(x, side))
        });
    }
}
