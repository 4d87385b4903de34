//! Split GGUF models, as `llama-gguf-split` and the `gguf` package write them.
//!
//! The parts are called `NAME-00001-of-00003.gguf` and so on. Each has the three [`KEYS`], and the
//! first also has the model's metadata.

use std::path::Path;

use crate::{
    base::{Result, ensure, error},
    io::{limits::MAX_FILES, value::Value},
};

/// The keys for the part's zero-based index, the number of parts, and the number of tensors in all parts.
pub const KEYS: [&str; 3] = ["split.no", "split.count", "split.tensors.count"];

/// Which part of a split model a file is.
pub struct Split {
    /// The start of each part's file name.
    prefix: String,
    pub index: usize,
    pub parts: usize,
    pub tensors: usize,
}

impl Split {
    /// Interprets the values of the [`KEYS`] in the file at `path`. Returns `None` if that file is a whole model.
    pub fn of(values: [Option<&Value>; 3], tensors: usize, path: &Path) -> Result<Option<Split>> {
        let is_whole = |number: &f64| *number >= 0.0 && number.fract() == 0.0;
        let numbers = values.map(|value| Some(value?.number().filter(is_whole)? as usize));
        // Merging parts leaves a count of 0.
        let Some(parts @ 2..) = numbers[1] else { return Ok(None) };
        ensure!(parts <= MAX_FILES, Format, "it has {parts} parts, but the limit is {MAX_FILES}");
        let [Some(index), _, Some(total)] = numbers else {
            return Err(error!(
                Format,
                "it is one of {parts} parts, but {} or {} is missing or invalid", KEYS[0], KEYS[2]
            ));
        };
        ensure!(index < parts, Format, "its {} is {index}, but there are {parts} parts", KEYS[0]);

        let suffix = suffix(index, parts);
        match path.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix)) {
            Some(prefix) => Ok(Some(Split { prefix: prefix.into(), index, parts, tensors: total })),
            // A program has joined the parts, and copied the first one's metadata unchanged.
            None if index == 0 && tensors == total => Ok(None),
            None => Err(error!(
                Format,
                "its split.* keys make it part {} of {parts}, so its name must end in {suffix}",
                index + 1
            )),
        }
    }

    pub fn file_name(&self, index: usize) -> String {
        self.prefix.clone() + &suffix(index, self.parts)
    }

    /// Checks that `other` is a part of the same model.
    pub fn require_sibling(&self, other: Option<Split>) -> Result<()> {
        let Split { parts, tensors, .. } = *self;
        let other = other.ok_or_else(|| error!(Format, "it is not a part of a split model"))?;
        ensure!(
            other.tensors == tensors,
            Format,
            "it is a part of a model of {} tensors, but the {parts} parts must have {tensors}",
            other.tensors
        );
        Ok(())
    }
}

fn suffix(index: usize, parts: usize) -> String {
    format!("-{:05}-of-{parts:05}.gguf", index + 1)
}
