//! Opens the files that the readers of arrays and of ONNX models parse, and words their common errors.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use super::{Error, Result, ensure, error};

/// Opens a regular file, and returns it with its length.
pub fn open_regular(path: &Path) -> Result<(File, u64)> {
    // A pipe has no known length, and opening it may block for ever.
    ensure!(fs::metadata(path).map_err(unreadable)?.is_file(), Io, "it is not a regular file");
    let file = File::open(path).map_err(unreadable)?;
    let len = file.metadata().map_err(unreadable)?.len();
    Ok((file, len))
}

/// Refuses a file whose first bytes, `start`, show that a download saved something else under its name.
pub fn check_download(start: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(&start[..start.len().min(64)]).to_ascii_lowercase();
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ensure!(!start.is_empty(), Format, "it is empty");
    ensure!(
        !text.starts_with("version https://git-lfs"),
        Format,
        "it is a Git LFS pointer: fetch the data with `git lfs pull`"
    );
    ensure!(
        !text.starts_with("<!doctype html") && !text.starts_with("<html"),
        Format,
        "it is a web page: download the file itself"
    );
    Ok(())
}

pub fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => error!(Format, "it is cut short"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            error!(Format, "it is damaged: {error}")
        }
        _ => error!(Io, "it cannot be read: {error}"),
    }
}
