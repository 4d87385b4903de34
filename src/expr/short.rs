//! The fast path for small expressions, which skips the planner.
//!
//! A few element-wise steps, or a reduction over them, already form a single kernel call. Looking up their plan would
//! take longer than running them.

use super::graph::{Argument, Arguments, Kind, Mark, Node, Operation, Start, Typing};
use crate::{
    base::{AxisSet, DType, Reducer, Result, Scalar, Shape},
    blob::{
        View, ViewMut,
        launch::{self, ViewProgram},
    },
    context::Session,
    memory::List,
    table::{Arg, MAX_SHORT_LEN, Op, Opcodes, Reduce, Step},
};

/// The most steps on the fast path. A shared node counts once for each use, so this also bounds the work of a failed
/// attempt.
const MAX_STEPS: usize = 8;

pub struct Short<'a> {
    opcodes: Opcodes,
    arguments: Arguments<'a>,
    /// The shape that the program iterates over.
    shape: &'a Shape,
    reduction: Option<(Reducer, AxisSet)>,
    steps: List<Step>,
    scalars: List<Scalar>,
    inputs: List<View<'a>>,
}

impl<'a> Short<'a> {
    /// Returns `None` if the expression needs a plan, or if it has an error, which the planner will then report.
    #[inline]
    pub fn of(
        session: &Session,
        root: &'a Node<'a>,
        arguments: Arguments<'a>,
        dtype: DType,
    ) -> Option<Short<'a>> {
        let (reduction, node) = match root.kind {
            Kind::Apply(Operation::Reduce(reducer, axes)) => {
                (Some((reducer, axes)), &**root.arg(0))
            }
            _ => (None, root),
        };
        let len: usize = node.shape.iter().product();
        let is_long = len > MAX_SHORT_LEN;
        let suits = session.has_fast_path()
            && !session.checks_nan
            && !matches!(node.kind, Kind::Call(_) | Kind::Apply(Operation::Dot))
            && root.depth as usize <= if is_long { 4 } else { MAX_STEPS }
            && root.result.when_asked(dtype) == dtype
            && len > 0;
        let mut short = suits.then(|| Short {
            opcodes: session.opcodes,
            arguments,
            shape: &node.shape,
            reduction,
            steps: List::with_capacity(MAX_STEPS + 1),
            scalars: List::new(),
            inputs: List::with_capacity(4),
        })?;
        let own = match (reduction, node.result) {
            (None, _) => dtype,
            (_, Typing::Fixed(own)) => own,
            (_, Typing::Loose(_)) => return None,
        };
        let widens =
            reduction.is_some_and(|(reducer, _)| !reducer.gives_position()) && own != dtype;
        match short.value(node, own)? {
            value if widens => short.steps.push(Step::new(Op::Cast(dtype), own, &[value])),
            Arg::Step(_) => {}
            other => short.steps.push(Step::new(Op::Copy, own, &[other])),
        }
        // A plan cannot speed up a single cheap step, so that takes the fast path at any length.
        (!is_long || matches!(short.steps[..], [only] if only.op().cost() <= 1)).then_some(short)
    }

    #[inline]
    pub fn run(&self, session: &Session, output: &mut ViewMut) -> Result<()> {
        let Short { shape, steps, scalars, inputs, .. } = self;
        let program = ViewProgram { steps, scalars, inputs };
        let Some((reducer, axes)) = self.reduction else {
            return launch::eval(session, program, output);
        };
        let mut output = output
            .try_reshape(&axes.collapse(shape))
            .expect("the shapes differ only in axes of size 1");
        program.run(session, &Reduce { reducer, axes }, Some(shape), &mut output)
    }

    /// Appends the steps that compute `node`, and returns the argument that holds its value. A scalar takes the `asked`
    /// dtype.
    fn value(&mut self, node: &'a Node<'a>, asked: DType) -> Option<Arg> {
        match node.kind {
            Kind::Scalar => {
                self.scalars.push(node.constant?.beside(asked).ok()?);
                Some(Arg::Scalar(self.scalars.len() as u16 - 1))
            }
            Kind::Apply(Operation::Broadcast | Operation::Mark(Mark::Detach)) => {
                self.value(node.arg(0), asked)
            }
            Kind::Apply(Operation::Map(op)) if self.opcodes.has(op) => {
                let (dtype, mut args) = (node.operands.dtype(), [Arg::Step(0); 3]);
                if matches!(node.operands, Typing::Loose(_)) && !matches!(op, Op::Cast(_)) {
                    return None;
                }
                for (position, arg) in node.args.iter().enumerate() {
                    let is_condition = op == Op::Select && position == 0;
                    args[position] =
                        self.value(arg, if is_condition { DType::Bool } else { dtype })?;
                }
                // Skip a cast that changes nothing. A value already has exactly its dtype's bits, unless it is a
                // computed 16-bit float.
                let is_stored = matches!(args[0], Arg::Input(_) | Arg::Output(0));
                if op == Op::Cast(dtype.compute()) || op == Op::Cast(dtype) && is_stored {
                    return Some(args[0]);
                }
                (self.steps.len() < MAX_STEPS).then(|| {
                    self.steps.push(Step::new(op, dtype, &args[..op.arity()]));
                    Arg::Step(self.steps.len() as u16 - 1)
                })
            }
            Kind::Argument(id, Argument::Destination(_)) => {
                (id == self.arguments.id && node.shape == *self.shape && self.reduction.is_none())
                    .then_some(Arg::Output(0))
            }
            _ => {
                let view = self.view(node)?;
                let view = if view.shape() == self.shape {
                    view
                } else {
                    view.broadcast(self.shape).ok()?
                };
                self.inputs.push(view);
                Some(Arg::Input(self.inputs.len() as u16 - 1))
            }
        }
    }

    /// Returns the node's elements if it is an operand, or a strided view of an operand.
    #[inline]
    fn view(&self, node: &'a Node<'a>) -> Option<View<'a>> {
        match &node.kind {
            Kind::View(view) => Some(view.reborrow()),
            Kind::Owned(blob) => Some(blob.view()),
            &Kind::Argument(id, Argument::View(index)) if id == self.arguments.id => {
                Some(self.arguments.views[index].reborrow())
            }
            &Kind::Apply(operation) if operation.is_view() => self.derived(node, operation),
            _ => None,
        }
    }

    #[inline(never)]
    fn derived(&self, node: &'a Node<'a>, operation: Operation) -> Option<View<'a>> {
        let view = self.view(node.arg(0))?;
        match operation {
            Operation::Swap(a, b) => view.swap_axes(a.into(), b.into()).ok(),
            Operation::Reshape => view.try_reshape(&node.shape),
            Operation::Broadcast => view.broadcast(&node.shape).ok(),
            Operation::Slice { axis, start: Start(start), step } => {
                Some(view.picked(axis.into(), start, step, node.shape[usize::from(axis)]))
            }
            _ => Some(view.diagonal_of_last_axes()),
        }
    }
}
