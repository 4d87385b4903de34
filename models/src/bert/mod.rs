//! The encoder of BERT, RoBERTa and MPNet.
//!
//! Batches are not padded. The tokens of all sequences are the rows of one matrix, and only attention looks at where a
//! sequence ends. So a sequence's embedding does not depend on the rest of its batch.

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

/// The settings from `config.json`.
struct Config {
    family: Family,
    /// The tokenizer class that `transformers` uses unless the tokenizer's own config names another.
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
    /// The padding token of RoBERTa and MPNet. Its position is its own id, and the positions of the other tokens count
    /// up from that id plus 1.
    padding: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bert,
    Roberta,
    Mpnet,
}

/// The encoder of BERT, RoBERTa, XLM-RoBERTa or MPNet, like `BertModel` in `transformers`. It maps token ids to one
/// vector per token.
pub struct Bert {
    config: Config,
    words: Embedding,
    /// The position embeddings, with the embedding of token type 0 added in. No other token type is used.
    positions: Embedding,
    norm: LayerNorm,
    /// MPNet adds this to the attention scores of every layer.
    relative_bias: Option<Embedding>,
    layers: Vec<Layer>,
}

struct Layer {
    /// The query, key and value projections, concatenated so that they take one matmul.
    query_key_value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

impl Bert {
    /// A CPU is fastest on batches of about this many tokens, because their activations stay in its caches.
    pub const BATCH_TOKENS: usize = 512;

    /// The length of each token's vector: the model's `hidden_size`.
    pub fn width(&self) -> usize {
        self.config.hidden_size
    }

    /// The maximum number of tokens in one sequence.
    pub fn max_tokens(&self) -> usize {
        self.config
            .max_position_embeddings
            .saturating_sub(self.config.padding.map_or(0, |it| it as usize + 1))
    }

    pub(crate) fn tokenizer_class(&self) -> &'static str {
        self.config.tokenizer_class
    }

    /// Packs the layers' weights for inference in `precision`. The embeddings are only looked up, so they stay `f32`.
    pub fn prepare(&mut self, precision: Precision) -> Result<()> {
        let layers = self.layers.iter_mut();
        layers
            .flat_map(|it| {
                [&mut it.query_key_value, &mut it.attention_output, &mut it.up, &mut it.down]
            })
            .try_for_each(|linear| linear.prepare(precision))
    }

    /// Runs the encoder on the token ids of each sequence. Returns the last hidden state, with one row per token and
    /// the sequences concatenated.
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

/// The range of rows that each sequence occupies in a batch.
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

/// Self-attention within each sequence. The heads are views, so splitting and joining them copies nothing.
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
