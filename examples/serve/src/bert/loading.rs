//! A model from the files that Hugging Face's `BertModel` saves.

use std::path::Path;

use anyhow::Result;

use super::{Activation, Bert, Config, Layer, Weights};
use crate::settings::Settings;

impl Bert {
    pub fn load(config: &Path, weights: &Path) -> Result<Bert> {
        let config = Config::new(Settings::read(config)?)?;
        Weights::load(weights, |weights| Bert::new(config, weights))
    }

    fn new(config: Config, weights: &mut Weights) -> Result<Bert> {
        weights.rename(encoder_name)?;
        let size = config.hidden_size;
        let mut table = |kind, rows| {
            weights.take(&format!("embeddings.{kind}_embeddings.weight"), [rows, size])
        };
        let words = table("word", config.vocab_size)?;
        let positions = table("position", config.max_position_embeddings)?;
        let types = table("token_type", config.type_vocab_size)?;
        let positions = (&positions + types.view().index(0, 0)?).eval()?;
        let norm = weights.norm("embeddings.LayerNorm", size, config.layer_norm_eps)?;
        let layers = (0..config.num_hidden_layers).map(|index| Layer::new(index, &config, weights));
        Ok(Bert { layers: layers.collect::<Result<_>>()?, config, words, positions, norm })
    }
}

/// A tensor's name in today's `BertModel`, or `None` if the token embeddings do not depend on it.
fn encoder_name(name: &str) -> Option<String> {
    let name = name.strip_prefix("bert.").unwrap_or(name);
    let unused = ["pooler.dense.", "cls.predictions.", "cls.seq_relationship."];
    let is_unused =
        name == "embeddings.position_ids" || unused.iter().any(|it| name.starts_with(it));
    let name = name.replace("LayerNorm.gamma", "LayerNorm.weight");
    (!is_unused).then(|| name.replace("LayerNorm.beta", "LayerNorm.bias"))
}

impl Config {
    /// An absent key has the default of `BertConfig`. A key that `transformers` does not read is ignored.
    fn new(mut file: Settings) -> Result<Config> {
        let family: String = file.required("model_type")?;
        if family != "bert" {
            return Err(file.error("model_type", format!("is {family:?}, but must be bert")));
        }
        file.forbid_custom_loading()?;
        file.only("position_embedding_type", "absolute")?;
        for key in ["is_decoder", "is_causal", "add_cross_attention"] {
            file.only(key, false)?;
        }
        let activation: String = file.take("hidden_act")?.unwrap_or("gelu".into());
        let unsupported = format!("is {activation:?}, which is not supported");
        let config = Config {
            hidden_act: Activation::named(&activation)
                .ok_or_else(|| file.error("hidden_act", unsupported))?,
            hidden_size: file.size("hidden_size", 768)?,
            intermediate_size: file.size("intermediate_size", 3072)?,
            num_attention_heads: file.size("num_attention_heads", 12)?,
            num_hidden_layers: file.size("num_hidden_layers", 12)?,
            layer_norm_eps: file.take("layer_norm_eps")?.unwrap_or(1e-12),
            vocab_size: file.size("vocab_size", 30522)?,
            type_vocab_size: file.size("type_vocab_size", 2)?,
            max_position_embeddings: file.size("max_position_embeddings", 512)?,
        };
        if !config.hidden_size.is_multiple_of(config.num_attention_heads) {
            return Err(file.error("hidden_size", "must be a multiple of num_attention_heads"));
        }
        Ok(config)
    }
}

impl Layer {
    fn new(index: usize, config: &Config, weights: &mut Weights) -> Result<Layer> {
        let (size, wide, eps) =
            (config.hidden_size, config.intermediate_size, config.layer_norm_eps);
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        let projections = ["query", "key", "value"].map(|it| name(&format!("attention.self.{it}")));
        Ok(Layer {
            query_key_value: weights.linear(&projections, [size, size])?,
            attention_output: weights.linear(&[name("attention.output.dense")], [size, size])?,
            attention_norm: weights.norm(&name("attention.output.LayerNorm"), size, eps)?,
            up: weights.linear(&[name("intermediate.dense")], [wide, size])?,
            down: weights.linear(&[name("output.dense")], [size, wide])?,
            output_norm: weights.norm(&name("output.LayerNorm"), size, eps)?,
        })
    }
}
