//! The rows of `a` as bytes, with a scale for each group of terms.

use fearless_simd::{f32x16, i32x8, i32x16, prelude::*};

use super::dots;
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, convert},
        simd::vectorize,
    },
    base::{Encoding, GROUP, LEAST_PEAK, Result, blocks::Blocks},
    memory::HostBuffer,
    table::Input,
};

/// The groups of a row that are read together.
const RUN: usize = 8;

/// One group of one row, as words: eight of codes, then those below.
pub type Terms = [i32; 11];

/// The bits of an `f32`.
pub const SCALE: usize = 8;

/// For codes of weights that are too high by some offset, what each dot product starts from to make up
/// for that: one for each sub-block. Where the weights have a floor, the bits of the sum of its terms instead.
pub const STARTS: usize = 9;

/// All rows, group after group.
pub struct Rounding {
    buffer: HostBuffer,
    size: [usize; 2],
}

/// The rows and groups from some corner on.
#[derive(Clone, Copy)]
pub struct Rounded<'a> {
    terms: &'a [Terms],
    all_rows: usize,
}

impl Rounding {
    /// Of a stack of matrices of `f32`s, which are to meet weights in this encoding.
    pub fn of(cpu: &Cpu, a: &Input, encoding: Encoding) -> Result<Rounding> {
        let [height, k] = Grid::plane(a, 0).size();
        let size @ [groups, rows] = [k / GROUP, a.len() / k];
        let layout = encoding.blocks().expect("it has blocks");
        let offset = match layout.has_byte_codes() {
            true => dots::offset_of_bytes(cpu.isa),
            false => layout.codes.zero.into(),
        };
        let mut buffer = cpu.buffer::<Terms>(groups * rows)?;
        let runs = buffer.as_mut_slice::<Terms>(groups * rows).chunks_mut(RUN * rows);
        cpu.for_each_item(runs, a.len(), |run, terms| {
            let (first, len) = (run * RUN * GROUP, terms.len() / rows * GROUP);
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
                        terms[group * rows + plane * height + row] = round(simd, values, layout, offset);
                    }
                }
            });
        });
        Ok(Rounding { buffer, size })
    }

    pub fn rows(&self) -> Rounded<'_> {
        Rounded { terms: self.buffer.as_slice(self.size[0] * self.size[1]), all_rows: self.size[1] }
    }
}

impl<'a> Rounded<'a> {
    /// From this row and this term on.
    #[inline]
    pub fn from(self, [row, term]: [usize; 2]) -> Self {
        Rounded { terms: &self.terms[term / GROUP * self.all_rows + row..], ..self }
    }

    #[inline(always)]
    pub fn group(self, group: usize, rows: usize) -> &'a [Terms] {
        &self.terms[group * self.all_rows..][..rows]
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, values: &[f32; GROUP], layout: &Blocks, offset: i32) -> Terms {
    let [low, high] =
        [f32x16::from_slice(simd, &values[..16]), f32x16::from_slice(simd, &values[16..])];
    // As integers, NaN is above every number.
    let peak = low.abs().bitcast::<i32x16<S>>().max(high.abs().bitcast::<i32x16<S>>()).reduce_max();
    let peak = f32::from_bits(peak.cast_unsigned());
    let inverse = if peak > LEAST_PEAK { 127.0 / peak } else { 0.0 };
    let scale = if peak.is_finite() { peak / 127.0 } else { f32::NAN };
    let low: i32x16<S> = (low * inverse).round_ties_even().to_int();
    let high: i32x16<S> = (high * inverse).round_ties_even().to_int();
    let (first, second) = low.saturating_narrow(high).split();
    let codes = first.saturating_narrow(second).bitcast::<i32x8<S>>();

    let sums = match layout.sub_len {
        GROUP => [(low + high).reduce_sum(), 0],
        _ => [low.reduce_sum(), high.reduce_sum()],
    };
    let starts = sums.map(|sum| match layout.has_floor() {
        true => (sum as f32 * scale).to_bits().cast_signed(),
        false => sum.wrapping_mul(-offset),
    });
    let mut terms = Terms::default();
    codes.store_slice(&mut terms[..SCALE]);
    terms[SCALE..].copy_from_slice(&[scale.to_bits().cast_signed(), starts[0], starts[1]]);
    terms
}
