//! All that a run needs to go on with the same bits, as a safetensors file.

use std::{collections::BTreeMap, path::Path};

use blobmath::{AsView, Blob, DType, current, io};

use crate::{Fallible, model::Mlp, ranks::Ranks};

const VERSION: u64 = 1;

pub fn save(path: &Path, epoch: usize, model: &mut Mlp) -> blobmath::Result<()> {
    let [seed, position] = current::rng_state()?;
    let counts = [
        ("version", [VERSION]),
        ("epoch", [epoch as u64]),
        ("steps", [model.steps as u64]),
        ("seed", [seed]),
        ("position", [position]),
    ];
    let counts = counts.iter().map(|(name, count)| (name.to_string(), count.as_view()));
    io::save_safetensors(
        path,
        counts.chain(state(model).map(|(name, blob)| (name, Blob::view(blob)))),
    )
}

/// Returns the epochs that are done. A new file is written at once, so that a bad path costs no epoch.
pub fn resume_or_start(path: &Path, seed: Option<u64>, model: &mut Mlp) -> Fallible<usize> {
    if !path.exists() {
        return Ok(save(path, 0, model).map(|()| 0)?);
    }
    restore(io::load_safetensors(path)?, seed, model)
        .map_err(|why| format!("cannot resume from {}: {why}", path.display()).into())
}

fn restore(
    mut saved: BTreeMap<String, Blob>,
    seed: Option<u64>,
    model: &mut Mlp,
) -> Fallible<usize> {
    let mut take = |name: &str, dtype: DType, shape: &[usize]| match saved.remove(name) {
        None => Err(format!("it has no {name:?}, so it is not a checkpoint")),
        Some(blob) if blob.dtype() == dtype && blob.shape()[..] == *shape => Ok(blob),
        Some(blob) => Err(format!(
            "{name} is {} {}, but this run needs {dtype} {}",
            blob.dtype(),
            blob.shape(),
            blobmath::Shape::from(shape)
        )),
    };
    let mut count = |name| -> Fallible<u64> { Ok(take(name, DType::U64, &[1])?.as_slice()?[0]) };
    let version = count("version")?;
    if version != VERSION {
        return Err(format!("its version is {version}, but this program reads {VERSION}").into());
    }
    let (epoch, steps, generator) =
        (count("epoch")?, count("steps")?, [count("seed")?, count("position")?]);
    if seed.is_some_and(|seed| seed != generator[0]) {
        return Err(format!(
            "it has the seed {}: leave --seed out, or name a new file",
            generator[0]
        )
        .into());
    }
    for (name, blob) in state(model) {
        *blob = take(&name, blob.dtype(), blob.shape())?;
    }
    model.steps = steps.try_into()?;
    current::set_rng_state(generator)?;
    Ok(epoch.try_into()?)
}

/// Gives all ranks the state of the first, which alone has the file. Returns its `epoch`.
pub fn share(ranks: &Ranks, epoch: usize, model: &mut Mlp) -> blobmath::Result<usize> {
    let [seed, position] = current::rng_state()?;
    let mut counts = [epoch as u64, model.steps as u64, seed, position];
    ranks.follow_the_first(&mut counts)?;
    state(model).try_for_each(|(_, blob)| ranks.follow_the_first(blob))?;
    let [epoch, steps, seed, position] = counts;
    model.steps = steps as i32;
    current::set_rng_state([seed, position]).map(|()| epoch as usize)
}

/// Each parameter and its two means. A gradient is not among them, as each step makes it anew.
fn state(model: &mut Mlp) -> impl Iterator<Item = (String, &mut Blob)> {
    model.parameters().enumerate().flat_map(|(index, parameter)| {
        let name = format!("layer{}.{}", index / 2 + 1, ["weight", "bias"][index % 2]);
        [
            (name.clone(), &mut parameter.value),
            (format!("{name}.mean"), &mut parameter.mean),
            (format!("{name}.mean_square"), &mut parameter.mean_square),
        ]
    })
}
