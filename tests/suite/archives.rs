//! Single arrays, metadata, 8-bit floats and shards. `python.rs` has such files as Python writes them.
#![cfg(feature = "io")]

use std::{fs, path::Path};

use blobmath::{DType::*, ErrorKind::*, io::Archive, *};
use tempfile::TempDir;

use crate::{common::*, files::safetensors};

#[test]
fn listing_reads_no_data_and_a_load_only_its_own() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let [npz, tensors] = ["a.npz", "a.safetensors"].map(|name| folder.path().join(name));
    let blobs = [("large", noise([500, 500], F64)), ("b/small", m(I16))];
    io::save_npz(&npz, blobs.clone())?;
    io::save_safetensors(&tensors, blobs)?;
    Context::builder(blobmath::Device::cpu()).memory_limit(4096).build()?.run(|| {
        for path in [npz, tensors] {
            let (archive, file) = (Archive::open(&path)?, path.to_str().unwrap());
            assert!(archive.names().eq(["b/small", "large"]) && archive.metadata().is_empty());
            assert!(archive.shape("large")? == [500, 500] && archive.dtype("large")? == F64);
            assert_error(archive.load("large"), OutOfMemory, &[file, "large"]);
            assert_error(archive.load("small"), Argument, &[file, "no array called \"small\""]);
            for _ in 0..2 {
                assert_eq!(archive.load("b/small")?.as_slice::<i16>()?, [1, 2, 3, 4, 5, 6]);
            }
        }
        Ok(())
    })
}

#[test]
fn threads_share_an_archive_that_outlives_its_file() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.safetensors");
    io::save_safetensors(&path, (0..4).map(|index| (index.to_string(), vec![index; 9000])))?;
    let archive = &Archive::open(&path)?;
    // Windows refuses to replace a file that is open.
    assert_eq!(io::save_safetensors(&path, [("other", [0])]).is_err(), cfg!(windows));
    std::thread::scope(|scope| {
        for index in 0..4 {
            let load =
                move |_| assert_values(archive.load(&index.to_string()).unwrap(), [index; 9000]);
            scope.spawn(move || (0..10).for_each(load));
        }
    });
    Ok(())
}

#[test]
fn metadata_comes_back_and_equal_metadata_gives_equal_files() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let [first, second] = ["1", "2"].map(|name| folder.path().join(name));
    let texts = [("format", "pt"), ("", ""), ("a\"},\n点", "\0\\"), ("w", "{\"x\": 1}")];
    for tensors in [&[("w", [1.5])][..], &[]] {
        io::save_safetensors_with_metadata(
            &first,
            tensors.iter().copied(),
            texts.into_iter().rev(),
        )?;
        let archive = Archive::open(&first)?;
        assert!(
            archive.metadata().len() == 4
                && texts.iter().all(|(key, it)| archive.metadata()[*key] == *it)
        );
        io::save_safetensors_with_metadata(&second, archive.load_all()?, archive.metadata())?;
        assert_eq!(fs::read(&first).unwrap(), fs::read(&second).unwrap());
    }
    let twice = io::save_safetensors_with_metadata(&first, [("w", [1])], [("a", "1"), ("a", "2")]);
    assert_error(twice, Argument, &["\"a\" is given twice"]);
    Ok(())
}

#[test]
fn eight_bit_floats_load_only_where_they_are_widened() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.safetensors");
    let header = r#"{"bias": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "F8_E4M3", "shape": [10000, 4], "data_offsets": [1, 40001]}}"#;
    fs::write(
        &path,
        safetensors(header, &[&[7][..], &[0x38, 0xfe, 0x01, 0x7f].repeat(10_000)].concat()),
    )
    .unwrap();

    let archive = Archive::open(&path)?;
    assert_values(archive.load("bias")?, [7]);
    assert_eq!(archive.shape("w")?, [10_000, 4]);
    let cause = &["a.safetensors", "w: its dtype is F8_E4M3", "widen_fp8"];
    assert_error(archive.load("w"), Unsupported, cause);
    assert_error(io::load_safetensors(&path), Unsupported, cause);
    assert_error(archive.widen_fp8(F16), ErrorKind::DType, &["f32 or bf16"]);
    for dtype in [F32, BF16] {
        let blobs = Archive::open(&path)?.widen_fp8(dtype)?.load_all()?;
        assert_eq!([blobs["w"].dtype(), blobs["bias"].dtype()], [dtype, U8]);
        assert_values(&blobs["w"], [1.0, -448.0, 1.0 / 512.0, NAN].repeat(10_000));
    }
    Ok(())
}

fn with_shards(index: impl AsRef<[u8]>, body: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    io::save_safetensors_with_metadata(
        path("1.safetensors"),
        [("b", [2]), ("c", [3])],
        [("format", "pt")],
    )?;
    io::save_safetensors(path("2.safetensors"), [("a", [1])])?;
    fs::write(path("pointer"), "version https://git-lfs.github.com/spec/v1").unwrap();
    fs::write(path("index.json"), index).unwrap();
    body(&path("index.json"))
}

const INDEX: &str = r#"{
  "metadata": {"total_size": 12},
  "weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "1.safetensors"}
}"#;

#[test]
fn shards_load_through_their_index_however_an_editor_saved_it() -> Result<()> {
    let saved =
        [INDEX.into(), format!("\u{feff}{INDEX}\n"), format!("\n{INDEX}").replace('\n', "\r\n")];
    saved.into_iter().try_for_each(|index: String| {
        with_shards(index, |path| {
            let (blobs, archive) = (io::load_safetensors(path)?, Archive::open(path)?);
            assert!(blobs.values().flat_map(values).eq([1.0, 2.0, 3.0]));
            assert_values(archive.load("c")?, [3]);
            assert!(archive.metadata().values().eq(["pt", "12"]));
            Ok(())
        })
    })
}

#[test]
fn a_wrong_index_names_its_shard_and_the_cause() -> Result<()> {
    let naming = |shard| INDEX.replace("2.safetensors", shard).into_bytes();
    let utf_16 = format!("\u{feff}{INDEX}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases = [
        (naming("3.safetensors"), Io, "3.safetensors: it cannot be read"),
        (naming("1.safetensors"), Format, "1.safetensors: it has no tensor called \"a\""),
        (naming("pointer"), Format, "pointer: it is a Git LFS pointer"),
        (naming("index.json"), Format, "it is JSON"),
        (naming("../2.safetensors"), Format, "outside the index's folder"),
        (naming("/2.safetensors"), Format, "outside the index's folder"),
        (INDEX[..60].into(), Format, "not valid JSON"),
        (r#"{"weight_map": {"a": 1}}"#.into(), Format, "a: its file is not a string"),
        (r#"{"hidden_size": 384}"#.into(), Format, "without a \"weight_map\""),
        (utf_16, Format, "UTF-16"),
    ];
    cases.into_iter().try_for_each(|(index, kind, cause)| {
        with_shards(index, |path| {
            assert_error(Archive::open(path), kind, &["index.json", cause]);
            Ok(())
        })
    })
}
