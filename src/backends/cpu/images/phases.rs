//! Transposed convolution. Output elements that lie one stride apart use the same taps, and form a *phase*. Each phase
//! is a plain convolution with a subset of the weights, in reverse order.

use std::ops::Range;

use super::{
    Sliding,
    sweep::{Method, sweep},
    weights::Taps,
};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::Prefix,
        memory::{Purpose, Scratch, greatest_common_divisor},
        simd::{Real, vectorize_plainly},
    },
    base::{Result, Track},
    memory::List,
    table::{Input, Output, Program},
};

/// A phase along one axis.
#[derive(Clone, Copy)]
pub struct Phase {
    start: usize,
    /// How the phase's window slides over the transposed convolution's input. It may have no taps.
    track: Track,
    first_tap: usize,
    tap_step: isize,
}

impl Phase {
    fn new(of: Track, start: usize) -> Phase {
        let Track { stride, dilation, .. } = of;
        let period = stride / greatest_common_divisor(stride, dilation);
        let distance = |tap: usize| start as isize + of.padding - (tap * dilation) as isize;
        let last =
            (0..of.taps).rev().take(period).find(|&tap| distance(tap) % stride as isize == 0);
        let track = Track {
            extent: of.positions,
            positions: (of.extent - start).div_ceil(stride),
            taps: last.map_or(0, |last| last / period + 1),
            stride: 1,
            dilation: period * dilation / stride,
            padding: last.map_or(0, |last| -distance(last) / stride as isize),
        };
        Phase { start, track, first_tap: last.unwrap_or(0), tap_step: -(period as isize) }
    }
}

/// The phases that have taps. A block of the result takes some pixels from each phase, so the image is read once, and
/// the epilogue finds the sums in the cache.
pub struct Phases<'a, T> {
    pub all: List<([Phase; 2], Sliding<'a, T>, Method<'a, T>)>,
    strides: [usize; 2],
}

/// `whole.tracks` describes the forward convolution whose transpose is computed.
pub fn transposed<T: Real>(
    cpu: &Cpu,
    whole: Sliding<T>,
    weights: &Input,
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let ([down, across], strides) = (whole.tracks, whole.tracks.map(|it| it.stride));
    let along = |track: Track| {
        let all = (0..track.stride.min(track.extent)).map(move |start| Phase::new(track, start));
        all.filter(|it| it.track.taps > 0)
    };
    let (mut all, columns) = (List::new(), List::from_iter(along(across)));
    for phase in along(down).flat_map(|rows| columns.iter().map(move |&columns| [rows, columns])) {
        let sliding = Sliding { tracks: phase.map(|it| it.track), ..whole };
        let (first, steps) = (phase.map(|it| it.first_tap), phase.map(|it| it.tap_step));
        let taps = Taps { weights, is_transposed: true, first, steps };
        if strides == [1, 1] {
            return sweep(cpu, &sliding, &Method::choose(cpu, &sliding, taps)?, epilogue, output);
        }
        all.push((phase, sliding, Method::for_any_pixels(cpu, &sliding, taps)?));
    }
    let tracks = whole.tracks.map(|it| Track { extent: it.positions, positions: it.extent, ..it });
    sweep(
        cpu,
        &Sliding { tracks, ..whole },
        &Method::Phases(Phases { all, strides }),
        epilogue,
        output,
    )
}

impl<T: Real> Phases<'_, T> {
    /// The number of phases, with or without taps.
    pub fn count(&self, whole: &Sliding<T>) -> usize {
        self.strides
            .iter()
            .zip(whole.tracks)
            .map(|(&stride, track)| stride.min(track.positions))
            .product()
    }

    /// The most pixels that one phase can have among `pixels` consecutive pixels of the result.
    pub fn most_pixels(&self, whole: &Sliding<T>, pixels: usize) -> usize {
        let rows = pixels / whole.tracks[1].positions + 2;
        pixels.min(pixels / self.strides[1] + rows + 2)
    }

    /// `sums` has a row of these `outputs` for each pixel.
    pub fn sum(
        &self,
        cpu: &Cpu,
        whole: &Sliding<T>,
        [pixels, outputs]: [Range<usize>; 2],
        sums: &mut [T],
    ) {
        let ([height, width], len) = (whole.tracks.map(|it| it.positions), outputs.len());
        if self.all.len() < self.count(whole) {
            sums.fill(T::default());
        }
        let mut scratch = Scratch::new(Purpose::PartialSums);
        for ([rows, columns], sliding, method) in self.all.iter() {
            let own_before = |pixel: usize| {
                let [image, row, column] =
                    [pixel / width / height, pixel / width % height, pixel % width];
                let before =
                    |at: usize, start: usize, stride| at.saturating_sub(start).div_ceil(stride);
                let in_row = if row % self.strides[0] == rows.start {
                    before(column, columns.start, self.strides[1])
                } else {
                    0
                };
                image * sliding.pixels()
                    + before(row, rows.start, self.strides[0]) * columns.track.positions
                    + in_row
            };
            let own = own_before(pixels.start)..own_before(pixels.end);
            if own.is_empty() {
                continue;
            }
            let own_sums = scratch.get::<T>(own.len() * len);
            method.sum(cpu, sliding, [own.clone(), outputs.clone()], &Prefix::NONE, own_sums);
            let mut own_sums = own_sums.chunks_exact(len);
            vectorize_plainly!(
                cpu.isa,
                for (image, row, places) in sliding.runs(own.clone()) {
                    let first = (image * height + rows.start + row * self.strides[0]) * width
                        + columns.start;
                    for (place, from) in places.zip(&mut own_sums) {
                        let to =
                            &mut sums[(first + place * self.strides[1] - pixels.start) * len..];
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to = from);
                    }
                }
            );
        }
    }
}
