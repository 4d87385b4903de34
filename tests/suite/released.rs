//! Files that earlier releases wrote. Those of `tests/fixtures/45fe099` hold `m(dtype).t()` under the name of each dtype,
//! a scalar and an empty array.
#![cfg(feature = "io")]

use std::path::Path;

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::common::*;

#[test]
fn the_files_of_45fe099_open_whole() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/45fe099");
    let assert_transposed = |got: &Blob, dtype| {
        assert!(got.dtype() == dtype && got.shape() == [3, 2], "{got:?}");
        assert_eq!(bits(got), bits(m(dtype).t()));
    };
    assert_transposed(&io::load_npy(folder.join("f32.npy"))?, F32);
    for blobs in [
        io::load_npz(folder.join("all.npz"))?,
        io::load_safetensors(folder.join("all.safetensors"))?,
    ] {
        assert_eq!(blobs.len(), all_dtypes().count() + 2);
        all_dtypes().for_each(|dtype| assert_transposed(&blobs[&dtype.to_string()], dtype));
        assert!(blobs["scalar"].shape().is_empty() && blobs["scalar"].item()? == 0.1);
        assert_eq!(blobs["empty"].shape(), [0, 4]);
    }
    Ok(())
}

/// The run is a linear layer and a batch norm in `bf16`, statistics included, after three steps of Adam. The GGUF file
/// holds one matrix under the name of each encoding.
#[test]
fn the_files_of_d2c5fa2_open_whole() -> Result<()> {
    struct Net {
        linear: Linear,
        norm: BatchNorm,
    }
    parameters!(Net { linear, norm });
    struct Run {
        net: Net,
        adam: Optimizer,
    }
    parameters!(Run { net, adam });

    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/d2c5fa2");
    let mut net = Net { linear: Linear::new(3, 2)?, norm: BatchNorm::new(2)? };
    net.set_dtype(BF16)?;
    let mut run = Run { adam: Optimizer::adam(&net, 0.1)?, net };
    run.load(folder.join("run.safetensors"))?;
    let stored = io::load_safetensors(folder.join("run.safetensors"))?;
    assert_eq!((run.named().len(), run.adam.steps()?), (stored.len(), 3));
    run.named()
        .iter()
        .for_each(|(name, blob)| assert_eq!(bits(blob), bits(&stored[name]), "{name}"));

    let file = io::Archive::open(folder.join("all.gguf"))?;
    let matrix = (range(0, 512, 1, 1).remainder(15) - 7).cast(F32).reshape([2, 256]).eval()?;
    for encoding in ENCODINGS.into_iter().take(7) {
        assert_eq!(file.encoding(&encoding.to_string())?, encoding);
        let weights = file.load_quantized(&encoding.to_string(), encoding)?;
        assert_close(weights.dequantize().eval()?, values(&matrix), 0.9);
    }
    assert_eq!(file.load_gguf_metadata()?["general.name"].text(), Some("fixture"));
    Ok(())
}
