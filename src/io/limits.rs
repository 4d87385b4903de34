//! Limits on the size of file headers, and a counter of how much one archive has used.

use crate::{
    base::{Result, ensure},
    context::with_session,
};

/// The maximum size in bytes of one header, index or zip directory. This is the limit of the safetensors format, and
/// ten times what the largest vocabularies take in GGUF.
pub const MAX_HEADER: u64 = 100_000_000;
/// The maximum total size in bytes of an index and all its shards' headers, or of all headers of a split GGUF file.
const MAX_HEADERS: u64 = 250_000_000;
/// The maximum number of tensors in an archive, and separately of metadata entries.
pub const MAX_ENTRIES: u64 = 1 << 20;
/// The maximum number of shards or parts in an archive. GGUF counts its parts in 16 bits.
pub const MAX_FILES: usize = u16::MAX as usize;
/// The maximum rank of a shape in a header, which is NumPy's limit. The limit for loading the array is lower.
pub const MAX_AXES: usize = 64;

/// An estimate of the memory that the lists and maps of an archive take for one entry, without its name.
const ENTRY_BYTES: u64 = 320;

/// Counts what the headers of one archive hold while they are parsed, and fails at the first limit.
#[derive(Default)]
pub struct Allowance {
    header_bytes: u64,
    tensors: u64,
    metadata: u64,
    memory: u64,
    /// The bytes that the context's memory limit had left when parsing began.
    available: u64,
}

impl Allowance {
    pub fn of_current_context() -> Result<Allowance> {
        let available = with_session("opening", |session| Ok(session.transfers.cache.available()))?;
        Ok(Allowance { available: available as u64, ..Allowance::default() })
    }

    /// Counts a header's length in the file.
    pub fn header(&mut self, bytes: u64) -> Result<()> {
        ensure!(
            bytes <= MAX_HEADER,
            Format,
            "its header takes {bytes} bytes, but the limit is {MAX_HEADER}"
        );
        self.header_bytes += bytes;
        ensure!(
            self.header_bytes <= MAX_HEADERS,
            Format,
            "the headers of all files together are over the limit of {MAX_HEADERS} bytes"
        );
        Ok(())
    }

    /// Counts a tensor whose name and shape take `bytes`.
    pub fn tensor(&mut self, bytes: usize) -> Result<()> {
        self.tensors += 1;
        require_entries(self.tensors, "tensors")?;
        // The file's own list and the archive's map each hold the name.
        self.memory(ENTRY_BYTES + 2 * bytes as u64)
    }

    /// Counts a metadata entry whose key and value take `bytes`.
    pub fn metadata(&mut self, bytes: usize) -> Result<()> {
        self.metadata += 1;
        require_entries(self.metadata, "metadata entries")?;
        self.memory(ENTRY_BYTES + bytes as u64)
    }

    /// Counts memory that the parser is about to allocate.
    pub fn memory(&mut self, bytes: u64) -> Result<()> {
        self.memory = self.memory.saturating_add(bytes);
        ensure!(
            self.memory <= self.available,
            OutOfMemory,
            "reading its header needs more than the {} bytes that the context's memory limit leaves",
            self.available
        );
        Ok(())
    }

    /// Stops counting memory that the parser has freed.
    pub fn release(&mut self, bytes: u64) {
        self.memory -= bytes;
    }
}

pub fn require_entries(count: u64, things: &str) -> Result<()> {
    ensure!(count <= MAX_ENTRIES, Format, "it has more {things} than the limit of {MAX_ENTRIES}");
    Ok(())
}

/// Refuses to save a file that would be over the limits for opening it.
pub fn require_savable(entries: usize, header_bytes: usize) -> Result<()> {
    ensure!(
        entries as u64 <= MAX_ENTRIES,
        Argument,
        "{entries} tensors or metadata entries are given, but the limit is {MAX_ENTRIES}"
    );
    ensure!(
        header_bytes as u64 <= MAX_HEADER,
        Argument,
        "the header takes {header_bytes} bytes, but the limit is {MAX_HEADER}"
    );
    Ok(())
}
