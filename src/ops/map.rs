//! The element-wise free functions, which write into an output that the caller provides.

use super::elementwise::{A, ALPHA, B, Formula, OLD, finest_shape};
use crate::{
    base::Result,
    blob::{AsView, AsViewMut, View},
    expr::{Arguments, Expr, assign_as},
    table::Op,
};

/// Scales `b` in place: `b = alpha b`. An alpha of 0 does not clear `b`: NaN stays NaN, and an infinity becomes NaN.
///
/// ```
/// # use blobmath::*;
/// let mut b = [1.0, 2.0];
/// scale(3, &mut b)?;
/// assert_eq!(b, [3.0, 6.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn scale(alpha: impl Into<f64>, b: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    Formula(Op::Mul, &[ALPHA, OLD], &[alpha.into()]).apply("scale", &[], &mut b.as_view_mut())
}

/// Computes `b = alpha a + b`, as BLAS's AXPY does.
///
/// ```
/// # use blobmath::*;
/// let mut b = [1.0, 2.0];
/// axpy(2, [10.0, 20.0], &mut b)?;
/// assert_eq!(b, [21.0, 42.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn axpy(
    alpha: impl Into<f64>,
    a: impl AsView,
    b: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    Formula(Op::MulAdd, &[ALPHA, A, OLD], &[alpha.into()]).apply(
        "axpy",
        &[a.as_view()],
        &mut b.as_view_mut(),
    )
}

/// Fills `b` with zeros, as `Tensor.zero_` does. It takes any dtype.
///
/// ```
/// # use blobmath::*;
/// let mut b = [f32::NAN, 2.0];
/// zero(&mut b)?;
/// assert_eq!(b, [0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn zero(b: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    Formula(Op::Copy, &[ALPHA], &[0.0]).apply("zero", &[], &mut b.as_view_mut())
}

/// Defines functions that apply a single opcode, each with a doc test.
macro_rules! functions {
    ($(#[doc = $doc:literal] fn $name:ident($([$alpha:ident])? $($input:ident),* -> $output:ident) = $op:ident $args:tt, $example:literal => $result:literal;)*) => {$(
        #[doc = $doc]
        ///
        /// ```
        /// # use blobmath::*;
        #[doc = concat!("let mut ", stringify!($output), " = [0.0; 2];")]
        #[doc = concat!(stringify!($name), "(", $example, ", &mut ", stringify!($output), ")?;")]
        #[doc = concat!("assert!(all_close(1e-6, 0.0, ", stringify!($output), ", ", $result, ")?);")]
        /// # Ok::<(), Error>(())
        /// ```
        #[track_caller]
        pub fn $name($($alpha: impl Into<f64>,)? $($input: impl AsView,)* $output: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
            Formula(Op::$op, &$args, &[$($alpha.into())?]).apply(stringify!($name), &[$($input.as_view()),*], &mut $output.as_view_mut())
        }
    )*};
}

functions! {
    /// `b = a`, for any dtype.
    fn copy(a -> b) = Copy [A], "[1.0, 2.0]" => "[1.0, 2.0]";
    /// `c = a + b`
    fn add(a, b -> c) = Add [A, B], "[6.0, 8.0], [3.0, 2.0]" => "[9.0, 10.0]";
    /// `c = a - b`
    fn sub(a, b -> c) = Sub [A, B], "[6.0, 8.0], [3.0, 2.0]" => "[3.0, 6.0]";
    /// `c = a b`, element by element.
    fn mult(a, b -> c) = Mul [A, B], "[6.0, 8.0], [3.0, 2.0]" => "[18.0, 16.0]";
    /// `c = a / b`. Integers round towards zero, and give 0 where `b` is 0.
    fn div(a, b -> c) = Div [A, B], "[6.0, 8.0], [3.0, 2.0]" => "[2.0, 4.0]";
    /// `b = alpha + a`
    fn scalar_add([alpha] a -> b) = Add [ALPHA, A], "10, [1.0, 2.0]" => "[11.0, 12.0]";
    /// `b = alpha - a`
    fn scalar_sub([alpha] a -> b) = Sub [ALPHA, A], "10, [1.0, 2.0]" => "[9.0, 8.0]";
    /// `b = a²`
    fn square(a -> b) = Square [A], "[-3.0, 4.0]" => "[9.0, 16.0]";
    /// `b = √a`, for floats.
    fn sqrt(a -> b) = Sqrt [A], "[9.0, 16.0]" => "[3.0, 4.0]";
    /// `b = eᵃ`, for floats.
    fn exp(a -> b) = Exp [A], "[0.0, 1.0]" => "[1.0, 2.718282]";
    /// `b = ln a`, for floats.
    fn log(a -> b) = Log [A], "[1.0, 10.0]" => "[0.0, 2.302585]";
    /// `b = tanh a`, for floats.
    fn tanh(a -> b) = Tanh [A], "[0.0, 1.0]" => "[0.0, 0.761594]";
}

/// Computes `b = op(a)` on any device. The closure is called once to build an expression, and receives `a` reshaped to
/// the shape of `b`.
///
/// ```
/// # use blobmath::*;
/// let mut b = [0.0; 2];
/// map(Expr::sigmoid, [0.0, f64::INFINITY], &mut b)?;
/// assert_eq!(b, [0.5, 1.0]);
/// map(|x| x.pow(2), [3.0, 4.0], &mut b)?;
/// assert_eq!(b, [9.0, 16.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn map<'e>(
    op: impl FnOnce(Expr<'e>) -> Expr<'e>,
    a: impl AsView,
    b: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let (inputs, b) = ([a.as_view()], b.as_view_mut());
    let arguments = agreeing("map", &inputs, &b.view())?;
    let value = op(Expr::argument(arguments, 0).reshape(b.shape()));
    assign_as("map", b, &value, arguments)
}

/// Computes `c = op(a, b)`. It is [`map`] with two inputs.
///
/// ```
/// # use blobmath::*;
/// let mut c = [0; 2];
/// map2(Expr::maximum, [1, 7], [4, 2], &mut c)?;
/// assert_eq!(c, [4, 7]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn map2<'e>(
    op: impl FnOnce(Expr<'e>, Expr<'e>) -> Expr<'e>,
    a: impl AsView,
    b: impl AsView,
    c: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let (inputs, c) = ([a.as_view(), b.as_view()], c.as_view_mut());
    let arguments = agreeing("map2", &inputs, &c.view())?;
    let (x, y) = (Expr::argument(arguments, 0), Expr::argument(arguments, 1));
    let value = op(x.reshape(c.shape()), y.reshape(c.shape()));
    assign_as("map2", c, &value, arguments)
}

fn agreeing<'a>(name: &str, inputs: &'a [View], output: &View) -> Result<Arguments<'a>> {
    finest_shape(inputs, output).map_err(|error| error.during(name))?;
    Ok(Arguments::new(inputs))
}
