//! Layer and RMS normalisation.

use fearless_simd::prelude::*;

use super::{line::for_each_line, staging::Rows};
use crate::{
    backends::cpu::{
        Cpu,
        simd::{Real, Vector, vectorize, with_real},
    },
    base::Result,
    kernels::{Normalize, Output, Source},
};

pub fn normalize(cpu: &Cpu, Normalize { eps, source, output }: Normalize) -> Result<()> {
    with_real!(output.dtype(), T => run::<T>(cpu, Norm { eps, centres: true }, source, output))
}

pub fn rms_norm(cpu: &Cpu, eps: f64, source: Source, output: Output) -> Result<()> {
    with_real!(output.dtype(), T => run::<T>(cpu, Norm { eps, centres: false }, source, output))
}

#[derive(Clone, Copy)]
struct Norm {
    eps: f64,
    /// Whether the mean is subtracted.
    centres: bool,
}

fn run<T: Real>(cpu: &Cpu, norm: Norm, source: Source, mut output: Output) -> Result<()> {
    let axis = output.shape().len() - 1;
    let len = output.shape()[axis];
    let rows = Rows::new(cpu, axis, source.input(), Some(&output));
    rows.map::<T>(source.input(), &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            let mean = match norm.centres {
                true => line.sum_of(line.x, #[inline(always)] |x| x) / T::of(len as f64),
                false => Long::<_, T>::splat(simd, T::default()),
            };
            let variance = line.sum_of(line.x, #[inline(always)] |x| (x - mean) * (x - mean)) / T::of(len as f64);
            let spread = variance + variance.all(norm.eps);
            let scale = spread.sqrt().recip();
            line.map(#[inline(always)] |x| (x - mean) * scale);

            // Otherwise the mean's rounding shows, or squares have overflowed or vanished.
            let is_accurate = (mean * mean).simd_le(variance * T::of(16.0))
                & spread.simd_ge(spread.all(T::MIN_NORMAL * 1e12))
                & spread.is_finite();
            if !is_accurate.all_true() {
                let is_accurate = is_accurate.select(mean.all(1.0), mean.all(0.0));
                for lane in (0..line.rows.len()).filter(|&lane| is_accurate[lane] == T::default()) {
                    let (first, step) = (line.position(lane, 0), line.position(0, 1));
                    norm.carefully(&line.x[first..], &mut line.y[first..], step, len);
                }
            }
        }));
    })
}

impl Norm {
    /// One row of `len` values that lie `step` apart, in `f64`, whatever their size and their mean.
    #[inline(never)]
    fn carefully<T: Real>(self, x: &[T], y: &mut [T], step: usize, len: usize) {
        let x = &x[..(len - 1) * step + 1];
        let largest =
            x.iter().step_by(step).fold(self.eps.sqrt(), |most, x| most.max(x.to_f64().abs()));
        // A power of two, so that no digit is lost. Infinity and NaN give NaN in any case.
        let unit = 2f64.powi(-(largest.log2().clamp(-1000.0, 1000.0) as i32));
        let count = len as f64;
        let rough = if self.centres { sum(x, step, |x| x * unit) / count } else { 0.0 };
        let rest = if self.centres { sum(x, step, |x| x * unit - rough) / count } else { 0.0 };
        let centred = |x: f64| x * unit - rough - rest;
        let variance = sum(x, step, |x| centred(x) * centred(x)) / count;
        let deviation = variance.sqrt().hypot(self.eps.sqrt() * unit);
        // In this unit `eps` may vanish, but a constant row must still give zeros.
        let scale = 1.0
            / if self.eps > 0.0 {
                deviation.clamp(f64::MIN_POSITIVE, f64::INFINITY)
            } else {
                deviation
            };
        let scale = if largest.is_finite() || self.eps.is_infinite() { scale } else { f64::NAN };
        for (y, x) in y.iter_mut().step_by(step).zip(x.iter().step_by(step)) {
            *y = T::of(centred(x.to_f64()) * scale);
        }
    }
}

/// In blocks, each with four sums whose additions overlap.
#[inline(always)]
fn sum<T: Real>(values: &[T], step: usize, term: impl Fn(f64) -> f64) -> f64 {
    let block = |values: &[T]| {
        let (mut sums, mut fours) = ([0.0; 4], values.chunks_exact(4 * step));
        for four in &mut fours {
            (0..4).for_each(|index| sums[index] += term(four[index * step].to_f64()));
        }
        let rest = fours.remainder().iter().step_by(step).map(|x| term(x.to_f64()));
        rest.sum::<f64>() + ((sums[0] + sums[1]) + (sums[2] + sums[3]))
    };
    values.chunks(1024 * step).map(block).sum()
}
