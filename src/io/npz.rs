//! A zip archive of npy files.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read, Seek},
    path::Path,
};

use zip::{
    CompressionMethod, ZipArchive, ZipWriter, read::ZipFile, result::ZipError,
    write::SimpleFileOptions,
};

use super::{
    elements, entries, npy,
    reading::{Format, Reader, unreadable},
    writing::{save, unwritable},
};
use crate::{
    base::{Error, Result, ensure, error},
    blob::{AsView, Blob},
};

const EXTENSION: &str = ".npy";
const MAX_NAME: usize = u16::MAX as usize - EXTENSION.len();
/// No byte of a deflated stream stands for more than this many.
const MAX_INFLATION: u64 = 1032;
/// Members from this size on need zip64, with room for their npy header.
const LARGE: usize = u32::MAX as usize - (1 << 16);

/// Loads what `numpy.savez` and `numpy.savez_compressed` write, and compares each checksum.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("data.npz");
/// io::save_npz(&path, [("x", [1, 2]), ("y", [3, 4])])?;
/// assert_eq!(io::load_npz(&path)?["y"].as_slice::<i32>()?, [3, 4]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn load_npz(path: impl AsRef<Path>) -> Result<BTreeMap<String, Blob>> {
    Format::Npz.load(path.as_ref(), |file, len| {
        let mut archive = ZipArchive::new(BufReader::new(file)).map_err(refusal)?;
        ensure!(!archive.has_duplicate_names(), Format, "two of its members have the same name");
        let (mut blobs, mut unclaimed) = (BTreeMap::new(), len);
        for index in 0..archive.len() {
            let member = archive.by_index(index).map_err(refusal)?;
            let name = member.name().map_err(refusal)?.into_owned();
            // Finder adds the second kind to any archive that it makes.
            if member.size() == 0 && member.is_dir() || name.starts_with("__MACOSX/") {
                continue;
            }
            let blob = read(member, &name, &mut unclaimed).map_err(|error| error.during(&name))?;
            let name = name.strip_suffix(EXTENSION).unwrap_or(&name);
            ensure!(
                blobs.insert(name.into(), blob).is_none(),
                Format,
                "two of its arrays are called {name:?}"
            );
        }
        Ok(blobs)
    })
}

/// `unclaimed` counts the archive's bytes that no earlier member has taken.
fn read(member: ZipFile<impl Read + Seek>, name: &str, unclaimed: &mut u64) -> Result<Blob> {
    ensure!(
        !name.ends_with(".pkl"),
        Unsupported,
        "it is a Python pickle, as `torch.save` writes: convert the file to safetensors"
    );
    let (len, packed) = (member.size(), member.compressed_size());
    let inflation =
        if member.compression() == CompressionMethod::Stored { 1 } else { MAX_INFLATION };
    ensure!(
        packed <= *unclaimed && len <= packed.saturating_mul(inflation),
        Format,
        "it claims {len} bytes, which is more than the archive can hold"
    );
    *unclaimed -= packed;
    npy::read(Reader::new(member, len))
}

fn refusal(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => unreadable(error),
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            error!(
                Unsupported,
                "its members must be stored or deflated, and not encrypted: {error}"
            )
        }
        _ => error!(Format, "it is cut short, or no zip archive: {error}"),
    }
}

/// Saves arrays under their names, uncompressed as by `numpy.savez`. Equal arrays give equal files.
///
/// ```
/// # use blobmath::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("data.npz");
/// let (images, labels) = (Blob::zeros([5, 8, 8], DType::U8)?, vec![0i64; 5]);
/// io::save_npz(&path, [("images", images.view()), ("labels", labels.as_view())])?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// See [the module](super#errors).
pub fn save_npz(
    path: impl AsRef<Path>,
    blobs: impl IntoIterator<Item = (impl AsRef<str>, impl AsView)>,
) -> Result<()> {
    let blobs = Vec::from_iter(blobs);
    save("save_npz", path.as_ref(), |file| {
        let (entries, mut archive) = (entries::of(&blobs)?, ZipWriter::new(file));
        for (name, view) in entries {
            ensure!(
                name.len() <= MAX_NAME && !name.contains('\0') && !name.starts_with("__MACOSX/"),
                Argument,
                "{name:.80?} cannot name a member of an archive"
            );
            let options = SimpleFileOptions::DEFAULT
                .compression_method(CompressionMethod::Stored)
                .large_file(elements::bytes_of(&view)? >= LARGE);
            let started = archive.start_file(format!("{name}{EXTENSION}"), options);
            started.map_err(|error| unwritable(error.into()))?;
            npy::write(&view, &mut archive)?;
        }
        archive.finish().map(drop).map_err(|error| unwritable(error.into()))
    })
}
