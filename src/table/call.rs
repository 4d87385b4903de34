//! The two requests that a kernel table receives: a `Query` asks whether it supports an operation, and a `Call` runs
//! one.

use std::{
    any::{Any, TypeId},
    fmt,
};

use super::{Input, Output, Outputs, Pass, Primitive, Program, Programs, Spec, example::example};
use crate::{
    base::{Error, Precision, Result, error},
    memory::{Few, List},
};

/// Asks a kernel table whether it has a kernel for an operation with given input shapes and dtypes.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub(crate) operation: &'a dyn Any,
    pub(crate) has_host_kernel: bool,
    pub(crate) inputs: &'a dyn Fn(usize) -> Option<Spec>,
}

impl<'a> Query<'a> {
    /// Returns the operation if it is a `T`: a type from [`op`](crate::kernels::op), an [`Op`](super::Op), or a
    /// [`CustomOp`](crate::CustomOp).
    ///
    #[doc = example!(query: "assert!(query.operation::<op::Norm>().is_some_and(|norm| !norm.centres));")]
    #[inline]
    pub fn operation<T: Any>(&self) -> Option<&'a T> {
        self.operation.downcast_ref()
    }

    /// Returns the shape and dtype of the input at `position`, if there is one. A query about an opcode has no inputs.
    ///
    #[doc = example!(query: "assert_eq!(query.input(0).unwrap().shape, [2]);")]
    pub fn input(&self, position: usize) -> Option<Spec> {
        (self.inputs)(position)
    }
}

/// An operation together with its operands. A kernel table can run the call or forward it, but cannot change it.
///
/// Every requirement in the operation's docs has already been checked, and at least one output is not empty.
pub struct Call<'a> {
    pub(crate) operation: &'a dyn Primitive,
    pub(crate) inputs: &'a [Input<'a>],
    pub(crate) passes: &'a [Pass<'a>],
    pub(crate) outputs: Outputs<'a>,
    pub(crate) in_place: usize,
    pub(crate) precision: Precision,
}

impl<'a> Call<'a> {
    /// Returns the operation if it is a `T`: a type from [`op`](crate::kernels::op), or a
    /// [`CustomOp`](crate::CustomOp).
    ///
    #[doc = example!(softmax: "assert_eq!(call.operation::<op::Softmax>().unwrap().axis, 0);")]
    #[inline]
    pub fn operation<T: Any>(&self) -> Option<&'a T> {
        (self.operation as &dyn Any).downcast_ref()
    }

    /// The operation's name, as it appears in errors and in the profile.
    ///
    #[doc = example!(softmax: r#"assert_eq!(call.name(), "softmax");"#)]
    pub fn name(&self) -> &'static str {
        self.operation.name()
    }

    /// The operation's inputs, except for the [in-place](Call::in_place) inputs.
    ///
    #[doc = example!(softmax: "assert_eq!(call.inputs()[0].as_slice(), Some(&[1.0, 2.0][..]));")]
    #[inline]
    pub fn inputs(&self) -> &'a [Input<'a>] {
        self.inputs
    }

    /// The number of in-place inputs. If it is `n`, the operation's first `n` inputs are the values that its first `n`
    /// outputs hold before the call.
    ///
    #[doc = example!(softmax: "assert_eq!(call.in_place(), 0);")]
    pub fn in_place(&self) -> usize {
        self.in_place
    }

    /// How coarsely a matrix product, convolution or attention may round its `f32` operands. A kernel table may ignore
    /// this setting.
    ///
    #[doc = example!(softmax: "assert_eq!(call.precision(), Precision::F32);")]
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The element-wise programs that the call carries. The operation's docs say what they compute.
    ///
    #[doc = example!(eval: "assert_eq!(call.passes().len(), 1);")]
    #[inline]
    pub fn passes(&self) -> &'a [Pass<'a>] {
        self.passes
    }

    /// The outputs, in order.
    ///
    #[doc = example!(softmax: "assert_eq!(call.outputs().len(), 1);")]
    #[inline]
    pub fn outputs(&mut self) -> impl ExactSizeIterator<Item = Output<'_>> {
        self.outputs.reborrow().into_iter()
    }

    /// The first output.
    ///
    #[doc = example!(softmax: "assert_eq!(call.output().shape(), [2]);")]
    #[inline]
    pub fn output(&mut self) -> Output<'_> {
        self.outputs().next().expect("a call has an output")
    }

    /// Builds the error that a kernel table returns when it has no kernel for this call.
    ///
    #[doc = example!(softmax: "assert_eq!(call.unsupported().kind(), ErrorKind::Unsupported);")]
    #[cold]
    pub fn unsupported(&self) -> Error {
        error!(Unsupported, "this device has no `{}` kernel", self.name())
    }
}

/// Helpers for the built-in kernel tables, which assume that the call satisfies its contract.
impl<'a> Call<'a> {
    #[inline(always)]
    pub(crate) fn new(
        operation: &'a dyn Primitive,
        inputs: &'a [Input<'a>],
        passes: &'a [Pass<'a>],
        outputs: &'a mut [Output],
    ) -> Call<'a> {
        let (outputs, precision) = (Outputs::new(outputs), Precision::F32);
        Call { operation, inputs, passes, outputs, in_place: 0, precision }
    }

    #[inline(always)]
    pub(crate) fn type_id(&self) -> TypeId {
        (self.operation as &dyn Any).type_id()
    }

    /// Returns the last `N` inputs and the first output.
    #[inline(always)]
    pub(crate) fn operands<const N: usize>(self) -> (&'a [Input<'a>; N], Output<'a>) {
        (self.inputs.last_chunk().expect("the inputs were checked"), self.outputs.first())
    }

    pub(crate) fn into_outputs<const N: usize>(self) -> [Output<'a>; N] {
        let mut outputs = self.outputs.into_iter();
        std::array::from_fn(|_| outputs.next().expect("the outputs were checked"))
    }

    /// The first input, or `None` if the call runs in place.
    #[inline]
    pub(crate) fn source(&self) -> Option<&'a Input<'a>> {
        self.inputs.first().filter(|_| self.in_place == 0)
    }

    #[inline]
    pub(crate) fn epilogue(&self) -> Option<Program<'a>> {
        self.passes.first().map(|pass| pass.program)
    }

    /// The specs of all inputs, in order: the in-place inputs, the inputs in memory, and the input that a program
    /// computes.
    pub(crate) fn input_specs(&self) -> Few<Spec> {
        let reduces = matches!(self.operation.traits().programs, Programs::Input(_));
        let computed = self.passes.iter().filter(|_| reduces);
        let in_place = self.outputs.iter().take(self.in_place).map(|output| &**output);
        let computed =
            computed.map(|it| Spec { shape: it.shape.clone(), dtype: it.program.dtype() });
        in_place.chain(self.inputs).map(Input::spec).chain(computed).collect()
    }

    /// Swaps `axis` to the front, and runs a kernel that works along the first axis.
    pub(crate) fn axis_first(
        self,
        axis: usize,
        run: impl FnOnce(Call) -> Result<()>,
    ) -> Result<()> {
        self.swapped(axis, 0, run)
    }

    /// Swaps `axis` to the end, and runs a kernel that works along the last axis.
    pub(crate) fn axis_last(self, axis: usize, run: impl FnOnce(Call) -> Result<()>) -> Result<()> {
        let last = self.outputs[0].shape().len() - 1;
        self.swapped(axis, last, run)
    }

    /// Runs the call with axes `a` and `b` swapped. Inputs of rank 1, which are index vectors, are left unchanged.
    fn swapped(self, a: usize, b: usize, run: impl FnOnce(Call) -> Result<()>) -> Result<()> {
        if a == b {
            return run(self);
        }
        let swap =
            |it: &'a Input| if it.shape().len() > 1 { it.swapped(a, b) } else { it.reborrow() };
        let inputs: Few<_> = self.inputs.iter().map(swap).collect();
        let mut outputs: List<_> = self.outputs.into_iter().map(|it| it.swapped(a, b)).collect();
        run(Call { inputs: &inputs, outputs: Outputs::new(&mut outputs), ..self })
    }
}

impl fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries((0..).map_while(self.inputs)).finish()
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Call { operation, inputs, passes, outputs, .. } = self;
        write!(f, "{operation:?} of {inputs:?} with {passes:?} to {:?}", &outputs[..])
    }
}
