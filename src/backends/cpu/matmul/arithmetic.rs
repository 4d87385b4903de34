//! Chooses the number format in which a matrix product multiplies its operands.

use super::{blocking::k_block_depth, narrow};
use crate::{
    backends::cpu::simd::Isa,
    base::{DType, Encoding, Precision, Result},
};

/// The type of the operands in the inner loop. It applies to matrix products, convolutions and attention alike.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Arithmetic {
    /// `f32` or `f64` operands, accumulated in the same type.
    Floats,
    /// bf16 operands, accumulated in `f32`.
    Bf16,
    /// int8 operands, accumulated in `i32`.
    Int8,
}

impl Arithmetic {
    /// Chooses for float operands of these dtypes: bf16 if it is allowed and is faster on this processor.
    #[inline]
    pub fn of(isa: Isa, precision: Precision, operands: [DType; 2]) -> Arithmetic {
        let may_be_bf16 =
            |dtype| dtype == DType::BF16 || dtype == DType::F32 && precision.allows_bf16();
        match operands.into_iter().all(may_be_bf16) && narrow::has_fast_bf16(isa) {
            true => Arithmetic::Bf16,
            false => Arithmetic::Floats,
        }
    }

    /// Chooses for a left operand of dtype `left` that is multiplied by encoded `weights`.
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

    /// Falls back to floats if an `[m, n, k]` product is too thin to repay the cost of rounding its operands.
    #[inline]
    pub fn unless_thin(self, [m, n, k]: [usize; 3]) -> Arithmetic {
        if m.min(n) >= 12 && k >= 16 { self } else { Arithmetic::Floats }
    }

    #[inline]
    pub fn is_narrow(self) -> bool {
        self != Arithmetic::Floats
    }

    /// How many values along K one lane multiplies in one step. bf16 and int8 values share a 32-bit word.
    #[inline]
    pub fn values_in_word(self) -> usize {
        match self {
            Arithmetic::Floats => 1,
            Arithmetic::Bf16 => 2,
            Arithmetic::Int8 => 4,
        }
    }

    /// The depth of a K block when K is `k`. A K block has about the same size in bytes in each arithmetic.
    #[inline]
    pub fn k_block_depth(self, k: usize) -> usize {
        match self.values_in_word() {
            1 => k_block_depth(k),
            // AMX takes 16 words at a time.
            per_word => k_block_depth(k.div_ceil(per_word)).next_multiple_of(16) * per_word,
        }
    }

    /// Reserves the scratch in which the bf16 and int8 kernels round their left operand.
    pub fn reserve(self) -> Result<()> {
        if self.is_narrow() { narrow::reserve() } else { Ok(()) }
    }
}
