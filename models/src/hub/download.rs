//! Looks files up in the Hugging Face cache, and downloads the missing ones.

use std::{env, fs, path::PathBuf, sync::Arc, thread, time::Duration};

use anyhow::{Result, anyhow, bail};
use hf_hub::{
    HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// How often a download is tried. `hf-hub` retries a request that gets no response, but not a transfer that breaks off.
const ATTEMPTS: u32 = 4;

/// Reads a boolean environment variable in the same way as `huggingface_hub`.
fn is_set(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| ["1", "ON", "TRUE", "YES"].contains(&&*value.to_uppercase()))
}

pub fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE")
}

pub fn file(model: &str, file: &str) -> Result<Option<PathBuf>> {
    let repository =
        hf_hub::resolve_cache_dir().join(format!("models--{}", model.replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs/main")).ok();
    let [cached, absence] = ["snapshots", ".no_exist"]
        .map(|folder| Some(repository.join(folder).join(commit.as_ref()?.trim()).join(file)));
    if cached.as_ref().is_some_and(|it| it.exists()) {
        return Ok(cached);
    } else if is_offline() || absence.as_ref().is_some_and(|it| it.exists()) {
        return Ok(None);
    }
    let path = download(model, file)?;
    // Record that the file is absent. `hf-hub` does so only if the response names the commit, which a mirror's may not.
    // Errors are ignored, since the cache may be read-only.
    if let Some(absence) = absence.filter(|_| path.is_none()) {
        _ = absence.parent().map(fs::create_dir_all);
        _ = fs::write(absence, "");
    }
    Ok(path)
}

fn download(model: &str, file: &str) -> Result<Option<PathBuf>> {
    let (owner, name) = hf_hub::split_id(model);
    let (repository, mut attempts) = (HFClientSync::new()?.model(owner, name), 0);
    loop {
        let progress = Arc::new(Progress::new(file));
        let outcome = repository.download_file().filename(file).progress(progress.clone()).send();
        progress.0.finish_and_clear();
        let fault = match outcome {
            Ok(path) => match (fs::metadata(&path)?.len(), progress.0.length()) {
                // If the request for the headers succeeded, `hf-hub` stores even an error page as the file.
                (len, Some(stated @ 1..)) if len != stated => {
                    let blob = fs::canonicalize(&path)?;
                    _ = fs::remove_file(path);
                    _ = fs::remove_file(blob);
                    anyhow!("the server sent {len} bytes in place of {stated}")
                }
                _ => return Ok(Some(path)),
            },
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            // Another process is downloading it.
            Err(HFError::CacheLockTimeout { .. }) => continue,
            Err(error @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => {
                bail!("{error}; check its name, and for a gated or private model set HF_TOKEN")
            }
            Err(HFError::Request { source, .. }) if !source.is_connect() => source.into(),
            Err(error @ HFError::Xet { .. }) => error.into(),
            Err(error) => return Err(error.into()),
        };
        attempts += 1;
        if attempts == ATTEMPTS {
            return Err(fault);
        }
        thread::sleep(Duration::from_millis(250 << attempts));
    }
}

/// A download's progress bar. It is drawn only on a terminal.
struct Progress(ProgressBar);

impl Progress {
    fn new(file: &str) -> Progress {
        let target = if is_set("HF_HUB_DISABLE_PROGRESS_BARS") {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        };
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left");
        let bar = ProgressBar::with_draw_target(None, target)
            .with_style(style.expect("the template is valid"));
        Progress(bar.with_message(file.escape_debug().to_string()))
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|it| self.0.set_position(it.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            DownloadEvent::Complete => {}
        }
    }
}
