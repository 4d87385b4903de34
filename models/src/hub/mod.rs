//! Finds a model's files in a local folder or on the Hugging Face Hub.
//!
//! A `model` is a folder, or else `owner/name` on the Hub. A file is downloaded only if it is not in the cache. The
//! cache is shared with Python's `huggingface_hub`, and so are the variables `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE`,
//! `HF_HUB_OFFLINE`, `HF_ENDPOINT` and `HF_HUB_DISABLE_PROGRESS_BARS`.

#[cfg(feature = "hub")]
mod download;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};

/// Returns the local path of one of a model's files, and downloads it if necessary, like `hf_hub_download`.
pub fn file(model: &str, file: &str) -> Result<PathBuf> {
    optional_file(model, file)?.with_context(|| match is_local(model) {
        true => format!("there is no {}", Path::new(model).join(file).display()),
        #[cfg(feature = "hub")]
        false if download::is_offline() => {
            format!("the cache has no {file} of {model}, and HF_HUB_OFFLINE is set")
        }
        false => format!("{model} is not a folder, and the hub has no {file} for it"),
    })
}

/// Whether a relative path, with `/` between its parts, cannot lead out of its folder on any system.
pub(crate) fn stays_inside(path: &str) -> bool {
    !path.starts_with('/') && !path.contains(['\\', ':']) && !path.split('/').any(|it| it == "..")
}

/// Like [`file()`], but returns `None` if the model has no such file. A failed download is still an error.
///
/// With `HF_HUB_OFFLINE`, a file that is not in the cache counts as absent, as it does for `transformers`.
pub fn optional_file(model: &str, file: &str) -> Result<Option<PathBuf>> {
    ensure!(
        stays_inside(file) && !file.split('/').any(str::is_empty),
        "{file:?} is outside the model's folder"
    );
    if is_local(model) {
        let path = Path::new(model).join(file);
        // A dangling link counts as an unreadable file, not as an absent file.
        return Ok(path.symlink_metadata().is_ok().then_some(path));
    }
    #[cfg(feature = "hub")]
    return download::file(model, file)
        .with_context(|| format!("{model} is not a folder, and its {file} cannot be downloaded"));
    #[cfg(not(feature = "hub"))]
    anyhow::bail!("{model} is not a folder, and downloads need the feature `hub`")
}

fn is_local(model: &str) -> bool {
    let is_hub_name = model.split('/').count() == 2 && model.starts_with(char::is_alphanumeric);
    Path::new(model).is_dir() || !is_hub_name
}
