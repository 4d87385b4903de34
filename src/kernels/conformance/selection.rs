//! Conformance cases for the free functions that sample, index and sort.

use crate::{
    base::{Bounds, DType, Order, Shape, sort_positions_by_key},
    harness::{BORDERS, Harness, Match, Values},
    ops::*,
};

pub fn check(harness: &mut Harness) {
    for round in 0..150 {
        let lengths: &[usize] = if round % 25 == 0 { &[2047, 2049, 9000] } else { &BORDERS };
        let [first, second, third] =
            [0..=4, 1..=4, 1..=3].map(|ranks| harness.dice.shape(ranks, lengths));
        sampling(harness, first);
        indexing(harness, second);
        sorting(harness, third);
    }
}

fn sampling(harness: &mut Harness, shape: Shape) {
    let dtypes = [
        harness.dice.float_dtype(),
        harness.dice.pick(&DType::ALL),
        harness.dice.pick(&[DType::I32, DType::U64]),
    ];
    let [floats, any, integers] = dtypes.map(|dtype| harness.output(&shape, dtype, Values::SMALL));
    let (low, high) = harness.dice.pick(&[(0.0, 1.0), (-0.3, 7.1), (100.0, 101.0), (-2.0, -2.0)]);
    harness.case("sample_uniform", Match::Exact, [], [&floats], |[], [a]| {
        sample_uniform(low, high, a)
    });
    harness.case("sample_gaussian", Match::Close, [], [&floats], |[], [a]| {
        sample_gaussian(0.5, 1.5, a)
    });
    harness.case("sample_bernoulli", Match::Exact, [], [&any], |[], [a]| sample_bernoulli(0.3, a));
    harness
        .case("sample_permutation", Match::Exact, [], [&integers], |[], [a]| sample_permutation(a));
}

fn indexing(harness: &mut Harness, table: Shape) {
    let (dtype, n) = (harness.dice.pick(&DType::ALL), harness.dice.pick(&[0, 1, 5, 40]));
    let (rows, mut picked) = (table[0] as i64, table.clone());
    picked.0[0] = n;
    let index_dtype = harness.dice.pick(&[DType::I64, DType::I32, DType::I16, DType::F64]);
    let bounds = harness.dice.pick(&[Bounds::Clip, Bounds::Wrap]);
    let [valid, wild] = [Values::Whole(0, rows), Values::Whole(-2 * rows, 2 * rows)]
        .map(|values| harness.input([n], index_dtype, values));
    let [table_in, picked_in] =
        [&table, &picked].map(|shape| harness.input(shape, dtype, Values::Moderate));
    let [table_out, picked_out] =
        [&table, &picked].map(|shape| harness.output(shape, dtype, Values::Moderate));

    harness.case("take", Match::Exact, [&wild, &table_in], [&picked_out], |[index, src], [out]| {
        take(bounds, index, src, out)
    });
    harness.case(
        "index_fill",
        Match::Exact,
        [&valid, &picked_in],
        [&table_out],
        |[index, src], [dst]| index_fill(index, src, dst),
    );
    if dtype == DType::Bool {
        return;
    }
    let sums = harness.dice.pick(&[dtype, dtype.compute()]);
    let sums = harness.output(&table, sums, Values::Moderate);
    harness.case(
        "add_take_grad",
        Match::Exact,
        [&wild, &picked_in],
        [&sums],
        |[index, src], [dst]| add_take_grad(bounds, index, src, dst),
    );
    let mut sorted: Vec<usize> = (0..n).map(|_| harness.dice.below(table[0])).collect();
    sort_positions_by_key(&mut sorted, |row| row);
    let sorted: Vec<u32> = sorted.into_iter().map(|row| row as u32).collect();
    harness.case(
        "add_take_grad_sorted",
        Match::Exact,
        [&valid, &table_in],
        [&sums],
        |[index, src], [dst]| add_take_grad_sorted(&sorted, index, src, dst),
    );
}

fn sorting(harness: &mut Harness, shape: Shape) {
    let [key_dtype, value_dtype] = [(); 2].map(|()| harness.dice.pick(&DType::ALL));
    let key_values = harness.dice.pick(&[Values::Special, Values::Moderate, Values::SMALL]);
    let (keys, values) = (
        harness.output(&shape, key_dtype, key_values),
        harness.output(&shape, value_dtype, Values::Special),
    );
    let order = harness.dice.pick(&[Order::Ascending, Order::Descending]);
    harness.case("sort_by_key", Match::Exact, [], [&keys, &values], |[], [keys, values]| {
        sort_by_key(order, keys, values)
    });
    harness.case("segmented_sort", Match::Exact, [], [&keys, &values], |[], [segments, values]| {
        segmented_sort(values, segments)
    });

    let (mut best, last) = (shape.clone(), shape.len() - 1);
    let k = harness.dice.pick(&[0, 1, 5, 100, usize::MAX]).min(shape[last]);
    best.0[last] = k;
    let [values, indices] =
        [key_dtype, DType::I64].map(|dtype| harness.output(&best, dtype, Values::SMALL));
    harness.case(
        format_args!("top_k({k})"),
        Match::Exact,
        [&keys],
        [&values, &indices],
        |[a], [values, indices]| top_k(k, a, values, indices),
    );
}
