use std::{fs, path::Path, thread};

use flate2::read::GzDecoder;

use super::*;

const VERSE: &str = "a blob is a blob, and naïve is the rest\n";

/// Runs the example and returns its output. It uses a new thread, because the run pins a context to its thread.
fn report(file: &Path, checkpoint: &Path, steps: u64) -> std::result::Result<String, String> {
    let mut options = Options::parse_from(["gpt", "file", "--sample", "30"]);
    (options.file, options.checkpoint, options.steps) =
        (file.into(), Some(checkpoint.into()), steps);
    let work = move || {
        let mut report = Vec::new();
        run(&options, &mut report)
            .map(|()| String::from_utf8(report).unwrap())
            .map_err(|it| it.to_string())
    };
    thread::spawn(work).join().unwrap()
}

#[test]
fn it_learns_and_resumes_to_the_bit() {
    let folder = tempfile::tempdir().unwrap();
    let [file, whole, parted] = ["text", "whole", "parted"].map(|name| folder.path().join(name));
    fs::write(&file, VERSE.repeat(20)).unwrap();
    let at_once = report(&file, &whole, 110).unwrap();
    report(&file, &parted, 25).unwrap();
    let resumed = report(&file, &parted, 110).unwrap();
    assert!(resumed.contains("resuming after step 25"), "{resumed}");
    assert!(fs::read(&whole).unwrap() == fs::read(&parted).unwrap());
    assert!(at_once.contains("is the rest"), "{at_once}");

    fs::write(&file, VERSE.replace('a', "A").repeat(20)).unwrap();
    assert!(
        report(&file, &whole, 111)
            .unwrap_err()
            .contains("not a checkpoint for this text: its vocabulary")
    );
    assert!(fs::read(&whole).unwrap() == fs::read(&parted).unwrap());
}

/// That release wrote the file after one step on this text. To make it compress, each large tensor was then filled with
/// copies of its first seven values.
#[test]
fn a_checkpoint_of_d2c5fa2_opens_whole_and_resumes() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let [file, checkpoint] = ["text", "checkpoint"].map(|name| folder.path().join(name));
    fs::write(&file, VERSE.repeat(20))?;
    let mut stored = GzDecoder::new(&include_bytes!("fixtures/d2c5fa2.safetensors.gz")[..]);
    io::copy(&mut stored, &mut fs::File::create(&checkpoint)?)?;

    let mut options = Options::parse_from(["gpt", "file"]);
    options.checkpoint = Some(checkpoint.clone());
    let (state, stored) =
        (start(&Text::read(&file)?, &options)?, blobmath::io::load_safetensors(&checkpoint)?);
    assert_eq!(state.named().len(), stored.len());
    for (name, blob) in state.named() {
        assert!(all_close(0.0, 0.0, blob, &stored[&name])?, "{name}");
    }
    assert!(report(&file, &checkpoint, 2)?.contains("resuming after step 1"));
    Ok(())
}

#[test]
fn a_text_is_the_same_however_it_was_saved() {
    let clean = VERSE.repeat(3);
    let summary =
        |text: &str| Text::new(text).map(|it| (it.len(), it.letters)).map_err(|it| it.to_string());
    for saved in [
        clean.replace('ï', "i\u{308}"),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
    ] {
        assert_eq!(summary(&saved), summary(&clean));
    }
    assert!(summary(&clean.replace("", "\0")).unwrap_err().contains("UTF-16"));
    assert!(summary(VERSE).unwrap_err().contains("has 40 characters"));
}
