//! `Eval`, `Reduce` and `Matmul`: the three operations that the planner handles specially, and that every kernel table
//! must run.

use super::{
    Call, Input, Output, Primitive, Program, Programs, Spec, Traits, exactly, example::example,
    require,
};
use crate::{
    base::{AxisSet, Dims, Precision, Reducer, Result, Shape},
    memory::{Few, List},
};

/// Element-wise work: copies, casts, AXPY, broadcasts and fused expressions.
///
/// The call has no inputs of its own. Each [pass](Call::passes) writes one output for each of its results. No pass
/// reads what another pass writes, and a failure must occur before any pass writes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Eval;

impl Primitive for Eval {
    fn name(&self) -> &'static str {
        "eval"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 0, programs: Programs::Outputs, ..Traits::ANY_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        exactly::<0>(inputs).map(|_| Few::EMPTY)
    }
}

/// Reduces the values of its single [pass](Call::passes) along some axes. Sums are pairwise or blocked.
///
/// The output has size 1 on the reduced axes. `Sum` and `Prod` take floats, `I64` or `U64`. `ArgMax` and `ArgMin`
/// reduce exactly one axis. For `Max`, `Min`, `ArgMax` and `ArgMin`, no reduced axis is empty.
#[derive(Clone, Copy, Debug)]
pub struct Reduce {
    /// The kind of reduction.
    pub reducer: Reducer,
    pub(crate) axes: AxisSet,
}

impl Reduce {
    /// The axes to reduce, in ascending order.
    ///
    #[doc = example!(reduce: "assert!(call.operation::<op::Reduce>().unwrap().axes().eq([0]));")]
    pub fn axes(&self) -> impl Iterator<Item = usize> + use<> {
        self.axes.iter()
    }
}

impl Primitive for Reduce {
    fn name(&self) -> &'static str {
        "reduce"
    }

    fn traits(&self) -> Traits {
        let needs_floats = self.reducer == Reducer::Mean;
        Traits { needs_floats, programs: Programs::Input(self.axes), ..Traits::ANY_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([x], Reduce { reducer, axes }) = (exactly(inputs)?, *self);
        let dtype = reducer.result_dtype(x.dtype);
        require!(
            axes.iter().all(|axis| axis < x.shape.len()),
            !reducer.needs_an_element() || axes.count_in(&x.shape) > 0,
            if reducer.gives_position() { axes.iter().count() == 1 } else { dtype == x.dtype },
        );
        Ok([Spec { shape: axes.collapse(&x.shape), dtype }].into())
    }
}

/// A batched matrix product: `output = epilogue(alpha a b + beta output)` for each matrix of the batch.
///
/// The inputs are floats: `a` has shape `(batch.., m, k)` and `b` has shape `(batch.., k, n)`. Their dtypes differ only
/// if the kernel table supports that, and are then `F32`, `F16` or `BF16`. If the call has a [pass](Call::passes), that
/// pass is the epilogue. It reads the product as [`Arg::Product`](super::Arg::Product).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Matmul {
    /// Scales the product. If `alpha` or `k` is 0, `a` and `b` are not read and their product counts as 0.
    pub alpha: f64,
    /// Scales the old output. If `beta` is 0, the output is not read. It is always 0 when there is an epilogue.
    pub beta: f64,
}

impl Primitive for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn traits(&self) -> Traits {
        let programs = if self.beta == 0.0 { Programs::Epilogue } else { Programs::None };
        Traits { shared: 2, programs, ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [a, b] = exactly(inputs)?;
        let shape = Shape::product(&a.shape, &b.shape)?;
        require!(a.shape[..a.shape.len() - 2] == b.shape[..b.shape.len() - 2]);
        Ok([a.with_shape(shape)].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[0].len() as f64 * *inputs[1].shape.last()? as f64)
    }
}

/// An [`Eval`] with one output. The built-in kernels also use it to call each other.
pub(crate) struct EvalCall<'a> {
    pub program: Program<'a>,
    pub output: Output<'a>,
}

/// A pass of an [`Eval`], with its outputs.
pub(crate) struct EvalPass<'a> {
    pub program: Program<'a>,
    pub results: &'a [u16],
    pub outputs: List<Output<'a>>,
}

pub(crate) struct ReduceCall<'a> {
    pub reducer: Reducer,
    pub program: Program<'a>,
    pub shape: &'a Shape,
    pub axes: &'a [usize],
    pub output: Output<'a>,
}

pub(crate) struct MatmulCall<'a> {
    pub alpha: f64,
    pub beta: f64,
    pub precision: Precision,
    pub a: &'a Input<'a>,
    pub b: &'a Input<'a>,
    pub epilogue: Option<Program<'a>>,
    pub output: Output<'a>,
}

impl Eval {
    /// Runs `one` if the call has a single output, and `many` otherwise.
    #[inline(always)]
    pub(crate) fn with(
        call: Call,
        one: impl FnOnce(EvalCall) -> Result<()>,
        many: impl FnOnce(&mut [EvalPass]) -> Result<()>,
    ) -> Result<()> {
        if call.outputs.len() == 1 {
            return one(EvalCall { program: call.passes[0].program, output: call.outputs.first() });
        }
        let mut outputs = call.outputs.into_iter();
        let passes = call.passes.iter().map(|&super::Pass { program, results, .. }| EvalPass {
            program,
            results,
            outputs: outputs.by_ref().take(results.len()).collect(),
        });
        many(&mut passes.collect::<List<_>>())
    }
}

impl Reduce {
    #[inline(always)]
    pub(crate) fn with(self, call: Call, run: impl FnOnce(ReduceCall) -> Result<()>) -> Result<()> {
        let (pass, axes) = (call.passes[0], &self.axes().collect::<Dims<_>>());
        let (reducer, output) = (self.reducer, call.outputs.first());
        run(ReduceCall { reducer, program: pass.program, shape: pass.shape, axes, output })
    }
}

impl Matmul {
    #[inline(always)]
    pub(crate) fn of(self, call: Call) -> MatmulCall {
        let (Matmul { alpha, beta }, precision) = (self, call.precision);
        let (epilogue, ([a, b], output)) = (call.epilogue(), call.operands());
        MatmulCall { alpha, beta, precision, a, b, epilogue, output }
    }
}
