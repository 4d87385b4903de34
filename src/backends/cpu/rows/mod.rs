//! Softmax, layer normalisation and losses: kernels that see a whole row at a time.

mod line;
mod loss;
mod norm;
mod staging;

use fearless_simd::prelude::*;
use line::for_each_line;
pub use loss::loss;
pub use norm::{Norm, norm_backward, normalize, rms_norm};
use staging::Rows;

use super::{
    Cpu, math,
    simd::{Real, vectorize, with_real},
};
use crate::{
    base::Result,
    kernels::{Input, Output, Softmax, Source},
};

pub fn softmax(cpu: &Cpu, call: Softmax) -> Result<()> {
    with_real!(call.output.dtype(), T => softmax_of::<T>(cpu, call))
}

fn softmax_of<T: Real>(
    cpu: &Cpu,
    Softmax { axis, log, source, mut output }: Softmax,
) -> Result<()> {
    let rows = Rows::new(cpu, axis, source.input(), Some(&output));
    rows.map::<T>(source.input(), &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            let (max, total) = line.exponentials();
            if log {
                let log_total = math::log1p(line.sum_beside_the_greatest(total));
                line.map(#[inline(always)] |x| x - max - log_total);
            } else {
                let scale = total.recip();
                line.update(#[inline(always)] |y| y * scale);
            }
        }));
    })
}

pub fn softmax_backward(
    cpu: &Cpu,
    (axis, log): (usize, bool),
    values: &Input,
    dy: Source,
    output: Output,
) -> Result<()> {
    with_real!(output.dtype(), T => softmax_backward_of::<T>(cpu, (axis, log), values, dy, output))
}

fn softmax_backward_of<T: Real>(
    cpu: &Cpu,
    (axis, log): (usize, bool),
    values: &Input,
    dy: Source,
    mut output: Output,
) -> Result<()> {
    Rows::backward::<T>(cpu, axis, values, dy, &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            if log {
                let total = line.sum_of(line.y, #[inline(always)] |dy| dy);
                line.combine(#[inline(always)] |y, dy| dy - math::mul_or_zero(math::exp(y), total));
            } else {
                let total = line.sum_of_pairs(#[inline(always)] |y, dy| math::mul_or_zero(y, dy));
                line.combine(#[inline(always)] |y, dy| math::mul_or_zero(y, dy - total));
            }
        }));
    })
}
