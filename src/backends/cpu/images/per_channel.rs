//! Windows over each channel by itself, with vectors across the channels.
//!
//! A last vector reads on into the next pixel, and those lanes are never stored.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Sliding;
use crate::backends::cpu::{
    math::maximum,
    simd::{Isa, Real, Vector, vectorize},
};

/// So many neighbours share each load of the weights, and keep the arithmetic busy.
const PIXELS: usize = 4;

/// The taps that lie inside at one position.
struct Inside {
    rows: Range<usize>,
    columns: Range<usize>,
    /// Where the first of them lies in the batch, then the distances to the next down and across.
    start: usize,
    steps: [usize; 2],
    taps_across: usize,
}

impl Inside {
    #[inline(always)]
    fn at<T>(sliding: &Sliding<T>, [image, row, column]: [usize; 3]) -> Inside {
        let [down, across] = sliding.tracks;
        let (rows, columns) = (down.taps_inside(row), across.taps_inside(column));
        // Where no tap lies inside, nothing is read.
        let top = (image * down.extent).wrapping_add_signed(down.under(row, rows.start));
        let pixel = top
            .wrapping_mul(across.extent)
            .wrapping_add_signed(across.under(column, columns.start));
        let steps =
            [down.dilation.wrapping_mul(sliding.row_len()), across.dilation * sliding.channels];
        Inside {
            rows,
            columns,
            start: pixel.wrapping_mul(sliding.channels),
            steps,
            taps_across: across.taps,
        }
    }

    /// Visits each tap's number, and where it lies.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        let mut start = self.start;
        for row in self.rows.clone() {
            let mut at = start;
            for column in self.columns.clone() {
                visit(row * self.taps_across + column, at);
                at += self.steps[1];
            }
            start = start.wrapping_add(self.steps[0]);
        }
    }
}

/// The depthwise convolution of some pixels.
pub fn weigh<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    weights: &[T],
    pixels: Range<usize>,
    sums: &mut [T],
) {
    vectorize!(isa, simd, Long => fold::<_, T, Long<_, T>, true>(simd, sliding, weights, pixels, sums))
}

pub fn greatest<T: Real>(isa: Isa, sliding: &Sliding<T>, pixels: Range<usize>, sums: &mut [T]) {
    vectorize!(isa, simd, Long => fold::<_, T, Long<_, T>, false>(simd, sliding, &[], pixels, sums))
}

#[inline(always)]
fn fold<S: Simd, T: Real, V: SimdFloat<S, Element = T>, const WEIGHS: bool>(
    simd: S,
    sliding: &Sliding<T>,
    weights: &[T],
    pixels: Range<usize>,
    mut sums: &mut [T],
) {
    let across = sliding.tracks[1];
    for (image, row, mut columns) in sliding.runs(pixels) {
        while !columns.is_empty() {
            let inside = Inside::at(sliding, [image, row, columns.start]);
            let has_company = columns.len() >= PIXELS
                && across.taps_inside(columns.start + PIXELS - 1) == inside.columns;
            let count = if has_company { PIXELS } else { 1 };
            let own = sums
                .split_off_mut(..count * sliding.channels)
                .expect("there is a row for each pixel");
            match has_company {
                true => {
                    fold_pixels::<S, T, V, WEIGHS, PIXELS>(simd, sliding, weights, &inside, own)
                }
                false => fold_pixels::<S, T, V, WEIGHS, 1>(simd, sliding, weights, &inside, own),
            }
            columns.start += count;
        }
    }
}

#[inline(always)]
fn fold_pixels<
    S: Simd,
    T: Real,
    V: SimdFloat<S, Element = T>,
    const WEIGHS: bool,
    const N: usize,
>(
    simd: S,
    sliding: &Sliding<T>,
    weights: &[T],
    inside: &Inside,
    sums: &mut [T],
) {
    let (channels, step) = (sliding.channels, sliding.tracks[1].stride * sliding.channels);
    for first in (0..channels).step_by(V::LEN) {
        let mut totals = [V::splat(simd, T::of(if WEIGHS { 0.0 } else { f64::NEG_INFINITY })); N];
        inside.for_each(
            #[inline(always)]
            |tap, at| {
                let weight = if WEIGHS {
                    V::from_start(simd, &weights[tap * channels + first..])
                } else {
                    totals[0]
                };
                let values = &sliding.image[at + first..];
                for (pixel, total) in totals.iter_mut().enumerate() {
                    let x = V::from_start(simd, &values[pixel * step..]);
                    *total = if WEIGHS { x.mul_add(weight, *total) } else { maximum(*total, x) };
                }
            },
        );
        for (pixel, total) in totals.into_iter().enumerate() {
            total.store_at_start(&mut sums[pixel * channels + first..(pixel + 1) * channels]);
        }
    }
}

/// Sets one image of a max pooling's gradient, from that of all its results.
pub fn route<T: Real>(isa: Isa, sliding: &Sliding<T>, image: usize, dy: &[T], dx: &mut [T]) {
    #[inline(always)]
    fn of_pixel<S: Simd, V: Vector<S>>(
        simd: S,
        x: &[V::Element],
        inside: &Inside,
        dy: &[V::Element],
        dx: &mut [V::Element],
        skipped: usize,
    ) {
        for first in (0..dy.len()).step_by(V::LEN) {
            let mut left = V::from_start(simd, &dy[first..]);
            let (zero, mut greatest) = (left.all(0.0), left.all(f64::NEG_INFINITY));
            inside.for_each(
                #[inline(always)]
                |_, at| greatest = maximum(greatest, V::from_start(simd, &x[at + first..])),
            );
            inside.for_each(
                #[inline(always)]
                |_, at| {
                    let (x, dx) =
                        (V::from_start(simd, &x[at + first..]), &mut dx[at + first - skipped..]);
                    let wins = x.simd_eq(greatest) | x.is_nan();
                    (V::from_start(simd, dx) + wins.select(left, zero)).store_at_start(dx);
                    left = wins.select(zero, left);
                },
            );
        }
    }
    let (pixels, skipped) =
        (image * sliding.pixels()..(image + 1) * sliding.pixels(), image * dx.len());
    let mut dy = dy[pixels.start * sliding.channels..].chunks_exact(sliding.channels);
    dx.fill(T::default());
    vectorize!(isa, simd, Long => for (_, row, columns) in sliding.runs(pixels) {
        for (column, dy) in columns.zip(&mut dy) {
            of_pixel::<_, Long<_, T>>(simd, sliding.image, &Inside::at(sliding, [image, row, column]), dy, dx, skipped);
        }
    })
}

/// Adds what some pixels give to the weights of a depthwise convolution.
pub fn add_weight_sums<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    pixels: Range<usize>,
    dy: &[T],
    sums: &mut [T],
) {
    #[inline(always)]
    fn of_run<S: Simd, V: Vector<S>>(
        simd: S,
        [x, dy]: [&[V::Element]; 2],
        step: usize,
        sums: &mut [V::Element],
    ) {
        let channels = sums.len();
        for first in (0..channels).step_by(V::LEN) {
            let mut total = V::splat(simd, Real::of(0.0));
            for (pixel, at) in (first..dy.len()).step_by(channels).enumerate() {
                total = V::from_start(simd, &x[pixel * step + first..])
                    .mul_add(V::from_start(simd, &dy[at..]), total);
            }
            (V::from_start(simd, &sums[first..]) + total).store_at_start(&mut sums[first..]);
        }
    }
    let (across, channels, mut pixel) = (sliding.tracks[1], sliding.channels, pixels.start);
    vectorize!(isa, simd, Long => for (image, row, columns) in sliding.runs(pixels) {
        for (tap, sums) in sums.chunks_exact_mut(channels).enumerate() {
            let is_inside = |&column: &usize| (0..across.extent as isize).contains(&across.under(column, tap % across.taps));
            let ends = columns.clone().find(is_inside).zip(columns.clone().rfind(is_inside));
            if let Some((start, (first, last))) = sliding.row_start(image, row, tap / across.taps).zip(ends) {
                let x = &sliding.image[start + across.under(first, tap % across.taps) as usize * channels..];
                let dy = &dy[(pixel + first - columns.start) * channels..][..(last + 1 - first) * channels];
                of_run::<_, Long<_, T>>(simd, [x, dy], across.stride * channels, sums);
            }
        }
        pixel += columns.len();
    })
}
