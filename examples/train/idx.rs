//! Reads MNIST's idx format. A file has two zero bytes, a type byte, a rank byte, the size of each axis as a big-endian
//! `u32`, and then the values.

use std::io::{BufRead, ErrorKind, Read};

use blobmath::{Blob, Shape};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;

/// Reads an idx file of unsigned bytes, gzipped or not. Error messages are worded to follow the file's name.
pub fn read(mut file: impl BufRead) -> Result<Blob, String> {
    if file.fill_buf().map_err(explain)?.starts_with(&GZIP_MAGIC) {
        parse(MultiGzDecoder::new(file))
    } else {
        parse(file)
    }
}

fn parse(mut file: impl Read) -> Result<Blob, String> {
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| bytes).map_err(explain)
    };
    let rank = match word()? {
        [0, 0, UNSIGNED_BYTES, rank] => rank,
        [0, 0, kind @ 0x09..=0x0e, _] => {
            return Err(format!("holds idx type {kind:#04x}, but must hold unsigned bytes"));
        }
        _ => return Err("is not an idx file".into()),
    };
    let extents = (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
    let shape = Shape::from(extents.collect::<Result<Vec<_>, String>>()?);
    let promised = shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));

    // Memory grows with what the file really holds, not with what its header claims.
    let mut values = Vec::new();
    file.take(promised.saturating_add(1) as u64).read_to_end(&mut values).map_err(explain)?;
    match values.len() {
        held if held < promised => Err(format!(
            "is cut short: its header gives the shape {shape}, but it holds {held} values"
        )),
        held if held > promised => {
            Err(format!("holds more values than fit the shape {shape} in its header"))
        }
        _ => Blob::from_vec(shape, values)
            .map_err(|error| format!("has an impossible shape: {error}")),
    }
}

fn explain(error: std::io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => "is cut short".into(),
        _ => format!("cannot be read: {error}"),
    }
}
