//! The weight gradient of a convolution, which sums over all pixels of the batch.
//!
//! The pixels are cut into parts whose number depends only on the shapes. A task computes one band of the gradient's
//! rows for one part. The parts are then added in order.

use std::ops::Range;

use super::{
    Sliding,
    dense::copy,
    depthwise_weights,
    patches::{self, SLACK},
    points::{POINTS, share},
    redo,
    windows::{self, Windows},
    winograd,
};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::Prefix,
        matmul::{
            Encoded, cost,
            narrow::{Left, MicroKernel},
            tile,
        },
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, convert, permuted, pieces},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::{DType, Encoding, Result},
    memory::{HostBuffer, List},
    table::Output,
};

const MAX_PARTS: usize = 64;
const MAX_BYTES: usize = 2 << 20;
/// The fewest pixels in a part.
const LEAST_PIXELS: usize = 1024;
/// The number of rows in a task, for Winograd's method and for bf16.
const BAND: usize = 128;
/// The most pixels, and the most weights of one output channel, in one float matrix product.
const DEPTH: usize = 192;
/// The most output channels in one float matrix product.
const WIDTH: usize = 256;
/// The most pixels, and the most weights of one output channel, in one bf16 matrix product.
const NARROW_DEPTH: usize = 256;
const NARROW_WIDTH: usize = 128;
/// The most Winograd tiles in one matrix product.
const WINOGRAD_TILES: usize = 48;
/// With fewer Winograd tiles, transforming the points back into taps takes longer than the method saves.
const LEAST_WINOGRAD_TILES: usize = 128;
const LANES: usize = 16;

pub fn run<T: Real>(cpu: &Cpu, sliding: &Sliding<T>, dy: &[T], output: &mut Output) -> Result<()> {
    let (isa, [outputs, each, height, width]) = (cpu.isa, output.shape().dims()?);
    let (pixels, channels, k) =
        (sliding.images() * sliding.pixels(), sliding.channels, sliding.k());
    let parts = Parts { cpu, pixels, cost: cost::<T>(pixels, outputs, k) };
    // `sums` has a row of outputs for each pair of an input channel and a tap. The rows go channel by channel if
    // `is_by_channel`, and otherwise tap by tap.
    let store = |sums: &mut [T], is_by_channel: bool, output: &mut Output| {
        let (shape, order) = match is_by_channel {
            true => ([each, height, width, outputs], [3, 0, 1, 2]),
            false => ([height, width, each, outputs], [3, 2, 0, 1]),
        };
        let sums = Output::over(sums, &shape)?;
        copy(cpu, &permuted(&sums, order), output.reborrow())
    };

    let tiles = sliding.images() * winograd::tiles(sliding).iter().product::<usize>();
    if winograd::suits(sliding) && outputs.is_multiple_of(LANES) && tiles >= LEAST_WINOGRAD_TILES {
        let band = BAND.min(channels);
        winograd::reserve::<T>(WINOGRAD_TILES, [band, outputs])?;
        Purpose::Sums.reserve::<T>(band * WINOGRAD_TILES)?;
        let points =
            parts.sum(tiles, [1, channels, BAND], POINTS * outputs, &|some, channels, sums| {
                of_points(isa, sliding, dy, [some, channels], sums)
            })?;
        let mut taps = cpu.buffer::<T>(output.len())?;
        let (points, taps) = (
            points.as_slice::<T>(POINTS * channels * outputs),
            taps.as_mut_slice::<T>(output.len()),
        );
        cpu.for_each_item(taps.chunks_mut(9 * outputs), output.len(), |channel, taps| {
            let first = channel - channel % band;
            let (start, step) = (
                (first * POINTS + channel - first) * outputs,
                band.min(channels - first) * outputs,
            );
            taps.fill(T::default());
            for (tap, sums) in taps.chunks_mut(outputs).enumerate() {
                for (point, share) in
                    (0..POINTS).map(|it| (it, share(it, tap))).filter(|it| it.1 != 0.0)
                {
                    add_scaled(isa, T::of(share), &points[start + point * step..], sums);
                }
            }
        });
        if !redo::spoils_weights(taps, sliding.image, dy) {
            return store(taps, true, output);
        }
    }

    if !sliding.arithmetic.is_narrow() {
        let has_windows = windows::suits(sliding);
        let depth = windows::pixels_at_once(sliding, windows::LEAST_PIXELS, DEPTH);
        Purpose::Operand.reserve::<T>(if has_windows {
            windows::room(sliding, depth)
        } else {
            depth * (DEPTH + SLACK)
        })?;
        Purpose::SecondOperand.reserve::<T>(depth * WIDTH)?;
        let mut sums = match isa
            .with_vectors_within(channels * size_of::<T>())
            .filter(|_| sliding.is_depthwise() && has_windows)
        {
            Some(isa) => {
                parts.sum(pixels, [1, 1, 1], output.len(), &|pixels, _, sums: &mut [T]| {
                    depthwise_weights::sum(isa, sliding, dy, pixels, depth, sums)
                })?
            }
            None => {
                let bands = k.div_ceil(DEPTH).max(if pixels < 2 * LEAST_PIXELS {
                    cpu.threads_for(parts.cost)
                } else {
                    1
                });
                let band = k.div_ceil(bands).next_multiple_of(tile::ROWS);
                parts.sum(pixels, [1, k, band], outputs, &|pixels, k_range, sums| {
                    of_patches(isa, sliding, dy, [pixels, k_range], depth, sums)
                })?
            }
        };
        return store(sums.as_mut_slice(output.len()), has_windows, output);
    }

    let padded = k.next_multiple_of(LANES);
    Purpose::Operand.reserve::<u32>(NARROW_DEPTH / 2 * NARROW_WIDTH)?;
    Purpose::SecondOperand.reserve::<T>(NARROW_DEPTH * (NARROW_WIDTH + SLACK + LANES))?;
    let rows = [sliding.groups, outputs / sliding.groups, BAND];
    let mut sums = parts.sum(pixels, rows, padded, &|pixels, outputs, sums| {
        of_narrow_patches(isa, sliding, dy, [pixels, outputs], sums)
    })?;
    let sums = sums.as_mut_slice::<T>(outputs * padded);
    (1..outputs).for_each(|row| sums.copy_within(row * padded..row * padded + k, row * k));
    let sums = Output::over(&mut sums[..output.len()], &[outputs, height, width, each])?;
    copy(cpu, &permuted(&sums, [0, 3, 1, 2]), output.reborrow())
}

struct Parts<'a> {
    cpu: &'a Cpu,
    pixels: usize,
    cost: usize,
}

/// A callback that takes a range of pixels or Winograd tiles and a range of rows, and sets the sums of those rows.
type WeightGradTask<'a, T> = &'a (dyn Fn(Range<usize>, Range<usize>, &mut [T]) + Sync);

impl Parts<'_> {
    /// Sums over `count` pixels or Winograd tiles. The result has `groups` groups of `rows` rows, each of `row_len`
    /// elements. A task takes `band` rows.
    fn sum<T: Real>(
        &self,
        count: usize,
        [groups, rows, band]: [usize; 3],
        row_len: usize,
        task: WeightGradTask<T>,
    ) -> Result<HostBuffer> {
        let len = groups * rows * row_len;
        let most = (self.pixels / LEAST_PIXELS).min(MAX_BYTES / size_of::<T>() / len);
        let parts = 1 << most.clamp(1, MAX_PARTS).ilog2();
        let mut buffer = self.cpu.buffer::<T>(parts * len)?;
        let all = buffer.as_mut_slice::<T>(parts * len);
        let tasks = all.chunks_mut(rows * row_len).enumerate().flat_map(|(index, sums)| {
            let (part, first) = (index / groups, index % groups * rows);
            let items = count * part / parts..count * (part + 1) / parts;
            let bands = pieces(rows, band).zip(sums.chunks_mut(band * row_len));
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

/// Computes a row of all outputs for each index in `k_range`: the transposed im2col patches times the upstream
/// gradient, `depth` pixels at a time.
fn of_patches<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [pixels, k_range]: [Range<usize>; 2],
    depth: usize,
    sums: &mut [T],
) {
    let (outputs, [channels, each]) =
        (sliding.outputs, [sliding.channels, sliding.outputs].map(|it| it / sliding.groups));
    let mut sums = GridMut::dense(sums, [k_range.len(), outputs]);
    let [mut left, mut right] = [Purpose::Operand, Purpose::SecondOperand].map(Scratch::new);
    for some in pieces(pixels.len(), depth) {
        let scale = [1.0, f64::from(some.start > 0)].map(T::of);
        let some = pixels.start + some.start..pixels.start + some.end;
        let mut multiply = |group: usize, patches: (&[T], [&tile::Offsets; 2])| {
            for columns in
                pieces(each, WIDTH).map(|it| group * each + it.start..group * each + it.end)
            {
                let (size, rest) =
                    ([some.len(), columns.len()], &dy[some.start * outputs + columns.start..]);
                let in_place = tile::Panels::strided(isa, rest, size, outputs)
                    .filter(|_| each <= tile::widest_panel::<T>());
                let b = in_place.unwrap_or_else(|| {
                    let k_block = Grid::dense(dy, [dy.len() / outputs, outputs])
                        .part([some.start, columns.start], size);
                    tile::Panels::pack(isa, sliding.arithmetic, k_block, right.get(depth * WIDTH))
                });
                tile::multiply_indirect(
                    isa,
                    scale,
                    &Prefix::NONE,
                    patches,
                    &b,
                    sums.columns(columns),
                    &mut Prefetcher::none(),
                );
            }
        };
        if windows::suits(sliding) {
            let windows = Windows::new(sliding, some.clone(), &mut left);
            let rows = windows.offsets_by_channel(sliding, k_range.clone());
            (0..sliding.groups).for_each(|group| {
                multiply(group, (windows.values_from(group * channels), [&rows, &windows.corners]))
            });
            continue;
        }
        let pitch = k_range.len() + SLACK;
        let [rows, corners] = [(k_range.len(), 1), (some.len(), pitch)]
            .map(|(len, step)| tile::Offsets::new((0..len).map(|at| at * step).collect()));
        for group in 0..sliding.groups {
            let band = left.get::<T>(some.len() * pitch);
            patches::gather(isa, sliding, group, [some.clone(), k_range.clone()], band);
            multiply(group, (band, [&rows, &corners]));
        }
    }
}

/// The bf16 path. Computes a row of weights for each of `outputs`, padded to whole vectors.
fn of_narrow_patches<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [pixels, outputs]: [Range<usize>; 2],
    sums: &mut [T],
) {
    const PACKED_WORDS: usize = NARROW_DEPTH / 2 * NARROW_WIDTH;
    let (group, height) = (outputs.start / (sliding.outputs / sliding.groups), outputs.len());
    let dy = Grid::dense(dy, [dy.len() / sliding.outputs, sliding.outputs]).columns(outputs);
    let mut sums = GridMut::dense(sums, [height, sliding.k().next_multiple_of(LANES)]);
    let [mut left, mut gathered, mut packed] =
        [Purpose::Narrow, Purpose::SecondOperand, Purpose::Operand].map(Scratch::new);
    let kernel = MicroKernel::best(isa, Encoding::BF16, DType::F32);
    for some in pieces(pixels.len(), NARROW_DEPTH) {
        let scale = [1.0, f32::from(some.start > 0)];
        let some = pixels.start + some.start..pixels.start + some.end;
        let left = Left::new(kernel, dy.rows(some.clone()).t(), &mut left);
        for k_range in pieces(sliding.k(), NARROW_WIDTH) {
            let pitch = (k_range.len().next_multiple_of(LANES) + SLACK) | LANES;
            let band = gathered.get::<T>(some.len() * pitch);
            patches::gather(isa, sliding, group, [some.clone(), k_range.clone()], band);
            let band = Grid::dense(band, [some.len(), pitch]).columns(0..k_range.len());
            let panels = Encoded::pack(isa, Encoding::BF16, band, packed.get(PACKED_WORDS));
            left.multiply(
                scale,
                &Prefix::NONE,
                panels,
                sums.columns(k_range),
                &mut Prefetcher::none(),
            );
        }
    }
}

/// The Winograd path. For each point, computes a row of outputs for each of `channels`.
fn of_points<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    dy: &[T],
    [tiles, channels]: [Range<usize>; 2],
    sums: &mut [T],
) {
    let (height, width) = (channels.len(), sliding.outputs);
    let [mut inputs, mut results, mut turned] =
        [Purpose::Operand, Purpose::SecondOperand, Purpose::Sums].map(Scratch::new);
    for some in pieces(tiles.len(), WINOGRAD_TILES) {
        let (scale, count) = ([1.0, f64::from(some.start > 0)].map(T::of), some.len());
        let some = tiles.start + some.start..tiles.start + some.end;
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
