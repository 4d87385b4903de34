//! Element-wise programs: the fused sequences of opcodes that calls carry.

use super::{Input, Op, example::example};
use crate::base::{DType, Scalar, Shape};

/// Where a [`Step`] takes one of its arguments from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arg {
    /// The element of [`Program::inputs`] at this position.
    Input(u16),
    /// The entry of [`Program::scalars`] at this position.
    Scalar(u16),
    /// The result of this earlier step.
    Step(u16),
    /// The element of the matrix product or other main result. Occurs only in an epilogue.
    Product,
    /// The element of this output of the [`Pass`], as it was before the call. Never occurs in a reduction.
    Output(u16),
}

/// One opcode applied to its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    op: Op,
    dtype: DType,
    args: [Arg; 4],
}

impl Step {
    #[inline]
    pub(crate) fn new(op: Op, dtype: DType, args: &[Arg]) -> Step {
        debug_assert_eq!(args.len(), op.arity());
        let args = std::array::from_fn(|i| args.get(i).copied().unwrap_or(Arg::Step(0)));
        Step { op, dtype: dtype.compute(), args }
    }

    pub(crate) fn with_args(mut self, replace: impl Fn(Arg) -> Arg) -> Step {
        self.args[..self.op.arity()].iter_mut().for_each(|arg| *arg = replace(*arg));
        self
    }

    /// The opcode.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].op(), Op::MulAdd);")]
    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The dtype of the arguments, except for the condition of a `Select`. It is never a 16-bit float: 16-bit inputs
    /// are read as `F32`, and a `Cast` to a 16-bit float rounds the value but keeps it as `F32`.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].dtype(), DType::F64);")]
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub(crate) fn dtype_of_arg(&self, position: usize) -> DType {
        if self.op == Op::Select && position == 0 { DType::Bool } else { self.dtype }
    }

    /// The dtype of the result, which is never a 16-bit float.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].result_dtype(), DType::F64);")]
    #[inline]
    pub fn result_dtype(&self) -> DType {
        self.op.result_dtype(self.dtype).compute()
    }

    /// The arguments. Their number is the opcode's arity.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].args(), [Arg::Scalar(0), Arg::Input(0), Arg::Output(0)]);")]
    #[inline]
    pub fn args(&self) -> &[Arg] {
        &self.args[..self.op.arity()]
    }
}

/// An element-wise computation. Its value is the result of its last step.
///
/// Scalars are run-time parameters, so a kernel table that compiles programs can key them by their steps and their
/// operands' dtypes alone.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Program<'a> {
    /// The steps, in order. There is at least one.
    pub steps: &'a [Step],
    /// The scalar arguments. Each holds a value of the dtype of the steps that use it.
    pub scalars: &'a [Scalar],
    /// The array arguments. All are broadcast to the shape that the program runs over.
    pub inputs: &'a [Input<'a>],
}

impl Program<'_> {
    /// Whether any step takes `arg`.
    ///
    #[doc = example!(eval: "assert!(program.uses(Arg::Output(0)));")]
    #[inline]
    pub fn uses(&self, arg: Arg) -> bool {
        self.steps.iter().any(|step| step.args().contains(&arg))
    }

    /// The dtype of the program's value.
    ///
    #[doc = example!(eval: "assert_eq!(program.dtype(), DType::F64);")]
    pub fn dtype(&self) -> DType {
        self.steps[self.steps.len() - 1].result_dtype()
    }
}

/// One element-wise loop: a program, the shape that it runs over, and the steps whose results are stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// The program. Each output after the first counts as an input towards the table's [`Fusion`](super::Fusion) limit.
    pub program: Program<'a>,
    /// The shape that the program runs over.
    pub shape: &'a Shape,
    /// For each of the 1 to 32 outputs, the index of the step that computes it, in the output's compute dtype. The
    /// indices are distinct. A single output always comes from the last step.
    pub results: &'a [u16],
}

impl Pass<'_> {
    pub(crate) const MAX_OUTPUTS: usize = 32;
}
