//! A right operand in the panel layout of `base/encoding.rs`: a quantised matrix, the packed 16-bit copy that a blob
//! keeps, or a K block that has been packed for the bf16 and int8 kernels.

use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::{f32x16, prelude::*, u32x16};
use half::f16;

use super::{
    narrow,
    tile::{self, Panels},
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, Scratch, clear, convert},
        simd::{Isa, Real, Stored, Wide, vectorize},
    },
    base::{DType, Encoding, GROUP, PANEL, Result},
    memory::{HostBuffer, PackedKey},
    table::Input,
};

/// An encoded K x N matrix, or a part of one.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    pub encoding: Encoding,
    /// The bytes from the start of the first panel on.
    bytes: &'a [u8],
    /// The offset in bytes, within each panel, of this part's first row.
    skipped: usize,
    panel_bytes: usize,
    size: [usize; 2],
}

impl<'a> Encoded<'a> {
    pub fn new(encoding: Encoding, bytes: &'a [u8], size: [usize; 2]) -> Self {
        let (skipped, panel_bytes) =
            (PANEL * encoding.header_bytes(), encoding.panel_bytes(size[0]));
        Encoded { encoding, bytes, skipped, panel_bytes, size }
    }

    /// Views the panels of a `k` x `n` matrix. For `I8`, they must have K padded to whole quantisation blocks.
    pub fn padded(encoding: Encoding, bytes: &'a [u8], [k, n]: [usize; 2]) -> Self {
        let padded = if encoding == Encoding::I8 { k.next_multiple_of(GROUP) } else { k };
        Encoded::new(encoding, bytes, [padded, n])
    }

    /// The number of 32-bit words in the padded panels of a matrix of this size.
    pub fn words(encoding: Encoding, size: [usize; 2]) -> usize {
        Encoded::padded(encoding, &[], size).panel_bytes / 4 * size[1].div_ceil(PANEL)
    }

    /// Packs one K block into `room`. See [`narrow::pack_panels`].
    pub fn pack(isa: Isa, encoding: Encoding, k_block: Grid, room: &'a mut [u32]) -> Self {
        narrow::pack_panels(isa, encoding, k_block, room);
        Encoded::padded(encoding, bytemuck::cast_slice(room), k_block.size())
    }

    /// Packs a whole matrix of int8 or of 16-bit floats.
    pub fn pack_all(cpu: &Cpu, encoding: Encoding, matrix: Grid) -> Result<HostBuffer> {
        let [k, n] = matrix.size();
        let [words, panel_words] = [n, 1].map(|columns| Encoded::words(encoding, [k, columns]));
        let mut buffer = cpu.buffer::<u32>(words)?;
        let panels = buffer.as_mut_slice::<u32>(words).chunks_mut(panel_words);
        cpu.for_each_item(panels, k * n, |index, panel| {
            let columns = matrix.columns(index * PANEL..n.min((index + 1) * PANEL));
            if encoding != Encoding::F16 {
                return narrow::pack_panels(cpu.isa, encoding, columns, panel);
            }
            let mut panel = GridMut::over(panel, DType::F16, [k, PANEL]);
            if columns.size()[1] < PANEL {
                clear(panel.reborrow());
            }
            convert(cpu.isa, columns, panel.part([0; 2], columns.size()));
        });
        Ok(buffer)
    }

    /// The packed `I8` or 16-bit copy that the blob keeps of its matrix. The first call packs it.
    pub fn kept(cpu: &Cpu, b: &Input<'a>, dtype: DType) -> Option<Self> {
        let encoding = if dtype == DType::I8 { Encoding::I8 } else { Encoding::of_floats(dtype)? };
        let (copies, matrix) = (b.packed()?, Grid::plane(b, 0));
        let words =
            padded_len(matrix.size(), PANEL).map(|_| Encoded::words(encoding, matrix.size()))?;
        let buffer = copies
            .get_or_pack(key(b, PANEL, dtype), || Encoded::pack_all(cpu, encoding, matrix).ok())?;
        Some(Encoded::padded(encoding, buffer.as_slice(4 * words), matrix.size()))
    }

    #[inline]
    pub fn size(self) -> [usize; 2] {
        self.size
    }

    /// A sub-matrix. `k_range` must start at a quantisation block or a bf16 pair, and `columns` at a panel.
    #[inline]
    pub fn part(self, k_range: Range<usize>, columns: Range<usize>) -> Self {
        debug_assert!(columns.start.is_multiple_of(PANEL));
        Encoded {
            bytes: &self.bytes[columns.start / PANEL * self.panel_bytes..],
            skipped: self.skipped + self.encoding.panel_bytes_of(k_range.start),
            size: [k_range.len(), columns.len()],
            ..self
        }
    }

    /// As [`Encoded::part`], but a range that ends at `k`, the unpadded K, also includes the padding.
    #[inline]
    pub fn k_block(self, k_range: Range<usize>, k: usize, columns: Range<usize>) -> Self {
        self.part(k_range.start..if k_range.end == k { self.size[0] } else { k_range.end }, columns)
    }

    #[inline]
    pub fn panel(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.panel_bytes + self.skipped..]
            [..self.encoding.panel_bytes_of(self.size[0])]
    }

    /// The scales of a panel's columns, for `I8`.
    #[inline]
    pub fn header(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.panel_bytes..][..PANEL * self.encoding.header_bytes()]
    }

    /// The distance in bytes between the starts of consecutive panels.
    #[inline]
    pub fn panel_bytes(self) -> usize {
        self.panel_bytes
    }

    /// Widens these floats, which must be at most one K block, into the panels that the micro-kernels for `T` read.
    pub fn widened<T: Real>(self, isa: Isa, scratch: &'a mut Scratch) -> Panels<'a, T> {
        let (width, [depth, n]) = (tile::panel_width::<T>(isa), self.size);
        if self.encoding == Encoding::F32 && width == PANEL && n <= PANEL {
            return Panels::packed(bytemuck::cast_slice(self.panel(0)), self.size, width);
        }
        let panels = scratch.get::<T>(depth * n.next_multiple_of(width.max(PANEL)));
        self.widen_into(isa, panels);
        Panels::packed(panels, self.size, width)
    }

    /// As [`Encoded::widened`], into `panels`. That must have room for the columns padded to whole panels, both of the
    /// encoding and of the micro-kernel.
    pub fn widen_into<T: Real>(self, isa: Isa, panels: &mut [T]) {
        with_lane!(self.encoding.dtype(), widen::<T>(isa, self, panels));
    }
}

/// What one line of a float panel holds for each column: a single float, or a pair of bf16.
pub trait Lane<T: Real>: Pod {
    const VALUES: usize = 1;

    /// Widens a line. If its lanes hold pairs, `which` selects the first or the second value of each pair.
    fn widen<S: Simd>(simd: S, line: &[Self], which: usize) -> Wide<S, T>;
}

impl<T: Real> Lane<T> for T {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, line: &[T], _: usize) -> Wide<S, T> {
        <T as Stored<T>>::load(simd, line)
    }
}

impl<T: Real> Lane<T> for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, line: &[f16], _: usize) -> Wide<S, T> {
        <f16 as Stored<T>>::load(simd, line)
    }
}

/// A pair of bf16.
impl<T: Real> Lane<T> for u32 {
    const VALUES: usize = 2;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, line: &[u32], which: usize) -> Wide<S, T> {
        let pairs = u32x16::from_slice(simd, line);
        let floats: f32x16<S> =
            if which == 0 { pairs << 16u32 } else { pairs & 0xffff_0000 }.bitcast();
        Wide::<S, T>::from_slice(simd, bytemuck::cast_slice(floats.as_slice()))
    }
}

/// Calls `$function::<$T, W>`, where `W` is the [`Lane`] type of `$dtype` and `$T` is the compute type.
macro_rules! with_lane {
    ($dtype:expr, $function:ident::<$T:ty>($($argument:expr),*)) => {
        // The condition is a constant, so no code is generated that widens 16-bit floats to `f64`.
        if const { size_of::<$T>() == 8 } {
            $function::<$T, $T>($($argument),*)
        } else {
            match $dtype {
                $crate::base::DType::F16 => $function::<$T, half::f16>($($argument),*),
                $crate::base::DType::BF16 => $function::<$T, u32>($($argument),*),
                _ => $function::<$T, $T>($($argument),*),
            }
        }
    };
}
pub(super) use with_lane;

fn widen<T: Real, W: Lane<T>>(isa: Isa, from: Encoded, to: &mut [T]) {
    let (width, [depth, n]) = (tile::panel_width::<T>(isa), from.size);
    vectorize!(isa, simd => for first in (0..n).step_by(PANEL) {
        let lines = bytemuck::cast_slice::<u8, W>(from.panel(first / PANEL)).as_chunks::<PANEL>().0;
        let to = &mut to[first / width * depth * width + first % width..];
        for (index, line) in lines.iter().enumerate() {
            for which in 0..W::VALUES {
                let (k_index, line) = (index * W::VALUES + which, W::widen(simd, line, which));
                if k_index == depth {
                    break;
                } else if width >= PANEL {
                    line.store_slice(&mut to[k_index * width..][..PANEL]);
                    continue;
                }
                for (index, part) in line.as_slice().chunks(width).enumerate() {
                    to[(index * depth + k_index) * width..][..width].copy_from_slice(part);
                }
            }
        }
    });
}

/// The number of elements in a kept packed copy, including its padding. A long, thin matrix would be mostly padding, so
/// it gets `None`: it is packed on each use instead, which gives the same bits.
pub fn padded_len([k, n]: [usize; 2], width: usize) -> Option<usize> {
    let padded = n.next_multiple_of(width);
    k.checked_mul(padded).filter(|&len| len <= 1 << 20 || padded < 4 * n)
}

pub fn key(b: &Input, panel_width: usize, dtype: DType) -> PackedKey {
    let matrix = Grid::plane(b, 0);
    let (size, strides) = (matrix.size(), matrix.strides());
    PackedKey { offset: b.offset(), size, strides, panel_width, dtype, window: Default::default() }
}
