//! Winograd's F(2x2, 3x3): a tile of 2x2 outputs takes 16 multiplications for each pair of channels, rather than 36.
//!
//! The 4x4 input pixels under a tile and the 3x3 taps are each transformed ("mixed") into 16 points. Each point is then
//! one matrix product over the channels, and the output transform turns the 16 products into the tile. The transforms
//! only add, subtract and halve. `redo` recomputes any result that they have made inaccurate.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    Sliding,
    points::{LANES, POINTS},
    redo,
    weights::{Packed, Taps},
};
use crate::{
    backends::cpu::{
        matmul::tile,
        memory::{Grid, GridMut, Purpose, Scratch, pieces, second_level_bytes},
        simd::{Isa, Native, Real, Vector, load, vectorize},
    },
    base::Result,
};

/// About how many tiles a block has.
const BLOCK: usize = 100;

/// On a tiny image, transforming the weights would take longer than the multiplications that it saves.
pub fn suits<T>(sliding: &Sliding<T>) -> bool {
    sliding
        .tracks
        .iter()
        .all(|it| (it.taps, it.stride, it.dilation) == (3, 1, 1) && it.positions > 4)
        && !sliding.arithmetic.is_narrow()
        && sliding.groups == 1
        && sliding.channels.is_multiple_of(LANES)
        && sliding.outputs >= LANES
}

/// The number of tiles in an image, down and across.
pub fn tiles<T>(sliding: &Sliding<T>) -> [usize; 2] {
    sliding.tracks.map(|track| track.positions.div_ceil(2))
}

/// How many tiles are transformed at once. If the weights stay in the L2 cache, the tiles' points must fit there too.
/// Otherwise each fetch of the weights should serve many tiles.
pub fn at_once<T>(sliding: &Sliding<T>) -> usize {
    let weights = POINTS * sliding.channels * sliding.outputs * size_of::<T>();
    if weights <= second_level_bytes() / 2 { 4 * tile::ROWS } else { 10 * tile::ROWS }
}

/// The most pixels in a block, and the unit that they are a multiple of: whole images if possible, and otherwise pairs
/// of rows.
pub fn block<T>(sliding: &Sliding<T>) -> (usize, usize) {
    let ([down, across], most) = (tiles(sliding), BLOCK);
    if down * across <= most {
        return (most / (down * across) * sliding.pixels(), sliding.pixels());
    }
    let unit = 2 * sliding.tracks[1].positions;
    ((most / across).max(1) * unit, unit)
}

/// The distance between the points of neighbouring tiles. Its padding keeps them in different cache sets.
pub fn pitch(channels: usize) -> usize {
    POINTS * channels + LANES
}

/// Reserves the scratch for `tiles` tiles with these numbers of input and output channels.
pub fn reserve<T>(tiles: usize, [channels, outputs]: [usize; 2]) -> Result<()> {
    Purpose::PartialSums.reserve::<T>(channels)?;
    Purpose::Operand.reserve::<T>(tiles * pitch(channels))?;
    Purpose::SecondOperand.reserve::<T>(tiles * pitch(outputs))
}

/// Each row of `sums` is padded to a multiple of [`LANES`].
pub fn multiply<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    (weights, taps): (&Packed<T>, &Taps),
    [pixels, outputs]: [Range<usize>; 2],
    sums: &mut [T],
) {
    let ([down, across], channels) = (tiles(sliding), sliding.channels);
    let width = outputs.len().next_multiple_of(LANES);
    let padded = outputs.start..outputs.start + width;
    let tiles_before = |pixel: usize| {
        let rows = (pixel % sliding.pixels() / sliding.tracks[1].positions).div_ceil(2);
        (pixel / sliding.pixels() * down + rows) * across
    };
    let (first, end) = (tiles_before(pixels.start), tiles_before(pixels.end));
    let (mut inputs, mut products) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    let count = (end - first)
        .div_ceil((end - first).div_ceil(at_once(sliding)))
        .next_multiple_of(tile::ROWS);
    for some in pieces(end - first, count).map(|some| first + some.start..first + some.end) {
        let [input_size, product_size] = [channels, width].map(|it| [some.len(), pitch(it)]);
        let inputs = inputs.get::<T>(some.len() * pitch(channels));
        let products = products.get::<T>(some.len() * pitch(width));
        mix_pixels(isa, sliding, 0..channels, some.clone(), inputs);
        let (inputs, mut c) =
            (Grid::dense(inputs, input_size), GridMut::dense(products, product_size));
        for point in 0..POINTS {
            for k_range in weights.k_blocks() {
                let a = inputs
                    .columns(point * channels + k_range.start..point * channels + k_range.end);
                let (b, scale) =
                    (weights.panels(point, &k_range, &padded), [1.0, f64::from(k_range.start > 0)]);
                let c = c.columns(point * width..(point + 1) * width);
                let mut ahead = weights.after(some.len(), point, &k_range, &padded);
                tile::multiply(isa, scale.map(T::of), a, &b, c, &mut ahead);
            }
        }
        unmix_products(isa, (sliding, taps), some, products, (pixels.start, &outputs), sums);
    }
}

/// Each tile's image, and the row and the column of its top left output.
#[inline(always)]
fn corners<T>(sliding: &Sliding<T>, some: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
    let [down, across] = tiles(sliding);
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

/// The pixel index of each of a tile's four outputs, minus `skipped`. Outputs beyond an odd height or width are `None`.
#[inline(always)]
fn positions<T>(
    sliding: &Sliding<T>,
    [image, row, column]: [usize; 3],
    skipped: usize,
) -> [Option<usize>; 4] {
    let [height, width] = [sliding.tracks[0].positions, sliding.tracks[1].positions];
    let (first, has_below, has_right) =
        ((image * height + row) * width + column - skipped, row + 1 < height, column + 1 < width);
    [
        Some(first),
        has_right.then_some(first + 1),
        has_below.then_some(first + width),
        (has_below && has_right).then_some(first + width + 1),
    ]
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

/// Channels are processed in packets, so that one bounds check serves several vectors.
type Packet<T> = [T; LANES];

/// The input transform: computes the 16 points of `channels` for each tile in `some`.
pub fn mix_pixels<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    channels: Range<usize>,
    some: Range<usize>,
    points: &mut [T],
) {
    #[inline(always)]
    fn mix<S: Simd, V: Vector<S>>(
        simd: S,
        pixels: &[&[Packet<V::Element>]; 16],
        points: &mut [Packet<V::Element>],
    ) {
        let len = points.len() / POINTS;
        for packet in 0..len {
            for at in (0..LANES).step_by(V::LEN) {
                macro_rules! row {
                    ($($pixel:literal)*) => { of_pixels::<S, V>([$(load(simd, &pixels[$pixel][packet], at)),*]) };
                }
                macro_rules! store {
                    ($first:literal, $left:ident $sign:tt $right:ident) => {
                        for column in 0..4 {
                            let point = &mut points[($first + column) * len + packet];
                            ($left[column] $sign $right[column]).store_slice(&mut point[at..][..V::LEN]);
                        }
                    };
                }
                // This is `of_pixels` down the columns, in an order that keeps within 16 registers.
                let (b, c) = (row!(4 5 6 7), row!(8 9 10 11));
                store!(4, b + c);
                store!(8, c - b);
                let a = row!(0 1 2 3);
                store!(0, a - c);
                let d = row!(12 13 14 15);
                store!(12, b - d);
            }
        }
    }
    let mut scratch = Scratch::new(Purpose::PartialSums);
    let padding = scratch.get::<Packet<T>>(channels.len() / LANES);
    padding.as_flattened_mut().fill(T::default());
    let (columns, len, padding) = (sliding.tracks[1], padding.len(), &*padding);
    let (image, each) = (sliding.image[channels.start..].as_chunks().0, sliding.channels / LANES);
    let tiles = corners(sliding, some).zip(points.chunks_exact_mut(pitch(channels.len())));
    vectorize!(isa, simd => for ([number, row, column], points) in tiles {
        let (mut pixels, left) = ([padding; 16], columns.under(column, 0));
        for down in 0..4 {
            let Some(start) = sliding.row_start(number, row, down) else { continue };
            for across in 0..4 {
                let under = (left + across as isize) as usize;
                if under < columns.extent {
                    pixels[4 * down + across] = &image[start / LANES + under * each..][..len];
                }
            }
        }
        mix::<_, Native<_, T>>(simd, &pixels, &mut points.as_chunks_mut().0[..POINTS * len]);
    })
}

/// The output transform. `sums` has a row of `outputs` for each pixel from `first` on.
fn unmix_products<T: Real>(
    isa: Isa,
    (sliding, taps): (&Sliding<T>, &Taps),
    some: Range<usize>,
    points: &[T],
    (first, outputs): (usize, &Range<usize>),
    sums: &mut [T],
) {
    /// Stores NaN for each result that cannot be trusted, and returns whether all results can be trusted.
    #[inline(always)]
    fn unmix<S: Simd, V: Vector<S>>(
        simd: S,
        points: &[Packet<V::Element>],
        pixels: [Option<usize>; 4],
        sums: &mut [Packet<V::Element>],
    ) -> bool {
        let (len, mut are_trusted) = (points.len() / POINTS, V::Mask::splat(simd, true));
        for packet in 0..len {
            for at in (0..LANES).step_by(V::LEN) {
                macro_rules! row {
                    ($($point:literal)*) => { [$(load::<S, V>(simd, &points[$point * len + packet], at)),*] };
                }
                let [a, b, c, d] =
                    [row!(0 1 2 3), row!(4 5 6 7), row!(8 9 10 11), row!(12 13 14 15)];
                // The magnitudes of the products that may cancel. The four corner points are left out, since each holds
                // only terms of its own result.
                let centre = (b[1].abs() + b[2].abs()) + (c[1].abs() + c[2].abs());
                let down = [centre + (a[1].abs() + a[2].abs()), centre + (d[1].abs() + d[2].abs())];
                let across = [b[0].abs() + c[0].abs(), b[3].abs() + c[3].abs()];
                let [a, b, c, d] = [of_products(a), of_products(b), of_products(c), of_products(d)];
                let sides =
                    [of_products([a[0], b[0], c[0], d[0]]), of_products([a[1], b[1], c[1], d[1]])];
                for index in 0..4 {
                    if let Some(pixel) = pixels[index] {
                        let (sum, size) =
                            (sides[index % 2][index / 2], down[index / 2] + across[index % 2]);
                        let is_trusted = sum.abs().simd_ge(size * sum.all(redo::LEAST_SHARE))
                            & sum.abs().simd_lt(sum.all(f64::INFINITY));
                        are_trusted &= is_trusted;
                        is_trusted
                            .select(sum, sum.all(f64::NAN))
                            .store_slice(&mut sums[pixel * len + packet][at..][..V::LEN]);
                    }
                }
            }
        }
        are_trusted.all_true()
    }
    let width = outputs.len().next_multiple_of(LANES);
    let tiles = corners(sliding, some).zip(points.chunks_exact(pitch(width)));
    vectorize!(isa, simd => for (corner @ [image, row, column], points) in tiles {
        let pixels = positions(sliding, corner, first);
        if !unmix::<_, Native<_, T>>(simd, points[..POINTS * width].as_chunks().0, pixels, sums.as_chunks_mut().0) {
            for (index, pixel) in pixels.into_iter().enumerate().filter_map(|(index, it)| Some((index, it?))) {
                let position = [image, row + index / 2, column + index % 2];
                redo::replace_nans(sliding, taps, position, outputs.start, &mut sums[pixel * width..][..outputs.len()]);
            }
        }
    })
}

/// The backward pass of the output transform: computes the gradient of the 16 products of each tile in `some`, from
/// `results`, the upstream gradient of the whole batch.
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
        results: &[Packet<V::Element>],
        pixels: [Option<usize>; 4],
        points: &mut [Packet<V::Element>],
    ) {
        let len = points.len() / POINTS;
        for packet in 0..len {
            for at in (0..LANES).step_by(V::LEN) {
                let mut tile = [V::splat(simd, Real::of(0.0)); 4];
                for index in 0..4 {
                    if let Some(pixel) = pixels[index] {
                        tile[index] = load(simd, &results[pixel * len + packet], at);
                    }
                }
                let (upper, lower) =
                    (of_results([tile[0], tile[1]]), of_results([tile[2], tile[3]]));
                for column in 0..4 {
                    let mixed = of_results([upper[column], lower[column]]);
                    for row in 0..4 {
                        mixed[row].store_slice(
                            &mut points[(4 * row + column) * len + packet][at..][..V::LEN],
                        );
                    }
                }
            }
        }
    }
    let (width, results) = (sliding.outputs, results.as_chunks().0);
    vectorize!(isa, simd => for (corner, points) in corners(sliding, some).zip(points.chunks_exact_mut(pitch(width))) {
        mix::<_, Native<_, T>>(simd, results, positions(sliding, corner, 0), points[..POINTS * width].as_chunks_mut().0);
    })
}
