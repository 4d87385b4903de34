//! The binary operations of reductions (sum, product, maximum and minimum), and the loops that fold a row with them.

use std::ops::{Add as _, Mul as _};

use bytemuck::Pod;
use fearless_simd::prelude::*;

use crate::{
    backends::cpu::{
        math,
        memory::{Grid, pieces},
        simd::{Isa, Native, Real, Vector, fold_vectors, load, vectorize, vectorize_plainly},
    },
    base::{Element, Scalar},
};

pub trait Lane: Element + Pod + PartialOrd {
    const RANGE: [Self; 2];
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Folds each row into its total.
    fn fold_rows<C: Combine>(isa: Isa, values: Grid, totals: &mut [Self]);

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! lanes {
    ($($type:ty),*: $least:ident $most:ident $plus:ident $times:ident $fold_rows:ident) => {$(
        impl Lane for $type {
            const RANGE: [Self; 2] = [Self::$least, Self::$most];
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.$plus(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.$times(other) }
            fn fold_rows<C: Combine>(isa: Isa, values: Grid, totals: &mut [Self]) {
                $fold_rows::<Self, C>(isa, values, totals);
            }
        }
    )*};
}

lanes!(f32, f64: NEG_INFINITY INFINITY add mul fold_float_rows);
lanes!(u8, i8, u16, i16, u32, i32, i64, u64: MIN MAX wrapping_add wrapping_mul fold_integer_rows);

/// Folds each row of integers into its total. The order of operations does not matter, so the compiler vectorises a
/// plain loop.
#[inline(never)]
fn fold_integer_rows<T: Lane, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let rows = totals.iter_mut().zip(values.each_row::<T>());
    vectorize_plainly!(
        isa,
        for (total, mut row) in rows {
            let may_settle = C::is_settled(T::zeroed()) | C::is_settled(T::RANGE[1]);
            if !may_settle && size_of_val(row) >= LONG_ROW_BYTES {
                let (([a, b, c, d], rest), mut sum) = (quarters(row, 1), *total);
                for ((&a, &b), (&c, &d)) in a.iter().zip(b).zip(c.iter().zip(d)) {
                    sum = C::two(sum, C::two(C::two(a, b), C::two(c, d)));
                }
                (*total, row) = (sum, rest);
            }
            // The first run is short, because it already decides `any` or `all` for most rows of bools.
            let mut len = if may_settle { 32 } else { usize::MAX / 2 };
            while !row.is_empty() && !C::is_settled(*total) {
                let (some, rest) = row.split_at(if row.len() < 2 * len { row.len() } else { len });
                (*total, row, len) = (fold_in_order::<T, C>(*total, some), rest, 2048);
            }
        }
    );
}

#[inline(never)]
fn fold_float_rows<T: Lane + Real, C: Combine>(isa: Isa, values: Grid, totals: &mut [T]) {
    let (rows, identity) = (totals.iter_mut().zip(values.each_row()), C::identity::<T>());
    if !fills_a_vector(values) {
        return rows.for_each(|(total, row)| {
            *total = C::two(*total, fold_in_order::<T, C>(identity, row))
        });
    }
    vectorize!(isa, simd => for (total, row) in rows {
        let identity = Native::<_, T>::splat(simd, identity);
        let lanes = fold_row([row; 2], identity, #[inline(always)] |x, _| x, C::vectors);
        *total = C::two(*total, C::across(lanes));
    });
}

/// A row of at least this many bytes is read faster as four streams, one for each quarter.
const LONG_ROW_BYTES: usize = 32 << 10;

/// Splits a row into four equal parts whose length is a multiple of `unit`, and the remainder.
#[inline(always)]
fn quarters<T>(row: &[T], unit: usize) -> ([&[T]; 4], &[T]) {
    let len = row.len() / (4 * unit) * unit;
    let part = |index: usize| &row[index * len..][..len];
    ([part(0), part(1), part(2), part(3)], &row[4 * len..])
}

/// Like [`fold_vectors`], but reads a long row as four streams.
#[inline(always)]
fn fold_row<S: Simd, V: Vector<S>>(
    [mut x, mut y]: [&[V::Element]; 2],
    identity: V,
    term: impl Fn(V, V) -> V + Copy,
    join: impl Fn(V, V) -> V + Copy,
) -> V {
    /// This many vectors of each quarter are combined before their result is added to the total.
    const RUN: usize = 64;
    let (simd, mut total) = (identity.token(), identity);
    if size_of_val(x) >= LONG_ROW_BYTES {
        // Hold back one vector's worth, because the remainder must fill at least one vector.
        let len = x.len() - V::LEN;
        let ((xs, _), (ys, rest)) =
            (quarters(&x[..len], 2 * V::LEN), quarters(&y[..len], 2 * V::LEN));
        for run in pieces(xs[0].len(), RUN * V::LEN) {
            let pairs = |quarter: usize| {
                let [x, y] = [&xs[quarter][run.clone()], &ys[quarter][run.clone()]];
                x.chunks_exact(2 * V::LEN).zip(y.chunks_exact(2 * V::LEN))
            };
            let mut chains = [identity; 4];
            for ((a, b), (c, d)) in pairs(0).zip(pairs(1)).zip(pairs(2).zip(pairs(3))) {
                for (chain, (x, y)) in chains.iter_mut().zip([a, b, c, d]) {
                    // Combine two vectors with each other first, since a maximum has a long latency.
                    let first = term(load(simd, x, 0), load(simd, y, 0));
                    let second = term(load(simd, x, V::LEN), load(simd, y, V::LEN));
                    *chain = join(*chain, join(first, second));
                }
            }
            total = join(total, join(join(chains[0], chains[1]), join(chains[2], chains[3])));
        }
        (x, y) = (&x[len - rest.len()..], &y[len - rest.len()..]);
    }
    join(total, fold_vectors([x, y], identity, term, join))
}

/// Whether each row fills at least one vector, at every SIMD level.
pub fn fills_a_vector(values: Grid) -> bool {
    values.size()[1] * values.dtype().size() >= 64
}

/// Adds the sum of each row of `x * y` to that row's total. The result is bit-identical to storing the products and
/// then summing them.
#[inline(never)]
pub fn add_products<T: Real + Lane>(isa: Isa, [x, y]: [Grid; 2], totals: &mut [T]) {
    vectorize!(isa, simd => for ((total, x), y) in totals.iter_mut().zip(x.each_row()).zip(y.each_row()) {
        let zero = Native::<_, T>::splat(simd, T::default());
        let lanes = fold_row([x, y], zero, Mul::vectors, Add::vectors);
        *total = total.plus(Add::across(lanes));
    });
}

#[inline(always)]
fn fold_in_order<T: Lane, C: Combine>(mut total: T, values: &[T]) -> T {
    for &value in values {
        total = C::two(total, value);
    }
    total
}

pub trait Combine: Sync + 'static {
    /// Whether a scan may reassociate the operation by combining two neighbours first.
    const REGROUPS: bool;
    fn identity<T: Lane>() -> T;
    fn two<T: Lane>(a: T, b: T) -> T;
    /// Whether no further value can change this total.
    #[inline(always)]
    fn is_settled<T: Lane>(_: T) -> bool {
        false
    }
    fn vectors<S: Simd, V: Vector<S>>(a: V, b: V) -> V;
    /// Reduces all lanes of one vector to a scalar.
    fn across<S: Simd, V: Vector<S>>(lanes: V) -> V::Element;
}

pub struct Add;
pub struct Mul;
pub struct Extreme<const GREATEST: bool, const OF_BOOLS: bool = false>;

macro_rules! combine {
    ($([$($generics:tt)*] $type:ty: $regroups:literal, $identity:expr, |$a:ident, $b:ident| $two:expr, $vectors:expr, |$lanes:ident| $across:expr $(, |$total:ident| $settled:expr)?;)*) => {$(
        impl<$($generics)*> Combine for $type {
            const REGROUPS: bool = $regroups;
            #[inline(always)]
            fn identity<T: Lane>() -> T { $identity }
            #[inline(always)]
            fn two<T: Lane>($a: T, $b: T) -> T { $two }
            #[inline(always)]
            fn vectors<S: Simd, V: Vector<S>>($a: V, $b: V) -> V { $vectors }
            #[inline(always)]
            fn across<S: Simd, V: Vector<S>>($lanes: V) -> V::Element { $across }
            $(#[inline(always)]
            fn is_settled<T: Lane>($total: T) -> bool { $settled })?
        }
    )*};
}

combine! {
    [] Add: true, T::zeroed(), |a, b| a.plus(b), a + b, |lanes| lanes.reduce_sum();
    [] Mul: false, T::from_scalar(Scalar::Int(1)), |a, b| a.times(b), a * b, |lanes| lanes.reduce_product();
    [const GREATEST: bool, const OF_BOOLS: bool] Extreme<GREATEST, OF_BOOLS>: true, T::RANGE[usize::from(!GREATEST)],
        |a, b| if (if GREATEST { b > a } else { b < a }) | b.is_nan() { b } else { a },
        if GREATEST { math::maximum(b, a) } else { math::minimum(b, a) },
        |lanes| match lanes.is_nan().any_true() {
            true => Real::of(f64::NAN),
            false => if GREATEST { lanes.reduce_max() } else { lanes.reduce_min() },
        },
        |total| OF_BOOLS && (total != T::zeroed()) == GREATEST;
}
