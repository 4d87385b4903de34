//! The inner loops of reductions, written lane by lane for the compiler to vectorise.

use std::{hint::black_box, marker::PhantomData};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert, lane},
        simd::{Isa, vectorize},
        sort::rank,
    },
    base::{DType, Element, Reducer, Scalar},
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

trait Lane: Element + Pod + PartialOrd {
    const RANGE: [Self; 2];
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! lanes {
    ($($type:ty),*: $least:ident $most:ident $plus:ident $times:ident) => {$(
        impl Lane for $type {
            const RANGE: [Self; 2] = [Self::$least, Self::$most];
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.$plus(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.$times(other) }
        }
    )*};
}

use std::ops::{Add as _, Mul as _};
lanes!(f32, f64: NEG_INFINITY INFINITY add mul);
lanes!(u8, i32, i64, u64: MIN MAX wrapping_add wrapping_mul);

trait Combine: Sync + 'static {
    fn identity<T: Lane>() -> T;
    fn combine<T: Lane>(a: T, b: T) -> T;
}

struct Add;
struct Mul;
struct Extreme<const GREATEST: bool>;

macro_rules! combine {
    ($([$($generics:tt)*] $type:ty: $identity:expr, |$a:ident, $b:ident| $combined:expr;)*) => {$(
        impl<$($generics)*> Combine for $type {
            #[inline(always)]
            fn identity<T: Lane>() -> T { $identity }
            #[inline(always)]
            fn combine<T: Lane>($a: T, $b: T) -> T { $combined }
        }
    )*};
}

combine! {
    [] Add: T::zeroed(), |a, b| a.plus(b);
    [] Mul: T::from_scalar(Scalar::Int(1)), |a, b| a.times(b);
    [const GREATEST: bool] Extreme<GREATEST>: T::RANGE[usize::from(!GREATEST)],
        |a, b| if (if GREATEST { b > a } else { b < a }) | b.is_nan() { b } else { a };
}

/// Independent totals, enough to hide the latency of an addition at any level.
const CHAINS: usize = 32;

#[inline(always)]
fn fold_row<T: Lane, C: Combine>(row: &[T]) -> T {
    let (chunks, rest) = row.as_chunks::<CHAINS>();
    let [first, others @ ..] = chunks else {
        let mut total = C::identity();
        for &value in rest {
            total = C::combine(total, value);
        }
        return total;
    };
    let mut chains = *first;
    for chunk in others {
        combine_each::<T, C>(&mut chains, chunk);
    }
    // Or else the compiler fits the width of that loop's vectors to the narrow steps below.
    let chains = black_box(&mut chains);
    combine_each::<T, C>(chains, rest);
    for half in [16, 8, 4, 2, 1] {
        let (low, high) = chains.split_at_mut(half);
        combine_each::<T, C>(low, high);
    }
    chains[0]
}

#[inline(always)]
fn combine_each<T: Lane, C: Combine>(totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = C::combine(*total, value);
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
        fold_rows::<T, C>(isa, values, cast_slice_mut(totals));
    }

    fn columns(&self, isa: Isa, values: Grid, _: usize, totals: &mut [u8]) {
        const STRUNG: usize = 16;
        let (totals, [rows, columns]) = (cast_slice_mut::<_, T>(totals), values.size());
        let Some(flat) = values.flattened().filter(|_| columns < CHAINS && rows >= STRUNG) else {
            return fold_columns::<T, C>(isa, values, totals);
        };
        // Narrow rows would leave vectors half empty, so several are strung into one.
        let wide = &mut [C::identity::<T>(); STRUNG * CHAINS][..STRUNG * columns];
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

fn fold_rows<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    vectorize!(isa, _ => for (total, row) in totals.iter_mut().zip(values.each_row()) {
        *total = C::combine(*total, fold_row::<T, C>(row));
    });
}

fn fold_columns<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let rows = values.size()[0];
    vectorize!(isa, _ => {
        for row in (0..rows - rows % 4).step_by(4) {
            let upper = values.row::<T>(row).iter().zip(values.row::<T>(row + 1));
            let lower = values.row::<T>(row + 2).iter().zip(values.row::<T>(row + 3));
            for (total, ((&a, &b), (&c, &d))) in totals.iter_mut().zip(upper.zip(lower)) {
                *total = C::combine(*total, C::combine(C::combine(a, b), C::combine(c, d)));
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
        vectorize!(isa, _ => for (row, total) in cast_slice_mut::<_, [u64; 2]>(totals).iter_mut().enumerate() {
            let row = values.row::<T>(row);
            let best = fold_row::<T, Extreme<GREATEST>>(row);
            let is_best = |&value: &T| (value == best) | value.is_nan();
            let lacks_best = |chunk: &&[T; CHAINS]| !chunk.iter().fold(false, |any, value| any | is_best(value));
            let skipped = CHAINS * row.as_chunks().0.iter().take_while(lacks_best).count();
            let position = skipped + row[skipped..].iter().position(is_best).unwrap_or(0);
            *total = Self::candidate(best, first + position).max(*total);
        });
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
