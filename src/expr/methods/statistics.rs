//! Reductions that are built from other operations: variance, norms, `logsumexp`, `any` and `all`.

use crate::{
    base::{Axes, AxisSet, DType, Reducer, Result, ensure, keepdims},
    expr::{Expr, compose::compose, op::SumSquares},
};

/// Composite reductions. They remove the reduced [`Axes`] from the shape, unless you wrap the axes in [`keepdims`].
impl<'a> Expr<'a> {
    /// Computes the variance of floats along `axes`, as `torch.var` does. The sum of the `n` squared deviations from
    /// the mean is divided by `max(n - correction, 0)`. NumPy's default correction (`ddof`) is 0, and PyTorch's is 1.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0, 6.0]).var(0, 1).eval()?.to_vec::<f64>()?, [7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn var(self, axes: impl Into<Axes>, correction: impl Into<f64>) -> Self {
        let (axes, correction) = (axes.into(), correction.into());
        compose("var", [self], |[x]| var_or_std(x, axes, correction, false))
    }

    /// Computes the standard deviation along `axes`, as `torch.std` does. It is the square root of [`Expr::var`].
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 5.0]).std(0, 0).eval()?.to_vec::<f64>()?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn std(self, axes: impl Into<Axes>, correction: impl Into<f64>) -> Self {
        let (axes, correction) = (axes.into(), correction.into());
        compose("std", [self], |[x]| var_or_std(x, axes, correction, true))
    }

    /// Computes `log(sum(exp(x)))` along `axes` without overflow, as `torch.logsumexp` does. An empty reduction gives
    /// `-inf`.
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

    /// Computes the vector norm `sum(|x|ᵖ)^(1/p)` of floats along `axes`, as `torch.linalg.vector_norm` does. A `p` of
    /// infinity gives the largest `|x|`, `-inf` gives the smallest, and 0 gives the number of nonzero elements.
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

    /// Counts the nonzero elements along `axes`, as `torch.count_nonzero` does. The count is an `i64`.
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

    /// Tests whether any element along `axes` is nonzero, as `torch.any` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[0, 3]).any(0).eval()?.to_vec::<bool>()?, [true]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn any(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("any", [self], |[x]| any_or_all(x.truth(), axes, false))
    }

    /// Tests whether every element along `axes` is nonzero, as `torch.all` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[0, 3]).all(0).eval()?.to_vec::<bool>()?, [false]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn all(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("all", [self], |[x]| any_or_all(x.truth(), axes, true))
    }

    /// Whether each element is nonzero.
    pub(super) fn truth(self) -> Self {
        if self.own_dtype() == DType::Bool { self.fixed() } else { self.ne(0) }
    }
}

/// Returns the same values, but with a gradient of 0 where `x` is 0. A root has an infinite derivative there.
fn flat_at_zero(x: Expr) -> Expr {
    x.clone().eq(0).select(0, x)
}

/// The variance, or the standard deviation if `takes_root` is set.
fn var_or_std<'a>(x: Expr<'a>, axes: Axes, correction: f64, takes_root: bool) -> Result<Expr<'a>> {
    ensure!(correction.is_finite(), Argument, "the correction is {correction}, but must be finite");
    let (x, (set, result)) = (x.clone().fixed(), axes.reducing(&x.extents()?)?);
    x.own_dtype().require_float("the operand")?;
    let divisor = (set.count_in(&x.0.shape) as f64 - correction).max(0.0) / 4.0;
    let (first, mean) = (first_along(&x, set)?, |x: Expr<'a>| x.reduced(Reducer::Mean, set));
    let halves = Centred::new(x, first, mean).half_deviations();
    if divisor == 0.0 {
        // `SumSquares` would mistake the infinity from this division for an overflow, and sum again with scaled values.
        return Ok(halves.norm(axes, 2) / 0);
    }
    Ok(Expr::call(SumSquares { divisor, takes_root, axes: set }, [halves]).reshape(result))
}

/// Floats, together with their means along some axes. The deviations from the means stay accurate however large the
/// means are, and are exactly 0 where the values are constant.
pub(super) struct Centred<'a> {
    x: Expr<'a>,
    /// The means in two parts: the rounded value, and half of its rounding error.
    mean: [Expr<'a>; 2],
}

impl<'a> Centred<'a> {
    /// `mean_of` averages along the axes. For each mean, `first` holds one of the values that it averages.
    pub fn new(x: Expr<'a>, first: Expr<'a>, mean_of: impl Fn(Expr<'a>) -> Expr<'a>) -> Self {
        // Average the differences from `first`, since the difference between two nearby floats is exact.
        let half_gap = mean_of(half_difference(&x, &first));
        let rounded = (&first * 0.5 + &half_gap).detach() * 2;
        let half_rest = half_difference(&first, &rounded) + half_gap;
        Centred { x, mean: [rounded, half_rest] }
    }

    /// The means, with size 1 on the reduced axes.
    pub fn mean(&self) -> Expr<'a> {
        &self.mean[0] + &self.mean[1] * 2
    }

    /// `(x - mean) / 2`. Each call builds new nodes, so that every reader recomputes the deviations and they are never
    /// stored.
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

/// `(x - y) / 2`. The difference of two finite floats can overflow, but half of it cannot.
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
            // Divide by the element whose `p`th power is largest. Then no power overflows, and their sum is at least 1.
            let (sizes, all) = (x.clone().detach().abs(), keepdims(axes.clone()));
            let leading = if p > 0.0 { sizes.max(all) } else { sizes.min(all) };
            let unit = (leading.clone().is_finite() & leading.clone().gt(0)).select(leading, 1);
            let total = flat_at_zero(x.abs() / &unit).pow(p).sum(axes);
            flat_at_zero(total).pow(p.recip()) * unit.reshape(result)
        }
    })
}

fn any_or_all(holds: Expr, axes: Axes, of_all: bool) -> Result<Expr> {
    let (set, result) = axes.reducing(&holds.extents()?)?;
    Ok(match of_all {
        _ if set.count_in(&holds.0.shape) == 0 => Expr::from(of_all).fixed().broadcast(result),
        true => holds.min(axes),
        false => holds.max(axes),
    })
}
