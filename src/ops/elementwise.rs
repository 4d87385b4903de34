//! Runs the element-wise free functions. Each is a program of one step, which goes straight to the `eval` kernel
//! without an expression or a plan.

use smallvec::SmallVec;

use crate::{
    base::{DType, Element, Result, Scalar, Shape},
    blob::{
        View, ViewMut,
        launch::{self, ViewProgram},
    },
    context::{Session, with_session},
    table::{Arg, FastPath, FastPathFor, MAX_SHORT_LEN, Op, ShortStep, Step},
};

pub const A: Arg = Arg::Input(0);
pub const B: Arg = Arg::Input(1);
pub const ALPHA: Arg = Arg::Scalar(0);
pub const BETA: Arg = Arg::Scalar(1);
pub const OLD: Arg = Arg::Output(0);

/// The names of the operands in error messages. Every element-wise function uses them in this order.
const NAMES: [&str; 3] = ["a", "b", "c"];

/// One element-wise step: an opcode, its arguments, and the values of `ALPHA` and `BETA` if it uses them.
#[derive(Clone, Copy)]
pub struct Formula<'a>(pub Op, pub &'a [Arg], pub &'a [f64]);

impl Formula<'_> {
    /// Implements the public function called `name`: tries the fast path, and otherwise checks the operands and runs
    /// the kernel.
    #[track_caller]
    pub fn apply(&self, name: &'static str, inputs: &[View], output: &mut ViewMut) -> Result<()> {
        with_session(name, |session| {
            let short = self
                .run_short::<f32>(session, inputs, output)
                .or_else(|| self.run_short::<f64>(session, inputs, output));
            short.map_or_else(|| self.run_loosely(session, inputs, output), Ok)
        })
    }

    /// Runs the fast path for small dense arrays. Returns `None` if the session has no fast path or the operands do not
    /// qualify. The opcode needs no dtype check, since every formula accepts floats.
    #[inline(always)]
    fn run_short<T: Element>(
        &self,
        session: &Session,
        views: &[View],
        output: &mut ViewMut,
    ) -> Option<()>
    where
        dyn FastPath: FastPathFor<T>,
    {
        if !(1..=MAX_SHORT_LEN).contains(&output.len()) || !session.has_fast_path() {
            return None;
        }
        let mut inputs = [&[][..]; 2];
        for (input, view) in inputs.iter_mut().zip(views) {
            *input = view.host_slice::<T>().filter(|_| view.shape() == output.shape())?;
        }
        let Formula(op, args, scalars) = *self;
        let mut step = ShortStep { op, args, scalars, inputs, output: output.host_slice()? };
        session.launch_short().map(|way| way.run(&mut step))
    }

    /// Checks the operands and runs the formula. The shapes may differ as long as they agree, which means that one is
    /// the other with neighbouring axes merged.
    #[inline(never)]
    pub fn run_loosely(
        self,
        session: &Session,
        inputs: &[View],
        output: &mut ViewMut,
    ) -> Result<()> {
        if inputs
            .iter()
            .all(|input| input.dtype() == output.dtype() && input.shape() == output.shape())
        {
            self.run(session, inputs, output)
        } else {
            self.run_reshaped(session, inputs, output)
        }
    }

    #[inline(never)]
    fn run_reshaped(self, session: &Session, inputs: &[View], output: &mut ViewMut) -> Result<()> {
        let shape = &finest_shape(inputs, &output.view())?.clone();
        for (name, input) in NAMES.into_iter().zip(inputs) {
            DType::require_same((name, input.dtype()), (NAMES[inputs.len()], output.dtype()))?;
        }
        // Splitting axes needs no copy, whatever the strides.
        let inputs: SmallVec<[View; 2]> =
            inputs.iter().map(|input| input.reborrow().reshape(shape)).collect::<Result<_>>()?;
        self.run(session, &inputs, &mut output.reborrow().reshape(shape)?)
    }

    /// Runs on inputs of the output's shape and dtype.
    pub fn run(self, session: &Session, inputs: &[View], output: &mut ViewMut) -> Result<()> {
        let (Formula(op, args, values), dtype) = (self, output.dtype());
        op.check(dtype)?;
        let mut scalars = [Scalar::Int(0); 2];
        for (scalar, &value) in scalars.iter_mut().zip(values) {
            *scalar = Scalar::Float(value).beside(dtype)?;
        }
        let (steps, scalars) = (&[Step::new(op, dtype, args)], &scalars[..values.len()]);
        launch::eval(session, ViewProgram { steps, scalars, inputs }, output)
    }
}

/// Checks that every pair of operand shapes agrees. Returns the shape with the most axes of a size other than 1. The
/// other shapes are that shape with some axes merged.
pub fn finest_shape<'a>(inputs: &'a [View], output: &'a View) -> Result<&'a Shape> {
    let operands = NAMES.into_iter().zip(inputs.iter().map(View::shape).chain([output.shape()]));
    for (index, first) in operands.clone().enumerate() {
        operands
            .clone()
            .skip(index + 1)
            .try_for_each(|second| Shape::require_agreement(first, second))?;
    }
    Ok(operands
        .map(|(_, shape)| shape)
        .max_by_key(|shape| shape.without_ones().len())
        .unwrap_or(output.shape()))
}
