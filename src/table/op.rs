//! The opcodes of element-wise programs, with their arities, dtypes and costs.

use crate::base::{DType, Result, ensure};

/// The dtypes that an opcode's operands may have.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Domain {
    Any,
    Numbers,
    Floats,
    Integers,
    Bools,
}

macro_rules! opcodes {
    ($($(#[$doc:meta])* $op:ident: $name:literal, $arity:literal, $domain:ident $(= $value:expr)?;)*) => {
        /// An element-wise function of the arguments `x`, `y`, `z` and `w`, in that order.
        ///
        /// Each arithmetic operation within an opcode is rounded separately: there is no fused multiply-add. Integers
        /// wrap at their own width. The opcodes from `Tan` onwards are decomposed for a kernel table that does not
        /// [support](super::Kernels::supports) them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Op {
            /// Converts like Rust's `as`. A cast to bool gives `x != 0`, and a cast to a 16-bit float rounds only once.
            Cast(DType),
            $($(#[$doc])* $op,)*
        }

        impl Op {
            /// Every opcode except `Cast`.
            pub(crate) const ALL: &[Op] = &[$(Op::$op),*];

            /// The opcode's index in [`Op::ALL`]. `Cast` gets the index after the last entry.
            #[inline]
            pub(crate) fn number(self) -> usize {
                enum Number {
                    $($op,)*
                }
                match self {
                    Op::Cast(_) => Op::ALL.len(),
                    $(Op::$op => Number::$op as usize,)*
                }
            }

            /// The opcode's function on floats, if its entry in the `opcodes!` list gives one.
            pub(super) fn listed_value(self) -> Option<fn(f64, f64) -> f64> {
                match self {
                    $($(Op::$op => Some($value),)?)*
                    _ => None,
                }
            }

            /// The opcode's name, arity and domain. Once this is inlined, reading one field compiles to a table lookup
            /// rather than a jump.
            #[inline(always)]
            fn signature(self) -> (&'static str, usize, Domain) {
                match self {
                    Op::Cast(_) => ("cast", 1, Domain::Any),
                    $(Op::$op => ($name, $arity, Domain::$domain),)*
                }
            }
        }
    };
}

opcodes! {
    /// `x`
    Copy: "copy", 1, Any;
    /// `-x`
    Neg: "neg", 1, Numbers;
    /// `|x|`
    Abs: "abs", 1, Numbers;
    /// -1, 0 or 1, and NaN for NaN.
    Sign: "sign", 1, Numbers;
    /// `x * x`
    Square: "square", 1, Numbers;
    /// `√x`
    Sqrt: "sqrt", 1, Floats;
    /// `1 / √x`
    Rsqrt: "rsqrt", 1, Floats;
    /// `1 / x`
    Recip: "recip", 1, Floats;
    /// `eˣ`
    Exp: "exp", 1, Floats;
    /// `eˣ - 1`
    Expm1: "expm1", 1, Floats;
    /// `ln x`
    Log: "log", 1, Floats;
    /// `ln(1 + x)`
    Log1p: "log1p", 1, Floats;
    /// `sin x`
    Sin: "sin", 1, Floats;
    /// `cos x`
    Cos: "cos", 1, Floats;
    /// The error function.
    Erf: "erf", 1, Floats;
    /// Rounds down.
    Floor: "floor", 1, Numbers;
    /// Rounds up.
    Ceil: "ceil", 1, Numbers;
    /// Rounds to nearest, ties to even.
    Round: "round", 1, Numbers;
    /// Whether `x` is NaN.
    IsNan: "is_nan", 1, Any;
    /// Whether `x` is neither NaN nor infinite.
    IsFinite: "is_finite", 1, Any;
    /// `tanh x`
    Tanh: "tanh", 1, Floats;
    /// `1.7159047 tanh(0.66666667 x)`
    Stanh: "stanh", 1, Floats;
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid: "sigmoid", 1, Floats;
    /// 0 where `x < 0`, else `x`.
    Relu: "relu", 1, Numbers;
    /// `ln(1 + eˣ)`, without overflow.
    Softplus: "softplus", 1, Floats;
    /// `x Φ(x)`, where `Φ` is the standard normal CDF.
    Gelu: "gelu", 1, Floats;
    /// `x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`
    GeluTanh: "gelu_tanh", 1, Floats;
    /// `x sigmoid(x)`
    Silu: "silu", 1, Floats;
    /// `1 - x²`
    TanhGrad: "tanh_grad", 1, Floats;
    /// The derivative of `Stanh`, given its output `x`.
    StanhGrad: "stanh_grad", 1, Floats;
    /// `x (1 - x)`
    SigmoidGrad: "sigmoid_grad", 1, Floats;
    /// 1 where `x > 0`, else 0.
    ReluGrad: "relu_grad", 1, Numbers;
    /// The derivative of `Gelu` at `x`.
    GeluGrad: "gelu_grad", 1, Floats;
    /// The derivative of `Silu` at `x`.
    SiluGrad: "silu_grad", 1, Floats;
    /// `!x`
    Not: "not", 1, Bools;
    /// `x + y`
    Add: "add", 2, Numbers;
    /// `x - y`
    Sub: "sub", 2, Numbers;
    /// `x * y`
    Mul: "mul", 2, Numbers;
    /// `x / y`. Integers round towards zero, and give 0 where `y` is 0.
    Div: "div", 2, Numbers;
    /// `xʸ`, with the special cases of C's `pow`.
    Pow: "pow", 2, Floats;
    /// The greater of `x` and `y`, or NaN if either is NaN.
    Maximum: "maximum", 2, Any;
    /// The lesser of `x` and `y`, or NaN if either is NaN.
    Minimum: "minimum", 2, Any;
    /// `x == y`
    Eq: "eq", 2, Any;
    /// `x != y`
    Ne: "ne", 2, Any;
    /// `x < y`
    Lt: "lt", 2, Any;
    /// `x <= y`
    Le: "le", 2, Any;
    /// `x > y`
    Gt: "gt", 2, Any;
    /// `x >= y`
    Ge: "ge", 2, Any;
    /// `x & y`
    And: "and", 2, Bools;
    /// `x | y`
    Or: "or", 2, Bools;
    /// `minimum(maximum(x, y), z)`
    Clamp: "clamp", 3, Any;
    /// `y` where the bool `x` is true, else `z`.
    Select: "select", 3, Any;
    /// `x * y + z`
    MulAdd: "multiply-add", 3, Numbers;
    /// `x * y + z * w`
    MulAddMul: "multiply-add", 4, Numbers;
    /// `log₂ x`, exact for the powers of 2.
    Log2: "log2", 1, Floats = |x, _| x.log2();
    /// `log₁₀ x`.
    Log10: "log10", 1, Floats = |x, _| x.log10();
    /// `|x|` with the sign bit of `y`.
    Copysign: "copysign", 2, Floats = f64::copysign;
    /// The exact `x - y trunc(x / y)`, as C's `fmod`.
    Fmod: "fmod", 2, Floats = |x, y| x % y;
    /// `x & y`.
    BitAnd: "and", 2, Integers;
    /// `x | y`.
    BitOr: "or", 2, Integers;
    /// `x ^ y`.
    BitXor: "xor", 2, Integers;
    /// `x << y`. A shift count that is negative, or at least the bit width, shifts all bits out.
    Shl: "shl", 2, Integers;
    /// `x >> y`, which keeps the sign. Out-of-range shift counts behave as in `Shl`.
    Shr: "shr", 2, Integers;
    /// `x * y`, but 0 where either is 0, even if the other is infinite or NaN.
    MulOrZero: "mul", 2, Floats = |x, y| if x == 0.0 || y == 0.0 { 0.0 } else { x * y };
    /// `x / y`, but 0 where `x` is 0, even if `y` is 0 or NaN.
    DivOrZero: "div", 2, Floats = |x, y| if x == 0.0 { 0.0 } else { x / y };
    /// `tan x`
    Tan: "tan", 1, Floats = |x, _| libm::tan(x);
    /// The inverse sine.
    Asin: "asin", 1, Floats = |x, _| x.asin();
    /// The inverse cosine.
    Acos: "acos", 1, Floats = |x, _| x.acos();
    /// The inverse tangent.
    Atan: "atan", 1, Floats = |x, _| x.atan();
    /// The angle of the point `(y, x)`, as C's `atan2(x, y)`.
    Atan2: "atan2", 2, Floats = f64::atan2;
    /// `sinh x`
    Sinh: "sinh", 1, Floats = |x, _| x.sinh();
    /// `cosh x`
    Cosh: "cosh", 1, Floats = |x, _| x.cosh();
    /// The inverse of `Sinh`.
    Asinh: "asinh", 1, Floats = |x, _| libm::asinh(x);
    /// The inverse of `Cosh`.
    Acosh: "acosh", 1, Floats = |x, _| libm::acosh(x);
    /// The inverse of `Tanh`.
    Atanh: "atanh", 1, Floats = |x, _| libm::atanh(x);
    /// `√(x² + y²)`, without overflow.
    Hypot: "hypot", 2, Floats = f64::hypot;
    /// Rounds towards zero.
    Trunc: "trunc", 1, Numbers = |x, _| x.trunc();
    /// `x / y`, rounded down. Integers give 0 where `y` is 0.
    FloorDiv: "floor_divide", 2, Numbers;
    /// The remainder of `FloorDiv`, which has the sign of `y`. Integers give 0 where `y` is 0.
    Remainder: "remainder", 2, Numbers;
    /// `xʸ` for integers. A negative exponent gives 0, unless `x` is 1 or -1.
    IntegerPow: "pow", 2, Integers;
    /// `ln(eˣ + eʸ)`, without overflow.
    LogAddExp: "logaddexp", 2, Floats;
    /// The next float after `x` in the direction of `y`, like C's `nextafter`.
    NextAfter: "nextafter", 2, Floats = libm::nextafter;
    /// Whether `x` is infinite.
    IsInf: "is_inf", 1, Any;
    /// Whether the sign bit of `x` is set.
    Signbit: "signbit", 1, Floats;
}

impl Op {
    /// The constants `[a, b]` in `stanh(x) = a tanh(b x)`.
    pub(crate) const STANH: [f64; 2] = [1.715_904_7, 0.666_666_67];

    /// The number of arguments.
    ///
    /// ```
    /// # use blobmath::kernels::Op;
    /// assert_eq!(Op::Clamp.arity(), 3);
    /// ```
    #[inline]
    pub fn arity(self) -> usize {
        self.signature().1
    }

    /// The dtype of the result for operands of `dtype`.
    ///
    /// ```
    /// # use blobmath::{DType, kernels::Op};
    /// assert_eq!(Op::Lt.result_dtype(DType::F32), DType::Bool);
    /// ```
    #[inline]
    pub fn result_dtype(self, dtype: DType) -> DType {
        match self {
            Op::Cast(target) => target,
            _ if self.is_test() => DType::Bool,
            _ => dtype,
        }
    }

    /// Whether the opcode can be decomposed into others, so that a kernel table need not support it.
    #[inline]
    pub(crate) fn has_decomposition(self) -> bool {
        (Op::Tan.number()..Op::ALL.len()).contains(&self.number())
    }

    #[inline]
    pub(crate) fn is_test(self) -> bool {
        use Op::*;
        matches!(self, IsNan | IsFinite | IsInf | Signbit | Eq | Ne | Lt | Le | Gt | Ge)
    }

    /// The approximate cost in cycles for eight elements.
    #[inline]
    pub(crate) fn cost(self) -> u32 {
        match self {
            Op::Copy => 0,
            Op::Pow | Op::Sin | Op::Cos | Op::Tan => 40,
            Op::Sqrt | Op::Div | Op::DivOrZero | Op::Recip => 5,
            Op::Copysign | Op::Signbit | Op::NextAfter | Op::MulOrZero => 1,
            Op::FloorDiv | Op::Remainder | Op::IntegerPow => 12,
            _ if self.needs_floats() => 12,
            _ => 1,
        }
    }

    #[inline]
    pub(crate) fn name(self) -> &'static str {
        self.signature().0
    }

    #[inline]
    pub(crate) fn needs_floats(self) -> bool {
        self.signature().2 == Domain::Floats
    }

    /// Checks that this opcode takes operands of `dtype`.
    #[inline]
    pub(crate) fn check(self, dtype: DType) -> Result<()> {
        let (fits, wanted) = match self.signature().2 {
            Domain::Any => return Ok(()),
            Domain::Numbers => (dtype != DType::Bool, "a number"),
            Domain::Floats => (dtype.is_float(), "a float"),
            Domain::Integers => (dtype.is_integer(), "an integer"),
            Domain::Bools => (dtype == DType::Bool, "bool"),
        };
        ensure!(fits, DType, "the operand is {dtype}, but must be {wanted}: use `cast`");
        Ok(())
    }
}
