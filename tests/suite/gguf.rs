//! GGUF files, and matrices that are quantised as they are read. `tests/gguf_peer.py` is the other side.
#![cfg(feature = "io")]

use std::{
    fs,
    path::{Path, PathBuf},
};

use blobmath::{
    DType::*,
    Encoding::{Q4_0, Q4_K, Q8_0},
    io::{Archive, GgufWriter, Value},
    *,
};

use crate::common::*;

#[test]
fn we_read_and_quantise_as_the_gguf_package_does() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let Some(_) = python("gguf_peer.py", "write", folder.path()) else { return Ok(()) };
    let archive = Archive::open(folder.path().join("theirs.gguf"))?;
    let read_only = {
        use Encoding::*;
        [Q4_1, Q5_1, Q2_K, Q3_K, IQ4_NL, IQ4_XS]
    };
    let x = noise([6, 512], F32);
    for encoding in ENCODINGS[1..].iter().chain(&read_only) {
        let name = encoding.to_string();
        let theirs = archive.load_quantized(&name, archive.encoding(&name)?)?;
        let expected = archive.load(&format!("{name} values"))?;
        assert_eq!((theirs.encoding(), theirs.shape()), (*encoding, [21, 512]));
        on_every_device(|| {
            theirs.dequantize().eval().map(|it| assert_values(it, values(&expected)))
        });
        assert_expr(archive.load_quantized(&name, Encoding::F32)?.dequantize(), values(&expected));
        let (got, exact) = (theirs.linear(&x).eval()?, dot(&x, expected.t()));
        assert!(((&got - &exact).norm(.., 2) / exact.norm(.., 2)).item()? < 0.01, "{name}");
        assert_eq!(bits(theirs.linear(x.slice(0, 2..3)?).eval()?), bits(got.slice(0, 2..3)?));
        if read_only.contains(encoding) {
            assert_error(
                archive.load_quantized("F32", *encoding),
                ErrorKind::Unsupported,
                &[&name, "read-only"],
            );
        } else if encoding.block_len() < 256 {
            assert!(
                archive.load_quantized("F32", *encoding)?.to_bytes()? == theirs.to_bytes()?,
                "{name}"
            );
        }
    }
    assert_eq!(archive.load("ids")?.shape(), [1, 2, 3]);
    assert_eq!(archive.shape("TQ2_0")?, [21, 512]);
    assert_error(
        archive.load_quantized("TQ2_0", Q8_0),
        ErrorKind::Unsupported,
        &["theirs.gguf", "type is TQ2_0"],
    );
    assert_error(archive.load("Q4_0"), ErrorKind::Unsupported, &["load_quantized"]);

    let metadata = archive.load_gguf_metadata()?;
    let numbers =
        ["command-r.block_count", "flag", "tenth", "small"].map(|key| metadata[key].number());
    assert_eq!(numbers, [30.0, 1.0, 0.1, -3.0].map(Some));
    assert!(matches!(&metadata["words"], Value::Texts(words) if words == &["Ġa", ""]));
    assert!(matches!(&metadata["scores"], Value::Numbers(scores) if values(scores) == [0.5, -1.0]));
    let Value::Arrays(nested) = &metadata["nested"] else { panic!("{metadata:?}") };
    assert!(matches!(&nested[..], [_, Value::Numbers(last)] if values(last) == [3.0]));

    let (mut again, path) = (GgufWriter::new(), folder.path().join("again.gguf"));
    metadata
        .iter()
        .fold(&mut again, |file, (key, value)| file.metadata(key, value.clone()))
        .save(&path)?;
    assert_eq!(
        format!("{:?}", Archive::open(path)?.load_gguf_metadata()?),
        format!("{metadata:?}")
    );
    Ok(())
}

#[test]
fn the_gguf_package_reads_what_we_write() -> Result<()> {
    let (folder, w) = (tempfile::tempdir().unwrap(), noise([19, 256], F32));
    let matrices = ENCODINGS.map(|encoding| Quantized::new(&w, encoding).unwrap());
    let plain = matrices.each_ref().map(|matrix| matrix.dequantize().t().eval().unwrap());
    let mut file = GgufWriter::new();
    file.metadata("name", "tiny").metadata("layers", filled([], U32, 30));
    file.metadata("words", Value::Texts(vec!["a".into(), "b".into()]))
        .metadata("scores", blob([2], F32, [1, 2]));
    for (matrix, plain) in matrices.iter().zip(&plain) {
        file.quantized(matrix.encoding().to_string(), matrix)
            .blob(format!("{} values", matrix.encoding()), plain.t());
    }
    file.save(folder.path().join("ours.gguf"))?;
    let Some(printed) = python("gguf_peer.py", "read", folder.path()) else { return Ok(()) };
    let values =
        "name STRING tiny\nlayers UINT32 30\nwords STRING ['a', 'b']\nscores FLOAT32 [1.0, 2.0]\n";
    assert_eq!(
        printed,
        ENCODINGS.iter().fold(values.to_string(), |text, it| format!("{text}{it} (19, 256)\n"))
    );
    Ok(())
}

fn part(folder: &Path, model: &str, number: usize) -> PathBuf {
    folder.join(format!("{model}-{number:05}-of-00003.gguf"))
}

#[test]
fn any_part_of_a_split_file_opens_the_whole_model() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let Some(_) = python("gguf_peer.py", "split", folder.path()) else { return Ok(()) };
    for (model, count) in [("model", 5), ("bare", 4)] {
        for number in 1..=3 {
            let archive = Archive::open(part(folder.path(), model, number))?;
            let all = Vec::from_iter(archive.load_all()?.values().flat_map(values));
            assert_values(all, (0..count).flat_map(|index| [index; 3]));
            assert!(archive.load_gguf_metadata()?.keys().eq(["general.architecture"]));
        }
    }
    Ok(())
}

#[test]
fn a_missing_or_mismatched_part_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let Some(_) = python("gguf_peer.py", "split", folder.path()) else { return };
    let [first, second, third] = [1, 2, 3].map(|number| part(folder.path(), "model", number));
    let (name, whole) = ("model-00002-of-00003.gguf: ", fs::read(&second).unwrap());
    let renamed = folder.path().join("renamed.gguf");
    for (content, cause) in [
        (fs::read(&third).unwrap(), "part 3 of 3"),
        (fs::read(part(folder.path(), "other", 2)).unwrap(), "a model of 6 tensors"),
        (small(&renamed), "not a part"),
        (whole[..whole.len() - 30].into(), "cut short"),
        (b"not a model at all".into(), "not a GGUF file"),
    ] {
        fs::write(&second, content).unwrap();
        assert_error(Archive::open(&first), ErrorKind::Format, &[name, cause]);
    }
    // Its count of tensors, which follows the version, now hides one.
    fs::write(&second, [&whole[..8], &[1], &whole[9..]].concat()).unwrap();
    assert_error(Archive::open(&first), ErrorKind::Format, &["have 4 tensors", "is 5"]);
    fs::remove_file(&second).unwrap();
    assert_error(Archive::open(&third), ErrorKind::Io, &[name, "cannot be read"]);
    fs::rename(&first, &renamed).unwrap();
    assert_error(Archive::open(&renamed), ErrorKind::Format, &["end in -00001-of-00003.gguf"]);
}

#[test]
fn a_file_with_split_keys_is_saved_only_where_it_can_open() -> Result<()> {
    let (folder, x) = (tempfile::tempdir().unwrap(), m(F32));
    let save = |path: &Path, index: u16, tensors: u16| {
        let keys = [("split.no", index), ("split.count", 3), ("split.tensors.count", tensors)];
        let mut file = GgufWriter::new();
        keys.into_iter().for_each(|(key, it)| _ = file.metadata(key, filled([], U16, it)));
        file.blob(index.to_string(), x.view()).save(path)
    };
    let joined = folder.path().join("joined.gguf");
    assert_error(save(&joined, 0, 3), ErrorKind::Argument, &["end in -00001-of-00003.gguf"]);
    // A file of one part has all the tensors that its split keys declare.
    save(&joined, 0, 1)?;
    assert_eq!(Archive::open(&joined)?.names().len(), 1);
    (0..3).try_for_each(|index| save(&part(folder.path(), "ours", 1 + index), index as u16, 3))?;
    assert!(Archive::open(part(folder.path(), "ours", 1))?.names().eq(["0", "1", "2"]));
    Ok(())
}

#[test]
fn a_load_refuses_weights_that_are_too_small_for_the_encoding() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [plain, gguf] = ["w.safetensors", "w.gguf"].map(|name| folder.path().join(name));
    let w = (&noise([300, 256], F32) * 6e-5).eval()?;
    io::save_safetensors(&plain, [("w", &w)]).and(GgufWriter::new().blob("w", &w).save(&gguf))?;
    for path in [plain, gguf] {
        let archive = Archive::open(path)?;
        assert_error(
            archive.load_quantized("w", Encoding::F16),
            ErrorKind::Argument,
            &["w: ", "too small"],
        );
        assert!(
            archive.load_quantized("w", Q8_0)?.to_bytes()?
                == Quantized::new(&w, Q8_0)?.to_bytes()?
        );
    }
    Ok(())
}

#[test]
fn a_matrix_is_never_whole_in_another_encoding() {
    let (folder, w) = (tempfile::tempdir().unwrap(), noise([4100, 512], F32));
    let [plain, gguf, zipped] =
        ["w.safetensors", "w.gguf", "w.npz"].map(|name| folder.path().join(name));
    io::save_safetensors(&plain, [("w", &w)]).and(io::save_npz(&zipped, [("w", &w)])).unwrap();
    GgufWriter::new().blob("w", w.view()).save(&gguf).unwrap();
    let expected = Quantized::new(&w, Q4_0).unwrap().to_bytes().unwrap();
    for (path, limit) in [(plain, 2 << 20), (gguf, 2 << 20), (zipped, 16 << 20)] {
        let mut context = Context::builder(Device::cpu()).memory_limit(limit).build().unwrap();
        assert!(
            context.run(|| Archive::open(path)?.load_quantized("w", Q4_0)?.to_bytes()).unwrap()
                == expected
        );
    }
}

/// Writes a small file with the metadata `k = "v"`, and the tensors `a` and `b`, each one row of `Q8_0`.
fn small(path: &Path) -> Vec<u8> {
    let row = Quantized::new(noise([1, 32], F32), Q8_0).unwrap();
    GgufWriter::new()
        .metadata("k", "v")
        .quantized("a", &row)
        .quantized("b", &row)
        .save(path)
        .unwrap();
    fs::read(path).unwrap()
}

#[test]
fn a_damaged_file_is_refused_by_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let whole = small(&path);
    let load = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        Archive::open(&path)?.load_quantized("a", Q8_0)
    };
    let with =
        |at: usize, bytes: &[u8]| load(&[&whole[..at], bytes, &whole[at + bytes.len()..]].concat());
    // The last 30 bytes are padding.
    for len in 4..whole.len() - 30 {
        assert_error(load(&whole[..len]), ErrorKind::Format, &["model.gguf", "cut short"]);
    }
    assert!(load(&whole[..whole.len() - 30]).is_ok() && with(4, &[2]).is_ok());
    let huge = &(1u64 << 60).to_le_bytes()[..];
    for (at, bytes, cause) in [
        (4, &[1][..], "version 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, huge, "claims 1152921504606846976 tensors"),
        (16, huge, "claims 1152921504606846976 values"),
        (24, huge, "bytes of text"),
        (33, &[13], "k: its type is 13"),
        (45, &[0xff], "not UTF-8"),
        (55, &[200], "200 axes"),
        (59, &[33], "not whole blocks"),
        (59, huge, "cut short"),
        (67, huge, "a: "),
        (75, &[99], "block type is unknown (99)"),
        (79, &[0xff; 8], "cut short"),
        (79, &[32], "overlap"),
        (95, b"a", "two of its arrays"),
        (129, &[0x7c], "not finite"),
    ] {
        let error = with(at, bytes).unwrap_err().to_string();
        assert!(error.contains("model.gguf") && error.contains(cause), "{cause}: {error}");
    }
    let nested =
        [&whole[..33], &[9, 0, 0, 0], &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(100_000)]
            .concat();
    assert_error(load(&nested), ErrorKind::Format, &["nested"]);
    assert_error(io::load_safetensors(&path), ErrorKind::Format, &["GGUF"]);
}

#[test]
fn what_the_format_cannot_hold_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let (old, x, bytes) = (small(&path), noise([2], F32), filled([2], U8, 1));
    for (cause, outcome) in [
        ("twice", GgufWriter::new().blob("x", x.view()).blob("x", x.view()).save(&path)),
        ("twice", GgufWriter::new().metadata("x", "a").metadata("x", "b").save(&path)),
        ("63 bytes", GgufWriter::new().blob("x".repeat(64), x.view()).save(&path)),
        ("unsigned", GgufWriter::new().blob("x", bytes.view()).save(&path)),
        ("4 axes", GgufWriter::new().blob("x", x.reshape([1, 1, 1, 1, 2]).unwrap()).save(&path)),
        ("rank 0 or 1", GgufWriter::new().metadata("x", m(F32)).save(&path)),
        ("bf16", GgufWriter::new().metadata("x", filled([], BF16, 1)).save(&path)),
        (
            "single value",
            GgufWriter::new().metadata("x", Value::Arrays(vec!["a".into()])).save(&path),
        ),
        (
            "alignment",
            GgufWriter::new().metadata("general.alignment", filled([], U32, 24)).save(&path),
        ),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert!(fs::read(&path).unwrap() == old);
    assert_error(
        Archive::open(&path).unwrap().load_quantized("a", Q4_K),
        ErrorKind::Shape,
        &["a: ", "256"],
    );
}
