//! The decoder of Llama, Mistral, Qwen2 and Qwen3.

mod config;
mod weights;

use anyhow::Result;
use blobmath::{
    Blob, DType, Encoding, Expr, INFER,
    nn::{Embedding, KvCache, KvSequence, KvStep, Linear, RmsNorm, Rotary},
};
pub(crate) use config::Config;
pub(crate) use weights::{Format, Weights};

/// The network of a [`LanguageModel`](crate::LanguageModel), like `LlamaForCausalLM` in `transformers`. It maps token
/// ids to logits.
pub struct Llama {
    config: Config,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// The output head, or `None` if it is tied to the embedding matrix.
    head: Option<Blob>,
    rotary: Rotary,
    cache_dtype: DType,
    byte_len: usize,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    query_norm: Option<RmsNorm>,
    key_norm: Option<RmsNorm>,
    window: Option<usize>,
    output: Linear,
    feed_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    pub(crate) fn load(config: Config, mut weights: Weights) -> Result<Llama> {
        let layers =
            (0..config.windows.len()).map(|index| Layer::load(index, &config, &mut weights));
        let layers = layers.collect::<Result<_>>()?;
        let (embedding, head) = weights.ends([config.vocabulary, config.width], config.is_tied)?;
        let norm = weights.norm(None, ["model.norm", "output_norm"], config.width, config.eps)?;
        let rotary = weights.rotary(&config)?;
        weights.finish()?;
        // If the weights have 16 bits or fewer, an `f16` cache loses almost no further accuracy.
        let cache_dtype = if weights.loaded.iter().all(|it| it.0 == Encoding::F32) {
            DType::F32
        } else {
            DType::F16
        };
        let byte_len = weights.loaded.iter().map(|it| it.1).sum();
        Ok(Llama { config, embedding, layers, norm, head, rotary, cache_dtype, byte_len })
    }

    /// The maximum context length in tokens.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// The size of the vocabulary.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    /// The size in bytes of the weights that each step reads.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// Allocates a key-value cache for `capacity` tokens. The default dtype is `f16`, or `f32` if the weights are
    /// `f32`.
    pub fn cache(&self, capacity: usize, dtype: Option<DType>) -> Result<KvCache> {
        let heads = [self.config.key_heads, self.config.head_width];
        Ok(KvCache::new(self.layers.len(), heads, dtype.unwrap_or(self.cache_dtype), capacity)?)
    }

    /// Appends tokens to each sequence, and runs the network on them. Returns one row of logits for each index in
    /// `wanted`. The indices count through the new tokens of all sequences, in batch order.
    pub fn forward(
        &self,
        cache: &mut KvCache,
        batch: &mut [(&mut KvSequence, &[u32])],
        wanted: &[u32],
    ) -> Result<Blob> {
        let [logits] = cache.step(batch, |step| {
            let mut x = self.embedding.forward(step.tokens());
            for (index, layer) in self.layers.iter().enumerate() {
                let mut attended =
                    layer.attend(x.clone(), step, &self.rotary, self.config.head_width)?;
                if index + 1 == self.layers.len() {
                    // After the last layer's attention, only the wanted tokens are needed.
                    (x, attended) = (x.take(0, wanted), attended.take(0, wanted));
                }
                x = layer.feed(layer.output.forward(attended) + x);
            }
            let head = self.head.as_ref().unwrap_or(&self.embedding.weight);
            Ok([self.norm.forward(x).matmul(head.t())])
        })?;
        Ok(logits)
    }
}

impl Layer {
    fn load(index: usize, config: &Config, weights: &mut Weights) -> Result<Layer> {
        let Config { width, hidden, head_width, eps, has_biases: [inner, outer], .. } = *config;
        let [queries, keys] =
            [config.heads, config.key_heads].map(|it| it.saturating_mul(head_width));
        let mut head_norm = |names| {
            config
                .has_head_norms
                .then(|| weights.norm(Some(index), names, head_width, eps))
                .transpose()
        };
        Ok(Layer {
            query_norm: head_norm(["self_attn.q_norm", "attn_q_norm"])?,
            key_norm: head_norm(["self_attn.k_norm", "attn_k_norm"])?,
            window: config.windows[index],
            attention_norm: weights.norm(
                Some(index),
                ["input_layernorm", "attn_norm"],
                width,
                eps,
            )?,
            query: weights.linear(
                index,
                ["self_attn.q_proj", "attn_q"],
                [queries, width],
                inner,
            )?,
            key: weights.linear(index, ["self_attn.k_proj", "attn_k"], [keys, width], inner)?,
            value: weights.linear(index, ["self_attn.v_proj", "attn_v"], [keys, width], inner)?,
            output: weights.linear(
                index,
                ["self_attn.o_proj", "attn_output"],
                [width, queries],
                outer,
            )?,
            feed_norm: weights.norm(
                Some(index),
                ["post_attention_layernorm", "ffn_norm"],
                width,
                eps,
            )?,
            gate: weights.linear(index, ["mlp.gate_proj", "ffn_gate"], [hidden, width], false)?,
            up: weights.linear(index, ["mlp.up_proj", "ffn_up"], [hidden, width], false)?,
            down: weights.linear(index, ["mlp.down_proj", "ffn_down"], [width, hidden], false)?,
        })
    }

    fn attend<'a>(
        &'a self,
        x: Expr<'a>,
        step: &mut KvStep<'a>,
        rotary: &'a Rotary,
        head_width: usize,
    ) -> blobmath::Result<Expr<'a>> {
        let ([tokens, _], x) = (x.shape()?.dims()?, self.attention_norm.forward(x));
        let heads = |projection: &'a Linear, norm: Option<&'a RmsNorm>| {
            let heads = projection.forward(&x).reshape([tokens, INFER, head_width]);
            norm.into_iter().fold(heads, |heads, norm| norm.forward(heads))
        };
        let queries = step.rotate(rotary, heads(&self.query, self.query_norm.as_ref()));
        let keys = step.rotate(rotary, heads(&self.key, self.key_norm.as_ref()));
        Ok(step.attend(queries, keys, heads(&self.value, None), self.window).flatten(1))
    }

    fn feed<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let normed = self.feed_norm.forward(&x);
        self.down.forward(self.gate.forward(&normed).silu() * self.up.forward(&normed)) + x
    }
}
