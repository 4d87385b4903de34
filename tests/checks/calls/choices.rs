//! Turns the fuzzer's bytes into arguments: mostly ordinary values, and sometimes edge cases.

use arbitrary::Unstructured;
use blobmath::{DType::*, *};

/// The most elements that a valid call gets. Larger shapes only test that they are rejected.
pub const MOST: usize = 40_000;

pub const SPECIAL: [f64; 16] = [
    f64::NAN,
    f64::INFINITY,
    f64::NEG_INFINITY,
    -0.0,
    f64::MAX,
    f32::MIN as f64,
    65_504.0,
    5e-324,
    1e-42,
    255.0,
    -128.0,
    2_147_483_648.0,
    -9.3e18,
    1.9e19,
    88.5,
    -0.5,
];

const HALF: u32 = usize::BITS / 2;
const HUGE: [usize; 5] =
    [1 << (HALF - 1), (1 << HALF) + 1, 1 << (HALF + 8), isize::MAX as usize, usize::MAX];

pub struct Choices<'a>(pub Unstructured<'a>);

impl Choices<'_> {
    pub fn below(&mut self, end: usize) -> usize {
        self.0.choose_index(end).unwrap_or(0)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    pub fn dtype(&mut self) -> DType {
        match self.one_in(3) {
            true => self.pick(&[Bool, U8, I8, U16, I16, U32, I32, U64, I64]),
            false => self.pick(&[F32, F32, F64, F16, BF16]),
        }
    }

    pub fn scalar(&mut self) -> f64 {
        if self.one_in(10) {
            self.pick(&SPECIAL)
        } else {
            self.pick(&[1.0, 0.0, 2.0, 1.0, -1.0, 0.5])
        }
    }

    pub fn count(&mut self) -> usize {
        if self.one_in(12) { self.pick(&HUGE) } else { self.below(5) }
    }

    pub fn axis(&mut self) -> isize {
        if self.one_in(16) {
            self.pick(&[isize::MIN, isize::MAX, 4, -5])
        } else {
            self.pick(&[0, -1, 0, -1, 1, -2, 2])
        }
    }

    /// Picks an axis size that is small, or close to the width of a vector, a tile or a K block.
    pub fn extent(&mut self) -> usize {
        match self.below(40) {
            0..22 => self.pick(&[2, 3, 1, 4, 5, 7]),
            22..34 => self.pick(&[8, 13, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65]),
            34..38 => self.pick(&[127, 130, 257, 300, 600, 1025, 4097, 20_000]),
            38 => 0,
            _ => self.pick(&HUGE),
        }
    }

    pub fn shape(&mut self) -> Vec<usize> {
        let rank = if self.one_in(40) {
            self.pick(&[7, 31, 32, 33])
        } else {
            self.pick(&[2, 1, 2, 3, 0, 4])
        };
        let mut shape: Vec<_> = match rank {
            ..7 => (0..rank).map(|_| self.extent()).collect(),
            _ => (0..rank).map(|_| self.pick(&[1, 1, 1, 2])).collect(),
        };
        if len_of(&shape) > MOST && !self.one_in(4) {
            shape[self.below(rank)] = self.below(2);
        }
        shape
    }
}

pub fn len_of(shape: &[usize]) -> usize {
    shape.iter().fold(1, |len, &extent| len.saturating_mul(extent))
}
