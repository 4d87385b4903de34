//! The element-wise functions that are composed or optional, against Rust's own, at special values too.

use blobmath::{DType::*, *};

use crate::common::*;

type Binary<T> = (&'static str, for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>, fn(T, T) -> T);

fn remainder(x: f64, y: f64) -> f64 {
    let rest = x % y;
    if rest != 0.0 && (rest < 0.0) != (y < 0.0) { rest + y } else { rest }.copysign(y)
}

fn floor_divide(x: f64, y: f64) -> f64 {
    let quotient =
        ((x - x % y) / y).round() - f64::from(x % y != 0.0 && (x % y < 0.0) != (y < 0.0));
    if y == 0.0 { x / y } else { quotient.copysign(x / y) }
}

const FLOAT_FUNCTIONS: [Binary<f64>; 20] = [
    ("tan", |x, _| x.tan(), |x, _| libm::tan(x)),
    ("asin", |x, _| x.asin(), |x, _| x.asin()),
    ("acos", |x, _| x.acos(), |x, _| x.acos()),
    ("atan", |x, _| x.atan(), |x, _| x.atan()),
    ("sinh", |x, _| x.sinh(), |x, _| x.sinh()),
    ("cosh", |x, _| x.cosh(), |x, _| x.cosh()),
    ("asinh", |x, _| x.asinh(), |x, _| libm::asinh(x)),
    ("acosh", |x, _| x.acosh(), |x, _| if x < 1.0 { NAN } else { libm::acosh(x) }),
    ("atanh", |x, _| x.atanh(), |x, _| libm::atanh(x)),
    ("log2", |x, _| x.log2(), |x, _| x.log2()),
    ("log10", |x, _| x.log10(), |x, _| x.log10()),
    ("trunc", |x, _| x.trunc(), |x, _| x.trunc()),
    ("is_inf", |x, _| x.is_inf(), |x, _| x.is_infinite().into()),
    ("signbit", |x, _| x.signbit(), |x, _| x.is_sign_negative().into()),
    ("atan2", |x, y| x.atan2(y), f64::atan2),
    ("hypot", |x, y| x.hypot(y), f64::hypot),
    ("copysign", |x, y| x.copysign(y), f64::copysign),
    ("fmod", |x, y| x.fmod(y), |x, y| x % y),
    ("remainder", |x, y| x.remainder(y), remainder),
    ("floor_divide", |x, y| x.floor_divide(y), floor_divide),
];

/// A column and a row of the same values.
fn grid(dtype: DType) -> Result<[Blob; 2]> {
    let sizes = [
        0.0, 5e-324, 3e-308, 1e-200, 1.5e-45, 2e-38, 1e-20, 6e-8, 1e-3, 0.1, 0.49, 0.5, 0.51, 0.9,
        0.999_999, 1.0, 1.000_001, 1.5, 2.0, 3.0, 7.5, 63.0, 65.0, 89.2, 710.2, 6e4, 2e9, 1e20,
        3e38, 1e200, 1.7e308, INF,
    ];
    let all = Vec::from_iter(sizes.into_iter().flat_map(|it| [it, -it]).chain([NAN]));
    Ok([blob([all.len(), 1], dtype, all.clone()), blob([all.len()], dtype, all)])
}

fn pairs([x, y]: &[Blob; 2]) -> Vec<(f64, f64)> {
    let columns = values(y);
    values(x).into_iter().flat_map(|x| columns.iter().map(move |&y| (x, y))).collect()
}

#[test]
fn floats_are_within_four_last_places_and_keep_the_sign_of_zero() {
    on_every_device(|| {
        for (dtype, epsilon, least) in
            [(F16, 1e-3, 6e-8), (BF16, 8e-3, 1e-40), (F32, 1.2e-7, 1.5e-45), (F64, 2.3e-16, 5e-324)]
        {
            let operands @ [x, y] = &grid(dtype)?;
            for (name, ours, exact) in FLOAT_FUNCTIONS {
                let got = values(ours(x.broadcast([x.len(); 2])?.expr(), y.expr()).eval()?);
                let wanted = pairs(operands).into_iter().map(|(x, y)| exact(x, y));
                let wanted = values(blob([got.len()], dtype, wanted));
                for ((got, wanted), (x, y)) in got.into_iter().zip(wanted).zip(pairs(operands)) {
                    let is_close =
                        (got - wanted).abs() <= 4.0 * f64::max(epsilon * wanted.abs(), least);
                    let agrees = (got == wanted || wanted.is_finite() && is_close)
                        && got.is_sign_negative() == wanted.is_sign_negative();
                    assert!(
                        agrees || got.is_nan() && wanted.is_nan(),
                        "{name}({x:e}, {y:e}) in {dtype} is {got:e}, not {wanted:e}"
                    );
                }
            }
        }
        Ok(())
    });
}

#[test]
fn logarithms_of_powers_and_right_triangles_are_exact() {
    for_floats(|dtype| {
        assert_expr(blob([276], dtype, (-148..128).map(|n| 2f64.powi(n))).log2(), -148..128);
        assert_expr(blob([11], dtype, (0..11).map(|n| 10f64.powi(n))).log10(), 0..11);
        assert_expr(blob([3], dtype, [3, 5, 20]).hypot(blob([3], dtype, [4, 12, 21])), [5, 13, 29]);
        Ok(())
    });
}

#[test]
fn logaddexp_neither_overflows_nor_loses_small_terms() {
    for_floats(|dtype| {
        let (x, y) = (
            blob([7], dtype, [INF, -INF, INF, 1e4, 0.0, NAN, -INF]),
            blob([7], dtype, [INF, -INF, -INF, 0.0, 0.0, 1.0, 2.0]),
        );
        assert_close(x.logaddexp(&y).eval()?, [INF, -INF, INF, 1e4, 2f64.ln(), NAN, 2.0], 1e-6);
        assert_close(filled([], dtype, 0).logaddexp(-50).eval()?, [(-50f64).exp()], 1e-28);
        Ok(())
    });
}

#[test]
fn nextafter_gives_the_neighbouring_bits() {
    macro_rules! check {
        ($T:ty, $Bits:ty, $all:expr) => {
            let mut x: Vec<$T> = $all.map(<$T>::from_bits).filter(|it| !it.is_nan()).collect();
            x.extend([<$T>::INFINITY, <$T>::MAX, <$T>::NEG_INFINITY, <$T>::MIN]);
            for end in [<$T>::INFINITY, <$T>::NEG_INFINITY] {
                let got = x.as_view().nextafter(f64::from(end)).eval()?.into_vec::<$T>()?;
                for (&x, got) in x.iter().zip(got) {
                    let wanted: $Bits = match f64::from(x) * f64::from(end) {
                        _ if x == end => x.to_bits(),
                        0.0.. => x.to_bits() + 1,
                        ..0.0 => x.to_bits() - 1,
                        _ => end.to_bits() & !(<$Bits>::MAX >> 1) | 1,
                    };
                    assert_eq!(got.to_bits(), wanted, "from {x:e} to {end}");
                }
            }
        };
    }
    on_every_device(|| {
        check!(f16, u16, (0..=u16::MAX));
        check!(bf16, u16, (0..=u16::MAX));
        check!(
            f32,
            u32,
            (0..1 << 12)
                .flat_map(|top: u32| [0, 1, !0, 12345].map(|it| (top << 20).wrapping_add(it)))
        );
        check!(
            f64,
            u64,
            (0..1 << 13)
                .flat_map(|top: u64| [0, 1, !0, 12345].map(|it| (top << 51).wrapping_add(it)))
        );
        assert_expr(Expr::from(&[1.0, NAN, 2.0]).nextafter(&[NAN, 1.0, 2.0]), [NAN, NAN, 2.0]);
        Ok(())
    });
}

fn count(y: i128) -> i128 {
    if y < 0 { 64 } else { y.min(64) }
}

fn rounded_down(x: i128, y: i128) -> i128 {
    if y == 0 { 0 } else { (x * y.signum()).div_euclid(y.abs()) }
}

fn power(x: i128, y: i128) -> i128 {
    let square_and_multiply = |so_far: i128, bit: u32| {
        so_far.wrapping_mul(so_far).wrapping_mul(if y >> bit & 1 == 1 { x } else { 1 })
    };
    if y < 0 && x.abs() != 1 { 0 } else { (0..64).rev().fold(1, square_and_multiply) }
}

const INTEGER_FUNCTIONS: [Binary<i128>; 10] = [
    ("and", |x, y| x & y, |x, y| x & y),
    ("or", |x, y| x | y, |x, y| x | y),
    ("xor", |x, y| x ^ y, |x, y| x ^ y),
    ("not", |x, y| !x + y.zeros_like(), |x, _| !x),
    ("trunc", |x, y| x.trunc() + y.zeros_like(), |x, _| x),
    ("shl", |x, y| x << y, |x, y| x << count(y)),
    ("shr", |x, y| x >> y, |x, y| x >> count(y)),
    ("floor_divide", |x, y| x.floor_divide(y), rounded_down),
    (
        "remainder",
        |x, y| x.remainder(y),
        |x, y| if y == 0 { 0 } else { x - rounded_down(x, y) * y },
    ),
    ("pow", |x, y| x.pow(y), power),
];

#[test]
fn integers_follow_numpy_at_every_width() {
    macro_rules! check {
        ($($T:ty),*) => {$(
            let some = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, 0x5a5a_5a5a_5a5a_5a5ai64];
            let all = some.into_iter().flat_map(|it| [it as $T, -it as $T]).chain([<$T>::MIN, <$T>::MAX]);
            let all = Vec::from_iter(all);
            for (name, ours, exact) in INTEGER_FUNCTIONS {
                let wanted = all.iter().flat_map(|&x| all.iter().map(move |&y| exact(x.into(), y.into()) as $T));
                let got = ours(all.as_view().unsqueeze(1), (&all).into()).eval()?.into_vec::<$T>()?;
                assert_eq!(got, Vec::from_iter(wanted), "{name} of {}", <$T>::DTYPE);
            }
            let cubes = all.iter().map(|x| x.wrapping_pow(3));
            assert_eq!(all.as_view().pow(3).eval()?.into_vec::<$T>()?, Vec::from_iter(cubes));
        )*};
    }
    on_every_device(|| {
        check!(u8, i8, u16, i16, u32, i32, u64, i64);
        Ok(())
    });
}

#[test]
fn scalars_take_the_other_operands_dtype_on_either_side() {
    on_every_device(|| {
        for dtype in FLOATS {
            let x = blob([2], dtype, [-2, 3]);
            for (name, ours, exact) in &FLOAT_FUNCTIONS[14..] {
                let [left, right] =
                    [ours(4.into(), x.expr()).eval()?, ours(x.expr(), 4.0.into()).eval()?];
                assert_eq!([left.dtype(), right.dtype()], [dtype; 2], "{name}");
                assert_close(left, [exact(4.0, -2.0), exact(4.0, 3.0)], 0.02);
                assert_close(right, [exact(-2.0, 4.0), exact(3.0, 4.0)], 0.02);
            }
            assert_expr(&x * Expr::from(7).remainder(2) * Expr::from(8).log2(), [-6, 9]);
        }
        let bytes = blob([2], U8, [1, 7]);
        assert_expr((1 << &bytes) | 1, [3, 129]);
        assert_error((&bytes & 256).eval(), ErrorKind::Argument, &["u8 cannot hold"]);
        assert_error((&m(F32) & 1).eval(), ErrorKind::DType, &["and: ", "must be an integer"]);
        assert_error(bytes.atan().eval(), ErrorKind::DType, &["atan: ", "must be a float"]);
        Ok(())
    });
}
