use super::{DType, Result, Scalar, Shape, ensure};

/// How a reduction combines its elements. NaN propagates through all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reducer {
    /// 0 for no elements. Integers and bools give `i64`, or `u64` if unsigned.
    Sum,
    /// Floats only. NaN for no elements.
    Mean,
    /// 1 for no elements. Its dtype is that of `Sum`.
    Prod,
    /// The greatest element. There must be one.
    Max,
    /// The least element. There must be one.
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

/// What becomes of an index or label outside `0..n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bounds {
    /// It is an `Index` error. Negative ones are too.
    Check,
    /// It moves to the nearer end.
    Clip,
    /// It wraps around, so that -1 is `n - 1`.
    Wrap,
}

impl Bounds {
    /// The position in `0..n` that `index` selects, if it selects one.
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

/// The direction of a sort. Both are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Least first, NaN last.
    Ascending,
    /// NaN first, then greatest first.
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
    /// Rows with this label add nothing to the loss, and their gradient is zero.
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

    /// The target becomes `1 - alpha` at the label and `alpha / (K - 1)` elsewhere.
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

    /// For labels outside `0..K`; [`Bounds::Check`] by default.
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

/// Where [`searchsorted`](crate::Expr::searchsorted) puts a value among those that equal it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before them.
    Left,
    /// After them.
    Right,
}

/// How [`interpolate`](crate::Expr::interpolate) and [`grid_sample`](crate::Expr::grid_sample) find the values between elements.
/// These are PyTorch's modes. The nearest ones take any dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// Element `i` of `m` is element `floor(i n / m)` of `n`.
    Nearest,
    /// Linear along each axis, with the outer edges of both images in line. It is also PyTorch's `linear` and `trilinear`.
    Bilinear,
    /// As `Bilinear`, with the centres of their corner elements in line: `align_corners`.
    BilinearCorners,
    /// The element whose centre is nearest: `nearest-exact`.
    NearestExact,
    /// As `NearestExact`, with `align_corners`.
    NearestCorners,
    /// Cubic along each axis, from four neighbours. Its values may leave the range of the input.
    Bicubic,
    /// As `Bicubic`, with `align_corners`.
    BicubicCorners,
    /// As `Bilinear`, but shrinking widens the filter so that no element is skipped: `antialias`. Pillow resizes so.
    BilinearAntialias,
    /// As `Bicubic`, with `antialias` and Pillow's cubic.
    BicubicAntialias,
}

impl Resize {
    /// How many neighbours along each axis a value is made of, unless the filter is widened.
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

/// What a scatter does with an element and the value that it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// The value replaces the element.
    Replace,
    /// The value is added, in the compute dtype and with one rounding.
    Add,
    /// The greater stays. NaN propagates.
    Max,
}
