//! A model's sizes and options, from its `config.json` or from the metadata of its GGUF file.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use blobmath::Pairs;

use crate::settings::{Metadata, Settings, texts};

/// A limit above any real model's number of layers. It bounds the memory that a damaged config can allocate.
const MAX_LAYERS: usize = 4096;

pub struct Config {
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub vocabulary: usize,
    /// The maximum context length in tokens.
    pub context: usize,
    /// Each layer's sliding window, if any: the number of positions that a token attends to, including its own.
    pub windows: Vec<Option<usize>>,
    /// Whether the queries, keys and values have a bias, and whether the projection after attention has one.
    pub has_biases: [bool; 2],
    /// Whether each head of the queries and the keys is normalised, as in Qwen3.
    pub has_head_norms: bool,
    pub pairs: Pairs,
    pub eps: f64,
    pub rotary_base: f64,
    pub scaling: RopeScaling,
    /// Whether the embedding and the output head share one matrix, if the file has only one of them.
    pub is_tied: bool,
}

/// RoPE scaling: how the rotary frequencies are lowered, for a longer context than the model was first trained on.
#[derive(Clone, Copy)]
pub enum RopeScaling {
    Linear(f64),
    /// Llama 3's scaling. A frequency that makes fewer than `turns[0]` full turns in the original `context` is divided
    /// by `factor`. Above `turns[1]` turns it is unchanged, and in between the two are blended.
    Llama3 {
        factor: f64,
        context: f64,
        turns: [f64; 2],
    },
}

impl RopeScaling {
    pub fn of(self, frequency: f64) -> f64 {
        match self {
            RopeScaling::Linear(factor) => frequency / factor,
            RopeScaling::Llama3 { factor, context, turns: [few, many] } => {
                let kept = ((context * frequency / TAU - few) / (many - few)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}

impl Config {
    /// An absent key takes the default of the family's config class in `transformers`. Keys that `transformers` does
    /// not read are ignored.
    pub fn from_json(mut file: Settings) -> Result<Config> {
        let family: String = file.required("model_type")?;
        // The family's defaults for the MLP width, the context length, the vocabulary size and the key-value heads.
        let (hidden, context, vocabulary, key_heads) = match &family[..] {
            "llama" => (11_008, 2048, 32_000, None),
            "mistral" => (14_336, 131_072, 32_000, Some(8)),
            "qwen2" | "qwen3" => (22_016, 32_768, 151_936, Some(32)),
            other => {
                bail!("its model_type is {other:?}, but must be llama, mistral, qwen2 or qwen3")
            }
        };
        file.forbid_custom_loading()?;
        file.forbid(&["attention_chunk_size"])?;
        if family == "mistral" {
            file.only("attention_bias", false)?;
        }
        let has_bias = file.take("attention_bias")?.unwrap_or(false);
        file.only("mlp_bias", false)?;
        file.only("is_causal", true)?;
        if file.values.get("hidden_act").is_none_or(|name| name != "swish") {
            file.only("hidden_act", "silu")?;
        }
        // An explicit null means one key-value head per query head, whatever the family's default is.
        file.values.entry("num_key_value_heads").or_insert(key_heads.into());
        let context = file.size("max_position_embeddings", context)?;
        let windows = windows(&mut file, &family, context)?;
        let (rotary_base, scaling) = rotation(&mut file, context)?;
        let (width, heads) =
            (file.size("hidden_size", 4096)?, file.size("num_attention_heads", 32)?);
        Ok(Config {
            width,
            hidden: file.size("intermediate_size", hidden)?,
            heads,
            key_heads: file.size("num_key_value_heads", heads)?,
            head_width: file
                .size("head_dim", if family == "qwen3" { 128 } else { width / heads })?,
            vocabulary: file.size("vocab_size", vocabulary)?,
            context,
            windows,
            has_biases: if family == "qwen2" { [true, false] } else { [has_bias; 2] },
            has_head_norms: family == "qwen3",
            pairs: Pairs::Halves,
            eps: file.take("rms_norm_eps")?.unwrap_or(1e-6),
            rotary_base,
            scaling,
            is_tied: file.take("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    /// An absent key takes llama.cpp's default. An unknown key with the family's prefix is an error.
    pub fn from_gguf(metadata: &Metadata) -> Result<Config> {
        let family: String =
            Settings::of_gguf(metadata, "general.").required("general.architecture")?;
        ensure!(
            ["llama", "qwen2", "qwen3"].contains(&&family[..]),
            "its architecture is {family:?}, but must be llama, qwen2 or qwen3"
        );
        let key = |name: &str| format!("{family}.{name}");
        let mut file = Settings::of_gguf(metadata, &key(""));
        let factor = file.take(&key("rope.scaling.factor"))?;
        let factor = factor.or(file.take(&key("rope.scale_linear"))?).filter(|&it| it != 0.0);
        let scaling = match file.take::<String>(&key("rope.scaling.type"))?.as_deref() {
            Some("none") => 1.0,
            Some("linear") | None => factor.unwrap_or(1.0),
            Some(other) => bail!("its {family}.rope.scaling.type is {other:?}, but must be linear"),
        };
        ensure!(
            scaling > 0.0,
            "its {family}.rope.scaling.factor is {scaling}, but must be above 0"
        );
        let width = file.size(&key("embedding_length"), None)?;
        let heads = file.size(&key("attention.head_count"), None)?;
        let config = Config {
            windows: vec![None; layers(&mut file, &key("block_count"), None)?],
            width,
            hidden: file.size(&key("feed_forward_length"), None)?,
            heads,
            key_heads: file.size(&key("attention.head_count_kv"), heads)?,
            head_width: file.size(&key("attention.key_length"), width / heads)?,
            vocabulary: texts(metadata, "tokenizer.ggml.tokens")?.len(),
            context: file.size(&key("context_length"), None)?,
            has_biases: [family == "qwen2", false],
            has_head_norms: family == "qwen3",
            // llama.cpp's converter reorders the rows of a Llama's queries and keys.
            pairs: if family == "llama" { Pairs::Neighbours } else { Pairs::Halves },
            eps: file.required(&key("attention.layer_norm_rms_epsilon"))?,
            rotary_base: file.take(&key("rope.freq_base"))?.unwrap_or(1e4),
            scaling: RopeScaling::Linear(scaling),
            is_tied: true,
        };
        for (name, supported) in [
            ("attention.causal", 1),
            ("attention.value_length", config.head_width),
            ("expert_count", 0),
            ("expert_used_count", 0),
            ("rope.dimension_count", config.head_width),
            ("rope.scaling.attn_factor", 1),
        ] {
            file.only(&key(name), supported)?;
        }
        // These do not change the result with linear scaling or none.
        let harmless = [
            "rope.scaling.finetuned",
            "rope.scaling.original_context_length",
            "tensor_data_layout",
            "vocab_size",
        ];
        file.finish(&harmless.map(key).each_ref().map(String::as_str))?;
        Ok(config)
    }
}

fn layers(file: &mut Settings, key: &str, default: Option<usize>) -> Result<usize> {
    match file.size(key, default)? {
        layers @ ..=MAX_LAYERS => Ok(layers),
        layers => Err(file.error(key, format!("is {layers}, but the limit is {MAX_LAYERS}"))),
    }
}

/// The sliding window of each layer.
fn windows(file: &mut Settings, family: &str, context: usize) -> Result<Vec<Option<usize>>> {
    let layers = layers(file, "num_hidden_layers", Some(32))?;
    let is_qwen = family.starts_with("qwen");
    if is_qwen && file.take("use_sliding_window")? != Some(true) {
        file.values.remove("sliding_window");
    } else if family != "llama" {
        // A null means no window.
        file.values.entry("sliding_window").or_insert(4096.into());
    }
    let window = Some(file.size("sliding_window", usize::MAX)?).filter(|&it| it < context);
    if !is_qwen {
        file.forbid(&["layer_types"])?;
        // `transformers` applies a Llama's window to its key-value cache but not to its prompt.
        ensure!(
            family == "mistral" || window.is_none(),
            "it has a sliding_window, which a model_type of llama cannot have"
        );
        return Ok(vec![window; layers]);
    }
    let Some(kinds) = file.take::<Vec<String>>("layer_types")? else {
        let first: usize = file.take("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    let window_of = |kind: &String| match &kind[..] {
        "full_attention" => Some(None),
        "sliding_attention" => Some(window),
        _ => None,
    };
    let windows =
        kinds.iter().map(window_of).collect::<Option<Vec<_>>>().filter(|it| it.len() == layers);
    windows.ok_or_else(|| {
        file.error("layer_types", "must be full_attention or sliding_attention for each layer")
    })
}

/// Reads the base of the rotary embedding and its scaling, whose keys differ between versions of `transformers`.
fn rotation(file: &mut Settings, context: usize) -> Result<(f64, RopeScaling)> {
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
    let scaling = match kind.as_deref().unwrap_or("default") {
        "default" => RopeScaling::Linear(1.0),
        "linear" => RopeScaling::Linear(positive("factor")?),
        "llama3" => {
            let turns = [positive("low_freq_factor")?, positive("high_freq_factor")?];
            ensure!(turns[0] <= turns[1], "its high_freq_factor is below its low_freq_factor");
            RopeScaling::Llama3 { factor: positive("factor")?, context, turns }
        }
        other => bail!("its rope_type is {other:?}, but must be default, linear or llama3"),
    };
    rope.finish(&[])?;
    Ok((base, scaling))
}
