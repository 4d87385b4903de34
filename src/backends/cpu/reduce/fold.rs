//! The inner loops of reductions.

use std::{hint::select_unpredictable, marker::PhantomData};

use bytemuck::{cast_slice, cast_slice_mut};

use super::combine::{Add, Combine, Extreme, Lane, Mul};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert, pieces},
        simd::{Isa, vectorize_plainly, with_integer},
    },
    base::{DType, Reducer},
    memory::List,
};

/// One reducer for one lane type. Each `totals` argument holds one running total for each output, as bytes.
pub trait Fold: Sync {
    /// The size of one total in bytes.
    fn width(&self) -> usize;
    fn reset(&self, totals: &mut [u8]);
    /// Folds each row into its total. `first` is the position of the first column.
    fn rows(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]);
    /// Folds each column into its total. `first` is the position of the first row.
    fn columns(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]);
    fn merge(&self, totals: &mut [u8], later: &[u8]);
    /// Whether no further value can change any of the totals.
    fn are_settled(&self, totals: &[u8]) -> bool;
    fn finish(&self, isa: Isa, totals: &mut [u8], output: GridMut);
}

/// Selects the fold for a reducer and a lane type. A mean gets the fold of a sum, and the caller divides.
pub fn select(reducer: Reducer, lane: DType) -> &'static dyn Fold {
    match (lane, reducer.needs_an_element()) {
        (DType::F32, false) => arithmetic::<f32>(reducer),
        (DType::F64, false) => arithmetic::<f64>(reducer),
        // Wrapping arithmetic gives the same bits for signed and unsigned integers.
        (_, false) => arithmetic::<i64>(reducer),
        (DType::F32, true) => extreme::<f32, false>(reducer),
        (DType::F64, true) => extreme::<f64, false>(reducer),
        (DType::Bool, true) => extreme::<u8, true>(reducer),
        (_, true) => with_integer!(lane, I => extreme::<I, false>(reducer)),
    }
}

fn arithmetic<T: Lane>(reducer: Reducer) -> &'static dyn Fold {
    match reducer {
        Reducer::Prod => &Values::<T, Mul>(PhantomData),
        _ => &Values::<T, Add>(PhantomData),
    }
}

fn extreme<T: Lane, const OF_BOOLS: bool>(reducer: Reducer) -> &'static dyn Fold {
    match reducer {
        Reducer::Max => &Values::<T, Extreme<true, OF_BOOLS>>(PhantomData),
        Reducer::Min => &Values::<T, Extreme<false, OF_BOOLS>>(PhantomData),
        Reducer::ArgMax => &Positions::<T, Extreme<true, OF_BOOLS>>(PhantomData),
        _ => &Positions::<T, Extreme<false, OF_BOOLS>>(PhantomData),
    }
}

/// Rows narrower than this fill vectors badly.
const NARROW_BYTES: usize = 128;

#[inline(always)]
fn combine_each<T: Lane, C: Combine>(totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = C::two(*total, value);
    }
}

/// The fold of a sum, product, maximum or minimum, whose totals have the lane type.
struct Values<T, C>(PhantomData<(T, C)>);

impl<T: Lane, C: Combine> Fold for Values<T, C> {
    fn width(&self) -> usize {
        size_of::<T>()
    }

    fn reset(&self, totals: &mut [u8]) {
        cast_slice_mut(totals).fill(C::identity::<T>());
    }

    fn rows(&self, isa: Isa, values: Grid, _: usize, totals: &mut [u8]) {
        T::fold_rows::<C>(isa, values, cast_slice_mut(totals));
    }

    fn columns(&self, isa: Isa, values: Grid, _: usize, totals: &mut [u8]) {
        fold_any_columns::<T, C>(isa, values, cast_slice_mut(totals));
    }

    fn are_settled(&self, totals: &[u8]) -> bool {
        cast_slice::<_, T>(totals).iter().all(|&total| C::is_settled(total))
    }

    fn merge(&self, totals: &mut [u8], later: &[u8]) {
        combine_each::<T, C>(cast_slice_mut(totals), cast_slice(later));
    }

    fn finish(&self, isa: Isa, totals: &mut [u8], output: GridMut) {
        convert(
            isa,
            GridMut::over(totals, output.view().dtype().compute(), output.size()).view(),
            output,
        );
    }
}

#[inline(never)]
fn fold_any_columns<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let ([rows, columns], strung) = (values.size(), (64 / size_of::<T>()).max(16));
    let is_narrow = columns * size_of::<T>().min(4) < NARROW_BYTES && rows >= 2 * strung;
    let Some(flat) = values.flattened().filter(|_| is_narrow) else {
        return fold_columns::<T, C>(isa, values, totals);
    };
    // Narrow rows would leave vectors half empty, so several rows are concatenated into one.
    let mut wide = List::repeat(C::identity::<T>(), strung * columns);
    fold_columns::<T, C>(
        isa,
        Grid::dense::<T>(flat.row(0), [rows / strung, wide.len()]),
        &mut wide,
    );
    fold_columns::<T, C>(isa, Grid::dense(&wide, [strung, columns]), totals);
    fold_columns::<T, C>(isa, values.rows(rows - rows % strung..rows), totals);
}

#[inline(never)]
fn fold_columns<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let rows = values.size()[0];
    vectorize_plainly!(isa, {
        for row in (0..rows / 4).map(|four| 4 * four) {
            let upper = values.row::<T>(row).iter().zip(values.row::<T>(row + 1));
            let lower = values.row::<T>(row + 2).iter().zip(values.row::<T>(row + 3));
            for (total, ((&a, &b), (&c, &d))) in totals.iter_mut().zip(upper.zip(lower)) {
                *total = C::two(*total, C::two(C::two(a, b), C::two(c, d)));
            }
        }
        for row in rows - rows % 4..rows {
            combine_each::<T, C>(totals, values.row(row));
        }
    });
}

/// The fold of `argmax` or `argmin`. Each total holds the bits of the best value so far, and its position plus one (0
/// before the first value).
struct Positions<T, C>(PhantomData<(T, C)>);

impl<T: Lane, C: Combine> Positions<T, C> {
    #[inline(always)]
    fn best(total: &[u64; 2]) -> T {
        cast_slice(total)[0]
    }

    /// Whether `by` should replace the best value so far. Among equal values, and among NaNs, the first wins.
    #[inline(always)]
    fn is_beaten(total: &[u64; 2], by: T) -> bool {
        let best = Self::best(total);
        total[1] == 0 || !best.is_nan() && C::two(best, by) != best
    }

    #[inline(always)]
    fn set(total: &mut [u64; 2], best: T, position: usize) {
        cast_slice_mut(total)[0] = best;
        total[1] = position as u64 + 1;
    }
}

impl<T: Lane, C: Combine> Fold for Positions<T, C> {
    fn width(&self) -> usize {
        size_of::<[u64; 2]>()
    }

    fn reset(&self, totals: &mut [u8]) {
        totals.fill(0);
    }

    fn rows(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]) {
        let totals = cast_slice_mut::<_, [u64; 2]>(totals);
        for rows in pieces(totals.len(), 64) {
            let bests = &mut [C::identity::<T>(); 64][..rows.len()];
            T::fold_rows::<C>(isa, values.rows(rows.clone()), bests);
            for (row, &mut best) in rows.zip(bests) {
                if Self::is_beaten(&totals[row], best) {
                    Self::set(
                        &mut totals[row],
                        best,
                        first + position_of(isa, values.row(row), best),
                    );
                }
            }
        }
    }

    fn columns(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]) {
        let (totals, [rows, columns]) = (cast_slice_mut::<_, [u64; 2]>(totals), values.size());
        let (mut bests, mut places) =
            (List::repeat(C::identity::<T>(), columns), List::repeat(0, columns));
        fold_any_columns::<T, C>(isa, values, &mut bests);
        if totals.iter().zip(bests.iter()).any(|(total, &best)| Self::is_beaten(total, best)) {
            assert!(rows <= u16::MAX.into());
            rows_of(isa, values, &bests, &mut places);
            for (total, (&best, &row)) in totals.iter_mut().zip(bests.iter().zip(places.iter())) {
                if Self::is_beaten(total, best) {
                    Self::set(total, best, first + usize::from(row));
                }
            }
        }
    }

    fn merge(&self, totals: &mut [u8], later: &[u8]) {
        for (total, later) in
            cast_slice_mut::<_, [u64; 2]>(totals).iter_mut().zip(cast_slice::<_, [u64; 2]>(later))
        {
            if later[1] > 0 && Self::is_beaten(total, Self::best(later)) {
                *total = *later;
            }
        }
    }

    fn are_settled(&self, totals: &[u8]) -> bool {
        cast_slice::<_, [u64; 2]>(totals)
            .iter()
            .all(|total| total[1] > 0 && C::is_settled(Self::best(total)))
    }

    fn finish(&self, _: Isa, totals: &mut [u8], mut output: GridMut) {
        for (position, total) in output.line::<u64>(0).zip(cast_slice::<_, [u64; 2]>(totals)) {
            *position = total[1] - 1;
        }
    }
}

/// The position of the first value that is NaN or equals `best`.
#[inline(never)]
fn position_of<T: Lane>(isa: Isa, row: &[T], best: T) -> usize {
    let is_best = |&value: &T| (value == best) | value.is_nan();
    const RUN: usize = 32;
    let mut skipped = 0;
    if row.len() < RUN {
        // Scan the whole row without branches, since an early exit would be mispredicted.
        return (0..row.len())
            .rev()
            .fold(0, |first, at| select_unpredictable(is_best(&row[at]), at, first));
    }
    vectorize_plainly!(
        isa,
        for run in row.as_chunks::<RUN>().0 {
            if run.iter().fold(false, |any, value| any | is_best(value)) {
                break;
            }
            skipped += RUN;
        }
    );
    skipped + row[skipped..].iter().position(is_best).unwrap_or(0)
}

/// Like [`position_of`] for each column: finds the first row whose value is NaN or equals that column's best.
#[inline(never)]
fn rows_of<T: Lane>(isa: Isa, values: Grid, bests: &[T], rows: &mut [u16]) {
    vectorize_plainly!(
        isa,
        for row in (0..values.size()[0]).rev() {
            for (first, (&value, &best)) in
                rows.iter_mut().zip(values.row::<T>(row).iter().zip(bests))
            {
                let mask = u16::from((value == best) | value.is_nan()).wrapping_neg();
                *first = *first & !mask | row as u16 & mask;
            }
        }
    );
}
