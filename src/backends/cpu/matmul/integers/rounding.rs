//! Quantises the rows of `a` to int8, with one scale for each group of 32 values along K.

use fearless_simd::prelude::*;

use super::dots;
use crate::{
    backends::cpu::{
        Cpu,
        matmul::int8,
        memory::{Grid, GridMut, convert},
        simd::vectorize,
    },
    base::{Encoding, GROUP, Result, blocks::Blocks},
    memory::HostBuffer,
    table::Input,
};

/// How many groups of a row are read together.
const RUN: usize = 8;

/// One group of one row, as 32-bit words: eight words of codes, then the words at [`SCALE`] and [`STARTS`].
pub type RoundedGroup = [i32; 11];

/// The index of the word that holds the bits of the group's `f32` scale.
pub const SCALE: usize = 8;

/// The index of the first of two words, one for each sub-block. Each is the starting value of a dot product, which
/// cancels the offset in the weights' codes. If the weights have a floor, each holds the `f32` bits of the sum of the
/// sub-block's activations instead.
pub const STARTS: usize = 9;

/// All quantised rows: the first group of every row, then the second group of every row, and so on.
pub struct Rounding {
    buffer: HostBuffer,
    size: [usize; 2],
}

/// A view of the quantised rows, from some row and group on.
#[derive(Clone, Copy)]
pub struct Rounded<'a> {
    rounded: &'a [RoundedGroup],
    all_rows: usize,
}

impl Rounding {
    /// Quantises a stack of `f32` matrices that will be multiplied by weights in `encoding`.
    pub fn of(cpu: &Cpu, a: &Input, encoding: Encoding) -> Result<Rounding> {
        let [height, k] = Grid::plane(a, 0).size();
        let size @ [groups, rows] = [k / GROUP, a.len() / k];
        let layout = encoding.blocks().expect("the encoding is block-quantised");
        let offset = match layout.has_byte_codes() {
            true => dots::offset_of_bytes(cpu.isa),
            false => layout.codes.zero.into(),
        };
        let mut buffer = cpu.buffer::<RoundedGroup>(groups * rows)?;
        let runs = buffer.as_mut_slice::<RoundedGroup>(groups * rows).chunks_mut(RUN * rows);
        cpu.for_each_item(runs, a.len(), |run, rounded| {
            let (first, len) = (run * RUN * GROUP, rounded.len() / rows * GROUP);
            let mut staged = [0f32; RUN * GROUP];
            vectorize!(cpu.isa, simd => for plane in 0..rows / height {
                let matrix = Grid::plane(a, plane).columns(first..first + len);
                for row in 0..height {
                    let values = if matrix.has_dense_rows() {
                        matrix.row::<f32>(row)
                    } else {
                        convert(cpu.isa, matrix.rows(row..row + 1), GridMut::dense(&mut staged, [1, len]));
                        &staged[..len]
                    };
                    for (group, values) in values.as_chunks().0.iter().enumerate() {
                        rounded[group * rows + plane * height + row] = round(simd, values, layout, offset);
                    }
                }
            });
        });
        Ok(Rounding { buffer, size })
    }

    pub fn rows(&self) -> Rounded<'_> {
        Rounded {
            rounded: self.buffer.as_slice(self.size[0] * self.size[1]),
            all_rows: self.size[1],
        }
    }
}

impl<'a> Rounded<'a> {
    /// The view that starts at `row` and at `k_index` along K.
    #[inline]
    pub fn from(self, [row, k_index]: [usize; 2]) -> Self {
        Rounded { rounded: &self.rounded[k_index / GROUP * self.all_rows + row..], ..self }
    }

    #[inline(always)]
    pub fn group(self, group: usize, rows: usize) -> &'a [RoundedGroup] {
        &self.rounded[group * self.all_rows..][..rows]
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, values: &[f32; GROUP], layout: &Blocks, offset: i32) -> RoundedGroup {
    let values = int8::load(simd, values);
    let peak = f32::from_bits(int8::magnitudes(values).reduce_max().cast_unsigned());
    let scale = if peak.is_finite() { peak / 127.0 } else { f32::NAN };
    let ([low, high], codes) = int8::quantize(values, int8::multiplier(peak));

    let sums = match layout.sub_len {
        GROUP => [(low + high).reduce_sum(), 0],
        _ => [low.reduce_sum(), high.reduce_sum()],
    };
    let starts = sums.map(|sum| match layout.has_floor() {
        true => (sum as f32 * scale).to_bits().cast_signed(),
        false => sum.wrapping_mul(-offset),
    });
    let mut rounded = RoundedGroup::default();
    codes.store_slice(&mut rounded[..SCALE]);
    rounded[SCALE..].copy_from_slice(&[scale.to_bits().cast_signed(), starts[0], starts[1]]);
    rounded
}
