//! The general convolution: a product whose left factor has a row for each pixel, with all that lies
//! under the window. Indirect tiles read those rows through `windows`. For other tiles, a few rows at a
//! time are gathered in the first-level cache.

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

/// A short run is copied as so many elements, which takes a few moves. So each row of patches needs
/// this much room after its end.
pub const SLACK: usize = 32;

/// For blocks of this many pixels.
pub fn reserve<T: Real>(sliding: &Sliding<T>, pixels: usize) -> Result<()> {
    match windows::suits(sliding) {
        true => Purpose::Operand.reserve::<T>(windows::room(sliding, pixels)),
        false => Purpose::Operand.reserve::<u8>(3 * BAND_BYTES),
    }
}

/// The `outputs` are some of one group, or whole groups. The last slab also fetches what lies `beside` the sums:
/// see `Prefetcher::beside`.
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
    // Each group, its own outputs, and their columns among the sums.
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
    for terms in weights.slabs() {
        let (scale, offsets) = (
            [1.0, f64::from(terms.start > 0)].map(T::of),
            windows
                .terms_by_tap(sliding, terms.start / sliding.packing..terms.end / sliding.packing),
        );
        for (group, own, columns) in groups.clone() {
            let patches = (
                windows.values_from(group * sliding.pixel_len() / sliding.groups),
                [&windows.corners, &offsets],
            );
            let ahead = &mut match sliding.arithmetic.is_narrow() {
                true => Prefetcher::none(),
                false => weights.after(pixels.len(), group, &terms, &own),
            };
            tile::multiply_indirect(
                isa,
                scale,
                &prefix.only_if(terms.end == sliding.terms()).at([0, columns.start]),
                patches,
                &weights.panels(group, &terms, &own),
                sums.columns(columns),
                ahead,
            );
        }
    }
}

/// One group's sums, from patches with dense rows.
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
    for terms in weights.slabs() {
        let panels = weights.panels(group, &terms, &outputs);
        let scale = [1.0, f64::from(terms.start > 0)].map(T::of);
        let ahead = &mut weights.after(pixels.len(), group, &terms, &outputs);
        ahead.beside = if terms.end == sliding.terms() { beside } else { 0 };
        // Images of bytes get their scales first.
        let prefix = prefix.only_if(terms.end == sliding.terms() && sliding.scales.is_empty());
        if let Some(all) = in_place(sliding) {
            let corner = [pixels.start, group * sliding.terms() + terms.start];
            tile::multiply_then(
                isa,
                scale,
                prefix,
                all.part(corner, [pixels.len(), terms.len()]),
                &panels,
                sums.reborrow(),
                ahead,
            );
            continue;
        }
        let elements = terms.start / sliding.packing..terms.end / sliding.packing;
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
            let band = as_terms(sliding, band, [rows.len(), pitch]).columns(0..terms.len());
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

/// Elements of the image, as a matrix of the terms that they hold.
fn as_terms<'a, T: Real>(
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

/// The image itself, where each patch is one of its pixels.
fn in_place<'a, T: Real>(sliding: &Sliding<'a, T>) -> Option<Grid<'a>> {
    let is_plain = sliding
        .tracks
        .iter()
        .all(|it| (it.taps, it.stride, it.padding, it.positions) == (1, 1, 0, it.extent));
    let len = sliding.pixel_len();
    (is_plain && !sliding.is_planar)
        .then(|| as_terms(sliding, sliding.image, [sliding.image.len() / len, len]))
}

/// Fills `band` with a row for each pixel. The terms go tap by tap, and within each through the group's channels.
/// They count the elements of the image, which may be words.
pub fn gather<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    group: usize,
    [pixels, terms]: [Range<usize>; 2],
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
    for run in terms.start / run_len..terms.end.div_ceil(run_len) {
        let ([down, across], first) = (
            [run * joined / columns.taps, run * joined % columns.taps],
            terms.start.max(run * run_len),
        );
        let (at, len) = (first - terms.start, terms.end.min((run + 1) * run_len) - first);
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

/// Copies runs of `len` that lie `step` apart in a row, which `line` starts with, to each patch.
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

/// What lies outside the row is padding.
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
