//! The constants and polynomial coefficients of the vector maths, for `f32` and `f64`.

/// What the functions of `math` need to know about a float type.
///
/// Polynomials list their highest power first. `backends/cpu/simd/fit_polynomials.py` makes them.
pub trait Constants {
    /// The stored bits of the significand.
    const FRACTION_BITS: u32;
    const EXPONENT_BIAS: f64;
    const MIN_NORMAL: f64;
    /// `ln 2`, split so that the first part times any exponent is exact.
    const LN_2: [f64; 2];
    /// `π / 2`, split so that each of the first two parts times a number with half the significand's bits is exact.
    const HALF_PI: [f64; 3];
    /// `exp(x)` is a normal float if `|x|` is below this.
    const EXP_NORMAL: f64;
    /// `exp` is 0 below the first bound and infinite above the second.
    const EXP_RANGE: [f64; 2];
    /// `erfc` is 0 above this.
    const ERFC_LIMIT: f64;
    /// `(eʳ - 1 - r) / r²` for `|r| <= ln(2) / 2`
    const EXPM1_TAIL: &[f64];
    /// `(2 atanh(s) - 2s) / s³` in `s²`, for `|s| <= 3 - 2√2`
    const LOG_TAIL: &[f64];
    /// `erf(x) / x - 1` in `x²`, for `|x| <= 1`
    const ERF_TAIL: &[f64];
    /// `erfc(x) exp(x²) (x + 2)` in `(x - 2) / (x + 2)`, for `x` from 0 to `ERFC_LIMIT`
    const SCALED_ERFC: &[f64];
    /// `sin(2πt) / t` in `t²`, for `|t| <= 1/4`
    const SIN_TURNS: &[f64];
    /// `(sin(r) - r) / r³` in `r²`, for `|r| <= π / 4`
    const SIN_TAIL: &[f64];
    /// `(cos(r) - 1 + r² / 2) / r⁴` in `r²`, for `|r| <= π / 4`
    const COS_TAIL: &[f64];
}

impl Constants for f32 {
    const FRACTION_BITS: u32 = 23;
    const EXPONENT_BIAS: f64 = 127.0;
    const MIN_NORMAL: f64 = f32::MIN_POSITIVE as f64;
    const LN_2: [f64; 2] = [45426.0 / 65536.0, std::f64::consts::LN_2 - 45426.0 / 65536.0];
    const HALF_PI: [f64; 3] = [3216.0 / 2048.0, 4058.0 / 8388608.0, 7.549789954891882e-08];
    const EXP_NORMAL: f64 = 87.0;
    const EXP_RANGE: [f64; 2] = [-104.5, 89.0];
    const ERFC_LIMIT: f64 = 10.5;
    const EXPM1_TAIL: &[f64] = &[0.00139262508, 0.00836323288, 0.0416665542, 0.166665767, 0.5];
    const LOG_TAIL: &[f64] = &[0.295799494, 0.399887806, 0.66666685];
    const ERF_TAIL: &[f64] = &[
        7.87587506e-05,
        -0.000801686429,
        0.00518908742,
        -0.026854212,
        0.112835947,
        -0.376126267,
        0.128379166,
    ];
    const SCALED_ERFC: &[f64] = &[
        -6.82099542e-05,
        -0.000555535731,
        -0.000706247843,
        0.00307095855,
        0.00642893504,
        -0.0215122431,
        -0.0364350826,
        0.279472539,
        -0.687160965,
        1.0215827,
    ];
    const SIN_TURNS: &[f64] = &[39.7598271, -76.5811726, 81.6024764, -41.3416806, 6.28318528];
    const SIN_TAIL: &[f64] = &[2.72493141e-06, -0.00019840082, 0.00833333187, -0.166666667];
    const COS_TAIL: &[f64] = &[2.45474372e-05, -0.00138883007, 0.0416666646];
}

impl Constants for f64 {
    const FRACTION_BITS: u32 = 52;
    const EXPONENT_BIAS: f64 = 1023.0;
    const MIN_NORMAL: f64 = f64::MIN_POSITIVE;
    const LN_2: [f64; 2] = [2977044471.0 / 4294967296.0, 1.9082149292705877e-10];
    const HALF_PI: [f64; 3] =
        [105414357.0 / 67108864.0, 4467992.0 / 4503599627370496.0, 6.123233995736766e-17];
    const EXP_NORMAL: f64 = 708.0;
    const EXP_RANGE: [f64; 2] = [-746.0, 710.0];
    const ERFC_LIMIT: f64 = 27.5;
    const EXPM1_TAIL: &[f64] = &[
        2.09147553258932e-09,
        2.5105312729622103e-08,
        2.755727347871858e-07,
        2.755725517000089e-06,
        2.480158732567746e-05,
        0.0001984126987500228,
        0.0013888888888883711,
        0.008333333333326084,
        0.04166666666666667,
        0.1666666666666667,
        0.5,
    ];
    const LOG_TAIL: &[f64] = &[
        0.14616449685043406,
        0.15331721600556042,
        0.18182889125261723,
        0.2222221113479508,
        0.28571428625975487,
        0.39999999999899505,
        0.666666666666667,
    ];
    const ERF_TAIL: &[f64] = &[
        -7.795898827002142e-10,
        1.3720064546777686e-08,
        -1.6208483801871705e-07,
        1.6447424703317362e-06,
        -1.492473690741966e-05,
        0.00012055294904839707,
        -0.0008548325975389692,
        0.0052239776071164225,
        -0.02686617064323777,
        0.11283791670945006,
        -0.37612638903183543,
        0.12837916709551256,
    ];
    const SCALED_ERFC: &[f64] = &[
        -1.8948410160437267e-09,
        -8.926828074886993e-09,
        -6.933808973958026e-09,
        3.816919434898955e-08,
        9.743583355169731e-08,
        1.7572700334603503e-08,
        -3.050453953398483e-07,
        -5.843913751110685e-07,
        -1.4496111109509068e-08,
        2.0068215106396427e-06,
        3.652734322335869e-06,
        -1.1265293376194555e-06,
        -1.6124079842743413e-05,
        -2.169616993400423e-05,
        3.414963089338321e-05,
        0.00014447076697087367,
        3.437132619269047e-05,
        -0.0006630735096227081,
        -0.0008372960523250398,
        0.003090612059599191,
        0.006479185067210405,
        -0.021510661889504602,
        -0.036442231506866145,
        0.2794720925560551,
        -0.6871606844138107,
        1.021582705242023,
    ];
    const SIN_TURNS: &[f64] = &[
        0.10089695501646812,
        -0.7177337921413454,
        3.8199280942271643,
        -15.0946416761179,
        42.058693925428685,
        -76.70585975282492,
        81.60524927607362,
        -41.341702240399755,
        std::f64::consts::TAU,
    ];
    const SIN_TAIL: &[f64] = &[
        -7.586576588171073e-13,
        1.6058529572267877e-10,
        -2.5052106219521895e-08,
        2.755731921930192e-06,
        -0.00019841269841265017,
        0.008333333333333331,
        -0.16666666666666666,
    ];
    const COS_TAIL: &[f64] = &[
        -1.1382456778061306e-11,
        2.0876143827993133e-09,
        -2.7557317260008837e-07,
        2.480158729874307e-05,
        -0.0013888888888887382,
        0.041666666666666664,
    ];
}
