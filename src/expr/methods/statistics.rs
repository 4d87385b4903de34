//! Reductions that are composed of others.

use crate::{
    base::{Axes, DType, Result, ensure, keepdims},
    expr::{Expr, compose::compose},
};

/// Statistics. They drop their [`Axes`], unless these are in [`keepdims`].
impl<'a> Expr<'a> {
    /// The squared distances of `n` floats from their mean, summed and divided by `n - correction`, or
    /// by 0 where that is negative. NumPy's default correction is 0, and PyTorch's 1.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0, 6.0]).var(0, 1).eval()?.to_vec::<f64>()?, [7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn var(self, axes: impl Into<Axes>, correction: impl Into<f64>) -> Self {
        let (axes, correction) = (axes.into(), correction.into());
        compose("var", [self], |[x]| variance(x, axes, correction))
    }

    /// The root of [`Expr::var`].
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).std(0, 0).eval()?.to_vec::<f64>()?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn std(self, axes: impl Into<Axes>, correction: impl Into<f64>) -> Self {
        let (axes, correction) = (axes.into(), correction.into());
        compose("std", [self], |[x]| Ok(flat_at_zero(variance(x, axes, correction)?).sqrt()))
    }

    /// `log(sum(exp(x)))`, without overflow. It is `-inf` for no elements.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1000.0, 0.0]).logsumexp(0).eval()?.to_vec::<f64>()?, [1000.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn logsumexp(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("logsumexp", [self], |[x]| {
            let (set, result) = axes.reducing(&x.0.shape)?;
            if set.count_in(&x.0.shape) == 0 {
                return Ok(x.exp().sum(axes).log());
            }
            let greatest = x.clone().detach().max(keepdims(axes.clone()));
            let shift = greatest.clone().is_finite().select(greatest, 0);
            Ok((x - &shift).exp().sum(axes).log() + shift.reshape(result))
        })
    }

    /// The vector norm `sum(|x|ᵖ)^(1/p)` of floats. For `p` of infinity it is the greatest `|x|`, for
    /// `-inf` the least, and for 0 the count of those that are not 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3.0, -4.0]).norm(0, 2).eval()?.to_vec::<f64>()?, [5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn norm(self, axes: impl Into<Axes>, p: impl Into<f64>) -> Self {
        let (axes, p) = (axes.into(), p.into());
        compose("norm", [self], |[x]| norm(x, axes, p))
    }

    /// How many elements are not 0, as an `i64`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3, 0, -1]).count_nonzero(0).eval()?.to_vec::<i64>()?, [2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn count_nonzero(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("count_nonzero", [self], |[x]| Ok(x.truth().sum(axes)))
    }

    /// Whether any element is not 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[0, 3]).any(0).eval()?.to_vec::<bool>()?, [true]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn any(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("any", [self], |[x]| quantify(x.truth(), axes, false))
    }

    /// Whether no element is 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[0, 3]).all(0).eval()?.to_vec::<bool>()?, [false]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn all(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("all", [self], |[x]| quantify(x.truth(), axes, true))
    }

    /// Whether each element is not 0.
    pub(super) fn truth(self) -> Self {
        if self.own_dtype() == DType::Bool { self.fixed() } else { self.ne(0) }
    }
}

/// The same values. A root is infinitely steep at 0, and this passes 0 back from there.
fn flat_at_zero(x: Expr) -> Expr {
    x.clone().eq(0).select(0, x)
}

fn variance(x: Expr, axes: Axes, correction: f64) -> Result<Expr> {
    ensure!(correction.is_finite(), Argument, "the correction is {correction}, but must be finite");
    let count = axes.of(&x.0.shape)?.count_in(&x.0.shape) as f64;
    let mean = x.clone().mean(keepdims(axes.clone()));
    Ok((x - mean).square().sum(axes) / (count - correction).max(0.0))
}

fn norm(x: Expr, axes: Axes, p: f64) -> Result<Expr> {
    ensure!(!p.is_nan(), Argument, "p is NaN, but must be a number");
    let x = x.fixed();
    let (dtype, is_empty) = (x.own_dtype(), axes.of(&x.0.shape)?.count_in(&x.0.shape) == 0);
    dtype.require_float("the operand")?;
    Ok(match p {
        0.0 => x.count_nonzero(axes).cast(dtype),
        1.0 => x.abs().sum(axes),
        2.0 => flat_at_zero(x.square().sum(axes)).sqrt(),
        f64::INFINITY if is_empty => x.sum(axes),
        f64::INFINITY => x.abs().max(axes),
        f64::NEG_INFINITY => x.abs().min(axes),
        _ => flat_at_zero(flat_at_zero(x.abs()).pow(p).sum(axes)).pow(p.recip()),
    })
}

fn quantify(holds: Expr, axes: Axes, of_all: bool) -> Result<Expr> {
    let (set, result) = axes.reducing(&holds.extents()?)?;
    Ok(match of_all {
        _ if set.count_in(&holds.0.shape) == 0 => Expr::from(of_all).fixed().broadcast(result),
        true => holds.min(axes),
        false => holds.max(axes),
    })
}
