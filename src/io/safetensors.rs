//! Hugging Face's format: the length of a JSON header, the header, then all tensors without gaps.

use std::{cmp::Reverse, collections::BTreeMap, io::Write, path::Path};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{
    elements::{self, Stored},
    entries,
    reading::{Format, Reader},
    writing::{save, unwritable},
};
use crate::{
    base::{DType, Result, ensure, error},
    blob::{AsView, Blob, View},
};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Loads all tensors. The file's own metadata is skipped.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # io::save_safetensors(&path, [("bias", [0.5f32; 4])])?;
/// for (name, blob) in io::load_safetensors(&path)? {
///     println!("{name}: {} {}", blob.dtype(), blob.shape());
/// }
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Blob>> {
    Format::Safetensors.load(path.as_ref(), |file, len| {
        let mut reader = Reader::new(file, len);
        let header_len = u64::from_le_bytes(reader.array()?);
        ensure!(header_len >> 32 == 0, Format, "it does not start as a safetensors file does");
        let header: Metadata = serde_json::from_slice(&reader.header(header_len, MAX_HEADER)?)
            .map_err(|error| error!(Format, "its header is not valid: {error}"))?;
        reader.require_left(header.data_len() as u128)?;

        let describe = |name: String| {
            let stored = stored(header.info(&name).expect("the header lists its own names"));
            Ok((stored.map_err(|error| error.during(&name))?, name))
        };
        let tensors = header.offset_keys().into_iter().map(describe).collect::<Result<Vec<_>>>()?;
        let read = |(stored, name): (Stored, String)| {
            let blob = stored.read(&mut reader).map_err(|error| error.during(&name))?;
            Ok((name, blob))
        };
        tensors.into_iter().map(read).collect()
    })
}

fn stored(info: &TensorInfo) -> Result<Stored> {
    let dtype = DType::ALL.into_iter().find(|&dtype| tag(dtype) == info.dtype);
    let dtype = dtype.ok_or_else(|| {
        error!(Unsupported, "its dtype is {}, which a blob cannot have", info.dtype)
    })?;
    Ok(Stored { dtype, shape: info.shape[..].into(), is_big_endian: false, is_column_major: false })
}

/// Saves tensors under their names. Equal tensors give equal files.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// let weights = std::collections::BTreeMap::from([("w", Blob::zeros([3, 4], DType::BF16)?)]);
/// io::save_safetensors(&path, &weights)?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn save_safetensors(
    path: impl AsRef<Path>,
    blobs: impl IntoIterator<Item = (impl AsRef<str>, impl AsView)>,
) -> Result<()> {
    let blobs = Vec::from_iter(blobs);
    save("save_safetensors", path.as_ref(), |file| {
        let mut entries = entries::of(&blobs)?;
        // The widest go first, so that each is aligned for readers that map the file.
        entries.sort_by_key(|&(name, ref view)| (Reverse(view.dtype().size()), name));
        let header = header(&entries)?;
        let start = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
        file.write_all(&start).map_err(unwritable)?;
        entries.iter().try_for_each(|(_, view)| elements::write(view, file))
    })
}

fn header(entries: &[(&str, View)]) -> Result<Vec<u8>> {
    let (mut tensors, mut end) = (Vec::new(), 0usize);
    for &(name, ref view) in entries {
        ensure!(name != "__metadata__", Argument, "the format keeps the name {name:?} for itself");
        let start = end;
        end = start.saturating_add(elements::bytes_of(view)?);
        let (dtype, shape) = (tag(view.dtype()), view.shape().to_vec());
        tensors.push((name.into(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let header = Metadata::new(None, tensors).map_err(|error| error!(Shape, "{error}"))?;
    let mut text = serde_json::to_vec(&header).map_err(|error| unwritable(error.into()))?;
    text.resize(text.len().next_multiple_of(size_of::<u64>()), b' ');
    let len = text.len() as u64;
    ensure!(
        len <= MAX_HEADER,
        Argument,
        "the header takes {len} bytes, but the limit is {MAX_HEADER}"
    );
    Ok(text)
}

fn tag(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::U64 => Dtype::U64,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}
