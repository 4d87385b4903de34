//! Packs `b` into panels. A panel is a few columns whose rows follow each other in memory.

use std::ops::Range;

use super::{
    blocking::k_block_depth,
    encoded::{key, padded_len},
    tile::{self, Panels},
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, clear, convert, pieces},
        simd::{Isa, Real, vectorize_plainly},
    },
    table::Input,
};

/// Packs one K block, of any strides and float dtype, into `panels`. The last panel is padded with zeros.
pub fn pack<T: Real>(isa: Isa, k_block: Grid, panels: &mut [T]) {
    let ([depth, n], width) = (k_block.size(), tile::panel_width::<T>(isa));
    let by_rows = if k_block.has_rows_of::<T>() { n / width } else { 0 };
    if by_rows > 0 {
        let k_block = k_block.columns(0..by_rows * width);
        // With a constant width, copying a row compiles to a few moves.
        vectorize_plainly!(
            isa,
            match width * size_of::<T>() {
                32 => pack_rows(k_block, 32 / size_of::<T>(), panels),
                64 => pack_rows(k_block, 64 / size_of::<T>(), panels),
                _ => pack_rows(k_block, tile::widest_panel::<T>(), panels),
            }
        );
    }
    for (columns, panel) in pieces(n, width).zip(panels.chunks_mut(depth * width)).skip(by_rows) {
        let mut panel = GridMut::dense(panel, [depth, width]);
        if columns.len() < width {
            clear(panel.reborrow());
        }
        convert(isa, k_block.columns(columns.clone()), panel.columns(0..columns.len()));
    }
}

#[inline(always)]
fn pack_rows<T: Real>(k_block: Grid, width: usize, panels: &mut [T]) {
    /// Copying this many rows at a time keeps the reads sequential, and keeps the writes out of each other's cache
    /// sets.
    const ROWS: usize = 8;
    let ([depth, n], mut rows) = (k_block.size(), k_block.each_row::<T>());
    for first in (0..depth).step_by(ROWS) {
        let mut group = [&[][..]; ROWS];
        let count = group.iter_mut().zip(&mut rows).map(|(to, row)| *to = row).count();
        for panel in 0..n / width {
            let to = &mut panels[(panel * depth + first) * width..][..count * width];
            for (to, row) in to.chunks_exact_mut(width).zip(&group) {
                to.copy_from_slice(&row[panel * width..][..width]);
            }
        }
    }
}

/// All of `b`, packed one K block after another, or a sub-matrix of it.
#[derive(Clone, Copy)]
pub struct Prepacked<'a, T> {
    k_blocks: &'a [T],
    padded_columns: usize,
    width: usize,
    corner: [usize; 2],
    size: [usize; 2],
}

impl<'a, T: Real> Prepacked<'a, T> {
    /// The packed copy that the blob keeps of this matrix. The first call packs it.
    pub fn of(cpu: &Cpu, b: &Input<'a>) -> Option<Self> {
        let (copies, matrix, width) =
            (b.packed()?, Grid::plane(b, 0), tile::panel_width::<T>(cpu.isa));
        let [k, n] = matrix.size();
        let padded_columns = n.next_multiple_of(width);
        let len = padded_len([k, n], width)?;
        let buffer = copies.get_or_pack(key(b, width, T::DTYPE), || {
            let (mut buffer, depth) = (cpu.buffer::<T>(len).ok()?, k_block_depth(k));
            let k_blocks = buffer.as_mut_slice::<T>(len).chunks_mut(depth * padded_columns);
            let rows = |index: usize| index * depth..k.min((index + 1) * depth);
            cpu.for_each_item(k_blocks, len, |index, panels| {
                pack(cpu.isa, matrix.rows(rows(index)), panels)
            });
            Some(buffer)
        })?;
        Some(Prepacked {
            k_blocks: buffer.as_slice(len),
            padded_columns,
            width,
            corner: [0, 0],
            size: [k, n],
        })
    }

    pub fn size(self) -> [usize; 2] {
        self.size
    }

    pub fn part(self, k_range: Range<usize>, columns: Range<usize>) -> Self {
        let corner = [self.corner[0] + k_range.start, self.corner[1] + columns.start];
        Prepacked { corner, size: [k_range.len(), columns.len()], ..self }
    }

    /// The memory that is read after `k_block`: the same columns in the next K block or, after the last K block, the
    /// next columns in the first.
    pub fn after(self, k_block: Range<usize>, depth: usize) -> &'a [T] {
        let [k, n] = self.size;
        let (first, column) =
            if k_block.end < k { (k_block.end, self.corner[1]) } else { (0, self.corner[1] + n) };
        let (next_depth, columns) = (depth.min(k - first), n.min(self.padded_columns - column));
        let start = (self.corner[0] + first) * self.padded_columns + column * next_depth;
        &self.k_blocks[start..][..next_depth * columns]
    }

    pub fn panels(self, k_block: Range<usize>) -> Panels<'a, T> {
        Panels::packed(self.from(k_block.clone()), [k_block.len(), self.size[1]], self.width)
    }

    #[inline]
    pub fn panel(self, k_block: Range<usize>, index: usize) -> &'a [T] {
        let len = k_block.len() * self.width;
        &self.from(k_block)[index * len..][..len]
    }

    /// The memory from the start of this sub-matrix's columns in `k_block` to the end of the buffer.
    #[inline]
    fn from(self, k_block: Range<usize>) -> &'a [T] {
        &self.k_blocks[(self.corner[0] + k_block.start) * self.padded_columns
            + self.corner[1] * k_block.len()..]
    }
}
