//! Benchmarks of imported ONNX models: inference against the same models written by hand, and gradients against
//! PyTorch.

use anyhow::Result;
use blobmath::{DType::*, nn::*, onnx::Model, *};
use blobmath_models::{Bert, ResNet};

use crate::{noise, row::Bench, values};

pub fn rows(bench: &Bench) -> Result<()> {
    for exporter in ["traced", "dynamo"] {
        resnet(bench, exporter)?;
        minilm(bench, exporter, [1, 16])?;
        minilm(bench, exporter, [32, 128])?;
    }
    gradients(bench, "resnet18", &[noise([8, 3, 224, 224], F32)?])?;
    gradients(bench, "minilm", &tokens([8, 64])?)
}

/// Returns BERT's inputs: the token ids, the attention mask and the token type ids.
fn tokens(shape: [usize; 2]) -> Result<[Blob; 3]> {
    let ids = (noise(shape, F32)?.abs() * 30_000).cast(I64).eval()?;
    Ok([ids, Blob::full(shape, 1i64)?, Blob::zeros(shape, I64)?])
}

fn named<'a>(model: &'a Model, inputs: &'a [Blob]) -> impl Iterator<Item = (&'a str, &'a Blob)> {
    model.inputs().iter().map(|port| port.name()).zip(inputs)
}

fn run(model: &Model, inputs: &[Blob], result: &mut Blob) -> blobmath::Result<()> {
    model.run(named(model, inputs), [model.outputs()[0].name()]).map(|[output]| *result = output)
}

fn resnet(bench: &Bench, exporter: &str) -> Result<()> {
    let Some(row) = bench.row(format!("imported ResNet-18, {exporter}")) else { return Ok(()) };
    let model = Model::open(bench.export(&format!("resnet18-{exporter}.onnx"))?)?;
    let (mut by_hand, inputs) = (ResNet::new(18, 1000)?, [noise([1, 3, 224, 224], F32)?]);
    by_hand.load(bench.model_folder("timm/resnet18.a1_in1k")?.join("model.safetensors"))?;
    by_hand.set_training(false);
    by_hand.named_mut().into_iter().for_each(|(_, blob)| blob.keep_packed(true));
    let forward = |logits: &mut Blob| *logits = by_hand.forward(inputs[0].expr()).eval().unwrap();
    row.ours(Blob::zeros([], F32)?, |logits| run(&model, &inputs, logits))
        .peer("by hand", Blob::zeros([], F32)?, forward, values)
        .target("by hand", 0.95)
        .run_for(15)
}

fn minilm(bench: &Bench, exporter: &str, shape @ [texts, length]: [usize; 2]) -> Result<()> {
    let Some(row) = bench.row(format!("imported MiniLM {texts}x{length}, {exporter}")) else {
        return Ok(());
    };
    let model = Model::open(bench.export(&format!("minilm-{exporter}.onnx"))?)?;
    let (folder, inputs) =
        (bench.model_folder("sentence-transformers/all-MiniLM-L6-v2")?, tokens(shape)?);
    let by_hand = Bert::open(&folder.to_string_lossy())?;
    let batch: Vec<Vec<u32>> =
        inputs[0].cast(U32).to_vec()?.chunks(length).map(Vec::from).collect();
    row.ours(Blob::zeros([], F32)?, |states| run(&model, &inputs, states))
        .peer(
            "by hand",
            Blob::zeros([], F32)?,
            |states| *states = by_hand.encode(&batch).unwrap(),
            values,
        )
        .target("by hand", 0.95)
        .run_for(if texts == 1 { 31 } else { 7 })
}

fn gradients(bench: &Bench, name: &str, inputs: &[Blob]) -> Result<()> {
    let Some(row) = bench.row(format!("imported {name}, gradients")) else { return Ok(()) };
    let mut model = Model::open(bench.export(&format!("{name}-unfolded.onnx"))?)?;
    model.set_training(true);
    let output =
        || model.expressions(named(&model, inputs), [model.outputs()[0].name()]).map(|[it]| it);
    let (direction, mut parameters) = (noise(output()?.shape()?, F32)?, model.named());
    parameters.retain(|(name, _)| !name.contains("running_"));
    parameters.sort_by(|a, b| a.0.cmp(&b.0));
    row.ours(Blob::zeros([], F32)?, |all| {
        let loss = (output()? * &direction).sum(..);
        concat(0, parameters.iter().map(|(_, blob)| loss.grad(*blob).flatten(0)))
            .eval()
            .map(|it| *all = it)
    })
    .python(&format!("{name}_gradients"), &Vec::from_iter([&direction].into_iter().chain(inputs)))?
    .within(1e-3)
    .run_for(5)
}
