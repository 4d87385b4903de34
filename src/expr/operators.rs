//! The ways into an expression: conversions and operators.

use std::ops;

use super::{Expr, graph::Builder};
use crate::{
    base::Scalar,
    blob::{AsView, Blob, View},
    kernels::Op,
};

impl Blob {
    /// This blob as an expression.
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
    /// This view as an expression.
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

from_scalars!(f64: Float, f32: Float, i64: Int, i32: Int, usize: UInt, bool: Bool);

macro_rules! binary {
    ($Op:ident $method:ident as $op:ident for $($type:ty),*) => {$(
        impl<'a, R: Into<Expr<'a>>> ops::$Op<R> for $type {
            type Output = Expr<'a>;

            #[track_caller]
            fn $method(self, other: R) -> Expr<'a> {
                Expr::from(self).combine(Op::$op, other.into())
            }
        }
    )*};
}

// A scalar on the left is f64 or i64 only, or `(2.0 * &x).relu()` would not infer.
macro_rules! arithmetic {
    ($($Op:ident $method:ident),*) => {$(
        arithmetic!(@ $Op $method: Expr<'a>, &'a Blob, View<'a>, &'a View<'_>);
    )*};
    (@ $Op:ident $method:ident: $($type:ty),*) => {$(
        binary!($Op $method as $Op for $type);
        arithmetic!(@ $Op $method: f64 => $type);
        arithmetic!(@ $Op $method: i64 => $type);
    )*};
    (@ $Op:ident $method:ident: $scalar:ty => $type:ty) => {
        impl<'a> ops::$Op<$type> for $scalar {
            type Output = Expr<'a>;

            #[track_caller]
            fn $method(self, other: $type) -> Expr<'a> {
                Expr::from(self).combine(Op::$Op, other.into())
            }
        }
    };
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
binary!(BitAnd bitand as And for Expr<'a>);
binary!(BitOr bitor as Or for Expr<'a>);

macro_rules! unary {
    ($Op:ident $method:ident for $($type:ty),*) => {$(
        impl<'a> ops::$Op for $type {
            type Output = Expr<'a>;

            #[track_caller]
            fn $method(self) -> Expr<'a> {
                Expr::from(self).unary(Op::$Op)
            }
        }
    )*};
}

unary!(Neg neg for Expr<'a>, View<'a>, &'a Blob);
unary!(Not not for Expr<'a>);
