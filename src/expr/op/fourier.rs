//! Discrete Fourier transforms. Only the CPU has a kernel for them.

use crate::{
    base::{DType, Result, Shape},
    expr::{
        Expr,
        compose::positions,
        grad::Backward,
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// A discrete Fourier transform of its one input, which is `f32` or `f64`, along an axis. A complex array has an extra
/// last axis of size 2, for the real and the imaginary part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fourier {
    pub transform: Transform,
    /// The axis to transform. For the real transforms, it is the signal's last axis.
    pub axis: usize,
    /// The length of the signal, at least 1.
    pub len: usize,
    /// The factor that multiplies the unnormalised transform.
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Forward,
    Inverse,
    /// From a real signal to its first `len / 2 + 1` frequencies.
    RealForward,
    /// The inverse of `RealForward`. It ignores the imaginary parts that are always 0 in a real signal's spectrum.
    RealInverse,
}
use Transform::*;

impl Fourier {
    /// Returns the number of frequency bins that the transform reads or writes.
    pub fn bins(&self) -> usize {
        if matches!(self.transform, Forward | Inverse) { self.len } else { self.len / 2 + 1 }
    }
}

impl Primitive for Fourier {
    fn name(&self) -> &'static str {
        match self.transform {
            Forward => "fft",
            Inverse => "ifft",
            RealForward => "rfft",
            RealInverse => "irfft",
        }
    }

    fn traits(&self) -> Traits {
        Traits::ON_HOST
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([x], axis, real, complex) =
            (exactly(inputs)?, self.axis, &[self.len][..], &[self.bins(), 2][..]);
        require!(
            self.len > 0 && matches!(x.dtype, DType::F32 | DType::F64) && axis < x.shape.len()
        );
        let (leading, rest) = x.shape.split_at(axis);
        let (fits, result) = match self.transform {
            Forward | Inverse => {
                (rest.len() > 1 && rest[0] == self.len && rest.ends_with(&[2]), rest)
            }
            RealForward => (rest == real, complex),
            RealInverse => (rest == complex, real),
        };
        require!(fits);
        Ok([x.with_shape(Shape::of(leading.iter().chain(result).copied()))].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.5 * inputs[0].len() as f64 * (self.len as f64).log2())
    }
}

impl Definition for Fourier {
    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let (dy, back) =
            (at.upstream(0), |transform, x| Expr::call(Fourier { transform, ..*self }, [x]));
        // The inverse of a real transform counts a frequency twice if it has a conjugate mirror image.
        let (bin, dtype) =
            (positions(2 * self.bins())?.reshape([self.bins(), 2]) >> 1, dy.own_dtype());
        let counted = |share: f64| {
            (bin.clone().gt(0) & (&bin * 2).lt(self.len)).select(share, 1.0).cast(dtype)
        };
        let gradient = match self.transform {
            Forward => back(Inverse, dy),
            Inverse => back(Forward, dy),
            RealForward => back(RealInverse, dy * counted(0.5)),
            RealInverse => back(RealForward, dy) * counted(2.0),
        };
        at.give(0, gradient);
        Ok(())
    }
}
