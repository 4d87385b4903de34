//! Feeds arbitrary bytes to each of our parsers. None may panic, and what a parser accepts must survive a round trip.

use std::{collections::BTreeMap, fmt::Debug, fs, path::Path, str::FromStr};

use blobmath::*;
use blobmath_examples::train::idx;

/// An input for each parser to accept.
pub fn samples() -> [Vec<u8>; 11] {
    let folder = tempfile::tempdir().unwrap();
    let (x, path) =
        (View::from_slice([2, 2], &[1f32, 2.0, 3.0, 4.0]).unwrap(), &folder.path().join("x"));
    let named = [("x", x.clone()), ("flags", [true, false].as_view())];
    let blocks = Quantized::new(Blob::full([2, 32], 1f32).unwrap(), Encoding::Q4_0).unwrap();
    let mut gguf = io::GgufWriter::new();
    gguf.metadata("words", io::Value::Texts(vec!["a".into()]))
        .blob("x", x.clone())
        .quantized("w", &blocks);
    let saved = |outcome: Result<()>| outcome.map(|()| fs::read(path).unwrap()).unwrap();
    [
        saved(io::save_npy(path, &x)),
        saved(io::save_npz(path, named.clone())),
        saved(io::save_safetensors(path, named)),
        saved(gguf.save(path)),
        include_bytes!("../fixtures/pt/views.pt").into(),
        include_bytes!("../fixtures/pt/views_protocol_4.pt").into(),
        include_bytes!("../fixtures/pt/views_old.pth").into(),
        b"\0\0\x08\x02\0\0\0\x01\0\0\0\x03abc".into(),
        b"torch.float16".into(),
        b"dim1=0, dim2=-1".into(),
        b"reference:0".into(),
    ]
}

/// Returns how many parsers accepted the bytes.
pub fn check(bytes: &[u8]) -> usize {
    let text = String::from_utf8_lossy(bytes);
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (path, copy) = (&*file, &file.with_extension("copy"));
    fs::write(path, bytes).unwrap();

    let alone = |blob| BTreeMap::from([(String::new(), blob)]);
    let mut context = Context::builder(Device::cpu()).memory_limit(64 << 20).build().unwrap();
    let accepted = context.run(|| {
        [
            prints_back::<DType>(&text),
            prints_back::<Device>(&text),
            prints_back::<SwapAxis>(&text),
            idx::read(bytes).is_ok(),
            bytes.starts_with(b"GGUF") && multiplies(path).is_ok(),
            saves_back(
                [path, copy],
                |at| io::load_npy(at).map(alone),
                |at, it| io::save_npy(at, &it[""]),
            ),
            saves_back([path, copy], |at| io::load_npz(at), |at, it| io::save_npz(at, it))
                || (bytes.starts_with(b"PK") || bytes.starts_with(b"\x80"))
                    && saves_back(
                        [path, copy],
                        |at| io::Archive::open(at)?.load_all(),
                        |at, it| io::save_safetensors(at, it),
                    ),
            saves_back(
                [path, copy],
                |at| io::load_safetensors(at),
                |at, it| io::save_safetensors(at, it),
            ),
        ]
    });
    accepted.into_iter().filter(|&it| it).count()
}

fn prints_back<T: FromStr<Err = Error> + ToString + PartialEq + Debug>(text: &str) -> bool {
    text.parse::<T>().map(|it| assert_eq!(it.to_string().parse::<T>().unwrap(), it)).is_ok()
}

/// Each matrix of a GGUF file that loads is finite, and so is its product with zeros.
fn multiplies(path: &Path) -> Result<()> {
    let archive = io::Archive::open(path)?;
    archive.load_gguf_metadata()?;
    for name in archive.names() {
        let _ = (archive.load(name), archive.load_quantized(name, Encoding::Q8_0));
        if let Ok(matrix) = archive.encoding(name).and_then(|it| archive.load_quantized(name, it)) {
            let zeros = Blob::zeros([matrix.shape()[1]], DType::F32)?;
            assert_eq!(matrix.dequantize().is_finite().all(..).item()?, 1.0);
            assert_eq!(matrix.linear(zeros).abs().max(..).item()?, 0.0);
        }
    }
    Ok(())
}

type Blobs = BTreeMap<String, Blob>;

fn saves_back(
    [path, copy]: [&Path; 2],
    load: impl Fn(&Path) -> Result<Blobs>,
    save: impl Fn(&Path, &Blobs) -> Result<()>,
) -> bool {
    let blobs = match load(path) {
        Ok(blobs) => blobs,
        Err(error) => {
            assert!(error.to_string().contains(path.to_str().unwrap()), "{error:?} names no file");
            return false;
        }
    };
    match save(copy, &blobs).and_then(|()| load(copy)) {
        Ok(again) => assert_eq!(format!("{again:?}"), format!("{blobs:?}")),
        // A file may hold a name that we do not write, or inflate to half the limit.
        Err(error) => assert!(
            matches!(error.kind(), ErrorKind::Argument | ErrorKind::OutOfMemory),
            "{error:?}"
        ),
    }
    let _ = fs::remove_file(copy);
    true
}
