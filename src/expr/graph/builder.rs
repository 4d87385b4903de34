//! Creates graph nodes, and records in each the user's source line that built it.

use std::sync::atomic::AtomicBool;

use super::{
    definition::Definition,
    kind::{Kind, Mark, Operation},
    node::{Link, MAX_NODES, Node, too_many_nodes},
    typing::Typing::{self, Fixed, Loose},
};
use crate::{
    base::{DType, Error, Result, Scalar, Shape},
    blob::{Blob, View},
    context::Caller,
    memory::{Few, Recycler},
    table::{OutputDType, Spec},
};

#[derive(Clone, Copy)]
pub struct Builder(pub Caller);

impl Builder {
    #[track_caller]
    #[inline]
    pub fn here() -> Builder {
        Builder(Caller::here())
    }

    /// Builds the step called `name`. If an argument is an error node or `rule` fails, the result is an error node.
    #[inline(always)]
    pub fn step<'a, const N: usize>(
        self,
        name: &'static str,
        args: [Link<'a>; N],
        rule: impl FnOnce(Builder, [Link<'a>; N]) -> Result<Link<'a>>,
    ) -> Link<'a> {
        match Builder::first_invalid(&args) {
            Some(invalid) => invalid,
            None => rule(self, args).unwrap_or_else(|error| self.refuse(name, error)),
        }
    }

    #[inline(always)]
    pub fn first_invalid<'a>(args: &[Link<'a>]) -> Option<Link<'a>> {
        args.iter().find(|arg| matches!(arg.kind, Kind::Invalid(..))).cloned()
    }

    /// Returns an error node for the failed step `name`. An error that came from an argument is left unchanged.
    #[cold]
    pub fn refuse(self, name: &'static str, error: Error) -> Link<'static> {
        self.invalid(error.of_call(Caller::operation(name), self.0.location))
    }

    #[cold]
    pub fn invalid(self, error: Error) -> Link<'static> {
        let kind = Kind::Invalid(error.kind(), error.at(self.0.location).to_string().into());
        self.leaf(kind, &[].into(), Loose(DType::Bool), None)
    }

    pub fn view(self, view: View<'_>) -> Link<'_> {
        match view.shape().require_rank() {
            Ok(()) => Link::new(|| Node {
                shape: view.shape().clone(),
                operands: Fixed(view.dtype()),
                result: Fixed(view.dtype()),
                is_flattened: view.is_flattened,
                kind: Kind::View(view),
                args: Few::EMPTY,
                constant: None,
                depth: 1,
                has_grad: false,
                has_statistics: false,
                is_tracked: AtomicBool::new(false),
                caller: self.0,
            }),
            Err(error) => self.invalid(error),
        }
    }

    pub fn owned(self, blob: Blob) -> Link<'static> {
        let (shape, typing) = (blob.shape().clone(), Fixed(blob.dtype()));
        self.leaf(
            Kind::Owned(allocator_api2::boxed::Box::new_in(blob, Recycler)),
            &shape,
            typing,
            None,
        )
    }

    pub fn scalar(self, value: Scalar) -> Link<'static> {
        let dtype = match value {
            Scalar::Bool(_) => DType::Bool,
            Scalar::Float(_) => DType::F64,
            Scalar::Int(_) | Scalar::UInt(_) => DType::I64,
        };
        self.leaf(Kind::Scalar, &[].into(), Loose(dtype), Some(value))
    }

    #[inline(always)]
    pub(super) fn leaf(
        self,
        kind: Kind<'static>,
        shape: &Shape,
        typing: Typing,
        constant: Option<Scalar>,
    ) -> Link<'static> {
        let is_flattened = matches!(&kind, Kind::Owned(blob) if blob.view().is_flattened);
        Link::new(|| Node {
            kind,
            args: Few::EMPTY,
            shape: shape.clone(),
            operands: typing,
            result: typing,
            constant,
            depth: 1,
            has_grad: false,
            has_statistics: false,
            is_tracked: AtomicBool::new(false),
            is_flattened,
            caller: self.0,
        })
    }

    /// Rebuilds `node` on new arguments, which must have the same shapes and dtypes as the old ones.
    pub fn repeat<'a>(node: &Node, args: Few<Link<'a>>) -> Link<'a> {
        let builder = Builder(node.caller);
        if let Some(invalid) = Builder::first_invalid(&args) {
            return invalid;
        }
        let made = match &node.kind {
            Kind::Apply(operation) => builder.apply(*operation, args, node.shape.clone()),
            Kind::Call(applied) => builder.call(&applied.operation, args),
            _ => unreachable!("a leaf has no arguments"),
        };
        made.unwrap_or_else(|error| builder.refuse(node.name(), error))
    }

    /// Builds a node whose shape the caller has already computed, and checks its dtypes.
    pub fn apply<'a>(
        self,
        operation: Operation,
        args: impl AsRef<[Link<'a>]> + Into<Few<Link<'a>>>,
        shape: Shape,
    ) -> Result<Link<'a>> {
        let [operands, result] = operation.infer(args.as_ref())?;
        let constant = match (operation, result) {
            (Operation::Map(op), Loose(dtype)) => {
                op.fold(dtype, args.as_ref().iter().map(|arg| arg.constant))
            }
            _ => None,
        };
        self.link(Kind::Apply(operation), args, shape, [operands, result], constant)
    }

    /// Builds a call node. The operation's own `infer` checks the arguments.
    pub fn call<'a>(self, operation: &dyn Definition, args: Few<Link<'a>>) -> Result<Link<'a>> {
        let mut applied = operation.boxed();
        let (traits, shared) = (applied.traits, usize::from(applied.traits.shared));
        let operands = Typing::of_all(&args[..shared], traits.needs_floats)?;
        let spec = |(position, arg): (usize, &Link)| {
            let typing = if position < shared { operands } else { arg.result };
            Spec { shape: arg.shape.clone(), dtype: typing.dtype() }
        };
        let outputs = operation.infer(&args.iter().enumerate().map(spec).collect::<Few<_>>())?;
        outputs.iter().try_for_each(|output| output.shape.count().map(drop))?;
        let Spec { shape, dtype } = outputs[0].clone();
        if outputs.len() > 1 {
            applied.outputs.extend(outputs.iter().cloned());
        }
        let follows =
            outputs.len() == 1 && shared > 0 && traits.output_dtype != OutputDType::OwnDType;
        let result = if follows && operands == Loose(dtype) { operands } else { Fixed(dtype) };
        self.link(Kind::Call(applied), args, shape, [operands, result], None)
    }

    /// Returns the node for output `index` of a call. A call with a single output is itself that output.
    pub fn output<'a>(self, call: &Link<'a>, index: usize) -> Link<'a> {
        let Some(spec) = call.applied().and_then(|it| it.outputs.get(index)) else {
            return call.clone();
        };
        self.apply(Operation::Output(index as u32), [call.clone()], spec.shape.clone())
            .unwrap_or_else(|error| self.refuse(call.name(), error))
    }

    #[inline(always)]
    fn link<'a>(
        self,
        kind: Kind<'a>,
        args: impl AsRef<[Link<'a>]> + Into<Few<Link<'a>>>,
        shape: Shape,
        [operands, result]: [Typing; 2],
        constant: Option<Scalar>,
    ) -> Result<Link<'a>> {
        let (mut depth, mut is_flattened) = (0, false);
        let mut has_grad = matches!(kind, Kind::Apply(Operation::Grad));
        let mut has_statistics = matches!(kind, Kind::Apply(Operation::Mark(Mark::Tracks { .. })));
        for arg in args.as_ref() {
            has_grad |= arg.has_grad;
            has_statistics |= arg.has_statistics;
            is_flattened |= arg.is_flattened;
            depth = arg.depth.max(depth);
        }
        // Checking the depth here bounds the memory of a user's loop that keeps adding steps and never evaluates them.
        if depth as usize >= MAX_NODES {
            return Err(too_many_nodes());
        }
        let is_flattened = match kind {
            Kind::Apply(Operation::Map(_) | Operation::Slice { .. }) => is_flattened,
            _ => matches!(kind, Kind::Apply(Operation::Mark(Mark::Flattened))),
        };
        Ok(Link::new(|| Node {
            kind,
            args: args.into(),
            shape,
            operands,
            result,
            constant,
            depth: depth + 1,
            has_grad,
            has_statistics,
            is_tracked: AtomicBool::new(false),
            is_flattened,
            caller: self.0,
        }))
    }
}
