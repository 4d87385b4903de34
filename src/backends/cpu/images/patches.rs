//! The general convolution, as a matrix product with im2col patches. The left operand has a row for each output pixel,
//! which holds all inputs under the window. Indirect micro-kernels read those rows in place, through `windows`. For the
//! other micro-kernels, a few rows at a time are gathered in the L1 cache.

use std::ops::Range;

use half::bf16;

use super::{
    Sliding,
    weights::Packed,
    windows::{self, Windows},
};
use crate::{
    backends::cpu::{
        epilogue::Prefix,
        matmul::tile,
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, pieces},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::Result,
};

/// The bytes of patches that are gathered at once.
const BAND_BYTES: usize = 16 << 10;

/// A short run is copied as a fixed `SLACK` elements, which takes only a few moves. So each row of patches needs this
/// much room after its end.
pub const SLACK: usize = 32;

/// Reserves the scratch for blocks of `pixels` pixels.
pub fn reserve<T: Real>(sliding: &Sliding<T>, pixels: usize) -> Result<()> {
    match windows::suits(sliding) {
        true => Purpose::Operand.reserve::<T>(windows::room(sliding, pixels)),
        false => Purpose::Operand.reserve::<u8>(3 * BAND_BYTES),
    }
}

/// `outputs` is either a part of one group or a number of whole groups. The last K block also prefetches the memory
/// `beside` bytes from the sums: see `Prefetcher::beside`.
pub fn multiply<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    weights: &Packed<T>,
    [pixels, outputs]: [Range<usize>; 2],
    prefix: &Prefix,
    mut sums: GridMut,
    beside: isize,
) {
    let each = sliding.outputs / sliding.groups;
    // For each group: its index, its range of outputs within the group, and their columns in `sums`.
    let groups = pieces(outputs.len(), each).map(|columns| {
        let first = outputs.start + columns.start;
        (first / each, first % each..first % each + columns.len(), columns)
    });
    if !windows::suits(sliding) || in_place(sliding).is_some() {
        return groups.for_each(|(group, own, columns)| {
            multiply_dense(
                isa,
                sliding,
                (weights, group),
                [pixels.clone(), own],
                &prefix.at([0, columns.start]),
                sums.columns(columns),
                beside,
            )
        });
    }
    let mut scratch = Scratch::new(Purpose::Operand);
    let windows = Windows::new(sliding, pixels.clone(), &mut scratch);
    for k_range in weights.k_blocks() {
        let (scale, offsets) = (
            [1.0, f64::from(k_range.start > 0)].map(T::of),
            windows.offsets_by_tap(
                sliding,
                k_range.start / sliding.packing..k_range.end / sliding.packing,
            ),
        );
        for (group, own, columns) in groups.clone() {
            let patches = (
                windows.values_from(group * sliding.pixel_len() / sliding.groups),
                [&windows.corners, &offsets],
            );
            let ahead = &mut match sliding.arithmetic.is_narrow() {
                true => Prefetcher::none(),
                false => weights.after(pixels.len(), group, &k_range, &own),
            };
            tile::multiply_indirect(
                isa,
                scale,
                &prefix.only_if(k_range.end == sliding.k()).at([0, columns.start]),
                patches,
                &weights.panels(group, &k_range, &own),
                sums.columns(columns),
                ahead,
            );
        }
    }
}

/// Computes one group's sums from patches with dense rows.
fn multiply_dense<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    (weights, group): (&Packed<T>, usize),
    [pixels, outputs]: [Range<usize>; 2],
    prefix: &Prefix,
    mut sums: GridMut,
    beside: isize,
) {
    let mut scratch = Scratch::new(Purpose::Operand);
    for k_range in weights.k_blocks() {
        let panels = weights.panels(group, &k_range, &outputs);
        let scale = [1.0, f64::from(k_range.start > 0)].map(T::of);
        let ahead = &mut weights.after(pixels.len(), group, &k_range, &outputs);
        ahead.beside = if k_range.end == sliding.k() { beside } else { 0 };
        // With int8 images, the prefix must wait until the images' scales have been applied.
        let prefix = prefix.only_if(k_range.end == sliding.k() && sliding.scales.is_empty());
        if let Some(all) = in_place(sliding) {
            let corner = [pixels.start, group * sliding.k() + k_range.start];
            tile::multiply_then(
                isa,
                scale,
                prefix,
                all.part(corner, [pixels.len(), k_range.len()]),
                &panels,
                sums.reborrow(),
                ahead,
            );
            continue;
        }
        let elements = k_range.start / sliding.packing..k_range.end / sliding.packing;
        let pitch = (elements.len() + SLACK).next_multiple_of(16);
        let strip = panels.strip_height(isa);
        let height =
            (BAND_BYTES / size_of::<T>() / pitch).max(2 * tile::ROWS).max(strip) / strip * strip;
        for rows in pieces(pixels.len(), height) {
            let band = scratch.get::<T>(rows.len() * pitch);
            gather(
                isa,
                sliding,
                group,
                [pixels.start + rows.start..pixels.start + rows.end, elements.clone()],
                band,
            );
            let band = as_matrix(sliding, band, [rows.len(), pitch]).columns(0..k_range.len());
            tile::multiply_then(
                isa,
                scale,
                &prefix.at([rows.start, 0]),
                band,
                &panels,
                sums.rows(rows),
                ahead,
            );
        }
    }
    if !sliding.scales.is_empty() {
        vectorize_plainly!(
            isa,
            for (row, pixel) in pixels.clone().enumerate() {
                let scale = T::of(sliding.scales[pixel / sliding.pixels()].into());
                sums.row::<T>(row).iter_mut().for_each(|sum| *sum *= scale);
            }
        );
        prefix.apply::<T>(isa, sums);
    }
}

/// Views elements of the image as a matrix of the floats, bf16 or int8 values that they hold.
fn as_matrix<'a, T: Real>(
    sliding: &Sliding<T>,
    elements: &'a [T],
    [rows, len]: [usize; 2],
) -> Grid<'a> {
    let size = [rows, len * sliding.packing];
    match sliding.packing {
        1 => Grid::dense(elements, size),
        2 => Grid::dense::<bf16>(bytemuck::cast_slice(elements), size),
        _ => Grid::dense::<i8>(bytemuck::cast_slice(elements), size),
    }
}

/// The image itself as the matrix of patches, if each patch is exactly one pixel (a plain 1x1 convolution).
fn in_place<'a, T: Real>(sliding: &Sliding<'a, T>) -> Option<Grid<'a>> {
    let is_plain = sliding
        .tracks
        .iter()
        .all(|it| (it.taps, it.stride, it.padding, it.positions) == (1, 1, 0, it.extent));
    let len = sliding.pixel_len();
    (is_plain && !sliding.is_planar)
        .then(|| as_matrix(sliding, sliding.image, [sliding.image.len() / len, len]))
}

/// im2col: fills `band` with a row for each pixel. K goes tap by tap, and within each tap through the group's channels.
/// `k_range` counts elements of the image, which may be words of bf16 or int8.
pub fn gather<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    group: usize,
    [pixels, k_range]: [Range<usize>; 2],
    band: &mut [T],
) {
    let (columns, channels, pitch) =
        (sliding.tracks[1], sliding.pixel_len(), band.len() / pixels.len());
    // The taps whose channels follow each other in memory make one run.
    let joined = if columns.dilation == 1 && sliding.groups == 1 { columns.taps } else { 1 };
    let (each, row_len) = (channels / sliding.groups, sliding.row_len() as isize);
    let (run_len, step, runs) =
        (joined * each, (columns.stride * channels) as isize, sliding.runs(pixels));
    let padding = sliding.exact_padding.unwrap_or_default();
    for run in k_range.start / run_len..k_range.end.div_ceil(run_len) {
        let ([down, across], first) = (
            [run * joined / columns.taps, run * joined % columns.taps],
            k_range.start.max(run * run_len),
        );
        let (at, len) = (first - k_range.start, k_range.end.min((run + 1) * run_len) - first);
        let (within, mut rest) = ((group * each + first - run * run_len) as isize, &mut *band);
        for (image, row, places) in runs.clone() {
            let patches =
                rest.split_off_mut(..places.len() * pitch).expect("there is a row for each pixel");
            // A row outside the image is all padding.
            let (line, row_len) = sliding
                .row_start(image, row, down)
                .map_or((&[][..], 0), |start| (&sliding.image[start..], row_len));
            let from = columns.under(places.start, across) * channels as isize + within;
            vectorize_plainly!(
                isa,
                copy_runs(line, [from, step, row_len], padding, patches, [at, len, pitch])
            );
        }
    }
}

/// Copies one run of `len` elements to each patch. The runs lie `step` apart in the image row at the start of `line`.
#[inline(always)]
fn copy_runs<T: Real>(
    line: &[T],
    [mut from, step, row_len]: [isize; 3],
    padding: T,
    patches: &mut [T],
    [mut at, len, pitch]: [usize; 3],
) {
    while at < patches.len() {
        if from >= 0 && from + len as isize <= row_len {
            copy_run(&line[from as usize..], &mut patches[at..], len);
        } else {
            copy_clipped(&line[..row_len as usize], from, padding, &mut patches[at..at + len]);
        }
        (from, at) = (from + step, at + pitch);
    }
}

/// May overwrite the slack after `len`.
#[inline(always)]
fn copy_run<T: Real>(from: &[T], to: &mut [T], len: usize) {
    match from.first_chunk::<SLACK>() {
        Some(from) if len <= 8 => to[..8].copy_from_slice(&from[..8]),
        Some(from) if len <= SLACK => to[..SLACK].copy_from_slice(from),
        _ => to[..len].copy_from_slice(&from[..len]),
    }
}

/// Fills `to` from `row`, starting at index `from`. Positions outside the row get `padding`.
#[inline(never)]
pub fn copy_clipped<T: Real>(row: &[T], from: isize, padding: T, to: &mut [T]) {
    let [start, end] = [from, from + to.len() as isize].map(|at| at.clamp(0, row.len() as isize));
    if to.len() <= 8 {
        return (from..)
            .zip(to)
            .for_each(|(at, to)| *to = row.get(at as usize).copied().unwrap_or(padding));
    }
    let (before, rest) = to.split_at_mut((start - from).clamp(0, to.len() as isize) as usize);
    let (inside, after) = rest.split_at_mut((end - start) as usize);
    before.fill(padding);
    inside.copy_from_slice(&row[start as usize..end as usize]);
    after.fill(padding);
}
