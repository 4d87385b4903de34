//! Reference kernels for sorting by key and for top-k.

use std::cmp::Ordering;

use super::{Reference, collect, scalars};
use crate::{
    base::{Order, Result, Scalar, sort_positions},
    expr::op::{SortByKey, TopK},
    table::{Call, compare, is_nan},
};

pub fn by_key(
    _: &Reference,
    &SortByKey { order, values_break_ties }: &SortByKey,
    call: Call,
) -> Result<()> {
    let [mut keys, mut values] = call.into_outputs();
    let (old_keys, old_values) = (scalars(&keys)?, scalars(&values)?);
    let mut sorted = collect(keys.len(), Ok)?;
    if values_break_ties {
        sort_positions(&mut sorted, &|i, j| rank(order, old_values[i], old_values[j]));
    }
    sort_positions(&mut sorted, &|i, j| rank(order, old_keys[i], old_keys[j]));
    for (to, from) in sorted.into_iter().enumerate() {
        keys.set(to, old_keys[from])?;
        values.set(to, old_values[from])?;
    }
    Ok(())
}

pub fn top_k(_: &Reference, _: &TopK, call: Call) -> Result<()> {
    let (input, [mut values, mut indices]) = (&call.inputs[0], call.into_outputs());
    let last = input.shape().len() - 1;
    let (n, k) = (input.shape()[last], values.shape()[last]);
    for (number, row) in scalars(input)?.chunks(n).enumerate() {
        let mut sorted = collect(n, Ok)?;
        sort_positions(&mut sorted, &|i, j| rank(Order::Descending, row[i], row[j]));
        for (to, &from) in (number * k..).zip(&sorted[..k]) {
            values.set(to, row[from])?;
            indices.set(to, Scalar::UInt(from as u64))?;
        }
    }
    Ok(())
}

fn rank(order: Order, x: Scalar, y: Scalar) -> Ordering {
    let ascending = compare(x, y).unwrap_or_else(|| is_nan(x).cmp(&is_nan(y)));
    if order == Order::Ascending { ascending } else { ascending.reverse() }
}
