//! A model's sizes and options, from its `config.json` or from the metadata of its GGUF file.

use std::{collections::BTreeMap, f64::consts::TAU};

use anyhow::{Result, bail, ensure};
use blobmath::io;
use serde_json::Value;

use crate::settings::Settings;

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
    /// The most positions that a token attends to, its own included.
    pub sliding_window: usize,
    pub eps: f64,
    pub rotary_base: f64,
    pub stretch: Stretch,
    /// Whether the embedding and the head are one matrix if the file has only one of them.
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
    /// An absent key has the default of `LlamaConfig` or `MistralConfig`. A key that `transformers`
    /// does not read is ignored. The tokens that end a text are left to the caller.
    pub fn from_json(mut file: Settings) -> Result<Config> {
        let is_mistral = match &file.required::<String>("model_type")?[..] {
            "llama" => false,
            "mistral" => true,
            other => bail!("its model_type is {other:?}, but must be llama or mistral"),
        };
        file.forbid_custom_loading()?;
        file.forbid(&["layer_types", "attention_chunk_size"])?;
        file.only("attention_bias", false)?;
        file.only("mlp_bias", false)?;
        file.only("is_causal", true)?;
        if file.values.get("hidden_act").is_none_or(|name| name != "swish") {
            file.only("hidden_act", "silu")?;
        }
        if is_mistral {
            // For these two keys, null differs from absent.
            file.values.entry("sliding_window").or_insert(4096.into());
            file.values.entry("num_key_value_heads").or_insert(8.into());
        }
        let (hidden, context) = if is_mistral { (14_336, 131_072) } else { (11_008, 2048) };
        let context = file.size("max_position_embeddings", context)?;
        let sliding_window = file.size("sliding_window", usize::MAX)?;
        // `transformers` applies a Llama's window to its cache of keys, but not to its prompt.
        ensure!(
            is_mistral || sliding_window >= context,
            "it has a sliding_window, which only a model_type of mistral can have"
        );
        let (rotary_base, stretch) = rotation(&mut file, context)?;
        let (width, heads) =
            (file.size("hidden_size", 4096)?, file.size("num_attention_heads", 32)?);
        Ok(Config {
            layers: file.size("num_hidden_layers", 32)?,
            width,
            hidden: file.size("intermediate_size", hidden)?,
            heads,
            key_heads: file.size("num_key_value_heads", heads)?,
            head_width: file.size("head_dim", width / heads)?,
            vocabulary: file.size("vocab_size", 32_000)?,
            context,
            sliding_window,
            eps: file.take("rms_norm_eps")?.unwrap_or(1e-6),
            rotary_base,
            stretch,
            is_tied: file.take("tie_word_embeddings")?.unwrap_or(false),
            ends: Vec::new(),
        })
    }

    /// An absent key has llama.cpp's default, and an unknown key under `llama.` is refused.
    pub fn from_gguf(metadata: &Metadata) -> Result<Config> {
        let mut all = gguf_settings(metadata, "");
        let family: String = all.required("general.architecture")?;
        ensure!(family == "llama", "its architecture is {family:?}, but must be llama");
        all.forbid(&["tokenizer.ggml.suppress_tokens"])?;
        if all.take::<String>("tokenizer.ggml.model")?.is_some_and(|it| it == "llama") {
            all.values.entry("tokenizer.ggml.eos_token_id").or_insert(2.into());
        }
        let mut ends = Vec::new();
        for end in ["eos", "eot", "eom"] {
            ends.extend(all.take::<u32>(&format!("tokenizer.ggml.{end}_token_id"))?);
        }

        let mut file = gguf_settings(metadata, "llama.");
        let factor = file.take("llama.rope.scaling.factor")?;
        let factor = factor.or(file.take("llama.rope.scale_linear")?).filter(|&it| it != 0.0);
        let stretch = match file.take::<String>("llama.rope.scaling.type")?.as_deref() {
            Some("none") => 1.0,
            Some("linear") | None => factor.unwrap_or(1.0),
            Some(other) => bail!("its llama.rope.scaling.type is {other:?}, but must be linear"),
        };
        ensure!(stretch > 0.0, "its llama.rope.scaling.factor is {stretch}, but must be above 0");
        let width = file.size("llama.embedding_length", None)?;
        let heads = file.size("llama.attention.head_count", None)?;
        let config = Config {
            layers: file.size("llama.block_count", None)?,
            width,
            hidden: file.size("llama.feed_forward_length", None)?,
            heads,
            key_heads: file.size("llama.attention.head_count_kv", heads)?,
            head_width: file.size("llama.attention.key_length", width / heads)?,
            vocabulary: texts(metadata, "tokenizer.ggml.tokens")?.len(),
            context: file.size("llama.context_length", None)?,
            sliding_window: usize::MAX,
            eps: file.required("llama.attention.layer_norm_rms_epsilon")?,
            rotary_base: file.take("llama.rope.freq_base")?.unwrap_or(1e4),
            stretch: Stretch::Evenly(stretch),
            is_tied: true,
            ends,
        };
        for (key, supported) in [
            ("llama.attention.causal", 1),
            ("llama.attention.value_length", config.head_width),
            ("llama.expert_count", 0),
            ("llama.expert_used_count", 0),
            ("llama.rope.dimension_count", config.head_width),
            ("llama.rope.scaling.attn_factor", 1),
        ] {
            file.only(key, supported)?;
        }
        // These do not change the result of a Llama with linear scaling or none.
        file.finish(&[
            "llama.rope.scaling.finetuned",
            "llama.rope.scaling.original_context_length",
            "llama.tensor_data_layout",
            "llama.vocab_size",
        ])?;
        Ok(config)
    }
}

/// Reads the base of the rotary embedding and its scaling, whose keys differ between versions of `transformers`.
fn rotation(file: &mut Settings, context: usize) -> Result<(f64, Stretch)> {
    let mut rope = Settings::default();
    for key in ["rope_scaling", "rope_parameters"] {
        if rope.values.is_empty() {
            let source = format!("the {key} of {}", file.source);
            rope = Settings { source, values: file.take(key)?.unwrap_or_default() };
        }
    }
    file.only("partial_rotary_factor", 1)?;
    rope.only("partial_rotary_factor", 1)?;
    let base = rope.take("rope_theta")?.or(file.take("rope_theta")?).unwrap_or(1e4);
    let kind: Option<String> = rope.take("rope_type")?.or(rope.take("type")?);
    let key = "original_max_position_embeddings";
    let context = file.size(key, rope.size(key, context)?)? as f64;
    let mut positive = |key: &str| match rope.required::<f64>(key)? {
        value if value > 0.0 => Ok(value),
        value => Err(rope.error(key, format!("is {value}, but must be above 0"))),
    };
    let stretch = match kind.as_deref().unwrap_or("default") {
        "default" => Stretch::Evenly(1.0),
        "linear" => Stretch::Evenly(positive("factor")?),
        "llama3" => {
            let turns = [positive("low_freq_factor")?, positive("high_freq_factor")?];
            ensure!(turns[0] <= turns[1], "its high_freq_factor is below its low_freq_factor");
            Stretch::SlowOnes { factor: positive("factor")?, context, turns }
        }
        other => bail!("its rope_type is {other:?}, but must be default, linear or llama3"),
    };
    rope.finish(&[])?;
    Ok((base, stretch))
}

/// The GGUF keys that start with `prefix`. A flag is 0 or 1, and an array is a placeholder.
pub fn gguf_settings(metadata: &Metadata, prefix: &str) -> Settings {
    let to_json = |value: &io::Value| match (value.text(), value.number()) {
        (Some(text), _) => text.into(),
        (_, Some(number)) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).into(),
        (_, Some(number)) if number.is_finite() => number.into(),
        (_, Some(number)) => number.to_string().into(),
        _ => Value::from(["..."]),
    };
    let chosen = metadata.iter().filter(|(key, _)| key.starts_with(prefix));
    let values = chosen.map(|(key, value)| (key.clone(), to_json(value))).collect();
    Settings { source: "the GGUF metadata".into(), values }
}

pub fn texts<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key) {
        Some(io::Value::Texts(texts)) => Ok(texts),
        _ => bail!("it has no texts called {key}"),
    }
}
