//! The list in `modules.json`, and the modules of sentence-transformers that may follow the pooling.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use blobmath::{
    Blob, Reducer,
    nn::{LayerNorm, Linear},
};
use serde::Deserialize;

use crate::{
    bert::{Activation, Weights},
    hub,
    settings::{Settings, read_json},
};

/// An entry of `modules.json`.
#[derive(Deserialize)]
pub struct Entry {
    /// The module's Python class.
    #[serde(rename = "type")]
    pub class: String,
    /// The module's folder within the model's.
    path: String,
    #[serde(skip)]
    model: String,
}

impl Entry {
    pub fn read_all(model: &str) -> Result<Vec<Entry>> {
        let mut entries: Vec<Entry> = read_json(&hub::file(model, "modules.json")?)?;
        for Entry { path, model: owner, .. } in &mut entries {
            ensure!(
                hub::stays_inside(path),
                "modules.json has the path {path:?}, which is outside the model's folder"
            );
            *owner = model.into();
        }
        Ok(entries)
    }

    /// The class name without its package path, which differs between versions. `None` for a class from any other
    /// library.
    pub fn kind(&self) -> Option<&str> {
        self.class.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        hub::file(&self.model, &self.within(name))
    }

    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        hub::optional_file(&self.model, &self.within(name))
    }

    fn within(&self, name: &str) -> String {
        let folders = self.path.split('/').filter(|folder| !["", "."].contains(folder));
        Vec::from_iter(folders.chain([name])).join("/")
    }
}

/// A module that maps each sentence embedding to another.
pub enum Module {
    Dense(Box<Dense>),
    LayerNorm(Box<LayerNorm>),
    Normalize,
}

pub struct Dense {
    linear: Linear,
    activation: Activation,
    has_residual: bool,
    /// Maps the residual to the width of the output, if the input has another width.
    projection: Option<Linear>,
}

impl Module {
    /// `width` is the length of the input, and becomes the length of the output. Dropout gives `None`.
    pub fn load(entry: &Entry, width: &mut usize) -> Result<Option<Module>> {
        Ok(Some(match entry.kind() {
            Some("Dense") => Module::Dense(Dense::load(entry, width)?.into()),
            Some("Dropout") => return Ok(None),
            Some("LayerNorm") => {
                let mut file = Settings::read(&entry.file("config.json")?)?;
                file.only("dimension", *width)?;
                file.finish(&[])?;
                // The epsilon is the default of `torch.nn.LayerNorm`.
                let build = |weights: &mut Weights| weights.norm("norm", *width, 1e-5);
                Module::LayerNorm(Weights::load(&entry.file("model.safetensors")?, build)?.into())
            }
            Some("Normalize") => {
                finish(Settings::read_optional(entry.optional_file("config.json")?)?)?;
                Module::Normalize
            }
            _ => bail!(
                "modules.json lists {:?} after the pooling, where only Dense, Dropout, LayerNorm \
                 and Normalize are supported",
                entry.class
            ),
        }))
    }

    pub fn apply(&self, x: &Blob) -> blobmath::Result<Blob> {
        match self {
            Module::Dense(dense) => {
                let output = dense.activation.apply(dense.linear.forward(x));
                match &dense.projection {
                    Some(projection) => output + projection.forward(x),
                    None if dense.has_residual => output + x,
                    None => output,
                }
            }
            Module::LayerNorm(norm) => norm.forward(x),
            Module::Normalize => {
                x / x.expr().square().reduce(Reducer::Sum, &[1]).sqrt().maximum(1e-12)
            }
        }
        .eval()
    }
}

impl Dense {
    fn load(entry: &Entry, width: &mut usize) -> Result<Dense> {
        let mut file = Settings::read(&entry.file("config.json")?)?;
        file.only("in_features", *width)?;
        let shape = [file.size("out_features", None)?, *width];
        let has_bias = file.take("bias")?.unwrap_or(true);
        let has_residual = file.take("use_residual")?.unwrap_or(false);
        let class: String = file.take("activation_function")?.unwrap_or("torch.nn.Tanh".into());
        let activation = match class.strip_prefix("torch.nn.").and_then(|it| it.rsplit('.').next())
        {
            Some("Identity") => Activation::Identity,
            Some("GELU") => Activation::Gelu,
            Some("ReLU") => Activation::Relu,
            Some("Sigmoid") => Activation::Sigmoid,
            Some("SiLU") => Activation::Silu,
            Some("Tanh") => Activation::Tanh,
            _ => {
                let fault = format!("is {class:?}, which is not supported");
                return Err(file.error("activation_function", fault));
            }
        };
        finish(file)?;
        *width = shape[0];
        Weights::load(&entry.file("model.safetensors")?, |weights| {
            let linear = if has_bias {
                weights.linear(&["linear"], shape)?
            } else {
                weights.linear_without_bias("linear", shape)?
            };
            let projection = (has_residual && shape[0] != shape[1])
                .then(|| weights.linear_without_bias("residual", shape))
                .transpose()?;
            Ok(Dense { linear, activation, has_residual, projection })
        })
    }
}

/// Rejects a module that works on anything but the sentence embedding, or that has an unknown option.
fn finish(mut file: Settings) -> Result<()> {
    file.only("module_input_name", "sentence_embedding")?;
    file.only("module_output_name", "sentence_embedding")?;
    file.finish(&[])
}
