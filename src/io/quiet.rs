//! A writer that never returns an error, because `ZipWriter` prints to stderr when its underlying writer has failed.

use std::{
    cell::OnceCell,
    io::{self, Seek, SeekFrom, Write},
};

/// Stores the first error in `failure`, and from then on only counts bytes.
pub struct Quiet<'a, W> {
    file: W,
    failure: &'a OnceCell<io::Error>,
    position: u64,
    len: u64,
}

impl<'a, W> Quiet<'a, W> {
    /// The file must be empty.
    pub fn new(file: W, failure: &'a OnceCell<io::Error>) -> Self {
        Quiet { file, failure, position: 0, len: 0 }
    }

    fn attempt(&mut self, work: impl FnOnce(&mut W) -> io::Result<()>) {
        if self.failure.get().is_none() {
            let _ = work(&mut self.file).map_err(|error| self.failure.set(error));
        }
    }
}

impl<W: Write> Write for Quiet<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|file| file.write_all(bytes));
        self.position += bytes.len() as u64;
        self.len = self.len.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Quiet<'_, W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
            SeekFrom::End(offset) => self.len.saturating_add_signed(offset),
        };
        if position != self.position {
            self.attempt(|file| file.seek(SeekFrom::Start(position)).map(drop));
        }
        self.position = position;
        Ok(position)
    }
}
