//! A model in several safetensors files, by its index:
//! `{"metadata": {"total_size": 24}, "weight_map": {"w": "model-00001-of-00002.safetensors"}}`.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Component, Path},
};

use serde_json::Value;

use super::{
    reading::{BYTE_ORDER_MARK, Format, Reader},
    safetensors::{MAX_HEADER, Metadata, Safetensors},
};
use crate::base::{Result, ensure, error};

pub struct Index {
    /// Each file, with the names of its tensors.
    pub shards: BTreeMap<String, Vec<String>>,
    pub metadata: Metadata,
}

impl Index {
    pub fn read(file: File, len: u64) -> Result<Index> {
        ensure!(
            len <= MAX_HEADER,
            Format,
            "it is JSON of {len} bytes, but an index has at most {MAX_HEADER}"
        );
        let text = Reader::new(file, len).header(len, MAX_HEADER)?;
        let index: Value =
            serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text))
                .map_err(|error| error!(Format, "it is not valid JSON: {error}"))?;
        let weights = index["weight_map"].as_object().ok_or_else(|| {
            error!(
                Format,
                "it is JSON without a \"weight_map\", and so no index of safetensors files"
            )
        })?;

        let mut shards = BTreeMap::<String, Vec<String>>::new();
        for (name, shard) in weights {
            let shard =
                shard.as_str().ok_or_else(|| error!(Format, "{name}: its file is not a string"))?;
            shards.entry(shard.into()).or_default().push(name.clone());
        }
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let metadata = index["metadata"].as_object().into_iter().flatten();
        Ok(Index {
            shards,
            metadata: metadata.map(|(key, value)| (key.clone(), text(value))).collect(),
        })
    }
}

/// A shard, the positions of these names in it, and its metadata.
type Shard = (Safetensors, Vec<(String, usize)>, Metadata);

pub fn open(index: &Path, shard: &str, names: Vec<String>) -> Result<Shard> {
    // An index from a stranger must not reach other files of the user's.
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    ensure!(Path::new(shard).components().all(stays), Format, "it lies outside the index's folder");
    let (_, file, len) = Format::open(&[Format::Safetensors], &index.with_file_name(shard))?;
    let (tensors, metadata) = Safetensors::open(file, len)?;
    let positions: BTreeMap<&str, usize> = tensors.names().zip(0..).collect();
    let locate = |name: String| match positions.get(&name[..]) {
        Some(&position) => Ok((name, position)),
        None => Err(error!(Format, "it has no tensor called {name:?}, though the index says so")),
    };
    let names = names.into_iter().map(locate).collect::<Result<_>>()?;
    Ok((tensors, names, metadata))
}
