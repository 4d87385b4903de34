//! Reads a model's file and its external data files.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom},
    path::{Component, Path},
};

use prost::{Message, bytes::Buf};

use super::proto;
use crate::{
    Error, Result,
    base::{
        ensure, error,
        file::{check_download, open_regular, unreadable},
    },
};

/// The maximum number of protobuf tags, lengths and values in a file, not counting tensor elements. Parsing allocates
/// memory for each of them.
const MAX_ITEMS: usize = 1 << 23;

pub trait Stream: Read + Seek {}

impl<T: Read + Seek> Stream for T {}

pub struct Source<'s> {
    reader: BufReader<Box<dyn Stream + 's>>,
    len: u64,
    path: Option<&'s Path>,
}

impl<'s> Source<'s> {
    pub fn open(path: &'s Path) -> Result<Self> {
        let (file, len) = open_regular(path)?;
        Ok(Source { reader: BufReader::new(Box::new(file)), len, path: Some(path) })
    }

    pub fn of_bytes(bytes: &'s [u8]) -> Self {
        Source {
            reader: BufReader::new(Box::new(Cursor::new(bytes))),
            len: bytes.len() as u64,
            path: None,
        }
    }

    pub fn parse(&mut self) -> Result<proto::Model> {
        let start = self.reader.fill_buf().map_err(unreadable)?;
        check_download(start)?;
        ensure!(
            start.get(4..8) != Some(b"ORTM"),
            Unsupported,
            "it is in ONNX Runtime's own format: use the .onnx file"
        );
        let remaining = usize::try_from(self.len).unwrap_or(usize::MAX);
        let mut input = Input { reader: &mut self.reader, remaining, items: 0, error: None };
        let model = proto::Model::decode(&mut input);
        input.error.map_or(Ok(()), Err)?;
        model.map_err(|cause| error!(Format, "it is cut short, or is not an ONNX model ({cause})"))
    }

    /// Returns a reader positioned at the start of `span`.
    pub fn at(&mut self, span: proto::Span) -> Result<&mut impl Read> {
        self.reader.seek(SeekFrom::Start(self.len - span.from_end as u64)).map_err(unreadable)?;
        Ok(&mut self.reader)
    }

    /// Opens the external data file of a tensor of `len` bytes, positioned at the tensor's start.
    pub fn external(&self, entries: &[proto::Entry], len: usize) -> Result<File> {
        let entry = |key: &str| entries.iter().find(|it| it.key == key).map(|it| &*it.value);
        let number = |key: &str, default: u64| {
            entry(key)
                .map_or(Ok(default), str::parse)
                .map_err(|_| error!(Format, "its {key} is not a number"))
        };
        let (location, offset) = (entry("location").unwrap_or_default(), number("offset", 0)?);
        let stated = number("length", len as u64)?;
        ensure!(stated == len as u64, Format, "it has {stated} bytes, but its shape needs {len}");
        let open = || {
            let (mut file, file_len) = self.beside(Path::new(location))?;
            ensure!(offset.saturating_add(stated) <= file_len, Format, "it is cut short");
            file.seek(SeekFrom::Start(offset)).map_err(unreadable).map(|_| file)
        };
        open().map_err(|error| error.during(format_args!("the external data {location:?}")))
    }

    /// Opens a file in the model's folder. In the Hugging Face cache, the model and its data are both symbolic links
    /// into one other folder, so that is allowed too.
    fn beside(&self, location: &Path) -> Result<(File, u64)> {
        let model = self.path.ok_or_else(|| {
            error!(
                Argument,
                "a model read from bytes has no folder for external data: use `Model::open`"
            )
        })?;
        let outside = || error!(Format, "it must lie in the model's own folder");
        if !location.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let real = |path: &Path| fs::canonicalize(path).map_err(unreadable);
        let folder = model.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let data = real(&folder.join(location))?;
        if !data.starts_with(real(folder)?) && data.parent() != real(model)?.parent() {
            return Err(outside());
        }
        open_regular(&data)
    }
}

/// Presents the file to `prost` as a `Buf`. A `Buf` cannot fail, so after an error it yields zeros, which are not a
/// valid tag.
struct Input<'r, 's> {
    reader: &'r mut BufReader<Box<dyn Stream + 's>>,
    remaining: usize,
    items: usize,
    error: Option<Error>,
}

impl Buf for Input<'_, '_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let bytes = if self.error.is_some() { &[0; 4096] } else { self.reader.buffer() };
        &bytes[..bytes.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        (self.remaining, self.items) = (self.remaining - count, self.items + 1);
        let mut refill = || {
            ensure!(self.items <= MAX_ITEMS, Unsupported, "its graph has over {MAX_ITEMS} fields");
            self.reader.seek_relative(count as i64).map_err(unreadable)?;
            let has_ended = self.reader.fill_buf().map_err(unreadable)?.is_empty();
            ensure!(!has_ended || self.remaining == 0, Io, "it was shortened while it was read");
            Ok(())
        };
        if self.error.is_none() {
            self.error = refill().err();
        }
    }
}
