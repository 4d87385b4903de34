//! Element-wise methods of `Expr`: math functions, activations, comparisons, `select` and casts.

use half::{bf16, f16};

use super::forwards::forward;
use crate::{
    base::DType,
    blob::{Blob, View},
    expr::{
        Expr,
        compose::compose,
        graph::{Builder, Typing},
    },
    table::Op,
};

/// Generates the doc test of one method.
macro_rules! example {
    ($x:expr, $name:ident($($other:expr)?) => $result:expr) => {
        concat!(
            "```\n# use blobmath::*;\n",
            "let y = Expr::from(", stringify!($x), ").", stringify!($name($($other)?)), ".item()?;\n",
            "assert!((y - ", stringify!($result), ").abs() < 1e-4);\n",
            "# Ok::<(), Error>(())\n```"
        )
    };
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident: $op:path, $x:expr => $result:expr;)*) => {
        /// Element-wise functions of one argument. Roots, `recip` and the transcendental functions need floats.
        impl<'a> Expr<'a> {$(
            $(#[$doc])*
            ///
            #[doc = example!($x, $name() => $result)]
            #[track_caller]
            pub fn $name(self) -> Self {
                self.unary($op)
            }
        )*}

        forward!($($name),*: () -> Expr<'a>;);
    };
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident: $op:path, $x:expr, $other:expr => $result:expr;)*) => {
        /// Element-wise functions of two arguments, which broadcast.
        impl<'a> Expr<'a> {$(
            $(#[$doc])*
            ///
            #[doc = example!($x, $name($other) => $result)]
            #[track_caller]
            pub fn $name(self, other: impl Into<Expr<'a>>) -> Self {
                self.combine($op, other.into())
            }
        )*}

        forward!($($name),*: (other: impl Into<Expr<'a>>) -> Expr<'a>;);
    };
}

unary! {
    /// `|x|`
    abs: Op::Abs, -2.0 => 2.0;
    /// The sign of `x` as -1, 0 or 1. NaN gives NaN.
    sign: Op::Sign, -2.0 => -1.0;
    /// `x²`
    square: Op::Square, 3.0 => 9.0;
    /// `√x`
    sqrt: Op::Sqrt, 9.0 => 3.0;
    /// `1 / √x`
    rsqrt: Op::Rsqrt, 4.0 => 0.5;
    /// `1 / x`
    recip: Op::Recip, 4.0 => 0.25;
    /// `eˣ`
    exp: Op::Exp, 1.0 => 2.7183;
    /// `eˣ - 1`, accurate near 0.
    expm1: Op::Expm1, 1.0 => 1.7183;
    /// The natural logarithm.
    log: Op::Log, 10.0 => 2.3026;
    /// `log(1 + x)`, accurate near 0.
    log1p: Op::Log1p, 2.0 => 1.0986;
    /// The logarithm to base 2. It is exact for powers of 2.
    log2: Op::Log2, 8.0 => 3.0;
    /// The logarithm to base 10.
    log10: Op::Log10, 100.0 => 2.0;
    /// The sine.
    sin: Op::Sin, 1.0 => 0.8415;
    /// The cosine.
    cos: Op::Cos, 1.0 => 0.5403;
    /// The tangent.
    tan: Op::Tan, 1.0 => 1.5574;
    /// The inverse sine.
    asin: Op::Asin, 0.5 => 0.5236;
    /// The inverse cosine.
    acos: Op::Acos, 0.5 => 1.0472;
    /// The inverse tangent.
    atan: Op::Atan, 1.0 => 0.7854;
    /// The hyperbolic sine.
    sinh: Op::Sinh, 1.0 => 1.1752;
    /// The hyperbolic cosine.
    cosh: Op::Cosh, 1.0 => 1.5431;
    /// The inverse hyperbolic sine.
    asinh: Op::Asinh, 1.0 => 0.8814;
    /// The inverse hyperbolic cosine.
    acosh: Op::Acosh, 2.0 => 1.3170;
    /// The inverse hyperbolic tangent.
    atanh: Op::Atanh, 0.5 => 0.5493;
    /// The error function.
    erf: Op::Erf, 1.0 => 0.8427;
    /// Rounds down.
    floor: Op::Floor, -1.5 => -2.0;
    /// Rounds up.
    ceil: Op::Ceil, -1.5 => -1.0;
    /// Rounds towards zero.
    trunc: Op::Trunc, -1.5 => -1.0;
    /// Rounds to the nearest whole number, ties to even.
    round: Op::Round, 2.5 => 2.0;
    /// Whether `x` is NaN, as a bool.
    is_nan: Op::IsNan, f64::NAN => 1.0;
    /// Whether `x` is neither NaN nor infinite, as a bool.
    is_finite: Op::IsFinite, f64::INFINITY => 0.0;
    /// Whether `x` is infinite, as a bool.
    is_inf: Op::IsInf, f64::NEG_INFINITY => 1.0;
    /// Whether the sign bit of a float is set, as a bool.
    signbit: Op::Signbit, -0.0 => 1.0;
    /// The hyperbolic tangent.
    tanh: Op::Tanh, 1.0 => 0.7616;
    /// LeCun's scaled tanh: `1.7159047 tanh(0.66666667 x)`.
    stanh: Op::Stanh, 1.0 => 1.0;
    /// `1 / (1 + e⁻ˣ)`
    sigmoid: Op::Sigmoid, 0.0 => 0.5;
    /// `maximum(x, 0)`
    relu: Op::Relu, -2.0 => 0.0;
    /// `log(1 + eˣ)`, without overflow.
    softplus: Op::Softplus, 1000.0 => 1000.0;
    /// The exact GELU, with `erf`.
    gelu: Op::Gelu, 1.0 => 0.8413;
    /// GELU with the `tanh` approximation (PyTorch's `approximate="tanh"`).
    gelu_tanh: Op::GeluTanh, 1.0 => 0.8412;
    /// `x sigmoid(x)`
    silu: Op::Silu, 1.0 => 0.7311;
    /// The derivative of `tanh`, computed from its **output** `y`: `1 - y²`.
    tanh_grad: Op::TanhGrad, 0.5 => 0.75;
    /// The derivative of `stanh`, computed from its **output**.
    stanh_grad: Op::StanhGrad, 0.0 => 1.1439;
    /// The derivative of `sigmoid`, computed from its **output** `y`: `y (1 - y)`.
    sigmoid_grad: Op::SigmoidGrad, 0.5 => 0.25;
    /// The derivative of `relu`, computed from its **input**: `x > 0`, in the dtype of `x`.
    relu_grad: Op::ReluGrad, 3.0 => 1.0;
    /// The derivative of `gelu`, computed from its **input**.
    gelu_grad: Op::GeluGrad, 0.0 => 0.5;
    /// The derivative of `silu`, computed from its **input**.
    silu_grad: Op::SiluGrad, 0.0 => 0.5;
}

binary! {
    /// `x` to the power of `other`. For integers, the result of a negative exponent is rounded towards zero.
    pow: Op::Pow, 2.0, 3.0 => 8.0;
    /// The angle of the point `(other, x)`, from -π to π, as in `torch.atan2`.
    atan2: Op::Atan2, 1.0, -1.0 => 2.3562;
    /// `√(x² + other²)`, without overflow.
    hypot: Op::Hypot, 3.0, 4.0 => 5.0;
    /// `log(exp(x) + exp(other))`, without overflow.
    logaddexp: Op::LogAddExp, 1000.0, 1000.0 => 1000.6931;
    /// The quotient rounded down, like Python's `//`. For integers it is 0 where `other` is 0.
    floor_divide: Op::FloorDiv, -7, 2 => -4.0;
    /// The remainder of `floor_divide`, like Python's `%`. It has the sign of `other`. For integers it is 0 where
    /// `other` is 0.
    remainder: Op::Remainder, -7, 2 => 1.0;
    /// The remainder of a float division, like Rust's `%` and `torch.fmod`. It has the sign of `x`.
    fmod: Op::Fmod, -7.0, 2.0 => -1.0;
    /// `|x|` with the sign of `other`.
    copysign: Op::Copysign, 2.0, -0.0 => -2.0;
    /// The larger of `x` and `other`, or NaN if either is NaN.
    maximum: Op::Maximum, 2.0, 3.0 => 3.0;
    /// The smaller of `x` and `other`, or NaN if either is NaN.
    minimum: Op::Minimum, 2.0, 3.0 => 2.0;
    /// `x == other`, as a bool.
    eq: Op::Eq, 2.0, 2.0 => 1.0;
    /// `x != other`, as a bool.
    ne: Op::Ne, 2.0, 2.0 => 0.0;
    /// `x < other`, as a bool.
    lt: Op::Lt, 2.0, 3.0 => 1.0;
    /// `x <= other`, as a bool.
    le: Op::Le, 2.0, 2.0 => 1.0;
    /// `x > other`, as a bool.
    gt: Op::Gt, 2.0, 3.0 => 0.0;
    /// `x >= other`, as a bool.
    ge: Op::Ge, 2.0, 2.0 => 1.0;
}

/// Selection, clamping, casts and the other element-wise functions.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([3], vec![-2.0f32, 0.5, 9.0])?;
/// let leaky = x.expr().gt(0).select(&x, &x * 0.25).clamp(-1, 6);
/// assert_eq!(leaky.eval()?.to_vec::<f32>()?, [-0.5, 0.5, 6.0]);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Expr<'a> {
    /// Returns the next representable float after `self` in the direction of `other`, as `torch.nextafter` does.
    ///
    #[doc = example!(1e16, nextafter(0) => 9_999_999_999_999_998.0)]
    #[track_caller]
    pub fn nextafter(self, other: impl Into<Expr<'a>>) -> Self {
        compose("nextafter", [self, other.into()], |[x, y]| {
            let dtype = match x.0.result.unify(y.0.result)? {
                Typing::Fixed(dtype) => dtype,
                Typing::Loose(_) => DType::F64,
            };
            let [x, y] = [x, y].map(|it| it.held_as(dtype));
            Ok(match dtype {
                DType::F16 => nextafter_16_bit(
                    x,
                    y,
                    [f16::EPSILON, f16::from_bits(1), f16::MAX].map(f32::from),
                )
                .cast(dtype),
                DType::BF16 => nextafter_16_bit(
                    x,
                    y,
                    [bf16::EPSILON, bf16::from_bits(1), bf16::MAX].map(f32::from),
                )
                .cast(dtype),
                _ => x.combine(Op::NextAfter, y),
            })
        })
    }

    /// Replaces the elements where the bool `mask` is true by `value`, as `Tensor.masked_fill` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).masked_fill(&[true, false], 9).eval()?.to_vec::<i32>()?, [9, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn masked_fill(self, mask: impl Into<Expr<'a>>, value: impl Into<Expr<'a>>) -> Self {
        let args = [self, mask.into(), value.into()];
        compose("masked_fill", args, |[x, mask, value]| Ok(mask.select(value, x)))
    }

    /// Limits each element to the range from `low` to `high`, as `torch.clamp` does. It equals
    /// `self.maximum(low).minimum(high)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[-2, 3, 9]);
    /// assert_eq!(x.clamp(0, 6).eval()?.to_vec::<i32>()?, [0, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn clamp(self, low: impl Into<Expr<'a>>, high: impl Into<Expr<'a>>) -> Self {
        self.with_op(Op::Clamp, [low.into(), high.into()])
    }

    /// Takes `if_true` where the bool expression `self` is true, and `if_false` elsewhere, as `torch.where` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[-2, 3, 9]);
    /// assert_eq!(x.clone().lt(0).select(1, x).eval()?.to_vec::<i32>()?, [1, 3, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn select(self, if_true: impl Into<Expr<'a>>, if_false: impl Into<Expr<'a>>) -> Self {
        self.with_op(Op::Select, [if_true.into(), if_false.into()])
    }

    /// Converts to another dtype, like `Tensor.to(dtype)`, but by the rules of Rust's `as`. A cast to bool gives true
    /// for any nonzero value.
    ///
    /// ```
    /// # use blobmath::*;
    /// let bytes = Expr::from(&[-1.0, 2.9, 300.0]).cast(DType::U8);
    /// assert_eq!(bytes.eval()?.to_vec::<u8>()?, [0, 2, 255]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.unary(Op::Cast(dtype))
    }

    /// `self * other` for floats, but 0 where either is 0, even if the other is infinite or NaN.
    #[track_caller]
    pub(in crate::expr) fn mul_or_zero(self, other: Self) -> Self {
        // If `other` is a finite nonzero constant, a plain multiplication gives the same result. Prefer it, because it
        // can fuse with an addition or a matrix product.
        let is_ordinary = other.0.constant.is_some_and(|it| (it.to_f64() as f32).is_normal());
        self.combine(if is_ordinary { Op::Mul } else { Op::MulOrZero }, other)
    }

    /// `self / other` for floats, but 0 where `self` is 0, even if `other` is 0 or NaN.
    #[track_caller]
    pub(in crate::expr) fn div_or_zero(self, other: Self) -> Self {
        self.combine(Op::DivOrZero, other)
    }

    /// Applies an opcode of up to three arguments, with `self` as the first.
    #[track_caller]
    pub(crate) fn with_op(self, op: Op, [y, z]: [Self; 2]) -> Self {
        match op.arity() {
            1 => self.unary(op),
            2 => self.combine(op, y),
            _ => Expr(Builder::here().step(
                op.name(),
                [self.0, y.0, z.0],
                |it, [x, mut y, mut z]| {
                    if op == Op::Clamp {
                        (y, z) = (it.bound(Op::Maximum, &x, y), it.bound(Op::Minimum, &x, z));
                    }
                    it.map(op, [x, y, z])
                },
            )),
        }
    }

    #[track_caller]
    pub(in crate::expr) fn unary(self, op: Op) -> Self {
        self.then(op.name(), |it, x| it.map(op, [x]))
    }

    #[track_caller]
    pub(in crate::expr) fn combine(self, op: Op, other: Self) -> Self {
        Expr(Builder::here().step(op.name(), [self.0, other.0], |it, [x, y]| match op {
            Op::Pow => it.pow([x, y]),
            Op::Maximum | Op::Minimum => {
                let y = it.bound(op, &x, y);
                it.map(op, [it.bound(op, &y, x), y])
            }
            _ if op.is_test() => it.compare(op, [x, y]),
            _ => it.map(op, [x, y]),
        }))
    }
}

/// `nextafter` for 16-bit floats. It scales up the `f32` step, since the spacing of a 16-bit float is a multiple of the
/// spacing of an `f32`.
fn nextafter_16_bit<'a>(
    x: Expr<'a>,
    y: Expr<'a>,
    [epsilon, least, greatest]: [f32; 3],
) -> Expr<'a> {
    let x = x.cast(DType::F32);
    let next = x.clone().combine(Op::NextAfter, y.cast(DType::F32));
    let step = ((&next - &x) * (epsilon / f32::EPSILON)).detach();
    let step = step.clone().abs().maximum(least) * step.sign();
    let from_infinity = &next * (greatest / f32::MAX);
    x.clone().is_finite().select((x + step).copysign(next), from_infinity)
}
