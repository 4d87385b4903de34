//! Sliding windows that treat each channel separately: depthwise convolution and max pooling.
//!
//! Vectors run across the channels, and the last vector may overlap the one before it. A strip of pixels goes through
//! its windows column by column. A column outside the image is read from a buffer of padding, so the inner loop has no
//! bounds tests.
#![allow(unsafe_code)]

use std::{hint::select_unpredictable, ops::Range};

use fearless_simd::prelude::*;

use super::{Sliding, dense::Dense};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::Prefix,
        math::maximum,
        matmul::registers::{Place, Portable},
        memory::{CACHE_LINE, GridMut, pieces, prefetch_bytes, second_level_bytes},
        simd::{Isa, Native, Real, read_vector, vectorize, vectorize_plainly},
    },
    base::Result,
    memory::HostBuffer,
};

/// How many neighbouring pixels share each load of the weights. Their sums hide each other's latency.
pub const PIXELS: usize = 7;

/// A common multiple of a vector's lanes and of the channel counts that are too small to fill a vector.
const PERIOD: usize = 24;

/// A window with more columns than this may be nearly all padding, which only `along_rows` skips.
const MOST_COLUMNS: usize = 1 << 12;

pub struct Channelwise<'a, T> {
    /// A row of channels for each tap. A pooling has none.
    weights: Option<Dense<'a, T>>,
    /// One pixel of padding for each row of taps. The pixels lie as far apart as those rows do in the image.
    padding: (HostBuffer, usize),
}

impl<'a, T: Real> Channelwise<'a, T> {
    /// Without `weights`, this is max pooling.
    pub fn new(cpu: &Cpu, sliding: &Sliding<T>, weights: Option<Dense<'a, T>>) -> Result<Self> {
        let down = sliding.tracks[0];
        let (rows, step) = (down.taps.min(down.extent.div_ceil(down.dilation)), row_step(sliding));
        let len = (rows - 1) * step + sliding.channels;
        let mut buffer = cpu.buffer::<T>(len)?;
        let value = T::of(if weights.is_some() { 0.0 } else { f64::NEG_INFINITY });
        buffer
            .as_mut_slice::<T>(len)
            .chunks_mut(step)
            .for_each(|row| row[..sliding.channels].fill(value));
        Ok(Channelwise { weights, padding: (buffer, len) })
    }

    /// `results` has a row of channels for each pixel.
    pub fn run(
        &self,
        isa: Isa,
        sliding: &Sliding<T>,
        pixels: Range<usize>,
        prefix: &Prefix,
        results: &mut [T],
    ) {
        let size = [pixels.len(), sliding.channels];
        let isa_for_vectors = isa.with_vectors_within(sliding.channels * size_of::<T>());
        match (isa_for_vectors.filter(|_| sliding.tracks[1].taps <= MOST_COLUMNS), &self.weights) {
            (Some(isa), Some(_)) => {
                vectorize!(isa, simd => self.by_vectors::<_, Native<_, T>, false>(simd, sliding, pixels, prefix.checked(size), results))
            }
            (Some(isa), None) => {
                vectorize!(isa, simd => self.by_vectors::<_, Native<_, T>, true>(simd, sliding, pixels, Prefix::NONE, results));
                prefix.apply::<T>(isa, GridMut::dense(results, size));
            }
            (None, _) => {
                self.along_rows(isa, sliding, pixels, results);
                prefix.apply::<T>(isa, GridMut::dense(results, size));
            }
        }
    }

    /// The prefix must have been checked against the size of `results`.
    #[inline(always)]
    fn by_vectors<S: Simd, V: SimdFloat<S, Element = T>, const POOLS: bool>(
        &self,
        simd: S,
        sliding: &Sliding<T>,
        pixels: Range<usize>,
        prefix: Prefix<T>,
        results: &mut [T],
    ) {
        let ([down, across], channels, row_len) =
            (sliding.tracks, sliding.channels, sliding.row_len());
        let (weights, padding) = (
            self.weights.as_ref().map_or(&[][..], Dense::values),
            self.padding.0.as_slice::<T>(self.padding.1),
        );
        assert!(
            channels >= V::LEN
                && results.len() == pixels.len() * channels
                && (POOLS || weights.len() == sliding.taps() * channels)
        );
        let (row_step, unit, mut done) = (row_step(sliding), Portable::<S, V>::new(simd), 0);
        // The hardware prefetcher does not predict the rows that the next run of pixels reads.
        let fetched_rows = if size_of_val(sliding.image) > second_level_bytes() / 2 {
            down.stride.min(down.taps).min(2)
        } else {
            0
        };
        let fetched_bytes = PIXELS * across.stride.min(2) * size_of::<V>();
        for (image, row, columns) in sliding.runs(pixels) {
            let rows = down.taps_inside(row);
            let span = rows.len().saturating_sub(1) * row_step;
            let top = &sliding.image[sliding.row_start(image, row, rows.start).unwrap_or(0)..]
                [..span + row_len];
            assert!(span + channels <= padding.len());
            for strip in columns.clone().step_by(PIXELS) {
                let (left, count, mut next) =
                    (across.under(strip, 0), PIXELS.min(columns.end - strip), 0);
                while next < channels {
                    let first = next.min(channels - V::LEN);
                    let later = top
                        .as_ptr()
                        .wrapping_add(span)
                        .wrapping_offset(left.wrapping_mul(channels as isize))
                        .wrapping_byte_add(next / V::LEN * fetched_bytes);
                    for below in 1..fetched_rows + 1 {
                        prefetch_bytes(
                            later.wrapping_add(below * row_len),
                            fetched_bytes + CACHE_LINE,
                        );
                    }
                    let mut totals =
                        [[V::splat(simd, T::of(if POOLS { f64::NEG_INFINITY } else { 0.0 }))];
                            PIXELS];
                    let (mut column, mut weight) = (
                        left as usize,
                        weights.as_ptr().wrapping_add(rows.start * across.taps * channels + first),
                    );
                    for _ in 0..across.taps {
                        // A column in the left padding has wrapped around, so it also compares as beyond the image's
                        // width.
                        let (mut starts, mut start) = (
                            [top.as_ptr(); PIXELS],
                            top.as_ptr().wrapping_add(column.wrapping_mul(channels)),
                        );
                        for own in &mut starts {
                            (*own, start) =
                                (start, start.wrapping_add(across.stride.wrapping_mul(channels)));
                        }
                        if column >= across.extent
                            || column + (PIXELS - 1) * across.stride >= across.extent
                        {
                            for (pixel, own) in starts.iter_mut().enumerate() {
                                *own = select_unpredictable(
                                    column.wrapping_add(pixel * across.stride) < across.extent,
                                    *own,
                                    padding.as_ptr(),
                                );
                            }
                        }
                        let (mut at, mut tap_weight) = (first, weight);
                        for _ in 0..rows.len() {
                            // SAFETY: each start points to a pixel of the top row or of the padding, and both extend
                            // `span` elements past that pixel's channels. The weights have these channels for each tap.
                            unsafe {
                                let weight_vector = if POOLS {
                                    totals[0][0]
                                } else {
                                    read_vector(simd, tap_weight)
                                };
                                for ([total], start) in totals.iter_mut().zip(starts) {
                                    let x: V = read_vector(simd, start.add(at));
                                    *total = if POOLS {
                                        maximum(*total, x)
                                    } else {
                                        x.mul_add(weight_vector, *total)
                                    };
                                }
                            }
                            (at, tap_weight) =
                                (at + row_step, tap_weight.wrapping_add(across.taps * channels));
                        }
                        (column, weight) =
                            (column.wrapping_add(across.dilation), weight.wrapping_add(channels));
                    }
                    let start = results.as_mut_ptr().wrapping_add(done * channels + first);
                    let place = Place {
                        start,
                        stride: channels as isize,
                        corner: [done, first],
                        rows: PIXELS,
                        last_len: V::LEN,
                    };
                    // SAFETY: the results and the prefix have these channels of `count` pixels.
                    unsafe {
                        match count {
                            PIXELS => place.store(unit, totals, T::default(), &prefix),
                            rows => {
                                Place { rows, ..place }.store(unit, totals, T::default(), &prefix)
                            }
                        }
                    }
                    next += V::LEN;
                }
                done += count;
            }
        }
    }

    /// The path for too few channels to fill a vector. Each tap in turn passes over a run of pixels.
    fn along_rows(
        &self,
        isa: Isa,
        sliding: &Sliding<T>,
        pixels: Range<usize>,
        mut results: &mut [T],
    ) {
        let ([down, across], channels) = (sliding.tracks, sliding.channels);
        let weights = self.weights.as_ref().map(Dense::values);
        results.fill(T::of(if weights.is_some() { 0.0 } else { f64::NEG_INFINITY }));
        // At stride 1, the channels of neighbouring pixels follow each other in memory, and can share vectors.
        let (is_flat, step) =
            (across.stride == 1 && PERIOD.is_multiple_of(channels), across.stride * channels);
        let together = if is_flat { usize::MAX } else { 1 };
        for (image, row, columns) in sliding.runs(pixels) {
            for tap_row in down.taps_inside(row) {
                let line = &sliding.image[sliding
                    .row_start(image, row, tap_row)
                    .expect("the tap row lies inside the image")..][..sliding.row_len()];
                for some in pieces(columns.len(), together.min(columns.len())) {
                    let [first, last] = [some.start, some.end - 1].map(|at| columns.start + at);
                    let totals = &mut results[some.start * channels..some.end * channels];
                    for tap in across.taps_inside(last).start..across.taps_inside(first).end {
                        let under = across.under(first, tap);
                        let (totals, line) = (
                            &mut totals[(-under).max(0) as usize * step..],
                            &line[under.max(0) as usize * channels..],
                        );
                        let weights = weights.map(|all| {
                            &all[(tap_row * across.taps + tap) * channels..][..channels]
                        });
                        fold_tap(isa, totals, line, weights);
                    }
                }
            }
            results = &mut results[columns.len() * channels..];
        }
    }
}

/// Accumulates one tap into `totals`, until either slice ends. The `weights` repeat. Without weights it takes the
/// maximum.
#[inline]
fn fold_tap<T: Real>(isa: Isa, totals: &mut [T], image: &[T], weights: Option<&[T]>) {
    let Some(weights) = weights else {
        return totals
            .iter_mut()
            .zip(image)
            .for_each(|(best, &x)| *best = if beats(x, *best) { x } else { *best });
    };
    let whole = if PERIOD.is_multiple_of(weights.len()) {
        totals.len().min(image.len()) / PERIOD * PERIOD
    } else {
        0
    };
    if whole > 0 {
        let mut repeated = [T::default(); PERIOD];
        repeated.iter_mut().zip(weights.iter().cycle()).for_each(|(to, &weight)| *to = weight);
        vectorize_plainly!(
            isa,
            for (sums, image) in
                totals.as_chunks_mut::<PERIOD>().0.iter_mut().zip(image.as_chunks::<PERIOD>().0)
            {
                *sums = std::array::from_fn(
                    #[inline(always)]
                    |at| sums[at] + image[at] * repeated[at],
                );
            }
        );
    }
    totals[whole..]
        .iter_mut()
        .zip(&image[whole..])
        .zip(weights.iter().cycle())
        .for_each(|((sum, &x), &weight)| *sum += x * weight);
}

/// The distance in elements between the image rows under consecutive rows of taps. It is only meaningful if two rows of
/// taps can lie inside the image.
fn row_step<T>(sliding: &Sliding<T>) -> usize {
    sliding.tracks[0].dilation.min(sliding.tracks[0].extent) * sliding.row_len()
}

/// Whether a later element replaces the maximum so far. The first NaN wins.
#[inline(always)]
pub fn beats<T: Real>(later: T, best: T) -> bool {
    later > best || later.to_f64().is_nan() && !best.to_f64().is_nan()
}
