//! The crate as its users call it. The fixtures come from `tests/fixtures.py`.

mod chat;
mod encoders;
mod generator;
mod hub;

use std::fs;

use blobmath::Encoding;
use blobmath_models::{Event, Generator, LanguageModel, LoadOptions, Request};

const CHAT: &str = "tests/fixtures/chat";

fn open(name: &str, weights: Encoding) -> LanguageModel {
    LanguageModel::open_with(
        name,
        &LoadOptions { weights: Some(weights), ..LoadOptions::default() },
    )
    .unwrap()
}

/// The chat model, with some files replaced.
fn changed(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(CHAT).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// Runs a request alone on a generator, and returns its tokens and the number of steps.
fn alone(model: &LanguageModel, request: Request) -> (Vec<u32>, usize) {
    let (mut generator, mut tokens, mut steps) =
        (Generator::new(model, 1024, None).unwrap(), Vec::new(), 0);
    generator.add(request, ()).unwrap();
    while !generator.is_empty() {
        tokens.extend(generator.step().unwrap().iter().filter_map(|((), event)| id_of(event)));
        steps += 1;
    }
    (tokens, steps)
}

fn id_of(event: &Event) -> Option<u32> {
    match event {
        Event::Token { id, .. } => Some(*id),
        Event::Finished { .. } => None,
        Event::Failed(error) => panic!("{error}"),
    }
}
