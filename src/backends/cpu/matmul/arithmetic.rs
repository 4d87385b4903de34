//! The choice of what a product multiplies in.

use super::{blocking::slab_depth, narrow};
use crate::{
    backends::cpu::simd::Isa,
    base::{DType, Encoding, Precision, Result},
};

/// The type of the factors in the inner loop. Products, convolutions and attention all take one.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Arithmetic {
    /// `f32` or `f64`, with sums of the same type.
    Floats,
    /// With `f32` sums.
    Bf16,
    /// With `i32` sums.
    Int8,
}

impl Arithmetic {
    /// For float factors of these dtypes: bf16 if that is allowed and is faster here.
    #[inline]
    pub fn of(isa: Isa, precision: Precision, factors: [DType; 2]) -> Arithmetic {
        let may_be_bf16 =
            |dtype| dtype == DType::BF16 || dtype == DType::F32 && precision.allows_bf16();
        match factors.into_iter().all(may_be_bf16) && narrow::has_fast_bf16(isa) {
            true => Arithmetic::Bf16,
            false => Arithmetic::Floats,
        }
    }

    /// For a left factor of this dtype, by weights in this encoding.
    pub fn of_encoded(
        isa: Isa,
        precision: Precision,
        left: DType,
        weights: Encoding,
    ) -> Arithmetic {
        match weights {
            Encoding::I8 => Arithmetic::Int8,
            Encoding::BF16 => Arithmetic::of(isa, precision, [left, DType::BF16]),
            _ => Arithmetic::Floats,
        }
    }

    /// Floats instead, for a product of `[m, n, k]` that is too thin to make up for rounding its factors.
    #[inline]
    pub fn unless_thin(self, [m, n, k]: [usize; 3]) -> Arithmetic {
        if m.min(n) >= 12 && k >= 16 { self } else { Arithmetic::Floats }
    }

    #[inline]
    pub fn is_narrow(self) -> bool {
        self != Arithmetic::Floats
    }

    /// The terms that one lane multiplies in one step. Narrow ones share a 32-bit word.
    #[inline]
    pub fn terms_in_word(self) -> usize {
        match self {
            Arithmetic::Floats => 1,
            Arithmetic::Bf16 => 2,
            Arithmetic::Int8 => 4,
        }
    }

    /// The terms of a slab, out of `k`. A slab has about the same bytes in each arithmetic.
    #[inline]
    pub fn slab_depth(self, k: usize) -> usize {
        match self.terms_in_word() {
            1 => slab_depth(k),
            // AMX takes 16 words at a time.
            terms => slab_depth(k.div_ceil(terms)).next_multiple_of(16) * terms,
        }
    }

    /// Reserves the scratch in which tiles round their left factor.
    pub fn reserve(self) -> Result<()> {
        if self.is_narrow() { narrow::reserve() } else { Ok(()) }
    }
}
