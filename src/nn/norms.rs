//! Normalisation layers with a learned scale: `LayerNorm`, `RmsNorm`, `GroupNorm` and `BatchNorm`.

use super::{
    Name, Parameters,
    checks::{in_layer, per_channel, require_width},
};
use crate::{Blob, DType, Expr, Result, base::ensure, parameters};

/// Layer normalisation over the last axis, like PyTorch's `nn.LayerNorm`. It applies [`Expr::layer_norm`], then a
/// learned scale and shift for each feature.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut norm = LayerNorm::new(2)?;
/// norm.eps = 0.0;
/// assert_eq!(norm.forward(&[1.0f32, 5.0]).eval()?.to_vec::<f32>()?, [-1.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale, of shape `(width,)`.
    pub weight: Blob,
    /// The shift, of shape `(width,)`.
    pub bias: Option<Blob>,
    /// Added to the variance, for numerical stability.
    pub eps: f64,
}
parameters!(LayerNorm { weight, bias, .. });

impl LayerNorm {
    /// Creates a layer with a weight of ones, a bias of zeros, and an `eps` of 10⁻⁵.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(LayerNorm::new(4)?.weight.sum(..).item()?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(width: usize) -> Result<LayerNorm> {
        let (weight, bias) = (Blob::full([width], 1.0f32)?, Blob::zeros([width], DType::F32)?);
        Ok(LayerNorm { weight, bias: Some(bias), eps: 1e-5 })
    }

    /// Normalises `x` along its last axis.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(LayerNorm::new(2)?.forward(&[3.0f32, 3.0]).eval()?.to_vec::<f32>()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("LayerNorm::forward", &self.weight, [x.into()], |[x]| {
            require_width(&x, self.weight.len())?;
            in_weight_dtype(&self.weight, x, |x| {
                Ok(self.bias.iter().fold(x.layer_norm(self.eps) * &self.weight, |y, bias| y + bias))
            })
        })
    }
}

/// Root mean square normalisation over the last axis, like PyTorch's `nn.RMSNorm`. It applies [`Expr::rms_norm`], then
/// a learned scale for each feature.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut norm = RmsNorm::new(2)?;
/// norm.eps = 7.0;
/// assert_eq!(norm.forward(&[3.0f32, -3.0]).eval()?.to_vec::<f32>()?, [0.75, -0.75]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale, of shape `(width,)`.
    pub weight: Blob,
    /// Added to the mean square, for numerical stability.
    pub eps: f64,
}
parameters!(RmsNorm { weight, .. });

impl RmsNorm {
    /// Creates a layer with a weight of ones, and an `eps` of `f32::EPSILON`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(RmsNorm::new(4)?.weight.sum(..).item()?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(width: usize) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: Blob::full([width], 1.0f32)?, eps: f32::EPSILON.into() })
    }

    /// Normalises `x` along its last axis.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(RmsNorm::new(2)?.forward(&[0.0f32, 0.0]).eval()?.to_vec::<f32>()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("RmsNorm::forward", &self.weight, [x.into()], |[x]| {
            require_width(&x, self.weight.len())?;
            in_weight_dtype(&self.weight, x, |x| Ok(x.rms_norm(self.eps) * &self.weight))
        })
    }
}

/// Group normalisation, like PyTorch's `nn.GroupNorm`. It applies [`Expr::group_norm`], then a learned scale and shift
/// for each channel.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (norm, x) = (GroupNorm::new(2, 6)?, Blob::zeros([4, 6, 5, 5], DType::F32)?);
/// assert_eq!(norm.forward(&x).shape()?, [4, 6, 5, 5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The scale, of shape `(channels,)`.
    pub weight: Blob,
    /// The shift, of shape `(channels,)`.
    pub bias: Blob,
    /// The number of groups, which must divide the number of channels.
    pub groups: usize,
    /// Added to the variance, for numerical stability.
    pub eps: f64,
}
parameters!(GroupNorm { weight, bias, .. });

impl GroupNorm {
    /// Creates a layer with a weight of ones, a bias of zeros, and an `eps` of 10⁻⁵.
    ///
    /// ```
    /// # use blobmath::nn::*;
    /// assert!(GroupNorm::new(4, 6).is_err());
    /// ```
    pub fn new(groups: usize, channels: usize) -> Result<GroupNorm> {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        ensure!(
            divides,
            Shape,
            "GroupNorm::new: {groups} groups do not divide {channels} channels"
        );
        let (weight, bias) =
            (Blob::full([channels], 1.0f32)?, Blob::zeros([channels], DType::F32)?);
        Ok(GroupNorm { weight, bias, groups, eps: 1e-5 })
    }

    /// Normalises `x`, which has the shape `(n, channels, ..)`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(GroupNorm::new(1, 2)?.forward(Blob::full([1, 2], 3f32)?).sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("GroupNorm::forward", &self.weight, [x.into()], |[x]| {
            in_weight_dtype(&self.weight, x, |x| {
                scaled(x.group_norm(self.groups, self.eps), [self.weight.expr(), self.bias.expr()])
            })
        })
    }
}

fn scaled<'a>(x: Expr<'a>, [weight, bias]: [Expr<'a>; 2]) -> Result<Expr<'a>> {
    let shape = x.shape()?;
    Ok(x * per_channel(weight, &shape)? + per_channel(bias, &shape)?)
}

/// Batch normalisation, like PyTorch's `nn.BatchNorm1d`, `nn.BatchNorm2d` and `nn.BatchNorm3d`.
///
/// In training mode it applies [`Expr::batch_norm`], then a learned scale and shift for each channel. In evaluation
/// mode it uses the running statistics instead of the batch's, and is fused into the kernel of a preceding convolution.
///
/// Unlike in PyTorch, a forward pass does not change the running statistics. The [`Optimizer`](crate::optim::Optimizer)
/// stores their new values with each update.
///
/// ```
/// # use blobmath::{nn::*, optim::Optimizer, *};
/// let (mut norm, x) = (BatchNorm::new(1)?, Blob::from_vec([2, 1], vec![9.0f32, 11.0])?);
/// Optimizer::sgd(&norm, 0.1)?.step(&mut norm, |norm| norm.forward(&x).sum(..))?;
/// assert_eq!(norm.running_mean.item()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// The scale, of shape `(channels,)`.
    pub weight: Blob,
    /// The shift, of shape `(channels,)`.
    pub bias: Blob,
    /// The running average of the batch means, of shape `(channels,)`.
    pub running_mean: Blob,
    /// The running average of the unbiased batch variances, of shape `(channels,)`.
    pub running_var: Blob,
    /// The number of batches that the running statistics have seen, as an `i64` of rank 0.
    pub num_batches_tracked: Blob,
    /// Added to the variance, for numerical stability.
    pub eps: f64,
    /// The weight of each new batch in the running statistics, from 0 to 1.
    pub momentum: f64,
    is_training: bool,
}

impl BatchNorm {
    /// Creates a layer in training mode, with an `eps` of 10⁻⁵ and a `momentum` of 0.1. The weight and the running
    /// variance start as ones, and the bias and the running mean as zeros.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(BatchNorm::new(4)?.running_var.sum(..).item()?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(channels: usize) -> Result<BatchNorm> {
        let all = |value: f32| Blob::full([channels], value);
        Ok(BatchNorm {
            weight: all(1.0)?,
            bias: all(0.0)?,
            running_mean: all(0.0)?,
            running_var: all(1.0)?,
            num_batches_tracked: Blob::zeros([], DType::I64)?,
            eps: 1e-5,
            momentum: 0.1,
            is_training: true,
        })
    }

    /// Normalises `x`, which has the shape `(n, channels, ..)`. In training mode, each channel needs more than one
    /// value.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (mut norm, x) = (BatchNorm::new(1)?, Blob::full([1, 1], 3f32)?);
    /// assert!(norm.forward(&x).eval().is_err());
    /// norm.set_training(false);
    /// assert!((norm.forward(&x).item()? - 3.0).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("BatchNorm::forward", &self.weight, [x.into()], |[x]| {
            in_weight_dtype(&self.weight, x, |x| {
                let momentum = self.momentum;
                ensure!(
                    (0.0..=1.0).contains(&momentum),
                    Argument,
                    "the momentum is {momentum}, but must be from 0 to 1"
                );
                if !self.is_training {
                    return self.by_running_statistics(x);
                }
                let shape = x.shape()?;
                let affine = [
                    per_channel(self.weight.expr(), &shape)?,
                    per_channel(self.bias.expr(), &shape)?,
                ];
                let [y, mean, variance] = x.batch_norm_scaled(self.eps, Some(affine));
                y.shape()?;
                let count = (shape[0] * shape[2..].iter().product::<usize>()) as f64;
                ensure!(
                    count > 1.0,
                    Shape,
                    "x is {shape}, but training needs more than one value for each channel: see `set_training`"
                );
                Ok(y.tracking(&self.running_mean, 1.0 - momentum, mean.flatten(0) * momentum)
                    .tracking(
                        &self.running_var,
                        1.0 - momentum,
                        variance.flatten(0) * (momentum * count / (count - 1.0)),
                    )
                    .tracking(&self.num_batches_tracked, 1.0, 1))
            })
        })
    }

    fn by_running_statistics<'a>(&'a self, x: Expr<'a>) -> Result<Expr<'a>> {
        let (shape, dtype, eps) = (x.shape()?, x.dtype()?, self.eps);
        let own = self.weight.dtype();
        ensure!(dtype == own, DType, "x is {dtype}, but the weight is {own}: use `cast`");
        ensure!(
            eps >= 0.0 && eps.is_finite(),
            Argument,
            "eps is {eps}, but must be finite and not negative"
        );
        // The statistics may be beyond the range and the precision of a 16-bit dtype.
        let cast = |it: Expr<'a>, to: DType| {
            if it.dtype().is_ok_and(|it| it == to) { it } else { it.cast(to) }
        };
        let [x, weight, bias, mean, variance] = [
            x,
            self.weight.expr(),
            self.bias.expr(),
            self.running_mean.detach(),
            self.running_var.detach(),
        ]
        .map(|it| cast(it, dtype.compute()));
        // Subtract the mean first. If it were folded into the bias, a large mean would round the bias away.
        let centred = x - per_channel(mean, &shape)?;
        Ok(cast(scaled(centred, [weight * (variance + eps).rsqrt(), bias])?, dtype))
    }
}

macro_rules! visit_batch_norm {
    ($norm:ident, $name:ident, $see:ident) => {{
        let BatchNorm { weight, bias, running_mean, running_var, num_batches_tracked, .. } = $norm;
        let all = [
            ("weight", weight, false),
            ("bias", bias, false),
            ("running_mean", running_mean, true),
            ("running_var", running_var, true),
            ("num_batches_tracked", num_batches_tracked, true),
        ];
        for (part, blob, is_statistic) in all {
            $see(&if is_statistic { $name.then_statistic(&part) } else { $name.then(&part) }, blob);
        }
    }};
}

impl Parameters for BatchNorm {
    fn visit<'s>(&'s self, name: &Name, see: &mut dyn FnMut(&Name, &'s Blob)) {
        visit_batch_norm!(self, name, see)
    }

    fn visit_mut<'s>(&'s mut self, name: &Name, see: &mut dyn FnMut(&Name, &'s mut Blob)) {
        visit_batch_norm!(self, name, see)
    }

    fn set_training(&mut self, is_training: bool) {
        self.is_training = is_training;
    }
}

/// Applies `norm`, whose scale is `weight`. If the weight is `f32` and `x` has a 16-bit dtype, the norm is computed in
/// `f32` and the result has the dtype of `x`.
fn in_weight_dtype<'a>(
    weight: &Blob,
    x: Expr<'a>,
    norm: impl FnOnce(Expr<'a>) -> Result<Expr<'a>>,
) -> Result<Expr<'a>> {
    match x.dtype()? {
        dtype if dtype != weight.dtype() && dtype.compute() == weight.dtype() => {
            Ok(norm(x.cast(weight.dtype()))?.cast_unrounded(dtype))
        }
        _ => norm(x),
    }
}
