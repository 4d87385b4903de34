//! Loads and saves NumPy's `.npz` files, which are zip archives of npy files.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use zip::{CompressionMethod, ZipArchive, ZipWriter, result::ZipError, write::SimpleFileOptions};

use super::{
    Archive,
    container::Container,
    elements, entries,
    limits::{Allowance, require_savable},
    npy,
    quiet::Quiet,
    reading::{Format, Reader},
    writing::{save, unwritable},
    zip_directory,
};
use crate::{
    base::{DType, Error, Result, Shape, ensure, error, file::unreadable},
    blob::{AsView, Blob, View},
};

const EXTENSION: &str = ".npy";
const MAX_NAME: usize = u16::MAX as usize - EXTENSION.len();
/// The highest compression ratio that deflate can reach.
const MAX_INFLATION: u64 = 1032;
/// Arrays of at least this many bytes need zip64. The margin leaves room for the npy header.
const LARGE: usize = u32::MAX as usize - (1 << 16);
/// The length of the zip64 extra field, which holds a member's two sizes and its offset.
const ZIP64_FIELD_LEN: usize = 28;

/// Loads all arrays from a file written by `numpy.savez` or `numpy.savez_compressed`, and verifies their checksums. Use
/// [`Archive`] to load single arrays.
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
    Archive::open_as("load_npz", &[Format::Npz], path.as_ref())?.load_all()
}

pub(super) type Zip = ZipArchive<BufReader<File>>;

/// Opens a zip archive. Also returns the name and the position of each member that is a file.
pub(super) fn open_zip(
    file: File,
    len: u64,
    allowance: &mut Allowance,
) -> Result<(Zip, Vec<(String, usize)>)> {
    zip_directory::measure(&file, len, allowance)?;
    let archive = ZipArchive::new(BufReader::new(file)).map_err(refusal)?;
    ensure!(!archive.has_duplicate_names(), Format, "two of its members have the same name");
    // `unclaimed` counts the bytes of the archive that no member has accounted for yet.
    let (mut names, mut unclaimed) = (Vec::new(), len);
    for position in 0..archive.len() {
        let member = archive.by_index_data(position).map_err(refusal)?;
        let name = member.name().map_err(refusal)?;
        // Skip folders, and the `__MACOSX/` entries that the Finder adds to every archive that it makes.
        if member.size() == 0 && member.is_dir() || name.starts_with("__MACOSX/") {
            continue;
        }
        let (len, packed) = (member.size(), member.compressed_size());
        let inflation =
            if member.compression() == CompressionMethod::Stored { 1 } else { MAX_INFLATION };
        ensure!(
            packed <= unclaimed && len <= packed.saturating_mul(inflation),
            Format,
            "{name}: it claims {len} bytes, which is more than the archive can hold"
        );
        unclaimed -= packed;
        names.push((name.into(), position));
    }
    Ok((archive, names))
}

pub(super) struct Npz(pub Zip);

impl Npz {
    /// The name of the array that a member holds.
    pub fn array_name(member: &str) -> String {
        member.strip_suffix(EXTENSION).unwrap_or(member).into()
    }

    fn read<R>(
        &mut self,
        position: usize,
        read: impl FnOnce(Reader<&mut dyn Read>) -> Result<R>,
    ) -> Result<R> {
        let name = self
            .0
            .by_index_data(position)
            .and_then(|it| Ok(it.name()?.into_owned()))
            .map_err(refusal)?;
        let outcome = self.0.by_index(position).map_err(refusal).and_then(|mut member| {
            ensure!(
                !name.ends_with(".pkl"),
                Unsupported,
                "it is a Python pickle, which only Python can load"
            );
            let len = member.size();
            read(Reader::new(&mut member, len))
        });
        outcome.map_err(|error| error.during(name))
    }
}

impl Container for Npz {
    fn shape(&mut self, position: usize) -> Result<Shape> {
        self.read(position, |mut member| Ok(npy::read_header(&mut member)?.shape))
    }

    fn dtype(&mut self, position: usize, _: Option<DType>) -> Result<DType> {
        self.read(position, |mut member| Ok(npy::read_header(&mut member)?.stored?.dtype))
    }

    fn load(&mut self, position: usize, _: Option<DType>) -> Result<Blob> {
        self.read(position, npy::read)
    }
}

pub(super) fn refusal(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => unreadable(error),
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            error!(
                Unsupported,
                "its members must be stored or deflated, and not encrypted: {error}"
            )
        }
        _ => zip_directory::damaged(error),
    }
}

/// Saves named arrays in an uncompressed `.npz` file, like `numpy.savez`. The same arrays always give the same bytes.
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
    write(path.as_ref(), &entries::views(&blobs))
}

fn write(path: &Path, entries: &[(&str, View)]) -> Result<()> {
    save("save_npz", path, |file| {
        let entry_len = zip_directory::ENTRY_LEN + EXTENSION.len() + ZIP64_FIELD_LEN;
        require_savable(entries.len(), entries.iter().map(|it| entry_len + it.0.len()).sum())?;
        entries::require_distinct(entries)?;
        let failure = OnceCell::new();
        let mut archive = ZipWriter::new(Quiet::new(file, &failure));
        let written =
            entries.iter().take_while(|_| failure.get().is_none()).try_for_each(|(name, view)| {
                ensure!(
                    name.len() <= MAX_NAME
                        && !name.contains('\0')
                        && !name.starts_with("__MACOSX/"),
                    Argument,
                    "{name:.80?} is not a valid name for a member of a zip archive"
                );
                let options = SimpleFileOptions::DEFAULT
                    .compression_method(CompressionMethod::Stored)
                    .large_file(elements::bytes_of(view)? >= LARGE);
                let started = archive.start_file(format!("{name}{EXTENSION}"), options);
                started.map_err(|error| unwritable(error.into()))?;
                npy::write(view, &mut archive)
            });
        let finished = archive.finish().map(drop).map_err(|error| unwritable(error.into()));
        failure.into_inner().map_or(written.and(finished), |error| Err(unwritable(error)))
    })
}
