//! Packing `b` into panels: strips of columns whose rows follow each other in memory.

use std::ops::Range;

use super::{
    blocking::slab_depth,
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

/// Fills `panels` from a slab of any strides and float dtype. The last panel is padded with zeros.
pub fn pack<T: Real>(isa: Isa, slab: Grid, panels: &mut [T]) {
    let ([depth, n], width) = (slab.size(), tile::panel_width::<T>(isa));
    let by_rows = if slab.has_rows_of::<T>() { n / width } else { 0 };
    if by_rows > 0 {
        let slab = slab.columns(0..by_rows * width);
        // With a width that the compiler knows, a row's copy is a few moves.
        vectorize_plainly!(
            isa,
            match width * size_of::<T>() {
                32 => pack_rows(slab, 32 / size_of::<T>(), panels),
                64 => pack_rows(slab, 64 / size_of::<T>(), panels),
                _ => pack_rows(slab, tile::widest_panel::<T>(), panels),
            }
        );
    }
    for (columns, panel) in pieces(n, width).zip(panels.chunks_mut(depth * width)).skip(by_rows) {
        let mut panel = GridMut::dense(panel, [depth, width]);
        if columns.len() < width {
            clear(panel.reborrow());
        }
        convert(isa, slab.columns(columns.clone()), panel.columns(0..columns.len()));
    }
}

#[inline(always)]
fn pack_rows<T: Real>(slab: Grid, width: usize, panels: &mut [T]) {
    /// So many rows at a time: reads stay sequential, and writes stay clear of each other's sets.
    const ROWS: usize = 8;
    let ([depth, n], mut rows) = (slab.size(), slab.each_row::<T>());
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

/// All of `b` packed, slab after slab, or a part of that.
#[derive(Clone, Copy)]
pub struct Prepacked<'a, T> {
    slabs: &'a [T],
    padded_columns: usize,
    width: usize,
    corner: [usize; 2],
    size: [usize; 2],
}

impl<'a, T: Real> Prepacked<'a, T> {
    /// The copy that the blob keeps of this matrix, made now if need be.
    pub fn of(cpu: &Cpu, b: &Input<'a>) -> Option<Self> {
        let (copies, matrix, width) =
            (b.packed()?, Grid::plane(b, 0), tile::panel_width::<T>(cpu.isa));
        let [k, n] = matrix.size();
        let padded_columns = n.next_multiple_of(width);
        let len = padded_len([k, n], width)?;
        let buffer = copies.get_or_pack(key(b, width, T::DTYPE), || {
            let (mut buffer, depth) = (cpu.buffer::<T>(len).ok()?, slab_depth(k));
            let slabs = buffer.as_mut_slice::<T>(len).chunks_mut(depth * padded_columns);
            let rows = |index: usize| index * depth..k.min((index + 1) * depth);
            cpu.for_each_item(slabs, len, |index, panels| {
                pack(cpu.isa, matrix.rows(rows(index)), panels)
            });
            Some(buffer)
        })?;
        Some(Prepacked {
            slabs: buffer.as_slice(len),
            padded_columns,
            width,
            corner: [0, 0],
            size: [k, n],
        })
    }

    pub fn size(self) -> [usize; 2] {
        self.size
    }

    pub fn part(self, terms: Range<usize>, columns: Range<usize>) -> Self {
        let corner = [self.corner[0] + terms.start, self.corner[1] + columns.start];
        Prepacked { corner, size: [terms.len(), columns.len()], ..self }
    }

    /// The memory of these columns in the slab after this one, or after the last that of the next
    /// columns in the first.
    pub fn after(self, slab: Range<usize>, depth: usize) -> &'a [T] {
        let [k, n] = self.size;
        let (first, column) =
            if slab.end < k { (slab.end, self.corner[1]) } else { (0, self.corner[1] + n) };
        let (terms, columns) = (depth.min(k - first), n.min(self.padded_columns - column));
        let start = (self.corner[0] + first) * self.padded_columns + column * terms;
        &self.slabs[start..][..terms * columns]
    }

    pub fn panels(self, slab: Range<usize>) -> Panels<'a, T> {
        Panels::packed(self.from(slab.clone()), [slab.len(), self.size[1]], self.width)
    }

    #[inline]
    pub fn panel(self, slab: Range<usize>, index: usize) -> &'a [T] {
        let len = slab.len() * self.width;
        &self.from(slab)[index * len..][..len]
    }

    /// The memory from these columns of a slab on.
    #[inline]
    fn from(self, slab: Range<usize>) -> &'a [T] {
        &self.slabs
            [(self.corner[0] + slab.start) * self.padded_columns + self.corner[1] * slab.len()..]
    }
}
