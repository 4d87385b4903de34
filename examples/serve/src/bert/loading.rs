//! A model from the files that Hugging Face's `BertModel` saves.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context as _, Result, ensure};
use blobmath::{Blob, DType::F32, Shape, copy, io};
use serde::de::DeserializeOwned;

use super::{Bert, Config, Layer, Linear, Norm};

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not valid", path.display()))
}

impl Bert {
    pub fn load(folder: &Path) -> Result<Bert> {
        let (config_path, weights_path) =
            (folder.join("config.json"), folder.join("model.safetensors"));
        let config: Config = read_json(&config_path)?;
        config.check().with_context(|| format!("{} cannot be served", config_path.display()))?;
        Weights(io::load_safetensors(&weights_path)?)
            .into_model(config)
            .with_context(|| format!("{} does not fit its config.json", weights_path.display()))
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        let positions = self.position_embedding_type.as_deref().unwrap_or("absolute");
        let kind = [&self.model_type[..], &self.hidden_act, positions];
        ensure!(
            kind == ["bert", "gelu", "absolute"],
            "its model, activation and positions are {kind:?}, but must be bert, gelu and absolute"
        );
        let (size, heads) = (self.hidden_size, self.num_attention_heads);
        ensure!(
            size > 0 && size.is_multiple_of(heads),
            "{heads} heads cannot share a size of {size}"
        );
        Ok(())
    }
}

struct Weights(BTreeMap<String, Blob>);

impl Weights {
    fn into_model(mut self, config: Config) -> Result<Bert> {
        let mut table = |kind, rows| {
            self.take(&format!("embeddings.{kind}_embeddings.weight"), [rows, config.hidden_size])
        };
        let words = table("word", config.vocab_size)?;
        let positions = table("position", config.max_position_embeddings)?;
        let types = table("token_type", config.type_vocab_size)?;
        let positions = (&positions + types.view().index(0, 0)?).eval()?;
        let norm = self.norm("embeddings", &config)?;
        let layers = (0..config.num_hidden_layers).map(|index| self.layer(index, &config));
        Ok(Bert { layers: layers.collect::<Result<_>>()?, config, words, positions, norm })
    }

    fn layer(&mut self, index: usize, config: &Config) -> Result<Layer> {
        let (size, wide) = (config.hidden_size, config.intermediate_size);
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        let projections = ["query", "key", "value"].map(|it| name(&format!("attention.self.{it}")));
        Ok(Layer {
            query_key_value: self.linear(&projections, [size, size])?,
            attention_output: self.linear(&[name("attention.output.dense")], [size, size])?,
            attention_norm: self.norm(&name("attention.output"), config)?,
            up: self.linear(&[name("intermediate.dense")], [wide, size])?,
            down: self.linear(&[name("output.dense")], [size, wide])?,
            output_norm: self.norm(&name("output"), config)?,
        })
    }

    /// One layer with the outputs of all these, each of which has this shape.
    fn linear(&mut self, names: &[String], [outputs, inputs]: [usize; 2]) -> Result<Linear> {
        let all = names.len() * outputs;
        let (mut weight, mut bias) = (Blob::zeros([all, inputs], F32)?, Blob::zeros([all], F32)?);
        for (index, name) in names.iter().enumerate() {
            let rows = index * outputs..(index + 1) * outputs;
            copy(
                self.take(&format!("{name}.weight"), [outputs, inputs])?,
                &mut weight.slice_mut(0, rows.clone())?,
            )?;
            copy(self.take(&format!("{name}.bias"), [outputs])?, &mut bias.slice_mut(0, rows)?)?;
        }
        weight.keep_packed(true);
        Ok(Linear { weight, bias })
    }

    fn norm(&mut self, owner: &str, config: &Config) -> Result<Norm> {
        let mut part = |part| self.take(&format!("{owner}.LayerNorm.{part}"), [config.hidden_size]);
        Ok(Norm { weight: part("weight")?, bias: part("bias")?, eps: config.layer_norm_eps })
    }

    fn take(&mut self, name: &str, shape: impl Into<Shape>) -> Result<Blob> {
        let (blob, shape) =
            (self.0.remove(name).with_context(|| format!("{name} is missing"))?, shape.into());
        ensure!(*blob.shape() == shape, "{name} is {}, but must be {shape}", blob.shape());
        Ok(if blob.dtype() == F32 { blob } else { blob.expr().cast(F32).eval()? })
    }
}
