//! Opens files, detects their format, and reads them with length checks.

use std::{
    fs::File,
    io::{BufReader, Read, Seek},
    path::Path,
};

use super::{
    limits::{Allowance, MAX_HEADER},
    torch::MAGIC,
};
use crate::base::{
    Result, ensure, error,
    file::{check_download, open_regular, unreadable},
};

/// A file format, as detected from the file's first bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
    Gguf,
    /// The legacy format of `torch.save`, from before it used zip archives.
    OldTorch,
    /// A JSON file, which is taken to be the index of a sharded model.
    Index,
}

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

impl Format {
    fn of(start: &[u8]) -> Option<Format> {
        match start {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some(Format::Npy),
            [b'G', b'G', b'U', b'F', ..] => Some(Format::Gguf),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Format::Safetensors),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Format::Npz),
            [0x80, 2..=5, ..] if start.windows(MAGIC.len()).any(|it| it == MAGIC) => {
                Some(Format::OldTorch)
            }
            _ => {
                let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start();
                (text.starts_with(b"{") && !text.contains(&0)).then_some(Format::Index)
            }
        }
    }

    fn name(self) -> &'static str {
        match self {
            Format::Npy => "npy",
            Format::Npz => "npz",
            Format::Gguf => "GGUF",
            Format::OldTorch => "PyTorch",
            Format::Safetensors | Format::Index => "safetensors",
        }
    }

    /// Opens a file that must be in one of `formats`. Returns the format, the file positioned at its start, and its
    /// length. If the first bytes match no known format, `formats[0]` is assumed.
    pub fn open(formats: &[Format], path: &Path) -> Result<(Format, File, u64)> {
        let ((mut file, len), mut start) = (open_regular(path)?, Vec::new());
        (&file).take(64).read_to_end(&mut start).and_then(|_| file.rewind()).map_err(unreadable)?;
        let format = Format::among(formats, &start)?;
        Ok((format, file, len))
    }

    /// Detects the format and checks that it is one of `formats`. The errors explain common mix-ups.
    fn among(formats: &[Format], start: &[u8]) -> Result<Format> {
        Err(match Format::of(start) {
            Some(format) if formats.contains(&format) => return Ok(format),
            Some(Format::Index) => error!(
                Format,
                "it is JSON: for the index of a model's shards, use `load_safetensors`"
            ),
            Some(Format::Npz) => error!(
                Format,
                "it is a zip archive, as npz files and PyTorch's pickles are: use `load_npz` or `Archive`"
            ),
            Some(other @ (Format::Gguf | Format::OldTorch)) => {
                error!(Format, "it is in the {} format: use `Archive`", other.name())
            }
            Some(other) => error!(Format, "it is in the {0} format: use `load_{0}`", other.name()),
            None if matches!(start, [0xff, 0xfe, b'{', 0, ..] | [0xfe, 0xff, 0, b'{', ..]) => {
                error!(Format, "it is JSON in UTF-16: save it as UTF-8")
            }
            None if matches!(start, [0x80, 2..=5, next, ..] if *next != 0) => {
                error!(Unsupported, "it is a Python pickle, which only Python can load")
            }
            // The protobuf field `ir_version`, and then the tag of a field that may follow it.
            None if matches!(
                start,
                [0x08, 3..=63, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..]
            ) =>
            {
                error!(
                    Format,
                    "it is an ONNX model: use `onnx::Model::open`, with the feature `onnx`"
                )
            }
            None => return check_download(start).map(|()| formats[0]),
        })
    }
}

/// A name from a file, shortened and escaped for an error.
pub fn shown(name: &str) -> String {
    name.escape_debug().take(100).collect()
}

/// A reader of a file or an archive member that tracks how many bytes are left.
pub struct Reader<R> {
    source: R,
    left: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R, len: u64) -> Self {
        Reader { source, left: len }
    }

    pub fn left(&self) -> u64 {
        self.left
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.left = self.left.saturating_sub(bytes.len() as u64);
        self.source.read_exact(bytes).map_err(unreadable)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads the next `len` bytes. `len` comes from the file, so it is checked before anything is allocated.
    pub fn header(&mut self, len: u64, limit: u64) -> Result<Vec<u8>> {
        self.require_header(len, limit)?;
        let mut header = bytemuck::allocation::try_zeroed_vec(len as usize)
            .map_err(|()| error!(OutOfMemory, "the system refused {len} bytes for its header"))?;
        self.fill(&mut header).map(|()| header)
    }

    /// Reads a header of `len` bytes and passes it to `parse`. Its buffer counts towards the allowance until `parse`
    /// returns.
    pub fn parse_header<T>(
        &mut self,
        len: u64,
        allowance: &mut Allowance,
        parse: impl FnOnce(&[u8], &mut Allowance) -> Result<T>,
    ) -> Result<T> {
        self.require_header(len, MAX_HEADER)?;
        allowance.header(len)?;
        allowance.memory(len)?;
        let parsed = parse(&self.header(len, MAX_HEADER)?, allowance)?;
        allowance.release(len);
        Ok(parsed)
    }

    fn require_header(&self, len: u64, limit: u64) -> Result<()> {
        let left = self.left;
        ensure!(
            len <= left,
            Format,
            "it is cut short: its header takes {len} bytes, but {left} follow"
        );
        ensure!(len <= limit, Format, "its header takes {len} bytes, but the limit is {limit}");
        Ok(())
    }

    /// Checks that exactly the `described` number of bytes is left.
    pub fn require_left(&self, described: u128) -> Result<()> {
        let left = u128::from(self.left);
        let fault = if described > left { "is cut short" } else { "has more than it should" };
        ensure!(
            described == left,
            Format,
            "it {fault}: its header describes {described} bytes of data, but {left} follow"
        );
        Ok(())
    }

    /// Checks that no data is left. This read past the end also makes a zip archive verify the member's checksum.
    pub fn finish(mut self) -> Result<()> {
        let more = self.source.read(&mut [0]).map_err(unreadable)?;
        ensure!(more == 0, Format, "it is longer than its stated size");
        Ok(())
    }
}

impl Reader<BufReader<&File>> {
    /// Moves past `len` bytes without reading them.
    pub fn skip(&mut self, len: u64) -> Result<()> {
        ensure!(len <= self.left, Format, "it is cut short");
        self.left -= len;
        self.source.seek_relative(len as i64).map_err(unreadable)
    }
}
