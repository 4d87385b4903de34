//! The reference semantics of each opcode, on scalar values.

use std::{
    cmp::Ordering,
    f64::consts::{FRAC_1_SQRT_2, PI},
};

use super::Op;
use crate::base::{DType, Scalar};

/// Compares two scalars. Returns `None` if either is NaN.
pub fn compare(x: Scalar, y: Scalar) -> Option<Ordering> {
    match (x, y) {
        (Scalar::Float(x), Scalar::Float(y)) => x.partial_cmp(&y),
        _ => x.to_whole().partial_cmp(&y.to_whole()),
    }
}

pub fn is_nan(x: Scalar) -> bool {
    x.to_f64().is_nan()
}

impl Op {
    /// Evaluates the opcode on arguments of `dtype`. Arguments beyond its arity are ignored.
    pub(crate) fn apply(self, dtype: DType, args: [Scalar; 4]) -> Scalar {
        let [x, y, z, _] = args;
        let extreme = |side, x, y| if is_nan(x) || compare(x, y) == Some(side) { x } else { y };
        let test = |holds: fn(Ordering) -> bool| Scalar::Bool(compare(x, y).is_some_and(holds));
        let is_true = |x: Scalar| x.to_f64() != 0.0;
        match self {
            Op::Copy => x,
            Op::Cast(target) => x.cast(target),
            Op::Select => [z, y][usize::from(is_true(x))],
            Op::Maximum => extreme(Ordering::Greater, x, y),
            Op::Minimum => extreme(Ordering::Less, x, y),
            Op::Clamp => extreme(Ordering::Less, extreme(Ordering::Greater, x, y), z),
            Op::Eq => test(Ordering::is_eq),
            Op::Ne => Scalar::Bool(compare(x, y) != Some(Ordering::Equal)),
            Op::Lt => test(Ordering::is_lt),
            Op::Le => test(Ordering::is_le),
            Op::Gt => test(Ordering::is_gt),
            Op::Ge => test(Ordering::is_ge),
            Op::IsNan => Scalar::Bool(is_nan(x)),
            Op::IsFinite => Scalar::Bool(x.to_f64().is_finite()),
            Op::IsInf => Scalar::Bool(x.to_f64().is_infinite()),
            Op::Signbit => Scalar::Bool(x.to_f64().is_sign_negative()),
            Op::NextAfter if dtype == DType::F32 => {
                Scalar::Float(libm::nextafterf(x.to_f64() as f32, y.to_f64() as f32).into())
            }
            Op::Not => Scalar::Bool(!is_true(x)),
            Op::And => Scalar::Bool(is_true(x) && is_true(y)),
            Op::Or => Scalar::Bool(is_true(x) || is_true(y)),
            _ if dtype.is_float() => {
                let round = |x| Scalar::Float(x).cast(dtype).to_f64();
                Scalar::Float(round(float(self, args.map(Scalar::to_f64), round)))
            }
            _ => Scalar::Int(integer(self, args.map(|x| x.to_whole().unwrap_or(0))) as i64)
                .cast(dtype),
        }
    }

    /// Constant folding: evaluates the opcode if all its arguments are constants. Returns `None` if `dtype` cannot hold
    /// an argument or the result.
    pub(crate) fn fold(
        self,
        dtype: DType,
        constants: impl Iterator<Item = Option<Scalar>>,
    ) -> Option<Scalar> {
        self.check(dtype).ok()?;
        let mut args = [Scalar::Int(0); 4];
        for (arg, constant) in args.iter_mut().zip(constants) {
            *arg = constant?.beside(dtype).ok()?;
        }
        let wraps = || self.apply(DType::F64, args).to_f64().abs() >= i64::MAX as f64;
        let divides = matches!(self, Op::Div | Op::FloorDiv | Op::Remainder);
        let holds = dtype != DType::I64 || divides || !wraps();
        holds.then(|| self.apply(dtype, args))
    }
}

fn integer(op: Op, [x, y, z, w]: [i128; 4]) -> i128 {
    let count = if y < 0 { 64 } else { y.min(64) };
    match op {
        Op::Neg => -x,
        Op::Abs => x.abs(),
        Op::Sign => x.signum(),
        Op::Square => x.wrapping_mul(x),
        Op::Floor | Op::Ceil | Op::Round | Op::Trunc => x,
        Op::Relu => x.max(0),
        Op::ReluGrad => (x > 0).into(),
        Op::Add => x + y,
        Op::Sub => x - y,
        Op::Mul => x.wrapping_mul(y),
        Op::Div => x.checked_div(y).unwrap_or(0),
        Op::FloorDiv | Op::Remainder if y == 0 => 0,
        Op::FloorDiv => (x * y.signum()).div_euclid(y.abs()),
        Op::Remainder => (x * y.signum()).rem_euclid(y.abs()) * y.signum(),
        Op::IntegerPow if y < 0 => {
            if x.abs() == 1 {
                x.pow((y & 1) as u32)
            } else {
                0
            }
        }
        Op::IntegerPow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if y >> bit & 1 == 1 { x } else { 1 })
        }),
        Op::MulAdd => x.wrapping_mul(y).wrapping_add(z),
        Op::MulAddMul => x.wrapping_mul(y).wrapping_add(z.wrapping_mul(w)),
        Op::BitAnd => x & y,
        Op::BitOr => x | y,
        Op::BitXor => x ^ y,
        Op::Shl => x << count,
        Op::Shr => x >> count,
        _ => unreachable!("{op:?} does not take integers"),
    }
}

fn float(op: Op, [x, y, z, w]: [f64; 4], round: impl Fn(f64) -> f64) -> f64 {
    let [height, slope] = Op::STANH;
    let sigmoid = |x: f64| x.min(0.0).exp() / (1.0 + (-x.abs()).exp());
    let normal = |x: f64| libm::erfc(-x * FRAC_1_SQRT_2) / 2.0;
    // Some activations multiply `x` by a function that tends to 0 as `x` goes to infinity. Clamping `x` to a finite
    // value on that side gives the limit, where infinity times 0 would give NaN.
    let (factor, finite) = (x.clamp(f64::MIN, f64::INFINITY), x.clamp(f64::MIN, f64::MAX));
    let is_one_over = || x % y != 0.0 && (x % y).signum() * y < 0.0;
    match op {
        Op::Neg => -x,
        Op::Abs => x.abs(),
        Op::Sign if x == 0.0 => 0.0,
        Op::Sign => x.signum(),
        Op::Square => x * x,
        Op::Sqrt => x.sqrt(),
        Op::Rsqrt => round(x.sqrt()).recip(),
        Op::Recip => x.recip(),
        Op::Exp => x.exp(),
        Op::Expm1 => x.exp_m1(),
        Op::Log => x.ln(),
        Op::Log1p => x.ln_1p(),
        // The system's functions will not do: MinGW's `sin`, `cos`, `tan` and `pow` are far off for large arguments.
        Op::Sin => libm::sin(x),
        Op::Cos => libm::cos(x),
        Op::Erf => libm::erf(x),
        Op::Floor => x.floor(),
        Op::Ceil => x.ceil(),
        Op::Round => x.round_ties_even(),
        Op::Tanh => x.tanh(),
        Op::Stanh => height * (slope * x).tanh(),
        Op::Sigmoid => sigmoid(x),
        Op::Relu if x < 0.0 => 0.0,
        Op::Relu => x,
        Op::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Op::Gelu => factor * normal(x),
        Op::GeluTanh => factor * sigmoid((8.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))),
        Op::Silu => factor * sigmoid(x),
        Op::TanhGrad => 1.0 - round(x * x),
        Op::StanhGrad => round(height * slope) - round(round(slope / height) * round(x * x)),
        Op::SigmoidGrad => x * round(1.0 - x),
        Op::ReluGrad => (x > 0.0).into(),
        Op::GeluGrad => normal(x) + finite * (-x * x / 2.0).exp() / (2.0 * PI).sqrt(),
        Op::SiluGrad => sigmoid(x) * (1.0 + finite * sigmoid(-x)),
        Op::Add => x + y,
        Op::Sub => x - y,
        Op::Mul => x * y,
        Op::Div => x / y,
        Op::Pow => libm::pow(x, y),
        Op::MulAdd => round(x * y) + z,
        Op::MulAddMul => round(x * y) + round(z * w),
        // For large negative inputs, `libm` returns a number instead of NaN.
        Op::Acosh if x < 1.0 => f64::NAN,
        Op::FloorDiv if y == 0.0 => x / y,
        Op::FloorDiv => {
            let quotient = round(round(x - x % y) / y).round_ties_even();
            (quotient - f64::from(is_one_over())).copysign(x / y)
        }
        Op::Remainder => if is_one_over() { x % y + y } else { x % y }.copysign(y),
        Op::LogAddExp if x == y => x + std::f64::consts::LN_2,
        Op::LogAddExp => x.max(y) + (-(x - y).abs()).exp().ln_1p(),
        _ => op.listed_value().expect("the opcode takes floats")(x, y),
    }
}
