//! The encoder of BERT, RoBERTa and MPNet.
//!
//! A batch is not padded. Its texts' tokens are the rows of one matrix, and only attention looks at
//! where a text ends. So nothing in a text's embedding depends on its neighbours.

mod activation;
mod loading;
mod relative;
mod weights;

use std::ops::Range;

pub(crate) use activation::Activation;
use blobmath::{
    Attend, Blob,
    DType::F32,
    Precision, Result, assign,
    nn::{Embedding, LayerNorm, Linear, Parameters},
};
pub(crate) use weights::Weights;

/// What `config.json` says.
struct Config {
    family: Family,
    /// The class that `transformers` takes unless the tokenizer's own config names one.
    tokenizer_class: &'static str,
    hidden_act: Activation,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    layer_norm_eps: f64,
    vocab_size: usize,
    type_vocab_size: usize,
    relative_attention_num_buckets: usize,
    max_position_embeddings: usize,
    /// RoBERTa and MPNet give this token its own id as its position, and count the others from the next.
    padding: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bert,
    Roberta,
    Mpnet,
}

/// The encoder of BERT, RoBERTa, XLM-RoBERTa or MPNet: from token ids to a vector for each token.
pub struct Bert {
    config: Config,
    words: Embedding,
    /// Each includes the embedding of the only token type that is used.
    positions: Embedding,
    norm: LayerNorm,
    /// MPNet adds this to the attention scores of every layer.
    relative_bias: Option<Embedding>,
    layers: Vec<Layer>,
}

struct Layer {
    /// The three projections side by side, so that they are one product.
    query_key_value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

impl Bert {
    /// A CPU is quickest on batches of about this many tokens, whose activations stay in its caches.
    pub const BATCH_TOKENS: usize = 512;

    /// The length of a token's vector.
    pub fn width(&self) -> usize {
        self.config.hidden_size
    }

    /// The most tokens that a text may have.
    pub fn max_tokens(&self) -> usize {
        self.config
            .max_position_embeddings
            .saturating_sub(self.config.padding.map_or(0, |it| it as usize + 1))
    }

    pub(crate) fn tokenizer_class(&self) -> &'static str {
        self.config.tokenizer_class
    }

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
        let (ids, positions) =
            (texts.concat(), Vec::from_iter(texts.iter().flat_map(|text| self.positions_of(text))));
        let longest = texts.iter().map(Vec::len).max().unwrap_or(0);
        let bias =
            self.relative_bias.as_ref().map(|table| relative::bias(table, longest)).transpose()?;

        let mut x = self
            .norm
            .forward(self.words.forward(&ids) + self.positions.forward(&positions))
            .eval()?;
        for layer in &self.layers {
            x = layer.forward(&x, &spans, bias.as_ref(), &self.config)?;
        }
        Ok(x)
    }

    fn positions_of(&self, text: &[u32]) -> impl Iterator<Item = u32> {
        let padding = self.config.padding;
        let mut next = padding.map_or(0, |it| it.saturating_add(1))..;
        text.iter().filter_map(move |&id| if padding == Some(id) { padding } else { next.next() })
    }
}

/// The rows that each text has in a batch.
pub(crate) fn spans(texts: &[Vec<u32>]) -> Vec<Range<usize>> {
    let spans = texts.iter().scan(0, |end, text| {
        *end += text.len();
        Some(*end - text.len()..*end)
    });
    spans.collect()
}

impl Layer {
    fn forward(
        &self,
        x: &Blob,
        spans: &[Range<usize>],
        bias: Option<&Blob>,
        config: &Config,
    ) -> Result<Blob> {
        let heads = config.num_attention_heads;
        let attended = attend(&self.query_key_value.forward(x).eval()?, spans, bias, heads)?;
        let x = self.attention_norm.forward(self.attention_output.forward(&attended) + x).eval()?;
        let hidden = config.hidden_act.apply(self.up.forward(&x));
        self.output_norm.forward(self.down.forward(hidden) + &x).eval()
    }
}

/// Each text attends to itself. Heads are views, so nothing is copied to split or join them.
fn attend(
    projected: &Blob,
    spans: &[Range<usize>],
    bias: Option<&Blob>,
    heads: usize,
) -> Result<Blob> {
    let [tokens, width] = projected.shape().dims()?;
    let depth = width / 3 / heads;
    let mut attended = Blob::zeros([tokens, width / 3], F32)?;
    for span in spans {
        let text = projected.slice(0, span.clone())?.reshape([span.len(), 3, heads, depth])?;
        let part = |which| text.clone().index(1, which)?.swap_axes(0, 1);
        let (query, key, value) = (part(0)?, part(1)?, part(2)?);
        let output = attended.slice_mut(0, span.clone())?.reshape([span.len(), heads, depth])?;
        let how = bias.into_iter().fold(Attend::new(), |how, bias| {
            how.mask(bias.expr().slice(1, ..span.len()).slice(2, ..span.len()))
        });
        assign(&mut output.swap_axes(0, 1)?, query.attention(key, value, how))?;
    }
    Ok(attended)
}
