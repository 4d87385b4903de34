//! The limits on file headers. A header over a limit must be rejected using little memory, and the largest real files
//! must open.
#![cfg(feature = "io")]

use std::{fs, path::Path};

use blobmath::{
    io::{Archive, GgufWriter, Value},
    *,
};
use tempfile::TempDir;

use crate::{common::*, files::safetensors, heap::peak_during};

const MAX_ENTRIES: usize = 1 << 20;
const MIB: usize = 1 << 20;
const EMPTY_TENSOR: &str = r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;

/// A JSON object whose `count` members all have this value.
fn object(count: usize, value: &str) -> String {
    let members = Vec::from_iter((0..count).map(|key| format!(r#""{key}":{value}"#)));
    format!("{{{}}}", members.join(","))
}

/// Opens a file with this content, and checks that this takes at most `bytes` of the heap.
#[track_caller]
fn open_within(bytes: usize, content: impl AsRef<[u8]>) -> Result<Archive> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model");
    fs::write(&path, content).unwrap();
    let (archive, peak) = peak_during(|| Archive::open(&path));
    assert!(peak <= bytes, "{peak} bytes for {archive:?}");
    archive
}

fn with_limit<R>(bytes: usize, work: impl FnOnce() -> R) -> R {
    Context::builder(Device::cpu()).memory_limit(bytes).build().unwrap().run(work)
}

#[test]
fn a_long_json_array_is_refused_without_being_built() {
    let tensor = |shape: &str| format!(r#"{{"x":{}}}"#, EMPTY_TENSOR.replace("[0]", shape));
    let metadata =
        |value: &str| safetensors(&format!(r#"{{"__metadata__":{{"k":{value}}}}}"#), &[]);
    let index = |value: &str| format!(r#"{{"metadata":{{"k":{value}}},"weight_map":{{}}}}"#).into();
    let [long, short] = [2_000_000, 60_000].map(|len| format!("{:?}", vec![0; len]));
    let many_short = format!("[{}]", [&short[..]; 30].join(","));
    for (content, cause) in [
        (safetensors(&tensor(&long), &[]), "more elements than the limit of 65536"),
        (metadata(&long), "more elements"),
        (index(&long), "more elements"),
        (index(&"[".repeat(1_000_000)), "nested over 128 deep"),
        (safetensors(&tensor(&short), &[]), "x: its dtype, shape and offsets take"),
        (metadata(&many_short), "expected a string"),
        (index(&many_short), "limit is 1048576"),
    ] {
        assert_error(open_within(content.len() + MIB, content), ErrorKind::Format, &[cause]);
    }
    // Brackets, commas and escaped quotes inside a string do not count.
    let text = format!("\\\"{}{long}\\", "[".repeat(200));
    assert!(open_within(32 * MIB, metadata(&format!("{text:?}"))).unwrap().metadata()["k"] == text);
    let rank = |axes| open_within(MIB, safetensors(&tensor(&format!("{:?}", vec![0; axes])), &[]));
    assert_eq!(rank(64).unwrap().shape("x").unwrap().len(), 64);
    assert_error(rank(65), ErrorKind::Shape, &["65 axes", "limit is 64"]);
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn too_many_entries_are_refused() {
    let count = MAX_ENTRIES + 2;
    for content in [
        safetensors(&object(count, EMPTY_TENSOR), &[]),
        safetensors(&format!(r#"{{"__metadata__":{}}}"#, object(count, "\"\"")), &[]),
        format!(r#"{{"weight_map":{}}}"#, object(count, "\"a\"")).into(),
    ] {
        assert_error(open_within(content.len() + MIB, content), ErrorKind::Format, &["1048576"]);
    }
    // Each of these objects is within the limit.
    let half = object(MAX_ENTRIES / 2 + 1, "\"\"");
    let twice = safetensors(&format!(r#"{{"__metadata__":{half},"__metadata__":{half}}}"#), &[]);
    assert_error(open_within(128 * MIB, twice), ErrorKind::Format, &["more metadata entries"]);
}

#[test]
fn a_save_refuses_what_would_not_open() {
    let folder = TempDir::new().unwrap();
    let (path, x) = (folder.path().join("model"), m(DType::U8));
    let many = || (0..=MAX_ENTRIES).map(|name| (name.to_string(), &x));
    let texts = (0..=MAX_ENTRIES).map(|key| (key.to_string(), ""));
    let long_names = (0..1600).map(|name| (format!("{name}{}", "x".repeat(65_000)), &x));
    let words = Value::Texts(vec![String::new(); (1 << 22) + 1]);
    for outcome in [
        io::save_safetensors(&path, many()),
        io::save_safetensors_with_metadata(&path, [("x", &x)], texts),
        io::save_npz(&path, many()),
        io::save_npz(&path, long_names),
        GgufWriter::new().metadata("words", words).save(&path),
    ] {
        assert_error(outcome, ErrorKind::Argument, &["limit"]);
    }
    assert!(!path.exists());
}

/// Writes shards of `count` empty tensors each, and an index that lists them all.
fn write_shards(index: &Path, shards: usize, count: usize) {
    let mut weights = Vec::new();
    for shard in 0..shards {
        let name = |expert| format!("model.layers.{shard}.mlp.experts.{expert}.down_proj.weight");
        let (file, names) = (format!("{shard}.safetensors"), (0..count).map(name));
        weights.extend(names.clone().map(|name| format!("{name:?}: {file:?}")));
        let tensors = Vec::from_iter(names.map(|name| format!("{name:?}:{EMPTY_TENSOR}")));
        let header = format!("{{{}}}", tensors.join(","));
        fs::write(index.with_file_name(file), safetensors(&header, &[])).unwrap();
    }
    fs::write(index, format!(r#"{{"weight_map": {{{}}}}}"#, weights.join(",\n"))).unwrap();
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn the_index_of_a_large_mixture_of_experts_opens() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let index = folder.path().join("index.json");
    write_shards(&index, 60, 5000);
    let (archive, peak) = peak_during(|| Archive::open(&index));
    assert_eq!(archive?.names().len(), 300_000);
    assert!(peak < 128 * MIB, "{peak}");
    Ok(())
}

#[test]
fn the_limits_hold_for_all_shards_together() {
    let folder = TempDir::new().unwrap();
    let index = folder.path().join("index.json");
    let padded = safetensors(&(object(3, EMPTY_TENSOR) + &" ".repeat(84_000_000)), &[]);
    fs::write(folder.path().join("a"), padded).unwrap();
    // The file is read again under each of its names.
    fs::write(&index, r#"{"weight_map": {"0": "a", "1": "./a", "2": "././a"}}"#).unwrap();
    assert_error(Archive::open(&index), ErrorKind::Format, &["together", "250000000"]);

    let shards = Vec::from_iter((0..65_536).map(|name| format!(r#""{name}":"{name}""#)));
    let content = format!(r#"{{"weight_map":{{{}}}}}"#, shards.join(","));
    assert_error(open_within(32 * MIB, content), ErrorKind::Format, &["shards", "65535"]);
}

#[test]
fn a_header_counts_towards_the_memory_limit() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let paths = ["a.safetensors", "a.npz", "a.gguf", "index.json"].map(|it| folder.path().join(it));
    let x = m(DType::F32);
    let blobs = || (0..10_000).map(|name| (name.to_string(), x.view()));
    io::save_safetensors(&paths[0], blobs()).and(io::save_npz(&paths[1], blobs()))?;
    blobs().fold(&mut GgufWriter::new(), |file, (name, x)| file.blob(name, x)).save(&paths[2])?;
    write_shards(&paths[3], 10, 1000);
    for path in paths {
        let (refused, peak) = with_limit(MIB, || peak_during(|| Archive::open(&path)));
        assert_error(refused, ErrorKind::OutOfMemory, &["header", "memory limit"]);
        assert!(peak < MIB + MIB / 4, "{peak} bytes for {path:?}");
        assert_eq!(with_limit(8 * MIB, || Archive::open(&path))?.names().len(), 10_000);
    }
    Ok(())
}

/// A zip64 archive that is only a directory of `count` members, and claims to have `claimed`.
fn zip_directory(count: usize, claimed: u64, extra: &[u8]) -> Vec<u8> {
    let extra_len = (extra.len() as u16).to_le_bytes();
    let entry = [&b"PK\x01\x02"[..], &[0; 26], &extra_len, &[0; 14], extra].concat();
    let (start, directory) = (b"PK\x03\x04", entry.repeat(count));
    let len = directory.len() as u64;
    let longs = |longs: &[u64]| Vec::from_iter(longs.iter().flat_map(|long| long.to_le_bytes()));
    let zip64 = [&b"PK\x06\x06"[..], &longs(&[44]), &[0; 12], &longs(&[claimed, claimed, len, 4])];
    let locator = [&b"PK\x06\x07"[..], &[0; 4], &longs(&[4 + len]), &[1, 0, 0, 0]];
    let end = [&b"PK\x05\x06"[..], &[0; 4], &[0xff; 12], &[0; 2]];
    [start, &directory[..], &zip64.concat(), &locator.concat(), &end.concat()].concat()
}

#[test]
fn an_npz_directory_is_measured_before_it_is_built() {
    let empty_fields = [0x77, 0x77, 0, 0].repeat(16_000);
    for (content, cause) in [
        (zip_directory(1, 1 << 40, &[]), "more members than the limit of 1048576"),
        (zip_directory(10, 1 << 20, &[]), "fewer members than it claims"),
        (zip_directory(300, 300, &empty_fields), "more extra fields than the limit"),
        (zip_directory(1600, 1600, &empty_fields), "the limit is 100000000"),
    ] {
        assert_error(open_within(MIB, content), ErrorKind::Format, &[cause]);
    }
}

#[test]
fn a_gguf_vocabulary_is_built_only_when_it_is_asked_for() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let (path, count) = (folder.path().join("model.gguf"), 800_000);
    GgufWriter::new()
        .metadata("tokens", Value::Texts((0..count).map(|id| id.to_string()).collect()))
        .metadata("scores", Blob::zeros([count], DType::F32)?)
        .save(&path)?;
    let archive = open_within(MIB / 4, fs::read(&path).unwrap())?;
    assert!(
        matches!(&archive.load_gguf_metadata()?["tokens"], Value::Texts(it) if it.len() == count)
    );
    let limited = with_limit(8 * MIB, || archive.load_gguf_metadata().map(drop));
    assert_error(limited, ErrorKind::OutOfMemory, &["tokens", "memory limit"]);

    // The array's length follows the counts, the key and two type codes.
    let (mut bytes, too_many) = (fs::read(&path).unwrap(), (1u64 << 22) + 1);
    bytes[46..54].copy_from_slice(&too_many.to_le_bytes());
    bytes.resize(40 * MIB, 0);
    assert_error(open_within(MIB, bytes), ErrorKind::Format, &["tokens", "limit of 4194304"]);
    Ok(())
}
