//! Attention for too few queries to repay packing the keys and the values, which are read in place instead.

use std::array;

use fearless_simd::prelude::*;

use crate::backends::{
    cpu::{
        memory::{AHEAD_BYTES, CACHE_LINE, Grid, GridMut, pieces, prefetch_bytes},
        simd::{Isa, Real, Stored, Vector, Wide, vectorize, with_stored},
    },
    shared::Attended,
};

const MAX_QUERIES: usize = 3;

/// Whether the scores come from [`by_dots`]. The forward and the backward pass must agree, so that they round the
/// scores alike.
pub fn are_dotted(call: &Attended) -> bool {
    call.queries.shape()[2] <= MAX_QUERIES && Grid::plane(&call.keys, 0).has_dense_rows()
}

/// Computes the scores as dot products. It also prefetches the `values` that belong to the keys.
pub fn by_dots<T: Real>(isa: Isa, scale: T, grids @ [_, keys, _]: [Grid; 3], scores: GridMut) {
    with_stored!(keys.dtype(), dots_as::<T>(isa, scale, grids, scores));
}

fn dots_as<T: Real, W: Stored<T>>(
    isa: Isa,
    scale: T,
    [queries, keys, values]: [Grid; 3],
    mut scores: GridMut,
) {
    let value_bytes = if values.has_dense_rows() { values.size()[1] * size_of::<W>() } else { 0 };
    let (first_value, pitch) =
        (values.start().unwrap_or_default(), values.strides()[0] * size_of::<W>() as isize);
    vectorize!(isa, simd => for (row, query) in queries.each_row::<T>().enumerate() {
        for ((score, key), at) in scores.row::<T>(row).iter_mut().zip(keys.each_row::<W>()).zip(0..) {
            prefetch_bytes(key.as_ptr().wrapping_byte_add(2 * AHEAD_BYTES), size_of_val(key));
            prefetch_bytes(first_value.wrapping_offset(at * pitch), value_bytes);
            *score = dot::<_, Wide<_, T>, W>(simd, query, key) * scale;
        }
    })
}

#[inline(always)]
fn dot<S: Simd, V: Vector<S>, W: Stored<V::Element>>(
    simd: S,
    query: &[V::Element],
    key: &[W],
) -> V::Element {
    let mut sum = V::splat(simd, Real::of(0.0));
    let (queries, keys) = (query.chunks_exact(V::LEN), key.chunks_exact(V::LEN));
    let rest = queries.remainder().iter().zip(keys.remainder());
    for (query, key) in queries.zip(keys) {
        sum = V::from_slice(simd, query).mul_add(W::load::<S, V>(simd, key), sum);
    }
    rest.fold(sum.reduce_sum(), |sum, (&query, key)| sum + query * key.widened())
}

/// Whether [`add_weighted`] accepts these values.
pub fn are_whole_vectors<T>(values: Grid) -> bool {
    values.has_dense_rows() && (values.size()[1] * size_of::<T>()).is_multiple_of(CACHE_LINE)
}

/// `sums += weights values`
pub fn add_weighted<T: Real>(isa: Isa, weights: Grid, values: Grid, sums: GridMut) {
    with_stored!(values.dtype(), add_as::<T>(isa, weights, values, sums));
}

fn add_as<T: Real, W: Stored<T>>(isa: Isa, weights: Grid, values: Grid, mut sums: GridMut) {
    /// How many wide vectors are accumulated at once, so that their additions do not wait for each other.
    const VECTORS: usize = 4;
    let lanes = CACHE_LINE / size_of::<T>();
    vectorize!(isa, simd => for (row, weights) in weights.each_row::<T>().enumerate() {
        for columns in pieces(values.size()[1], VECTORS * lanes) {
            // If the columns fill fewer vectors, the last vector is repeated.
            let starts: [usize; VECTORS] = array::from_fn(|at| (at * lanes).min(columns.len() - lanes));
            let mut totals = [Wide::<_, T>::splat(simd, T::default()); VECTORS];
            for (&weight, value) in weights.iter().zip(values.columns(columns.clone()).each_row::<W>()) {
                let weight = Wide::<_, T>::splat(simd, weight);
                for at in 0..VECTORS {
                    totals[at] = weight.mul_add(W::load::<_, Wide<_, T>>(simd, &value[starts[at]..]), totals[at]);
                }
            }
            for (sums, total) in sums.row::<T>(row)[columns].chunks_exact_mut(lanes).zip(totals) {
                (Wide::<_, T>::from_slice(simd, sums) + total).store_slice(sums);
            }
        }
    })
}
