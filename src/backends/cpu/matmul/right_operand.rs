//! The representations of a product's right operand.

use std::ops::Range;

use super::{
    Arithmetic,
    encoded::Encoded,
    integers::Rounded,
    pack::Prepacked,
    tile::{self, Panels},
};
use crate::backends::cpu::{
    epilogue::Prefix,
    memory::{Grid, GridMut, Prefetcher, Scratch},
    simd::{Isa, Real},
};

/// The K x N right operand of a product, or a part of it.
#[derive(Clone, Copy)]
pub enum RightOperand<'a, T> {
    /// An unpacked matrix of any float dtype.
    Strided(Grid<'a>),
    Packed(Prepacked<'a, T>),
    /// Encoded panels of floats or of `I8`.
    Encoded(Encoded<'a>),
    /// Block-quantised weights, together with the rows of `a` quantised to int8.
    Blocks(Encoded<'a>, Rounded<'a>),
}

impl<'a, T: Real> RightOperand<'a, T> {
    pub fn size(self) -> [usize; 2] {
        match self {
            RightOperand::Strided(grid) => grid.size(),
            RightOperand::Packed(packed) => packed.size(),
            RightOperand::Encoded(encoded) | RightOperand::Blocks(encoded, _) => encoded.size(),
        }
    }

    /// A sub-matrix. `k_range` must start at a K block, and `columns` at a panel.
    pub fn part(self, k_range: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            RightOperand::Strided(grid) => {
                RightOperand::Strided(grid.rows(k_range).columns(columns))
            }
            RightOperand::Packed(packed) => RightOperand::Packed(packed.part(k_range, columns)),
            RightOperand::Encoded(encoded) => RightOperand::Encoded(encoded.part(k_range, columns)),
            RightOperand::Blocks(encoded, a) => RightOperand::Blocks(
                encoded.part(k_range.clone(), columns),
                a.from([0, k_range.start]),
            ),
        }
    }

    /// Prepares one K block for the micro-kernels. With `reads_in_place`, it is left unpacked as far as possible.
    pub fn k_block(
        self,
        isa: Isa,
        arithmetic: Arithmetic,
        k_range: Range<usize>,
        reads_in_place: bool,
        scratch: &'a mut Scratch,
    ) -> KBlock<'a, T> {
        match self {
            RightOperand::Strided(grid) => {
                KBlock::of(isa, arithmetic, grid.rows(k_range), reads_in_place, scratch)
            }
            RightOperand::Packed(packed) => KBlock([None, Some(packed.panels(k_range))]),
            RightOperand::Encoded(_) | RightOperand::Blocks(..) => {
                unreachable!("encoded and block-quantised operands have their own loops")
            }
        }
    }
}

/// One K block of `b`: first the columns that are read in place, then the columns that are packed. Either part may be
/// absent.
pub struct KBlock<'a, T>([Option<Panels<'a, T>>; 2]);

impl<'a, T: Real> KBlock<'a, T> {
    pub fn of(
        isa: Isa,
        arithmetic: Arithmetic,
        k_block: Grid<'a>,
        reads_in_place: bool,
        scratch: &'a mut Scratch,
    ) -> Self {
        let ([depth, n], width) = (k_block.size(), tile::panel_width::<T>(isa));
        let unpacked = match reads_in_place && !arithmetic.is_narrow() {
            true if tile::has_whole_vectors::<T>(isa, k_block) => n,
            true => n - n % width,
            false => 0,
        };
        let packed = (unpacked < n).then(|| {
            let words = depth.div_ceil(arithmetic.values_in_word());
            let room = scratch.get::<T>(words * (n - unpacked).next_multiple_of(width));
            Panels::pack(isa, arithmetic, k_block.columns(unpacked..n), room)
        });
        KBlock([
            (unpacked > 0).then(|| Panels::in_place(isa, k_block.columns(0..unpacked))),
            packed,
        ])
    }

    pub fn multiply(
        &self,
        isa: Isa,
        scale: [T; 2],
        prefix: &Prefix,
        a: Grid,
        mut c: GridMut,
        mut prefetcher: Prefetcher,
    ) {
        let mut first = 0;
        for panels in self.0.iter().flatten() {
            let columns = first..first + panels.columns();
            first = columns.end;
            tile::multiply_then(
                isa,
                scale,
                &prefix.at([0, columns.start]),
                a,
                panels,
                c.columns(columns),
                &mut prefetcher,
            );
        }
    }
}
