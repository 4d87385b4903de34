//! The weight gradient of a depthwise convolution. Vectors run across the channels, and the last vector may overlap the
//! one before it.
#![allow(unsafe_code)]

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Sliding, windows::Windows};
use crate::backends::cpu::{
    matmul::tile::Offsets,
    memory::{Purpose, Scratch, pieces},
    simd::{Isa, Native, Real, load, read_vector, vectorize},
};

/// How many taps share each load of the upstream gradient. Their sums hide each other's latency.
const TAPS: usize = 9;

/// Sets `sums`, a row of channels for each tap, to the weight gradient from `pixels`, which are taken `depth` at a
/// time. The channels must fill a vector of `isa`.
pub fn sum<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    pixels: Range<usize>,
    depth: usize,
    sums: &mut [T],
) {
    let mut scratch = Scratch::new(Purpose::Operand);
    sums.fill(T::default());
    for some in pieces(pixels.len(), depth).map(|it| pixels.start + it.start..pixels.start + it.end)
    {
        let (dy, windows) =
            (&dy[some.start * sliding.channels..], Windows::new(sliding, some, &mut scratch));
        let (image, taps) =
            (windows.values_from(0), windows.offsets_by_tap(sliding, 0..sliding.taps()));
        vectorize!(isa, simd => add::<_, T, Native<_, T>>(simd, [image, dy], [&windows.corners, &taps], sums));
    }
}

/// `dy` starts with a row of channels for each corner, and `sums` has a row for each tap.
#[inline(always)]
fn add<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
    simd: S,
    [image, dy]: [&[T]; 2],
    [corners, taps]: [&Offsets; 2],
    sums: &mut [T],
) {
    let channels = sums.len() / taps.as_slice().len();
    assert!(
        channels >= V::LEN
            && corners.greatest().saturating_add(taps.greatest()).saturating_add(channels)
                <= image.len()
    );
    for (taps, sums) in taps.as_slice().chunks(TAPS).zip(sums.chunks_mut(TAPS * channels)) {
        // With fewer than `TAPS` taps, the spare slots read the corner itself, and their sums are discarded.
        let mut starts = [image.as_ptr(); TAPS];
        starts.iter_mut().zip(taps).for_each(|(start, &tap)| *start = start.wrapping_add(tap));
        for next in (0..channels).step_by(V::LEN) {
            let (first, mut totals) =
                (next.min(channels - V::LEN), [V::splat(simd, T::default()); TAPS]);
            for (&corner, dy) in corners.as_slice().iter().zip(dy.chunks_exact(channels)) {
                let dy: V = load(simd, dy, first);
                for (total, start) in totals.iter_mut().zip(starts) {
                    // SAFETY: the assertion shows that `image` has these channels under every tap of every corner.
                    *total = unsafe { read_vector::<S, V>(simd, start.add(corner + first)) }
                        .mul_add(dy, *total);
                }
            }
            for (sums, total) in sums.chunks_exact_mut(channels).zip(totals) {
                sums[next..]
                    .iter_mut()
                    .zip(&total.as_slice()[next - first..])
                    .for_each(|(sum, &total)| *sum += total);
            }
        }
    }
}
