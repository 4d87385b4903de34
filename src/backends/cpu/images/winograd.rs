//! Winograd's F(2x2, 3x3): a square of 2x2 results takes 16 products for each pair of channels, not 36.
//!
//! The 4x4 pixels under a square and the 3x3 taps are each mixed into 16 points. Each point then is one
//! product over the channels, and the square is a mix of those. The mixes only add and halve.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Sliding, weights::Packed};
use crate::{
    backends::cpu::{
        matmul::tile,
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, pieces},
        simd::{Isa, Native, Real, Vector, vectorize},
    },
    base::Result,
};

pub const POINTS: usize = 16;
/// The squares whose points are kept at once.
pub const SQUARES: usize = 48;
/// A multiple of the lanes of every level.
const LANES: usize = 16;

/// How much of each tap goes into each point, along one axis.
const SHARES: [[f64; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

pub fn suits<T>(sliding: &Sliding<T>) -> bool {
    sliding
        .tracks
        .iter()
        .all(|it| (it.taps, it.stride, it.dilation) == (3, 1, 1) && it.positions > 1)
        && sliding.groups == 1
        && [sliding.channels, sliding.outputs].iter().all(|count| count.is_multiple_of(LANES))
}

/// The squares of an image, down and across.
pub fn squares<T>(sliding: &Sliding<T>) -> [usize; 2] {
    sliding.tracks.map(|track| track.positions.div_ceil(2))
}

/// The most pixels of a block, and what they are a multiple of: whole images, or else pairs of rows.
pub fn block<T>(sliding: &Sliding<T>) -> (usize, usize) {
    let [down, across] = squares(sliding);
    if down * across <= SQUARES * 5 / 4 {
        return ((SQUARES / (down * across)).max(1) * sliding.pixels(), sliding.pixels());
    }
    let unit = 2 * sliding.tracks[1].positions;
    ((SQUARES / across).max(1) * unit, unit)
}

/// The distance between the points of neighbouring squares, which keeps them in different cache sets.
pub fn pitch(channels: usize) -> usize {
    POINTS * channels + LANES
}

pub fn reserve<T>(sliding: &Sliding<T>, outputs: usize) -> Result<()> {
    Purpose::Operand.reserve::<T>(SQUARES * 5 / 4 * pitch(sliding.channels))?;
    Purpose::SecondOperand.reserve::<T>(SQUARES * 5 / 4 * pitch(outputs))
}

pub fn multiply<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    weights: &Packed<T>,
    [pixels, outputs]: [Range<usize>; 2],
    sums: &mut [T],
) {
    let ([down, across], channels, width) = (squares(sliding), sliding.channels, outputs.len());
    let squares_before = |pixel: usize| {
        let rows = (pixel % sliding.pixels() / sliding.tracks[1].positions).div_ceil(2);
        (pixel / sliding.pixels() * down + rows) * across
    };
    let (first, end) = (squares_before(pixels.start), squares_before(pixels.end));
    let (mut inputs, mut products) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let count = (end - first).div_ceil((end - first).div_ceil(SQUARES * 5 / 4));
    for some in pieces(end - first, count).map(|some| first + some.start..first + some.end) {
        let [input_size, product_size] = [channels, width].map(|it| [some.len(), pitch(it)]);
        let inputs = inputs.get::<T>(some.len() * pitch(channels));
        let products = products.get::<T>(some.len() * pitch(width));
        mix_pixels(isa, sliding, 0..channels, some.clone(), inputs);
        let (inputs, mut c) =
            (Grid::dense(inputs, input_size), GridMut::dense(products, product_size));
        for point in 0..POINTS {
            for terms in weights.slabs() {
                let a =
                    inputs.columns(point * channels + terms.start..point * channels + terms.end);
                let (b, scale) =
                    (weights.panels(point, &terms, &outputs), [1.0, f64::from(terms.start > 0)]);
                let c = c.columns(point * width..(point + 1) * width);
                tile::multiply(isa, scale.map(T::of), a, &b, c, &mut Prefetcher::none());
            }
        }
        unmix_products(isa, sliding, some, products, [pixels.start, width], sums);
    }
}

/// One point of the weights, for one channel.
#[inline(always)]
pub fn mix_taps<'a, T: Real>(point: usize, row_of: impl Fn(usize) -> &'a [T], mixed: &mut [T]) {
    mixed.fill(T::default());
    for (tap, share) in (0..9).map(|tap| (tap, share(point, tap))).filter(|it| it.1 != 0.0) {
        mixed.iter_mut().zip(row_of(tap)).for_each(|(sum, &weight)| *sum += weight * T::of(share));
    }
}

#[inline(always)]
pub fn share(point: usize, tap: usize) -> f64 {
    SHARES[point / 4][tap / 3] * SHARES[point % 4][tap % 3]
}

/// Each square's image, and the row and the column of its first position.
#[inline(always)]
fn corners<T>(sliding: &Sliding<T>, some: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
    let [down, across] = squares(sliding);
    let mut next = [some.start / across / down, some.start / across % down, some.start % across];
    some.map(move |_| {
        let [image, row, column] = next;
        next = match (column + 1 < across, row + 1 < down) {
            (true, _) => [image, row, column + 1],
            (false, true) => [image, row + 1, 0],
            (false, false) => [image + 1, 0, 0],
        };
        [image, 2 * row, 2 * column]
    })
}

/// Which pixel of the batch each position of a square is. Those past an odd extent are none.
#[inline(always)]
fn positions<T>(sliding: &Sliding<T>, [image, row, column]: [usize; 3]) -> [Option<usize>; 4] {
    let [height, width] = sliding.tracks.map(|track| track.positions);
    let (first, has_below, has_right) =
        ((image * height + row) * width + column, row + 1 < height, column + 1 < width);
    [
        Some(first),
        has_right.then_some(first + 1),
        has_below.then_some(first + width),
        (has_below && has_right).then_some(first + width + 1),
    ]
}

#[inline(always)]
fn load<S: Simd, V: Vector<S>>(simd: S, values: &[V::Element], at: usize) -> V {
    V::from_slice(simd, &values[at..at + V::LEN])
}

#[inline(always)]
fn of_pixels<S: Simd, V: Vector<S>>([a, b, c, d]: [V; 4]) -> [V; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
fn of_products<S: Simd, V: Vector<S>>([a, b, c, d]: [V; 4]) -> [V; 2] {
    [a + b + c, b - c - d]
}

/// The transpose of [`of_products`].
#[inline(always)]
fn of_results<S: Simd, V: Vector<S>>([a, b]: [V; 2]) -> [V; 4] {
    [a, a + b, a - b, -b]
}

/// The points of some channels of the pixels under some squares.
pub fn mix_pixels<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    channels: Range<usize>,
    some: Range<usize>,
    points: &mut [T],
) {
    vectorize!(isa, simd => mix_pixels_with::<_, T>(simd, sliding, channels, some, points))
}

#[inline(always)]
fn mix_pixels_with<S: Simd, T: Real>(
    simd: S,
    sliding: &Sliding<T>,
    channels: Range<usize>,
    some: Range<usize>,
    points: &mut [T],
) {
    let (columns, len, all) = (sliding.tracks[1], channels.len(), sliding.channels);
    let zero = Native::<S, T>::splat(simd, T::default());
    for ([image, row, column], points) in
        corners(sliding, some).zip(points.chunks_exact_mut(pitch(len)))
    {
        let starts: [_; 4] = std::array::from_fn(|tap| sliding.row_start(image, row, tap));
        let left = columns.under(column, 0);
        let is_inside = left >= 0 && left as usize + 4 <= columns.extent;
        macro_rules! mix {
            (|$row:ident, $column:ident, $at:ident| $pixel:expr) => {
                for $at in (0..len).step_by(Native::<S, T>::LEN) {
                    let mut rows = [[zero; 4]; 4];
                    for $row in 0..4 {
                        for $column in 0..4 {
                            rows[$row][$column] = $pixel;
                        }
                        rows[$row] = of_pixels(rows[$row]);
                    }
                    for column in 0..4 {
                        let mixed = of_pixels([
                            rows[0][column],
                            rows[1][column],
                            rows[2][column],
                            rows[3][column],
                        ]);
                        for row in 0..4 {
                            mixed[row].store_slice(
                                &mut points[(4 * row + column) * len + $at..]
                                    [..Native::<S, T>::LEN],
                            );
                        }
                    }
                }
            };
        }
        if let ([Some(a), Some(b), Some(c), Some(d)], true) = (starts, is_inside) {
            let line = |start: usize| {
                &sliding.image[start + left as usize * all + channels.start..][..3 * all + len]
            };
            let lines = [line(a), line(b), line(c), line(d)];
            mix!(|row, column, at| load(simd, lines[row], column * all + at));
        } else {
            mix!(|row, column, at| match (starts[row], (left + column as isize) as usize) {
                (Some(start), column) if column < columns.extent => {
                    load(simd, sliding.image, start + column * all + channels.start + at)
                }
                _ => zero,
            });
        }
    }
}

/// `sums` has rows of `width` channels, from pixel `first` on.
fn unmix_products<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    some: Range<usize>,
    points: &[T],
    [first, width]: [usize; 2],
    sums: &mut [T],
) {
    #[inline(always)]
    fn unmix<S: Simd, V: Vector<S>>(
        simd: S,
        points: &[V::Element],
        width: usize,
        at: usize,
    ) -> [V; 4] {
        let mut rows = [[V::splat(simd, Real::of(0.0)); 2]; 4];
        for (index, row) in rows.iter_mut().enumerate() {
            let start = 4 * index * width + at;
            *row = of_products([
                load(simd, points, start),
                load(simd, points, start + width),
                load(simd, points, start + 2 * width),
                load(simd, points, start + 3 * width),
            ]);
        }
        let left = of_products([rows[0][0], rows[1][0], rows[2][0], rows[3][0]]);
        let right = of_products([rows[0][1], rows[1][1], rows[2][1], rows[3][1]]);
        [left[0], right[0], left[1], right[1]]
    }
    vectorize!(isa, simd => for (corner, points) in corners(sliding, some).zip(points.chunks_exact(pitch(width))) {
        let (pixels, lanes) = (positions(sliding, corner), crate::backends::cpu::simd::lanes::<_, T>(simd));
        for at in (0..width).step_by(lanes) {
            let square = unmix::<_, Native<_, T>>(simd, points, width, at);
            for index in 0..4 {
                if let Some(pixel) = pixels[index] {
                    square[index].store_slice(&mut sums[(pixel - first) * width + at..][..lanes]);
                }
            }
        }
    })
}

/// The gradient of the products of some squares, from that of all results.
pub fn mix_results<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    some: Range<usize>,
    results: &[T],
    points: &mut [T],
) {
    #[inline(always)]
    fn mix<S: Simd, V: Vector<S>>(
        simd: S,
        results: &[V::Element],
        pixels: [Option<usize>; 4],
        width: usize,
        points: &mut [V::Element],
    ) {
        for at in (0..width).step_by(V::LEN) {
            let mut square = [V::splat(simd, Real::of(0.0)); 4];
            for index in 0..4 {
                if let Some(pixel) = pixels[index] {
                    square[index] = load(simd, results, pixel * width + at);
                }
            }
            let (upper, lower) =
                (of_results([square[0], square[1]]), of_results([square[2], square[3]]));
            for column in 0..4 {
                for (row, point) in
                    of_results([upper[column], lower[column]]).into_iter().enumerate()
                {
                    point.store_slice(&mut points[(4 * row + column) * width + at..][..V::LEN]);
                }
            }
        }
    }
    let width = sliding.outputs;
    vectorize!(isa, simd => for (corner, points) in corners(sliding, some).zip(points.chunks_exact_mut(pitch(width))) {
        mix::<_, Native<_, T>>(simd, results, positions(sliding, corner), width, points);
    })
}
