//! Helpers for composite operations, which are written in terms of other operations.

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

/// Defines a composite operation, whose expression is built by a `rule` that may fail.
///
/// An error from `rule` is reported when the expression is evaluated, like any other error. Errors and the profile
/// treat everything that `rule` builds as one step, called `name`, at the caller's source line.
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

/// Returns `0..len` as an `i64` vector that takes no memory.
pub fn positions(len: usize) -> Result<Expr<'static>> {
    Ok(View::counter(len)?.expr())
}

/// Returns the fastest dtype that can hold the positions in `0..len`, and their sums and differences.
pub fn position_dtype(len: usize) -> DType {
    if len < 1 << 30 { DType::I32 } else { DType::I64 }
}

impl<'a> Expr<'a> {
    /// Builds a step called `name`, with `self` as its only operand.
    #[track_caller]
    #[inline]
    pub(super) fn then(
        self,
        name: &'static str,
        rule: impl FnOnce(Builder, Link<'a>) -> Result<Link<'a>>,
    ) -> Self {
        Expr(Builder::here().step(name, [self.0], |it, [x]| rule(it, x)))
    }

    /// Builds a node whose shape the caller has already computed.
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

    /// Builds a call of `operation`. If it has one output, the result is that output. Otherwise use [`Expr::outputs`]
    /// to get them.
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

    /// Returns the first `N` outputs of a call.
    pub(super) fn outputs<const N: usize>(self) -> [Self; N] {
        std::array::from_fn(|index| Expr(Builder(self.0.caller).output(&self.0, index)))
    }

    /// Applies a reduction, and keeps the reduced axes with size 1.
    pub(super) fn reduced(self, reducer: Reducer, axes: AxisSet) -> Self {
        let shape = axes.collapse(&self.0.shape);
        Expr::node(Operation::Reduce(reducer, axes), [self], shape)
    }

    /// Returns an expression that gives `error` when it is evaluated.
    pub(super) fn failed(error: Error) -> Self {
        Expr(Builder::here().invalid(error))
    }

    /// Returns the shape, or the error if a step of the expression failed to build.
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

    /// If the expression is an error, prefixes its message with `place`. Otherwise returns the expression unchanged.
    #[cold]
    pub(crate) fn failed_in(self, place: &str) -> Self {
        self.extents().map_or_else(|error| Expr::failed(error.during(place)), |_| self)
    }

    /// Returns the dtype that the value has when it is evaluated on its own. It is meaningless for an error.
    pub(super) fn own_dtype(&self) -> DType {
        self.0.result.dtype()
    }

    pub(super) fn spec(&self) -> Spec {
        Spec { shape: self.0.shape.clone(), dtype: self.own_dtype() }
    }

    /// Checks the shape and the dtype of a value that a user's code returned. Errors call the value `what`. A value
    /// made only of scalars takes the expected dtype.
    pub(super) fn fitted(self, what: impl Display, Spec { shape, dtype }: &Spec) -> Result<Self> {
        let (own, typing) = (self.extents()?, self.0.result);
        ensure!(own == *shape, Shape, "{what} is {own}, but must be {shape}");
        let own = typing.when_asked(*dtype);
        ensure!(own == *dtype, DType, "{what} is {own}, but must be {dtype}");
        Ok(if let Typing::Loose(_) = typing { self.held_as(own) } else { self })
    }

    /// Fixes the dtype of a value made only of scalars, which would otherwise adopt the dtype of its consumer.
    pub(super) fn fixed(self) -> Self {
        match self.0.result {
            Typing::Loose(dtype) => self.cast(dtype),
            Typing::Fixed(_) => self,
        }
    }

    /// Casts between float dtypes without rounding to 16 bits. The value is rounded only when it is stored in its
    /// destination.
    pub(crate) fn cast_unrounded(self, dtype: DType) -> Self {
        let (shape, wide) = (self.0.shape.clone(), self.cast(dtype.compute()));
        if dtype == dtype.compute() {
            wide
        } else {
            Expr::node(Operation::Unrounded(dtype), [wide], shape)
        }
    }

    /// Converts the value to how an element of `dtype` would store it. Unlike a cast, this rejects an array of another
    /// dtype, and a scalar that an integer `dtype` cannot hold.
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
