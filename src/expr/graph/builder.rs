//! Makes nodes, for one line of the user's.

use super::{
    kind::{Kind, Mark, Operation},
    node::{Link, MAX_NODES, Node, too_many_nodes},
    typing::Typing::{self, Fixed, Loose},
};
use crate::{
    base::{DType, Error, Result, Scalar, Shape},
    blob::{Blob, View},
    context::Caller,
    memory::Recycler,
};

#[derive(Clone, Copy)]
pub struct Builder(pub Caller);

impl Builder {
    #[track_caller]
    #[inline]
    pub fn here() -> Builder {
        Builder(Caller::here())
    }

    /// The step called `name`. An error of `rule`, or of an argument, becomes its value.
    #[inline(always)]
    pub fn step<'a, const N: usize>(
        self,
        name: &'static str,
        args: [Link<'a>; N],
        rule: impl FnOnce(Builder, [Link<'a>; N]) -> Result<Link<'a>>,
    ) -> Link<'a> {
        match args.iter().find(|arg| matches!(arg.kind, Kind::Invalid(..))) {
            Some(invalid) => invalid.clone(),
            None => rule(self, args).unwrap_or_else(|error| self.refuse(name, error)),
        }
    }

    /// The value of the step `name`, which failed. An argument's own error stays as it is.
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
                args: [None, None, None],
                constant: None,
                depth: 1,
                has_grad: false,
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
            args: [None, None, None],
            shape: shape.clone(),
            operands: typing,
            result: typing,
            constant,
            depth: 1,
            has_grad: false,
            is_flattened,
            caller: self.0,
        })
    }

    /// The same step on other arguments, of the same shapes and dtypes.
    pub fn repeat<'a>(node: &Node, args: [Option<Link<'a>>; 3]) -> Link<'a> {
        let Kind::Apply(operation) = node.kind else { unreachable!("a leaf has no arguments") };
        let builder = Builder(node.caller);
        match args.iter().flatten().find(|arg| matches!(arg.kind, Kind::Invalid(..))) {
            Some(invalid) => invalid.clone(),
            None => builder
                .apply(operation, args, node.shape.clone())
                .unwrap_or_else(|error| builder.refuse(operation.name(), error)),
        }
    }

    /// A node whose shape has been worked out. This checks its dtypes.
    pub(super) fn apply<'a>(
        self,
        operation: Operation,
        args: [Option<Link<'a>>; 3],
        shape: Shape,
    ) -> Result<Link<'a>> {
        let (mut typings, mut arity, mut depth) = ([Loose(DType::Bool); 3], 0, 0);
        let mut has_grad = matches!(operation, Operation::Grad);
        let mut is_flattened = false;
        for arg in args.iter().flatten() {
            has_grad |= arg.has_grad;
            is_flattened |= arg.is_flattened;
            (typings[arity], depth) = (arg.result, arg.depth.max(depth));
            arity += 1;
        }
        // A loop that only adds steps then holds no more memory than the limit allows.
        if depth as usize >= MAX_NODES {
            return Err(too_many_nodes());
        }
        let [operands, result] = operation.infer(&typings[..arity])?;
        let constant = match (operation, result) {
            (Operation::Map(op), Loose(dtype)) => {
                op.fold(dtype, args.iter().flatten().map(|arg| arg.constant))
            }
            _ => None,
        };
        let (kind, caller) = (Kind::Apply(operation), self.0);
        let is_flattened = match operation {
            Operation::Map(_) | Operation::Slice { .. } => is_flattened,
            _ => matches!(operation, Operation::Mark(Mark::Flattened)),
        };
        Ok(Link::new(|| Node {
            kind,
            args,
            shape,
            operands,
            result,
            constant,
            depth: depth + 1,
            has_grad,
            is_flattened,
            caller,
        }))
    }
}
