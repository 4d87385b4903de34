//! The BERT encoder.
//!
//! A batch is not padded. Its texts' tokens are the rows of one matrix, and only attention looks at
//! where a text ends. So nothing in a text's embedding depends on its neighbours.

mod activation;
mod loading;
mod weights;

use std::ops::Range;

pub use activation::Activation;
use blobmath::{
    Attend, Blob, Bounds,
    DType::F32,
    Expr, Precision, Result, assign,
    nn::{Linear, Parameters},
    take,
};
pub use weights::Weights;

/// A CPU is quickest on batches of about this many tokens, whose activations stay in its caches.
pub const BATCH_TOKENS: usize = 512;

/// What `config.json` says.
pub struct Config {
    hidden_act: Activation,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    layer_norm_eps: f64,
    vocab_size: usize,
    type_vocab_size: usize,
    pub max_position_embeddings: usize,
}

pub struct Bert {
    pub config: Config,
    words: Blob,
    /// Each includes the embedding of the only token type that is used.
    positions: Blob,
    norm: Norm,
    layers: Vec<Layer>,
}

struct Layer {
    /// The three projections side by side, so that they are one product.
    query_key_value: Linear,
    attention_output: Linear,
    attention_norm: Norm,
    up: Linear,
    down: Linear,
    output_norm: Norm,
}

pub struct Norm {
    weight: Blob,
    bias: Blob,
    eps: f64,
}

impl Bert {
    /// Packs the weights of the layers. The embeddings are only looked up, and stay `f32`.
    pub fn prepare(&mut self, precision: Precision) -> Result<()> {
        let layers = self.layers.iter_mut();
        layers
            .flat_map(|it| {
                [&mut it.query_key_value, &mut it.attention_output, &mut it.up, &mut it.down]
            })
            .try_for_each(|linear| linear.prepare(precision))
    }

    /// Takes the token ids of each text, and returns the last layer's row for each token.
    pub fn encode(&self, texts: &[Vec<u32>]) -> Result<Blob> {
        let spans = spans(texts);
        let positions: Vec<u32> = texts.iter().flat_map(|text| 0..text.len() as u32).collect();
        let (words, positions) =
            (rows(&self.words, &texts.concat())?, rows(&self.positions, &positions)?);

        let mut x = self.norm.apply(&words + &positions).eval()?;
        for layer in &self.layers {
            x = layer.forward(&x, &spans, &self.config)?;
        }
        Ok(x)
    }
}

/// The rows that each text has in a batch.
pub fn spans(texts: &[Vec<u32>]) -> Vec<Range<usize>> {
    let spans = texts.iter().scan(0, |end, text| {
        *end += text.len();
        Some(*end - text.len()..*end)
    });
    spans.collect()
}

fn rows(table: &Blob, indices: &[u32]) -> Result<Blob> {
    let mut rows = Blob::zeros([indices.len(), table.shape()[1]], F32)?;
    take(Bounds::Check, indices, table, &mut rows).map(|()| rows)
}

impl Layer {
    fn forward(&self, x: &Blob, spans: &[Range<usize>], config: &Config) -> Result<Blob> {
        let heads = config.num_attention_heads;
        let attended = attend(&self.query_key_value.forward(x).eval()?, spans, heads)?;
        let x = self.attention_norm.apply(self.attention_output.forward(&attended) + x).eval()?;
        let hidden = config.hidden_act.apply(self.up.forward(&x));
        self.output_norm.apply(self.down.forward(hidden) + &x).eval()
    }
}

/// Each text attends to itself. Heads are views, so nothing is copied to split or join them.
fn attend(projected: &Blob, spans: &[Range<usize>], heads: usize) -> Result<Blob> {
    let [tokens, width] = projected.shape().dims()?;
    let depth = width / 3 / heads;
    let mut attended = Blob::zeros([tokens, width / 3], F32)?;
    for span in spans {
        let text = projected.slice(0, span.clone())?.reshape([span.len(), 3, heads, depth])?;
        let part = |which| text.clone().index(1, which)?.swap_axes(0, 1);
        let (query, key, value) = (part(0)?, part(1)?, part(2)?);
        let output = attended.slice_mut(0, span.clone())?.reshape([span.len(), heads, depth])?;
        assign(&mut output.swap_axes(0, 1)?, query.attention(key, value, Attend::new()))?;
    }
    Ok(attended)
}

impl Norm {
    pub fn apply<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        x.layer_norm(self.eps) * &self.weight + &self.bias
    }
}
