//! A Llama: its layers, and the keys and values that it has seen.

use std::ops::Range;

use anyhow::Result;
use blobmath::{
    Attend, Blob, DType, Encoding, Expr, INFER, Pairs, Quantized, compose, range, update_and_eval,
};

use crate::{config::Config, weights::Weights};

pub struct Llama {
    pub config: Config,
    embedding: Quantized,
    layers: Vec<Layer>,
    norm: Blob,
    /// Without one, the embedding serves.
    head: Option<Quantized>,
    pairs: Pairs,
    frequencies: Blob,
}

struct Layer {
    attention_norm: Blob,
    query: Quantized,
    key: Quantized,
    value: Quantized,
    output: Quantized,
    feed_norm: Blob,
    gate: Quantized,
    up: Quantized,
    down: Quantized,
}

/// For each layer, the keys and the values as `(key heads, positions, width)`.
pub struct Cache {
    layers: Vec<[Blob; 2]>,
    pub len: usize,
}

impl Llama {
    pub fn load(config: Config, weights: Weights) -> Result<Llama> {
        let Config { width, hidden, vocabulary, .. } = config;
        let [queries, keys] =
            [config.heads, config.key_heads].map(|it| it.saturating_mul(config.head_width));
        let layer = |layer: usize| {
            let matrix = |names, shape| weights.matrix(layer, names, shape);
            Ok(Layer {
                attention_norm: weights.scales(layer, ["input_layernorm", "attn_norm"], width)?,
                query: matrix(["self_attn.q_proj", "attn_q"], [queries, width])?,
                key: matrix(["self_attn.k_proj", "attn_k"], [keys, width])?,
                value: matrix(["self_attn.v_proj", "attn_v"], [keys, width])?,
                output: matrix(["self_attn.o_proj", "attn_output"], [width, queries])?,
                feed_norm: weights.scales(
                    layer,
                    ["post_attention_layernorm", "ffn_norm"],
                    width,
                )?,
                gate: matrix(["mlp.gate_proj", "ffn_gate"], [hidden, width])?,
                up: matrix(["mlp.up_proj", "ffn_up"], [hidden, width])?,
                down: matrix(["mlp.down_proj", "ffn_down"], [width, hidden])?,
            })
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let (embedding, head) = weights.ends([vocabulary, width], config.is_tied)?;
        let (norm, (pairs, frequencies)) = (weights.last_scales(width)?, weights.rotary(&config)?);
        weights.finish()?;
        Ok(Llama { config, embedding, layers, norm, head, pairs, frequencies })
    }

    /// With room for so many positions.
    pub fn cache(&self, room: usize) -> Result<Cache> {
        // Beside narrower weights, 16 bits lose next to nothing.
        let dtype =
            if self.embedding.encoding() == Encoding::F32 { DType::F32 } else { DType::F16 };
        let empty = || Blob::zeros([self.config.key_heads, room, self.config.head_width], dtype);
        let layers = self.layers.iter().map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()?;
        Ok(Cache { layers, len: 0 })
    }

    /// Reads tokens that follow those in the cache. Gives the logits after each of the last `wanted`.
    pub fn forward(&self, ids: &[u32], cache: &mut Cache, wanted: usize) -> Result<Blob> {
        let (first, caches) = (cache.len, Vec::from_iter(cache.layers.iter_mut().flatten()));
        // One plan writes every layer's cache and gives the logits. Each decoded token replays it.
        let [logits] = update_and_eval(caches, |mut caches| {
            let mut x = self.embedding.take(ids);
            // As a scalar, `first` is no part of the plan.
            let positions = (range(0, ids.len() as u64, 1, 1) + first).cast(DType::F32);
            let angles = positions.unsqueeze(1) * &self.frequencies;
            for (index, (layer, cache)) in
                self.layers.iter().zip(caches.as_chunks_mut().0).enumerate()
            {
                // No later layer needs the other positions.
                let skipped = if index + 1 == self.layers.len() { ids.len() - wanted } else { 0 };
                x = compose("layer", [x], |[x]| {
                    self.layer(layer, [x, angles.clone()], cache, first, skipped)
                });
            }
            let normed = x.rms_norm(self.config.eps) * &self.norm;
            ([self.head.as_ref().unwrap_or(&self.embedding).linear(normed)], caches)
        })?;
        cache.len += ids.len();
        Ok(logits)
    }

    /// Appends the keys and the values of `x`, whose first position is `first`, and gives the layer's
    /// output for all positions but the first `skipped`.
    fn layer<'a>(
        &'a self,
        layer: &'a Layer,
        [x, angles]: [Expr<'a>; 2],
        [keys, values]: &mut [Expr<'a>; 2],
        first: usize,
        skipped: usize,
    ) -> blobmath::Result<Expr<'a>> {
        let Config { eps, head_width, sliding_window, .. } = self.config;
        let (end, held) = (first + x.shape()?[0], keys.dtype()?);
        let normed = x.clone().rms_norm(eps) * &layer.attention_norm;
        let new_keys = heads(layer.key.linear(&normed), head_width)?.rotary(self.pairs, &angles);
        let new_values = heads(layer.value.linear(&normed), head_width)?;
        *keys = keys.clone().slice_scatter(1, first, new_keys.cast(held));
        *values = values.clone().slice_scatter(1, first, new_values.cast(held));

        let queries = heads(layer.query.linear(normed.slice(0, skipped..)), head_width)?;
        let queries = queries.rotary(self.pairs, angles.slice(0, skipped..)).cast(held);
        let (seen, attend) = visible(first + skipped..end, sliding_window)?;
        let [keys, values] = [keys, values].map(|it| it.clone().slice(1, seen.clone()));
        let attended = queries.attention(keys, values, attend).swap_axes(0, 1).flatten(1);
        let mixed = layer.output.linear(attended.cast(DType::F32)) + x.slice(0, skipped..);
        let normed = mixed.clone().rms_norm(eps) * &layer.feed_norm;
        Ok(layer.down.linear(layer.gate.linear(&normed).silu() * layer.up.linear(&normed)) + mixed)
    }

    /// The bytes of the weights that each token reads.
    pub fn bytes(&self) -> usize {
        let of_layers = self
            .layers
            .iter()
            .flat_map(|it| [&it.query, &it.key, &it.value, &it.output, &it.gate, &it.up, &it.down]);
        of_layers
            .chain([self.head.as_ref().unwrap_or(&self.embedding)])
            .map(Quantized::byte_len)
            .sum()
    }
}

/// The positions of the keys that any of the `queries` attends to, and the mask for those keys.
fn visible(
    queries: Range<usize>,
    window: usize,
) -> blobmath::Result<(Range<usize>, Attend<'static>)> {
    let keys = (queries.start + 1).saturating_sub(window)..queries.end;
    if keys.len() <= window {
        return Ok((keys, Attend::new().causal()));
    }
    let shape = [queries.len(), keys.len()];
    let mask = queries.flat_map(|query| keys.clone().map(move |key| query < key + window));
    let mask = Blob::from_vec(shape, mask.collect())?;
    Ok((keys, Attend::new().causal().mask(mask)))
}

/// From `(positions, heads * width)` to `(heads, positions, width)`.
fn heads(rows: Expr, width: usize) -> blobmath::Result<Expr> {
    let [positions, _] = rows.shape()?.dims()?;
    Ok(rows.reshape([positions, INFER, width]).swap_axes(0, 1))
}
