//! Typed access to the keys of a model's JSON file or GGUF metadata. Every error names the file and the key.

use std::{collections::BTreeMap, fmt::Display, fs, path::Path};

use anyhow::{Context as _, Error, Result, anyhow};
use blobmath::io;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub type Metadata = BTreeMap<String, io::Value>;

pub fn texts<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key) {
        Some(io::Value::Texts(texts)) => Ok(texts),
        _ => Err(anyhow!("its GGUF metadata has no array of strings called {key}")),
    }
}

/// Reads a text file without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is not valid", path.display()))
}

/// The keys of one config file. Reading a key removes it, so that [`Settings::finish`] can reject the keys that nothing
/// has read.
#[derive(Default)]
pub struct Settings {
    /// Where the keys come from, for error messages.
    pub source: String,
    pub values: Map<String, Value>,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Settings> {
        Ok(Settings { source: path.display().to_string(), values: read_json(path)? })
    }

    /// A file that does not exist has no keys.
    pub fn read_optional(path: Option<impl AsRef<Path>>) -> Result<Settings> {
        path.map_or(Ok(Settings::default()), |path| Settings::read(path.as_ref()))
    }

    /// The GGUF keys that start with `prefix`. A bool becomes 0 or 1, and an array becomes a placeholder.
    pub fn of_gguf(metadata: &Metadata, prefix: &str) -> Settings {
        let to_json = |value: &io::Value| match (value.text(), value.number()) {
            (Some(text), _) => text.into(),
            (_, Some(number)) if number.fract() == 0.0 && number.abs() < 1e15 => {
                (number as i64).into()
            }
            (_, Some(number)) if number.is_finite() => number.into(),
            (_, Some(number)) => number.to_string().into(),
            _ => Value::from(["..."]),
        };
        let chosen = metadata.iter().filter(|(key, _)| key.starts_with(prefix));
        let values = chosen.map(|(key, value)| (key.clone(), to_json(value))).collect();
        Settings { source: "the GGUF metadata".into(), values }
    }

    pub fn error(&self, key: &str, fault: impl Display) -> Error {
        anyhow!("{} in {} {fault}", key.escape_debug(), self.source)
    }

    /// Returns `None` if the key is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.values.remove(key).unwrap_or_default())
            .map_err(|error| self.error(key, format_args!("is not valid: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// Reads a whole number above 0. Without a default, the key is required.
    pub fn size(&mut self, key: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        match self.take::<u32>(key)?.map(|size| size as usize).or(default.into()) {
            Some(0) => Err(self.error(key, "is 0, but must be 1 or more")),
            size => size.ok_or_else(|| self.error(key, "is missing")),
        }
    }

    /// Rejects any value other than `supported`. A key that is absent or null passes.
    pub fn only(&mut self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let Some(value) = self.take::<Value>(key)? else { return Ok(()) };
        if value == supported || value.is_number() && value.as_f64() == supported.as_f64() {
            return Ok(());
        }
        Err(self.error(key, format_args!("is {value}, but only {supported} is supported")))
    }

    /// Rejects each of `keys` unless it is absent, null or empty.
    pub fn forbid(&mut self, keys: &[&str]) -> Result<()> {
        for key in keys {
            match self.values.remove(*key).unwrap_or_default() {
                Value::Null => {}
                Value::Array(items) if items.is_empty() => {}
                Value::Object(items) if items.is_empty() => {}
                _ => return Err(self.error(key, "is not supported")),
            }
        }
        Ok(())
    }

    /// Rejects the keys of a `config.json` that make `transformers` build or load any model differently.
    pub fn forbid_custom_loading(&mut self) -> Result<()> {
        self.forbid(&[
            "auto_map",
            "per_layer_config",
            "pruned_heads",
            "quantization_config",
            "transformers_weights",
        ])
    }

    /// Rejects any key that has not been read, except the keys in `harmless`.
    pub fn finish(mut self, harmless: &[&str]) -> Result<()> {
        let unread = Vec::from_iter(self.values.keys().cloned());
        let unread = unread.iter().map(String::as_str).filter(|key| !harmless.contains(key));
        self.forbid(&Vec::from_iter(unread))
    }
}
