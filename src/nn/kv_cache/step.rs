//! Builds the expressions of one decoding step: positions, rotary embeddings, cache writes and paged attention.

use std::{fmt, ptr};

use super::{KvCache, KvSequence, example};
use crate::{
    Blob, DType, Expr, INFER, Result,
    base::ensure,
    compose, concat,
    expr::op::{PAGE, PagedAttention, WritePages},
    keepdims,
    nn::{Rotary, checks::require_width},
};

/// The minimum length of the page table. The table is padded to a power of two, so that most steps reuse an earlier
/// step's plan.
const MIN_TABLE_LEN: usize = 1024;

/// One [`KvCache::step`], as its `forward` closure sees it. The new tokens of all sequences are concatenated, with no
/// padding.
pub struct KvStep<'e> {
    pub(super) pools: Vec<Expr<'e>>,
    layers: usize,
    attended: usize,
    /// The shape of the new keys and values.
    shape: [usize; 3],
    dtype: DType,
    tokens: Expr<'e>,
    table: Expr<'e>,
    slots: Expr<'e>,
    most_pages: usize,
    /// The cosines and sines for each `Rotary`, which are computed once and shared by all layers.
    cos_sin: Vec<(&'e Rotary, [Expr<'e>; 2])>,
}

impl<'e> KvStep<'e> {
    pub(super) fn new(cache: &KvCache, batch: &[(&mut KvSequence, &[u32])]) -> Result<Self> {
        let tokens = Vec::from_iter(batch.iter().flat_map(|(_, tokens)| tokens.iter().copied()));
        let (count, mut most_pages) = (tokens.len(), 0);
        let (mut table, mut lists, mut slots) = (Vec::new(), Vec::<u32>::new(), Vec::new());
        for (sequence, new) in batch {
            let positions = sequence.tokens().len()..sequence.tokens().len() + new.len();
            let pages = &sequence.pages[..positions.end.div_ceil(PAGE)];
            for position in positions {
                table.extend([position, 2 * count + lists.len()].map(|it| it as u32));
                slots.extend([pages[position / PAGE], (position % PAGE) as u32]);
            }
            lists.extend(pages);
            most_pages = most_pages.max(pages.len());
        }
        table.append(&mut lists);
        table.resize(table.len().max(MIN_TABLE_LEN).next_power_of_two(), 0);
        Ok(KvStep {
            pools: Vec::new(),
            layers: cache.layers,
            attended: 0,
            shape: [count, cache.head_shape[0], cache.head_shape[1]],
            dtype: cache.dtype,
            tokens: Blob::from_vec([count], tokens)?.into(),
            table: Blob::from_vec([table.len()], table)?.into(),
            slots: Blob::from_vec([count, 2], slots)?.into(),
            most_pages,
            cos_sin: Vec::new(),
        })
    }

    /// Returns the ids of the new tokens, as a vector of `u32`s.
    ///
    #[doc = example!("let [ids, _] = cache.step(&mut [(&mut text, &[8; 20])], |step| {\n    Ok([step.tokens(), step.attend(&ones, &ones, &ones, None)])\n})?;\nassert_eq!(ids.to_vec::<u32>()?, [8; 20]);")]
    pub fn tokens(&self) -> Expr<'e> {
        self.tokens.clone()
    }

    /// Returns each new token's position in its own sequence, as a vector of `u32`s.
    ///
    #[doc = example!("let [first, _] = cache.step(&mut [(&mut text, &[8; 20])], |step| {\n    Ok([step.positions().min(..), step.attend(&ones, &ones, &ones, None)])\n})?;\nassert_eq!(first.item()?, 20.0);")]
    #[track_caller]
    pub fn positions(&self) -> Expr<'e> {
        self.table.clone().slice(0, ..2 * self.shape[0]).reshape([INFER, 2]).index(1, 0)
    }

    /// Applies a rotary position embedding to `x` of shape `(tokens, heads, width)`, using each token's position in its
    /// own sequence.
    ///
    #[doc = example!("let rotary = Rotary::new(2, 10_000.0, Pairs::Halves)?;\ncache.step(&mut [(&mut text, &[8; 20])], |step| {\n    let turned = step.rotate(&rotary, &ones);\n    Ok([step.attend(&turned, &turned, &ones, None)])\n})?;")]
    #[track_caller]
    pub fn rotate(&mut self, rotary: &'e Rotary, x: impl Into<Expr<'e>>) -> Expr<'e> {
        compose("KvStep::rotate", [x.into()], |[x]| {
            self.require_rows("x", &x)?;
            require_width(&x, 2 * rotary.frequencies.len())?;
            let known = self.cos_sin.iter().position(|(known, _)| ptr::eq(*known, rotary));
            let at = known.unwrap_or_else(|| {
                let angles = self.positions().cast(DType::F32).reshape([INFER, 1, 1])
                    * rotary.frequencies.cast(DType::F32);
                self.cos_sin.push((rotary, [angles.clone().cos(), angles.sin()]));
                self.cos_sin.len() - 1
            });
            x.rotated(rotary.pairs, self.cos_sin[at].1.clone())
        })
    }

    /// Stores the next layer's keys and values in the cache, and computes causal attention: each token attends to
    /// itself and to the earlier tokens of its own sequence.
    ///
    /// The queries, the keys, the values and the result have the shape `(tokens, heads, width)`. The number of query
    /// heads may be a multiple of the cache's heads (grouped-query attention). With a sliding `window`, a token sees
    /// only the last `window` positions, including its own. The scores are scaled by `1 / sqrt(width)`.
    ///
    #[doc = example!("let [y] = cache.step(&mut [(&mut text, &[8; 20])], |step| Ok([step.attend(&ones, &ones, &ones * 3, Some(1))]))?;\nassert_eq!(y.min(..).item()?, 3.0);")]
    #[track_caller]
    pub fn attend(
        &mut self,
        queries: impl Into<Expr<'e>>,
        keys: impl Into<Expr<'e>>,
        values: impl Into<Expr<'e>>,
        window: Option<usize>,
    ) -> Expr<'e> {
        compose(
            "KvStep::attend",
            [queries.into(), keys.into(), values.into()],
            |[queries, keys, values]| {
                let ([tokens, heads, width], layers) = (self.shape, self.layers);
                for (name, rows) in
                    [("the queries", &queries), ("the keys", &keys), ("the values", &values)]
                {
                    self.require_rows(name, rows)?;
                }
                let [q, k, v] = [queries.shape()?, keys.shape()?, values.shape()?];
                ensure!(
                    k == self.shape
                        && v == k
                        && q[2] == width
                        && q[1] > 0
                        && q[1].is_multiple_of(heads),
                    Shape,
                    "the queries are {q}, the keys {k} and the values {v}, but the cache has {heads} heads of width {width}"
                );
                ensure!(window != Some(0), Argument, "the window is 0, but must be 1 or more");
                ensure!(
                    self.attended < layers,
                    Argument,
                    "it was called too often in this step: the cache has only {layers} layers"
                );

                let ([(keys, key_scales), (values, value_scales)], dtype) =
                    ([keys, values].map(|it| self.in_cache_dtype(it)), queries.dtype()?);
                let padding = width.next_multiple_of(PAGE) - width;
                let zeros = || Expr::from(0).cast(self.dtype).broadcast([tokens, heads, padding]);
                let slices = if padding == 0 { values } else { concat(2, [values, zeros()]) }
                    .reshape([tokens, INFER, PAGE]);
                let scales = key_scales
                    .zip(value_scales)
                    .map(|both| (concat(2, <[_; 2]>::from(both)), true));
                let count = self.pools.len() / layers;
                let pools = &mut self.pools[self.attended * count..][..count];
                for (pool, (rows, is_transposed)) in
                    pools.iter_mut().zip([(keys, true), (slices, false)].into_iter().chain(scales))
                {
                    *pool = Expr::call(
                        WritePages { is_transposed },
                        [pool.clone(), rows, self.slots.clone()],
                    );
                }
                self.attended += 1;

                let (scale, window) = ((width as f32).sqrt().recip(), window.unwrap_or(usize::MAX));
                let inputs = pools[..2]
                    .iter()
                    .cloned()
                    .chain([queries.with_dtype(DType::F32), self.table.clone()])
                    .chain(pools.get(2).cloned());
                let result = Expr::call(
                    PagedAttention { scale, window, most_pages: self.most_pages },
                    inputs,
                );
                Ok(if padding == 0 { result } else { result.slice(2, ..width) }.with_dtype(dtype))
            },
        )
    }

    /// Converts `rows` to the cache's dtype. For `I8`, also returns the scale of each row.
    fn in_cache_dtype(&self, rows: Expr<'e>) -> (Expr<'e>, Option<Expr<'e>>) {
        if self.dtype != DType::I8 {
            return (rows.with_dtype(self.dtype), None);
        }
        let rows = rows.with_dtype(DType::F32);
        let scales = (rows.clone().abs().max(keepdims(2)) / 127).maximum(f32::MIN_POSITIVE);
        ((rows / &scales).round().cast(DType::I8), Some(scales))
    }

    fn require_rows(&self, name: &str, rows: &Expr) -> Result<()> {
        let (shape, dtype, tokens) = (rows.shape()?, rows.dtype()?, self.shape[0]);
        dtype.require_float(name)?;
        ensure!(dtype != DType::F64, DType, "{name} must be f32, f16 or bf16, not f64: use `cast`");
        ensure!(
            shape.len() == 3 && shape[0] == tokens,
            Shape,
            "{name} must be ({tokens}, heads, width), not {shape}"
        );
        Ok(())
    }

    /// Checks that every layer has stored the keys and values of the new tokens.
    pub(super) fn finish(&self, results: Vec<Expr<'e>>) -> Result<Vec<Expr<'e>>> {
        let KvStep { attended, layers, .. } = self;
        ensure!(
            attended == layers || results.iter().any(Expr::is_error),
            Argument,
            "KvCache::step: the cache has {layers} layers, but only {attended} have called `attend`"
        );
        Ok(results)
    }
}

impl fmt::Debug for KvStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "KvStep({} tokens)", self.shape[0])
    }
}
