use std::cmp::Ordering;

use super::{collect, scalars};
use crate::{
    base::{Order, Result, Scalar, sort_positions},
    kernels::{Sort, compare, is_nan},
};

pub fn sort(call: Sort<'_>) -> Result<()> {
    match call {
        Sort::ByKey { order, mut keys, mut values, values_break_ties } => {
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
        }
        Sort::TopK { input, mut values, mut indices } => {
            let last = input.shape().len() - 1;
            let (n, k) = (input.shape()[last], values.shape()[last]);
            for (number, row) in scalars(&input)?.chunks(n).enumerate() {
                let mut sorted = collect(n, Ok)?;
                sort_positions(&mut sorted, &|i, j| rank(Order::Descending, row[i], row[j]));
                for (to, &from) in (number * k..).zip(&sorted[..k]) {
                    values.set(to, row[from])?;
                    indices.set(to, Scalar::UInt(from as u64))?;
                }
            }
        }
    }
    Ok(())
}

fn rank(order: Order, x: Scalar, y: Scalar) -> Ordering {
    let ascending = compare(x, y).unwrap_or_else(|| is_nan(x).cmp(&is_nan(y)));
    if order == Order::Ascending { ascending } else { ascending.reverse() }
}
