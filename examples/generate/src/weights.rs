//! Finding a model's tensors under the names of either format, and choosing their encodings.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::{Context as _, Result, bail, ensure};
use blobmath::{Blob, DType, Encoding, Pairs, Quantized, io::Archive, nn::Rotary};

use crate::config::Config;

/// Those of transformers, then of GGUF.
type Names = [&'static str; 2];

#[derive(PartialEq)]
pub enum Format {
    Transformers,
    Gguf,
}

pub struct Weights {
    archive: Archive,
    format: Format,
    /// With none, each matrix stays as the file has it.
    encoding: Option<Encoding>,
    /// The tensors that the model has not asked for yet.
    unused: RefCell<BTreeSet<String>>,
}

impl Weights {
    pub fn new(archive: Archive, format: Format, encoding: Option<Encoding>) -> Result<Weights> {
        if format == Format::Gguf {
            let mut names = archive.names();
            names
                .try_for_each(|name| archive.encoding(name).map(drop))
                .context("try its Q8_0 file")?;
        }
        // Older checkpoints hold the rotary frequencies, which `transformers` computes anew too.
        let names = archive.names().filter(|name| !name.ends_with(".rotary_emb.inv_freq"));
        let unused = RefCell::new(names.map(String::from).collect());
        Ok(Weights { format, archive, encoding, unused })
    }

    /// Refuses a tensor that the model has not asked for, since the file then holds another kind of model.
    pub fn finish(self) -> Result<()> {
        match self.unused.into_inner().first() {
            Some(name) => {
                bail!("it has the tensor {name:?}, which a Llama of its sizes does not use")
            }
            None => Ok(()),
        }
    }

    pub fn matrix(&self, layer: usize, names: Names, shape: [usize; 2]) -> Result<Quantized> {
        self.quantized(&self.name(Some(layer), names), shape, self.encoding)
    }

    pub fn scales(&self, layer: usize, names: Names, width: usize) -> Result<Blob> {
        self.vector(&self.name(Some(layer), names), width)
    }

    pub fn last_scales(&self, width: usize) -> Result<Blob> {
        self.vector(&self.name(None, ["model.norm", "output_norm"]), width)
    }

    /// The embedding, and the head if that is another matrix.
    pub fn ends(&self, shape: [usize; 2], is_tied: bool) -> Result<(Quantized, Option<Quantized>)> {
        // Errors of the head reach the logits undamped, so it keeps more bits, as in llama.cpp.
        let finer = self.encoding.map(|encoding| match encoding {
            Encoding::Q4_0 | Encoding::Q4_K
                if shape[1].is_multiple_of(Encoding::Q6_K.block_len()) =>
            {
                Encoding::Q6_K
            }
            Encoding::Q4_0 => Encoding::Q8_0,
            other => other,
        });
        let [embedding, head] = [["model.embed_tokens", "token_embd"], ["lm_head", "output"]]
            .map(|it| self.name(None, it));
        // A file that has both keeps both, whatever its config says, as in `transformers`.
        if is_tied && !(self.has(&embedding) && self.has(&head)) {
            let name =
                if self.has(&head) && self.format != Format::Gguf { head } else { embedding };
            return Ok((self.quantized(&name, shape, finer)?, None));
        }
        Ok((
            self.quantized(&embedding, shape, self.encoding)?,
            Some(self.quantized(&head, shape, finer)?),
        ))
    }

    /// Which elements turn together, and by what angle for each position.
    pub fn rotary(&self, config: &Config) -> Result<(Pairs, Blob)> {
        // A GGUF file has the rows of the queries and the keys reordered.
        let pairs = if self.format == Format::Gguf { Pairs::Neighbours } else { Pairs::Halves };
        let mut rotary = Rotary::new(config.head_width, config.rotary_base, pairs)?;
        let plain = rotary.frequencies.to_vec::<f32>()?.into_iter();
        let stretched = Vec::from_iter(plain.map(|it| config.stretch.of(it.into()) as f32));
        let (len, divisors) = (stretched.len(), "rope_freqs.weight");
        rotary.frequencies = Blob::from_vec([len], stretched)?;
        if self.format == Format::Gguf && self.has(divisors) {
            rotary.frequencies = (&rotary.frequencies / self.vector(divisors, len)?).eval()?;
        }
        Ok((pairs, rotary.frequencies))
    }

    fn name(&self, layer: Option<usize>, names: Names) -> String {
        let (layers, name) = if self.format == Format::Gguf {
            ("blk", names[1])
        } else {
            ("model.layers", names[0])
        };
        layer.map_or(format!("{name}.weight"), |layer| format!("{layers}.{layer}.{name}.weight"))
    }

    fn has(&self, name: &str) -> bool {
        self.archive.names().any(|own| own == name)
    }

    fn quantized(
        &self,
        name: &str,
        shape: [usize; 2],
        encoding: Option<Encoding>,
    ) -> Result<Quantized> {
        self.claim(name, &shape)?;
        Ok(self
            .archive
            .load_quantized(name, encoding.map_or_else(|| self.archive.encoding(name), Ok)?)?)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Blob> {
        self.claim(name, &[len])?;
        Ok(self.archive.load(name)?.cast(DType::F32).eval()?)
    }

    /// Checks a tensor's shape, and marks it as used.
    fn claim(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.unused.borrow_mut().remove(name);
        let own = self.archive.shape(name)?;
        ensure!(own[..] == *shape, "{name} is {own}, but the model's sizes make it {shape:?}");
        Ok(())
    }
}
