//! Scaled dot-product attention, and rotary position embeddings (RoPE).

use std::ops::Range;

use crate::{
    base::{DType, Pairs, Result, Shape, ensure},
    context::current,
    expr::{
        Expr, compose,
        graph::{Operation, Typing},
        op::{Attention, DropMask, Rotary, SliceScatter, by_heads},
    },
};

/// The options of [`Expr::attention`]: masking, dropout and the scale. By default every query attends to every key.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::zeros([2, 4, 10, 16], DType::F32)?;
/// assert_eq!(x.attention(&x, &x, Attend::new().causal()).shape()?, [2, 4, 10, 16]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attend<'a> {
    is_causal: bool,
    scale: Option<f64>,
    mask: Option<Expr<'a>>,
    key_lengths: Option<Expr<'a>>,
    dropout: f64,
}

impl<'a> Attend<'a> {
    /// Creates the default options: no mask, no dropout, and a scale of `1 / sqrt(width)`, where `width` is the head
    /// dimension.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (k, v) = (Blob::zeros([2, 1], DType::F64)?, Blob::from_vec([2, 1], vec![2.0, 4.0])?);
    /// assert_eq!(k.attention(&k, &v, Attend::new()).eval()?.to_vec::<f64>()?, [3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new() -> Self {
        Attend::default()
    }

    /// Applies a causal mask that is aligned at the end: the last query attends to all keys, and each earlier query to
    /// one key fewer. So new queries against a key-value cache need no other mask. PyTorch's `is_causal` aligns the
    /// first query with the first key instead.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (k, v) = (Blob::zeros([2, 1], DType::F64)?, Blob::from_vec([2, 1], vec![2.0, 4.0])?);
    /// assert_eq!(k.attention(&k, &v, Attend::new().causal()).eval()?.to_vec::<f64>()?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn causal(self) -> Self {
        Attend { is_causal: true, ..self }
    }

    /// Sets the attention mask (PyTorch's `attn_mask`). A bool mask is true where a query may attend to a key. A float
    /// mask has the queries' dtype, and is added to the scores. The mask broadcasts to `(.., heads, queries, keys)`,
    /// and applies in addition to `causal`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (k, v) = (Blob::zeros([2, 1], DType::F64)?, Blob::from_vec([2, 1], vec![2.0, 4.0])?);
    /// let last = k.attention(&k, &v, Attend::new().mask(&[false, true]));
    /// assert_eq!(last.eval()?.to_vec::<f64>()?, [4.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn mask(self, mask: impl Into<Expr<'a>>) -> Self {
        Attend { mask: Some(mask.into()), ..self }
    }

    /// Sets the number of keys in each sequence, as integers in the shape of the batch axes. Any later keys are
    /// padding, and no query attends to them. This applies in addition to `causal` and `mask`. A length above the
    /// number of keys is an error.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([2, 1, 2, 1], vec![2.0, 4.0, 2.0, 4.0])?; // (batch, heads, positions, width)
    /// let y = x.attention(&x, &x, Attend::new().scale(0.0).key_lengths(&[1, 2]));
    /// assert_eq!(y.to_vec::<f64>()?, [2.0, 2.0, 3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn key_lengths(self, lengths: impl Into<Expr<'a>>) -> Self {
        Attend { key_lengths: Some(lengths.into()), ..self }
    }

    /// Drops each attention weight with the given `probability` and scales up the others, as PyTorch's `dropout_p` does.
    /// The dropout mask is decided when the expression is built, and takes no memory. To drop weights only in training,
    /// pass [`Dropout::probability`](crate::nn::Dropout::probability), which is 0 outside training.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([4, 2], 1.0)?;
    /// assert_eq!(x.attention(&x, &x, Attend::new().dropout(1.0)).sum(..).item()?, 0.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn dropout(self, probability: f64) -> Self {
        Attend { dropout: probability, ..self }
    }

    /// Sets the dropout probability, unless it is already nonzero.
    pub(crate) fn or_dropout(self, probability: f64) -> Self {
        if self.dropout == 0.0 { self.dropout(probability) } else { self }
    }

    /// Sets the number that multiplies the scores before the softmax. The default is `1 / sqrt(width)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([2, 1], vec![2.0, 4.0])?;
    /// assert_eq!(x.attention(&x, &x, Attend::new().scale(0.0)).eval()?.to_vec::<f64>()?, [3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scale(self, scale: f64) -> Self {
        Attend { scale: Some(scale), ..self }
    }
}

impl<'a> Expr<'a> {
    /// Computes `softmax(q kᵀ / sqrt(width)) v` with `self` as the queries, as PyTorch's `scaled_dot_product_attention`
    /// does.
    ///
    /// The queries, keys and values are floats of shape `(.., heads, positions, width)`, in any memory layout. A matrix
    /// counts as one head. The keys and values may have fewer heads than the queries (grouped-query attention).
    /// Consecutive query heads then share one key-value head.
    ///
    /// A query that attends to no key gives zeros. A key that is masked for a query does not affect that query's
    /// result, even if the key holds NaN. The full matrix of scores is never stored, not even for the gradient.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (q, cache) = (Blob::zeros([8, 1, 16], DType::F32)?, Blob::zeros([2, 2, 512, 16], DType::F32)?);
    /// let [k, v] = [0, 1].map(|part| cache.expr().index(0, part).slice(1, ..40));
    /// assert_eq!(q.attention(k, v, Attend::new()).eval()?.shape(), [8, 1, 16]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn attention(
        self,
        keys: impl Into<Expr<'a>>,
        values: impl Into<Expr<'a>>,
        how: Attend<'a>,
    ) -> Self {
        compose("attention", [self, keys.into(), values.into()], |parts| attend(parts, how))
    }

    /// Applies a rotary position embedding (RoPE): it rotates pairs of elements along the last axis by `angles`, which
    /// broadcast to `(.., width / 2)`.
    ///
    /// The angles may have any float dtype. Their sines and cosines are computed before any rounding to a narrower
    /// dtype. The [`Rotary`](crate::nn::Rotary) layer computes the usual angles.
    ///
    /// ```
    /// # use blobmath::*;
    /// let turned = Expr::from(&[3.0, 4.0]).rotary(Pairs::Halves, std::f64::consts::FRAC_PI_2);
    /// assert_eq!(turned.round().eval()?.to_vec::<f64>()?, [-4.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rotary(self, pairs: Pairs, angles: impl Into<Expr<'a>>) -> Self {
        compose("rotary", [self, angles.into()], |[x, angles]| {
            let real = x.extents().map(|_| x.own_dtype().compute())?;
            real.require_float("x")?;
            let wide = if angles.0.result == Typing::Fixed(DType::F64) { DType::F64 } else { real };
            let angles = angles.cast(wide);
            x.rotated(pairs, [angles.clone().cos(), angles.sin()].map(|it| it.cast(real)))
        })
    }

    /// Like [`Expr::rotary`], but takes the cosines and sines of the angles, in the compute dtype.
    pub(crate) fn rotated(self, pairs: Pairs, cos_sin: [Self; 2]) -> Result<Self> {
        let (shape, given) = (self.extents()?, cos_sin[0].extents()?);
        ensure!(
            shape.last().is_some_and(|it| it % 2 == 0),
            Shape,
            "x is {shape}, but the size of its last axis must be even"
        );
        let half = shape.with_extent(shape.len() - 1, shape[shape.len() - 1] / 2);
        ensure!(
            Shape::broadcast(&given, &half).is_some_and(|joint| joint == half),
            Shape,
            "the angles are {given}, but must broadcast to {half}"
        );
        let [cos, sin] = cos_sin.map(|it| it.broadcast(&half));
        Ok(Expr::call(Rotary { pairs }, [self.fixed(), cos, sin]))
    }
}

fn attend<'a>(
    parts: [Expr<'a>; 3],
    Attend { is_causal, scale, mask, key_lengths, dropout }: Attend<'a>,
) -> Result<Expr<'a>> {
    let given = parts.each_ref().map(|part| part.0.shape.clone());
    let dtype = parts[0].0.result.unify(parts[1].0.result)?.unify(parts[2].0.result)?.dtype();
    dtype.require_float("the queries")?;
    let [(batch, [heads, queries, width]), (key_batch, k), (value_batch, v)] =
        given.each_ref().map(split);
    let serves =
        |other: &[usize]| Shape::broadcast(other, batch).is_some_and(|joint| joint[..] == *batch);
    let rules = [
        (given.iter().all(|shape| shape.len() >= 2), "each must be (.., heads, positions, width)"),
        (
            width > 0 && k[2] == width,
            "queries and keys must have the same width, which must be at least 1",
        ),
        (k[..2] == v[..2], "keys and values must have the same heads and positions"),
        (
            k[0] > 0 && heads.is_multiple_of(k[0]),
            "the number of key heads must divide the number of query heads",
        ),
        (
            serves(key_batch) && serves(value_batch),
            "the batch axes of the keys and values must broadcast to the queries' batch axes",
        ),
    ];
    for (holds, rule) in rules {
        ensure!(
            holds,
            Shape,
            "the queries are {}, the keys {} and the values {}, but {rule}",
            given[0],
            given[1],
            given[2]
        );
    }
    let scale = scale.unwrap_or_else(|| (width as f64).sqrt().recip());
    ensure!(scale.is_finite(), Argument, "the scale is {scale}, but must be finite");

    let (last, n) = (given[0].len() - 1, batch.iter().product());
    // A broadcast operand takes no memory, so it can be arbitrarily large. The kernels pad the queries and the keys to
    // whole panels, so check that neither their padded size nor the count of the work can overflow.
    let widest = width.max(v[2]);
    let padded = [queries.max(k[1]), widest].into_iter().try_fold(64, usize::checked_mul);
    let work = [n, heads, queries, k[1], widest]
        .into_iter()
        .try_fold(1 << 10, |work: u64, it| work.checked_mul(it as u64));
    ensure!(
        padded.is_some() && work.is_some(),
        Shape,
        "the queries are {} and the keys {}, which is too large",
        given[0],
        given[1]
    );
    let stacked = |part: Expr<'a>| {
        let (shape, (_, own @ [heads, rows, columns])) =
            (part.0.shape.clone(), split(&part.0.shape));
        let whole = Shape::of(batch.iter().copied().chain(own));
        let part = if shape == whole { part } else { part.broadcast(whole) };
        if batch.len() == 1 { part } else { part.reshape([n, heads, rows, columns]) }
    };
    let mask = mask
        .map(|mask| checked_mask(mask, &given[0].with_extent(last, k[1]), dtype))
        .transpose()?;
    let mask = match key_lengths.map(|lengths| within_lengths(lengths, batch, k[1])).transpose()? {
        Some(is_key) => Some(match mask {
            Some(mask) if mask.own_dtype() == DType::Bool => is_key & mask,
            Some(bias) => is_key.select(bias, f64::NEG_INFINITY),
            None => is_key,
        }),
        None => mask,
    };
    ensure!(
        (0.0..=1.0).contains(&dropout),
        Argument,
        "the dropout is {dropout}, but must be from 0 to 1"
    );
    let drop_mask = (dropout > 0.0)
        .then(current::next_rng_state)
        .transpose()?
        .map(|state| DropMask::new(dropout, state));
    let (scores, is_empty) =
        ([n, heads, queries, k[1]], given.iter().any(|shape| shape.contains(&0)));
    let (parts, keys) =
        if mask.is_none() && !is_empty { whole_caches(parts) } else { (parts, None) };
    let [q, k, values] = parts.map(|part| match part.0.result {
        Typing::Fixed(_) => stacked(part),
        Typing::Loose(_) => stacked(part.cast(dtype)),
    });
    let result = if is_empty {
        by_heads(by_heads(q, k.swap_axes(-1, -2), Expr::matmul), values, Expr::matmul)
    } else {
        let args =
            [q, k, values].into_iter().chain(mask.map(|mask| stacked(mask).broadcast(scores)));
        let [result] =
            Expr::call(Attention { scale, is_causal, keys, dropout: drop_mask }, args).outputs();
        let result = drop_mask.iter().fold(result, |result, _| {
            result * if dropout < 1.0 { (1.0 - dropout).recip() } else { 0.0 }
        });
        result.swap_axes(1, 2)
    };
    Ok(if batch.len() == 1 { result } else { result.reshape(given[0].with_extent(last, v[2])) })
}

/// A mask of shape `(..batch, 1, 1, keys)` that is true for the keys within each sequence's length.
fn within_lengths<'a>(lengths: Expr<'a>, batch: &[usize], keys: usize) -> Result<Expr<'a>> {
    let (own, batch) = (lengths.extents()?, Shape::from(batch));
    ensure!(
        own == batch,
        Shape,
        "the key lengths are {own}, but must have the shape of the batch, {batch}"
    );
    let shape = Shape::of(batch.iter().copied().chain([1, 1, keys]));
    Ok(lengths.length_mask(keys).reshape(shape))
}

/// If the keys and the values are slices of the same positions of two caches, returns the whole caches and the range of
/// those positions. The range is not part of a plan's key, so every decoding step reuses the same plan.
fn whole_caches([q, k, v]: [Expr; 3]) -> ([Expr; 3], Option<Range<usize>>) {
    let range = |part: &Expr| {
        let Operation::Slice { axis, start, step: 1 } = part.0.operation()? else { return None };
        let (cache, axis) = (part.0.arg(0), usize::from(axis));
        let mut base = cache;
        while base.operation().is_some_and(Operation::is_view) {
            base = base.arg(0);
        }
        let is_stored = base.is_stored() || base.call::<SliceScatter>().is_some();
        // A slice node that the caller still holds must stay in the graph, since the caller may ask for its gradient.
        let suits = is_stored && axis + 2 == cache.shape.len() && !part.0.is_shared();
        suits.then(|| (start.0..start.0 + part.0.shape[axis], cache.shape[axis]))
    };
    match range(&k).filter(|it| range(&v).as_ref() == Some(it)) {
        Some((range, _)) => ([q, Expr(k.0.arg(0).clone()), Expr(v.0.arg(0).clone())], Some(range)),
        None => ([q, k, v], None),
    }
}

/// Splits a shape into its batch axes and `[heads, positions, width]`. A missing axis counts as size 1.
fn split(shape: &Shape) -> (&[usize], [usize; 3]) {
    let from_the_end = |count: usize| shape.len().checked_sub(count).map_or(1, |axis| shape[axis]);
    (&shape[..shape.len().saturating_sub(3)], [3, 2, 1].map(from_the_end))
}

fn checked_mask<'a>(mask: Expr<'a>, scores: &Shape, dtype: DType) -> Result<Expr<'a>> {
    let (shape, own) = (mask.extents()?, mask.own_dtype());
    ensure!(
        Shape::broadcast(&shape, scores).is_some_and(|joint| joint == *scores),
        Shape,
        "the mask is {shape}, but must broadcast to the shape of the scores, {scores}"
    );
    match mask.0.result {
        _ if own == DType::Bool => Ok(mask.fixed()),
        Typing::Loose(_) => Ok(mask.cast(dtype)),
        Typing::Fixed(_) => {
            ensure!(
                own == dtype,
                DType,
                "the mask is {own}, but must be bool or {dtype}: use `cast`"
            );
            Ok(mask)
        }
    }
}
