//! The transposed convolution. The elements that lie a stride apart meet the same taps, so each such
//! phase is a plain convolution with some of the weights, in reverse.

use super::{
    Sliding,
    dense::as_image,
    sweep::{Method, finish, sweep},
    weights::Taps,
};
use crate::{
    backends::cpu::{Cpu, memory::greatest_common_divisor, simd::Real},
    base::{Result, Track},
    memory::List,
    table::{Input, Output, Program},
};

/// Along one axis.
#[derive(Clone, Copy)]
struct Phase {
    start: usize,
    /// Over the transposed convolution's input. It may have no taps.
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

/// The tracks of `whole` are those of the convolution that this is the transpose of.
pub fn transposed<T: Real>(
    cpu: &Cpu,
    whole: Sliding<T>,
    weights: &Input,
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let [down, across] = whole.tracks;
    let along = |track: Track| {
        (0..track.stride.min(track.extent)).map(move |start| Phase::new(track, start))
    };
    let phases = || along(down).flat_map(|rows| along(across).map(move |columns| [rows, columns]));
    let is_single = [down.stride, across.stride] == [1, 1];
    let run = |phase: [Phase; 2], epilogue, output: &mut Output| {
        let sliding = Sliding { tracks: phase.map(|it| it.track), ..whole };
        let (first, steps) = (phase.map(|it| it.first_tap), phase.map(|it| it.tap_step));
        let method =
            Method::choose(cpu, &sliding, Taps { weights, is_transposed: true, first, steps })?;
        sweep(cpu, &sliding, &method, epilogue, output)
    };
    if is_single {
        return run([down, across].map(|track| Phase::new(track, 0)), epilogue, output);
    }

    // All are computed before any is written, so that a failure leaves the output as it was.
    let ([n, channels, ..], len) = (output.shape().dims::<4>()?, output.len());
    let shape =
        |[rows, columns]: [Phase; 2]| [n, channels, rows.track.positions, columns.track.positions];
    let mut buffer = cpu.buffer::<T>(len)?;
    let mut rest = buffer.as_mut_slice::<T>(len);
    for phase in phases() {
        let sums = next_part(&mut rest, shape(phase));
        match phase.iter().any(|it| it.track.taps == 0) {
            true => sums.fill(T::default()),
            false => as_image(sums, shape(phase), |sums| run(phase, None, sums))?,
        }
    }
    let mut rest = buffer.as_mut_slice::<T>(len);
    for phase @ [rows, columns] in phases() {
        let sums = next_part(&mut rest, shape(phase));
        let [_, _, height, width] = shape(phase);
        let extras = epilogue.iter().flat_map(|program| program.inputs);
        let extras: List<_> =
            extras.map(|it| it.picked(2, rows.start, down.stride, height)).collect();
        let extras: List<_> =
            extras.iter().map(|it| it.picked(3, columns.start, across.stride, width)).collect();
        let mut output = output.picked_mut(2, rows.start, down.stride, height);
        let output = output.picked_mut(3, columns.start, across.stride, width);
        let epilogue = epilogue.map(|program| Program { inputs: &extras, ..program });
        as_image(sums, shape(phase), |sums| finish(cpu, sums, epilogue, output))?;
    }
    Ok(())
}

fn next_part<'a, T>(rest: &mut &'a mut [T], shape: [usize; 4]) -> &'a mut [T] {
    rest.split_off_mut(..shape.iter().product()).expect("the phases make up the output")
}
