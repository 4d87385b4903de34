//! The bit layout of each GGUF block type. The encoders, the decoders and every device's kernels are driven by this one
//! description.
//!
//! A block is divided into *sub-blocks* of 16 or 32 weights. If `d` and `m` are the block's two `f16` values, a weight
//! is `d * scale * code + floor`. `scale` is a small integer per sub-block, or 1. [`Floor`] defines the additive
//! offset.

use half::f16;

use super::Encoding;

/// The number of weights that are read or written together.
pub const RUN: usize = 16;

/// The position, within a block, of a bit-packed list of `width`-bit numbers.
///
/// The first `run` numbers take the low bits of `run` bytes. The next `run` numbers start `step` bits later, and so on
/// until those bytes are full. The list then continues in the next `run` bytes.
#[derive(Clone, Copy)]
pub struct Field {
    /// The offset of the first number, in bits from the start of the block.
    pub first: usize,
    /// Bits per number: 1, 2, 4 or 8, or 0 if the field is absent.
    pub width: usize,
    pub run: usize,
    pub step: usize,
}

/// A list of integers, each of which is `((low | high << low.width) ^ flip) - zero`.
#[derive(Clone, Copy)]
pub struct Integers {
    pub low: Field,
    pub high: Field,
    pub flip: u8,
    pub zero: u8,
}

#[derive(Clone, Copy)]
pub enum Floor {
    Zero,
    /// The floor is `m`.
    OfBlock,
    /// The floor is `-m` times one of these integers.
    OfSubBlock(Integers),
}

#[derive(Clone, Copy)]
pub struct Blocks {
    pub len: usize,
    pub sub_len: usize,
    pub bytes: usize,
    /// The byte offset of `d`. It is followed by `m`, if the block has one.
    pub first_half: usize,
    /// The number of 16-bit values that start at `first_half`. The rest of the block consists of 32-bit words.
    pub halves: usize,
    pub codes: Integers,
    /// A lookup table from code to value, or `None` if each code is its own value.
    pub levels: Option<[i8; 16]>,
    pub scales: Option<Integers>,
    pub floor: Floor,
}

const fn field(byte: usize, width: usize, run: usize) -> Field {
    Field { first: 8 * byte, width, run, step: width }
}

const fn joined(low: Field, high: Field, zero: u8) -> Integers {
    Integers { low, high, flip: 0, zero }
}

const fn plain(low: Field, zero: u8) -> Integers {
    joined(low, Field::ABSENT, zero)
}

const fn signed_bytes(byte: usize) -> Integers {
    Integers { flip: 128, ..plain(field(byte, 8, RUN), 128) }
}

/// A block of 32 weights.
const fn small(bytes: usize, codes: Integers, floor: Floor) -> Blocks {
    let halves = if matches!(floor, Floor::Zero) { 1 } else { 2 };
    let (len, levels, scales) = (32, None, None);
    Blocks { len, sub_len: len, bytes, first_half: 0, halves, codes, levels, scales, floor }
}

/// A block of 256 weights with sub-blocks of 16. Its 16-bit values come last.
const fn fine(bytes: usize, codes: Integers, scales: Integers, floor: Floor) -> Blocks {
    let rest = small(bytes, codes, floor);
    let first_half = bytes - 2 * rest.halves;
    Blocks { len: 256, sub_len: 16, first_half, scales: Some(scales), ..rest }
}

/// `Q4_K` and `Q5_K` have their scales and floors in 12 bytes, with 6 bits for each.
const fn six_bit(bytes: usize, codes: Integers) -> Blocks {
    const fn sixes(byte: usize, step: usize) -> Integers {
        let high = Field { first: 8 * byte + 4, ..field(byte, 2, 4) };
        joined(Field { step, ..field(byte, 4, 4) }, high, 0)
    }
    let floor = Floor::OfSubBlock(sixes(8, 36));
    Blocks { len: 256, scales: Some(sixes(4, 64)), ..small(bytes, codes, floor) }
}

const NON_LINEAR: Option<[i8; 16]> =
    Some([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

impl Encoding {
    /// The block layout of this encoding, or `None` for floats and `I8`.
    #[inline]
    pub(crate) const fn blocks(self) -> Option<&'static Blocks> {
        macro_rules! layouts {
            ($($name:ident => $layout:expr,)*) => {
                match self {
                    $(Encoding::$name => Some(&const { $layout }),)*
                    Encoding::F32 | Encoding::F16 | Encoding::BF16 | Encoding::I8 => None,
                }
            };
        }
        use Floor::*;
        layouts! {
            Q8_0 => small(34, signed_bytes(2), Zero),
            Q4_0 => small(18, plain(field(2, 4, 16), 8), Zero),
            Q4_1 => small(20, plain(field(4, 4, 16), 0), OfBlock),
            Q5_0 => small(22, joined(field(6, 4, 16), field(2, 1, 1), 16), Zero),
            Q5_1 => small(24, joined(field(8, 4, 16), field(4, 1, 1), 0), OfBlock),
            Q2_K => {
                let scales = field(0, 4, 16);
                let floors = plain(Field { first: 4, ..scales }, 0);
                fine(84, plain(field(16, 2, 32), 0), plain(scales, 0), OfSubBlock(floors))
            },
            Q3_K => {
                let scales = joined(field(96, 4, 8), field(104, 2, 4), 32);
                fine(110, joined(field(32, 2, 32), field(0, 1, 32), 4), scales, Zero)
            },
            Q4_K => six_bit(144, plain(field(16, 4, 32), 0)),
            Q5_K => six_bit(176, joined(field(48, 4, 32), field(16, 1, 32), 0)),
            Q6_K => fine(210, joined(field(0, 4, 64), field(128, 2, 32), 32), signed_bytes(192), Zero),
            IQ4_NL => Blocks { levels: NON_LINEAR, ..small(18, plain(field(2, 4, 16), 0), Zero) },
            IQ4_XS => Blocks {
                len: 256,
                halves: 2,
                levels: NON_LINEAR,
                scales: Some(joined(field(4, 4, 1), field(2, 2, 1), 32)),
                ..small(136, plain(field(8, 4, 16), 0), Zero)
            },
        }
    }
}

impl Field {
    pub const ABSENT: Field = field(0, 0, RUN);

    /// How many numbers fit in `run` bytes.
    #[inline(always)]
    pub const fn span(self) -> usize {
        self.run * (8 >> (self.width.trailing_zeros() % 4))
    }

    /// The bit offset of number `index` within the block. Runs and spans are powers of two.
    #[inline(always)]
    pub const fn bit(self, index: usize) -> usize {
        let (run, span) = (self.run.trailing_zeros(), self.span().trailing_zeros());
        let byte = (index >> span << run) + (index & (self.run - 1));
        self.first + 8 * byte + ((index & (self.span() - 1)) >> run) * self.step
    }

    #[inline(always)]
    pub const fn mask(self) -> u8 {
        ((1u32 << self.width) - 1) as u8
    }

    /// Reads `N` numbers starting at index `first`, which must be a multiple of `N`.
    #[inline(always)]
    fn get<const N: usize>(self, block: &[u8], first: usize) -> [u8; N] {
        let (bit, mask) = (self.bit(first), self.mask());
        match block[bit / 8..].first_chunk::<N>().filter(|_| N <= self.run) {
            Some(bytes) => bytes.map(|byte| byte >> (bit % 8) & mask),
            None => std::array::from_fn(|at| {
                let bit = self.bit(first + at);
                block[bit / 8] >> (bit % 8) & mask
            }),
        }
    }

    /// The inverse of [`Field::get`]. The destination bits must be 0.
    #[inline(always)]
    fn put<const N: usize>(self, block: &mut [u8], first: usize, numbers: [u8; N]) {
        let (bit, mask) = (self.bit(first), self.mask());
        match block[bit / 8..].first_chunk_mut::<N>().filter(|_| N <= self.run) {
            Some(bytes) => (0..N).for_each(|at| bytes[at] |= (numbers[at] & mask) << (bit % 8)),
            None => (0..N).for_each(|at| {
                let bit = self.bit(first + at);
                block[bit / 8] |= (numbers[at] & mask) << (bit % 8)
            }),
        }
    }
}

impl Integers {
    pub const fn bits(self) -> usize {
        self.low.width + self.high.width
    }

    /// The smallest and the largest representable integer.
    pub fn range(self) -> [f32; 2] {
        [0, (1 << self.bits()) - 1].map(|it: i16| f32::from(it - i16::from(self.zero)))
    }

    /// Reads `N` integers starting at index `first`, which must be a multiple of `N`.
    #[inline]
    fn get<const N: usize>(self, block: &[u8], first: usize) -> [i8; N] {
        let [low, high] = [self.low, self.high].map(|field| field.get::<N>(block, first));
        std::array::from_fn(|at| {
            let bits = low[at] | high[at] << (self.low.width % 8);
            (bits ^ self.flip).wrapping_sub(self.zero).cast_signed()
        })
    }

    /// The inverse of [`Integers::get`]. The destination bits must be 0.
    #[inline]
    pub fn put<const N: usize>(self, block: &mut [u8], first: usize, integers: [i8; N]) {
        let bits = integers.map(|it| it.cast_unsigned().wrapping_add(self.zero) ^ self.flip);
        self.low.put(block, first, bits);
        self.high.put(block, first, bits.map(|it| it >> (self.low.width % 8)));
    }
}

impl Blocks {
    pub const fn words(&self) -> usize {
        (self.bytes - 2 * self.halves) / 4
    }

    pub const fn first_word(&self) -> usize {
        if self.first_half == 0 { 2 * self.halves } else { 0 }
    }

    pub const fn has_floor(&self) -> bool {
        !matches!(self.floor, Floor::Zero)
    }

    /// How many of the 16-bit values are floats: 1 for `d` alone, or 2 for `d` and `m`.
    pub const fn floats(&self) -> usize {
        1 + self.has_floor() as usize
    }

    /// Whether the decoded codes need the full range of a signed byte.
    pub const fn has_byte_codes(&self) -> bool {
        self.levels.is_some() || self.codes.bits() == 8
    }

    pub fn float(&self, block: &[u8], index: usize) -> f32 {
        let at = self.first_half + 2 * index;
        f16::from_le_bytes([block[at], block[at + 1]]).into()
    }

    pub fn decode(&self, block: &[u8], weights: &mut [f32]) {
        let d = self.float(block, 0);
        for (first, weights) in (0..).step_by(RUN).zip(weights.as_chunks_mut::<RUN>().0) {
            let one = |list: Integers| f32::from(list.get::<1>(block, first / self.sub_len)[0]);
            let step = d * self.scales.map_or(1.0, one);
            let floor = match self.floor {
                Floor::Zero => -0.0,
                Floor::OfBlock => self.float(block, 1),
                Floor::OfSubBlock(floors) => -(self.float(block, 1) * one(floors)),
            };
            let codes = self.codes.get::<RUN>(block, first);
            let codes =
                self.levels.map_or(codes, |levels| codes.map(|it| levels[it as usize % 16]));
            *weights = codes.map(|code| step * f32::from(code) + floor);
        }
    }
}
