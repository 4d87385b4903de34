//! A right-hand factor in the panels of `base/encoding.rs`: a quantised matrix, or the copy that a blob
//! of 16-bit floats keeps.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::tile::{self, Panels};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, Scratch, clear, convert},
        simd::{Isa, Real, Stored, Wide, vectorize, with_stored},
    },
    base::{Encoding, PANEL},
    memory::PackedKey,
    table::Input,
};

/// The matrix or a part of it, with a row for each term.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    pub encoding: Encoding,
    /// From its first block on.
    bytes: &'a [u8],
    panel_bytes: usize,
    size: [usize; 2],
}

impl<'a> Encoded<'a> {
    pub fn new(encoding: Encoding, bytes: &'a [u8], size: [usize; 2]) -> Self {
        Encoded { encoding, bytes, panel_bytes: PANEL * encoding.bytes_of(size[0]), size }
    }

    /// The copy that the blob keeps of this matrix, made now if need be.
    pub fn kept(cpu: &Cpu, b: &Input<'a>) -> Option<Self> {
        let (copies, matrix, encoding) =
            (b.packed()?, Grid::plane(b, 0), Encoding::of_floats(b.dtype())?);
        let size @ [k, n] = matrix.size();
        let (len, panel_bytes) = (padded_len(size, PANEL)?, encoding.bytes_of(k * PANEL));
        let bytes = encoding.bytes_of(len);
        let buffer = copies.get_or_pack(key(b, PANEL), || {
            let mut buffer = cpu.buffer::<u8>(bytes).ok()?;
            let panels = buffer.as_mut_slice::<u8>(bytes).chunks_mut(panel_bytes);
            cpu.for_each_item(panels, len, |index, panel| {
                let mut panel = GridMut::over(panel, b.dtype(), [k, PANEL]);
                let columns = index * PANEL..n.min((index + 1) * PANEL);
                if columns.len() < PANEL {
                    clear(panel.reborrow());
                }
                convert(cpu.isa, matrix.columns(columns.clone()), panel.columns(0..columns.len()));
            });
            Some(buffer)
        })?;
        Some(Encoded::new(encoding, buffer.as_slice(bytes), size))
    }

    pub fn size(self) -> [usize; 2] {
        self.size
    }

    /// The part must start at a block and at a panel.
    #[inline]
    pub fn part(self, terms: Range<usize>, columns: Range<usize>) -> Self {
        debug_assert!(columns.start.is_multiple_of(PANEL));
        let start =
            columns.start / PANEL * self.panel_bytes + PANEL * self.encoding.bytes_of(terms.start);
        Encoded { bytes: &self.bytes[start..], size: [terms.len(), columns.len()], ..self }
    }

    #[inline]
    pub fn panel(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.panel_bytes..][..PANEL * self.encoding.bytes_of(self.size[0])]
    }

    /// From the start of one panel to that of the next.
    pub fn panel_bytes(self) -> usize {
        self.panel_bytes
    }

    /// These floats, which are at most one slab, as the tiles read them.
    pub fn widened<T: Real>(self, isa: Isa, scratch: &'a mut Scratch) -> Panels<'a, T> {
        let (width, [depth, n]) = (tile::panel_width::<T>(isa), self.size);
        if self.encoding == Encoding::F32 && width == PANEL && n <= PANEL {
            return Panels::packed(bytemuck::cast_slice(self.panel(0)), self.size, width);
        }
        let panels = scratch.get::<T>(depth * n.next_multiple_of(width.max(PANEL)));
        with_stored!(self.encoding.dtype(), widen::<T>(isa, self, panels));
        Panels::packed(panels, self.size, width)
    }
}

fn widen<T: Real, W: Stored<T>>(isa: Isa, from: Encoded, to: &mut [T]) {
    let (width, [depth, n]) = (tile::panel_width::<T>(isa), from.size);
    vectorize!(isa, simd => for first in (0..n).step_by(PANEL) {
        let lines = bytemuck::cast_slice::<u8, W>(from.panel(first / PANEL)).as_chunks::<PANEL>().0;
        let to = &mut to[first / width * depth * width + first % width..];
        if width >= PANEL {
            for (line, to) in lines.iter().zip(to.chunks_mut(width)) {
                W::load::<_, Wide<_, T>>(simd, line).store_slice(&mut to[..PANEL]);
            }
            continue;
        }
        for (term, line) in lines.iter().enumerate() {
            let line = W::load::<_, Wide<_, T>>(simd, line);
            for (index, part) in line.as_slice().chunks(width).enumerate() {
                to[(index * depth + term) * width..][..width].copy_from_slice(part);
            }
        }
    });
}

/// The elements of a kept copy. A long, thin matrix would be mostly padding, and has none: it is
/// packed as it is used, with the same bits.
pub fn padded_len([k, n]: [usize; 2], width: usize) -> Option<usize> {
    let padded = n.next_multiple_of(width);
    k.checked_mul(padded).filter(|&len| len <= 1 << 20 || padded < 4 * n)
}

pub fn key(b: &Input, panel_width: usize) -> PackedKey {
    let matrix = Grid::plane(b, 0);
    let (size, strides) = (matrix.size(), matrix.strides());
    PackedKey { offset: b.offset(), size, strides, panel_width, window: Default::default() }
}
