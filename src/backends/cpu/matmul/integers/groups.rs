//! Unpacks and multiplies one *group* of quantised weights: 32 values along K, for as many columns as a vector has
//! lanes.
//!
//! `E` is the discriminant of the encoding. The block layout is therefore a constant, and the compiler keeps only the
//! instructions that this layout needs.
#![expect(clippy::needless_range_loop, reason = "plain indices keep the vectors in registers")]

use fearless_simd::{i8x16, prelude::*};
use half::f16;

use super::{
    Sums,
    dots::Dots,
    rounding::{RoundedGroup, SCALE, STARTS},
};
use crate::{
    backends::cpu::simd::Stored,
    base::{
        Encoding, GROUP, PANEL,
        blocks::{Blocks, Field, Floor, Integers, RUN},
    },
};

pub const fn layout(discriminant: usize) -> Blocks {
    *Encoding::ALL[discriminant].blocks().expect("the encoding is block-quantised")
}

/// Some columns of one block of a panel.
#[derive(Clone, Copy)]
pub struct Columns<'a, S, const E: usize> {
    simd: S,
    block: &'a [u8],
    first: usize,
}

pub struct Group<S: Simd> {
    /// Each lane of each vector holds four consecutive codes along K, one in each byte.
    codes: [S::i32s; 8],
    /// The scale of each of the group's one or two sub-blocks.
    steps: [S::f32s; 2],
    floors: [S::f32s; 2],
}

const EACH_BYTE: i32 = 0x0101_0101;

impl<'a, S: Simd, const E: usize> Columns<'a, S, E> {
    const LAYOUT: Blocks = layout(E);

    #[inline(always)]
    pub fn new(simd: S, block: &'a [u8], first: usize) -> Self {
        Columns { simd, block, first }
    }

    #[inline(always)]
    pub fn unpack<D: Dots<S>>(self, group: usize) -> Group<S> {
        let (layout, zeros) = (Self::LAYOUT, S::i32s::splat(self.simd, 0));
        let d = self.float(0);
        let mut unpacked = Group { codes: [zeros; 8], steps: [d; 2], floors: [d; 2] };
        for quad in 0..8 {
            unpacked.codes[quad] = self.codes::<D>(group * GROUP + quad / 4 * RUN, quad % 4);
        }
        for sub in 0..GROUP / layout.sub_len {
            let index = group * (GROUP / layout.sub_len) + sub;
            if let Some(scales) = layout.scales {
                unpacked.steps[sub] = d * self.integer(scales, index);
            }
            match layout.floor {
                Floor::Zero => {}
                Floor::OfBlock => unpacked.floors[sub] = self.float(1),
                Floor::OfSubBlock(floors) => {
                    unpacked.floors[sub] = -self.float(1) * self.integer(floors, index)
                }
            }
        }
        unpacked
    }

    /// Unpacks four codes, the `quad`th four of the run that starts at index `first`. The codes keep an offset, which
    /// `rounding` compensates for.
    #[inline(always)]
    fn codes<D: Dots<S>>(self, first: usize, quad: usize) -> S::i32s {
        let Integers { low, high, .. } = Self::LAYOUT.codes;
        let mut codes = self.four(low, first, quad);
        if const { Self::LAYOUT.codes.high.run == 1 } {
            // The high bits of the four codes are neighbours. The multiplication spreads them out, one to each byte.
            let bits = self.word_from(high.bit(first) + 4 * quad, 0) & 15;
            codes |= (bits * (0x0020_4081 << low.width)) & (EACH_BYTE << low.width);
        } else if const { Self::LAYOUT.codes.high.width > 0 } {
            codes |= self.four(high, first, quad) << low.width as u32;
        }
        if const { Self::LAYOUT.levels.is_some() } {
            let levels =
                i8x16::from_slice(self.simd, &const { Self::LAYOUT.levels }.unwrap_or_default());
            codes = S::i8s::block_splat(levels)
                .swizzle_dyn_within_blocks(codes.bitcast::<S::u8s>())
                .bitcast();
        }
        if const { Self::LAYOUT.has_byte_codes() && !D::TAKES_SIGNED } {
            codes ^ (EACH_BYTE << 7)
        } else {
            codes
        }
    }

    #[inline(always)]
    fn four(self, field: Field, first: usize, quad: usize) -> S::i32s {
        // A run starts on a word boundary, so only the bit position within a byte is left to shift out.
        let bit = field.bit(first);
        (self.word_from(bit / 8 * 8, quad) >> (bit % 8) as u32)
            & EACH_BYTE.wrapping_mul(field.mask().into())
    }

    #[inline(always)]
    fn integer(self, Integers { low, high, flip, zero }: Integers, index: usize) -> S::f32s {
        let mut bits = self.number(low, index);
        if high.width > 0 {
            bits |= self.number(high, index) << low.width as u32;
        }
        ((bits ^ i32::from(flip)) - i32::from(zero)).to_float()
    }

    #[inline(always)]
    fn number(self, field: Field, index: usize) -> S::i32s {
        let (bit, mask) = (field.bit(index), i32::from(field.mask()));
        if field.first >= 8 * Self::LAYOUT.first_word() {
            return self.word_from(bit, 0) & mask;
        }
        let (halves, mut words) = (self.halves(bit / 16), [0; PANEL]);
        for lane in 0..S::i32s::LEN {
            words[lane] = i32::from(halves[lane].to_bits());
        }
        (S::i32s::from_slice(self.simd, &words[..S::i32s::LEN]) >> (bit % 16) as u32) & mask
    }

    /// Loads the word that holds `bit`, or the word `later` words after it, and shifts it right by that bit's position.
    /// `bit` counts from the start of the block as a file stores it.
    #[inline(always)]
    fn word_from(self, bit: usize, later: usize) -> S::i32s {
        let bit = bit - 8 * Self::LAYOUT.first_word();
        let bytes = &self.block[4 * ((bit / 32 + later) * PANEL + self.first)..][..S::u8s::LEN];
        S::u8s::from_slice(self.simd, bytes).bitcast::<S::i32s>() >> (bit % 32) as u32
    }

    #[inline(always)]
    fn halves(self, index: usize) -> [f16; PANEL] {
        let start = (4 * Self::LAYOUT.words() + 2 * index) * PANEL + 2 * self.first;
        let mut halves = [f16::ZERO; PANEL];
        bytemuck::cast_slice_mut(&mut halves[..S::f32s::LEN])
            .copy_from_slice(&self.block[start..][..2 * S::f32s::LEN]);
        halves
    }

    #[inline(always)]
    fn float(self, index: usize) -> S::f32s {
        <f16 as Stored<f32>>::load(self.simd, &self.halves(index))
    }
}

/// Adds the products of `R` rows with `P` panels to `sums`, starting at `stream` and `lane`.
#[inline(always)]
pub fn add<S: Simd, D: Dots<S>, const E: usize, const P: usize, const R: usize>(
    dots: D,
    weights: &[Group<S>; P],
    rows: &[RoundedGroup; R],
    sums: &mut [Sums; R],
    [stream, lane]: [usize; 2],
) {
    let has_two = const { layout(E).sub_len < GROUP };
    let first = dots_of::<S, D, E, P, R>(dots, weights, rows, 0);
    let second = if const { layout(E).sub_len < GROUP } {
        dots_of::<S, D, E, P, R>(dots, weights, rows, 1)
    } else {
        first
    };
    for row in 0..R {
        let float = |at: usize| f32::from_bits(rows[row][at].cast_unsigned());
        for at in 0..P {
            let (Group { steps, floors, .. }, sums) =
                (&weights[at], &mut sums[row][stream + at][lane..][..S::f32s::LEN]);
            let (mut sum, dot) =
                (S::f32s::from_slice(dots.simd(), sums), first[row][at].to_float::<S::f32s>());
            if const { layout(E).has_floor() } {
                for sub in 0..1 + usize::from(has_two) {
                    sum = floors[sub].mul_add(float(STARTS + sub), sum);
                }
            }
            match has_two {
                true => dot
                    .mul_add(steps[0], second[row][at].to_float::<S::f32s>() * steps[1])
                    .mul_add(float(SCALE), sum),
                false => dot.mul_add(steps[0] * float(SCALE), sum),
            }
            .store_slice(sums);
        }
    }
}

/// The integer dot products of one sub-block.
#[inline(always)]
fn dots_of<S: Simd, D: Dots<S>, const E: usize, const P: usize, const R: usize>(
    dots: D,
    weights: &[Group<S>; P],
    rows: &[RoundedGroup; R],
    sub: usize,
) -> [[S::i32s; P]; R] {
    let (words, bits) = const {
        (layout(E).sub_len / 4, if layout(E).has_byte_codes() { 8 } else { layout(E).codes.bits() })
    };
    let (mut starts, mut codes, mut activations) = ([0; R], [&[][..]; P], [&[][..]; R]);
    for at in 0..P {
        codes[at] = &weights[at].codes[sub * words..][..words];
    }
    for row in 0..R {
        activations[row] = &rows[row][sub * words..][..words];
        if const { !(layout(E).has_floor() || layout(E).has_byte_codes() && D::TAKES_SIGNED) } {
            starts[row] = rows[row][STARTS + sub];
        }
    }
    dots.add_tile(bits, starts, codes, activations)
}
