//! The exact GELU, with a fast path for `f32`.

use super::*;
use crate::base::{DType, Element};

/// `f32` takes the fast path for `x >= -NEAR`, and clamps `|x|` to `NEAR` in the tail.
const NEAR: f64 = 6.0;
/// `log₂(2 Φ(-x)) / x`, from 0 to `NEAR`
const LOG2_NORMAL: &[f64] = &[
    -1.89416887e-08,
    6.08955016e-07,
    -8.35097489e-06,
    6.17790197e-05,
    -2.32060951e-04,
    -8.97212894e-05,
    7.04053941e-03,
    -5.24893288e-02,
    -4.59211569e-01,
    -1.15110448e+00,
];
/// `(2ʳ - 1) / r` for `|r| <= 1/2`
const EXP2_TAIL: &[f64] = &[
    1.54531629e-04,
    1.33908634e-03,
    9.61808256e-03,
    5.55035711e-02,
    2.40226508e-01,
    6.93147188e-01,
];

#[inline(always)]
pub fn gelu<S, V: Lanes<S>>(x: V) -> V {
    if V::Element::DTYPE != DType::F32 {
        return finite_below(x) * normal(x).0;
    }
    // x Φ(x) = relu(x) - |x| Φ(-|x|), and the logarithm of that tail is nearly a polynomial.
    let size = x.abs().min(x.all(NEAR));
    let log2_tail = size.mul_add(in_two_chains(size, LOG2_NORMAL), x.all(-1.0));
    let n = log2_tail.round_ties_even();
    let (r, scaled) = (log2_tail - n, size * two_to_the(n));
    let near = (-scaled * r).mul_add(in_two_chains(r, EXP2_TAIL), relu(x) - scaled);
    // As in `unless_far_out`, the test is written so that a NaN takes the slow path.
    let is_near = x.simd_ge(x.all(-NEAR));
    if is_near.all_true() { near } else { is_near.select(near, finite_below(x) * normal(x).0) }
}
