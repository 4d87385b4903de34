//! Convolution from many channels to a few output channels, such as a last layer that produces an image or audio.
//!
//! Vectors across the outputs would be nearly empty. So here they run across the input channels, and each result is a
//! dot product.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    Sliding,
    dense::Dense,
    points::LANES,
    weights::Taps,
    windows::{self, Windows},
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, Purpose, Scratch, convert},
        simd::{Isa, Native, Real, Vector, load, vectorize},
    },
    base::Result,
};

pub const MOST_OUTPUTS: usize = 4;

/// How many pixels share each load of the weights.
const PIXELS: usize = 6;

/// Adding up a vector's lanes takes as long as a few multiplications, so this path needs a long K.
pub fn suits<T>(sliding: &Sliding<T>) -> bool {
    sliding.groups == 1
        && sliding.outputs <= MOST_OUTPUTS
        && sliding.channels.is_multiple_of(LANES)
        && sliding.k() >= 64
        && windows::suits(sliding)
}

/// Copies the weights into one row for each output. A row goes tap by tap, and within each tap through the channels.
pub fn rows<'a, T: Real>(cpu: &Cpu, sliding: &Sliding<T>, taps: Taps) -> Result<Dense<'a, T>> {
    let (len, by_tap) = (sliding.outputs * sliding.k(), taps.by_tap());
    let mut buffer = cpu.buffer::<T>(len)?;
    let rows = GridMut::dense(buffer.as_mut_slice::<T>(len), [sliding.outputs, sliding.k()]);
    for (tap, part) in rows.strips(sliding.channels).enumerate() {
        convert(cpu.isa, Grid::plane(&by_tap, taps.number(sliding, tap)), part);
    }
    Ok(Dense::Copied(buffer, len))
}

/// `sums` has a row of outputs for each pixel.
pub fn multiply<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    weights: &[T],
    pixels: Range<usize>,
    sums: &mut [T],
) {
    let mut scratch = Scratch::new(Purpose::Operand);
    let windows = Windows::new(sliding, pixels, &mut scratch);
    // Without dilation, the taps of a row follow each other in memory.
    let run =
        sliding.channels * if sliding.tracks[1].dilation == 1 { sliding.tracks[1].taps } else { 1 };
    let starts = windows.run_starts(sliding, run);
    let strips =
        windows.corners.as_slice().chunks(PIXELS).zip(sums.chunks_mut(PIXELS * sliding.outputs));
    vectorize!(isa, simd => for (corners, sums) in strips {
        for (output, weights) in weights.chunks_exact(sliding.k()).enumerate() {
            let totals = dots::<_, Native<_, T>>(simd, windows.values_from(0), [corners, starts.as_slice()], weights);
            for (sums, total) in sums.chunks_exact_mut(sliding.outputs).zip(totals) {
                sums[output] = total.reduce_sum();
            }
        }
    })
}

/// The weights have one contiguous run for each of the `starts`. With fewer than `PIXELS` corners, the last is
/// repeated.
#[inline(always)]
fn dots<S: Simd, V: Vector<S>>(
    simd: S,
    image: &[V::Element],
    [corners, starts]: [&[usize]; 2],
    weights: &[V::Element],
) -> [V; PIXELS] {
    let (mut totals, run) = ([V::splat(simd, Real::of(0.0)); PIXELS], weights.len() / starts.len());
    for (&start, weights) in starts.iter().zip(weights.chunks_exact(run)) {
        let (weights, mut pixels) = (weights.as_chunks::<LANES>().0, [&[][..]; PIXELS]);
        for (index, pixel) in pixels.iter_mut().enumerate() {
            *pixel = &image[corners[index.min(corners.len() - 1)] + start..].as_chunks::<LANES>().0
                [..weights.len()];
        }
        for (packet, weights) in weights.iter().enumerate() {
            for at in (0..LANES).step_by(V::LEN) {
                let weight_vector: V = load(simd, weights, at);
                for (total, pixel) in totals.iter_mut().zip(pixels) {
                    *total = load::<S, V>(simd, &pixel[packet], at).mul_add(weight_vector, *total);
                }
            }
        }
    }
    totals
}
