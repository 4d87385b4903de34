//! Finds a model's tensors under their `transformers` or GGUF names, and chooses their encodings.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use blobmath::{
    Blob, DType, Encoding,
    io::Archive,
    nn::{Embedding, Linear, RmsNorm, Rotary},
};

use super::Config;

/// A layer's name in `transformers`, and its name in GGUF.
type Names = [&'static str; 2];

#[derive(PartialEq)]
pub enum Format {
    Transformers,
    Gguf,
}

pub struct Weights {
    archive: Archive,
    format: Format,
    /// The encoding to convert to. With `None`, each matrix keeps the encoding that it has in the file.
    encoding: Option<Encoding>,
    /// The tensors that the model has not asked for yet.
    unused: BTreeSet<String>,
    /// The encoding and the size in bytes of each matrix loaded so far.
    pub loaded: Vec<(Encoding, usize)>,
}

impl Weights {
    pub fn new(archive: Archive, format: Format, encoding: Option<Encoding>) -> Result<Weights> {
        if format == Format::Gguf {
            let mut names = archive.names();
            names
                .try_for_each(|name| archive.encoding(name).map(drop))
                .context("try its Q4_K_M or Q8_0 file")?;
        }
        // Older checkpoints store the rotary frequencies. Like `transformers`, we ignore them and compute our own.
        let names = archive.names().filter(|name| !name.ends_with(".rotary_emb.inv_freq"));
        let unused = names.map(String::from).collect();
        Ok(Weights { format, archive, encoding, unused, loaded: Vec::new() })
    }

    /// Fails if the model has not asked for every tensor, because the file then holds a different kind of model.
    pub fn finish(&self) -> Result<()> {
        match self.unused.first() {
            Some(name) => {
                bail!("it has the tensor {name:?}, which a model of its config does not use")
            }
            None => Ok(()),
        }
    }

    pub fn linear(
        &mut self,
        layer: usize,
        names: Names,
        shape: [usize; 2],
        has_bias: bool,
    ) -> Result<Linear> {
        let name = self.name(Some(layer), names);
        let weight = self.matrix(&format!("{name}.weight"), shape, self.encoding)?;
        let bias = has_bias.then(|| self.vector(&format!("{name}.bias"), shape[0])).transpose()?;
        Ok(Linear::from_weights(weight, bias)?)
    }

    pub fn norm(
        &mut self,
        layer: Option<usize>,
        names: Names,
        width: usize,
        eps: f64,
    ) -> Result<RmsNorm> {
        let weight = self.vector(&format!("{}.weight", self.name(layer, names)), width)?;
        let mut norm = RmsNorm::new(width)?;
        (norm.weight, norm.eps) = (weight, eps);
        Ok(norm)
    }

    /// Loads the embedding, and the output head if it is a separate matrix. The matrix that gives the logits is loaded
    /// last.
    pub fn ends(&mut self, shape: [usize; 2], is_tied: bool) -> Result<(Embedding, Option<Blob>)> {
        // Quantisation errors in the head go straight into the logits, so it keeps more bits, as in llama.cpp.
        let finer = self.encoding.map(|encoding| match encoding {
            Encoding::Q4_0 | Encoding::Q4_K | Encoding::Q5_0 | Encoding::Q5_K => Encoding::Q6_K,
            other => other,
        });
        let [embedding, head] = [["model.embed_tokens", "token_embd"], ["lm_head", "output"]]
            .map(|it| self.name(None, it) + ".weight");
        // As in `transformers`, if the file has both matrices then both are used, whatever the config says.
        if is_tied && !(self.has(&embedding) && self.has(&head)) {
            let name =
                if self.has(&head) && self.format != Format::Gguf { head } else { embedding };
            return Ok((Embedding::from_weights(self.matrix(&name, shape, finer)?)?, None));
        }
        let embedding = Embedding::from_weights(self.matrix(&embedding, shape, self.encoding)?)?;
        // A token reads only one row of the embedding, so it does not count towards the bytes that a step reads.
        self.loaded.pop();
        Ok((embedding, Some(self.matrix(&head, shape, finer)?)))
    }

    pub fn rotary(&mut self, config: &Config) -> Result<Rotary> {
        let mut rotary = Rotary::new(config.head_width, config.rotary_base, config.pairs)?;
        let plain = rotary.frequencies.to_vec::<f32>()?.into_iter();
        let scaled = Vec::from_iter(plain.map(|it| config.scaling.of(it.into()) as f32));
        let (len, divisors) = (scaled.len(), "rope_freqs.weight");
        rotary.frequencies = Blob::from_vec([len], scaled)?;
        if self.format == Format::Gguf && self.has(divisors) {
            rotary.frequencies = (&rotary.frequencies / self.vector(divisors, len)?).eval()?;
        }
        Ok(rotary)
    }

    fn name(&self, layer: Option<usize>, names: Names) -> String {
        let (layers, name) = if self.format == Format::Gguf {
            ("blk", names[1])
        } else {
            ("model.layers", names[0])
        };
        layer.map_or(name.into(), |layer| format!("{layers}.{layer}.{name}"))
    }

    fn has(&self, name: &str) -> bool {
        self.archive.names().any(|own| own == name)
    }

    fn matrix(
        &mut self,
        name: &str,
        shape: [usize; 2],
        encoding: Option<Encoding>,
    ) -> Result<Blob> {
        self.claim(name, &shape)?;
        let encoding =
            encoding.map_or_else(|| self.archive.encoding(name), |it| Ok(fitting(it, shape[1])))?;
        let matrix = self.archive.load_quantized(name, encoding)?;
        self.loaded.push((encoding, matrix.byte_len()));
        Ok(matrix.into_blob()?)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Blob> {
        self.claim(name, &[len])?;
        Ok(self.archive.load(name)?.cast(DType::F32).eval()?)
    }

    /// Checks a tensor's shape, and marks it as used.
    fn claim(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        self.unused.remove(name);
        let own = self.archive.shape(name)?;
        ensure!(own[..] == *shape, "{name} is {own}, but the model's config needs {shape:?}");
        Ok(())
    }
}

/// If `row_len` is not a multiple of the encoding's block length, falls back to smaller blocks with more bits, or to
/// 16-bit floats.
fn fitting(encoding: Encoding, row_len: usize) -> Encoding {
    match encoding {
        _ if row_len.is_multiple_of(encoding.block_len()) => encoding,
        Encoding::Q4_K => fitting(Encoding::Q5_0, row_len),
        Encoding::Q5_K | Encoding::Q6_K => fitting(Encoding::Q8_0, row_len),
        _ => Encoding::F16,
    }
}
