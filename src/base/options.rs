//! Option types for reductions, indexing, sorting, losses, resizing and scatters.

use super::{DType, Result, Scalar, Shape, ensure};

/// How a reduction combines its elements. Every reducer propagates NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reducer {
    /// The sum, which is 0 for an empty input. Integers and bools give `i64`, or `u64` if unsigned.
    Sum,
    /// The mean, which is NaN for an empty input. Floats only.
    Mean,
    /// The product, which is 1 for an empty input. The result has the same dtype as for `Sum`.
    Prod,
    /// The largest element. The input must not be empty.
    Max,
    /// The smallest element. The input must not be empty.
    Min,
    /// The `i64` position of the first NaN, or else of the first greatest element.
    ArgMax,
    /// The `i64` position of the first NaN, or else of the first least element.
    ArgMin,
}

impl Reducer {
    pub(crate) fn gives_position(self) -> bool {
        matches!(self, Reducer::ArgMax | Reducer::ArgMin)
    }

    pub(crate) fn needs_an_element(self) -> bool {
        !matches!(self, Reducer::Sum | Reducer::Mean | Reducer::Prod)
    }

    pub(crate) fn result_dtype(self, input: DType) -> DType {
        match self {
            Reducer::ArgMax | Reducer::ArgMin => DType::I64,
            Reducer::Sum | Reducer::Prod => input.widest(),
            _ => input,
        }
    }
}

/// How to handle an index or label outside `0..n`, like the `mode` of `numpy.take`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bounds {
    /// Return an `Index` error. A negative index is an error too.
    Check,
    /// Clamp the index to `0..n`.
    Clip,
    /// Wrap the index around, so that -1 means `n - 1`.
    Wrap,
}

impl Bounds {
    /// Returns the position in `0..n` that `index` selects, or `None` if the index is invalid.
    ///
    /// ```
    /// # use blobmath::{Bounds, kernels::Scalar};
    /// assert_eq!(Bounds::Wrap.resolve(Scalar::Int(-1), 3), Some(2));
    /// assert_eq!(Bounds::Clip.resolve(Scalar::Float(0.5), 3), None);
    /// ```
    #[inline(always)]
    pub fn resolve(self, index: Scalar, n: usize) -> Option<usize> {
        match index {
            Scalar::Int(at @ 0..) if (at as u64) < n as u64 => Some(at as usize),
            Scalar::UInt(at) if at < n as u64 => Some(at as usize),
            _ => self.resolve_any(index, n),
        }
    }

    fn resolve_any(self, index: Scalar, n: usize) -> Option<usize> {
        let last = n.checked_sub(1)?;
        let whole = match (index.to_whole(), index.to_f64()) {
            (Some(whole), _) => whole,
            (None, huge) if huge.fract() == 0.0 && self == Bounds::Wrap => {
                (huge % n as f64) as i128
            }
            (None, huge) if huge.fract() == 0.0 => huge as i128,
            (None, _) => return None,
        };
        match self {
            _ if (0..=last as i128).contains(&whole) => Some(whole as usize),
            Bounds::Check => None,
            Bounds::Clip => Some(if whole < 0 { 0 } else { last }),
            Bounds::Wrap => Some(whole.rem_euclid(n as i128) as usize),
        }
    }
}

/// The direction of a sort. Sorting is stable in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Smallest first, with NaN last.
    Ascending,
    /// NaN first, then largest first.
    Descending,
}

/// The options of [`cross_entropy`](crate::cross_entropy) and [`softmax_grad`](crate::softmax_grad).
///
/// ```
/// # use blobmath::Loss;
/// let options = Loss::default().ignore_label(-100).smoothing(0.1);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub(crate) ignored: Option<i64>,
    pub(crate) smoothing: f64,
    pub(crate) bounds: Bounds,
}

impl Default for Loss {
    fn default() -> Self {
        Loss { ignored: None, smoothing: 0.0, bounds: Bounds::Check }
    }
}

impl Loss {
    /// Sets a label to ignore, like PyTorch's `ignore_index`. Rows with this label add nothing to the loss, and their
    /// gradient is zero.
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([1, 2], DType::F32)?;
    /// let loss = cross_entropy_loss(Loss::default().ignore_label(-100), logits, [-100])?;
    /// assert_eq!(loss.item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn ignore_label(self, label: i64) -> Self {
        Loss { ignored: Some(label), ..self }
    }

    /// Sets label smoothing: with `K` classes, the target is `1 - alpha` at the label and `alpha / (K - 1)` elsewhere.
    /// PyTorch's `label_smoothing` differs, because it spreads `alpha` over all `K` classes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (probs, mut grad) = (Blob::full([1, 2], 0.5)?, [0.0; 2]);
    /// softmax_grad(Loss::default().smoothing(0.25), probs, [0], &mut grad)?;
    /// assert_eq!(grad, [-0.25, 0.25]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn smoothing(self, alpha: f64) -> Self {
        Loss { smoothing: alpha, ..self }
    }

    /// Sets how labels outside `0..K` are handled. The default is [`Bounds::Check`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let logits = Blob::zeros([1, 2], DType::F32)?;
    /// assert!(cross_entropy_loss(Loss::default(), &logits, [7]).is_err());
    /// assert!(cross_entropy_loss(Loss::default().bounds(Bounds::Clip), &logits, [7]).is_ok());
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn bounds(self, bounds: Bounds) -> Self {
        Loss { bounds, ..self }
    }

    #[inline(always)]
    pub(crate) fn ignores(&self, label: Scalar) -> bool {
        self.ignored.is_some_and(|ignored| label.to_whole() == Some(ignored.into()))
    }

    /// Checks these options and the shape of the labels against the scores, and returns the shape
    /// that the labels take.
    pub(crate) fn label_shape(
        &self,
        (name, scores): (&str, &Shape),
        labels: &Shape,
    ) -> Result<Shape> {
        ensure!(
            scores.len() >= 2,
            Shape,
            "{name} is {scores}, but must have its classes on axis 1"
        );
        self.check_smoothing(scores[1])?;
        let shape = scores.without_axis(1);
        ensure!(
            labels.agrees_with(&shape),
            Shape,
            "{name} is {scores} and labels is {labels}, but labels must be {shape}"
        );
        Ok(shape)
    }

    fn check_smoothing(&self, classes: usize) -> Result<()> {
        let alpha = self.smoothing;
        ensure!(
            (0.0..=1.0).contains(&alpha),
            Argument,
            "smoothing is {alpha}, but must be in [0, 1]"
        );
        ensure!(
            alpha == 0.0 || classes != 1,
            Argument,
            "smoothing is {alpha}, but there is only one class"
        );
        Ok(())
    }
}

/// Where [`searchsorted`](crate::Expr::searchsorted) inserts a value that equals existing elements, like NumPy's
/// `side`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before the equal elements.
    Left,
    /// After the equal elements.
    Right,
}

/// The interpolation mode of [`interpolate`](crate::Expr::interpolate) and [`grid_sample`](crate::Expr::grid_sample).
/// These are PyTorch's modes. The nearest-neighbour modes accept any dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// PyTorch's `nearest`: when resizing from `n` to `m` elements, output `i` is input `floor(i * n / m)`.
    Nearest,
    /// Linear along each axis, with the outer edges of the input and the output aligned. This also covers PyTorch's
    /// `linear` and `trilinear`.
    Bilinear,
    /// Like `Bilinear`, but aligns the centres of the corner elements, as `align_corners=True` does.
    BilinearCorners,
    /// PyTorch's `nearest-exact`: takes the element whose centre is nearest.
    NearestExact,
    /// Like `NearestExact`, with `align_corners=True`.
    NearestCorners,
    /// Cubic along each axis, from four neighbours. Its values may leave the range of the input.
    Bicubic,
    /// Like `Bicubic`, with `align_corners=True`.
    BicubicCorners,
    /// Like `Bilinear`, with `antialias=True`: downscaling widens the filter so that no element is skipped. Pillow
    /// resizes this way.
    BilinearAntialias,
    /// Like `Bicubic`, with `antialias=True` and Pillow's cubic filter.
    BicubicAntialias,
}

impl Resize {
    /// The number of filter taps along each axis, before any widening for antialiasing.
    pub(crate) fn taps(self) -> usize {
        use Resize::*;
        match self {
            Nearest | NearestExact | NearestCorners => 1,
            Bilinear | BilinearCorners | BilinearAntialias => 2,
            Bicubic | BicubicCorners | BicubicAntialias => 4,
        }
    }

    pub(crate) fn aligns_corners(self) -> bool {
        matches!(self, Resize::NearestCorners | Resize::BilinearCorners | Resize::BicubicCorners)
    }

    pub(crate) fn is_antialiased(self) -> bool {
        matches!(self, Resize::BilinearAntialias | Resize::BicubicAntialias)
    }
}

/// How a scatter combines a value with the destination element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// The value replaces the element.
    Replace,
    /// The value is added, in the compute dtype and with one rounding.
    Add,
    /// The larger of the two is kept. NaN propagates.
    Max,
}
