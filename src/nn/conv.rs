//! The convolution layer.

use super::{
    Name,
    checks::{in_layer, per_channel, shape_of},
    layers::uniform,
    prepare::packable,
};
use crate::{Blob, Expr, Result, Shape, Slide, base::ensure, current};

/// A convolution layer, like PyTorch's `nn.Conv1d` to `nn.Conv3d` and their transposed variants. It applies
/// [`Expr::conv`] or [`Expr::conv_transpose`], then adds a bias to each output channel.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (layer, x) = (Conv::new(3, 8, [3, 3], Slide::new().padding(1))?, Blob::zeros([2, 3, 5, 5], DType::F32)?);
/// assert_eq!(layer.forward(&x).relu().shape()?, [2, 8, 5, 5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Conv {
    /// The weight, of shape `(outputs, channels / groups, ..)`, or `(channels, outputs / groups, ..)` for a transposed
    /// convolution.
    pub weight: Blob,
    /// The bias, of shape `(outputs,)`.
    pub bias: Option<Blob>,
    slide: Slide,
    is_transposed: bool,
}
packable!(Conv { weight, bias } if |it: &Conv| !it.is_transposed && it.slide.group_count() == 1 && it.weight.shape().len() < 5);

impl Conv {
    /// Creates a convolution from `channels` input channels to `outputs` output channels. `size` is the kernel size,
    /// for one, two or three axes. The weight and the bias are sampled uniformly within `±1 / sqrt(n)`, where `n` is
    /// the product of the sizes of the weight's axes after the first.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(Conv::new(4, 6, [5], Slide::new().groups(2))?.weight.shape(), [6, 2, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn new(
        channels: usize,
        outputs: usize,
        size: impl Into<Shape>,
        slide: Slide,
    ) -> Result<Conv> {
        current::operation("Conv::new", || Conv::of([channels, outputs], size.into(), slide, false))
    }

    /// Like [`Conv::new`], but creates a transposed convolution, such as PyTorch's `nn.ConvTranspose2d`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let up = Conv::transposed(4, 2, [2, 2], Slide::new().stride(2))?;
    /// assert_eq!(up.forward(Blob::zeros([1, 4, 3, 3], DType::F32)?).shape()?, [1, 2, 6, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn transposed(
        channels: usize,
        outputs: usize,
        size: impl Into<Shape>,
        slide: Slide,
    ) -> Result<Conv> {
        current::operation("Conv::transposed", || {
            Conv::of([channels, outputs], size.into(), slide, true)
        })
    }

    fn of(
        [channels, outputs]: [usize; 2],
        size: Shape,
        slide: Slide,
        is_transposed: bool,
    ) -> Result<Conv> {
        let groups = slide.group_count();
        ensure!(groups > 0, Argument, "the number of groups is 0, but must be 1 or more");
        for (what, count) in [("channels", channels), ("outputs", outputs)] {
            ensure!(
                count.is_multiple_of(groups),
                Shape,
                "{groups} groups do not divide {count} {what}"
            );
        }
        ensure!(
            (1..=3).contains(&size.len()),
            Shape,
            "the kernel size is {size}, but must have 1, 2 or 3 axes"
        );
        let [first, second] = if is_transposed { [channels, outputs] } else { [outputs, channels] };
        let shape = shape_of([first, second / groups].into_iter().chain(size.iter().copied()));
        let fan_in = shape[1..].iter().copied().fold(first.min(1), usize::saturating_mul);
        Ok(Conv {
            weight: uniform(shape, fan_in)?,
            bias: Some(uniform([outputs], fan_in)?),
            slide,
            is_transposed,
        })
    }

    /// Removes the bias (`bias=False` in PyTorch). Use it before a normalisation layer that would cancel the bias.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(Conv::new(1, 1, [3], Slide::new())?.without_bias().bias.is_none());
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn without_bias(self) -> Conv {
        Conv { bias: None, ..self }
    }

    /// Applies the layer to `x` of shape `(n, channels, ..)`, which gives `(n, outputs, ..)`. Element-wise operations
    /// on the result are fused into the same kernel.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let x = Blob::zeros([1, 2, 9], DType::F32)?;
    /// assert_eq!(Conv::new(2, 3, [4], Slide::new())?.forward(&x).eval()?.shape(), [1, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("Conv::forward", &self.weight, [x.into()], |[x]| {
            let y = match self.is_transposed {
                true => x.conv_transpose(&self.weight, self.slide),
                false => x.conv(&self.weight, self.slide),
            };
            let Some(bias) = &self.bias else { return Ok(y) };
            Ok(&y + per_channel(bias.expr(), &y.shape()?)?)
        })
    }
}
