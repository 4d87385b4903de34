//! The kernels that take floats and give floats.

use fearless_simd::prelude::*;

use super::stream::Kernel;
use crate::{
    backends::cpu::{
        math::{self, Pow},
        simd::{Vector, vectorize, vectorize_plainly},
    },
    kernels::Op,
};

macro_rules! vectors {
        (|$($arg:ident),*| $result:expr) => {
            |isa, stream| vectorize!(isa, simd, Long => {
                stream.map_vectors(simd, #[inline(always)] |[$($arg),*]: [Long<_, T>; _]| $result)
            })
        };
    }

/// `x < y` or `x <= y`, and a `select` between two more by that.
pub fn choice<T: Pow>(or_equal: bool) -> Kernel {
    match or_equal {
        true => vectors!(|x, y, if_so, if_not| x.simd_le(y).select(if_so, if_not)),
        false => vectors!(|x, y, if_so, if_not| x.simd_lt(y).select(if_so, if_not)),
    }
}

pub fn kernel<T: Pow>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Neg => vectors!(|x| -x),
        Op::Abs => vectors!(|x| x.abs()),
        Op::Sign => vectors!(|x| math::sign(x)),
        Op::Square => vectors!(|x| x * x),
        Op::Sqrt => vectors!(|x| x.sqrt()),
        Op::Rsqrt => vectors!(|x| x.sqrt().recip()),
        Op::Recip => vectors!(|x| x.recip()),
        Op::Exp => vectors!(|x| math::exp(x)),
        Op::Expm1 => vectors!(|x| math::expm1(x)),
        Op::Log => vectors!(|x| math::log(x)),
        Op::Log1p => vectors!(|x| math::log1p(x)),
        Op::Log2 => vectors!(|x| math::log2(x)),
        Op::Log10 => vectors!(|x| math::log10(x)),
        Op::Copysign => vectors!(|x, y| x.copysign(y)),
        Op::Fmod => |isa, stream| {
            vectorize_plainly!(
                isa,
                stream.map_packets::<T, T, 2>(
                    #[inline(always)]
                    |[x, y]| math::fmod(x, y)
                )
            )
        },
        Op::Sin => vectors!(|x| math::sin(x)),
        Op::Cos => vectors!(|x| math::cos(x)),
        Op::Tan => vectors!(|x| math::tan(x)),
        Op::Asin => vectors!(|x| math::asin(x)),
        Op::Acos => vectors!(|x| math::acos(x)),
        Op::Atan => vectors!(|x| math::atan(x)),
        Op::Atan2 => vectors!(|x, y| math::atan2(x, y)),
        Op::Sinh => vectors!(|x| math::sinh(x)),
        Op::Cosh => vectors!(|x| math::cosh(x)),
        Op::Asinh => vectors!(|x| math::asinh(x)),
        Op::Acosh => vectors!(|x| math::acosh(x)),
        Op::Atanh => vectors!(|x| math::atanh(x)),
        Op::Hypot => vectors!(|x, y| math::hypot(x, y)),
        Op::Erf => vectors!(|x| math::erf(x)),
        Op::Floor => vectors!(|x| x.floor()),
        Op::Ceil => vectors!(|x| x.ceil()),
        Op::Round => vectors!(|x| x.round_ties_even()),
        Op::Tanh => vectors!(|x| math::tanh(x)),
        Op::Stanh => vectors!(|x| math::stanh(x)),
        Op::Sigmoid => vectors!(|x| math::sigmoid(x)),
        Op::Relu => vectors!(|x| math::relu(x)),
        Op::Softplus => vectors!(|x| math::softplus(x)),
        Op::Gelu => vectors!(|x| math::gelu(x)),
        Op::GeluTanh => vectors!(|x| math::gelu_tanh(x)),
        Op::Silu => vectors!(|x| math::silu(x)),
        Op::TanhGrad => vectors!(|y| y.all(1.0) - y * y),
        Op::StanhGrad => vectors!(|y| math::stanh_grad(y)),
        Op::SigmoidGrad => vectors!(|y| y * (y.all(1.0) - y)),
        Op::ReluGrad => vectors!(|x| math::relu_grad(x)),
        Op::GeluGrad => vectors!(|x| math::gelu_grad(x)),
        Op::SiluGrad => vectors!(|x| math::silu_grad(x)),
        Op::Add => vectors!(|x, y| x + y),
        Op::Sub => vectors!(|x, y| x - y),
        Op::Mul => vectors!(|x, y| x * y),
        Op::Div => vectors!(|x, y| x / y),
        Op::Pow => |isa, stream| {
            vectorize!(isa, simd => {
                stream.map_vectors(simd, #[inline(always)] |[x, y]| T::pow(simd, x, y))
            })
        },
        Op::Maximum => vectors!(|x, y| math::maximum(x, y)),
        Op::Minimum => vectors!(|x, y| math::minimum(x, y)),
        Op::Clamp => vectors!(|x, low, high| math::minimum(math::maximum(x, low), high)),
        Op::MulAdd => vectors!(|x, y, z| x * y + z),
        Op::MulAddMul => vectors!(|x, y, z, w| x * y + z * w),
        _ => return None,
    })
}
