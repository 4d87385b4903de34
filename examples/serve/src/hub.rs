//! Getting a model's files from Hugging Face's hub, or from the mirror that `HF_ENDPOINT` names.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use hf_hub::{
    Cache,
    api::tokio::{Api, ApiBuilder, ApiError},
};
use tempfile::NamedTempFile;

/// The folder of this name, or else that of this model in the hub's cache, which is filled as needed.
pub async fn folder(name: &str, files: &[&str]) -> Result<PathBuf> {
    let is_hub_name = name.split('/').count() == 2 && name.starts_with(char::is_alphanumeric);
    if Path::new(name).is_dir() || !is_hub_name {
        return Ok(name.into());
    }
    let (api, mut folder) = (ApiBuilder::from_env().build()?, PathBuf::new());
    for file in files {
        let path = match api.model(name.into()).get(file).await {
            Err(ApiError::MissingHeader(_)) => download_whole(&api, name, file).await,
            path => path.map_err(Into::into),
        };
        folder = path
            .with_context(|| format!("{name} is no folder, and its {file} cannot be downloaded"))?;
        folder =
            folder.ancestors().nth(file.split('/').count()).expect("it ends with the file").into();
    }
    Ok(folder)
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
