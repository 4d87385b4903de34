//! Encodes elements of any dtype as sort keys: unsigned integers of the same width that have the same order.

use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert},
        simd::{Integer, Isa, vectorize_plainly},
    },
    base::{DType, Order},
};

/// The mapping from elements to keys for one dtype and sort order. NaN counts as the greatest value, and -0 equals 0.
#[derive(Clone, Copy)]
pub struct Coding<K> {
    /// The bits of a float's infinity, or 0 for an integer.
    infinity: K,
    /// The bits that are flipped in the last step: the sign bit of a signed type, and in addition all bits for a
    /// descending order.
    flip: K,
}

impl<K: Integer> Coding<K> {
    const TOP: u32 = K::BITS - 1;

    pub fn new(dtype: DType, order: Order) -> Self {
        let infinity = match dtype {
            DType::F16 => half::f16::INFINITY.to_bits().into(),
            DType::BF16 => half::bf16::INFINITY.to_bits().into(),
            DType::F32 => f32::INFINITY.to_bits().into(),
            DType::F64 => f64::INFINITY.to_bits(),
            _ => 0,
        };
        let has_sign = !dtype.is_unsigned() && dtype != DType::Bool;
        let flip =
            u64::from(has_sign) << Self::TOP ^ if order == Order::Descending { !0 } else { 0 };
        Coding { infinity: K::of(infinity), flip: K::of(flip) }
    }

    #[inline(always)]
    fn is_float(self) -> bool {
        K::BITS > 8 && self.infinity != K::ZERO
    }

    /// Inverts the magnitude bits of a negative float, which would otherwise sort in the wrong direction.
    #[inline(always)]
    fn unfolded(bits: K) -> K {
        bits ^ K::ZERO.minus(bits.right(Self::TOP)).right(1)
    }

    #[inline(always)]
    fn of_float(self, bits: K) -> K {
        // Build the masks from the top bit of a difference, since few SIMD levels can compare unsigned lanes.
        let (most, mask) = (K::RANGE[1].right(1), |x: K| K::ZERO.minus(x.right(Self::TOP)));
        let (is_nan, is_zero) =
            (mask(self.infinity.minus(bits & most)), mask((bits & most).minus(K::ONE)));
        let bits = bits & !(is_nan | is_zero) | most & is_nan;
        Self::unfolded(bits) ^ self.flip
    }

    #[inline(always)]
    pub fn key(self, bits: K) -> K {
        if self.is_float() { self.of_float(bits) } else { bits ^ self.flip }
    }

    /// Fills `keys` from a grid, row by row. Returns whether [`Coding::decode`] restores the exact bits, which it does
    /// for all values except NaN and -0.
    pub fn encode(self, isa: Isa, from: Grid, keys: &mut [K]) -> bool {
        convert(isa, from, GridMut::over(keys, from.dtype(), from.size()));
        self.encode_in_place(isa, &mut keys[..from.size()[0] * from.size()[1]])
    }

    #[inline(never)]
    pub fn encode_in_place(self, isa: Isa, keys: &mut [K]) -> bool {
        let mut lost = K::ZERO;
        vectorize_plainly!(
            isa,
            if self.is_float() {
                for key in keys {
                    let bits = std::mem::replace(key, self.of_float(*key));
                    lost = lost | *key ^ self.flip ^ Self::unfolded(bits);
                }
            } else if self.flip != K::ZERO {
                keys.iter_mut().for_each(|key| *key = *key ^ self.flip);
            }
        );
        lost == K::ZERO
    }

    #[inline(never)]
    pub fn decode(self, isa: Isa, keys: &mut [K]) {
        let floats = if self.is_float() { K::RANGE[1] } else { K::ZERO };
        vectorize_plainly!(
            isa,
            for key in keys {
                let bits = *key ^ self.flip;
                *key = bits ^ (Self::unfolded(bits) ^ bits) & floats;
            }
        );
    }
}

/// Whether the keys are already in ascending order. It stops soon after the first pair that is out of order.
#[inline(never)]
pub fn ascend<K: Integer>(isa: Isa, keys: &[K]) -> bool {
    let (mut rest, mut holds) = (keys, true);
    vectorize_plainly!(
        isa,
        while holds && rest.len() > 1 {
            let len = (rest.len() - 1).min(256);
            holds = (0..len).fold(true, |holds, at| holds & (rest[..len][at] <= rest[1..=len][at]));
            rest = &rest[len..];
        }
    );
    holds
}

#[inline(never)]
pub fn least_and_most<K: Integer>(isa: Isa, keys: &[K]) -> [K; 2] {
    vectorize_plainly!(
        isa,
        keys.iter()
            .fold([K::RANGE[1], K::ZERO], |[least, most], &key| [least.min(key), most.max(key)])
    )
}
