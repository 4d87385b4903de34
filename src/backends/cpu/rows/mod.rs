//! Softmax, layer normalisation and losses: kernels that see a whole row at a time.

mod line;
mod loss;
mod norm;
mod staging;

use fearless_simd::prelude::*;
use line::for_each_line;
pub use loss::loss;
pub use norm::{normalize, rms_norm};
use staging::Rows;

use super::{
    Cpu, math,
    simd::{Real, vectorize, with_real},
};
use crate::{base::Result, kernels::Softmax};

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
