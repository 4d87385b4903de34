//! Reductions that are composed of others.

use crate::{
    base::{Axes, AxisSet, DType, Reducer, Result, ensure, keepdims},
    expr::{Expr, compose::compose, op::SumSquares},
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
        compose("var", [self], |[x]| spread(x, axes, correction, false))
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
        compose("std", [self], |[x]| spread(x, axes, correction, true))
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

/// The variance, or the standard deviation if it `takes_root`.
fn spread<'a>(x: Expr<'a>, axes: Axes, correction: f64, takes_root: bool) -> Result<Expr<'a>> {
    ensure!(correction.is_finite(), Argument, "the correction is {correction}, but must be finite");
    let (x, (set, result)) = (x.clone().fixed(), axes.reducing(&x.extents()?)?);
    x.own_dtype().require_float("the operand")?;
    let divisor = (set.count_in(&x.0.shape) as f64 - correction).max(0.0) / 4.0;
    let (first, mean) = (first_along(&x, set)?, |x: Expr<'a>| x.reduced(Reducer::Mean, set));
    let halves = Centred::new(x, first, mean).half_deviations();
    if divisor == 0.0 {
        // The sum's second attempt would take this infinity for an overflow.
        return Ok(halves.norm(axes, 2) / 0);
    }
    Ok(Expr::call(SumSquares { divisor, takes_root, axes: set }, [halves]).reshape(result))
}

/// Floats and their means along some axes. The deviations from these means keep their digits however large
/// the means are, and are exactly 0 where the values are constant.
pub(super) struct Centred<'a> {
    x: Expr<'a>,
    /// The rounded means, and half of what that rounding has lost.
    mean: [Expr<'a>; 2],
}

impl<'a> Centred<'a> {
    /// `mean_of` averages along the axes, and `first` is one of the values that each mean takes in.
    pub fn new(x: Expr<'a>, first: Expr<'a>, mean_of: impl Fn(Expr<'a>) -> Expr<'a>) -> Self {
        // The mean is taken around that value, as the differences from a nearby float are exact.
        let half_gap = mean_of(half_difference(&x, &first));
        let rounded = (&first * 0.5 + &half_gap).detach() * 2;
        let half_rest = half_difference(&first, &rounded) + half_gap;
        Centred { x, mean: [rounded, half_rest] }
    }

    /// With extent 1 on the axes.
    pub fn mean(&self) -> Expr<'a> {
        &self.mean[0] + &self.mean[1] * 2
    }

    /// `(x - mean) / 2`. Each call makes new nodes, so that each reader computes them and none are stored.
    pub fn half_deviations(&self) -> Expr<'a> {
        half_difference(&self.x, &self.mean[0]) - &self.mean[1]
    }
}

/// The first element along the axes, with no gradient. It is 0 if there are no elements.
pub(super) fn first_along<'a>(x: &Expr<'a>, axes: AxisSet) -> Result<Expr<'a>> {
    if x.extents()?.contains(&0) {
        return Ok(x.clone().detach().reduced(Reducer::Sum, axes));
    }
    axes.iter().try_fold(x.clone().detach(), |x, axis| x.picked(axis, 0, 1, 1))
}

/// A whole difference of finite floats may overflow, but half of it cannot.
fn half_difference<'a>(x: &Expr<'a>, y: &Expr<'a>) -> Expr<'a> {
    x * 0.5 - y * 0.5
}

fn norm(x: Expr, axes: Axes, p: f64) -> Result<Expr> {
    ensure!(!p.is_nan(), Argument, "p is NaN, but must be a number");
    let x = x.fixed();
    let (dtype, (set, result)) = (x.own_dtype(), axes.reducing(&x.extents()?)?);
    let is_empty = set.count_in(&x.0.shape) == 0;
    dtype.require_float("the operand")?;
    Ok(match p {
        0.0 => x.count_nonzero(axes).cast(dtype),
        1.0 => x.abs().sum(axes),
        2.0 => Expr::call(SumSquares { divisor: 1.0, takes_root: true, axes: set }, [x])
            .reshape(result),
        _ if is_empty && p > 0.0 => x.sum(axes),
        f64::INFINITY => x.abs().max(axes),
        f64::NEG_INFINITY => x.abs().min(axes),
        _ if is_empty => x.sum(axes).recip(),
        _ => {
            // In the unit of the element that has the greatest power, no power overflows and their sum is 1 or more.
            let (sizes, all) = (x.clone().detach().abs(), keepdims(axes.clone()));
            let leading = if p > 0.0 { sizes.max(all) } else { sizes.min(all) };
            let unit = (leading.clone().is_finite() & leading.clone().gt(0)).select(leading, 1);
            let total = flat_at_zero(x.abs() / &unit).pow(p).sum(axes);
            flat_at_zero(total).pow(p.recip()) * unit.reshape(result)
        }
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
