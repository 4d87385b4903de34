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
    /// The product's element. Only in an epilogue.
    Product,
    /// The element of this output of the [`Pass`], as it was before the call. Never in a reduction.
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

    /// The function.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].op(), Op::MulAdd);")]
    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The dtype of the arguments, a `Select`'s condition aside. It is never a 16-bit float: those
    /// are read as `F32`, and are `F32` again after the rounding of a `Cast`.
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

    /// The dtype of the result, which is never a 16-bit float either.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].result_dtype(), DType::F64);")]
    #[inline]
    pub fn result_dtype(&self) -> DType {
        self.op.result_dtype(self.dtype).compute()
    }

    /// As many arguments as the opcode takes.
    ///
    #[doc = example!(eval: "assert_eq!(program.steps[0].args(), [Arg::Scalar(0), Arg::Input(0), Arg::Output(0)]);")]
    #[inline]
    pub fn args(&self) -> &[Arg] {
        &self.args[..self.op.arity()]
    }
}

/// An element-wise computation, whose value is that of its last step.
///
/// Scalars are parameters, so a table that compiles programs can key them by their steps and
/// their operands' dtypes alone.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Program<'a> {
    /// At least one.
    pub steps: &'a [Step],
    /// Each has a value of the dtype of the steps that use it.
    pub scalars: &'a [Scalar],
    /// All are broadcast to the shape that the program runs over.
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

/// One loop of a program over some elements.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// Each output after the first counts as one of its inputs against the table's [`Fusion`](super::Fusion).
    pub program: Program<'a>,
    /// What it runs over.
    pub shape: &'a Shape,
    /// For each of its 1 to 32 outputs, the step that gives the value, in the output's compute dtype. No
    /// two are the same, and a single one is the last step.
    pub results: &'a [u16],
}

impl Pass<'_> {
    pub(crate) const MAX_OUTPUTS: usize = 32;
}
