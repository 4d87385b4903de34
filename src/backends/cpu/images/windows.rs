//! Describes the windows of some output pixels as offsets into the image, so that the indirect micro-kernels can read
//! them without im2col.
//!
//! If a window reaches into the padding, the input rows under these pixels are first copied, together with their zero
//! padding.

use std::ops::Range;

use super::Sliding;
use crate::{
    backends::cpu::{matmul::tile::Offsets, memory::Scratch, simd::Real},
    base::Track,
    memory::List,
};

/// The fewest pixels that are processed together.
pub const LEAST_PIXELS: usize = 48;
/// A size of padded copy that fits any L2 cache. It affects the order of summation, so it is the same on all
/// processors.
const CACHED_BYTES: usize = 256 << 10;
const MOST_BYTES: usize = 2 << 20;

/// Whether the windows can be read through offsets. The padded copies must be small, and not much larger than the
/// im2col patches would be. A wide dilation makes them larger.
pub fn suits<T>(sliding: &Sliding<T>) -> bool {
    let patches = (4 * LEAST_PIXELS * sliding.pixel_len()).saturating_mul(sliding.taps());
    sliding.has_indirect_tiles
        && room(sliding, LEAST_PIXELS) <= patches.min(MOST_BYTES / size_of::<T>())
}

/// Halves `most` until the padded copy for that many pixels fits the cache, but does not go below `least`.
pub fn pixels_at_once<T>(sliding: &Sliding<T>, least: usize, mut most: usize) -> usize {
    while most / 2 >= least && room(sliding, most) > CACHED_BYTES / size_of::<T>() {
        most /= 2;
    }
    most
}

/// Returns the number of pixels in a block, from `least` to about `most`, and the unit that it is a multiple of. The
/// unit is a whole row if possible, since whole rows reuse more of the padded copy, and otherwise `strip`.
pub fn block<T>(sliding: &Sliding<T>, least: usize, most: usize, strip: usize) -> (usize, usize) {
    let ([down, across], most) = (sliding.tracks, most.max(least));
    let cached =
        CACHED_BYTES / size_of::<T>() / reach(&across, across.positions) / sliding.pixel_len();
    match (cached + down.stride).saturating_sub(reach(&down, 1)) / down.stride {
        rows if across.positions <= most && (rows > 0 || across.positions <= least) => {
            ((rows * across.positions).clamp(least, most), across.positions)
        }
        _ => (pixels_at_once(sliding, least, most), strip),
    }
}

/// The most elements in the padded copy for `pixels` consecutive pixels.
pub fn room<T>(sliding: &Sliding<T>, pixels: usize) -> usize {
    let [down, across] = sliding.tracks;
    if sliding.tracks.iter().all(|it| is_inside(it, &(0..it.positions))) {
        return 0;
    }
    let rows = pixels / across.positions + 2;
    let rectangles = rows.min(pixels / sliding.pixels() + 4);
    let height = (rows * down.stride)
        .saturating_add(rectangles.saturating_mul(reach(&down, 1).saturating_sub(down.stride)));
    height
        .saturating_mul(reach(&across, pixels.min(across.positions)))
        .saturating_mul(sliding.pixel_len())
}

/// The span of input from the first tap of the first position to the last tap of `count` consecutive positions.
fn reach(track: &Track, count: usize) -> usize {
    Track { positions: count, ..*track }.reach()
}

fn is_inside(track: &Track, positions: &Range<usize>) -> bool {
    track.under(positions.start, 0) >= 0
        && track.under(positions.end - 1, track.taps - 1) < track.extent as isize
}

/// A rectangle of output pixels within one image.
struct Rectangle {
    image: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

pub struct Windows<'a, T> {
    values: &'a [T],
    /// The offset of each pixel's first tap.
    pub corners: Offsets,
    /// The distances from a tap to the next down and across, and from a channel to the next.
    steps: [usize; 3],
}

impl<'a, T: Real> Windows<'a, T> {
    /// `scratch` must have the [`room`] for these pixels.
    pub fn new(sliding: &Sliding<'a, T>, pixels: Range<usize>, scratch: &'a mut Scratch) -> Self {
        let ([down, across], mut rectangles) = (sliding.tracks, List::<Rectangle>::new());
        for (image, row, columns) in sliding.runs(pixels.clone()) {
            match rectangles.last_mut() {
                Some(last) if (last.image, &last.columns) == (image, &columns) => {
                    last.rows.end += 1
                }
                _ => rectangles.push(Rectangle { image, rows: row..row + 1, columns }),
            }
        }
        let is_in_place = rectangles
            .iter()
            .all(|it| is_inside(&down, &it.rows) && is_inside(&across, &it.columns));
        let heights = || rectangles.iter().map(|it| reach(&down, it.rows.len()));
        let [height, width] = match is_in_place {
            true => [down.extent, across.extent],
            false => [
                heights().sum(),
                rectangles.iter().map(|it| reach(&across, it.columns.len())).fold(0, usize::max),
            ],
        };
        let (pixel_len, channel_step) =
            if sliding.is_planar { (1, height * width) } else { (sliding.pixel_len(), 1) };
        let (row_len, mut corners, mut top) =
            (width * pixel_len, List::with_capacity(pixels.len()), 0);
        for (it, height) in rectangles.iter().zip(heights()) {
            let first = match is_in_place {
                true => {
                    it.image * down.extent * sliding.row_len()
                        + down.under(it.rows.start, 0) as usize * row_len
                        + across.under(it.columns.start, 0) as usize * pixel_len
                }
                false => top * row_len,
            };
            for row in 0..it.rows.len() {
                let (first, step) =
                    (first + row * down.stride * row_len, across.stride * pixel_len);
                corners.extend((0..it.columns.len()).map(|column| first + column * step));
            }
            top += height;
        }
        let values = match is_in_place {
            true => sliding.image,
            false => {
                let copy = scratch.get::<T>(height * width * sliding.pixel_len());
                copy_padded(sliding, &rectangles, [height, width], copy);
                copy
            }
        };
        let steps = [down.dilation * row_len, across.dilation * pixel_len, channel_step];
        Windows { values, corners: Offsets::new(corners), steps }
    }

    /// The elements from this channel on, or from this word if the image holds words.
    pub fn values_from(&self, channel: usize) -> &'a [T] {
        &self.values[channel * self.steps[2]..]
    }

    /// The offsets for a range of one group's K, counted tap by tap, and within each tap through the channels or their
    /// words.
    pub fn offsets_by_tap(&self, sliding: &Sliding<T>, k_range: Range<usize>) -> Offsets {
        let [down, across] = sliding.tracks.map(|it| it.taps);
        offsets([down, across, sliding.pixel_len() / sliding.groups], self.steps, k_range)
    }

    /// The offset of each contiguous run of `len` elements along K, counted tap by tap. A run is one tap or a row of
    /// taps.
    pub fn run_starts(&self, sliding: &Sliding<T>, len: usize) -> Offsets {
        let [down, across] =
            [sliding.tracks[0].taps, sliding.tracks[1].taps * sliding.channels / len];
        offsets([down, across, 1], self.steps, 0..down * across)
    }

    /// The offsets for a range of one group's K, counted channel by channel, which is the order of the weights.
    pub fn offsets_by_channel(&self, sliding: &Sliding<T>, k_range: Range<usize>) -> Offsets {
        let ([down, across], [row, column, channel]) =
            (sliding.tracks.map(|it| it.taps), self.steps);
        offsets([sliding.channels / sliding.groups, down, across], [channel, row, column], k_range)
    }
}

/// The offsets of some elements of a strided array, in row-major order.
fn offsets([_, height, width]: [usize; 3], steps: [usize; 3], some: Range<usize>) -> Offsets {
    let mut all = List::with_capacity(some.len());
    let [mut plane, mut row, mut column] =
        [some.start / width / height, some.start / width % height, some.start % width];
    while all.len() < some.len() {
        let (first, end) =
            (plane * steps[0] + row * steps[1], width.min(column + some.len() - all.len()));
        all.extend((column..end).map(|column| first + column * steps[2]));
        [plane, row, column] =
            if row + 1 < height { [plane, row + 1, 0] } else { [plane + 1, 0, 0] };
    }
    Offsets::new(all)
}

/// Copies the input rows under all rectangles, with their padding, one below another. A channels-first image gets a
/// separate stack of rows for each channel.
fn copy_padded<T: Real>(
    sliding: &Sliding<T>,
    rectangles: &[Rectangle],
    [height, width]: [usize; 2],
    copy: &mut [T],
) {
    let ([down, across], pixel_len) =
        (sliding.tracks, if sliding.is_planar { 1 } else { sliding.pixel_len() });
    let (planes, row_len) = (sliding.pixel_len() / pixel_len, across.extent * pixel_len);
    for (plane, stack) in copy.chunks_exact_mut(height * width * pixel_len).enumerate() {
        let mut rows = stack.chunks_exact_mut(width * pixel_len);
        for it in rectangles {
            let (left, len) = (across.under(it.columns.start, 0), reach(&across, it.columns.len()));
            let image = &sliding.image[(it.image * planes + plane) * down.extent * row_len..]
                [..down.extent * row_len];
            for (under, to) in (down.under(it.rows.start, 0)..)
                .zip(rows.by_ref().take(reach(&down, it.rows.len())))
            {
                let is_inside = (0..down.extent as isize).contains(&under);
                let row =
                    if is_inside { &image[under as usize * row_len..][..row_len] } else { &[] };
                super::patches::copy_clipped(
                    row,
                    left * pixel_len as isize,
                    T::default(),
                    &mut to[..len * pixel_len],
                );
            }
        }
    }
}
