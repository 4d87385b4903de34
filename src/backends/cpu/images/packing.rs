//! Packs the weights of a convolution into panels, in one pass over them.
//!
//! A task fills one panel. It transposes a few channels at a time in the L1 cache, which gives a row of outputs for
//! each tap, and then moves each row to its place in a K block.

use std::ops::Range;

use super::{Sliding, points, weights::Taps};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, ThreadScratch, convert, pieces, round_to_bf16},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::{PANEL, Result},
    memory::{HostBuffer, List},
};

/// About how many rows are transposed at once.
const ROWS: usize = 128;

/// The layout of packed weights. There is one matrix for each group, or for each Winograd point. Each matrix is cut
/// into K blocks, and each K block into panels of output channels.
#[derive(Clone, Copy)]
pub struct Panels {
    pub is_winograd: bool,
    pub k: usize,
    /// The depth of a K block.
    pub depth: usize,
    /// The number of output channels in a panel.
    pub width: usize,
    pub padded_columns: usize,
}

impl Panels {
    /// Packs the weights into `len` values: floats, or words of two bf16 if the arithmetic is bf16.
    pub fn pack<T: Real>(
        self,
        cpu: &Cpu,
        sliding: &Sliding<T>,
        taps: Taps,
        len: usize,
    ) -> Result<HostBuffer> {
        let Panels { is_winograd, k, depth, width, padded_columns } = self;
        let [channels, outputs] =
            [sliding.channels, sliding.outputs].map(|count| count / sliding.groups);
        let (per_word, panels, k_blocks) =
            (sliding.arithmetic.values_in_word(), padded_columns / width, k.div_ceil(depth));
        let mut buffer = cpu.buffer::<T>(len)?;
        // There is one task for each panel of each group. It gets that panel's slice of every K block, of every
        // Winograd point.
        let mut tasks: List<List<&mut [T]>> =
            (0..sliding.groups * panels).map(|_| List::new()).collect();
        for (matrix, values) in
            buffer.as_mut_slice::<T>(len).chunks_mut(k / per_word * padded_columns).enumerate()
        {
            for k_block in values.chunks_mut(depth / per_word * padded_columns) {
                let first = if is_winograd { 0 } else { matrix * panels };
                tasks[first..]
                    .iter_mut()
                    .zip(k_block.chunks_mut(k_block.len() / panels))
                    .for_each(|(task, part)| task.push(part));
            }
        }
        let (count, row_len) = (
            (ROWS / sliding.taps()).max(1).next_multiple_of(16).min(channels),
            sliding.taps() * width,
        );
        let scratch = ThreadScratch::reserve::<T>(cpu, count.saturating_mul(row_len), tasks.len())?;
        cpu.for_each_item(tasks.into_iter(), len, |index, mut parts| {
            let (group, first) = (index / panels, outputs.min(index % panels * width));
            let own = first..outputs.min(first + width);
            scratch.with(|rows: &mut [T]| {
                if own.len() < width {
                    rows.fill(T::default());
                }
                for some in pieces(channels, count) {
                    let rows = &mut rows[..some.len() * row_len];
                    transpose(cpu.isa, sliding, taps, group, [some.clone(), own.clone()], rows);
                    let each = some.zip(rows.chunks_exact(row_len));
                    if is_winograd {
                        vectorize_plainly!(
                            cpu.isa,
                            for (channel, taps) in each.clone() {
                                let (k_block, at) = (channel / depth, channel % depth * width);
                                points::mix_taps(
                                    taps,
                                    parts[k_block..]
                                        .iter_mut()
                                        .step_by(k_blocks)
                                        .map(|part| &mut part[at..][..width]),
                                );
                            }
                        );
                        continue;
                    }
                    vectorize_plainly!(
                        cpu.isa,
                        for (channel, taps) in each.clone().step_by(per_word) {
                            for (tap, row) in taps.chunks_exact(width).enumerate() {
                                let k_index = tap * channels + channel;
                                let (part, at) = (&mut *parts[k_index / depth], k_index % depth);
                                match per_word {
                                    1 => copy_row(row, &mut part[at * width..][..width]),
                                    _ => pair_rows(
                                        [
                                            row,
                                            &rows[(channel % count + 1) * row_len + tap * width..]
                                                [..width],
                                        ],
                                        part,
                                        at / 2,
                                    ),
                                }
                            }
                        }
                    );
                }
            })
        });
        Ok(buffer)
    }
}

/// `rows` has a row for each of a group's `channels` and each tap. Sets the start of each row to the weights of
/// `outputs`.
fn transpose<T: Real>(
    isa: Isa,
    sliding: &Sliding<T>,
    taps: Taps,
    group: usize,
    [channels, outputs]: [Range<usize>; 2],
    rows: &mut [T],
) {
    let (count, width) = (sliding.taps(), rows.len() / channels.len() / sliding.taps());
    let skipped = group * taps.weights.shape()[0] / sliding.groups;
    if let Some(all) = taps.weights.as_slice::<T>().filter(|_| !taps.is_transposed) {
        let all = Grid::dense(all, [sliding.outputs, sliding.k()]);
        let part = all.part(
            [skipped + outputs.start, channels.start * count],
            [outputs.len(), channels.len() * count],
        );
        return convert(
            isa,
            part.t(),
            GridMut::dense(rows, [channels.len() * count, width]).columns(0..outputs.len()),
        );
    }
    let corner = match taps.is_transposed {
        true => [outputs.start, skipped + channels.start],
        false => [skipped + outputs.start, channels.start],
    };
    let (by_tap, mut rows) = (taps.by_tap(), GridMut::dense(rows, [channels.len(), count * width]));
    for tap in 0..count {
        let part = Grid::plane(&by_tap, taps.number(sliding, tap))
            .part(corner, [outputs.len(), channels.len()]);
        convert(isa, part.t(), rows.columns(tap * width..tap * width + outputs.len()));
    }
}

/// Copies a short row inline, which is faster than a call of `memcpy`.
#[inline(always)]
fn copy_row<T: Real>(from: &[T], to: &mut [T]) {
    to.as_chunks_mut::<4>().0.iter_mut().zip(from.as_chunks().0).for_each(|(to, from)| *to = *from);
}

/// Rounds two rows that are neighbours along K to bf16, and stores the pairs as line `word` of each bf16 panel in
/// `part`.
#[inline(always)]
fn pair_rows<T: Real>([even, odd]: [&[T]; 2], part: &mut [T], word: usize) {
    let (words, lines) = (
        part.len() / even.len(),
        bytemuck::cast_slice_mut::<_, u32>(part).as_chunks_mut::<PANEL>().0,
    );
    let bits = |value: T| round_to_bf16(value.to_f64() as f32).to_bits();
    for (panel, (even, odd)) in
        even.as_chunks::<PANEL>().0.iter().zip(odd.as_chunks::<PANEL>().0).enumerate()
    {
        let line = &mut lines[panel * words + word];
        (0..PANEL).for_each(|at| line[at] = bits(even[at]) >> 16 | bits(odd[at]));
    }
}
