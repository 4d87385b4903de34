//! Random sampling. An element's random words depend only on its index, so any thread can generate any block.

mod philox;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use philox::{BATCH, Philox};

use super::{
    Cpu, math,
    memory::{GridMut, Purpose, Scratch, arrange_mut, convert, in_logical_order, with_width},
    simd::{Native, Real, Vector, lanes, vectorize, vectorize_plainly, with_real},
    sort::radix,
    threads::Tiling,
};
use crate::{
    base::{DType, Result},
    expr::op::{Distribution, Random},
    table::{Call, Output},
};

const _: () = assert!(cfg!(target_endian = "little"), "pairs of words are read as single words");

/// The number of elements that are sampled at once.
const BLOCK: usize = 2048;

pub fn random(
    cpu: &Cpu,
    &Random { distribution, seed, position, .. }: &Random,
    call: Call,
) -> Result<()> {
    let ([], mut output) = call.operands();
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
            let (one, last) = (dtype.bits_of_one() as W, threshold.checked_sub(1).map(|it| it as u32));
            let (one, last) = last.map_or((0, 0), |last| (one, last));
            draw::<W>(cpu, philox, &mut output, dtype, false, &|pairs, values| {
                vectorize_plainly!(cpu.isa, for (value, &word) in values.iter_mut().zip(cast_slice::<_, u32>(pairs)) {
                    *value = one & W::from(word <= last).wrapping_neg();
                })
            });
        }),
        Distribution::Permutation => permutation(cpu, philox, &mut output)?,
    }
    Ok(())
}

/// Fills `output` with samples. `shape` turns the random words into values of `dtype`, which it writes as `T`s.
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

/// The Box-Muller transform: turns each pair of uniform values in `[0, 1)` into a pair of Gaussian values.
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

/// Makes a random permutation by sorting random 64-bit keys. Each entry stores its index in place of the low bits of
/// its key.
fn permutation(cpu: &Cpu, philox: Philox, output: &mut Output) -> Result<()> {
    let (len, mask) = (output.len(), output.len().next_power_of_two() as u64 - 1);
    let mut buffer = cpu.buffer::<[u64; 2]>(len)?;
    let (entries, spare) = buffer.as_mut_slice::<u64>(2 * len).split_at_mut(len);
    cpu.for_each_item(entries.chunks_mut(BLOCK), 4 * len, |block, entries| {
        let mut scratch = Scratch::new(Purpose::Operand);
        let draws = scratch.get(entries.len().next_multiple_of(BATCH));
        philox.fill((block * BLOCK / 2) as u64, draws);
        for ((entry, &draw), index) in entries.iter_mut().zip(&*draws).zip(block * BLOCK..) {
            *entry = draw & !mask | index as u64;
        }
    });
    radix::sort(Some(cpu), entries, spare, mask.count_ones());
    break_ties(entries, mask, |index| {
        let mut draws = [0; BATCH];
        philox.fill(index / 2, &mut draws);
        draws[index as usize % 2]
    });
    with_width!(output.dtype(), W => cpu.fill_by_index(output, |index| (entries[index] & mask) as W));
    Ok(())
}

/// Reorders the few entries whose truncated keys are equal, by their full 64-bit keys.
fn break_ties(entries: &mut [u64], mask: u64, draw: impl Fn(u64) -> u64) {
    for next in 1..entries.len() {
        let mut at = next;
        while at > 0
            && entries[at - 1] ^ entries[at] <= mask
            && draw(entries[at] & mask) < draw(entries[at - 1] & mask)
        {
            entries.swap(at - 1, at);
            at -= 1;
        }
    }
}

#[test]
fn entries_that_tie_are_ordered_by_their_whole_draws() {
    let (draws, mut entries) = ([0x13, 0x11, 0x13, 0x20], [0x10, 0x11, 0x12, 0x23]);
    break_ties(&mut entries, 3, |index| draws[index as usize]);
    assert_eq!(entries.map(|entry| entry & 3), [1, 0, 2, 3]);
}
