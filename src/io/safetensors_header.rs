//! Parses and checks the JSON header of a safetensors file.

use std::collections::BTreeMap;

use safetensors::tensor::TensorInfo;

use super::{
    json::Json,
    limits::{Allowance, MAX_AXES},
    reading::shown,
};
use crate::base::{Result, ensure, error};

pub const METADATA_KEY: &str = "__metadata__";
/// The maximum length in bytes of the JSON that describes one tensor, without its name. Real entries take about 100.
const MAX_DESCRIPTION: usize = 1 << 16;

const JSON: Json = Json { fault: "its header is not valid" };

pub type Metadata = BTreeMap<String, String>;

pub struct Header {
    /// Sorted by the offset of their data.
    pub tensors: Vec<(String, TensorInfo)>,
    pub metadata: Metadata,
    pub data_len: usize,
}

pub fn parse(bytes: &[u8], allowance: &mut Allowance) -> Result<Header> {
    let (mut tensors, mut metadata) = (Vec::new(), Metadata::new());
    JSON.for_each_member(JSON.text(bytes)?, &mut |name, value| match (&name[..], value) {
        (METADATA_KEY, "null") => Ok(()),
        (METADATA_KEY, _) => JSON.for_each_member(value, &mut |key, text| {
            allowance.metadata(key.len() + text.len())?;
            let text = JSON.parse(text).map_err(|error| error.during(shown(&key)))?;
            metadata.insert(key, text);
            Ok(())
        }),
        _ => {
            let info = describe(value).map_err(|error| error.during(shown(&name)))?;
            allowance.tensor(name.len() + size_of_val(&info.shape[..]))?;
            tensors.push((name, info));
            Ok(())
        }
    })?;
    tensors.sort_unstable_by_key(|(_, info)| info.data_offsets);
    let data_len = tensors.iter().try_fold(0, |start, (name, info)| {
        end_of(info, start).map_err(|error| error.during(shown(name)))
    })?;
    Ok(Header { tensors, metadata, data_len })
}

fn describe(value: &str) -> Result<TensorInfo> {
    let len = value.len();
    ensure!(
        len <= MAX_DESCRIPTION,
        Format,
        "its dtype, shape and offsets take {len} bytes, but the limit is {MAX_DESCRIPTION}"
    );
    let info: TensorInfo = JSON.parse(value)?;
    let axes = info.shape.len();
    ensure!(axes <= MAX_AXES, Shape, "it has {axes} axes, but the limit is {MAX_AXES}");
    Ok(info)
}

/// Checks that a tensor's data begins at `start` and has the size that its shape and dtype need.
fn end_of(info: &TensorInfo, start: usize) -> Result<usize> {
    let (begin, end) = info.data_offsets;
    if begin != start || end < begin {
        return Err(JSON.invalid(format_args!(
            "invalid offsets [{begin}, {end}], since the previous tensor ends at {start}"
        )));
    }
    let count = info.shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent));
    let bits = count.and_then(|count| count.checked_mul(info.dtype.bitsize()));
    let bits = bits.ok_or_else(|| error!(Format, "the size of its shape overflows"))?;
    if !bits.is_multiple_of(8) || bits / 8 != end - begin {
        let len = end - begin;
        return Err(JSON.invalid(format_args!(
            "the shape and dtype need {bits} bits, but the offsets span {len} bytes"
        )));
    }
    Ok(end)
}
