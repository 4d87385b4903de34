use crate::backends::cpu::simd::Real;

/// As C's `fmod`, for each lane.
#[inline(always)]
pub fn fmod<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    // Up to this quotient, it and its product with an `f32` are exact in `f64`.
    const LIMIT: f64 = (1 << 28) as f64;
    let (mut rests, mut holds) = (x, size_of::<T>() == 4);
    for lane in 0..N {
        let (x, y) = (x[lane].to_f64(), y[lane].to_f64());
        let quotient = x / y;
        let rest = x - quotient.trunc() * y;
        holds &= (quotient.abs() < LIMIT) & !rest.is_nan();
        rests[lane] = T::of(rest.copysign(x));
    }
    if holds { rests } else { one_by_one(x, y) }
}

#[inline(never)]
fn one_by_one<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    std::array::from_fn(|lane| T::of(x[lane].to_f64() % y[lane].to_f64()))
}
