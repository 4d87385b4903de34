//! The short way from a free function to `eval`: one step, and no expression to plan.

use smallvec::SmallVec;

use crate::{
    base::{DType, Element, Result, Scalar, Shape},
    blob::{
        View, ViewMut,
        launch::{self, ViewProgram},
    },
    context::{Session, with_session},
    table::{Arg, MAX_SHORT_LEN, Op, ShortStep, ShortWay, ShortWayFor, Step},
};

pub const A: Arg = Arg::Input(0);
pub const B: Arg = Arg::Input(1);
pub const ALPHA: Arg = Arg::Scalar(0);
pub const BETA: Arg = Arg::Scalar(1);
pub const OLD: Arg = Arg::Output(0);

/// The operands of every such function have these names, in this order.
const NAMES: [&str; 3] = ["a", "b", "c"];

/// One opcode, its arguments, and the values of `ALPHA` and `BETA` as far as it takes them.
#[derive(Clone, Copy)]
pub struct Formula<'a>(pub Op, pub &'a [Arg], pub &'a [f64]);

impl Formula<'_> {
    /// The whole of the function called `name`.
    #[track_caller]
    pub fn apply(&self, name: &'static str, inputs: &[View], output: &mut ViewMut) -> Result<()> {
        with_session(name, |session| {
            let short = self
                .run_short::<f32>(session, inputs, output)
                .or_else(|| self.run_short::<f64>(session, inputs, output));
            short.map_or_else(|| self.run_loosely(session, inputs, output), Ok)
        })
    }

    /// `None` unless the session has a short way, and the operands suit it. Any float suits every formula.
    #[inline(always)]
    fn run_short<T: Element>(
        &self,
        session: &Session,
        views: &[View],
        output: &mut ViewMut,
    ) -> Option<()>
    where
        dyn ShortWay: ShortWayFor<T>,
    {
        if !(1..=MAX_SHORT_LEN).contains(&output.len()) || !session.has_short_way() {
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

    /// Checks the operands, which may differ in shape as long as they agree, and runs.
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

/// Checks that every pair of operands agrees, and returns the shape that the others merge.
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
