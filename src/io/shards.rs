//! Reads a model that is sharded over several safetensors files, through its index file:
//! `{"metadata": {"total_size": 24}, "weight_map": {"w": "model-00001-of-00002.safetensors"}}`.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Component, Path},
};

use serde_json::Value;

use super::{
    json::Json,
    limits::{Allowance, MAX_FILES, MAX_HEADER, require_entries},
    reading::{BYTE_ORDER_MARK, Format, Reader, shown},
    safetensors::Safetensors,
    safetensors_header::Metadata,
};
use crate::base::{Result, ensure, error};

/// The maximum size in bytes of an index's metadata, which is usually one or two numbers.
const MAX_METADATA: usize = 1 << 20;
/// An estimate of the memory that a tree of JSON values takes for each byte of its text.
const TREE_BYTES: usize = 32;
/// The maximum length in bytes of a shard's path, which is Linux's limit.
const MAX_PATH: usize = 4096;
/// An estimate of the memory that one tensor name takes in a shard's list, not counting its characters.
const NAME_BYTES: usize = 64;

const JSON: Json = Json { fault: "it is not valid JSON" };

#[derive(Default)]
pub struct Index {
    /// Each file, with the names of its tensors.
    pub shards: BTreeMap<String, Vec<String>>,
    pub metadata: Metadata,
}

impl Index {
    pub fn read(file: File, len: u64, allowance: &mut Allowance) -> Result<Index> {
        ensure!(
            len <= MAX_HEADER,
            Format,
            "it is JSON of {len} bytes, but the limit of an index is {MAX_HEADER}"
        );
        Reader::new(file, len).parse_header(len, allowance, Index::parse)
    }

    fn parse(bytes: &[u8], allowance: &mut Allowance) -> Result<Index> {
        let text = JSON.text(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes))?;
        let (mut weights, mut metadata) = (None, None);
        JSON.for_each_member(text, &mut |key, value| {
            let object = Some(value).filter(|value| value.starts_with('{'));
            match &key[..] {
                "weight_map" => weights = object,
                "metadata" => metadata = object,
                _ => {}
            }
            Ok(())
        })?;
        let mut index = Index::default();
        metadata.map_or(Ok(()), |metadata| index.read_metadata(metadata, allowance))?;
        let weights = weights.ok_or_else(|| {
            error!(
                Format,
                "it is JSON without a \"weight_map\", so it is not an index of safetensors files"
            )
        })?;
        index.read_weights(weights, allowance).map(|()| index)
    }

    fn read_metadata(&mut self, object: &str, allowance: &mut Allowance) -> Result<()> {
        let len = object.len();
        ensure!(
            len <= MAX_METADATA,
            Format,
            "its metadata takes {len} bytes, but the limit is {MAX_METADATA}"
        );
        JSON.for_each_member(object, &mut |key, value| {
            allowance.metadata(key.len() + TREE_BYTES * value.len())?;
            let text = match JSON.parse(value)? {
                Value::String(text) => text,
                other => other.to_string(),
            };
            self.metadata.insert(key, text);
            Ok(())
        })
    }

    fn read_weights(&mut self, object: &str, allowance: &mut Allowance) -> Result<()> {
        let mut count = 0;
        JSON.for_each_member(object, &mut |name, shard| {
            count += 1;
            require_entries(count, "tensors")?;
            allowance.memory((NAME_BYTES + name.len()) as u64)?;
            ensure!(shard.starts_with('"'), Format, "{}: its file is not a string", shown(&name));
            ensure!(
                shard.len() <= MAX_PATH,
                Format,
                "{}: its file's name is over the limit of {MAX_PATH} bytes",
                shown(&name)
            );
            self.shards.entry(JSON.parse(shard)?).or_default().push(name);
            ensure!(
                self.shards.len() <= MAX_FILES,
                Format,
                "it has more shards than the limit of {MAX_FILES}"
            );
            Ok(())
        })
    }
}

/// An open shard, the position in it of each requested tensor, and its metadata.
type Shard = (Safetensors, Vec<(String, usize)>, Metadata);

pub fn open(
    index: &Path,
    shard: &str,
    names: Vec<String>,
    allowance: &mut Allowance,
) -> Result<Shard> {
    // An untrusted index must not be able to reach the user's other files.
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    ensure!(Path::new(shard).components().all(stays), Format, "it lies outside the index's folder");
    let (_, file, len) = Format::open(&[Format::Safetensors], &index.with_file_name(shard))?;
    let (tensors, metadata) = Safetensors::open(file, len, allowance)?;
    let positions: BTreeMap<&str, usize> = tensors.names().zip(0..).collect();
    let locate = |name: String| match positions.get(&name[..]) {
        Some(&position) => Ok((name, position)),
        None => Err(error!(
            Format,
            "it has no tensor called \"{}\", though the index says so",
            shown(&name)
        )),
    };
    let names = names.into_iter().map(locate).collect::<Result<_>>()?;
    Ok((tensors, names, metadata))
}
