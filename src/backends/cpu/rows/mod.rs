//! Softmax, layer normalisation and losses: kernels that see a whole row at a time.

mod line;
mod loss;
mod norm;
mod staging;

use fearless_simd::prelude::*;
use line::for_each_line;
pub use loss::{cross_entropy, softmax_grad};
pub use norm::{norm, norm_backward};
use staging::Rows;

use super::{
    Cpu, math,
    simd::{Real, vectorize, with_real},
};
use crate::{
    base::Result,
    expr::op::{Softmax, SoftmaxBackward},
    table::{Call, Input, Output},
};

pub fn softmax(cpu: &Cpu, op: &Softmax, call: Call) -> Result<()> {
    let (source, ([], output)) = (call.source(), call.operands());
    with_real!(output.dtype(), T => softmax_of::<T>(cpu, *op, source, output))
}

fn softmax_of<T: Real>(
    cpu: &Cpu,
    Softmax { axis, log }: Softmax,
    source: Option<&Input>,
    mut output: Output,
) -> Result<()> {
    let rows = Rows::new(cpu, axis, source, Some(&output));
    rows.map::<T>(source, &mut output, &|_, x, y| {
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

pub fn softmax_backward(cpu: &Cpu, op: &SoftmaxBackward, call: Call) -> Result<()> {
    let (dy, ([values], output)) = (call.source(), call.operands());
    with_real!(output.dtype(), T => softmax_backward_of::<T>(cpu, *op, values, dy, output))
}

fn softmax_backward_of<T: Real>(
    cpu: &Cpu,
    SoftmaxBackward { axis, log }: SoftmaxBackward,
    values: &Input,
    dy: Option<&Input>,
    mut output: Output,
) -> Result<()> {
    Rows::backward::<T>(cpu, axis, values, dy, &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            if log {
                let total = line.sum_of(line.y, #[inline(always)] |dy| dy);
                line.combine(#[inline(always)] |y, dy| dy - math::mul_or_zero(math::exp(y), total));
            } else {
                #[expect(clippy::redundant_closure, reason = "it must be inlined")]
                let total = line.sum_of_pairs(#[inline(always)] |y, dy| math::mul_or_zero(y, dy));
                line.combine(#[inline(always)] |y, dy| math::mul_or_zero(y, dy - total));
            }
        }));
    })
}
