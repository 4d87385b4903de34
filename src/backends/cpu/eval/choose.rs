//! Selects the kernel for each step of a program.

use super::{cast, float_ops, integer_ops, lane_ops, stream::StepKernel};
use crate::{
    backends::cpu::{
        memory::with_width,
        simd::{Isa, with_integer, with_real},
    },
    base::{DType, Scalar},
    table::{Arg, Op, Step},
};

#[inline]
pub fn kernel(step: &Step, scalars: &[Scalar]) -> StepKernel {
    let (op, dtype) = (step.op(), step.dtype());
    let found = match (op, step.args()) {
        // `Constant::new` has already cast the scalar, so a copy is enough.
        (Op::Cast(_), [Arg::Scalar(_)]) => {
            with_width!(step.result_dtype(), W => lane_ops::moving::<W>(Op::Copy))
        }
        (Op::Cast(target), _) => Some(cast::kernel(dtype, target)),
        (Op::Copy | Op::Select, _) => with_width!(dtype, W => lane_ops::moving::<W>(op)),
        (Op::Pow, &[_, Arg::Scalar(at)]) => with_real!(dtype, T => {
            float_ops::power::<T>(scalars[usize::from(at)].to_f64()).or(float_ops::kernel::<T>(op))
        }),
        _ if dtype.is_float() => {
            with_real!(dtype, T => float_ops::kernel::<T>(op).or_else(|| lane_ops::testing::<T>(op)))
        }
        _ => with_integer!(dtype, I => integer_ops::kernel::<I>(op)),
    };
    found.unwrap_or_else(|| unreachable!("{op:?} does not take {dtype}"))
}

/// Returns a kernel for `step` that can also read and write 16-bit floats directly, if there is one.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn half_kernel(isa: Isa, step: &Step) -> Option<StepKernel> {
    #[cfg(target_arch = "x86_64")]
    if step.dtype() == DType::F32 {
        return super::half_ops::kernel(isa, step.op());
    }
    None
}

/// If `step` is a float `select` whose condition is a `<`, `<=`, `>` or `>=` on the same dtype, returns the index of
/// that comparison step.
#[inline]
pub fn test_of(steps: &[Step], step: &Step) -> Option<usize> {
    let (Op::Select, DType::F32 | DType::F64, Arg::Step(test)) =
        (step.op(), step.dtype(), step.args()[0])
    else {
        return None;
    };
    let (test, op) = (usize::from(test), steps[usize::from(test)].op());
    (matches!(op, Op::Lt | Op::Le | Op::Gt | Op::Ge) && steps[test].dtype() == step.dtype())
        .then_some(test)
}

/// Fuses a comparison and a `select` into one kernel, which needs no intermediate bools. Also returns a placeholder
/// step that carries the kernel's four arguments.
pub fn choice_by(test: &Step, select: &Step) -> (Step, StepKernel) {
    let (swaps, or_equal) =
        (matches!(test.op(), Op::Gt | Op::Ge), matches!(test.op(), Op::Le | Op::Ge));
    let [low, high] = [swaps, !swaps].map(|position| test.args()[usize::from(position)]);
    let args = [low, high, select.args()[1], select.args()[2]];
    let kernel = match select.dtype() {
        DType::F32 => float_ops::choice::<f32>(or_equal),
        _ => float_ops::choice::<f64>(or_equal),
    };
    (Step::new(Op::MulAddMul, select.dtype(), &args), kernel)
}
