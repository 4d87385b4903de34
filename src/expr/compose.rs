//! What operations need that are written in terms of others.

use std::fmt::Display;

use super::{
    Expr,
    graph::{Builder, Definition, Kind, Link, Operation, Typing},
};
use crate::{
    base::{AxisSet, DType, Error, Reducer, Result, Scalar, Shape, ensure},
    blob::View,
    memory::Few,
    table::Spec,
};

/// A step of your own, whose `rule` may fail. Its error comes when the expression is evaluated, as any
/// other does. To errors and to the profile, all that `rule` builds is one step, called `name`, at the caller's line.
///
/// ```
/// # use blobmath::*;
/// #[track_caller]
/// fn upsample(x: Expr) -> Expr {
///     compose("upsample", [x], |[x]| {
///         let [_, _, height, width] = x.shape()?.dims()?;
///         Ok(x.interpolate([2 * height, 2 * width], Resize::Nearest))
///     })
/// }
///
/// assert_eq!(upsample(Blob::zeros([1, 1, 2, 3], DType::F32)?.into()).shape()?, [1, 1, 4, 6]);
/// assert!(upsample(1.into()).eval().unwrap_err().to_string().contains("upsample"));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
#[inline]
pub fn compose<'a, const N: usize>(
    name: &'static str,
    args: [Expr<'a>; N],
    rule: impl FnOnce([Expr<'a>; N]) -> Result<Expr<'a>>,
) -> Expr<'a> {
    let builder = Builder::here();
    let _scope = builder.0.enter(name);
    if let Some(invalid) = args.iter().find(|arg| matches!(arg.0.kind, Kind::Invalid(..))) {
        return invalid.clone();
    }
    rule(args).unwrap_or_else(|error| Expr(builder.refuse(name, error)))
}

/// `0..len` as `i64`s, which take no memory.
pub fn positions(len: usize) -> Result<Expr<'static>> {
    Ok(View::counter(len)?.expr())
}

/// The quickest dtype that holds the positions in `0..len`, and their sums and differences.
pub fn position_dtype(len: usize) -> DType {
    if len < 1 << 30 { DType::I32 } else { DType::I64 }
}

impl<'a> Expr<'a> {
    /// The step called `name`, which has this as its only operand.
    #[track_caller]
    #[inline]
    pub(super) fn then(
        self,
        name: &'static str,
        rule: impl FnOnce(Builder, Link<'a>) -> Result<Link<'a>>,
    ) -> Self {
        Expr(Builder::here().step(name, [self.0], |it, [x]| rule(it, x)))
    }

    /// A node whose shape has been worked out.
    pub(super) fn node<const N: usize>(
        operation: Operation,
        args: [Self; N],
        shape: Shape,
    ) -> Self {
        Expr(Builder::here().step(operation.name(), args.map(|arg| arg.0), |it, args| {
            shape.count()?;
            it.apply(operation, args, shape)
        }))
    }

    /// The node of an operation: its output, or the call whose [`Expr::outputs`] it has.
    pub(crate) fn call(operation: impl Definition, args: impl IntoIterator<Item = Self>) -> Self {
        Expr::call_with(&operation, args.into_iter().map(|arg| arg.0).collect())
    }

    fn call_with(operation: &dyn Definition, args: Few<Link<'a>>) -> Self {
        let builder = Builder::here();
        let call = |args| {
            builder
                .call(operation, args)
                .unwrap_or_else(|error| builder.refuse(operation.name(), error))
        };
        Expr(Builder::first_invalid(&args).unwrap_or_else(|| call(args)))
    }

    /// The first outputs of a call.
    pub(super) fn outputs<const N: usize>(self) -> [Self; N] {
        std::array::from_fn(|index| Expr(Builder(self.0.caller).output(&self.0, index)))
    }

    /// Applies a reduction, and leaves extent 1 on its axes.
    pub(super) fn reduced(self, reducer: Reducer, axes: AxisSet) -> Self {
        let shape = axes.collapse(&self.0.shape);
        Expr::node(Operation::Reduce(reducer, axes), [self], shape)
    }

    /// An expression that is this error.
    pub(super) fn failed(error: Error) -> Self {
        Expr(Builder::here().invalid(error))
    }

    /// The shape, or the error of the step at fault.
    pub(super) fn extents(&self) -> Result<Shape> {
        match &self.0.kind {
            Kind::Invalid(kind, message) => Err(Error::new(*kind, message).located()),
            _ => Ok(self.0.shape.clone()),
        }
    }

    #[inline]
    pub(crate) fn is_error(&self) -> bool {
        matches!(self.0.kind, Kind::Invalid(..))
    }

    /// If it is an error, the same error with `place` in front of its message.
    #[cold]
    pub(crate) fn failed_in(self, place: &str) -> Self {
        self.extents().map_or_else(|error| Expr::failed(error.during(place)), |_| self)
    }

    /// The dtype of the value on its own. It means nothing for an error.
    pub(super) fn own_dtype(&self) -> DType {
        self.0.result.dtype()
    }

    pub(super) fn spec(&self) -> Spec {
        Spec { shape: self.0.shape.clone(), dtype: self.own_dtype() }
    }

    /// Checks a value that a user's rule gave, which errors call `what`. Bare scalars take the dtype.
    pub(super) fn fitted(self, what: impl Display, Spec { shape, dtype }: &Spec) -> Result<Self> {
        let (own, typing) = (self.extents()?, self.0.result);
        ensure!(own == *shape, Shape, "{what} is {own}, but must be {shape}");
        let own = typing.when_asked(*dtype);
        ensure!(own == *dtype, DType, "{what} is {own}, but must be {dtype}");
        Ok(if let Typing::Loose(_) = typing { self.held_as(own) } else { self })
    }

    /// With its own dtype, where it is made of scalars that would take their user's.
    pub(super) fn fixed(self) -> Self {
        match self.0.result {
            Typing::Loose(dtype) => self.cast(dtype),
            Typing::Fixed(_) => self,
        }
    }

    /// A cast between floats that does not round to 16 bits. Only the result's destination does.
    pub(crate) fn cast_unrounded(self, dtype: DType) -> Self {
        let (shape, wide) = (self.0.shape.clone(), self.cast(dtype.compute()));
        if dtype == dtype.compute() {
            wide
        } else {
            Expr::node(Operation::Unrounded(dtype), [wide], shape)
        }
    }

    /// As an element of `dtype` holds it. Unlike a cast, this refuses another dtype, and a scalar
    /// that an integer cannot hold.
    pub(super) fn held_as(self, dtype: DType) -> Self {
        let is_whole = |value: Scalar| {
            !matches!(value, Scalar::Float(_) | Scalar::UInt(_))
                && value.exactly_as(dtype).is_some()
        };
        match self.0.result == Typing::Fixed(dtype)
            || matches!(self.0.kind, Kind::Scalar) && self.0.constant.is_some_and(is_whole)
        {
            true => self.cast(dtype),
            false => Expr::from(true).select(self, Expr::from(0).cast(dtype)).cast(dtype),
        }
    }
}
