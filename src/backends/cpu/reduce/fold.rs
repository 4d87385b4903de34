//! The inner loops of reductions.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};

use super::combine::{Add, Combine, Extreme, Lane, Mul};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert, lane, pieces},
        simd::{Isa, vectorize},
        sort::rank,
    },
    base::{DType, Reducer},
};

/// One reducer on one lane type. `totals` are the bytes of one running total for each output.
pub trait Fold: Sync {
    /// The bytes of a total.
    fn width(&self) -> usize;
    fn reset(&self, totals: &mut [u8]);
    /// Folds each row into its total. `first` is the position of the first column.
    fn rows(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]);
    /// Folds each column into its total. `first` is the position of the first row.
    fn columns(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]);
    fn merge(&self, totals: &mut [u8], later: &[u8]);
    fn finish(&self, isa: Isa, totals: &mut [u8], output: GridMut);
}

/// A mean is a sum here.
pub fn select(reducer: Reducer, lane: DType) -> &'static dyn Fold {
    match (lane, reducer.needs_an_element()) {
        (DType::F32, false) => arithmetic::<f32>(reducer),
        (DType::F64, false) => arithmetic::<f64>(reducer),
        // Wrapping arithmetic has the same bits with and without a sign.
        (_, false) => arithmetic::<i64>(reducer),
        (DType::F32, true) => extreme::<f32>(reducer),
        (DType::F64, true) => extreme::<f64>(reducer),
        (DType::I64, true) => extreme::<i64>(reducer),
        (DType::U64, true) => extreme::<u64>(reducer),
        (DType::I32, true) => extreme::<i32>(reducer),
        (_, true) => extreme::<u8>(reducer),
    }
}

fn arithmetic<T: Lane>(reducer: Reducer) -> &'static dyn Fold {
    match reducer {
        Reducer::Prod => &Values::<T, Mul>(PhantomData),
        _ => &Values::<T, Add>(PhantomData),
    }
}

fn extreme<T: Lane>(reducer: Reducer) -> &'static dyn Fold {
    match reducer {
        Reducer::Max => &Values::<T, Extreme<true>>(PhantomData),
        Reducer::Min => &Values::<T, Extreme<false>>(PhantomData),
        Reducer::ArgMax => &Positions::<T, true>(PhantomData),
        _ => &Positions::<T, false>(PhantomData),
    }
}

/// Rows narrower than this fill vectors badly.
const NARROW: usize = 32;

#[inline(always)]
fn combine_each<T: Lane, C: Combine>(totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = C::two(*total, value);
    }
}

/// A fold whose totals are values.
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
        const STRUNG: usize = 16;
        let (totals, [rows, columns]) = (cast_slice_mut::<_, T>(totals), values.size());
        let Some(flat) = values.flattened().filter(|_| columns < NARROW && rows >= STRUNG) else {
            return fold_columns::<T, C>(isa, values, totals);
        };
        // Narrow rows would leave vectors half empty, so several are strung into one.
        let wide = &mut [C::identity::<T>(); STRUNG * NARROW][..STRUNG * columns];
        fold_columns::<T, C>(isa, Grid::dense::<T>(flat.row(0), [rows / STRUNG, wide.len()]), wide);
        fold_columns::<T, C>(isa, Grid::dense(wide, [STRUNG, columns]), totals);
        fold_columns::<T, C>(isa, values.rows(rows - rows % STRUNG..rows), totals);
    }

    fn merge(&self, totals: &mut [u8], later: &[u8]) {
        combine_each::<T, C>(cast_slice_mut(totals), cast_slice(later));
    }

    fn finish(&self, isa: Isa, totals: &mut [u8], output: GridMut) {
        convert(
            isa,
            GridMut::over(totals, lane(output.view().dtype()), output.size()).view(),
            output,
        );
    }
}

#[inline(never)]
fn fold_columns<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let rows = values.size()[0];
    vectorize!(isa, _ => {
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

/// A fold whose totals are a merit, then a position with its bits flipped: the greater pair wins.
struct Positions<T, const GREATEST: bool>(PhantomData<T>);

impl<T: Lane, const GREATEST: bool> Positions<T, GREATEST> {
    #[inline(always)]
    fn candidate(value: T, position: usize) -> [u64; 2] {
        let merit = if GREATEST { rank(value) } else { !rank(value) };
        let merit = if value.is_nan() { u64::MAX } else { merit };
        [merit, !(position as u64)]
    }
}

impl<T: Lane, const GREATEST: bool> Fold for Positions<T, GREATEST> {
    fn width(&self) -> usize {
        size_of::<[u64; 2]>()
    }

    fn reset(&self, totals: &mut [u8]) {
        totals.fill(0);
    }

    fn rows(&self, isa: Isa, values: Grid, first: usize, totals: &mut [u8]) {
        let totals = cast_slice_mut::<_, [u64; 2]>(totals);
        for rows in pieces(totals.len(), 64) {
            let bests = &mut [Extreme::<GREATEST>::identity::<T>(); 64][..rows.len()];
            T::fold_rows::<Extreme<GREATEST>>(isa, values.rows(rows.clone()), bests);
            for (row, &mut best) in rows.zip(bests) {
                let position = first + position_of(isa, values.row(row), best);
                totals[row] = Self::candidate(best, position).max(totals[row]);
            }
        }
    }

    fn columns(&self, _: Isa, values: Grid, first: usize, totals: &mut [u8]) {
        for row in 0..values.size()[0] {
            for (total, &value) in
                cast_slice_mut::<_, [u64; 2]>(totals).iter_mut().zip(values.row::<T>(row))
            {
                *total = Self::candidate(value, first + row).max(*total);
            }
        }
    }

    fn merge(&self, totals: &mut [u8], later: &[u8]) {
        for (total, &later) in
            cast_slice_mut::<_, [u64; 2]>(totals).iter_mut().zip(cast_slice::<_, [u64; 2]>(later))
        {
            *total = later.max(*total);
        }
    }

    fn finish(&self, _: Isa, totals: &mut [u8], mut output: GridMut) {
        for (position, total) in output.line::<u64>(0).zip(cast_slice::<_, [u64; 2]>(totals)) {
            *position = !total[1];
        }
    }
}

/// Of the first value that is NaN or equals `best`.
#[inline(never)]
fn position_of<T: Lane>(isa: Isa, row: &[T], best: T) -> usize {
    let is_best = |&value: &T| (value == best) | value.is_nan();
    const RUN: usize = 32;
    let mut skipped = 0;
    vectorize!(isa, _ => for run in row.as_chunks::<RUN>().0 {
        if run.iter().fold(0u8, |any, value| any | u8::from(is_best(value))) != 0 {
            break;
        }
        skipped += RUN;
    });
    skipped + row[skipped..].iter().position(is_best).unwrap_or(0)
}
