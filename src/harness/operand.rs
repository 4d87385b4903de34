//! Seeded random test operands, each of which is a view into a larger blob.

use std::fmt;

use crate::{
    base::{Convert, DType, Result, Scalar, Shape, with_element},
    blob::{Blob, View, ViewMut},
};

/// A SplitMix64 generator. The cases must not depend on the generator of the kernel table under test.
pub struct Dice(pub u64);

impl Dice {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound.max(1) as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn float_dtype(&mut self) -> DType {
        self.pick(&[DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16])
    }

    /// A random shape whose rank is in the range `rank`. One axis takes its size from `lengths`, and the others are
    /// short.
    pub fn shape(&mut self, rank: std::ops::RangeInclusive<usize>, lengths: &[usize]) -> Shape {
        let rank = *rank.start() + self.below(rank.count());
        let long = self.below(rank.max(1));
        let short: &[usize] = if rank <= 2 { &[1, 2, 3, 8, 17, 33] } else { &[1, 2, 3] };
        Shape::of((0..rank).map(|axis| self.pick(if axis == long { lengths } else { short })))
    }
}

/// The kind of values that an operand holds.
#[derive(Clone, Copy)]
pub enum Values {
    /// Integers from the first bound up to, but excluding, the second. Sums and products of small integers are exact.
    Whole(i64, i64),
    /// Fractions between -4 and 4.
    Moderate,
    /// Moderate values mixed with zeros, NaN, infinities and the extremes of each dtype's range.
    Special,
    Nan,
}

impl Values {
    pub const SMALL: Values = Values::Whole(-3, 4);

    fn draw(self, dice: &mut Dice, dtype: DType) -> Scalar {
        const FLOATS: [f64; 20] = [
            0.0,
            -0.0,
            1.0,
            -1.0,
            0.5,
            -2.5,
            2.0,
            -3.0,
            1e-7,
            -1e-40,
            5e-324,
            20.0,
            -90.0,
            300.0,
            65519.0,
            -1e10,
            1e300,
            f64::INFINITY,
            f64::NEG_INFINITY,
            f64::NAN,
        ];
        match self {
            Values::Whole(low, high) => {
                Scalar::Int(low + dice.below(high.abs_diff(low) as usize) as i64)
            }
            Values::Nan => Scalar::Float(f64::NAN),
            Values::Special if dice.below(3) == 0 => Scalar::Float(dice.pick(&FLOATS)),
            Values::Special if !dtype.is_float() && dtype != DType::Bool => {
                Scalar::Int(dice.bits() as i64 >> dice.below(64))
            }
            _ if !dtype.is_float() => Values::SMALL.draw(dice, dtype),
            _ => Scalar::Float((dice.bits() >> 11) as f64 / (1u64 << 50) as f64 - 4.0),
        }
    }
}

/// How an operand is laid out in its blob.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// Row-major, with a margin before and after.
    Dense,
    /// With the last two axes swapped.
    Transposed,
    /// With a margin around the last axis.
    Padded,
    /// With this axis stored last, reversed, and with a step of 2.
    Scrambled(usize),
    /// Broadcast along this axis. For inputs only.
    Repeated(usize),
}

pub struct Operand {
    pub blob: Blob,
    shape: Shape,
    placement: Placement,
    /// The number of elements before, and also after, a dense operand.
    margin: usize,
}

/// Most margins keep the operand aligned, as most real operands are, because kernels use vector loads only on aligned
/// operands.
const MARGINS: [usize; 3] = [16, 16, 19];

impl Operand {
    pub fn new(
        dice: &mut Dice,
        shape: Shape,
        dtype: DType,
        values: Values,
        placement: Placement,
    ) -> Operand {
        let (mut stored, last) = (shape.clone(), shape.len().saturating_sub(1));
        let placement = if shape.is_empty() { Placement::Dense } else { placement };
        let margin = dice.pick(&MARGINS);
        match placement {
            Placement::Dense => stored = [shape.iter().product::<usize>() + 2 * margin].into(),
            Placement::Transposed => stored.0.swap(last.saturating_sub(1), last),
            Placement::Padded => stored.0[last] += 3,
            Placement::Scrambled(axis) => {
                stored.0.swap(axis, last);
                stored.0[last] *= 2;
            }
            Placement::Repeated(axis) => stored.0[axis] = 1,
        }
        let len = stored.iter().product();
        let blob = with_element!(dtype, T => {
            Blob::from_vec(stored, (0..len).map(|_| T::from_scalar(values.draw(dice, dtype))).collect::<Vec<T>>())
        });
        Operand { blob: blob.expect("the data has the shape's length"), shape, placement, margin }
    }
}

/// Slices the operand out of the whole blob. It is a macro because the steps are the same for `View` and `ViewMut`.
macro_rules! place {
    ($operand:expr, $whole:expr) => {{
        let (shape, margin, whole) = (&$operand.shape, $operand.margin, $whole);
        match $operand.placement {
            Placement::Dense => {
                whole.slice(0, margin..margin + shape.iter().product::<usize>())?.reshape(shape)
            }
            Placement::Transposed => whole.swap_axes(shape.len().saturating_sub(2) as isize, -1),
            Placement::Padded => whole.slice(-1, 1..1 + shape[shape.len() - 1]),
            Placement::Scrambled(axis) => whole.step(-1, -2)?.swap_axes(axis as isize, -1),
            Placement::Repeated(_) => Ok(whole),
        }
    }};
}

impl Operand {
    pub fn view(&self) -> Result<View<'_>> {
        place!(self, self.blob.view())?.broadcast(&self.shape)
    }

    /// Returns the operand's view into `copy`, which is a copy of its blob.
    pub fn place_in<'a>(&self, copy: &'a mut Blob) -> Result<ViewMut<'a>> {
        place!(self, copy.view_mut())
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} {:?}", self.blob.dtype(), self.shape, self.placement)
    }
}
