//! Loads and saves NumPy's `.npy` files, which hold one array each.

use std::{
    io::{Read, Write},
    path::Path,
};

use super::{
    elements,
    npy_header::{self, Header},
    reading::{Format, Reader},
    writing::{save, unwritable},
};
use crate::{
    base::{Result, ensure, error},
    blob::{AsView, Blob, View},
};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// The data starts at a multiple of this.
const ALIGNMENT: usize = 64;
/// The header of a plain array takes under 1 KiB. Longer headers are still read, so that the error can say what they
/// describe.
const MAX_HEADER: u64 = 1 << 20;

/// Loads an `.npy` file, like `numpy.load`. It reads format versions 1 to 3, in either byte order and in C or Fortran
/// order.
///
/// NumPy has no `bf16`, and saves `ml_dtypes.bfloat16` as two raw bytes (dtype `V2`). So `V2` loads as `bf16`.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("x.npy");
/// io::save_npy(&path, [1.5, 2.5])?;
/// assert_eq!(io::load_npy(&path)?.as_slice::<f64>()?, [1.5, 2.5]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn load_npy(path: impl AsRef<Path>) -> Result<Blob> {
    load(path.as_ref())
}

fn load(path: &Path) -> Result<Blob> {
    let loaded = Format::open(&[Format::Npy], path)
        .and_then(|(_, mut file, len)| read(Reader::new(&mut file, len)));
    loaded.map_err(|error| error.during(format_args!("load_npy: {}", path.display())))
}

/// Saves one array as an `.npy` file, like `numpy.save`. NumPy loads a `bf16` array with the dtype `V2`, and
/// `.view(ml_dtypes.bfloat16)` restores it.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("x.npy");
/// io::save_npy(&path, Blob::zeros([2, 3], DType::I16)?.t())?;
/// assert_eq!(io::load_npy(&path)?.shape(), [3, 2]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn save_npy(path: impl AsRef<Path>, blob: impl AsView) -> Result<()> {
    save("save_npy", path.as_ref(), |file| write(&blob.as_view(), file))
}

pub(super) fn read(mut reader: Reader<&mut dyn Read>) -> Result<Blob> {
    let stored = read_header(&mut reader)?.stored?;
    reader.require_left(stored.bytes())?;
    let blob = stored.read(&mut reader)?;
    reader.finish().map(|()| blob)
}

pub(super) fn read_header(reader: &mut Reader<impl Read>) -> Result<Header> {
    let magic = reader.header(reader.left().min(MAGIC.len() as u64), u64::MAX)?;
    ensure!(!magic.is_empty() && MAGIC.starts_with(&magic), Format, "it is not an npy file");
    let [major, minor] = reader.array()?;
    let len = match (major, minor) {
        (1, 0) => u16::from_le_bytes(reader.array()?).into(),
        (2 | 3, 0) => u32::from_le_bytes(reader.array()?).into(),
        _ => {
            return Err(error!(
                Unsupported,
                "its npy version is {major}.{minor}, but must be 1.0, 2.0 or 3.0"
            ));
        }
    };
    npy_header::parse(&String::from_utf8_lossy(&reader.header(len, MAX_HEADER)?))
}

pub(super) fn write(view: &View, to: &mut impl Write) -> Result<()> {
    elements::bytes_of(view)?;
    let (version, header) = ([1, 0], npy_header::print(view.dtype(), view.shape()));
    let before = MAGIC.len() + version.len() + size_of::<u16>();
    let width = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before - 1;
    let header = format!("{header:width$}\n");
    let start = [&MAGIC[..], &version, &(header.len() as u16).to_le_bytes(), header.as_bytes()];
    to.write_all(&start.concat()).map_err(unwritable)?;
    elements::write(view, to)
}
