//! Sampling. An element's words follow from its index, so any block can be drawn by any thread.

mod philox;

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use fearless_simd::prelude::*;
use philox::{BATCH, Philox};

use super::{
    Cpu, math,
    memory::{GridMut, Purpose, Scratch, arrange_mut, convert, in_logical_order, with_width},
    simd::{Native, Real, Vector, lanes, vectorize, with_real},
    sort::Entries,
    threads::Tiling,
};
use crate::{
    base::{Convert, DType, Result, Scalar, with_element},
    kernels::{Distribution, Output, Random},
};

const _: () = assert!(cfg!(target_endian = "little"), "pairs of words are read as single words");

/// The elements that are drawn at once.
const BLOCK: usize = 2048;

pub fn random(
    cpu: &Cpu,
    Random { distribution, seed, position, mut output }: Random,
) -> Result<()> {
    let (philox, dtype) = (Philox { isa: cpu.isa, seed, position }, output.dtype());
    for purpose in [Purpose::Operand, Purpose::SecondOperand] {
        purpose.reserve::<u64>(BLOCK + 2 * BATCH)?;
    }
    match distribution {
        Distribution::Uniform { low, span, scale, last } => with_real!(dtype, T => {
            let [low, span, scale, last] = [low, span, scale, last].map(T::of);
            draw::<T>(cpu, philox, &mut output, dtype.compute(), dtype == DType::F64, &|pairs, values| {
                vectorize!(cpu.isa, _ => {
                    fractions(pairs, values);
                    for value in values {
                        let drawn = scale * (low + *value * span);
                        *value = if drawn < last { drawn } else { last };
                    }
                });
            });
        }),
        Distribution::Gaussian { mean, std } => with_real!(dtype, T => {
            draw::<T>(cpu, philox, &mut output, dtype.compute(), dtype == DType::F64, &|pairs, values| {
                vectorize!(cpu.isa, simd => {
                    fractions(pairs, values);
                    box_muller(simd, T::of(mean), T::of(std), values);
                });
            });
        }),
        Distribution::Bernoulli { threshold } => with_width!(dtype, W => {
            let one: W = with_element!(dtype, T => pod_read_unaligned(cast_slice(&[T::from_scalar(Scalar::Int(1))])));
            draw::<W>(cpu, philox, &mut output, dtype, false, &|pairs, values| {
                for (value, &word) in values.iter_mut().zip(cast_slice::<_, u32>(pairs)) {
                    *value = if u64::from(word) < threshold { one } else { 0 };
                }
            });
        }),
        Distribution::Permutation => permutation(cpu, philox, &mut output)?,
    }
    Ok(())
}

/// Fills `output` with what `shape` makes of the draws: values of `dtype`, as `T`s.
fn draw<T: Pod>(
    cpu: &Cpu,
    philox: Philox,
    output: &mut Output,
    dtype: DType,
    draws_pairs: bool,
    shape: &(dyn Fn(&[u64], &mut [T]) + Sync),
) {
    let groups = in_logical_order(output);
    let mut output = arrange_mut(output, &groups);
    let (tiling, cost) = (Tiling::by_length(output.shape(), BLOCK), output.len().saturating_mul(3));
    let per_pair = if draws_pairs { 1 } else { 2 };
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (mut pairs, mut values) =
            (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
        for (block, output) in blocks {
            let first = tiling.first_element(block);
            let skipped = first % 4;
            let len = (skipped + block.size[0] * block.size[1]).next_multiple_of(2 * BATCH);
            let (pairs, values) = (pairs.get(len / per_pair), values.get::<T>(len));
            philox.fill(((first - skipped) / per_pair / 2) as u64, pairs);
            shape(pairs, values);
            convert(
                cpu.isa,
                GridMut::over(&mut values[skipped..], dtype, block.size).view(),
                output,
            );
        }
    });
}

#[inline(always)]
fn fractions<T: Real>(pairs: &[u64], values: &mut [T]) {
    if T::DTYPE == DType::F64 {
        for (value, &pair) in cast_slice_mut::<_, f64>(values).iter_mut().zip(pairs) {
            *value = (pair >> 11) as i64 as f64 / (1u64 << 53) as f64;
        }
    } else {
        for (value, &word) in
            cast_slice_mut::<_, f32>(values).iter_mut().zip(cast_slice::<_, u32>(pairs))
        {
            *value = (word >> 8) as i32 as f32 / (1 << 24) as f32;
        }
    }
}

/// Turns each pair of fractions into a pair of Gaussian values.
#[inline(always)]
fn box_muller<S: Simd, T: Real>(simd: S, mean: T, std: T, values: &mut [T]) {
    let lanes = lanes::<S, T>(simd);
    for chunk in values.chunks_exact_mut(2 * lanes) {
        let (early, late) = chunk.split_at_mut(lanes);
        let (u, v) = Native::<S, T>::from_slice(simd, early)
            .deinterleave(Native::<S, T>::from_slice(simd, late));
        let radius = (math::log(u.all(1.0) - u) * u.all(-2.0)).sqrt();
        let (cos, sin) = math::point_on_circle(v);
        let (first, second) = (radius * cos * std + mean).interleave(radius * sin * std + mean);
        first.store_slice(early);
        second.store_slice(late);
    }
}

fn permutation(cpu: &Cpu, philox: Philox, output: &mut Output) -> Result<()> {
    let mut entries = Entries::new(cpu, output.len())?;
    cpu.for_each_item(
        entries.as_mut_slice().chunks_mut(BLOCK),
        4 * output.len(),
        |block, entries| {
            let mut scratch = Scratch::new(Purpose::Operand);
            let draws = scratch.get(entries.len().next_multiple_of(BATCH));
            philox.fill((block * BLOCK / 2) as u64, draws);
            for ((entry, &draw), index) in entries.iter_mut().zip(&*draws).zip(block * BLOCK..) {
                *entry = [draw, index as u64];
            }
        },
    );
    let sorted = entries.sort(cpu);
    with_width!(output.dtype(), W => cpu.fill_by_index(output, |index| sorted[index][1] as W));
    Ok(())
}
