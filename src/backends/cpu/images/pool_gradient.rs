//! The gradient of max pooling, with vectors across the channels.
//!
//! The last vector may overlap the one before it. If the channels do not fill a vector, they are processed one by one.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Sliding, channelwise::beats};
use crate::backends::cpu::{
    math::maximum,
    simd::{Isa, Real, Vector, load, vectorize},
};
use crate::base::Track;

/// The bytes of the widest vector.
const VECTOR_BYTES: usize = 64;

/// The taps of one window that lie inside the image.
#[derive(Clone, Copy)]
struct Inside {
    /// How many there are, down and across.
    counts: [usize; 2],
    /// The offset of the first of these taps in the batch.
    start: usize,
    /// The distances to the next tap down and across.
    steps: [usize; 2],
}

impl Inside {
    #[inline(always)]
    fn at<T>(sliding: &Sliding<T>, [image, row, column]: [usize; 3]) -> Inside {
        let ([down, across], channels) = (sliding.tracks, sliding.channels);
        let (rows, columns) = (down.taps_inside(row), across.taps_inside(column));
        // If no tap lies inside, these offsets may wrap around, but then nothing is read.
        let top = (image * down.extent).wrapping_add_signed(down.under(row, rows.start));
        let pixel = top
            .wrapping_mul(across.extent)
            .wrapping_add_signed(across.under(column, columns.start));
        Inside {
            counts: [rows.len(), columns.len()],
            start: pixel.wrapping_mul(channels),
            steps: [down.dilation.wrapping_mul(sliding.row_len()), across.dilation * channels],
        }
    }

    /// Calls `visit` with the offset of `channel` under each tap.
    #[inline(always)]
    fn for_each(&self, channel: usize, mut visit: impl FnMut(usize)) {
        let mut start = self.start.wrapping_add(channel);
        for _ in 0..self.counts[0] {
            let mut at = start;
            for _ in 0..self.counts[1] {
                visit(at);
                at += self.steps[1];
            }
            start = start.wrapping_add(self.steps[0]);
        }
    }
}

/// Cuts `pixels` into stretches whose windows have the same taps inside the image, and visits each with its length.
#[inline(always)]
fn for_each_stretch<T>(
    sliding: &Sliding<T>,
    pixels: Range<usize>,
    mut visit: impl FnMut(Inside, usize),
) {
    let across = sliding.tracks[1];
    let whole = (across.extent as isize - across.under(0, across.taps - 1)).max(0) as usize;
    let whole = whole.div_ceil(across.stride);
    for (image, row, mut columns) in sliding.runs(pixels) {
        while !columns.is_empty() {
            let inside = Inside::at(sliding, [image, row, columns.start]);
            let len = if inside.counts[1] == across.taps {
                columns.end.min(whole) - columns.start
            } else {
                1
            };
            visit(inside, len);
            columns.start += len;
        }
    }
}

#[derive(Clone, Copy)]
struct Stretch<'a, T> {
    image: &'a [T],
    channels: usize,
    /// The distance in elements from one window to the next.
    step: usize,
    inside: Inside,
}

impl<T: Real> Stretch<'_, T> {
    /// Adds each output's gradient to the input element that was the maximum of its window. `dx` is the gradient of one
    /// image, and `image_start` is the index of that image's first element in the batch.
    ///
    /// `is_alone` says that each input element lies in exactly one window. `dx` is then overwritten, and need not start as zeros.
    #[inline(always)]
    fn route<S: Simd, V: SimdFloat<S, Element = T>>(
        self,
        simd: S,
        dy: &[T],
        dx: &mut [T],
        image_start: usize,
        is_alone: bool,
    ) {
        let Stretch { image, channels, step, inside } = self;
        let (lanes, zero) = (
            V::from_fn(
                simd,
                #[inline(always)]
                |lane| T::of(lane as f64),
            ),
            V::splat(simd, T::default()),
        );
        let is_new = lanes.simd_ge(zero.all((channels.wrapping_neg() % V::LEN) as f64));
        for (pixel, dy) in dy.chunks_exact(channels).enumerate() {
            for next in (0..channels).step_by(V::LEN) {
                let first = next.min(channels - V::LEN);
                let (mut left, mut greatest): (V, V) =
                    (load(simd, dy, first), zero.all(f64::NEG_INFINITY));
                if first < next && !is_alone {
                    left = is_new.select(left, zero);
                }
                let first = first + pixel * step;
                inside.for_each(
                    first,
                    #[inline(always)]
                    |at| greatest = maximum(greatest, load(simd, image, at)),
                );
                inside.for_each(
                    first,
                    #[inline(always)]
                    |at| {
                        let (x, dx): (V, _) =
                            (load(simd, image, at), &mut dx[at - image_start..][..V::LEN]);
                        let wins = x.simd_eq(greatest) | x.is_nan();
                        let so_far = if is_alone { zero } else { V::from_slice(simd, dx) };
                        (so_far + wins.select(left, zero)).store_slice(dx);
                        left = wins.select(zero, left);
                    },
                );
            }
        }
    }

    fn route_one_by_one(self, dy: &[T], dx: &mut [T], image_start: usize) {
        for (index, &dy) in dy.iter().enumerate() {
            let (first, mut winner) =
                (index / self.channels * self.step + index % self.channels, None);
            self.inside.for_each(first, |at| {
                winner = winner
                    .filter(|&best: &usize| !beats(self.image[at], self.image[best]))
                    .or(Some(at))
            });
            winner.into_iter().for_each(|at| dx[at - image_start] += dy);
        }
    }
}

/// Visits the stretches of `pixels`, each with its part of `dy`, the upstream gradient of the whole batch.
#[inline(always)]
fn with_upstream<T>(
    sliding: &Sliding<T>,
    pixels: Range<usize>,
    dy: &[T],
    mut visit: impl FnMut(Stretch<T>, &[T]),
) {
    let (image, channels, mut rest) =
        (sliding.image, sliding.channels, &dy[pixels.start * sliding.channels..]);
    for_each_stretch(sliding, pixels, |inside, len| {
        let stretch =
            Stretch { image, channels, step: sliding.tracks[1].stride * channels, inside };
        visit(stretch, rest.split_off(..len * channels).expect("there is a row for each pixel"))
    })
}

/// Sets one image of a max pooling's gradient, from the gradient `dy` of the whole batch's outputs.
pub fn route<T: Real>(isa: Isa, sliding: &Sliding<T>, image: usize, dy: &[T], dx: &mut [T]) {
    let (pixels, image_start) =
        (image * sliding.pixels()..(image + 1) * sliding.pixels(), image * dx.len());
    let is_narrow = size_of::<T>() * sliding.channels < VECTOR_BYTES;
    let tiles = |it: &Track| {
        (it.stride, it.dilation, it.padding) == (it.taps, 1, 0)
            && it.positions * it.taps >= it.extent
    };
    let is_tiled = sliding.tracks.iter().all(tiles);
    if is_narrow || !is_tiled {
        dx.fill(T::default());
    }
    with_upstream(sliding, pixels, dy, |stretch, dy| match is_narrow {
        true => stretch.route_one_by_one(dy, dx, image_start),
        false => {
            vectorize!(isa, simd, Long => stretch.route::<_, Long<_, T>>(simd, dy, dx, image_start, is_tiled))
        }
    })
}
