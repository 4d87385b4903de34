//! A wrapper for standard output that lets training continue after the reader of a pipe, such as `head`, has exited.

use std::io::{self, ErrorKind, Write};

/// Discards what is written after the pipe has closed. Any other error is returned.
pub struct Report<W>(pub W);

impl<W: Write> Write for Report<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        ignore_broken_pipe(self.0.write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        ignore_broken_pipe(self.0.flush())
    }
}

fn ignore_broken_pipe(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
