//! The step kernels from floats to floats.

use fearless_simd::prelude::*;

use super::{
    lane_ops::{lanes, moving, packets},
    stream::StepKernel,
};
use crate::{
    backends::cpu::{
        math::{self, Pow},
        simd::{Integer, Vector, vectorize, vectorize_lanes},
    },
    table::Op,
};

macro_rules! vectors {
    (|$($arg:ident),*| $result:expr) => {
        vectors!(vectorize, |$($arg),*| $result)
    };
    ($vectorize:ident, |$($arg:ident),*| $result:expr) => {
        |isa, stream| $vectorize!(isa, simd, Long => {
            stream.map_vectors(simd, #[inline(always)] |[$($arg),*]: [Long<_, T>; _]| $result)
        })
    };
}

/// Like `vectors!`, for compute-bound functions such as `exp`.
macro_rules! long {
    (|$($arg:ident),*| $result:expr) => {
        vectors!(vectorize_lanes, |$($arg),*| $result)
    };
}

/// The fused kernel of `select(x < y, if_so, if_not)`, or of the same with `<=`.
pub fn choice<T: Pow>(or_equal: bool) -> StepKernel {
    match or_equal {
        true => vectors!(|x, y, if_so, if_not| x.simd_le(y).select(if_so, if_not)),
        false => vectors!(|x, y, if_so, if_not| x.simd_lt(y).select(if_so, if_not)),
    }
}

/// Invokes the macro `$then` with the list of cheap opcodes, which take little longer than loading their operands.
macro_rules! with_cheap_ops {
    ($then:ident) => {
        $then! {
            Sign => |x| math::sign(x);
            Square => |x| x * x;
            Sqrt => |x| x.sqrt();
            Rsqrt => |x| x.sqrt().recip();
            Recip => |x| x.recip();
            Floor => |x| x.floor();
            Ceil => |x| x.ceil();
            Round => |x| x.round_ties_even();
            Trunc => |x| x.trunc();
            Relu => |x| math::relu(x);
            ReluGrad => |x| math::relu_grad(x);
            TanhGrad => |y| y.all(1.0) - y * y;
            SigmoidGrad => |y| y * (y.all(1.0) - y);
            StanhGrad => |y| math::stanh_grad(y);
            Add => |x, y| x + y;
            Sub => |x, y| x - y;
            Mul => |x, y| x * y;
            Div => |x, y| x / y;
            Maximum => |x, y| math::maximum(x, y);
            Minimum => |x, y| math::minimum(x, y);
            Clamp => |x, low, high| math::clamp(x, low, high);
            MulAdd => |x, y, z| x * y + z;
            MulAddMul => |x, y, z, w| x * y + z * w;
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) use with_cheap_ops;

/// The kernel of `pow` for a constant exponent that needs no logarithm, or `None` for any other exponent.
pub fn power<T: Pow>(exponent: f64) -> Option<StepKernel> {
    Some(match exponent {
        1.0 => moving::<<T::Whole as Integer>::Unsigned>(Op::Copy)?,
        2.0 => kernel::<T>(Op::Square)?,
        -1.0 => kernel::<T>(Op::Recip)?,
        3.0 => vectors!(|x| x * x * x),
        4.0 => vectors!(|x| (x * x) * (x * x)),
        -2.0 => vectors!(|x| x.recip() * x.recip()),
        0.5 => vectors!(|x| math::root(x)),
        -0.5 => vectors!(|x| math::root(x).recip()),
        _ => return None,
    })
}

pub fn kernel<T: Pow>(op: Op) -> Option<StepKernel> {
    macro_rules! cheap {
        ($($op:ident => |$($arg:ident),*| $result:expr;)*) => {
            match op {
                $(Op::$op => return Some(vectors!(|$($arg),*| $result)),)*
                _ => {}
            }
        };
    }
    with_cheap_ops!(cheap);
    Some(match op {
        Op::Neg => vectors!(|x| -x),
        Op::Abs => vectors!(|x| x.abs()),
        Op::Copysign => vectors!(|x, y| x.copysign(y)),
        Op::MulOrZero => vectors!(|x, y| math::mul_or_zero(x, y)),
        Op::DivOrZero => vectors!(|x, y| math::div_or_zero(x, y)),
        Op::Exp => long!(|x| math::exp(x)),
        Op::Expm1 => long!(|x| math::expm1(x)),
        Op::Log => long!(|x| math::log(x)),
        Op::Log1p => long!(|x| math::log1p(x)),
        Op::Log2 => long!(|x| math::log2(x)),
        Op::Log10 => long!(|x| math::log10(x)),
        Op::Fmod => packets!(T, |x, y| math::fmod(x, y)),
        Op::Remainder => packets!(T, |x, y| math::remainder(x, y)),
        Op::FloorDiv => packets!(T, |x, y| math::floor_divide(x, y)),
        Op::NextAfter => lanes!(T, |x, y| math::next_after(x, y)),
        Op::LogAddExp => long!(|x, y| math::log_add_exp(x, y)),
        Op::Sin => long!(|x| math::sin(x)),
        Op::Cos => long!(|x| math::cos(x)),
        Op::Tan => long!(|x| math::tan(x)),
        Op::Asin => long!(|x| math::asin(x)),
        Op::Acos => long!(|x| math::acos(x)),
        Op::Atan => long!(|x| math::atan(x)),
        Op::Atan2 => long!(|x, y| math::atan2(x, y)),
        Op::Sinh => long!(|x| math::sinh(x)),
        Op::Cosh => long!(|x| math::cosh(x)),
        Op::Asinh => long!(|x| math::asinh(x)),
        Op::Acosh => long!(|x| math::acosh(x)),
        Op::Atanh => long!(|x| math::atanh(x)),
        Op::Hypot => long!(|x, y| math::hypot(x, y)),
        Op::Erf => long!(|x| math::erf(x)),
        Op::Tanh => long!(|x| math::tanh(x)),
        Op::Stanh => long!(|x| math::stanh(x)),
        Op::Sigmoid => long!(|x| math::sigmoid(x)),
        Op::Softplus => long!(|x| math::softplus(x)),
        Op::Gelu => long!(|x| math::gelu(x)),
        Op::GeluTanh => long!(|x| math::gelu_tanh(x)),
        Op::Silu => long!(|x| math::silu(x)),
        Op::GeluGrad => long!(|x| math::gelu_grad(x)),
        Op::SiluGrad => long!(|x| math::silu_grad(x)),
        Op::Pow => |isa, stream| {
            vectorize!(isa, simd => {
                stream.map_vectors(simd, #[inline(always)] |[x, y]| T::pow(simd, x, y))
            })
        },
        _ => return None,
    })
}
