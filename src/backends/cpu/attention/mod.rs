//! Attention, a band of queries by a block of keys at a time.
//!
//! The forward pass keeps each query's greatest score so far and the sum of its exponentials, and leaves
//! both for the backward pass, which makes the scores again. Keys that no query of a band sees are skipped.

mod backward;
mod careful;
mod few;
mod forward;
mod scores;

use super::{
    Cpu,
    memory::{Grid, GridMut, convert},
    simd::{Isa, Real, with_real},
};
use crate::{
    base::Result,
    kernels::{Attended, Input, Output},
};

/// A multiple of the lanes of every level.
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
        let [q, v] = [&call.queries, &call.values].map(Input::shape);
        Sizes {
            heads: q[1],
            key_heads: v[1],
            queries: q[2],
            keys: v[2],
            width: q[3],
            value_width: v[3],
        }
    }

    /// The heads that share a key head.
    fn sharing(&self) -> usize {
        self.heads / self.key_heads
    }

    fn cost<T>(&self, call: &Attended) -> usize {
        let rows = call.queries.len() / self.width;
        super::matmul::cost::<T>(
            self.queries,
            rows / self.queries * self.keys,
            self.width + self.value_width,
        )
    }
}

pub fn forward(cpu: &Cpu, call: &Attended, output: Output) -> Result<()> {
    with_real!(output.dtype(), T => forward::run::<T>(cpu, call, output.into_mut_slice().expect("it is dense")))
}

pub fn backward(
    cpu: &Cpu,
    call: &Attended,
    [forward, upstream]: [&Input; 2],
    output: Output,
) -> Result<()> {
    with_real!(output.dtype(), T => {
        let vectors = forward.as_slice::<T>().zip(output.into_mut_slice());
        let (forward, output) = vectors.expect("both are dense");
        backward::run::<T>(cpu, call, forward, upstream, output)
    })
}

/// Cuts scratch into rooms of these lengths, each starting at a cache line.
fn rooms<T, const N: usize>(mut scratch: &mut [T], lens: [usize; N]) -> [&mut [T]; N] {
    lens.map(|len| scratch.split_off_mut(..len.next_multiple_of(LANES)).expect("all were reserved"))
}

fn total<const N: usize>(lens: [usize; N]) -> usize {
    lens.iter().map(|len| len.next_multiple_of(LANES)).sum()
}

/// With dense rows of `T` that lie near each other, and so do not crowd each other out of the cache.
fn staged<'a, T: Real>(isa: Isa, grid: Grid<'a>, room: &'a mut [T]) -> Grid<'a> {
    if grid.has_rows_of::<T>() && grid.strides()[0].unsigned_abs() <= 2 * grid.size()[1] {
        return grid;
    }
    let mut copy = GridMut::dense(room, grid.size());
    convert(isa, grid, copy.reborrow());
    copy.into_view()
}
