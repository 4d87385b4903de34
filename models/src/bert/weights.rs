//! Builds layers from the tensors of a safetensors file.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context as _, Result, bail, ensure};
use blobmath::{
    Blob,
    DType::F32,
    Shape, concat, io,
    nn::{LayerNorm, Linear},
};

/// The tensors that no layer has taken yet.
pub struct Weights(BTreeMap<String, Blob>);

impl Weights {
    /// Passes the file's tensors to `build`, and fails if it leaves any unused.
    pub fn load<T>(path: &Path, build: impl FnOnce(&mut Weights) -> Result<T>) -> Result<T> {
        let mut weights = Weights(io::load_safetensors(path)?);
        let built = build(&mut weights).and_then(|built| match weights.0.keys().next() {
            Some(name) => bail!("the model has no use for the tensor {name:?}"),
            None => Ok(built),
        });
        built.with_context(|| format!("{} does not fit its config.json", path.display()))
    }

    /// Renames each tensor, and drops it if its new name is `None`.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) -> Result<()> {
        for (old, blob) in std::mem::take(&mut self.0) {
            let Some(new) = new_name(&old) else { continue };
            ensure!(self.0.insert(new, blob).is_none(), "it has {old:?} under two names");
        }
        Ok(())
    }

    /// Concatenates the named linear layers into one, along their outputs. Each layer's weight must have `shape`.
    pub fn linear(&mut self, names: &[impl AsRef<str>], shape: [usize; 2]) -> Result<Linear> {
        let mut joined = |part: &str, shape: &[usize]| {
            let parts =
                names.iter().map(|name| self.take(&format!("{}.{part}", name.as_ref()), shape));
            anyhow::Ok(concat(0, &parts.collect::<Result<Vec<_>>>()?).eval()?)
        };
        let (mut weight, bias) = (joined("weight", &shape)?, joined("bias", &shape[..1])?);
        weight.keep_packed(true);
        Ok(Linear::from_weights(weight, Some(bias))?)
    }

    pub fn linear_without_bias(&mut self, name: &str, shape: [usize; 2]) -> Result<Linear> {
        let mut weight = self.take(&format!("{name}.weight"), shape)?;
        weight.keep_packed(true);
        Ok(Linear::from_weights(weight, None)?)
    }

    pub fn norm(&mut self, name: &str, size: usize, eps: f64) -> Result<LayerNorm> {
        let mut part = |part| self.take(&format!("{name}.{part}"), [size]);
        let (weight, bias, mut norm) = (part("weight")?, part("bias")?, LayerNorm::new(size)?);
        (norm.weight, norm.bias, norm.eps) = (weight, Some(bias), eps);
        Ok(norm)
    }

    pub fn take(&mut self, name: &str, shape: impl Into<Shape>) -> Result<Blob> {
        let (blob, shape) =
            (self.0.remove(name).with_context(|| format!("{name} is missing"))?, shape.into());
        ensure!(*blob.shape() == shape, "{name} is {}, but must be {shape}", blob.shape());
        ensure!(blob.dtype().is_float(), "{name} is {}, but must be a float", blob.dtype());
        Ok(if blob.dtype() == F32 { blob } else { blob.expr().cast(F32).eval()? })
    }
}
