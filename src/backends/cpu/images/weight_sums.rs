//! The gradient of a convolution's weights: sums over all pixels of the batch.
//!
//! The pixels are cut into parts whose number follows from the shapes alone. A task sums one band of
//! the rows of one part, and then the parts are added in their order.

use std::ops::Range;

use super::{
    Sliding,
    dense::copy,
    patches::{self, SLACK},
    per_channel,
    points::{POINTS, share},
    redo, winograd,
};
use crate::{
    backends::cpu::{
        Cpu,
        matmul::{
            Encoded, cost,
            narrow::{Left, MicroKernel},
            tile,
        },
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, clear, convert, permuted, pieces},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::{DType, Encoding, Result},
    memory::{HostBuffer, List},
    table::Output,
};

const MAX_PARTS: usize = 64;
const MAX_BYTES: usize = 2 << 20;
/// The pixels of a part, at least.
const LEAST_PIXELS: usize = 1024;
/// The rows of a band, the pixels of one product, and the terms of the patches in it.
const BAND: usize = 128;
const DEPTH: usize = 192;
const WIDTH: usize = 96;
/// The pixels and the terms of one product in bf16.
const NARROW_DEPTH: usize = 256;
const NARROW_WIDTH: usize = 128;
/// The squares of one product of Winograd's.
const SQUARES: usize = 48;
const LANES: usize = 16;

pub fn run<T: Real>(cpu: &Cpu, sliding: &Sliding<T>, dy: &[T], output: &mut Output) -> Result<()> {
    let (isa, [outputs, each, height, width]) = (cpu.isa, output.shape().dims()?);
    let (pixels, channels, terms) =
        (sliding.images() * sliding.pixels(), sliding.channels, sliding.terms());
    let parts = Parts { cpu, pixels, cost: cost::<T>(pixels, outputs, terms) };
    let by_taps = |values: &mut [T], output: &mut Output| {
        let values = Output::over(values, &[height, width, each, outputs])?;
        copy(cpu, &permuted(&values, [3, 2, 0, 1]), output.reborrow())
    };

    if sliding.is_depthwise() {
        let mut sums = parts.sum(pixels, [1, 1], output.len(), &|pixels, _, sums: &mut [T]| {
            sums.fill(T::default());
            per_channel::add_weight_sums(isa, sliding, pixels, dy, sums)
        })?;
        return by_taps(sums.as_mut_slice(output.len()), output);
    }
    if winograd::suits(sliding) && sliding.outputs.is_multiple_of(super::points::LANES) {
        let band = BAND.min(channels);
        winograd::reserve::<T>(SQUARES, [band, outputs])?;
        Purpose::Sums.reserve::<T>(band * SQUARES)?;
        let squares = sliding.images() * winograd::squares(sliding).iter().product::<usize>();
        let points =
            parts.sum(squares, [1, channels], POINTS * outputs, &|some, channels, sums| {
                of_points(isa, sliding, dy, [some, channels], sums)
            })?;
        let mut taps = cpu.buffer::<T>(output.len())?;
        let (points, taps) = (
            points.as_slice::<T>(POINTS * channels * outputs),
            taps.as_mut_slice::<T>(output.len()),
        );
        cpu.for_each_item(taps.chunks_mut(channels * outputs), output.len(), |tap, sums| {
            sums.fill(T::default());
            for (points, sums) in
                points.chunks(POINTS * band * outputs).zip(sums.chunks_mut(band * outputs))
            {
                for (point, values) in points.chunks(sums.len()).enumerate() {
                    let share = share(point, tap);
                    if share != 0.0 {
                        add_scaled(isa, T::of(share), values, sums);
                    }
                }
            }
        });
        if !redo::spoils_weights(taps, sliding.image, dy) {
            return by_taps(taps, output);
        }
    }

    let padded = terms.next_multiple_of(LANES);
    Purpose::Operand.reserve::<T>(BAND * (DEPTH + LANES))?;
    Purpose::Sums.reserve::<T>(WIDTH * BAND)?;
    Purpose::SecondOperand.reserve::<T>(NARROW_DEPTH * (NARROW_WIDTH + SLACK + LANES))?;
    let rows = [sliding.groups, outputs / sliding.groups];
    let mut sums = parts.sum(pixels, rows, padded, &|pixels, outputs, sums| match sliding
        .arithmetic
        .is_narrow()
    {
        true => of_narrow_patches(isa, sliding, dy, [pixels, outputs], sums),
        false => of_patches(isa, sliding, dy, [pixels, outputs], sums),
    })?;
    let sums = sums.as_mut_slice::<T>(outputs * padded);
    (1..outputs).for_each(|row| sums.copy_within(row * padded..row * padded + terms, row * terms));
    let sums = Output::over(&mut sums[..output.len()], &[outputs, height, width, each])?;
    copy(cpu, &permuted(&sums, [0, 3, 1, 2]), output.reborrow())
}

struct Parts<'a> {
    cpu: &'a Cpu,
    pixels: usize,
    cost: usize,
}

/// Sets the sums of some rows, over some pixels or squares.
type Task<'a, T> = &'a (dyn Fn(Range<usize>, Range<usize>, &mut [T]) + Sync);

impl Parts<'_> {
    /// Sums over `count` items, for so many groups of so many rows of `row_len`.
    fn sum<T: Real>(
        &self,
        count: usize,
        [groups, rows]: [usize; 2],
        row_len: usize,
        task: Task<T>,
    ) -> Result<HostBuffer> {
        let len = groups * rows * row_len;
        let most = (self.pixels / LEAST_PIXELS).min(MAX_BYTES / size_of::<T>() / len);
        let parts = 1 << most.clamp(1, MAX_PARTS).ilog2();
        let mut buffer = self.cpu.buffer::<T>(parts * len)?;
        let all = buffer.as_mut_slice::<T>(parts * len);
        let tasks = all.chunks_mut(rows * row_len).enumerate().flat_map(|(index, sums)| {
            let (part, first) = (index / groups, index % groups * rows);
            let items = count * part / parts..count * (part + 1) / parts;
            let bands = pieces(rows, BAND).zip(sums.chunks_mut(BAND * row_len));
            bands.map(move |(band, sums)| {
                (items.clone(), first + band.start..first + band.end, sums)
            })
        });
        let tasks = tasks.collect::<List<_>>().into_iter();
        self.cpu.for_each_item(tasks, self.cost, |_, (items, rows, sums)| task(items, rows, sums));
        let (totals, others) = all.split_at_mut(len);
        others.chunks(len).for_each(|part| add_scaled(self.cpu.isa, T::of(1.0), part, totals));
        Ok(buffer)
    }
}

fn add_scaled<T: Real>(isa: Isa, factor: T, values: &[T], sums: &mut [T]) {
    vectorize_plainly!(
        isa,
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += value * factor)
    )
}

/// A row for each output, with its terms padded to whole vectors.
fn of_patches<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [pixels, outputs]: [Range<usize>; 2],
    sums: &mut [T],
) {
    let (group, height) = (outputs.start / (sliding.outputs / sliding.groups), outputs.len());
    let dy = Grid::dense(dy, [dy.len() / sliding.outputs, sliding.outputs]).columns(outputs);
    let mut sums = GridMut::dense(sums, [height, sliding.terms().next_multiple_of(LANES)]);
    let (mut left, mut right) =
        (Scratch::new(Purpose::Operand), Scratch::new(Purpose::SecondOperand));
    // The left factor must be transposed, so that is the smaller of the two.
    if sliding.terms() < height.min(WIDTH) && tile::has_whole_vectors::<T>(isa, dy) {
        let (terms, mut scratch) = (sliding.terms(), Scratch::new(Purpose::Sums));
        let mut turned = GridMut::dense(scratch.get::<T>(terms * height), [terms, height]);
        for some in pieces(pixels.len(), DEPTH) {
            let (scale, whole) =
                ([1.0, f64::from(some.start > 0)].map(T::of), terms.next_multiple_of(8));
            let (some, pitch) = (pixels.start + some.start..pixels.start + some.end, whole + SLACK);
            let band = right.get::<T>(some.len() * pitch);
            patches::gather(isa, sliding, group, [some.clone(), 0..terms], band);
            let mut a = GridMut::dense(left.get::<T>(whole * some.len()), [whole, some.len()]);
            convert(
                isa,
                Grid::dense(band, [some.len(), pitch]).columns(0..whole).t(),
                a.reborrow(),
            );
            let b = tile::Panels::in_place(isa, dy.rows(some));
            tile::multiply(
                isa,
                scale,
                a.view().rows(0..terms),
                &b,
                turned.reborrow(),
                &mut Prefetcher::none(),
            );
        }
        clear(sums.reborrow());
        return convert(isa, turned.view().t(), sums.columns(0..terms));
    }
    for some in pieces(pixels.len(), DEPTH) {
        let scale = [1.0, f64::from(some.start > 0)].map(T::of);
        let some = pixels.start + some.start..pixels.start + some.end;
        let mut a =
            GridMut::dense(left.get::<T>(height * (DEPTH + LANES)), [height, DEPTH + LANES]);
        convert(isa, dy.rows(some.clone()).t(), a.columns(0..some.len()));
        for terms in pieces(sliding.terms(), WIDTH) {
            // The lanes past the last term hold anything, and their sums are dropped.
            let whole = terms.len().next_multiple_of(LANES);
            let pitch = (whole + SLACK) | LANES;
            let band = right.get::<T>(some.len() * pitch);
            patches::gather(isa, sliding, group, [some.clone(), terms.clone()], band);
            let b = tile::Panels::in_place(
                isa,
                Grid::dense(band, [some.len(), pitch]).columns(0..whole),
            );
            let c = sums.columns(terms.start..terms.start + whole);
            tile::multiply(
                isa,
                scale,
                a.view().columns(0..some.len()),
                &b,
                c,
                &mut Prefetcher::none(),
            );
        }
    }
}

/// As [`of_patches`], in bf16.
fn of_narrow_patches<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [pixels, outputs]: [Range<usize>; 2],
    sums: &mut [T],
) {
    const PACKED_WORDS: usize = NARROW_DEPTH / 2 * NARROW_WIDTH;
    const { assert!(PACKED_WORDS <= BAND * (DEPTH + LANES)) };
    let (group, height) = (outputs.start / (sliding.outputs / sliding.groups), outputs.len());
    let dy = Grid::dense(dy, [dy.len() / sliding.outputs, sliding.outputs]).columns(outputs);
    let mut sums = GridMut::dense(sums, [height, sliding.terms().next_multiple_of(LANES)]);
    let [mut left, mut gathered, mut packed] =
        [Purpose::Narrow, Purpose::SecondOperand, Purpose::Operand].map(Scratch::new);
    let kernel = MicroKernel::best(isa, Encoding::BF16, DType::F32);
    for some in pieces(pixels.len(), NARROW_DEPTH) {
        let scale = [1.0, f32::from(some.start > 0)];
        let some = pixels.start + some.start..pixels.start + some.end;
        let left = Left::new(kernel, dy.rows(some.clone()).t(), &mut left);
        for terms in pieces(sliding.terms(), NARROW_WIDTH) {
            let pitch = (terms.len().next_multiple_of(LANES) + SLACK) | LANES;
            let band = gathered.get::<T>(some.len() * pitch);
            patches::gather(isa, sliding, group, [some.clone(), terms.clone()], band);
            let band = Grid::dense(band, [some.len(), pitch]).columns(0..terms.len());
            let panels = Encoded::pack(isa, Encoding::BF16, band, packed.get(PACKED_WORDS));
            left.multiply(scale, panels, sums.columns(terms), &mut Prefetcher::none());
        }
    }
}

/// For each point, a row of outputs for each channel.
fn of_points<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [squares, channels]: [Range<usize>; 2],
    sums: &mut [T],
) {
    let (height, width) = (channels.len(), sliding.outputs);
    let [mut inputs, mut results, mut turned] =
        [Purpose::Operand, Purpose::SecondOperand, Purpose::Sums].map(Scratch::new);
    for some in pieces(squares.len(), SQUARES) {
        let (scale, count) = ([1.0, f64::from(some.start > 0)].map(T::of), some.len());
        let some = squares.start + some.start..squares.start + some.end;
        let [input_pitch, result_pitch] = [height, width].map(winograd::pitch);
        let (inputs, results) =
            (inputs.get::<T>(count * input_pitch), results.get::<T>(count * result_pitch));
        winograd::mix_pixels(isa, sliding, channels.clone(), some.clone(), inputs);
        winograd::mix_results(isa, sliding, some, dy, results);
        let (inputs, results) = (
            Grid::dense(inputs, [count, input_pitch]),
            Grid::dense(results, [count, result_pitch]),
        );
        let mut a = GridMut::dense(turned.get::<T>(height * count), [height, count]);
        for (point, sums) in sums.chunks_mut(height * width).enumerate() {
            convert(isa, inputs.columns(point * height..(point + 1) * height).t(), a.reborrow());
            let b =
                tile::Panels::in_place(isa, results.columns(point * width..(point + 1) * width));
            tile::multiply(
                isa,
                scale,
                a.view(),
                &b,
                GridMut::dense(sums, [height, width]),
                &mut Prefetcher::none(),
            );
        }
    }
}
