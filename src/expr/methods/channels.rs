//! Batch norm and group norm. Both are built from reductions and element-wise passes, so an image keeps its memory
//! layout.

use super::statistics::{Centred, first_along};
use crate::{
    base::{AxisSet, Reducer, Result, ensure},
    context::current,
    expr::{Expr, compose, op::SumSquares},
};

/// Normalisation of floats of shape `(n, channels, ..)`, using the biased variance.
impl<'a> Expr<'a> {
    /// Normalises each channel over the whole batch: `(x - mean) / sqrt(variance + eps)`. It is `F.batch_norm` in
    /// training mode, without a weight or a bias. The [`BatchNorm`](crate::nn::BatchNorm) layer also keeps running
    /// statistics.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([2, 1], vec![1.0, 5.0])?;
    /// assert_eq!(x.batch_norm(0.0).eval()?.to_vec::<f64>()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn batch_norm(self, eps: f64) -> Self {
        compose("batch_norm", [self], |[x]| standardised(x, None, eps, None).map(|[y, ..]| y))
    }

    /// Returns the result of [`Expr::batch_norm`], followed by the mean and the variance that it used. Both statistics
    /// have shape `(1, channels, 1..)` and the compute dtype.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([2, 1], vec![1.0, 5.0])?;
    /// let [_, mean, variance] = x.expr().batch_norm_with_statistics(0.0);
    /// assert_eq!([mean.item()?, variance.item()?], [3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn batch_norm_with_statistics(self, eps: f64) -> [Self; 3] {
        self.batch_norm_scaled(eps, None)
    }

    /// Like [`Expr::batch_norm_with_statistics`], but also applies `affine`: a weight and a bias that broadcast over
    /// the result. Their gradients are the same two sums that the gradient of `self` needs, so computing all three
    /// together saves two passes over the images.
    #[track_caller]
    pub(crate) fn batch_norm_scaled(self, eps: f64, affine: Option<[Self; 2]>) -> [Self; 3] {
        current::operation("batch_norm", || standardised(self, None, eps, affine)).unwrap_or_else(
            |error| {
                let failed = Expr::failed(error);
                [failed.clone(), failed.clone(), failed]
            },
        )
    }

    /// Normalises each group of consecutive channels within each image. It is `F.group_norm` without a weight or a
    /// bias, and uses the formula of [`Expr::batch_norm`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([1, 4], vec![1.0, 5.0, 9.0, 7.0])?;
    /// assert_eq!(x.group_norm(2, 0.0).eval()?.to_vec::<f64>()?, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn group_norm(self, groups: usize, eps: f64) -> Self {
        compose("group_norm", [self], |[x]| {
            standardised(x, Some(groups), eps, None).map(|[y, ..]| y)
        })
    }
}

/// Computes group norm if `groups` is given, and batch norm otherwise. Also returns the mean and the variance, in the
/// compute dtype.
fn standardised<'a>(
    x: Expr<'a>,
    groups: Option<usize>,
    eps: f64,
    affine: Option<[Expr<'a>; 2]>,
) -> Result<[Expr<'a>; 3]> {
    let (shape, dtype) = (x.extents()?, x.own_dtype());
    dtype.require_float("x")?;
    ensure!(shape.len() >= 2, Shape, "x is {shape}, but must be (n, channels, ..)");
    ensure!(
        eps >= 0.0 && eps.is_finite(),
        Argument,
        "eps is {eps}, but must be finite and not negative"
    );
    let (n, channels) = (shape[0], shape[1]);
    if let Some(groups) = groups {
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Shape,
            "{groups} groups do not divide {channels} channels"
        );
    }
    // Each statistic is taken for each channel first, and then over the channels of a group.
    let axes = AxisSet::of((0..shape.len()).filter(|&it| it > 1 || it == 0 && groups.is_none()));
    let over_group = |of_channels: Expr<'a>, join: &dyn Fn(Expr<'a>, AxisSet) -> Expr<'a>| {
        let Some(groups) = groups else { return of_channels };
        let grouped = [n, groups, channels / groups];
        join(of_channels.reshape(grouped), AxisSet::of([2]))
            .broadcast(grouped)
            .reshape(axes.collapse(&shape))
    };
    let statistic = |values: Expr<'a>, along: &dyn Fn(Expr<'a>, AxisSet) -> Expr<'a>| {
        over_group(if axes.iter().next().is_some() { along(values, axes) } else { values }, along)
    };
    let first = |values: Expr<'a>, axes| first_along(&values, axes).unwrap_or_else(Expr::from);
    let mean = |values| statistic(values, &|it, axes| it.reduced(Reducer::Mean, axes));
    let root_mean_square = |values: Expr<'a>, axes: AxisSet| {
        let divisor = axes.count_in(&values.0.shape) as f64;
        Expr::call(SumSquares { divisor, takes_root: true, axes }, [values])
    };

    let x = x.fixed();
    let centred = Centred::new(x.clone(), statistic(x.clone(), &first), mean);
    let half_std = over_group(root_mean_square(centred.half_deviations(), axes), &root_mean_square);
    let scale = half_std.clone().hypot(eps.sqrt() / 2.0).recip();
    // Each call builds new nodes, so that every reader recomputes the normalised values and they are never stored.
    let normal = || centred.half_deviations() * &scale;
    let input_grad = |dy: &Expr<'a>, [mean, along]: [Expr<'a>; 2], factor: Expr<'a>| {
        (dy - mean - normal().mul_or_zero(along)).mul_or_zero(factor)
    };
    let y = match affine {
        None => normal().with_grad([&x], |dy| {
            [input_grad(
                &dy,
                [mean(dy.clone()), mean(dy.clone().mul_or_zero(normal()))],
                &scale * 0.5,
            )]
        }),
        Some([weight, bias]) => {
            (normal() * &weight + &bias).with_grad([&x, &bias, &weight], |dy| {
                let sums = [dy.clone(), dy.clone().mul_or_zero(normal())]
                    .map(|it| it.reduced(Reducer::Sum, axes));
                let [of_bias, of_weight] = sums.clone().map(|sum| sum.reshape(&weight.0.shape));
                [
                    input_grad(
                        &dy,
                        sums.map(|sum| sum / axes.count_in(&shape)),
                        &scale * 0.5 * &weight,
                    ),
                    of_bias,
                    of_weight,
                ]
            })
        }
    };
    let [mean, variance] =
        [centred.mean(), (half_std * 2).square()].map(|it| it.cast(dtype.compute()));
    Ok([y, mean, variance])
}
