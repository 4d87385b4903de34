//! Loads and saves safetensors, Hugging Face's format: the length of a JSON header, the header, then all tensors
//! without gaps.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::File,
    io::{Seek, SeekFrom, Write},
    path::Path,
};

use safetensors::{
    Dtype,
    tensor::{self, TensorInfo},
};

use super::{
    Archive,
    container::Container,
    elements::{self, Stored},
    entries, fp8,
    limits::{Allowance, require_savable},
    reading::{Format, Reader},
    safetensors_header::{self, Header, METADATA_KEY, Metadata},
    writing::{save, unwritable},
};
use crate::{
    base::{
        DType, Encoding, Result, Shape, ensure, error, file::unreadable, sort_positions_by_key,
    },
    blob::{AsView, Blob, View},
    quantized::Quantized,
};

/// Loads all tensors of a file, like `safetensors.torch.load_file`, or of all shards that a
/// `model.safetensors.index.json` lists. Use [`Archive`] for single tensors, 8-bit floats and the metadata.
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
    let formats = &[Format::Safetensors, Format::Index];
    Archive::open_as("load_safetensors", formats, path.as_ref())?.load_all()
}

pub(super) struct Safetensors {
    file: File,
    data_start: u64,
    /// Sorted by the offset of their data.
    tensors: Vec<(String, TensorInfo)>,
}

impl Safetensors {
    pub fn open(
        file: File,
        len: u64,
        allowance: &mut Allowance,
    ) -> Result<(Safetensors, Metadata)> {
        let mut reader = Reader::new(&file, len);
        let header_len = u64::from_le_bytes(reader.array()?);
        ensure!(header_len >> 32 == 0, Format, "it does not start as a safetensors file does");
        let Header { tensors, metadata, data_len } =
            reader.parse_header(header_len, allowance, safetensors_header::parse)?;
        reader.require_left(data_len as u128)?;
        Ok((Safetensors { data_start: len - reader.left(), file, tensors }, metadata))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().map(|(name, _)| &name[..])
    }

    /// Reads a blob of `shape` from a tensor's data, starting at element `first`.
    fn read(&mut self, position: usize, first: usize, shape: Shape, dtype: DType) -> Result<Blob> {
        let TensorInfo { dtype: own, data_offsets: (start, end), .. } = self.tensors[position].1;
        let start = start + first * (own.bitsize() / 8);
        self.file.seek(SeekFrom::Start(self.data_start + start as u64)).map_err(unreadable)?;
        let reader = &mut Reader::new(&self.file, (end - start) as u64);
        match fp8::meaning(own) {
            Some(meaning) => fp8::read(reader, meaning, shape, dtype),
            None => {
                Stored { dtype, shape, is_big_endian: false, is_column_major: false }.read(reader)
            }
        }
    }
}

impl Container for Safetensors {
    fn shape(&mut self, position: usize) -> Result<Shape> {
        Ok(self.tensors[position].1.shape[..].into())
    }

    fn dtype(&mut self, position: usize, fp8: Option<DType>) -> Result<DType> {
        let (name, TensorInfo { dtype: own, .. }) = &self.tensors[position];
        let is_fp8 = fp8::meaning(*own).is_some();
        let dtype =
            DType::ALL.into_iter().find(|&dtype| tag(dtype) == *own).or(fp8.filter(|_| is_fp8));
        let hint = if is_fp8 { ": use `Archive::widen_fp8`" } else { "" };
        dtype.ok_or_else(|| {
            error!(Unsupported, "{name}: its dtype is {own}, which a blob cannot have{hint}")
        })
    }

    fn load(&mut self, position: usize, fp8: Option<DType>) -> Result<Blob> {
        let (shape, dtype) = (self.shape(position)?, self.dtype(position, fp8)?);
        self.read(position, 0, shape, dtype)
            .map_err(|error| error.during(&self.tensors[position].0))
    }

    fn load_quantized(
        &mut self,
        position: usize,
        fp8: Option<DType>,
        encoding: Encoding,
    ) -> Result<Quantized> {
        let (shape, dtype) = (self.shape(position)?, self.dtype(position, fp8)?);
        let loaded = Quantized::encode(&shape, encoding, &mut |rows| {
            let band = [rows.len(), shape[1]].into();
            Ok(self.read(position, rows.start * shape[1], band, dtype)?.into())
        });
        loaded.map_err(|error| error.during(&self.tensors[position].0))
    }
}

/// Saves named tensors, like `safetensors.torch.save_file`. The same tensors always give the same bytes.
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
    write(path.as_ref(), &entries::views(&Vec::from_iter(blobs)), &[])
}

/// Like [`save_safetensors`], but also stores string metadata, which [`Archive::metadata`] reads back.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// io::save_safetensors_with_metadata(&path, [("bias", [0.5f32; 4])], [("format", "pt")])?;
/// assert_eq!(io::Archive::open(&path)?.metadata()["format"], "pt");
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn save_safetensors_with_metadata(
    path: impl AsRef<Path>,
    blobs: impl IntoIterator<Item = (impl AsRef<str>, impl AsView)>,
    metadata: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<()> {
    let metadata = Vec::from_iter(metadata);
    let texts = Vec::from_iter(metadata.iter().map(|(key, value)| (key.as_ref(), value.as_ref())));
    write(path.as_ref(), &entries::views(&Vec::from_iter(blobs)), &texts)
}

fn write(path: &Path, entries: &[(&str, View)], metadata: &[(&str, &str)]) -> Result<()> {
    save("save_safetensors", path, |file| {
        require_savable(entries.len().max(metadata.len()), 0)?;
        entries::require_distinct(entries).and(entries::require_distinct(metadata))?;
        // The widest dtypes go first, so that every tensor is aligned for readers that memory-map the file.
        let mut order = Vec::from_iter(0..entries.len());
        sort_positions_by_key(&mut order, |index| {
            (Reverse(entries[index].1.dtype().size()), entries[index].0)
        });
        let entries = Vec::from_iter(order.into_iter().map(|index| &entries[index]));
        let header = header(&entries, metadata)?;
        let start = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
        file.write_all(&start).map_err(unwritable)?;
        entries.iter().try_for_each(|(_, view)| elements::write(view, file))
    })
}

fn header(entries: &[&(&str, View)], metadata: &[(&str, &str)]) -> Result<Vec<u8>> {
    let (mut tensors, mut end) = (Vec::new(), 0usize);
    for &&(name, ref view) in entries {
        ensure!(name != METADATA_KEY, Argument, "the format reserves the name {name:?}");
        let start = end;
        end = start.saturating_add(elements::bytes_of(view)?);
        let (dtype, shape) = (tag(view.dtype()), view.shape().to_vec());
        tensors.push((name.into(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let header = tensor::Metadata::new(None, tensors).map_err(|error| error!(Shape, "{error}"))?;
    let mut text = serde_json::to_vec(&header).map_err(|error| unwritable(error.into()))?;
    if !metadata.is_empty() {
        // The `safetensors` crate would write the metadata in hash map order, which differs from run to run.
        let mut sorted = BTreeMap::new();
        sorted.extend(metadata.iter().copied());
        let sorted = serde_json::to_string(&sorted).map_err(|error| unwritable(error.into()))?;
        let comma = if entries.is_empty() { "" } else { "," };
        text.splice(1..1, format!("\"{METADATA_KEY}\":{sorted}{comma}").into_bytes());
    }
    text.resize(text.len().next_multiple_of(size_of::<u64>()), b' ');
    require_savable(entries.len(), text.len()).map(|()| text)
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
