//! Sums of squares. The plain sum comes first, and a rescaled sum follows only if some result overflowed or is too
//! small to be accurate.

use super::reduce;
use crate::{
    backends::cpu::{
        Cpu, eval,
        simd::{Real, vectorize_plainly, with_real},
    },
    base::{Reducer, Result, Scalar},
    expr::op::SumSquares,
    memory::{HostBuffer, List},
    table::{Arg, Call, Op, Output, Program, ReduceCall, Step},
};

pub fn sum_squares(cpu: &Cpu, squares: &SumSquares, call: Call) -> Result<()> {
    squares
        .sum()
        .with(call, |call| with_real!(call.output.dtype(), T => run::<T>(cpu, *squares, call)))
}

fn run<T: Real>(
    cpu: &Cpu,
    SumSquares { divisor, takes_root, .. }: SumSquares,
    call: ReduceCall,
) -> Result<()> {
    let (len, divisor, least) =
        (call.output.len(), T::of(divisor), T::of(SumSquares::least_sum(T::DTYPE)));
    let finish =
        |sum: T| if takes_root { T::of((sum / divisor).to_f64().sqrt()) } else { sum / divisor };
    let overflows = |sum: T| !(sum / divisor).is_finite();

    let mut buffer = sums::<T>(cpu, &call, None)?;
    let (results, mut is_plain) = (buffer.as_mut_slice::<T>(len), true);
    vectorize_plainly!(
        cpu.isa,
        results.iter().for_each(|&sum| is_plain &= !overflows(sum) & (sum >= least))
    );
    if is_plain {
        vectorize_plainly!(cpu.isa, results.iter_mut().for_each(|sum| *sum = finish(*sum)));
    } else {
        let factor = SumSquares::rescaling(T::DTYPE);
        let scale_for = |sum: T| match overflows(sum) {
            true => Some(factor.recip()),
            false => (sum < least).then_some(factor),
        };
        let mut rescaled = List::new();
        for scale in [factor.recip(), factor] {
            if results.iter().any(|&sum| scale_for(sum) == Some(scale)) {
                rescaled.push((scale, sums::<T>(cpu, &call, Some(scale))?));
            }
        }
        for (index, sum) in results.iter_mut().enumerate() {
            *sum = match rescaled.iter().find(|(scale, _)| scale_for(*sum) == Some(*scale)) {
                None => finish(*sum),
                Some((scale, sums)) => {
                    let result = finish(sums.as_slice::<T>(len)[index]) / T::of(*scale);
                    if takes_root { result } else { result / T::of(*scale) }
                }
            };
        }
    }
    let results = Output::over(results, call.output.shape())?;
    eval::copy(cpu, &results, call.output)
}

/// Multiplies the program's values by `scale`, and returns the sums of their squares in row-major order.
fn sums<T: Real>(cpu: &Cpu, call: &ReduceCall, scale: Option<f64>) -> Result<HostBuffer> {
    let &ReduceCall { program, shape, axes, ref output, .. } = call;
    let mut steps: List<Step> = program.steps.iter().copied().collect();
    let mut value = Arg::Step(steps.len() as u16 - 1);
    // Squaring an input directly, with no copy step before it, gets the fastest loop.
    if eval::is_copy(&program) {
        (value, _) = (Arg::Input(0), steps.pop());
    }
    let scalars: List<_> =
        program.scalars.iter().copied().chain(scale.map(Scalar::Float)).collect();
    if scale.is_some() {
        steps.push(Step::new(Op::Mul, T::DTYPE, &[value, Arg::Scalar(scalars.len() as u16 - 1)]));
        value = Arg::Step(steps.len() as u16 - 1);
    }
    steps.push(Step::new(Op::Square, T::DTYPE, &[value]));

    let mut buffer = cpu.buffer::<T>(output.len())?;
    let output = Output::over(buffer.as_mut_slice::<T>(output.len()), output.shape())?;
    let program = Program { steps: &steps, scalars: &scalars, ..program };
    reduce(cpu, ReduceCall { reducer: Reducer::Sum, program, shape, axes, output })?;
    Ok(buffer)
}
