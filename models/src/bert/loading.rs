//! Loads a BERT-style encoder from the files that `transformers` saves.

use std::path::PathBuf;

use anyhow::Result;

use blobmath::nn::Embedding;

use super::{Activation, Bert, Config, Family, Layer, Weights};
use crate::{hub, settings::Settings};

impl Bert {
    /// Loads the encoder of a model from the Hugging Face Hub or a local folder.
    pub fn open(model: &str) -> Result<Bert> {
        Bert::load(|file| hub::file(model, file))
    }

    /// `path_of` finds a file by its name.
    pub(crate) fn load(path_of: impl Fn(&str) -> Result<PathBuf>) -> Result<Bert> {
        let config = Config::new(Settings::read(&path_of("config.json")?)?)?;
        Weights::load(&path_of("model.safetensors")?, |weights| Bert::new(config, weights))
    }

    fn new(config: Config, weights: &mut Weights) -> Result<Bert> {
        weights.rename(encoder_name)?;
        let size = config.hidden_size;
        let mut table = |kind, rows| {
            weights.take(&format!("embeddings.{kind}_embeddings.weight"), [rows, size])
        };
        let words = Embedding::from_weights(table("word", config.vocab_size)?)?;
        let (mut positions, mut relative_bias) =
            (table("position", config.max_position_embeddings)?, None);
        if config.family == Family::Mpnet {
            let shape = [config.relative_attention_num_buckets, config.num_attention_heads];
            relative_bias = Some(Embedding::from_weights(
                weights.take("encoder.relative_attention_bias.weight", shape)?,
            )?);
        } else {
            positions = (&positions
                + table("token_type", config.type_vocab_size)?.view().index(0, 0)?)
            .eval()?;
        }
        let positions = Embedding::from_weights(positions)?;
        let norm = weights.norm("embeddings.LayerNorm", size, config.layer_norm_eps)?;
        let layers = (0..config.num_hidden_layers).map(|index| Layer::new(index, &config, weights));
        Ok(Bert {
            layers: layers.collect::<Result<_>>()?,
            config,
            words,
            positions,
            norm,
            relative_bias,
        })
    }
}

/// Maps a tensor's name to its name in the bare encoder of current `transformers`. Returns `None` for a tensor that the
/// token embeddings do not depend on.
fn encoder_name(name: &str) -> Option<String> {
    let name =
        ["bert.", "roberta.", "mpnet."].iter().find_map(|it| name.strip_prefix(it)).unwrap_or(name);
    let unused = ["pooler.dense.", "cls.predictions.", "cls.seq_relationship.", "lm_head."];
    let is_unused =
        name == "embeddings.position_ids" || unused.iter().any(|it| name.starts_with(it));
    let name = name.replace("LayerNorm.gamma", "LayerNorm.weight");
    (!is_unused).then(|| name.replace("LayerNorm.beta", "LayerNorm.bias"))
}

impl Config {
    /// An absent key takes the default of the family's config class. Keys that `transformers` does not read are
    /// ignored.
    fn new(mut file: Settings) -> Result<Config> {
        let (family, vocabulary, tokenizer_class) = match &file.required::<String>("model_type")?[..]
        {
            "bert" => (Family::Bert, 30_522, "BertTokenizer"),
            "roberta" => (Family::Roberta, 50_265, "RobertaTokenizer"),
            "xlm-roberta" => (Family::Roberta, 30_522, "XLMRobertaTokenizer"),
            "mpnet" => (Family::Mpnet, 30_527, "MPNetTokenizer"),
            other => {
                let fault =
                    format!("is {other:?}, but must be bert, roberta, xlm-roberta or mpnet");
                return Err(file.error("model_type", fault));
            }
        };
        file.forbid_custom_loading()?;
        file.only("position_embedding_type", "absolute")?;
        for key in ["is_decoder", "is_causal", "add_cross_attention"] {
            file.only(key, false)?;
        }
        let activation: String = file.take("hidden_act")?.unwrap_or("gelu".into());
        let unsupported = format!("is {activation:?}, which is not supported");
        let config = Config {
            family,
            tokenizer_class,
            padding: match family {
                Family::Bert => None,
                Family::Roberta => Some(file.take("pad_token_id")?.unwrap_or(1)),
                Family::Mpnet => Some(1),
            },
            relative_attention_num_buckets: file.size("relative_attention_num_buckets", 32)?,
            hidden_act: Activation::named(&activation)
                .ok_or_else(|| file.error("hidden_act", unsupported))?,
            hidden_size: file.size("hidden_size", 768)?,
            intermediate_size: file.size("intermediate_size", 3072)?,
            num_attention_heads: file.size("num_attention_heads", 12)?,
            num_hidden_layers: file.size("num_hidden_layers", 12)?,
            layer_norm_eps: file.take("layer_norm_eps")?.unwrap_or(1e-12),
            vocab_size: file.size("vocab_size", vocabulary)?,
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
        let parts = match config.family {
            Family::Mpnet => ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"],
            _ => ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"],
        };
        let [projections @ .., output, norm] = parts.map(|part| name(&format!("attention.{part}")));
        Ok(Layer {
            query_key_value: weights.linear(&projections, [size, size])?,
            attention_output: weights.linear(&[output], [size, size])?,
            attention_norm: weights.norm(&norm, size, eps)?,
            up: weights.linear(&[name("intermediate.dense")], [wide, size])?,
            down: weights.linear(&[name("output.dense")], [size, wide])?,
            output_norm: weights.norm(&name("output.LayerNorm"), size, eps)?,
        })
    }
}
