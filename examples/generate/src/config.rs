//! A model's sizes, from its `config.json` or from the metadata of its GGUF file.

use std::{collections::BTreeMap, f64::consts::TAU};

use anyhow::{Context as _, Result, bail, ensure};
use blobmath::io;
use serde_json::Value;

pub type Metadata = BTreeMap<String, io::Value>;

pub struct Config {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub vocabulary: usize,
    /// The most positions.
    pub context: usize,
    pub eps: f64,
    pub rotary_base: f64,
    pub stretch: Stretch,
    /// Whether the embedding is the head too, whatever else the file holds.
    pub is_tied: bool,
    /// The tokens that end a text.
    pub ends: Vec<u32>,
}

/// How rotations are slowed for a longer context than the model first had.
#[derive(Clone, Copy)]
pub enum Stretch {
    Evenly(f64),
    /// Llama 3 slows those that turn less often in that context than the first of the `turns`, and
    /// blends up to the second.
    SlowOnes {
        factor: f64,
        context: f64,
        turns: [f64; 2],
    },
}

impl Stretch {
    pub fn of(self, frequency: f64) -> f64 {
        match self {
            Stretch::Evenly(factor) => frequency / factor,
            Stretch::SlowOnes { factor, context, turns: [few, many] } => {
                let kept = ((context * frequency / TAU - few) / (many - few)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}

impl Config {
    pub fn from_json(json: &Value) -> Result<Config> {
        let family = json["model_type"].as_str().context("it has no model_type")?;
        ensure!(
            ["llama", "mistral"].contains(&family),
            "its model_type is {family:?}, but must be llama or mistral"
        );
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "its hidden_act is {activation:?}, but must be silu");
        let size = |key: &str, default: Option<usize>| size(key, json[key].as_f64(), default);

        // Its name has changed between versions of transformers.
        let rope = &json
            [if json["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" }];
        let number = |key: &str| {
            rope[key].as_f64().with_context(|| format!("its rope scaling has no {key}"))
        };
        let stretch =
            match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
                "default" => Stretch::Evenly(1.0),
                "linear" => Stretch::Evenly(number("factor")?),
                "llama3" => Stretch::SlowOnes {
                    factor: number("factor")?,
                    context: number("original_max_position_embeddings")?,
                    turns: [number("low_freq_factor")?, number("high_freq_factor")?],
                },
                other => bail!("its rope scaling is {other:?}, but must be linear or llama3"),
            };
        let (width, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let ends = json["eos_token_id"]
            .as_array()
            .map_or(std::slice::from_ref(&json["eos_token_id"]), |it| it);
        Ok(Config {
            layers: size("num_hidden_layers", None)?,
            width,
            hidden: size("intermediate_size", None)?,
            heads,
            key_heads: size("num_key_value_heads", Some(heads))?,
            head_width: size("head_dim", Some(width / heads))?,
            vocabulary: size("vocab_size", None)?,
            // Within its window, a sliding window changes nothing.
            context: size("max_position_embeddings", None)?
                .min(size("sliding_window", Some(usize::MAX))?),
            eps: json["rms_norm_eps"].as_f64().unwrap_or(1e-6),
            rotary_base: rope["rope_theta"].as_f64().or(json["rope_theta"].as_f64()).unwrap_or(1e4),
            stretch,
            is_tied: json["tie_word_embeddings"] == true,
            ends: ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
        })
    }

    pub fn from_gguf(metadata: &Metadata) -> Result<Config> {
        let text = |key: &str| metadata.get(key).and_then(io::Value::text);
        let number = |key: &str| metadata.get(key).and_then(io::Value::number);
        let size = |key: &str, default: Option<usize>| size(key, number(key), default);
        let family = text("general.architecture").context("it has no general.architecture")?;
        ensure!(family == "llama", "its architecture is {family:?}, but must be llama");
        ensure!(
            number("split.count").is_none_or(|it| it <= 1.0),
            "it is a part of a model: join the parts with llama-gguf-split"
        );
        ensure!(
            number("llama.expert_count").is_none_or(|it| it == 0.0),
            "it is a mixture of experts, which is not supported"
        );
        let stretch = match text("llama.rope.scaling.type").unwrap_or("linear") {
            "none" => 1.0,
            "linear" => number("llama.rope.scaling.factor")
                .or(number("llama.rope.scale_linear"))
                .filter(|&it| it != 0.0)
                .unwrap_or(1.0),
            other => bail!("its rope scaling is {other:?}, but must be linear"),
        };
        let (width, heads) =
            (size("llama.embedding_length", None)?, size("llama.attention.head_count", None)?);
        let head_width = size("llama.attention.key_length", Some(width / heads))?;
        ensure!(
            size("llama.rope.dimension_count", Some(head_width))? == head_width,
            "it rotates only a part of each head"
        );
        let ends =
            ["eos", "eot", "eom"].map(|end| number(&format!("tokenizer.ggml.{end}_token_id")));
        Ok(Config {
            layers: size("llama.block_count", None)?,
            width,
            hidden: size("llama.feed_forward_length", None)?,
            heads,
            key_heads: size("llama.attention.head_count_kv", Some(heads))?,
            head_width,
            vocabulary: texts(metadata, "tokenizer.ggml.tokens")?.len(),
            context: size("llama.context_length", None)?,
            eps: number("llama.attention.layer_norm_rms_epsilon")
                .context("it has no epsilon for its norms")?,
            rotary_base: number("llama.rope.freq_base").unwrap_or(1e4),
            stretch: Stretch::Evenly(stretch),
            is_tied: false,
            ends: ends.into_iter().flatten().map(|id| id as u32).collect(),
        })
    }
}

pub fn texts<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key) {
        Some(io::Value::Texts(texts)) => Ok(texts),
        _ => bail!("it has no texts called {key}"),
    }
}

fn size(key: &str, value: Option<f64>, default: Option<usize>) -> Result<usize> {
    let Some(value) = value else {
        return default.with_context(|| format!("it has no number called {key}"));
    };
    ensure!(
        value >= 1.0 && value.fract() == 0.0,
        "its {key} is {value}, but must be a whole number above 0"
    );
    Ok(value as usize)
}
