//! Benchmarks of all-MiniLM-L6-v2: loading its weights, and computing embeddings.

use std::collections::HashMap;

use anyhow::Result;
use blobmath::{Blob, Context, DType::*, Device, io};
use blobmath_models::Bert;
use candle_core::{Device::Cpu, Tensor, safetensors};

use crate::{
    networks::embed_texts,
    noise,
    products::widen,
    row::{Bench, timer},
    values,
};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// The tensor by which the loaders' results are compared.
const COMPARED: &str = "encoder.layer.5.output.dense.weight";

pub fn rows(bench: &Bench) -> Result<()> {
    load(bench)?;
    embed(bench, [1, 16], 2.0)?;
    embed(bench, [32, 128], 1.2)
}

/// Times the path from token ids to normalised mean embeddings, with the batch size that the server uses.
fn embed(bench: &Bench, [texts, tokens]: [usize; 2], beside_pytorch: f64) -> Result<()> {
    let Some(row) = bench.row(format!("MiniLM {texts}x{tokens}")) else { return Ok(()) };
    let folder = bench.model_folder(MODEL)?;
    let bert = Bert::open(&folder.to_string_lossy())?;
    let ids = (noise([texts, tokens], F32)?.expr().abs() * 30_000).cast(U32).eval()?;
    let batch: Vec<Vec<u32>> = ids.as_slice()?.chunks(tokens).map(Vec::from).collect();
    row.ours(Blob::zeros([texts, bert.width()], F32)?, |all| embed_texts(&bert, &batch, all))
        .python("minilm", &[&ids])?
        .target("PyTorch", beside_pytorch)
        .target("ONNX Runtime", 1.15)
        .run_for(if texts == 1 { 31 } else { 7 })
}

fn load(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("load MiniLM's weights") else { return Ok(()) };
    let path = &bench.model_folder(MODEL)?.join("model.safetensors");
    // A real program loads its weights once, so each sample uses a new context, whose buffer cache is empty.
    let ours =
        || Context::new(Device::cpu()).and_then(|mut it| it.run(|| io::load_safetensors(path)));
    let mapped = || {
        // SAFETY: nothing writes the file while it is mapped.
        let file = unsafe { safetensors::MmapedSafetensors::new(path) }.unwrap();
        let names = file.tensors().into_iter().map(|(name, _)| name);
        names.map(|name| (name.clone(), file.load(&name, &Cpu).unwrap())).collect()
    };
    let compared = |tensors: &HashMap<String, Tensor>| {
        widen(&tensors[COMPARED].flatten_all().unwrap().to_vec1::<f32>().unwrap())
    };
    let result: &Blob = &ours()?[COMPARED];
    row.yardstick(
        "blobmath",
        Some(values(result)),
        timer(Default::default(), |kept| *kept = ours().unwrap()),
    )
    .peer("candle", HashMap::new(), |kept| *kept = safetensors::load(path, &Cpu).unwrap(), compared)
    .peer("candle, mapped", HashMap::new(), |kept| *kept = mapped(), compared)
    .target("best", 1.0)
    .run()
}
