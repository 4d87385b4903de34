//! Gathers and scatters. Indices are integers, or floats with integer values, and are checked before each call.

use std::ops::Range;

use super::{first, one};
use crate::{
    base::{Bounds, Combine, DType, INFER, Order, Result, Shape, ensure},
    expr::{
        Expr, assign,
        compose::positions,
        concat,
        grad::{Backward, Part, Rows, filled, is_result},
        graph::{Definition, Flow},
        methods::scatter_rows,
        update,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{FirstInput, Indices, Op, OutputDType, Primitive, Spec, Traits, exactly, require},
};

/// Selects the positions along an axis that an index vector lists, like `torch.index_select`.
///
/// The inputs are the source and the index vector. It has no decomposition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gather {
    /// How out-of-range indices are handled. The kernel resolves every index with it.
    pub bounds: Bounds,
    /// The axis to index, which is less than the source's rank.
    pub axis: usize,
}

impl Primitive for Gather {
    fn name(&self) -> &'static str {
        "take"
    }

    fn traits(&self) -> Traits {
        Traits::MOVES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [source, index] = exactly(inputs)?;
        require!(self.axis < source.shape.len() && index.shape.len() == 1);
        Ok([source.with_shape(source.shape.with_extent(self.axis, index.len()))].into())
    }

    fn indices(&self, source: &Shape) -> Option<Indices> {
        Some(Indices::below(source[self.axis], self.bounds))
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        let [source, index] = inputs else { return None };
        Some(
            index.bytes()
                + 2.0 * source.bytes() * index.len() as f64 / source.shape[self.axis] as f64,
        )
    }
}

impl Definition for Gather {
    fn flow(&self, input: usize) -> Flow {
        Flow::before_indices(input, 1)
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([_, index], Gather { bounds, axis }) = (at.inputs(), *self);
        at.give(0, Part::Rows(Rows { axis, bounds, index, values: at.upstream(0) }));
        Ok(())
    }
}

/// Writes position `i` of a source to position `index[i]` of a target along an axis, in increasing order of `i`.
///
/// The inputs are the target, which is updated in place, the source, the vector `index`, and optionally a second vector
/// whose element `i` is the source position to read in place of `i`. The target has the source's dtype, or for `Add` it
/// may have the source's compute dtype. Only `Max` has a decomposition, and it takes `F32`, `F64`, `I64` or `U64`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scatter {
    /// How a source value is combined with the target's element.
    pub combine: Combine,
    /// How out-of-range indices are handled. The kernel resolves every index with it.
    pub bounds: Bounds,
    /// The axis to index, which is less than the rank.
    pub axis: usize,
}

impl Primitive for Scatter {
    fn name(&self) -> &'static str {
        "scatter"
    }

    fn traits(&self) -> Traits {
        Traits { first_input: FirstInput::Updates, ..combining(self.combine) }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([target, source, index], axis) = (exactly(&inputs[..inputs.len().min(3)])?, self.axis);
        require!(inputs.len() <= 4 && axis < target.shape.len() && axis < source.shape.len());
        let moves = inputs.get(3).map_or(&source.shape[axis..=axis], |picks| &picks.shape);
        require!(
            index.shape.len() == 1 && index.shape[..] == *moves,
            source.shape.without_axis(axis) == target.shape.without_axis(axis),
        );
        combined(self.combine, target)
    }

    fn indices(&self, target: &Shape) -> Option<Indices> {
        Some(Indices::below(target[self.axis], self.bounds))
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        Some(inputs[2].bytes() + 3.0 * inputs[1].bytes())
    }
}

impl Definition for Scatter {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([target, source, index], axis) = (first(inputs), self.axis as isize);
        if self.combine != Combine::Max {
            return Ok(Few::EMPTY);
        }
        // Check the indices before the sort, so that an error reports an index's original position.
        let index = index.checked_below(target.0.shape[self.axis])?;
        // With the values in ascending order, the last one written to each position is the greatest.
        let order = source.clone().argsort(axis, Order::Ascending);
        let sorted = source.gather_along(self.axis, Bounds::Clip, order.clone())?;
        one(target.clone().scatter(axis, index.take(0, order), sorted).maximum(target))
    }

    fn flow(&self, input: usize) -> Flow {
        Flow::before_indices(input, 2)
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([target, source, index], Scatter { combine, bounds, axis }) = (at.inputs(), *self);
        let (dy, dtype) = (at.upstream(0), target.own_dtype());
        let take = |from| Expr::call(Gather { bounds, axis }, [from, index.clone()]);
        let put = |combine, into, values| {
            Expr::call(Scatter { combine, ..*self }, [into, values, index.clone()])
        };
        let [of_target, of_source] = match combine {
            Combine::Add => [dy.clone(), take(dy)],
            Combine::Replace => {
                // Among equal indices, only the last write survives, so only that one gets a gradient.
                let turns = positions_along(axis, &source.0.shape)?;
                let places = turns.extents()?.with_extent(axis, target.0.shape[axis]);
                let last = put(combine, filled(0, DType::I64, &places), turns.clone());
                [
                    put(combine, dy.clone(), filled(0, dtype, &source.0.shape)),
                    take(last).eq(turns).select(take(dy), 0),
                ]
            }
            Combine::Max => {
                let [stays, comes] =
                    [is_result(target, at.output(0)), is_result(source, take(at.output(0)))];
                let share =
                    dy / put(Combine::Add, stays.clone().cast(dtype), comes.clone().cast(dtype));
                [stays.select(&share, 0), comes.select(take(share), 0)]
            }
        };
        at.give(0, of_target);
        at.give(1, of_source);
        Ok(())
    }
}

/// Like [`Gather`], but with an index for each element of the output, as in `torch.gather`.
///
/// The inputs are the source and the indices, which differ in shape only along the axis.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TakeAlong {
    /// How out-of-range indices are handled. The kernel resolves every index with it.
    pub bounds: Bounds,
    /// The axis to index, which is less than the rank.
    pub axis: usize,
}

impl Primitive for TakeAlong {
    fn name(&self) -> &'static str {
        "take_along_axis"
    }

    fn traits(&self) -> Traits {
        Traits::MOVES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [source, index] = exactly(inputs)?;
        require!(differ_only_along(self.axis, source, index));
        Ok([source.with_shape(&index.shape)].into())
    }

    fn indices(&self, source: &Shape) -> Option<Indices> {
        Some(Indices::below(source[self.axis], self.bounds))
    }
}

impl Definition for TakeAlong {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [source, index] = first(inputs);
        one(source.gather_flat(self.axis, self.bounds, index)?)
    }
}

/// Like [`Scatter`], but with an index for each element of the source, as in `torch.scatter`.
///
/// The inputs are the initial value of the output, the source, and the indices. No input is updated in place.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScatterAlong {
    /// How a source value is combined with the output's element.
    pub combine: Combine,
    /// The axis to index, which is less than the rank.
    pub axis: usize,
}

impl Primitive for ScatterAlong {
    fn name(&self) -> &'static str {
        "scatter_along_axis"
    }

    fn traits(&self) -> Traits {
        combining(self.combine)
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [target, source, index] = exactly(inputs)?;
        require!(differ_only_along(self.axis, target, source) && source.shape == index.shape);
        combined(self.combine, target)
    }

    fn indices(&self, target: &Shape) -> Option<Indices> {
        Some(Indices::below(target[self.axis], Bounds::Check))
    }
}

impl Definition for ScatterAlong {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        one(scatter_rows(self.combine, self.axis, first(inputs))?)
    }
}

/// Replaces a contiguous slice along an axis, like `torch.slice_scatter`.
///
/// The inputs are the target, which is updated in place, and the values, which have the target's dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SliceScatter {
    /// The axis of the slice, which is less than the rank.
    pub axis: usize,
    /// The first position that is written.
    pub start: usize,
}

impl Primitive for SliceScatter {
    fn name(&self) -> &'static str {
        "slice_scatter"
    }

    fn traits(&self) -> Traits {
        Traits {
            shared: 2,
            rounds_inputs: true,
            first_input: FirstInput::UpdatesSlice,
            ..Traits::MOVES
        }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([target, values], SliceScatter { axis, start }) = (exactly(inputs)?, *self);
        let (whole, part) = (&target.shape, &values.shape);
        ensure!(
            differ_only_along(axis, target, values),
            Shape,
            "the array is {whole} and the values are {part}, but they may differ only along axis {axis}"
        );
        whole.range(axis, start..start.saturating_add(part[axis]))?;
        Ok([target.clone()].into())
    }

    fn written_slice(&self, values: &Shape) -> Option<(usize, Range<usize>)> {
        Some((self.axis, self.start..self.start + values[self.axis]))
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[1].bytes())
    }
}

impl Definition for SliceScatter {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([target, values], axis) = (first(inputs), self.axis as isize);
        let [target, values] = [target, values].map(|it| it.clone().cast(it.own_dtype()));
        let [before, _, after] = target.split(axis, [self.start, values.0.shape[self.axis], INFER]);
        one(concat(axis, [before, values, after]))
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([_, values], dy) = (at.inputs(), at.upstream(0));
        at.give(1, dy.clone().picked(self.axis, self.start, 1, values.0.shape[self.axis])?);
        let zeros = filled(0, dy.own_dtype(), &values.0.shape);
        at.give(0, Expr::call(*self, [dy, zeros]));
        Ok(())
    }
}

fn combining(combine: Combine) -> Traits {
    let output_dtype =
        if combine == Combine::Replace { OutputDType::Moves } else { OutputDType::Accumulates };
    Traits { shared: 2, output_dtype, ..Traits::ANY_DTYPE }
}

fn combined(combine: Combine, target: &Spec) -> Result<Few<Spec>> {
    if combine == Combine::Add {
        Op::Add.check(target.dtype)?;
    }
    Ok([target.clone()].into())
}

fn differ_only_along(axis: usize, a: &Spec, b: &Spec) -> bool {
    axis < a.shape.len().min(b.shape.len())
        && a.shape.without_axis(axis) == b.shape.without_axis(axis)
}

/// Returns the positions along one axis of `shape`, as an array whose other axes have size 1.
pub(super) fn positions_along(axis: usize, shape: &Shape) -> Result<Expr<'static>> {
    let ones = Shape::of(shape.iter().map(|_| 1));
    Ok(positions(shape[axis])?.reshape(ones.with_extent(axis, shape[axis])))
}

/// The conformance cases of the free functions cover `Gather`, and every `Scatter` except `Max`.
pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(80, 1..=4) {
        let (dtype, axis) = (harness.dice.pick(&DType::ALL), harness.dice.below(shape.len()));
        let (extent, named) = (shape[axis], axis as isize);
        let index_dtype = harness.dice.pick(&[DType::I64, DType::I32, DType::U16]);
        let index = harness.input(&shape, index_dtype, Values::Whole(0, extent as i64));
        let [small, special] =
            [Values::SMALL, Values::Special].map(|it| harness.input(&shape, dtype, it));
        let y = harness.output(&shape, dtype, Values::SMALL);
        harness.case(
            "take_along_axis",
            Match::Exact,
            [&special, &index],
            [&y],
            |[x, index], [y]| assign(y, x.take_along_axis(named, index)),
        );
        let adds = dtype != DType::Bool && harness.dice.below(2) == 0;
        let name = if adds { "scatter_add" } else { "scatter" };
        harness.case(name, Match::Exact, [&small, &index], [&y], |[x, index], [y]| {
            let scatter = if adds { Expr::scatter_add } else { Expr::scatter };
            assign(y, scatter(Expr::from(x).flip(named), named, index, x))
        });

        let joined = harness.output(shape.with_extent(axis, 2 * shape[axis]), dtype, Values::SMALL);
        harness.case("concat", Match::Exact, [&small, &special], [&joined], |[x, y], [joined]| {
            assign(joined, concat(named, [x, y]))
        });
        let along = Shape::of((0..shape.len()).map(|other| if other == axis { extent } else { 1 }));
        let index = harness.input(along, DType::I64, Values::Moderate);
        harness.case("scatter_max", Match::Exact, [&special, &index], [&y], |[x, index], [y]| {
            update(y, |y| y.scatter_max(named, index.remainder(extent), x))
        });
        let start = harness.dice.below(extent + 1);
        harness.case("slice_scatter", Match::Exact, [&special], [&joined], |[x], [joined]| {
            update(joined, |old| old.slice_scatter(named, start, x))
        });
    }
}
