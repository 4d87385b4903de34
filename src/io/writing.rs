//! Atomic saves: a temporary file is written, and then renamed over the destination.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use crate::base::{Error, Result, ensure, error, lock};

/// The maximum length of a chain of symbolic links, which is Linux's limit.
const MAX_LINKS: usize = 40;

const PREFIX: &str = ".blobmath-";
const SUFFIX: &str = ".partial";

/// Calls `write` on a temporary file, which then replaces `path`. Errors name the file.
pub fn save(
    name: &str,
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    replace(&behind_links(path), write)
        .map_err(|error| error.during(format_args!("{name}: {}", path.display())))
}

fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let permissions = old_permissions(path)?;
    // A rename is atomic only within one file system, so the temporary file goes in the same folder.
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    remove_abandoned(folder);
    let mut builder = tempfile::Builder::new();
    let new = builder.prefix(PREFIX).suffix(SUFFIX).make_in(folder, |path| File::create_new(path));
    let new = new.map_err(unwritable)?;
    let file = new.as_file();
    // The lock shows `remove_abandoned` that this writer is alive. Without support for locks, nothing is removed.
    let _ = file.lock();
    // WASI has no permissions to keep.
    if let Some(old) = permissions.filter(|_| cfg!(not(target_os = "wasi"))) {
        file.set_permissions(old).map_err(unwritable)?;
    }

    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    buffered.flush().and_then(|()| file.sync_all()).map_err(unwritable)?;
    drop(buffered);
    new.persist(path).map_err(|failure| unwritable(failure.error))?;
    // Syncing the folder makes the rename survive a power cut. Not every system can open a folder, and the save has
    // succeeded either way.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Removes the temporary files of saves that were killed. Listing a folder is slow, so a process does this once per
/// folder.
fn remove_abandoned(folder: &Path) {
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if !lock(&SWEPT).insert(folder.into()) {
        return;
    }
    let remove = |entry: fs::DirEntry| -> Option<()> {
        let name = entry.file_name().into_string().ok()?;
        name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
        let found = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        // A writer locks its file after creating it and before writing to it, so a new empty file may still be in use.
        let is_old = || found.modified().ok()?.elapsed().ok().filter(|age| age.as_secs() > 60);
        (found.len() > 0 || is_old().is_some()).then_some(())?;
        File::options().write(true).open(entry.path()).ok()?.try_lock().ok()?;
        fs::remove_file(entry.path()).ok()
    };
    fs::read_dir(folder).into_iter().flatten().flatten().for_each(|entry| _ = remove(entry));
}

/// Returns the permissions of the existing file, if any. A rename would replace anything, so this also rejects a path
/// that a plain write could not change.
fn old_permissions(path: &Path) -> Result<Option<fs::Permissions>> {
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        old => old.map_err(unwritable)?,
    };
    ensure!(old.is_file(), Io, "it exists, and is not a regular file");
    File::options().write(true).open(path).map_err(unwritable)?;
    Ok(Some(old.permissions()))
}

/// Follows symbolic links to their final target, which need not exist yet.
fn behind_links(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    chain.take(MAX_LINKS).last().expect("the chain starts with the path")
}

pub fn unwritable(error: io::Error) -> Error {
    error!(Io, "it cannot be written: {error}")
}
