//! Searches for NVRTC and cuBLAS. NVIDIA's wheels and conda's packages are not on the dynamic loader's path.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::api::{Unusable, keep_loaded};

/// The environment variable for the user's own list of folders. If it is set, nothing else is searched.
const VARIABLE: &str = "BLOBMATH_CUDA_PATH";

/// The subfolders in which a toolkit, a Python installation or a conda environment keeps libraries. A `*` matches any
/// folder.
const BELOW_A_ROOT: &[&str] = if cfg!(windows) {
    &[
        "",
        "bin",
        "bin/x64",
        "Library/bin",
        "Lib/site-packages/nvidia/*/bin",
        "Lib/site-packages/nvidia/*/bin/x86_64",
    ]
} else {
    &["", "lib64", "lib", "lib/*/site-packages/nvidia/*/lib", "lib/*/dist-packages/nvidia/*/lib"]
};

pub struct Wanted {
    pub file: String,
    /// The file name prefix of a second library, which this library loads from its own folder.
    pub companion: String,
}

/// Returns the first copy that `load` accepts, with its path. Otherwise the error says why the first copy was unusable.
pub fn find<Api>(
    wanted: &Wanted,
    load: fn(&Path) -> Result<Api, Unusable>,
) -> Result<(Api, PathBuf), String> {
    let by_loader = own_roots().is_none().then(|| PathBuf::from(&wanted.file));
    let folders = roots()
        .into_iter()
        .flat_map(|root| BELOW_A_ROOT.iter().flat_map(move |below| matching(&root, below)));
    let copies = folders.map(|folder| folder.join(&wanted.file)).filter(|file| file.is_file());
    let mut reason = None;
    for file in by_loader.into_iter().chain(copies) {
        let is_companion = |path: &PathBuf| {
            path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&wanted.companion))
        };
        let beside = file.parent().filter(|folder| folder.is_absolute()).map(entries);
        beside.into_iter().flatten().filter(is_companion).for_each(|it| keep_loaded(&it));
        match load(&file) {
            Ok(api) => return Ok((api, file)),
            Err(Unusable::Missing(_)) if !file.is_absolute() => {}
            Err(why) => reason = reason.or_else(|| Some(format!("{}: {why}", file.display()))),
        }
    }
    Err(reason.unwrap_or_else(|| format!("{} was not found", wanted.file)))
}

/// Describes where [`find`] searches and how to change that, for an error message.
pub fn places() -> String {
    let roots = Vec::from_iter(roots().iter().map(|it| it.display().to_string())).join(", ");
    match own_roots() {
        Some(_) => format!("Searched under {roots}, as set by {VARIABLE}"),
        None => format!(
            "Searched the library path, and under {roots}. Set {VARIABLE} to search elsewhere"
        ),
    }
}

fn own_roots() -> Option<Vec<PathBuf>> {
    let list = env::var_os(VARIABLE).filter(|it| !it.is_empty())?;
    Some(env::split_paths(&list).filter_map(|it| std::path::absolute(it).ok()).collect())
}

/// The folders to search. Active environments come before toolkits. Code is never loaded from a relative path that the
/// user has not named.
fn roots() -> Vec<PathBuf> {
    own_roots().unwrap_or_else(|| {
        let named = |variable| env::var_os(variable).map(PathBuf::from);
        let usual = ["/usr/local", "/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
        let all = [named("VIRTUAL_ENV"), named("CONDA_PREFIX"), root_of_python()]
            .into_iter()
            .chain([env::home_dir().map(|it| it.join(".local"))])
            .chain([named("CUDA_HOME"), named("CUDA_PATH")])
            .flatten()
            .chain(usual);
        all.filter(|it| it.is_absolute()).fold(Vec::new(), |mut roots, root| {
            roots.extend((!roots.contains(&root)).then_some(root));
            roots
        })
    })
}

/// The installation folder of the first Python on `PATH`, found without running it.
fn root_of_python() -> Option<PathBuf> {
    let name = if cfg!(windows) { "python.exe" } else { "python3" };
    let folder = env::split_paths(&env::var_os("PATH")?).find(|it| it.join(name).is_file())?;
    if cfg!(windows) { Some(folder) } else { folder.parent().map(PathBuf::from) }
}

fn matching(root: &Path, pattern: &str) -> Vec<PathBuf> {
    pattern.split_terminator('/').fold(vec![root.into()], |found, name| match name {
        "*" => found.iter().flat_map(|it| entries(it)).collect(),
        _ => found.iter().map(|it| it.join(name)).filter(|it| it.is_dir()).collect(),
    })
}

/// Lists a folder in sorted order, so that the search is deterministic.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(all.map(|entry| entry.path()));
    paths.sort_unstable();
    paths
}
