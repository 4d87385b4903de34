//! Getting a model's files from Hugging Face's hub, or from the mirror that `HF_ENDPOINT` names.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Error, Result, ensure};
use hf_hub::{
    Cache,
    api::tokio::{Api, ApiBuilder, ApiError},
};
use reqwest::StatusCode;
use tempfile::NamedTempFile;

/// The path of a model's file. `name` is a folder, or else a model on the hub, whose file is
/// downloaded unless the cache has it.
pub fn file(name: &str, file: &str) -> Result<PathBuf> {
    if is_local(name) {
        let path = Path::new(name).join(file);
        ensure!(path.exists(), "there is no {}", path.display());
        return Ok(path);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let download = async {
        let api = ApiBuilder::from_env().build()?;
        match api.model(name.into()).get(file).await {
            Err(ApiError::MissingHeader(_)) => download_whole(&api, name, file).await,
            path => Ok(path?),
        }
    };
    runtime
        .block_on(download)
        .with_context(|| format!("{name} is no folder, and its {file} cannot be downloaded"))
}

/// Like [`file`], for a file that the model may lack. A failed download is still an error.
pub fn optional_file(name: &str, optional: &str) -> Result<Option<PathBuf>> {
    if is_local(name) {
        let path = Path::new(name).join(optional);
        // A dangling link is a file that cannot be read, and not an absent one.
        return Ok(path.symlink_metadata().is_ok().then_some(path));
    }
    // The cache records absent files as `huggingface_hub` does, so that a second start needs no network.
    let config = file(name, "config.json")?;
    let commit = config.parent().and_then(Path::file_name).expect("it is in a snapshot");
    let repository = config.ancestors().nth(3).expect("a snapshot is in a repository");
    let record = repository.join(".no_exist").join(commit).join(optional);
    if record.is_file() {
        return Ok(None);
    }
    match file(name, optional) {
        Err(error) if is_not_found(&error) => {
            // A read-only cache goes without the record.
            let folder = record.parent().expect("a file has a folder");
            let _ = fs::create_dir_all(folder).and_then(|()| fs::write(&record, ""));
            Ok(None)
        }
        path => path.map(Some),
    }
}

fn is_local(name: &str) -> bool {
    let is_hub_name = name.split('/').count() == 2 && name.starts_with(char::is_alphanumeric);
    Path::new(name).is_dir() || !is_hub_name
}

fn is_not_found(error: &Error) -> bool {
    let request = error.chain().find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    request.and_then(reqwest::Error::status) == Some(StatusCode::NOT_FOUND)
}

/// hf-hub learns a file's revision by asking for its first byte, and some mirrors do not tell it then.
async fn download_whole(api: &Api, name: &str, file: &str) -> Result<PathBuf> {
    let (url, cache) = (api.model(name.into()).url(file), Cache::from_env().model(name.into()));
    let head = api.client().head(&url).send().await?.error_for_status()?;
    let commit = head.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
    let commit = commit.filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
    let commit = commit.context("the server does not tell its revision")?;
    let content = api.client().get(&url).send().await?.error_for_status()?.bytes().await?;

    let path = cache.pointer_path(commit).join(file);
    let folder = path.parent().expect("a file has a folder");
    let mut partial = fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder))?;
    partial.write_all(&content)?;
    partial.persist(&path)?;
    cache.create_ref(commit)?;
    Ok(path)
}
