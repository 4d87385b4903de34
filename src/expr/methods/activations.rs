//! Activations and special functions that are built from other element-wise operations, and so fuse in the same way.

use half::{bf16, f16};

use crate::{
    base::{DType, Result, Shape, ensure},
    expr::{
        Expr, compose,
        op::{Special, SpecialFunction},
    },
};

macro_rules! special {
    ($($(#[$doc:meta])* $name:ident: $function:ident, $x:literal => $result:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// ```
        /// # use blobmath::*;
        #[doc = concat!("let y = Expr::from(", $x, ").", stringify!($name), "().item()?;")]
        #[doc = concat!("assert!((y / ", $result, " - 1.0).abs() < 1e-4);")]
        /// # Ok::<(), Error>(())
        /// ```
        #[track_caller]
        pub fn $name(self) -> Self {
            compose(stringify!($name), [self], |[x]| {
                Ok(Expr::call(Special(SpecialFunction::$function), [x]))
            })
        }
    )*};
}

/// More activations and special functions of floats. Values and gradients match PyTorch's.
impl<'a> Expr<'a> {
    /// Applies leaky ReLU, as `F.leaky_relu` does: `x` where it is positive, and `slope * x` elsewhere. PyTorch's
    /// default slope is 0.01.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[-2.0, 3.0]).leaky_relu(0.25).to_vec::<f64>()?, [-0.5, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn leaky_relu(self, slope: f64) -> Self {
        of_floats("leaky_relu", self, |x| x.clone().gt(0).select(&x, &x * slope))
    }

    /// Applies [`Expr::leaky_relu`] with learnable slopes, as `F.prelu` does. `slopes` holds either one slope for all
    /// elements, or one slope for each channel (axis 1).
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([1, 2, 1], -4.0)?;
    /// assert_eq!(x.prelu(&[0.25, 0.5]).to_vec::<f64>()?, [-1.0, -2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn prelu(self, slopes: impl Into<Expr<'a>>) -> Self {
        compose("prelu", [self, slopes.into()], |[x, slopes]| {
            let (shape, given) = (x.extents()?, slopes.extents()?);
            require_floats(&x)?;
            let channels = shape.get(1).copied().unwrap_or(1);
            ensure!(
                given.is_empty() || given == [1] || given == [channels],
                Shape,
                "the slopes are {given}, but x is {shape}, so there must be 1 slope or {channels}, one for each channel"
            );
            let spread =
                (1..shape.len()).map(|axis| if axis == 1 { given.iter().product() } else { 1 });
            Ok(x.clone().gt(0).select(&x, &x * slopes.reshape(Shape::of(spread))))
        })
    }

    /// Applies ELU, as `F.elu` does: `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere. PyTorch's default
    /// alpha is 1.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[-99.0, 3.0]).elu(1.0).to_vec::<f64>()?, [-1.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn elu(self, alpha: f64) -> Self {
        of_floats("elu", self, |x| x.clone().gt(0).select(&x, x.clone().expm1() * alpha))
    }

    /// Computes `clamp(x + 3, 0, 6) / 6`, as `F.hardsigmoid` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[-4.0, 0.0, 4.0]).hardsigmoid().to_vec::<f64>()?, [0.0, 0.5, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn hardsigmoid(self) -> Self {
        of_floats("hardsigmoid", self, |x| (x + 3).clamp(0, 6) * (1.0 / 6.0))
    }

    /// Computes `x * hardsigmoid(x)`, as `F.hardswish` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[-4.0, 1.5, 4.0]).hardswish().to_vec::<f64>()?, [0.0, 1.125, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn hardswish(self) -> Self {
        of_floats("hardswish", self, |x| &x * x.clone().hardsigmoid())
    }

    /// Computes `x * tanh(softplus(x))`, as `F.mish` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!((Expr::from(1.0).mish().item()? - 0.8651).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn mish(self) -> Self {
        of_floats("mish", self, |x| {
            // With e = exp(x), tanh(softplus(x)) is e (e + 2) / (e (e + 2) + 2), which rounds to 1 for x >= 20.
            let e = x.clone().minimum(20).exp();
            let n = &e * (&e + 2);
            x * (&n / (&n + 2))
        })
    }

    /// Replaces NaN and the infinities by the given values, as `torch.nan_to_num` does. `None` means the dtype's
    /// largest finite value for `posinf`, and its most negative finite value for `neginf`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 2.0]);
    /// assert_eq!(x.nan_to_num(0.0, None, -1.0).to_vec::<f32>()?, [0.0, f32::MAX, -1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn nan_to_num(
        self,
        nan: f64,
        posinf: impl Into<Option<f64>>,
        neginf: impl Into<Option<f64>>,
    ) -> Self {
        compose("nan_to_num", [self], |[x]| {
            let x = x.fixed();
            let greatest = match x.own_dtype() {
                DType::F16 => f16::MAX.into(),
                DType::BF16 => bf16::MAX.into(),
                DType::F32 => f32::MAX.into(),
                DType::F64 => f64::MAX,
                _ => return Ok(x),
            };
            let (high, low) =
                (posinf.into().unwrap_or(greatest), neginf.into().unwrap_or(-greatest));
            let replacement = x.clone().is_nan().select(nan, x.clone().gt(0).select(high, low));
            Ok(x.clone().is_finite().select(x, replacement))
        })
    }

    /// Tests whether `|x - other| <= atol + rtol * |other|` for each element, as `torch.isclose` does. An infinity is
    /// close only to itself, and NaN is close to nothing. PyTorch's defaults are 1e-5 for `rtol` and 1e-8 for `atol`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[1.0, 1.1]);
    /// assert_eq!(x.isclose(1.000001, 1e-5, 1e-8).to_vec::<bool>()?, [true, false]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn isclose(self, other: impl Into<Expr<'a>>, rtol: f64, atol: f64) -> Self {
        compose("isclose", [self, other.into()], |[x, y]| {
            ensure!(
                rtol >= 0.0 && atol >= 0.0,
                Argument,
                "rtol is {rtol} and atol is {atol}, but neither may be negative"
            );
            let is_equal = x.clone().eq(&y);
            let is_float = x.0.result.unify(y.0.result)?.dtype().is_float();
            let [x, y] = [x, y].map(|it| if is_float { it } else { it.cast(DType::F64) });
            let gap = (x - &y).abs();
            Ok(is_equal | gap.clone().is_finite() & gap.le(y.abs() * rtol + atol))
        })
    }

    /// Computes `x * log(y)`, as `torch.xlogy` does. The result is 0 where `x` is 0, unless `y` is NaN.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[0.0, 2.0]).xlogy(&[0.0, 1.0]).to_vec::<f64>()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn xlogy(self, y: impl Into<Expr<'a>>) -> Self {
        compose("xlogy", [self, y.into()], |[x, y]| {
            let has_no_logarithm = y.clone().le(0) | y.clone().is_inf();
            Ok(&x * (x.clone().eq(0) & has_no_logarithm).select(1, y).log())
        })
    }

    special! {
        /// The complementary error function `1 - erf(x)`, which stays accurate for large `x`.
        erfc: Erfc, "10.0" => "2.0885e-45";
        /// The inverse of [`Expr::erf`]. It is infinite at -1 and 1, and NaN outside that range.
        erfinv: Erfinv, "0.5" => "0.47694";
        /// The logarithm of the absolute value of the gamma function.
        lgamma: Lgamma, "5.0" => "3.17805";
        /// The digamma function, which is the derivative of [`Expr::lgamma`].
        digamma: Digamma, "1.0" => "-0.57722";
    }
}

fn require_floats(x: &Expr) -> Result<()> {
    x.own_dtype().require_float("the operand")
}

#[track_caller]
fn of_floats<'a>(
    name: &'static str,
    x: Expr<'a>,
    rule: impl FnOnce(Expr<'a>) -> Expr<'a>,
) -> Expr<'a> {
    compose(name, [x], |[x]| require_floats(&x).map(|()| rule(x)))
}
