//! The kinds of right-hand factor.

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

/// A row for each term.
#[derive(Clone, Copy)]
pub enum Factor<'a, T> {
    /// Of any float dtype.
    Strided(Grid<'a>),
    Packed(Prepacked<'a, T>),
    /// Floats, or `I8`.
    Encoded(Encoded<'a>),
    /// With the rows of `a` as they meet it.
    Blocks(Encoded<'a>, Rounded<'a>),
}

impl<'a, T: Real> Factor<'a, T> {
    pub fn size(self) -> [usize; 2] {
        match self {
            Factor::Strided(grid) => grid.size(),
            Factor::Packed(packed) => packed.size(),
            Factor::Encoded(encoded) | Factor::Blocks(encoded, _) => encoded.size(),
        }
    }

    /// The part must start at a slab and at a panel.
    pub fn part(self, terms: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Factor::Strided(grid) => Factor::Strided(grid.rows(terms).columns(columns)),
            Factor::Packed(packed) => Factor::Packed(packed.part(terms, columns)),
            Factor::Encoded(encoded) => Factor::Encoded(encoded.part(terms, columns)),
            Factor::Blocks(encoded, a) => {
                Factor::Blocks(encoded.part(terms.clone(), columns), a.from([0, terms.start]))
            }
        }
    }

    /// One slab, made ready for the tiles. It stays where it is if it `reads_in_place` and can.
    pub fn slab(
        self,
        isa: Isa,
        arithmetic: Arithmetic,
        terms: Range<usize>,
        reads_in_place: bool,
        scratch: &'a mut Scratch,
    ) -> Slab<'a, T> {
        match self {
            Factor::Strided(grid) => {
                Slab::of(isa, arithmetic, grid.rows(terms), reads_in_place, scratch)
            }
            Factor::Packed(packed) => Slab([None, Some(packed.panels(terms))]),
            Factor::Encoded(_) | Factor::Blocks(..) => {
                unreachable!("these have loops of their own")
            }
        }
    }
}

/// Columns of `b`: first any that are read in place, then any that are packed.
pub struct Slab<'a, T>([Option<Panels<'a, T>>; 2]);

impl<'a, T: Real> Slab<'a, T> {
    pub fn of(
        isa: Isa,
        arithmetic: Arithmetic,
        slab: Grid<'a>,
        reads_in_place: bool,
        scratch: &'a mut Scratch,
    ) -> Self {
        let ([depth, n], width) = (slab.size(), tile::panel_width::<T>(isa));
        let unpacked = match reads_in_place && !arithmetic.is_narrow() {
            true if tile::has_whole_vectors::<T>(isa, slab) => n,
            true => n - n % width,
            false => 0,
        };
        let packed = (unpacked < n).then(|| {
            let words = depth.div_ceil(arithmetic.terms_in_word());
            let room = scratch.get::<T>(words * (n - unpacked).next_multiple_of(width));
            Panels::pack(isa, arithmetic, slab.columns(unpacked..n), room)
        });
        Slab([(unpacked > 0).then(|| Panels::in_place(isa, slab.columns(0..unpacked))), packed])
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
