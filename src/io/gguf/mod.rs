//! GGUF, the format of llama.cpp: typed metadata, a list of tensors, then their data, each aligned.

mod header;
mod kind;
mod split;
mod writer;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use header::{Keep, Tensor};
use kind::Kind;
pub(super) use split::Split;
pub use writer::GgufWriter;

use super::{
    container::{Container, encoding_of},
    elements::Stored,
    limits::Allowance,
    reading::{Format, Reader},
    value::Value,
};
use crate::{
    base::{DType, Encoding, Result, Shape, error, file::unreadable},
    blob::Blob,
    quantized::Quantized,
};

pub(super) struct Gguf {
    file: File,
    len: u64,
    tensors: Vec<Tensor>,
    is_part: bool,
}

impl Gguf {
    /// Reads the header. If the model is split, also returns which part this file is.
    pub fn open(
        path: &Path,
        file: File,
        len: u64,
        allowance: &mut Allowance,
    ) -> Result<(Gguf, Option<Split>)> {
        let (tensors, layout) = header::read(&file, len, Keep::Layout, allowance)?;
        let split = Split::of(split::KEYS.map(|key| layout.get(key)), tensors.len(), path)?;
        Ok((Gguf { file, len, tensors, is_part: split.is_some() }, split))
    }

    /// Opens another part of the model that `split` describes.
    pub fn open_sibling(path: &Path, split: &Split, allowance: &mut Allowance) -> Result<Gguf> {
        let (_, file, len) = Format::open(&[Format::Gguf], path)?;
        let (part, own) = Gguf::open(path, file, len, allowance)?;
        split.require_sibling(own).map(|()| part)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().map(|tensor| &tensor.name[..])
    }

    /// Runs `work` on a tensor, and adds the tensor's name to any error.
    fn with<R>(&self, position: usize, work: impl FnOnce(&Tensor, Kind) -> Result<R>) -> Result<R> {
        let tensor = &self.tensors[position];
        Kind::of(tensor.code)
            .and_then(|kind| work(tensor, kind))
            .map_err(|error| error.during(tensor.name.escape_debug()))
    }

    fn seek(&self, start: u64) -> Result<&File> {
        (&self.file).seek(SeekFrom::Start(start)).map(|_| &self.file).map_err(unreadable)
    }

    fn read(&self, start: u64, shape: Shape, dtype: DType) -> Result<Blob> {
        let stored = Stored { dtype, shape, is_big_endian: false, is_column_major: false };
        stored.read(&mut Reader::new(self.seek(start)?, stored.bytes() as u64))
    }
}

impl Container for Gguf {
    fn shape(&mut self, position: usize) -> Result<Shape> {
        Ok(self.tensors[position].shape.clone())
    }

    fn dtype(&mut self, position: usize, _: Option<DType>) -> Result<DType> {
        self.with(position, |_, kind| match kind {
            Kind::Elements(dtype) => Ok(dtype),
            Kind::Blocks(encoding) => Err(error!(
                Unsupported,
                "it has blocks of {encoding}, which a blob cannot hold: use `load_quantized`"
            )),
        })
    }

    fn load(&mut self, position: usize, fp8: Option<DType>) -> Result<Blob> {
        let dtype = self.dtype(position, fp8)?;
        self.with(position, |tensor, _| self.read(tensor.start, tensor.shape.clone(), dtype))
    }

    fn values(&mut self) -> Result<BTreeMap<String, Value>> {
        let allowance = &mut Allowance::of_current_context()?;
        let (_, mut values) = header::read(self.seek(0)?, self.len, Keep::All, allowance)?;
        // These keys describe one file, and would be wrong in a copy of the whole model.
        values.retain(|key, _| !(self.is_part && split::KEYS.contains(&&key[..])));
        Ok(values)
    }

    fn encoding(&mut self, position: usize, _: Option<DType>) -> Result<Encoding> {
        self.with(position, |_, kind| match kind {
            Kind::Blocks(encoding) => Ok(encoding),
            Kind::Elements(dtype) => encoding_of(dtype),
        })
    }

    fn load_quantized(
        &mut self,
        position: usize,
        _: Option<DType>,
        encoding: Encoding,
    ) -> Result<Quantized> {
        self.with(position, |Tensor { shape, start, .. }, kind| {
            let start_of = |row: usize| start + kind.bytes_of(row * shape[1]) as u64;
            if kind == Kind::from(encoding) {
                return Quantized::assemble(shape, encoding, &mut |rows, bytes| {
                    self.seek(start_of(rows.start))?.read_exact(bytes).map_err(unreadable)
                });
            }
            Quantized::encode(shape, encoding, &mut |rows| {
                let (start, band) = (start_of(rows.start), Shape::from([rows.len(), shape[1]]));
                let values = match kind {
                    Kind::Elements(dtype) => self.read(start, band, dtype)?,
                    Kind::Blocks(own) => {
                        let blocks =
                            self.read(start, [own.bytes_of(band.count()?)].into(), DType::U8)?;
                        let part = Quantized::from_bytes(band, own, blocks.as_slice()?);
                        let place = format_args!("the rows from {} on", rows.start);
                        part.map_err(|error| error.during(place))?.dequantize().eval()?
                    }
                };
                Ok(values.into())
            })
        })
    }
}
