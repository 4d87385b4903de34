//! Layer and RMS normalisation.

use fearless_simd::prelude::*;

use super::{
    line::{Line, for_each_line},
    staging::Rows,
};
use crate::{
    backends::cpu::{
        Cpu,
        simd::{Real, Vector, vectorize, with_real},
    },
    base::Result,
    expr::op::{Norm, NormBackward},
    table::{Call, Input, Output},
};

pub fn norm(cpu: &Cpu, norm: &Norm, call: Call) -> Result<()> {
    let (source, ([], output)) = (call.source(), call.operands());
    with_real!(output.dtype(), T => run::<T>(cpu, *norm, source, output))
}

fn run<T: Real>(cpu: &Cpu, norm: Norm, source: Option<&Input>, mut output: Output) -> Result<()> {
    let axis = output.shape().len() - 1;
    let len = output.shape()[axis];
    let rows = Rows::new(cpu, axis, source, Some(&output));
    rows.map::<T>(source, &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            let ([mean, rest], scale, is_accurate) = norm.statistics(&line, len);
            line.map(#[inline(always)] |x| (x - mean - rest) * scale);
            redo_where_inaccurate(&mut line, is_accurate, |x, y, step| norm.slow_path(x, y, step, len, false));
        }));
    })
}

pub fn norm_backward(cpu: &Cpu, &NormBackward { norm }: &NormBackward, call: Call) -> Result<()> {
    let (dy, ([x], output)) = (call.source(), call.operands());
    with_real!(output.dtype(), T => run_backward::<T>(cpu, norm, x, dy, output))
}

fn run_backward<T: Real>(
    cpu: &Cpu,
    norm: Norm,
    x: &Input,
    dy: Option<&Input>,
    mut output: Output,
) -> Result<()> {
    let axis = output.shape().len() - 1;
    let len = output.shape()[axis];
    Rows::backward::<T>(cpu, axis, x, dy, &mut output, &|_, x, y| {
        vectorize!(cpu.isa, simd, Long => for_each_line::<_, T, Long<_, T>>(simd, x, y, #[inline(always)] |mut line| {
            let ([mean, rest], scale, is_accurate) = norm.statistics(&line, len);
            let shift = norm.mean(&line, line.y, len);
            let along = line.sum_of_pairs(#[inline(always)] |x, dy| (x - mean - rest) * scale * dy) / T::of(len as f64);
            line.combine(#[inline(always)] |x, dy| is_accurate.select((dy - shift - (x - mean - rest) * scale * along) * scale, dy));
            redo_where_inaccurate(&mut line, is_accurate, |x, y, step| norm.slow_path(x, y, step, len, true));
        }));
    })
}

/// Calls `redo` for each row whose statistics are inaccurate. It gets `x` and `y` from the row's first element onwards,
/// and the stride between the row's elements.
#[inline(always)]
fn redo_where_inaccurate<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
    line: &mut Line<S, T, V>,
    is_accurate: V::Mask,
    redo: impl Fn(&[T], &mut [T], usize),
) {
    if !is_accurate.all_true() {
        let is_accurate = is_accurate.select(line.all(1.0), line.all(0.0));
        for lane in (0..line.rows.len()).filter(|&lane| is_accurate[lane] == T::default()) {
            let (first, step) = (line.position(lane, 0), line.position(0, 1));
            redo(&line.x[first..], &mut line.y[first..], step);
        }
    }
}

impl Norm {
    #[inline(always)]
    fn mean<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
        self,
        line: &Line<S, T, V>,
        values: &[T],
        len: usize,
    ) -> V {
        match self.centres {
            true => {
                line.sum_of(
                    values,
                    #[inline(always)]
                    |x| x,
                ) / T::of(len as f64)
            }
            false => line.all(0.0),
        }
    }

    /// Returns each row's mean (as a rough value and a correction), its reciprocal standard deviation, and whether
    /// those are accurate.
    #[inline(always)]
    fn statistics<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
        self,
        line: &Line<S, T, V>,
        len: usize,
    ) -> ([V; 2], V, V::Mask) {
        let mean = self.mean(line, line.x, len);
        let squares = line.sum_of(
            line.x,
            #[inline(always)]
            |x| (x - mean) * (x - mean),
        );
        let (mut variance, mut rest) = (squares / T::of(len as f64), line.all(0.0));
        let mut is_centred = (mean * mean).simd_le(variance * T::of(16.0));
        if !is_centred.all_true() {
            // If the mean is much larger than the standard deviation, its rounding error would show, so compute a
            // correction.
            rest = is_centred.select(
                rest,
                line.sum_of(
                    line.x,
                    #[inline(always)]
                    |x| x - mean,
                ) / T::of(len as f64),
            );
            let squares = line.sum_of(
                line.x,
                #[inline(always)]
                |x| (x - mean - rest) * (x - mean - rest),
            );
            variance = squares / T::of(len as f64);
            is_centred = is_centred
                | (rest * rest).simd_le(variance * T::of(16.0))
                | variance.simd_eq(line.all(0.0));
        }
        let spread = variance + variance.all(self.eps);
        // If `spread` is outside this range, the squares have overflowed or underflowed.
        let is_accurate =
            is_centred & spread.simd_ge(spread.all(T::MIN_NORMAL * 1e12)) & spread.is_finite();
        ([mean, rest], spread.sqrt().recip(), is_accurate)
    }

    /// The slow path: normalises one row of `len` values that lie `step` apart, in `f64`, for any magnitude and mean.
    /// In the backward pass, `y` holds the upstream gradient on entry.
    #[inline(never)]
    fn slow_path<T: Real>(self, x: &[T], y: &mut [T], step: usize, len: usize, is_backward: bool) {
        let x = &x[..(len - 1) * step + 1];
        let largest =
            x.iter().step_by(step).fold(self.eps.sqrt(), |most, x| most.max(x.to_f64().abs()));
        // Scale by a power of two, which is exact. Infinity and NaN give NaN in any case.
        let unit = 2f64.powi(-(largest.log2().clamp(-1000.0, 1000.0) as i32));
        let count = len as f64;
        let rough = if self.centres { sum(x, step, |x| x * unit) / count } else { 0.0 };
        let rest = if self.centres { sum(x, step, |x| x * unit - rough) / count } else { 0.0 };
        let centred = |x: f64| x * unit - rough - rest;
        let variance = sum(x, step, |x| centred(x) * centred(x)) / count;
        let deviation = variance.sqrt().hypot(self.eps.sqrt() * unit);
        // After scaling, `eps` may underflow to 0, but a constant row must still give zeros.
        let scale = 1.0
            / if self.eps > 0.0 {
                deviation.clamp(f64::MIN_POSITIVE, f64::INFINITY)
            } else {
                deviation
            };
        let scale = if largest.is_finite() || self.eps.is_infinite() { scale } else { f64::NAN };
        let normal = x.iter().step_by(step).map(|x| centred(x.to_f64()) * scale);
        if !is_backward {
            return y
                .iter_mut()
                .step_by(step)
                .zip(normal)
                .for_each(|(y, normal)| *y = T::of(normal));
        }
        if y[..x.len()].iter().step_by(step).all(|&dy| dy == T::default()) {
            return;
        }
        let shift = if self.centres { sum(&y[..x.len()], step, |dy| dy) / count } else { 0.0 };
        let products = y.iter().step_by(step).zip(normal.clone()).map(|(dy, y)| dy.to_f64() * y);
        let along = products.sum::<f64>() / count;
        let deviation = (variance.sqrt() / unit).hypot(self.eps.sqrt());
        for (dy, normal) in y.iter_mut().step_by(step).zip(normal) {
            *dy = T::of((dy.to_f64() - shift - normal * along) / deviation);
        }
    }
}

/// Sums `term` over every `step`th value. It works in blocks, each with four accumulators whose additions overlap.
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
