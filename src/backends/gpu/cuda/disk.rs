//! The on-disk cache of compiled kernels.
//!
//! Each file holds its full key, the compiled image, and a hash of both. A file that is damaged or holds a different
//! key counts as a cache miss.

use std::{
    env,
    fs::{self, DirEntry},
    hash::{DefaultHasher, Hasher},
    io::{self, Write},
    path::PathBuf,
};

use tempfile::NamedTempFile;

const EXTENSION: &str = "blobmath-kernel";
const MAX_BYTES: u64 = 256 << 20;

pub struct Disk(PathBuf);

impl Disk {
    pub fn of_user() -> Option<Disk> {
        let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        match variable("BLOBMATH_KERNEL_CACHE") {
            Some(folder) => (!folder.as_os_str().eq_ignore_ascii_case("off")).then_some(folder),
            None => variable("XDG_CACHE_HOME")
                .or_else(|| Some(env::home_dir()?.join(".cache")))
                .map(|caches| caches.join("blobmath")),
        }
        .map(Disk)
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)).ok()?;
        let (contents, stated) = file.split_last_chunk()?;
        let image = contents.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
        (hash(contents) == u64::from_le_bytes(*stated)).then(|| image.into())
    }

    pub fn write(&self, key: &str, image: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let (contents, mut file) =
            ([key.as_bytes(), b"\0", image].concat(), NamedTempFile::new_in(&self.0)?);
        file.write_all(&contents)?;
        file.write_all(&hash(&contents).to_le_bytes())?;
        file.persist(self.path(key))?;
        self.shrink_to(MAX_BYTES)
    }

    fn path(&self, key: &str) -> PathBuf {
        self.0.join(format!("{:016x}.{EXTENSION}", hash(key.as_bytes())))
    }

    /// Removes the oldest cache files until the rest fit in `bytes`. Other files in the folder are left alone.
    fn shrink_to(&self, bytes: u64) -> io::Result<()> {
        let ours = |entry: DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            (path.extension()? == EXTENSION).then_some((
                metadata.modified().ok()?,
                metadata.len(),
                path,
            ))
        };
        let mut files = Vec::from_iter(fs::read_dir(&self.0)?.flatten().filter_map(ours));
        files.sort_unstable();
        let mut total = 0;
        for (_, len, path) in files.iter().rev() {
            total += len;
            if total > bytes {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::{fs::File, time::UNIX_EPOCH};

    use super::*;

    #[test]
    fn only_a_whole_file_of_the_same_key_is_a_hit() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let disk = Disk(folder.path().join("new"));
        disk.write("key", b"image")?;
        assert_eq!(disk.read("key").unwrap(), b"image");
        let file = fs::read(disk.path("key"))?;
        fs::write(disk.path("ke"), &file)?;
        assert_eq!(disk.read("ke"), None);
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 1;
            for damaged in [&file[..at], &changed] {
                fs::write(disk.path("key"), damaged)?;
                assert_eq!(disk.read("key"), None);
            }
        }
        Ok(())
    }

    #[test]
    fn the_oldest_kernels_go_and_other_files_stay() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let (disk, other) = (Disk(folder.path().into()), folder.path().join("notes"));
        fs::write(&other, [0; 500])?;
        ["old", "new"].iter().try_for_each(|key| disk.write(key, &[0; 100]))?;
        File::options().write(true).open(disk.path("old"))?.set_modified(UNIX_EPOCH)?;
        disk.shrink_to(200)?;
        assert!(disk.read("old").is_none() && disk.read("new").is_some() && other.exists());
        Ok(())
    }
}
