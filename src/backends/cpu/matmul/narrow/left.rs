//! Prepares rows of `a` for a bf16 or int8 micro-kernel: dense 32-bit words, and for int8 a scale for each row.

use bytemuck::cast_slice_mut;

use super::{bytes, kernels::MicroKernel, operand_dtype};
use crate::{
    backends::cpu::{
        matmul::blocking::DEPTH,
        memory::{Grid, GridMut, Purpose, Scratch, clear, convert, in_rows_of},
    },
    base::{DType, GROUP, Result},
};

pub const MAX_ROWS: usize = 128;

/// The number of words along K in the deepest K block.
pub const MAX_WORDS: usize = DEPTH + DEPTH / 8;

/// A cache line of padding keeps the rows from falling into the same cache sets.
const PADDING: usize = 16;

/// The words of scratch for the rows, for their scales and starts, and for one row of `f32`s before and after its
/// rotation.
const ROOM: [usize; 3] = [MAX_ROWS * (MAX_WORDS + PADDING), 2 * MAX_ROWS, 2 * 4 * MAX_WORDS];

pub fn reserve() -> Result<()> {
    Purpose::Narrow.reserve::<u32>(ROOM.iter().sum())
}

pub struct Left<'a> {
    pub(super) kernel: MicroKernel,
    /// Dense rows, padded with zeros to whole words for bf16, or to whole blocks for int8.
    pub(super) rows: Grid<'a>,
    /// Empty for bf16.
    pub(super) scales: &'a [f32],
    /// The value that is added to each row's sums to cancel the kernel's offset.
    pub(super) starts: &'a [i32],
}

impl<'a> Left<'a> {
    /// Rounds floats to the kernel's type, and takes bf16 and int8 as they are. `a` has at most [`MAX_ROWS`] rows of
    /// [`MAX_WORDS`] words.
    pub fn new(kernel: MicroKernel, a: Grid<'a>, scratch: &'a mut Scratch) -> Self {
        let (isa, dtype, [m, k]) = (kernel.isa, operand_dtype(kernel.encoding), a.size());
        let padded = k.next_multiple_of(if dtype == DType::I8 { GROUP } else { 2 });
        let pitch = (padded / kernel.values_in_word()).next_multiple_of(PADDING) + PADDING;
        let (words, rest) = scratch.get::<u32>(ROOM.iter().sum()).split_at_mut(ROOM[0]);
        let (scales, floats) = rest.split_at_mut(ROOM[1]);
        let (scales, starts) = scales[..2 * m].split_at_mut(m);
        let (scales, starts): (&mut [f32], &mut [i32]) =
            (cast_slice_mut(scales), cast_slice_mut(starts));
        let size = [m, pitch * kernel.values_in_word()];

        if dtype == DType::I8 && a.dtype() != dtype {
            let (staged, rotated) = cast_slice_mut(floats).split_at_mut(ROOM[2] / 2);
            for (row, codes) in words.chunks_mut(pitch).take(m).enumerate() {
                let values = in_rows_of::<f32>(isa, a.rows(row..row + 1), staged).row(0);
                let (scale, sum) =
                    bytes::round_row(isa, values, 2 * a.strides()[0], rotated, codes);
                (scales[row], starts[row]) = (scale, -kernel.offset * sum);
            }
            let rows = GridMut::over(words, dtype, size).into_view().columns(0..k);
            return Left { kernel, rows, scales, starts };
        }
        let rows = if a.dtype() == dtype && a.has_dense_rows() && padded == k {
            a
        } else {
            #[cfg(target_arch = "x86_64")]
            let is_done = dtype == DType::BF16 && super::pairs::into_rows(isa, a, words, pitch);
            #[cfg(not(target_arch = "x86_64"))]
            let is_done = false;
            let mut copy = GridMut::over(words, dtype, size);
            if !is_done {
                convert(isa, a, copy.columns(0..k));
                clear(copy.columns(k..padded));
            }
            copy.into_view().columns(0..padded)
        };
        if dtype != DType::I8 {
            return Left { kernel, rows, scales: &[], starts: &[] };
        }
        scales.fill(1.0);
        bytes::sum_rows(isa, rows, -kernel.offset, starts);
        Left { kernel, rows, scales, starts }
    }
}
