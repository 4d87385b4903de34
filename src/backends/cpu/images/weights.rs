//! The weights of a convolution as the right-hand factors of its products.

use std::ops::Range;

use super::{Sliding, dense::Dense, points};
use crate::{
    backends::cpu::{
        Cpu,
        matmul::{Arithmetic, Encoded, narrow, tile},
        memory::{Prefetcher, Purpose, Scratch, permuted, pieces, round_to_bf16},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::{DType, Encoding, PANEL, Result},
    memory::{HostBuffer, List, PackedKey},
    table::Input,
};

/// Which of the weights a sliding window uses.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    pub weights: &'a Input<'a>,
    /// Whether their first axis is summed over, rather than their second.
    pub is_transposed: bool,
    pub first: [usize; 2],
    pub steps: [isize; 2],
}

impl<'a> Taps<'a> {
    pub fn all(weights: &'a Input<'a>) -> Self {
        Taps { weights, is_transposed: false, first: [0; 2], steps: [1; 2] }
    }

    /// The `len` values that `make` packs into panels of some width and dtype, for some method. A blob may keep them.
    pub fn kept_or_made<T: Real>(
        &self,
        sliding: &Sliding<T>,
        (panel_width, dtype, method): (usize, DType, isize),
        len: usize,
        make: impl Fn() -> Result<HostBuffer>,
    ) -> Result<Dense<'a, T>> {
        let (shape, strides) = (self.weights.shape(), self.weights.strides());
        let (taps, groups) = ([shape[2] as isize, shape[3] as isize], sliding.groups as isize);
        let key = PackedKey {
            offset: self.weights.offset(),
            size: [shape[0], shape[1]],
            strides: [strides[0], strides[1]],
            panel_width,
            dtype,
            window: [taps, [strides[2], strides[3]], self.steps, [groups, method]],
        };
        let part = if self.is_transposed {
            [self.number(sliding, 0), shape[2] * shape[3]]
        } else {
            [0, 1]
        };
        Ok(match self.weights.packed().and_then(|it| it.part_or_pack(key, part, || make().ok())) {
            Some(kept) => Dense::InPlace(kept.as_slice(len)),
            None => Dense::Copied(make()?, len),
        })
    }

    /// The row-major number among the weights' taps of one of the window's.
    pub fn number<T>(&self, sliding: &Sliding<T>, tap: usize) -> usize {
        let width = sliding.tracks[1].taps;
        let along = |axis: usize, tap: usize| {
            self.first[axis].wrapping_add_signed(self.steps[axis] * tap as isize)
        };
        along(0, tap / width) * self.weights.shape()[3] + along(1, tap % width)
    }

    /// The weights as `(height, width, outputs, channels)`. There must be one group.
    pub fn by_tap(&self) -> Input<'a> {
        permuted(self.weights, if self.is_transposed { [2, 3, 1, 0] } else { [2, 3, 0, 1] })
    }

    /// Those of a depthwise convolution: a row of channels for each tap of the window.
    pub fn rows<T: Real>(&self, cpu: &Cpu, sliding: &Sliding<T>) -> Result<Dense<'a, T>> {
        let (all, channels) = (Dense::<T>::of(cpu, self.weights, [1, 2, 3, 0])?, sliding.channels);
        if !self.is_transposed {
            return Ok(all);
        }
        let len = sliding.taps() * channels;
        let mut rows = cpu.buffer::<T>(len)?;
        for (tap, row) in rows.as_mut_slice::<T>(len).chunks_mut(channels).enumerate() {
            row.copy_from_slice(&all.values()[self.number(sliding, tap) * channels..][..channels]);
        }
        Ok(Dense::Copied(rows, len))
    }
}

/// A matrix for each group, or for each point of Winograd's, as slabs of panels.
pub struct Packed<'a, T> {
    isa: Isa,
    arithmetic: Arithmetic,
    /// Words, if the arithmetic is narrow.
    values: Dense<'a, T>,
    /// Takes the place of the values, for prepared weights.
    prepared: Option<Encoded<'a>>,
    terms: usize,
    padded_columns: usize,
    width: usize,
}

impl<'a, T: Real> Packed<'a, T> {
    pub fn new(cpu: &Cpu, sliding: &Sliding<T>, taps: Taps<'a>, is_winograd: bool) -> Result<Self> {
        let width = tile::panel_width::<T>(cpu.isa);
        let (matrices, terms) = match is_winograd {
            true => (points::POINTS, sliding.channels),
            false => (sliding.groups, sliding.terms()),
        };
        let padded_columns = (sliding.outputs / sliding.groups).next_multiple_of(if is_winograd {
            width.max(points::LANES)
        } else {
            width
        });
        let (isa, arithmetic, values) = (cpu.isa, sliding.arithmetic, Dense::InPlace(&[]));
        let blank =
            Packed { isa, arithmetic, values, prepared: None, terms, padded_columns, width };
        let len = (matrices * blank.words(terms)).saturating_mul(padded_columns);
        let make = || blank.fill(cpu, sliding, taps, is_winograd, len);

        let method = isize::from(taps.is_transposed) + 2 * isize::from(is_winograd);
        let dtype = if arithmetic.is_narrow() { DType::BF16 } else { T::DTYPE };
        let values = taps.kept_or_made(sliding, (width, dtype, method), len, make)?;
        Ok(Packed { values, ..blank })
    }

    /// The one matrix of prepared weights. It is widened for each call where the arithmetic is not narrow.
    pub fn of_encoded(cpu: &Cpu, sliding: &Sliding<T>, weights: Encoded<'a>) -> Result<Self> {
        let (arithmetic, terms) = (sliding.arithmetic, sliding.terms());
        let (isa, columns, width) = (cpu.isa, sliding.outputs, tile::panel_width::<T>(cpu.isa));
        let (values, padded_columns) =
            (Dense::InPlace(&[]), columns.next_multiple_of(width.max(PANEL)));
        let blank =
            Packed { isa, arithmetic, values, prepared: None, terms, padded_columns, width };
        if arithmetic.is_narrow() {
            return Ok(Packed { prepared: Some(weights), ..blank });
        }
        let (len, depth) = (terms * padded_columns, arithmetic.slab_depth(terms));
        let mut buffer = cpu.buffer::<T>(len)?;
        cpu.for_each_item(
            buffer.as_mut_slice::<T>(len).chunks_mut(depth * padded_columns),
            len,
            |index, slab| {
                weights
                    .part(index * depth..terms.min((index + 1) * depth), 0..columns)
                    .widen_into(isa, slab)
            },
        );
        Ok(Packed { values: Dense::Copied(buffer, len), ..blank })
    }

    /// The values that this many terms of a column take.
    fn words(&self, terms: usize) -> usize {
        terms.div_ceil(self.arithmetic.terms_in_word())
    }

    fn depth(&self) -> usize {
        self.arithmetic.slab_depth(self.terms)
    }

    fn fill(
        &self,
        cpu: &Cpu,
        sliding: &Sliding<T>,
        taps: Taps,
        is_winograd: bool,
        len: usize,
    ) -> Result<HostBuffer> {
        // Either order takes plain transposes, and leaves the outputs of a term next to each other.
        let order = if taps.is_transposed { [0, 2, 3, 1] } else { [1, 2, 3, 0] };
        let (source, all_taps) = (
            Dense::<T>::of(cpu, taps.weights, order)?,
            taps.weights.shape()[2..].iter().product::<usize>(),
        );
        let [channels, outputs] =
            [sliding.channels, sliding.outputs].map(|count| count / sliding.groups);
        let (source, &Packed { padded_columns, width, .. }) = (source.values(), self);
        let row = |group: usize, tap: usize, channel: usize| match taps.is_transposed {
            true => {
                &source[((group * channels + channel) * all_taps + taps.number(sliding, tap))
                    * outputs..][..outputs]
            }
            false => {
                &source[(channel * all_taps + taps.number(sliding, tap)) * sliding.outputs
                    + group * outputs..][..outputs]
            }
        };

        let mut buffer = cpu.buffer::<T>(len)?;
        Purpose::Sums.reserve::<T>(padded_columns)?;
        let matrices = buffer
            .as_mut_slice::<T>(len)
            .chunks_mut(self.words(self.terms) * padded_columns)
            .enumerate();
        let slabs = matrices.flat_map(|(matrix, values)| {
            let slabs = values.chunks_mut(self.words(self.depth()) * padded_columns);
            self.slabs().zip(slabs).map(move |(terms, slab)| (matrix, terms, slab))
        });
        cpu.for_each_item(
            slabs.collect::<List<_>>().into_iter(),
            len,
            |_, (matrix, terms, slab)| {
                if self.arithmetic.is_narrow() {
                    let row = |term: usize| row(matrix, term / channels, term % channels);
                    return pack_pairs(
                        cpu.isa,
                        terms.map(row),
                        bytemuck::cast_slice_mut(slab),
                        padded_columns,
                    );
                }
                let mut scratch = Scratch::new(Purpose::Sums);
                let (padded, depth) = (scratch.get::<T>(padded_columns), terms.len());
                padded.fill(T::default());
                vectorize_plainly!(
                    cpu.isa,
                    for (index, term) in terms.enumerate() {
                        match is_winograd {
                            true => points::mix_taps(
                                matrix,
                                |tap| row(0, tap, term),
                                &mut padded[..outputs],
                            ),
                            false => padded[..outputs].copy_from_slice(row(
                                matrix,
                                term / channels,
                                term % channels,
                            )),
                        }
                        for (panel, from) in padded.chunks_exact(width).enumerate() {
                            let to = &mut slab[(panel * depth + index) * width..][..width];
                            to.as_chunks_mut::<4>()
                                .0
                                .iter_mut()
                                .zip(from.as_chunks().0)
                                .for_each(|(to, from)| *to = *from);
                        }
                    }
                )
            },
        );
        Ok(buffer)
    }

    pub fn slabs(&self) -> impl Iterator<Item = Range<usize>> + use<T> {
        pieces(self.terms, self.depth())
    }

    /// Of one of the slabs. The columns must start at a panel.
    pub fn panels(
        &self,
        matrix: usize,
        terms: &Range<usize>,
        columns: &Range<usize>,
    ) -> tile::Panels<'_, T> {
        let size = [terms.len(), columns.len()];
        match self.prepared {
            Some(weights) => {
                tile::Panels::Narrow(weights.slab(terms.clone(), self.terms, columns.clone()))
            }
            None if self.arithmetic.is_narrow() => {
                let bytes = bytemuck::cast_slice(self.from(matrix, terms, columns));
                tile::Panels::Narrow(Encoded::new(Encoding::BF16, bytes, size))
            }
            None => tile::Panels::packed(self.from(matrix, terms, columns), size, self.width),
        }
    }

    /// Fetches the same columns of the next slab, while so many rows meet this one.
    pub fn after(
        &self,
        rows: usize,
        matrix: usize,
        terms: &Range<usize>,
        columns: &Range<usize>,
    ) -> Prefetcher {
        let (matrix, start) =
            if terms.end < self.terms { (matrix, terms.end) } else { (matrix + 1, 0) };
        let next = start..self.terms.min(start + self.depth());
        if matrix > 0
            && matrix * self.words(self.terms) * self.padded_columns >= self.values.values().len()
        {
            return Prefetcher::none();
        }
        if let tile::Panels::Narrow(panels) = self.panels(matrix, &next, columns) {
            return narrow::prefetcher_of(self.isa, panels, rows);
        }
        let values = &self.from(matrix, &next, columns)[..next.len() * columns.len()];
        Prefetcher::along(values, rows, terms.len())
    }

    /// The memory of those panels, and all that follows.
    fn from(&self, matrix: usize, terms: &Range<usize>, columns: &Range<usize>) -> &[T] {
        let start = (matrix * self.words(self.terms) + self.words(terms.start))
            * self.padded_columns
            + columns.start * self.words(terms.len());
        &self.values.values()[start..]
    }
}

/// Rounds the rows of a slab, each of which holds the outputs of one term, into panels of pairs of bf16.
fn pack_pairs<'a, T: Real>(
    isa: Isa,
    mut rows: impl ExactSizeIterator<Item = &'a [T]>,
    slab: &mut [u32],
    padded_columns: usize,
) {
    let (words, lines) = (rows.len().div_ceil(2), slab.as_chunks_mut::<PANEL>().0);
    let bits = |value: T| round_to_bf16(value.to_f64() as f32).to_bits();
    vectorize_plainly!(
        isa,
        for word in 0..words {
            let (even, odd) = (rows.next().unwrap_or_default(), rows.next().unwrap_or_default());
            for (panel, first) in (0..padded_columns).step_by(PANEL).enumerate() {
                let line = &mut lines[panel * words + word];
                let [even, odd] = [even, odd].map(|row| row.get(first..).unwrap_or_default());
                if let (Some(even), Some(odd)) =
                    (even.first_chunk::<PANEL>(), odd.first_chunk::<PANEL>())
                {
                    (0..PANEL).for_each(|at| line[at] = bits(even[at]) >> 16 | bits(odd[at]));
                    continue;
                }
                let of = |row: &[T], at: usize| row.get(at).map_or(0, |&value| bits(value));
                (0..PANEL).for_each(|at| line[at] = of(even, at) >> 16 | of(odd, at));
            }
        }
    )
}
