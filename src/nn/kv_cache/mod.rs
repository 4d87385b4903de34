//! A paged key-value cache, for decoding many sequences in one batch.

mod pages;
mod sequence;
mod step;

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use pages::Pages;
pub use sequence::KvSequence;
pub use step::KvStep;

use crate::{
    Blob, DType, Expr, Many, Result, assign,
    base::{ensure, lock},
    expr::op::PAGE,
    update_and_eval,
};

/// Builds a method's doc test. The test gets a `cache` with a capacity of 64 tokens, and a sequence `text` of 20
/// tokens.
macro_rules! example {
    ($code:literal) => {
        concat!(
            "```\n# use blobmath::{nn::*, *};\n",
            "# let mut cache = KvCache::new(1, [1, 2], DType::F16, 64)?;\n",
            "# let (mut text, ones) = (cache.sequence(&[]), Blob::full([20, 1, 2], 1f32)?);\n",
            "# cache.step(&mut [(&mut text, &[7; 20])], |step| Ok([step.attend(&ones, &ones, &ones, None)]))?;\n",
            $code,
            "\n# Ok::<(), Error>(())\n```"
        )
    };
}
use example;

/// A paged key-value cache: it stores the attention keys and values of every layer of one causal transformer, for any
/// number of sequences.
///
/// The cache allocates memory in pages of 16 tokens, up to its capacity. Sequences that start with the same token ids
/// share the pages of that prefix, even if the earlier sequence has been dropped (prefix caching). A token's result is
/// bit-identical in any batch, and however its sequence is split into steps.
///
/// ```
/// use blobmath::{nn::*, *};
///
/// let (embedding, rotary) = (Embedding::new(100, 32)?, Rotary::new(8, 10_000.0, Pairs::Halves)?);
/// let mut cache = KvCache::new(1, [4, 8], DType::F16, 1024)?;
/// let (mut first, mut second) = (cache.sequence(&[]), cache.sequence(&[]));
///
/// let [y] = cache.step(&mut [(&mut first, &[5, 9, 2]), (&mut second, &[7])], |step| {
///     let x = embedding.forward(step.tokens()).reshape([INFER, 4, 8]);
///     let turned = step.rotate(&rotary, &x);
///     Ok([step.attend(&turned, &turned, x, None)])
/// })?;
/// assert!(y.shape() == [4, 4, 8] && first.tokens() == [5, 9, 2]);
/// # Ok::<(), Error>(())
/// ```
pub struct KvCache {
    layers: usize,
    head_shape: [usize; 2],
    dtype: DType,
    /// The page pools (see `expr/op/paged.rs`). Each layer has one for its keys, one for its values and, with `I8`, one
    /// for their scales.
    pools: Vec<Blob>,
    pages: Arc<Mutex<Pages>>,
}

impl KvCache {
    /// Creates a cache for at most `capacity` tokens. In each layer, a token's keys and values have the shape
    /// `[key heads, head width]`.
    ///
    /// The dtype must be `F32`, `F16` or `I8`. With `I8`, each key vector and each value vector of a head has its own
    /// scale.
    ///
    #[doc = example!("assert!(KvCache::new(30, [3, 64], DType::I8, 1 << 20).is_ok()); // takes no memory yet")]
    pub fn new(
        layers: usize,
        [heads, width]: [usize; 2],
        dtype: DType,
        capacity: usize,
    ) -> Result<KvCache> {
        let sizes = [layers, heads, width];
        ensure!(
            sizes.iter().all(|size| (1..=1 << 16).contains(size)) && capacity <= 1 << 30,
            Argument,
            "KvCache::new: the layers, heads and width are {sizes:?} and the capacity is {capacity}, \
             but the first three must be from 1 to 65,536, and the capacity at most 2³⁰"
        );
        ensure!(
            matches!(dtype, DType::F32 | DType::F16 | DType::I8),
            DType,
            "KvCache::new: the dtype is {dtype}, but must be f32, f16 or i8"
        );
        let mut pools = Vec::new();
        for _ in 0..layers {
            pools.push(Blob::zeros([0, heads, width, PAGE], dtype)?);
            pools.push(Blob::zeros([0, heads * width.div_ceil(PAGE), PAGE, PAGE], dtype)?);
            pools.extend(
                (dtype == DType::I8)
                    .then(|| Blob::zeros([0, heads, 2, PAGE], DType::F32))
                    .transpose()?,
            );
        }
        let pages = Arc::new(Mutex::new(Pages::new(capacity.div_ceil(PAGE))));
        Ok(KvCache { layers, head_shape: [heads, width], dtype, pools, pages })
    }

    /// Starts a sequence. It already holds the longest prefix of `prompt` that is cached, in whole pages. That prefix
    /// never includes the prompt's last token.
    ///
    #[doc = example!("let prompt = [7; 30];\nlet known = cache.sequence(&prompt);\nlet rest = &prompt[known.tokens().len()..];\nassert_eq!(rest.len(), 14);")]
    pub fn sequence(&self, prompt: &[u32]) -> KvSequence {
        KvSequence::new(&self.pages, &prompt[..prompt.len().saturating_sub(1)])
    }

    /// Returns the number of tokens that fit into the pages that no sequence holds.
    ///
    #[doc = example!("assert_eq!(cache.available(), 32);\ndrop(text);\nassert_eq!(cache.available(), 64);")]
    pub fn available(&self) -> usize {
        lock(&self.pages).available() * PAGE
    }

    /// Runs one decoding step: appends token ids to each sequence of the batch, and evaluates the expressions that
    /// `forward` returns in a single plan.
    ///
    /// `forward` receives the new tokens of all sequences as one flat list. It must call [`KvStep::attend`] once for
    /// each layer, in layer order.
    ///
    #[doc = example!("let x = Blob::full([1, 1, 2], 1f32)?;\ncache.step(&mut [(&mut text, &[8])], |step| Ok([step.attend(&x, &x, &x, None)]))?;\nassert_eq!(text.tokens().len(), 21);")]
    ///
    /// # Errors
    ///
    /// Any error from `forward` or from evaluating its expressions. `OutOfMemory` if the cache is full. `Argument` if a
    /// sequence belongs to another cache or has no new token. After an error, no sequence has gained a token.
    #[track_caller]
    pub fn step<'e, R: Many<Item = Expr<'e>>>(
        &mut self,
        batch: &mut [(&mut KvSequence, &[u32])],
        forward: impl FnOnce(&mut KvStep<'e>) -> Result<R>,
    ) -> Result<R::Of<Blob>> {
        let mut step = self.prepare(batch).map_err(|error| error.during("KvCache::step"))?;
        let results = update_and_eval(Vec::from_iter(&mut self.pools), |pools| {
            step.pools = pools;
            let results =
                forward(&mut step).map(Vec::from_iter).and_then(|results| step.finish(results));
            (results.unwrap_or_else(|error| vec![error.into()]), std::mem::take(&mut step.pools))
        })?;
        batch.iter_mut().for_each(|(sequence, tokens)| sequence.append(tokens));
        Ok(R::collect(results.into_iter()))
    }

    fn prepare<'e>(&mut self, batch: &mut [(&mut KvSequence, &[u32])]) -> Result<KvStep<'e>> {
        ensure!(
            !batch.is_empty() && batch.iter().all(|(_, tokens)| !tokens.is_empty()),
            Argument,
            "the batch must have at least one sequence, and every sequence must have a new token"
        );
        for (sequence, tokens) in batch.iter_mut() {
            ensure!(
                Arc::ptr_eq(&sequence.owner, &self.pages),
                Argument,
                "a sequence belongs to another cache"
            );
            sequence.prepare(tokens.len(), |[from, to]| {
                self.grow()?;
                self.pools.iter_mut().try_for_each(|pool| {
                    let page = pool.expr().index(0, from as usize).eval()?;
                    assign(&mut pool.view_mut().index(0, to as usize)?, page)
                })
            })?;
        }
        self.grow()?;
        KvStep::new(self, batch)
    }

    /// Grows every pool that is too small for the pages handed out so far. The new size is twice that page count,
    /// limited by the capacity.
    fn grow(&mut self) -> Result<()> {
        let (needed, capacity) = {
            let pages = lock(&self.pages);
            (pages.ever_used(), pages.capacity)
        };
        for pool in self.pools.iter_mut().filter(|pool| pool.shape()[0] < needed) {
            let mut larger =
                Blob::zeros(pool.shape().with_extent(0, capacity.min(2 * needed)), pool.dtype())?;
            assign(&mut larger.slice_mut(0, ..pool.shape()[0])?, &*pool)?;
            *pool = larger;
        }
        Ok(())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let KvCache { layers, head_shape, dtype, .. } = self;
        write!(
            f,
            "KvCache(layers={layers}, heads={head_shape:?}, dtype={dtype}, available={})",
            self.available()
        )
    }
}
