//! Replacing a file in one step.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use crate::base::{Error, Result, ensure, error, lock};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

const PREFIX: &str = ".blobmath-";
const SUFFIX: &str = ".partial";

/// Has `write` fill a new file, which then takes the place of `path`. Errors name the file.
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
    // A rename is one step only within a file system, so the new file starts in the same folder.
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    remove_abandoned(folder);
    let mut builder = tempfile::Builder::new();
    let new = builder.prefix(PREFIX).suffix(SUFFIX).make_in(folder, |path| File::create_new(path));
    let new = new.map_err(unwritable)?;
    let file = new.as_file();
    // The lock says that its writer lives. Where there are no locks, nothing is removed.
    let _ = file.lock();
    permissions.map_or(Ok(()), |old| file.set_permissions(old)).map_err(unwritable)?;

    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    buffered.flush().and_then(|()| file.sync_all()).map_err(unwritable)?;
    drop(buffered);
    new.persist(path).map_err(|failure| unwritable(failure.error))?;
    // This makes the rename outlast a power cut, where folders can be opened. It has succeeded anyway.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Removes what killed saves have left. Listing a folder takes long, so a process does it once.
fn remove_abandoned(folder: &Path) {
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if !lock(&SWEPT).insert(folder.into()) {
        return;
    }
    let remove = |entry: fs::DirEntry| -> Option<()> {
        let name = entry.file_name().into_string().ok()?;
        name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
        let found = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        // A writer takes its lock between making the file and filling it.
        let is_old = || found.modified().ok()?.elapsed().ok().filter(|age| age.as_secs() > 60);
        (found.len() > 0 || is_old().is_some()).then_some(())?;
        File::options().write(true).open(entry.path()).ok()?.try_lock().ok()?;
        fs::remove_file(entry.path()).ok()
    };
    fs::read_dir(folder).into_iter().flatten().flatten().for_each(|entry| _ = remove(entry));
}

/// A rename would replace anything, so this refuses what a plain write could not change.
fn old_permissions(path: &Path) -> Result<Option<fs::Permissions>> {
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        old => old.map_err(unwritable)?,
    };
    ensure!(old.is_file(), Io, "it exists, and is not a regular file");
    File::options().write(true).open(path).map_err(unwritable)?;
    Ok(Some(old.permissions()))
}

/// The file that a symbolic link stands for, whether it exists yet or not.
fn behind_links(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    chain.take(MAX_LINKS).last().expect("the chain starts with the path")
}

pub fn unwritable(error: io::Error) -> Error {
    error!(Io, "it cannot be written: {error}")
}
