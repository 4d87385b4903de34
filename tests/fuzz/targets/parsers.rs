#![no_main]

use std::{fs, path::Path};

use blobmath_tests::parsers;

libfuzzer_sys::fuzz_target!(init: seed_the_corpus(), |bytes: &[u8]| {
    parsers::check(bytes);
});

fn seed_the_corpus() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/parsers");
    fs::create_dir_all(&corpus).unwrap();
    for (index, sample) in parsers::samples().iter().enumerate() {
        fs::write(corpus.join(format!("sample-{index}")), sample).unwrap();
    }
}
