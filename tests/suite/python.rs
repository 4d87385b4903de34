//! Files to and from NumPy and the safetensors package. `tests/interop.py` is the other side.
#![cfg(feature = "io")]

use std::{collections::BTreeMap, fs, path::Path};

use blobmath::*;

use crate::common::*;

const SHAPES: [&str; 6] = ["", "0", "5", "3x4", "2x0x3", "2x3x1x4"];
const ARRAYS: usize = 13 * SHAPES.len();

fn expected(name: &str) -> Blob {
    let [dtype, extents, _] = name.splitn(3, '_').collect::<Vec<_>>()[..] else { panic!("{name}") };
    let shape: Vec<usize> = extents.split_terminator('x').map(|it| it.parse().unwrap()).collect();
    let value = |index: usize| match ((index * 7 + 3) % 100, &dtype[..1]) {
        (value, _) if dtype == "bool" => f64::from(value % 3 == 0),
        (value, "u") => value as f64,
        (value, "i") => value as f64 - 50.0,
        (value, _) => (value as f64 - 50.0) / 4.0,
    };
    blob(&shape[..], dtype.parse().unwrap(), (0..shape.iter().product()).map(value))
}

fn load(path: &Path) -> Result<BTreeMap<String, Blob>> {
    match path.extension().unwrap_or_default().to_str() {
        Some("npy") => {
            Ok([(path.file_stem().unwrap().display().to_string(), io::load_npy(path)?)].into())
        }
        Some("npz") => io::load_npz(path),
        Some("safetensors") => io::load_safetensors(path),
        _ => Ok(BTreeMap::new()),
    }
}

#[test]
fn we_read_what_python_writes() {
    let folder = tempfile::tempdir().unwrap();
    let Some(_) = python("interop.py", "write", folder.path()) else { return };
    let mut count = 0;
    for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        for (name, got) in load(&path).unwrap() {
            let wanted = expected(&name);
            assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()), "{name}");
            assert!(!got.is_transposed() && bits(got) == bits(wanted), "{name} in {path:?}");
            count += 1;
        }
    }
    // Four combinations of byte and axis order in three npy versions and four archives, three safetensors files, and
    // the three large `_slabs` arrays.
    assert_eq!(count, ARRAYS * (4 * (3 + 4) + 3) + 3);

    for (file, cause) in [
        ("pickled.npy", "pickled Python objects"),
        ("structured.npy", "a structured array"),
        ("complex.npy", "complex numbers of the dtype \"<c16\""),
        ("strings.npy", "holds strings"),
        ("dates.npy", "holds dates"),
        ("pickled.npz", "bad.npy: it holds pickled"),
        ("C64.safetensors", "z: its dtype is C64"),
    ] {
        assert_error(
            load(&folder.path().join("refused").join(file)),
            ErrorKind::Unsupported,
            &[file, cause],
        );
    }
    let noted = io::Archive::open(folder.path().join("metadata.safetensors")).unwrap();
    assert_eq!(noted.metadata()["note"], "größer");
    read_mixed(&folder.path().join("mixed")).unwrap();
}

fn read_mixed(folder: &Path) -> Result<()> {
    let archive = io::Archive::open(folder.join("mixed.npz"))?;
    assert!(archive.names().eq(["README.txt", "good", "short", "words"]));
    assert_eq!(bits(archive.load("good")?), bits(expected("f32_5_")));
    assert_eq!(archive.shape("words")?, [1, 2]);
    assert_error(archive.load("words"), ErrorKind::Unsupported, &["words.npy: it holds strings"]);
    for name in ["README.txt", "short"] {
        assert_error(archive.load(name), ErrorKind::Format, &[name, "it is not an npy file"]);
    }

    for dtype in [DType::F32, DType::BF16] {
        let archive = io::Archive::open(folder.join("fp8.safetensors"))?.widen_fp8(dtype)?;
        let exact = io::load_npz(folder.join("fp8.npz"))?;
        assert_eq!(exact.len(), 5);
        for (tag, exact) in exact {
            let is_same =
                |(a, b): (f64, f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            assert!(
                values(archive.load(&tag)?).into_iter().zip(values(exact)).all(is_same),
                "{tag}"
            );
        }
    }
    Ok(())
}

#[test]
fn python_reads_what_we_write() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut blobs = BTreeMap::new();
    for (dtype, shape) in all_dtypes().flat_map(|dtype| SHAPES.map(|shape| (dtype, shape))) {
        let name = format!("{dtype}_{shape}_größe/点");
        blobs.insert(name.clone(), expected(&name));
    }
    let mut flagged = expected("f32_700001x3_").t().to_blob()?;
    flagged.set_transposed(true);
    blobs.insert("f32_700001x3_flagged".into(), flagged);
    for (name, blob) in &blobs {
        io::save_npy(folder.path().join(name.replace('/', "") + ".npy"), blob)?;
    }
    io::save_npz(folder.path().join("all.npz"), &blobs)?;
    io::save_safetensors_with_metadata(
        folder.path().join("all.safetensors"),
        &blobs,
        [("format", "pt"), ("note", "größer")],
    )?;
    // More members than an archive without zip64 can count.
    let one = expected("u8_1_");
    io::save_npz(
        folder.path().join("many.npz"),
        (0..66_000).map(|index| (format!("u8_1_{index}"), &one)),
    )?;

    if let Some(count) = python("interop.py", "read", folder.path()) {
        assert_eq!(count.trim(), (3 * (ARRAYS + 1) + 66_000).to_string());
    }
    Ok(())
}
