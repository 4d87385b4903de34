//! Conversions into expressions, and the overloaded operators.

use std::ops;

use super::{
    Expr,
    graph::{Builder, Typing},
};
use crate::{
    base::{DType, Error, Scalar},
    blob::{AsView, Blob, View},
    table::Op,
};

impl Blob {
    /// Returns an expression that borrows this blob.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::full([], 9.0)?.expr().sqrt().item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn expr(&self) -> Expr<'_> {
        self.view().expr()
    }
}

impl<'a> View<'a> {
    /// Converts this view into an expression.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!([9.0].as_view().expr().sqrt().item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn expr(self) -> Expr<'a> {
        Expr(Builder::here().view(self))
    }
}

impl<'a> From<View<'a>> for Expr<'a> {
    #[track_caller]
    fn from(view: View<'a>) -> Self {
        view.expr()
    }
}

impl<'a, V: AsView + ?Sized> From<&'a V> for Expr<'a> {
    #[track_caller]
    fn from(operand: &'a V) -> Self {
        operand.as_view().expr()
    }
}

/// The expression takes ownership of the blob, so it can be returned from a function.
impl From<Blob> for Expr<'_> {
    #[track_caller]
    fn from(blob: Blob) -> Self {
        Expr(Builder::here().owned(blob))
    }
}

impl<'a> From<&Expr<'a>> for Expr<'a> {
    fn from(shared: &Expr<'a>) -> Self {
        shared.clone()
    }
}

#[cfg(feature = "ndarray")]
impl<'a, T: crate::base::Element, D: ndarray::Dimension> From<ndarray::ArrayView<'a, T, D>>
    for Expr<'a>
{
    #[track_caller]
    fn from(array: ndarray::ArrayView<'a, T, D>) -> Self {
        View::from(array).expr()
    }
}

impl Expr<'_> {
    #[track_caller]
    pub(super) fn scalar(value: Scalar) -> Self {
        Expr(Builder::here().scalar(value))
    }
}

macro_rules! from_scalars {
    ($($type:ty: $variant:ident),*) => {$(
        impl From<$type> for Expr<'_> {
            #[track_caller]
            fn from(value: $type) -> Self {
                Expr::scalar(Scalar::$variant(value as _))
            }
        }
    )*};
}

from_scalars!(f64: Float, f32: Float, bool: Bool);
from_scalars!(i64: Int, i32: Int, i16: Int, i8: Int);
from_scalars!(usize: UInt, u64: UInt, u32: UInt, u16: UInt, u8: UInt);

/// Invokes the macro `$inner` once for each array type that can be an operand.
macro_rules! for_arrays {
    ($inner:ident!($($args:tt)*)) => {
        $inner!($($args)* Expr<'a>);
        $inner!($($args)* &Expr<'a>);
        $inner!($($args)* &'a Blob);
        $inner!($($args)* View<'a>);
        $inner!($($args)* &'a View<'_>);
    };
}

macro_rules! binary {
    ($Op:ident $method:ident $how:ident: $type:ty) => {
        impl<'a, R: Into<Expr<'a>>> ops::$Op<R> for $type {
            type Output = Expr<'a>;

            #[track_caller]
            fn $method(self, other: R) -> Expr<'a> {
                Expr::from(self).$how(Op::$Op, other.into())
            }
        }
    };
}

macro_rules! scalar_on_the_left {
    ($Op:ident $method:ident $how:ident $scalar:ident: $type:ty) => {
        impl<'a> ops::$Op<$type> for $scalar {
            type Output = Expr<'a>;

            #[track_caller]
            #[inline]
            fn $method(self, other: $type) -> Expr<'a> {
                Expr::from(self).$how(Op::$Op, other.into())
            }
        }
    };
}

// A scalar on the left can have only one float type and one integer type. If `f32` were implemented as well, the
// compiler would reject `(2.0 * &x).relu()` as ambiguous.
macro_rules! operators {
    ($how:ident $scalars:tt: $($Op:ident $method:ident),*) => {$(
        for_arrays!(binary!($Op $method $how:));
        operators!(@ $Op $method $how $scalars);
    )*};
    (@ $Op:ident $method:ident $how:ident [$($scalar:ident),*]) => {$(
        for_arrays!(scalar_on_the_left!($Op $method $how $scalar:));
    )*};
}

operators!(combine [f64, i64]: Add add, Sub sub, Mul mul, Div div);
operators!(bitwise [i64]: BitAnd bitand, BitOr bitor, BitXor bitxor, Shl shl, Shr shr);

macro_rules! unary {
    ($Op:ident $method:ident |$x:ident| $result:expr, $type:ty) => {
        impl<'a> ops::$Op for $type {
            type Output = Expr<'a>;

            #[track_caller]
            #[inline]
            fn $method(self) -> Expr<'a> {
                let $x = Expr::from(self);
                $result
            }
        }
    };
}

for_arrays!(unary!(Neg neg |x| x.unary(Op::Neg),));
for_arrays!(unary!(Not not |x| x.inverted(),));

impl Expr<'_> {
    /// Applies a bitwise operator. On bools, `&`, `|` and `^` are logical. If both operands are integer scalars, the
    /// result is `i64`.
    #[track_caller]
    fn bitwise(self, op: Op, other: Self) -> Self {
        match (self.0.result.unify(other.0.result), op) {
            (Ok(typing), Op::BitAnd) if typing.dtype() == DType::Bool => {
                self.combine(Op::And, other)
            }
            (Ok(typing), Op::BitOr) if typing.dtype() == DType::Bool => self.combine(Op::Or, other),
            (Ok(typing), Op::BitXor) if typing.dtype() == DType::Bool => {
                self.combine(Op::Ne, other)
            }
            (Ok(Typing::Loose(dtype)), _) => self.cast(dtype).combine(op, other),
            _ => self.combine(op, other),
        }
    }

    #[track_caller]
    fn inverted(self) -> Self {
        let dtype = self.own_dtype();
        match dtype.is_integer() {
            true => Expr::scalar(Scalar::Int(-1).cast(dtype)).combine(Op::Sub, self),
            false => self.unary(Op::Not),
        }
    }
}

/// Evaluating the expression returns this error, so a function that builds an expression need not return a `Result`.
impl From<Error> for Expr<'_> {
    #[track_caller]
    fn from(error: Error) -> Self {
        Expr::failed(error)
    }
}

/// This conversion lets a forward pass that uses `?` be the loss of an optimiser's
/// [step](crate::optim::Optimizer::step).
impl<'a> From<Result<Expr<'a>, Error>> for Expr<'a> {
    #[track_caller]
    fn from(outcome: Result<Expr<'a>, Error>) -> Self {
        match outcome {
            Ok(value) => value,
            Err(error) => error.into(),
        }
    }
}
