//! The methods that add a node to an expression.

use super::{
    Expr,
    graph::{Axes, Builder, Link},
};
use crate::{
    base::{DType, Loss, Reducer, Result, Shape},
    kernels::Op,
};

/// The doc test of one method.
macro_rules! example {
    ($x:expr, $name:ident($($other:expr)?) => $result:expr) => {
        concat!(
            "```\n# use blobmath::*;\n",
            "let y = Expr::from(", stringify!($x), ").", stringify!($name($($other)?)), ".item()?;\n",
            "assert!((y - ", stringify!($result), ").abs() < 1e-4);\n",
            "# Ok::<(), Error>(())\n```"
        )
    };
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident: $op:ident, $x:expr => $result:expr;)*) => {$(
        $(#[$doc])*
        ///
        #[doc = example!($x, $name() => $result)]
        #[track_caller]
        pub fn $name(self) -> Self {
            self.unary(Op::$op)
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident: $op:ident, $x:expr, $other:expr => $result:expr;)*) => {$(
        $(#[$doc])*
        ///
        #[doc = example!($x, $name($other) => $result)]
        #[track_caller]
        pub fn $name(self, other: impl Into<Expr<'a>>) -> Self {
            self.combine(Op::$op, other.into())
        }
    )*};
}

/// Element-wise functions. Roots, `recip`, `pow` and the transcendental ones need floats.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([3], vec![-2.0f32, 0.5, 9.0])?;
/// let leaky = x.expr().gt(0).select(&x, &x * 0.25).clamp(-1, 6);
/// assert_eq!(leaky.eval()?.to_vec::<f32>()?, [-0.5, 0.5, 6.0]);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Expr<'a> {
    unary! {
        /// `|x|`
        abs: Abs, -2.0 => 2.0;
        /// -1, 0 or 1, and NaN for NaN.
        sign: Sign, -2.0 => -1.0;
        /// `x²`
        square: Square, 3.0 => 9.0;
        /// `√x`
        sqrt: Sqrt, 9.0 => 3.0;
        /// `1 / √x`
        rsqrt: Rsqrt, 4.0 => 0.5;
        /// `1 / x`
        recip: Recip, 4.0 => 0.25;
        /// `eˣ`
        exp: Exp, 1.0 => 2.7183;
        /// `eˣ - 1`, accurate near 0.
        expm1: Expm1, 1.0 => 1.7183;
        /// The natural logarithm.
        log: Log, 10.0 => 2.3026;
        /// `log(1 + x)`, accurate near 0.
        log1p: Log1p, 2.0 => 1.0986;
        /// The sine.
        sin: Sin, 1.0 => 0.8415;
        /// The cosine.
        cos: Cos, 1.0 => 0.5403;
        /// The error function.
        erf: Erf, 1.0 => 0.8427;
        /// Rounds down.
        floor: Floor, -1.5 => -2.0;
        /// Rounds up.
        ceil: Ceil, -1.5 => -1.0;
        /// Rounds to the nearest whole number, ties to even.
        round: Round, 2.5 => 2.0;
        /// Whether `x` is NaN, as a bool.
        is_nan: IsNan, f64::NAN => 1.0;
        /// Whether `x` is neither NaN nor infinite, as a bool.
        is_finite: IsFinite, f64::INFINITY => 0.0;
        /// The hyperbolic tangent.
        tanh: Tanh, 1.0 => 0.7616;
        /// `1.7159047 tanh(0.66666667 x)`
        stanh: Stanh, 1.0 => 1.0;
        /// `1 / (1 + e⁻ˣ)`
        sigmoid: Sigmoid, 0.0 => 0.5;
        /// `maximum(x, 0)`
        relu: Relu, -2.0 => 0.0;
        /// `log(1 + eˣ)`, without overflow.
        softplus: Softplus, 1000.0 => 1000.0;
        /// The exact GELU, with `erf`.
        gelu: Gelu, 1.0 => 0.8413;
        /// GELU's approximation with `tanh`.
        gelu_tanh: GeluTanh, 1.0 => 0.8412;
        /// `x sigmoid(x)`
        silu: Silu, 1.0 => 0.7311;
        /// The slope of `tanh`, from its **output** `y`: `1 - y²`.
        tanh_grad: TanhGrad, 0.5 => 0.75;
        /// The slope of `stanh`, from its **output**.
        stanh_grad: StanhGrad, 0.0 => 1.1439;
        /// The slope of `sigmoid`, from its **output** `y`: `y (1 - y)`.
        sigmoid_grad: SigmoidGrad, 0.5 => 0.25;
        /// The slope of `relu`, from its **input**: `x > 0`, in the dtype of `x`.
        relu_grad: ReluGrad, 3.0 => 1.0;
        /// The slope of `gelu`, from its **input**.
        gelu_grad: GeluGrad, 0.0 => 0.5;
        /// The slope of `silu`, from its **input**.
        silu_grad: SiluGrad, 0.0 => 0.5;
    }

    binary! {
        /// `x` to the power of `other`.
        pow: Pow, 2.0, 3.0 => 8.0;
        /// The greater, or NaN if either is.
        maximum: Maximum, 2.0, 3.0 => 3.0;
        /// The lesser, or NaN if either is.
        minimum: Minimum, 2.0, 3.0 => 2.0;
        /// `x == other`, as a bool.
        eq: Eq, 2.0, 2.0 => 1.0;
        /// `x != other`, as a bool.
        ne: Ne, 2.0, 2.0 => 0.0;
        /// `x < other`, as a bool.
        lt: Lt, 2.0, 3.0 => 1.0;
        /// `x <= other`, as a bool.
        le: Le, 2.0, 2.0 => 1.0;
        /// `x > other`, as a bool.
        gt: Gt, 2.0, 3.0 => 0.0;
        /// `x >= other`, as a bool.
        ge: Ge, 2.0, 2.0 => 1.0;
    }

    /// `self.maximum(low).minimum(high)`
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[-2, 3, 9]);
    /// assert_eq!(x.clamp(0, 6).eval()?.to_vec::<i32>()?, [0, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn clamp(self, low: impl Into<Expr<'a>>, high: impl Into<Expr<'a>>) -> Self {
        self.with_op(Op::Clamp, [low.into(), high.into()])
    }

    /// Picks by `self`, which is a bool expression.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[-2, 3, 9]);
    /// assert_eq!(x.clone().lt(0).select(1, x).eval()?.to_vec::<i32>()?, [1, 3, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn select(self, if_true: impl Into<Expr<'a>>, if_false: impl Into<Expr<'a>>) -> Self {
        self.with_op(Op::Select, [if_true.into(), if_false.into()])
    }

    /// Converts as Rust's `as` does. To a bool, it tells whether the value is not 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// let bytes = Expr::from(&[-1.0, 2.9, 300.0]).cast(DType::U8);
    /// assert_eq!(bytes.eval()?.to_vec::<u8>()?, [0, 2, 255]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.unary(Op::Cast(dtype))
    }

    /// Applies an opcode of up to three arguments, of which this is the first.
    #[track_caller]
    pub(crate) fn with_op(self, op: Op, [y, z]: [Self; 2]) -> Self {
        match op.arity() {
            1 => self.unary(op),
            2 => self.combine(op, y),
            _ => Expr(Builder::here().step(
                op.name(),
                [self.0, y.0, z.0],
                |it, [x, mut y, mut z]| {
                    if op == Op::Clamp {
                        (y, z) = (it.bound(Op::Maximum, &x, y), it.bound(Op::Minimum, &x, z));
                    }
                    it.map(op, [x, y, z])
                },
            )),
        }
    }

    #[track_caller]
    pub(super) fn unary(self, op: Op) -> Self {
        self.then(op.name(), |it, x| it.map(op, [x]))
    }

    #[track_caller]
    pub(super) fn combine(self, op: Op, other: Self) -> Self {
        Expr(Builder::here().step(op.name(), [self.0, other.0], |it, [x, y]| match op {
            Op::Pow => it.pow([x, y]),
            Op::Maximum | Op::Minimum => {
                let y = it.bound(op, &x, y);
                it.map(op, [it.bound(op, &y, x), y])
            }
            _ if op.is_test() => it.compare(op, [x, y]),
            _ => it.map(op, [x, y]),
        }))
    }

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
}

/// Changes of shape, which cost nothing where strides can express them, and functions of whole axes.
///
/// ```
/// # use blobmath::*;
/// let scores = View::from_slice([2, 3], &[0.1, 0.7, 0.2, 0.5, 0.3, 0.2])?;
/// let hits = scores.expr().reduce(Reducer::ArgMax, &[1]).eq(&[1i64, 2]);
/// assert_eq!(hits.reduce_all(Reducer::Sum).item()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Expr<'a> {
    /// As [`View::t`](crate::View::t).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.t().eval()?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn t(self) -> Self {
        self.then("t", Builder::transpose)
    }

    /// Exchanges two axes.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 24, 1, 1).reshape([2, 3, 4]).swap_axes(-1, -2).shape()?, [2, 4, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn swap_axes(self, a: isize, b: isize) -> Self {
        self.then("swap_axes", |it, x| it.swap(x, a, b))
    }

    /// The same elements in the same row-major order, under another shape.
    ///
    /// ```
    /// # use blobmath::*;
    /// let table = Expr::from(&[10, 20]).reshape([2, 1]) + &[1, 2];
    /// assert_eq!(table.eval()?.to_vec::<i32>()?, [11, 12, 21, 22]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.then("reshape", |it, x| it.reshape(x, shape.into()))
    }

    /// Reduced axes stay, with extent 1, so that the result broadcasts against its input.
    /// `ArgMax` and `ArgMin` take one axis and drop it, so that the result compares with labels.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// let greatest = m.reduce(Reducer::Max, &[1]).eval()?;
    /// assert!(greatest.shape() == [2, 1] && greatest.to_vec::<i32>()? == [3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce(self, reducer: Reducer, axes: &[isize]) -> Self {
        self.then("reduce", |it, x| it.reduce(x, reducer, Axes::Listed(axes)))
    }

    /// Reduces every axis but one, to a vector: a bias gradient, or a statistic for each channel.
    /// The arg forms count through the other axes in row-major order.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.reduce_except(Reducer::Sum, 1).eval()?.to_vec::<i64>()?, [5, 7, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_except(self, reducer: Reducer, axis: isize) -> Self {
        self.then("reduce_except", |it, x| it.reduce(x, reducer, Axes::Except(axis)))
    }

    /// Reduces to rank 0. The arg forms count in row-major order.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0, 6.0]).reduce_all(Reducer::Mean).item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_all(self, reducer: Reducer) -> Self {
        self.then("reduce_all", |it, x| it.reduce(x, reducer, Axes::All))
    }

    /// As the function [`softmax`](crate::softmax).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3.0, 3.0]).softmax(-1).eval()?.to_vec::<f64>()?, [0.5, 0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Self {
        self.then("softmax", |it, x| it.softmax(x, axis, false))
    }

    /// The logarithm of `softmax`, without its underflow.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logs = Expr::from(&[0.0, 1000.0]).log_softmax(-1).eval()?;
    /// assert_eq!(logs.to_vec::<f64>()?, [-1000.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        self.then("log_softmax", |it, x| it.softmax(x, axis, true))
    }

    /// The function [`softmax_grad`](crate::softmax_grad) with `self` as the probabilities, so that
    /// [`update`](crate::update) does it in place.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut scores = Blob::zeros([1, 2], DType::F32)?;
    /// update(&mut scores, |x| x.softmax(1).softmax_grad(Loss::default(), &[1]))?;
    /// assert_eq!(scores.as_slice::<f32>()?, [0.5, -0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn softmax_grad(self, options: Loss, labels: impl Into<Expr<'a>>) -> Self {
        let args = [self.0, labels.into().0];
        Expr(Builder::here().step("softmax_grad", args, |it, args| it.softmax_grad(options, args)))
    }

    /// `(x - mean) / sqrt(variance + eps)` along the last axis, with the biased variance.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).layer_norm(0.0).eval()?.to_vec::<f64>()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(self, eps: f64) -> Self {
        self.then("layer_norm", |it, x| it.layer_norm(x, eps))
    }
}
