//! Checkpoints: a safetensors file with everything that a run needs to resume with bit-identical results.

use std::{collections::BTreeMap, io::Write, path::Path};

use blobmath::{AsView, Blob, DType, Shape, current, io, nn::Parameters, optim::Optimizer};
use blobmath_examples::{
    Fallible,
    train::model::{Mlp, RATE},
};

use crate::ranks::Ranks;

const VERSION: u64 = 1;

pub struct State {
    pub model: Mlp,
    pub adam: Optimizer,
    /// The number of completed epochs.
    pub epoch: usize,
    /// The fingerprint of the training data.
    data: u64,
}

impl State {
    pub fn new(widths: [usize; 4], data: u64) -> blobmath::Result<State> {
        let model = Mlp::new(widths)?;
        Ok(State { adam: Optimizer::adam(&model, RATE)?, model, epoch: 0, data })
    }

    pub fn save(&self, path: &Path) -> blobmath::Result<()> {
        let [seed, position] = current::rng_state()?;
        let counts = [
            ("version", [VERSION]),
            ("epoch", [self.epoch as u64]),
            ("steps", [self.adam.steps()?]),
            ("seed", [seed]),
            ("position", [position]),
            ("data", [self.data]),
        ];
        let mut entries =
            Vec::from_iter(counts.iter().map(|(name, it)| (name.to_string(), it.as_view())));
        for (name, blob) in self.model.named().into_iter().chain(self.adam.named()) {
            entries.extend(stored_name(&name).map(|name| (name, stored_way_round(blob))));
        }
        io::save_safetensors(path, entries)
    }

    /// Resumes from the checkpoint at `path`. If there is none, saves one at once, so that a bad path fails before the
    /// first epoch.
    pub fn resume_or_start(
        &mut self,
        path: &Path,
        seed: Option<u64>,
        report: &mut impl Write,
    ) -> Fallible<()> {
        if !path.exists() {
            return Ok(self.save(path)?);
        }
        let saved = io::load_safetensors(path)?;
        let note = if saved.contains_key("data") {
            ""
        } else {
            ", though the checkpoint does not record which data it was trained on"
        };
        self.restore(saved, seed)
            .map_err(|why| format!("cannot resume from {}: {why}", path.display()))?;
        if self.epoch > 0 {
            writeln!(report, "resuming after epoch {}{note}", self.epoch)?;
        }
        Ok(())
    }

    fn restore(&mut self, saved: BTreeMap<String, Blob>, seed: Option<u64>) -> Fallible<()> {
        let entry = |name: &str, dtype: DType, shape: &Shape| match saved.get(name) {
            None => Err(format!("it has no entry {name:?}, so it is not a checkpoint")),
            Some(blob) if blob.dtype() == dtype && blob.shape() == shape => Ok(blob),
            Some(blob) => Err(format!(
                "{name} is {} {}, but this run needs {dtype} {shape}",
                blob.dtype(),
                blob.shape()
            )),
        };
        let count =
            |name| -> Fallible<u64> { Ok(entry(name, DType::U64, &[1].into())?.to_vec()?[0]) };
        let version = count("version")?;
        if version != VERSION {
            return Err(format!(
                "its version is {version}, but this program reads version {VERSION}"
            )
            .into());
        }
        let (epoch, steps, generator) =
            (count("epoch")?, count("steps")?, [count("seed")?, count("position")?]);
        if seed.is_some_and(|seed| seed != generator[0]) {
            let own = generator[0];
            return Err(format!(
                "it was trained with seed {own}: omit --seed, or use a new checkpoint file"
            )
            .into());
        }
        for (name, blob) in self.model.named_mut().into_iter().chain(self.adam.named_mut()) {
            *blob = match stored_name(&name) {
                None => Blob::full([], i64::try_from(steps)?)?,
                Some(name) => {
                    let stored = entry(&name, blob.dtype(), stored_way_round(blob).shape())?;
                    stored_way_round(stored).expr().eval()?
                }
            };
        }
        if saved.contains_key("data") && count("data")? != self.data {
            return Err(
                "it was trained on other images or labels: pass the same --data, or use a new checkpoint file"
                    .into(),
            );
        }
        self.epoch = epoch.try_into()?;
        Ok(current::set_rng_state(generator)?)
    }

    /// Broadcasts the state of rank 0, which is the only rank that reads the checkpoint.
    pub fn share(&mut self, ranks: &Ranks) -> blobmath::Result<()> {
        let [seed, position] = current::rng_state()?;
        let mut counts = [self.epoch as u64, seed, position];
        ranks.follow_the_first(&mut counts)?;
        for (_, blob) in self.model.named_mut().into_iter().chain(self.adam.named_mut()) {
            ranks.follow_the_first(blob)?;
        }
        self.epoch = counts[0] as usize;
        current::set_rng_state([counts[1], counts[2]])
    }
}

/// Maps a parameter's name to its key in the file, which has its own names for Adam's moments. Returns `None` for
/// Adam's step count, which is stored with the other counters.
fn stored_name(name: &str) -> Option<String> {
    (name != "steps").then(|| name.replace("exp_avg_sq", "mean_square").replace("exp_avg", "mean"))
}

/// Transposes a matrix, because the file stores weights as `(inputs, outputs)`. Other arrays are unchanged.
fn stored_way_round(blob: &Blob) -> blobmath::View<'_> {
    if blob.shape().len() == 2 { blob.t() } else { blob.view() }
}
