//! The basic layers: `Linear`, `Embedding` and `Dropout`.

use super::{
    Name, Parameters,
    checks::{in_layer, require_width, shape_of, widened},
    prepare::packable,
};
use crate::{
    Blob, DType, Expr, Result, Shape, assign, base::ensure, compose, current, sample_bernoulli,
};

/// A fully connected layer, like PyTorch's `nn.Linear`. It computes `x weightᵀ + bias` along the last axis.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (layer, x) = (Linear::new(4, 3)?, Blob::zeros([2, 5, 4], DType::F32)?);
/// assert_eq!(layer.forward(&x).shape()?.dims()?, [2, 5, 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// The weight, of shape `(outputs, inputs)`.
    pub weight: Blob,
    /// The bias, of shape `(outputs,)`.
    pub bias: Option<Blob>,
}
packable!(Linear { weight, bias });

impl Linear {
    /// Creates a layer whose weight and bias are sampled uniformly within `±1 / sqrt(inputs)`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(Linear::new(100, 8)?.weight.abs().max(..).item()? <= 0.1001);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = uniform([outputs, inputs], inputs)?;
        Ok(Linear { weight, bias: Some(uniform([outputs], inputs)?) })
    }

    /// Like [`Linear::new`], but without a bias (`bias=False` in PyTorch).
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(Linear::without_bias(4, 3)?.bias.is_none());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn without_bias(inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear { weight: uniform([outputs, inputs], inputs)?, bias: None })
    }

    /// Creates a layer from a weight of shape `(outputs, inputs)` and an optional bias of shape `(outputs,)`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let doubling = Linear::from_weights(Blob::full([1, 1], 2.0)?, None)?;
    /// assert_eq!(doubling.forward(&[3.0]).item()?, 6.0);
    /// assert!(Linear::from_weights(doubling.weight, Some(Blob::full([2], 1.0)?)).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_weights(weight: Blob, bias: Option<Blob>) -> Result<Linear> {
        let (shape, added) = (weight.shape(), bias.as_ref().map(Blob::shape));
        ensure!(
            shape.len() == 2,
            Shape,
            "Linear::from_weights: the weight is {shape}, but must be a matrix"
        );
        if let Some(added) = added {
            let outputs = shape[0];
            ensure!(
                added == [outputs],
                Shape,
                "Linear::from_weights: the bias is {added}, but must be ({outputs},)"
            );
        }
        Ok(Linear { weight, bias })
    }

    /// Applies the layer to `x` of shape `(.., inputs)`, which gives `(.., outputs)`. Element-wise operations on the
    /// result are fused into the same kernel. A layer with 16-bit weights also accepts an `f32` input, with no need to
    /// convert the weights.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(Linear::new(2, 3)?.forward(&[1.0f32, 2.0]).relu().eval()?.len(), 3);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("Linear::forward", &self.weight, [x.into()], |[x]| {
            let [_, inputs] = self.weight.shape().dims()?;
            require_width(&x, inputs)?;
            let dtype = x.dtype()?;
            let y = x.matmul(widened(&self.weight, dtype).t());
            Ok(self.bias.iter().fold(y, |y, bias| y + widened(bias, dtype)))
        })
    }
}

pub(super) fn uniform(shape: impl Into<Shape>, inputs: usize) -> Result<Blob> {
    let bound = if inputs > 0 { (inputs as f64).sqrt().recip() } else { 0.0 };
    Blob::uniform_later(shape.into(), bound)
}

/// A lookup table with one row for each id, like PyTorch's `nn.Embedding`.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (table, ids) = (Embedding::new(100, 8)?, Blob::zeros([2, 5], DType::U32)?);
/// assert_eq!(table.forward(&ids).shape()?.dims()?, [2, 5, 8]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// The table, of shape `(ids, width)`.
    pub weight: Blob,
    padding: Option<usize>,
}
packable!(Embedding { weight });

impl Embedding {
    /// Creates a table of `ids` rows, sampled from the standard normal distribution.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!((Embedding::new(1000, 16)?.weight.std(.., 0).item()? - 1.0).abs() < 0.05);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(ids: usize, width: usize) -> Result<Embedding> {
        Ok(Embedding { weight: Blob::standard_normal_later([ids, width].into())?, padding: None })
    }

    /// Creates an embedding from a table of shape `(ids, width)`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let table = Embedding::from_weights(Blob::from_vec([2, 1], vec![3.0, 4.0])?)?;
    /// assert_eq!(table.forward(&[1]).item()?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_weights(weight: Blob) -> Result<Embedding> {
        let shape = weight.shape();
        ensure!(
            shape.len() == 2,
            Shape,
            "Embedding::from_weights: the weight is {shape}, but must be a matrix"
        );
        Ok(Embedding { weight, padding: None })
    }

    /// Makes `id` the padding id, like PyTorch's `padding_idx`. Its row is set to zeros, and gets no gradient from
    /// lookups.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let table = Embedding::new(10, 4)?.padding_idx(0)?;
    /// assert_eq!(table.forward(&[0, 0]).sum(..).grad(&table.weight).abs().sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn padding_idx(mut self, id: usize) -> Result<Embedding> {
        current::operation("Embedding::padding_idx", || {
            assign(&mut self.weight.view_mut().index(0, id)?, 0)?;
            Ok(Embedding { padding: Some(id), ..self })
        })
    }

    /// Looks up the row of each id. The result has the shape of `ids` plus a last axis of size `width`. An id outside
    /// the table is an error.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(Embedding::new(3, 2)?.forward(&[3]).eval().is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, ids: impl Into<Expr<'a>>) -> Expr<'a> {
        in_layer("Embedding::forward", &self.weight, [ids.into()], |[ids]| {
            let rows = self.weight.take(0, &ids);
            let Some(padding) = self.padding else { return Ok(rows) };
            Ok(ids.cast(DType::I64).eq(padding).unsqueeze(-1).select(rows.clone().detach(), rows))
        })
    }
}

/// Dropout, like PyTorch's `nn.Dropout`. In training mode it zeroes random elements, and scales the others so that the
/// expected value is unchanged.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let y = Dropout::new(0.5)?.forward(&[1.0; 64]).eval()?.to_vec::<f64>()?;
/// assert!(y.contains(&0.0) && y.iter().all(|y| [0.0, 2.0].contains(y)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dropout {
    probability: f64,
    drops_channels: bool,
    is_training: bool,
}

impl Dropout {
    /// Creates a layer that drops each element with the given `probability`, which must be from 0 to 1.
    ///
    /// ```
    /// # use blobmath::nn::*;
    /// assert!(Dropout::new(1.5).is_err());
    /// ```
    pub fn new(probability: f64) -> Result<Dropout> {
        let is_valid = (0.0..=1.0).contains(&probability);
        ensure!(
            is_valid,
            Argument,
            "the dropout probability is {probability}, but must be from 0 to 1"
        );
        Ok(Dropout { probability, drops_channels: false, is_training: true })
    }

    /// Creates a layer that drops whole channels of an `(n, channels, ..)` input, like PyTorch's `Dropout1d` and
    /// `Dropout2d`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let x = Blob::full([4, 8, 5], 1.0)?;
    /// assert_eq!(Dropout::channels(0.5)?.forward(&x).var(-1, 0).max(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn channels(probability: f64) -> Result<Dropout> {
        Ok(Dropout { drops_channels: true, ..Dropout::new(probability)? })
    }

    /// Returns the current dropout probability, which is 0 outside training mode. You can pass it to
    /// [`Attend::dropout`](crate::Attend::dropout).
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut dropout = Dropout::new(0.1)?;
    /// dropout.set_training(false);
    /// assert_eq!(dropout.probability(), 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn probability(&self) -> f64 {
        if self.is_training { self.probability } else { 0.0 }
    }

    /// Applies dropout to `x`. The mask is sampled during this call, so every evaluation, gradient and recomputation of
    /// the result uses the same mask.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let x = Blob::full([64], 1.0)?;
    /// let y = Dropout::new(0.5)?.forward(&x);
    /// assert_eq!(y.clone().sum(..).grad(&x).eq(y).all(..).item()?, 1.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        compose("Dropout::forward", [x.into()], |[x]| {
            x.dtype()?.require_float("x")?;
            let mut shape = x.shape()?;
            if self.drops_channels {
                ensure!(shape.len() >= 2, Shape, "x is {shape}, but must be (n, channels, ..)");
                shape = shape_of(
                    shape
                        .iter()
                        .enumerate()
                        .map(|(axis, &extent)| if axis < 2 { extent } else { 1 }),
                );
            }
            if self.probability() == 0.0 {
                return Ok(x);
            }
            let (kept, mut mask) = (1.0 - self.probability, Blob::empty(shape, DType::Bool)?);
            sample_bernoulli(kept, &mut mask)?;
            Ok(Expr::from(mask).select(x * if kept > 0.0 { kept.recip() } else { 0.0 }, 0))
        })
    }
}

impl Parameters for Dropout {
    fn visit<'s>(&'s self, _: &Name, _: &mut dyn FnMut(&Name, &'s Blob)) {}

    fn visit_mut<'s>(&'s mut self, _: &Name, _: &mut dyn FnMut(&Name, &'s mut Blob)) {}

    fn set_training(&mut self, is_training: bool) {
        self.is_training = is_training;
    }
}
