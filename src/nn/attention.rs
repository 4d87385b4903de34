//! Transformer layers: multi-head attention and rotary position embeddings.

use super::{
    Dropout, Linear, Name, Parameters,
    checks::{in_layer, require_width, shape_of, widened},
    prepare::packable,
};
use crate::{Attend, Blob, DType, Expr, Pairs, Result, base::ensure, compose, range};

/// Multi-head attention, like PyTorch's `nn.MultiheadAttention` with `batch_first=True`. It projects an input of shape
/// `(.., positions, width)` to the heads, applies [`Expr::attention`], and projects the result back.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (layer, x) = (MultiheadAttention::new(32, 4)?, Blob::zeros([2, 10, 32], DType::F32)?);
/// assert_eq!(layer.forward(&x, Attend::new().causal()).shape()?, [2, 10, 32]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    /// The query, key and value projections, stacked in that order, of shape `(3 * width, width)`.
    pub in_proj_weight: Blob,
    /// The biases of the three projections, of shape `(3 * width,)`.
    pub in_proj_bias: Option<Blob>,
    /// The output projection, which is applied to the concatenated heads.
    pub out_proj: Linear,
    heads: usize,
    dropout: Dropout,
}
packable!(MultiheadAttention { in_proj_weight, in_proj_bias, out_proj }; dropout);

impl MultiheadAttention {
    /// Creates a layer with `heads` heads, which must divide `width`. `in_proj_weight` is sampled uniformly within
    /// `±sqrt(1.5 / width)`, and the biases are zeros.
    ///
    /// ```
    /// # use blobmath::nn::*;
    /// assert!(MultiheadAttention::new(32, 5).is_err());
    /// ```
    pub fn new(width: usize, heads: usize) -> Result<MultiheadAttention> {
        let divides = width > 0 && heads > 0 && width.is_multiple_of(heads);
        ensure!(
            divides,
            Shape,
            "MultiheadAttention::new: {heads} heads do not divide a width of {width}"
        );
        let (rows, bound) = (width.saturating_mul(3), (1.5 / width as f64).sqrt());
        let in_proj_weight = Blob::uniform_later([rows, width].into(), bound)?;
        let (mut out_proj, in_proj_bias) =
            (Linear::without_bias(width, width)?, Some(Blob::zeros([rows], DType::F32)?));
        out_proj.bias = Some(Blob::zeros([width], DType::F32)?);
        Ok(MultiheadAttention {
            in_proj_weight,
            in_proj_bias,
            out_proj,
            heads,
            dropout: Dropout::new(0.0)?,
        })
    }

    /// In training mode, applies dropout with the given `probability` to the attention weights.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert!(MultiheadAttention::new(32, 4)?.dropout(0.1).is_ok());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn dropout(self, probability: f64) -> Result<Self> {
        Ok(MultiheadAttention { dropout: Dropout::new(probability)?, ..self })
    }

    /// Computes self-attention over the positions of `x`. A boolean mask is true where a key is visible, which is the
    /// opposite of PyTorch's layer. To mask padding, use [`Attend::key_lengths`] instead.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (layer, x) = (MultiheadAttention::new(4, 2)?, Blob::full([3, 4], 1f32)?);
    /// assert_eq!(layer.forward(&x, Attend::new().mask(false)).abs().max(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>, how: Attend<'a>) -> Expr<'a> {
        in_layer("MultiheadAttention::forward", &self.in_proj_weight, [x.into()], |[x]| {
            Ok(self.attend(self.project(x, 0)?, how))
        })
    }

    /// Computes cross-attention: the queries come from `x`, and the keys and values from `memory`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (x, memory) = (Blob::zeros([3, 4], DType::F32)?, Blob::zeros([7, 4], DType::F32)?);
    /// assert_eq!(MultiheadAttention::new(4, 2)?.cross(&x, &memory, Attend::new()).shape()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cross<'a>(
        &'a self,
        x: impl Into<Expr<'a>>,
        memory: impl Into<Expr<'a>>,
        how: Attend<'a>,
    ) -> Expr<'a> {
        in_layer(
            "MultiheadAttention::cross",
            &self.in_proj_weight,
            [x.into(), memory.into()],
            |[x, memory]| {
                let ([queries], [keys, values]) = (self.project(x, 0)?, self.project(memory, 1)?);
                Ok(self.attend([queries, keys, values], how))
            },
        )
    }

    /// Applies `N` consecutive projections in one matmul, starting at index `first` (0: queries, 1: keys, 2: values).
    fn project<'a, const N: usize>(&'a self, x: Expr<'a>, first: usize) -> Result<[Expr<'a>; N]> {
        let ([_, width], shape) = (self.in_proj_weight.shape().dims()?, x.shape()?);
        require_width(&x, width)?;
        ensure!(shape.len() >= 2, Shape, "x is {shape}, but must be (.., positions, width)");
        let dtype = x.dtype()?;
        let rows = |all: &'a Blob| match N {
            3 => widened(all, dtype),
            _ => widened(all, dtype).slice(0, first * width..(first + N) * width),
        };
        let all = self
            .in_proj_bias
            .iter()
            .fold(x.matmul(rows(&self.in_proj_weight).t()), |y, bias| y + rows(bias));
        let outer = shape[..shape.len() - 1].iter().copied();
        let all = all.reshape(shape_of(outer.chain([N * self.heads, width / self.heads])));
        Ok(all.split(-2, [self.heads; N]).map(|part| part.swap_axes(-2, -3)))
    }

    fn attend<'a>(&'a self, [queries, keys, values]: [Expr<'a>; 3], how: Attend<'a>) -> Expr<'a> {
        let how = how.or_dropout(self.dropout.probability());
        self.out_proj.forward(queries.attention(keys, values, how).swap_axes(-2, -3).flatten(-2))
    }
}

/// A rotary position embedding (RoPE). It applies [`Expr::rotary`] with the standard angles: pair `i` rotates by
/// `base^(-2 i / width)` per position.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let (rotary, x) = (Rotary::new(2, 10_000.0, Pairs::Halves)?, Blob::from_vec([1, 2], vec![1.0, 0.0])?);
/// assert_eq!(rotary.forward(&x, 0).eval()?.to_vec::<f64>()?, [1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    /// Each pair's rotation angle per position, of shape `(width / 2,)`. It is not a parameter. You may change it to
    /// extend the context length.
    pub frequencies: Blob,
    pub(super) pairs: Pairs,
}

impl Rotary {
    /// Creates the embedding for heads of size `width`, which must be even. The frequencies are `f32`s, as in published
    /// models.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// assert_eq!(Rotary::new(4, 16.0, Pairs::Neighbours)?.frequencies.to_vec::<f32>()?, [1.0, 0.25]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(width: usize, base: f64, pairs: Pairs) -> Result<Rotary> {
        ensure!(
            width.is_multiple_of(2),
            Shape,
            "Rotary::new: the width is {width}, but must be even"
        );
        ensure!(
            base > 0.0 && base.is_finite(),
            Argument,
            "Rotary::new: the base is {base}, but must be finite and above 0"
        );
        let exponents = range(0, (width / 2) as u64, 1, 1).cast(DType::F32) * 2 / width.max(1);
        Ok(Rotary { frequencies: Expr::from(base).pow(exponents).recip().eval()?, pairs })
    }

    /// Rotates `x`, which has the shape `(.., positions, width)`. The positions are numbered from `first`.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let (rotary, x) = (Rotary::new(2, 10_000.0, Pairs::Halves)?, Blob::from_vec([1, 2], vec![1.0, 0.0])?);
    /// assert!((rotary.forward(&x, 3).eval()?.to_vec::<f64>()?[1] - 3f64.sin()).abs() < 1e-15);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward<'a>(&'a self, x: impl Into<Expr<'a>>, first: usize) -> Expr<'a> {
        compose("Rotary::forward", [x.into()], |[x]| {
            let (shape, real) = (x.shape()?, x.dtype()?.compute());
            require_width(&x, 2 * self.frequencies.len())?;
            ensure!(shape.len() >= 2, Shape, "x is {shape}, but must be (.., positions, width)");
            // `first` is a scalar, and scalars are not part of a plan's key, so every decoding step reuses the same
            // plan.
            let positions = (range(0, shape[shape.len() - 2] as u64, 1, 1) + first).cast(real);
            Ok(x.rotary(self.pairs, positions.unsqueeze(1) * self.frequencies.cast(real)))
        })
    }
}

impl Parameters for Rotary {
    fn visit<'s>(&'s self, _: &Name, _: &mut dyn FnMut(&Name, &'s Blob)) {}

    fn visit_mut<'s>(&'s mut self, _: &Name, _: &mut dyn FnMut(&Name, &'s mut Blob)) {}
}
