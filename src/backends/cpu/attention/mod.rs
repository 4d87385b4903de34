//! Scaled dot-product attention in the style of FlashAttention: one band of queries by one block of keys at a time.
//!
//! The forward pass uses an online softmax, which keeps each query's maximum score so far and the sum of its
//! exponentials. It saves both for the backward pass, which recomputes the scores. Keys that no query of a band sees
//! are skipped.

mod backward;
mod careful;
mod few;
mod forward;
#[cfg(target_arch = "x86_64")]
mod narrow;
pub mod paged;
mod scores;

use super::{
    Cpu,
    matmul::Arithmetic,
    memory::{Grid, GridMut, convert},
    simd::{Isa, Real, with_real},
};
use crate::{
    backends::shared::Attended,
    base::{Error, Precision, Result, error},
    expr::op::{Attention, AttentionBackward},
    table::{Call, Input, Output},
};

/// A multiple of the lanes of every SIMD level.
const LANES: usize = 16;

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
}

impl Sizes {
    fn of(call: &Attended) -> Sizes {
        let [q, v] = [call.queries, &call.values].map(Input::shape);
        Sizes {
            heads: q[1],
            key_heads: v[1],
            queries: q[2],
            keys: v[2],
            width: q[3],
            value_width: v[3],
        }
    }

    /// The number of query heads that share one key head.
    fn sharing(&self) -> usize {
        self.heads / self.key_heads
    }

    fn cost<T>(&self, call: &Attended) -> usize {
        let rows = call.queries.len() / self.width;
        super::matmul::cost::<T>(
            self.queries,
            (rows / self.queries).saturating_mul(self.keys),
            self.width + self.value_width,
        )
    }
}

pub fn forward(cpu: &Cpu, attention: &Attention, call: Call) -> Result<()> {
    let operands = Attended::new(attention, call.inputs, call.inputs.get(3));
    let arithmetic = arithmetic(cpu.isa, call.precision, &operands)?;
    let [result, kept] = call.into_outputs();
    with_real!(result.dtype(), T => forward::run::<T>(cpu, arithmetic, &operands, dense(result)?, dense(kept)?))
}

pub fn backward(cpu: &Cpu, op: &AttentionBackward, call: Call) -> Result<()> {
    let (inputs, operands) =
        (call.inputs, Attended::new(&op.attention, call.inputs, call.inputs.get(6)));
    let arithmetic = arithmetic(cpu.isa, call.precision, &operands)?;
    let [dq, dk, dv] = call.into_outputs();
    with_real!(dq.dtype(), T => {
        let [result, kept] = [&inputs[4], &inputs[5]].map(|it| it.as_slice::<T>().ok_or_else(not_dense));
        backward::run::<T>(cpu, arithmetic, &operands, [result?, kept?], &inputs[3], [dense(dq)?, dense(dk)?, dense(dv)?])
    })
}

/// Chooses the arithmetic for all matrix products of attention, forward and backward, and reserves its scratch.
fn arithmetic(isa: Isa, precision: Precision, call: &Attended) -> Result<Arithmetic> {
    let Sizes { queries, keys, width, .. } = Sizes::of(call);
    let arithmetic = Arithmetic::of(isa, precision, [call.queries.dtype(); 2])
        .unless_thin([queries, keys, width]);
    arithmetic.reserve().map(|()| arithmetic)
}

fn dense<T: Real>(output: Output<'_>) -> Result<&mut [T]> {
    output.into_mut_slice().ok_or_else(not_dense)
}

fn not_dense() -> Error {
    error!(
        Argument,
        "the outputs and page pools of attention must be dense and have the expected dtypes"
    )
}

/// Cuts scratch into buffers of these lengths, each starting at a cache line.
fn rooms<T, const N: usize>(mut scratch: &mut [T], lens: [usize; N]) -> [&mut [T]; N] {
    lens.map(|len| {
        scratch
            .split_off_mut(..len.next_multiple_of(LANES))
            .expect("the scratch has room for all buffers")
    })
}

fn total<const N: usize>(lens: [usize; N]) -> usize {
    lens.iter().map(|len| len.next_multiple_of(LANES)).sum()
}

/// Returns `grid` with dense rows of `T` that lie close together, so that they do not evict each other from the cache.
/// It is copied into `room` if necessary.
fn staged<'a, T: Real>(isa: Isa, grid: Grid<'a>, room: &'a mut [T]) -> Grid<'a> {
    if grid.has_rows_of::<T>() && grid.strides()[0].unsigned_abs() <= 2 * grid.size()[1] {
        return grid;
    }
    let mut copy = GridMut::dense(room, grid.size());
    convert(isa, grid, copy.reborrow());
    copy.into_view()
}
