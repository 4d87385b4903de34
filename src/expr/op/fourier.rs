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

/// Transforms its one input, which is `f32` or `f64`, along an axis. A complex array has a last axis of 2 besides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fourier {
    pub transform: Transform,
    /// For the real transforms, the last of the signal.
    pub axis: usize,
    /// The points of the signal, at least 1.
    pub len: usize,
    /// What multiplies the plain sums.
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Forward,
    Inverse,
    /// From a real signal to its first `len / 2 + 1` frequencies.
    RealForward,
    /// The other way. It does not read the imaginary parts that a real signal's spectrum lacks.
    RealInverse,
}
use Transform::*;

impl Fourier {
    /// The frequencies that it reads or writes.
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
        // The inverse of a real transform counts each frequency that has a mirror image twice.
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
