//! The depthwise convolution and the gradient of its weights, with vectors across the channels. A last vector overlaps the one before it.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Sliding, windows::Windows};
use crate::backends::cpu::{
    memory::{Purpose, Scratch, pieces, prefetch_bytes, second_level_bytes},
    simd::{Isa, Native, Real, Vector, load, vectorize},
};

/// The number of neighbouring output pixels that share each load of the weights. Their sums and inputs fit 16 registers.
pub const PIXELS: usize = 7;

/// `weights` has a row of channels for each tap, and `sums` one for each pixel.
pub fn multiply<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    weights: &[T],
    pixels: Range<usize>,
    mut sums: &mut [T],
) {
    let (channels, across) = (sliding.channels, sliding.tracks[1]);
    let isa = isa.with_vectors_within(channels * size_of::<T>());
    let is_large = size_of_val(sliding.image) > second_level_bytes() / 2;
    for (image, row, columns) in sliding.runs(pixels) {
        let taps = sliding.tracks[0].taps_inside(row);
        let run = Run {
            image: &sliding.image[sliding.row_start(image, row, taps.start).unwrap_or(0)..],
            weights: weights.get(taps.start * across.taps * channels..).unwrap_or_default(),
            channels,
            row_len: sliding.row_len(),
            taps: [taps.len(), across.taps],
            steps: [sliding.tracks[0].dilation * sliding.row_len(), across.dilation * channels],
            stride: across.stride * channels,
            left: (across.under(columns.start, 0) * channels as isize) as usize,
            fetched_rows: if is_large { sliding.tracks[0].stride.min(taps.len()) } else { 0 },
        };
        let sums = sums.split_off_mut(..columns.len() * channels).expect("each pixel has a row");
        match isa {
            Some(isa) => vectorize!(isa, simd => run.by_vectors::<_, Native<_, T>>(simd, sums)),
            None => run.one_by_one(sums),
        }
    }
}

/// Neighbouring pixels of one row. Distances are in elements.
#[derive(Clone, Copy)]
struct Run<'a, T> {
    /// From the first row of taps that lies inside.
    image: &'a [T],
    weights: &'a [T],
    channels: usize,
    row_len: usize,
    /// The rows of taps that lie inside, and all columns.
    taps: [usize; 2],
    /// From a tap to the next, down and across.
    steps: [usize; 2],
    stride: usize,
    /// Where in its row the first pixel's first tap lies. In the padding on the left, it wraps.
    left: usize,
    /// The rows after its last that the next run of pixels reads. The processor does not foresee them.
    fetched_rows: usize,
}

impl<T: Real> Run<'_, T> {
    #[inline(always)]
    fn by_vectors<S: Simd, V: SimdFloat<S, Element = T>>(self, simd: S, sums: &mut [T]) {
        let (channels, mut left) = (self.channels, self.left);
        let pixels = PIXELS * (self.stride / channels).min(2);
        for sums in sums.chunks_mut(PIXELS * channels) {
            let mut next = 0;
            while next < channels {
                let first = next.min(channels - V::LEN);
                for row in 0..self.fetched_rows {
                    let below = (self.taps[0] - 1) * self.steps[0] + (row + 1) * self.row_len;
                    let at = below.wrapping_add(left).wrapping_add(next * pixels);
                    prefetch_bytes(self.image.as_ptr().wrapping_add(at), pixels * size_of::<V>());
                }
                let totals = self.totals::<S, V>(simd, left, first);
                for (pixel, total) in totals.into_iter().enumerate() {
                    let at = pixel * channels + first;
                    if let Some(sums) = sums.get_mut(at..at + V::LEN) {
                        total.store_slice(sums);
                    }
                }
                next += V::LEN;
            }
            left = left.wrapping_add(PIXELS * self.stride);
        }
    }

    /// One vector of channels, from `first` on, of the pixels whose taps start at `left`.
    #[inline(always)]
    fn totals<S: Simd, V: SimdFloat<S, Element = T>>(
        self,
        simd: S,
        left: usize,
        first: usize,
    ) -> [V; PIXELS] {
        let Run { image, weights, channels, row_len, taps, steps, stride, .. } = self;
        let zero = V::splat(simd, T::default());
        let (mut totals, mut weight) = ([zero; PIXELS], first);
        for row in 0..taps[0] {
            let line = &image[row * steps[0]..][first..row_len];
            // Without its top bit, a place that has wrapped is still outside, and one comparison checks it.
            macro_rules! pixel {
                ($at:expr) => {{
                    let at = $at & (usize::MAX >> 1);
                    match line.get(at..at + V::LEN) {
                        Some(channels) => V::from_slice(simd, channels),
                        None => zero,
                    }
                }};
            }
            let (mut pixels, mut at) = ([zero; PIXELS], left);
            for tap in 0..taps[1] {
                // Where taps lie as far apart as pixels, all but one are in registers already.
                if tap > 0 && stride == steps[1] {
                    for index in 1..PIXELS {
                        pixels[index - 1] = pixels[index];
                    }
                    pixels[PIXELS - 1] = pixel!(at.wrapping_add((PIXELS - 1) * stride));
                } else {
                    for (index, pixel) in pixels.iter_mut().enumerate() {
                        *pixel = pixel!(at.wrapping_add(index * stride));
                    }
                }
                let factor: V = load(simd, weights, weight);
                for (total, pixel) in totals.iter_mut().zip(pixels) {
                    *total = pixel.mul_add(factor, *total);
                }
                (at, weight) = (at.wrapping_add(steps[1]), weight + channels);
            }
        }
        totals
    }

    /// For fewer channels than any vector has.
    fn one_by_one(self, sums: &mut [T]) {
        let Run { image, weights, channels, row_len, taps, steps, stride, left, .. } = self;
        sums.fill(T::default());
        for (tap, weights) in weights.chunks(channels).take(taps[0] * taps[1]).enumerate() {
            let line = &image[tap / taps[1] * steps[0]..][..row_len];
            for (pixel, sums) in sums.chunks_mut(channels).enumerate() {
                let at = left.wrapping_add(pixel * stride + tap % taps[1] * steps[1]);
                let terms = line.get(at..).unwrap_or_default().iter().zip(weights);
                sums.iter_mut().zip(terms).for_each(|(sum, (&x, &weight))| *sum += x * weight);
            }
        }
    }
}

/// Sets a row of channels for each tap to what these pixels give, `depth` of them at a time. The channels must fill a vector of `isa`.
pub fn weight_sums<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    pixels: Range<usize>,
    depth: usize,
    sums: &mut [T],
) {
    /// The taps that share each load of the gradient. Their sums hide each other's latency.
    const TAPS: usize = 9;
    #[inline(always)]
    fn add<S: Simd, V: Vector<S>>(
        simd: S,
        [image, dy]: [&[V::Element]; 2],
        [corners, taps]: [&[usize]; 2],
        sums: &mut [V::Element],
    ) {
        let channels = sums.len() / taps.len();
        let mut offsets = [0; TAPS];
        offsets[..taps.len()].copy_from_slice(taps);
        for next in (0..channels).step_by(V::LEN) {
            let (first, mut totals) =
                (next.min(channels - V::LEN), [V::splat(simd, Real::of(0.0)); TAPS]);
            for (&corner, dy) in corners.iter().zip(dy.chunks_exact(channels)) {
                let (window, dy): (_, V) = (&image[corner + first..], load(simd, dy, first));
                for tap in 0..TAPS {
                    totals[tap] = load::<S, V>(simd, window, offsets[tap] & (usize::MAX >> 1))
                        .mul_add(dy, totals[tap]);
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
    let (channels, mut scratch) = (sliding.channels, Scratch::new(Purpose::Operand));
    sums.fill(T::default());
    for some in pieces(pixels.len(), depth).map(|it| pixels.start + it.start..pixels.start + it.end)
    {
        let (dy, windows) =
            (&dy[some.start * channels..], Windows::new(sliding, some, &mut scratch));
        let (image, taps) =
            (windows.values_from(0), windows.terms_by_tap(sliding, 0..sliding.taps()));
        for (taps, sums) in taps.as_slice().chunks(TAPS).zip(sums.chunks_mut(TAPS * channels)) {
            vectorize!(isa, simd => add::<_, Native<_, T>>(simd, [image, dy], [windows.corners.as_slice(), taps], sums));
        }
    }
}
