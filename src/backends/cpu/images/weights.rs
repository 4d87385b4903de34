//! The weights of a convolution, as the right operands of its matrix products.

use std::ops::Range;

use super::{Sliding, dense::Dense, packing, points};
use crate::{
    backends::cpu::{
        Cpu,
        matmul::{Arithmetic, Encoded, narrow, tile},
        memory::{Prefetcher, permuted, pieces},
        simd::{Isa, Real},
    },
    base::{DType, Encoding, PANEL, Result},
    memory::{HostBuffer, PackedKey},
    table::Input,
};

/// Which of the weights a sliding window uses.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    pub weights: &'a Input<'a>,
    /// Whether the convolution sums over the weights' first axis, rather than their second.
    pub is_transposed: bool,
    pub first: [usize; 2],
    pub steps: [isize; 2],
}

impl<'a> Taps<'a> {
    pub fn all(weights: &'a Input<'a>) -> Self {
        Taps { weights, is_transposed: false, first: [0; 2], steps: [1; 2] }
    }

    /// Returns the `len` values that `make` packs. If the blob keeps packed copies, they are cached under the panel
    /// width, the dtype and the method.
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

    /// Maps a tap of the sliding window to its row-major index among the taps of the weights.
    pub fn number<T>(&self, sliding: &Sliding<T>, tap: usize) -> usize {
        let width = sliding.tracks[1].taps;
        let along = |axis: usize, tap: usize| {
            self.first[axis].wrapping_add_signed(self.steps[axis] * tap as isize)
        };
        along(0, tap / width) * self.weights.shape()[3] + along(1, tap % width)
    }

    /// The weights as `(height, width, outputs, channels)`. The first axis of the original weights runs through all
    /// groups, and their second axis through one group.
    pub fn by_tap(&self) -> Input<'a> {
        permuted(self.weights, if self.is_transposed { [2, 3, 1, 0] } else { [2, 3, 0, 1] })
    }

    /// The weights of a depthwise convolution, as a row of channels for each tap of the window.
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

/// Packed weights: one matrix for each group or Winograd point, stored as K blocks of panels.
pub struct Packed<'a, T> {
    isa: Isa,
    arithmetic: Arithmetic,
    /// Floats, or 32-bit words if the arithmetic is bf16.
    values: Dense<'a, T>,
    /// Replaces `values` for weights that are already encoded as bf16 or int8.
    prepared: Option<Encoded<'a>>,
    k: usize,
    padded_columns: usize,
    width: usize,
}

impl<'a, T: Real> Packed<'a, T> {
    pub fn new(cpu: &Cpu, sliding: &Sliding<T>, taps: Taps<'a>, is_winograd: bool) -> Result<Self> {
        let outputs = sliding.outputs / sliding.groups;
        // Few outputs get one narrow panel.
        let width = tile::panel_width::<T>(cpu.isa).min(outputs.next_multiple_of(PANEL));
        let (matrices, k) = match is_winograd {
            true => (points::POINTS, sliding.channels),
            false => (sliding.groups, sliding.k()),
        };
        let padded_columns =
            outputs.next_multiple_of(if is_winograd { width.max(points::LANES) } else { width });
        let (isa, arithmetic, values) = (cpu.isa, sliding.arithmetic, Dense::InPlace(&[]));
        let blank = Packed { isa, arithmetic, values, prepared: None, k, padded_columns, width };
        let len = (matrices * blank.words(k)).saturating_mul(padded_columns);
        let panels =
            packing::Panels { is_winograd, k, depth: blank.depth(), width, padded_columns };
        let make = || panels.pack(cpu, sliding, taps, len);

        let method = isize::from(taps.is_transposed) + 2 * isize::from(is_winograd);
        let dtype = if arithmetic.is_narrow() { DType::BF16 } else { T::DTYPE };
        let values = taps.kept_or_made(sliding, (width, dtype, method), len, make)?;
        Ok(Packed { values, ..blank })
    }

    /// Wraps a single matrix of encoded weights. If the arithmetic is `Floats`, the weights are widened on each call.
    pub fn of_encoded(cpu: &Cpu, sliding: &Sliding<T>, weights: Encoded<'a>) -> Result<Self> {
        let (arithmetic, k) = (sliding.arithmetic, sliding.k());
        let (isa, columns, width) = (cpu.isa, sliding.outputs, tile::panel_width::<T>(cpu.isa));
        let (values, padded_columns) =
            (Dense::InPlace(&[]), columns.next_multiple_of(width.max(PANEL)));
        let blank = Packed { isa, arithmetic, values, prepared: None, k, padded_columns, width };
        if arithmetic.is_narrow() {
            return Ok(Packed { prepared: Some(weights), ..blank });
        }
        let (len, depth) = (k * padded_columns, arithmetic.k_block_depth(k));
        let mut buffer = cpu.buffer::<T>(len)?;
        cpu.for_each_item(
            buffer.as_mut_slice::<T>(len).chunks_mut(depth * padded_columns),
            len,
            |index, k_block| {
                weights
                    .part(index * depth..k.min((index + 1) * depth), 0..columns)
                    .widen_into(isa, k_block)
            },
        );
        Ok(Packed { values: Dense::Copied(buffer, len), ..blank })
    }

    /// The number of stored elements that `k` values of one column take.
    fn words(&self, k: usize) -> usize {
        k.div_ceil(self.arithmetic.values_in_word())
    }

    fn depth(&self) -> usize {
        self.arithmetic.k_block_depth(self.k)
    }

    pub fn k_blocks(&self) -> impl Iterator<Item = Range<usize>> + use<T> {
        pieces(self.k, self.depth())
    }

    /// The panels of one K block. `columns` must start at a panel.
    pub fn panels(
        &self,
        matrix: usize,
        k_range: &Range<usize>,
        columns: &Range<usize>,
    ) -> tile::Panels<'_, T> {
        let size = [k_range.len(), columns.len()];
        match self.prepared {
            Some(weights) => {
                tile::Panels::Narrow(weights.k_block(k_range.clone(), self.k, columns.clone()))
            }
            None if self.arithmetic.is_narrow() => {
                let bytes = bytemuck::cast_slice(self.from(matrix, k_range, columns));
                tile::Panels::Narrow(Encoded::new(Encoding::BF16, bytes, size))
            }
            None if self.width < tile::panel_width::<T>(self.isa) => tile::Panels::strided(
                self.isa,
                self.from(matrix, k_range, columns),
                size,
                self.width,
            )
            .expect("the panel is padded"),
            None => tile::Panels::packed(self.from(matrix, k_range, columns), size, self.width),
        }
    }

    /// A prefetcher for the same columns of the next K block, which runs while `rows` rows are multiplied by this K
    /// block.
    pub fn after(
        &self,
        rows: usize,
        matrix: usize,
        k_range: &Range<usize>,
        columns: &Range<usize>,
    ) -> Prefetcher {
        let (matrix, start) =
            if k_range.end < self.k { (matrix, k_range.end) } else { (matrix + 1, 0) };
        let next = start..self.k.min(start + self.depth());
        if matrix > 0
            && matrix * self.words(self.k) * self.padded_columns >= self.values.values().len()
        {
            return Prefetcher::none();
        }
        if let tile::Panels::Narrow(panels) = self.panels(matrix, &next, columns) {
            return narrow::prefetcher_of(self.isa, panels, rows);
        }
        let values = &self.from(matrix, &next, columns)[..next.len() * columns.len()];
        Prefetcher::along(values, rows, k_range.len())
    }

    /// The memory from the start of the given panels to the end of the buffer.
    fn from(&self, matrix: usize, k_range: &Range<usize>, columns: &Range<usize>) -> &[T] {
        let start = (matrix * self.words(self.k) + self.words(k_range.start)) * self.padded_columns
            + columns.start * self.words(k_range.len());
        &self.values.values()[start..]
    }
}
