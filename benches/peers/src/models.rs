//! Benchmarks of convolutional networks and of the example GPT.

use anyhow::Result;
use blobmath::{DType::*, nn::*, optim::Optimizer, *};
use blobmath_examples::{
    cnn::model::Cnn,
    gpt::model::{CONTEXT, Gpt},
};
use blobmath_models::ResNet;

use crate::{noise, row::Bench, values};

pub fn rows(bench: &Bench) -> Result<()> {
    let whole = |shape: &[usize], end: f64| {
        anyhow::Ok((noise(shape, F32)?.abs() * (end - 0.01)).cast(I64).eval()?)
    };
    let images = [noise([64, 1, 28, 28], F32)?.abs().eval()?, whole(&[64], 10.0)?];
    let adam = |model: &Cnn| Optimizer::adam(model, 1e-3);
    step(bench, ("CNN", 2.0), Cnn::new(28, 10)?, adam, images, |model, x| model.forward(x.expr()))?;
    let text = [whole(&[12, CONTEXT], 65.0)?, whole(&[12, CONTEXT], 65.0)?];
    let adamw = |model: &Gpt| Optimizer::adamw(model, 1e-3)?.clip_norm(1.0);
    step(bench, ("GPT", 1.7), Gpt::new(65)?, adamw, text, Gpt::forward)?;
    resnet(bench)?;

    // Each layer is `[output channels, kernel size, stride]`. A layer with 0 output channels is depthwise.
    let first = [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        (512, 1),
        (512, 1),
        (512, 1),
        (512, 1),
        (512, 1),
        (1024, 2),
        (1024, 1),
    ];
    let layers = first.into_iter().flat_map(|(outputs, stride)| [[0, 3, stride], [outputs, 1, 1]]);
    conv_stack(bench, "MobileNet", layers.collect())?;
    let (mut layers, mut channels) = (vec![[0, 3, 1], [16, 1, 1]], 16);
    for (outputs, times, stride) in
        [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    {
        for time in 0..times {
            layers.extend([
                [6 * channels, 1, 1],
                [0, 3, if time == 0 { stride } else { 1 }],
                [outputs, 1, 1],
            ]);
            channels = outputs;
        }
    }
    conv_stack(bench, "MobileNetV2", [layers, vec![[1280, 1, 1]]].concat())
}

/// Times a training step. The contenders are compared by the loss of their second step.
fn step<M: Parameters>(
    bench: &Bench,
    (name, target): (&str, f64),
    mut model: M,
    optimizer: fn(&M) -> blobmath::Result<Optimizer>,
    [x, labels]: [Blob; 2],
    forward: for<'a> fn(&'a M, &'a Blob) -> Expr<'a>,
) -> Result<()> {
    let Some(row) = bench.row(format!("{name} step")) else { return Ok(()) };
    let initial = Vec::from_iter(model.named().into_iter().map(|(_, blob)| blob.clone()));
    let (operands, name) =
        (Vec::from_iter([&x, &labels].into_iter().chain(&initial)), name.to_lowercase());
    let mut optimizer = optimizer(&model)?;
    optimizer.backward(&model, forward(&model, &x).cross_entropy(-1, &labels))?;
    let gradients = Vec::from_iter(optimizer.gradients().flat_map(|(_, blob)| values(blob)));
    bench.compare(&format!("{name}_gradients"), &operands, &gradients, 1e-5)?;
    optimizer.update(&mut model)?;
    let step = |loss: &mut Blob| {
        optimizer
            .step(&mut model, |model| forward(model, &x).cross_entropy(-1, &labels))
            .map(|new| *loss = new)
    };
    row.ours(Blob::zeros([], F32)?, step)
        .python(&format!("{name}_step"), &operands)?
        .target("best", target)
        .run_for(15)
}

fn resnet(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("ResNet-18") else { return Ok(()) };
    let (mut model, x) = (ResNet::new(18, 1000)?, noise([1, 3, 224, 224], F32)?);
    model.load(bench.model_folder("timm/resnet18.a1_in1k")?.join("model.safetensors"))?;
    model.set_training(false);
    model.named_mut().into_iter().for_each(|(_, blob)| blob.keep_packed(true));
    bench.compare("resnet", &[&x], &values(&model.forward(x.expr()).eval()?), 1e-4)?;
    row.ours(Blob::zeros([1, 1000], F32)?, |logits| assign(logits, model.forward(x.expr())))
        .python("resnet", &[&x])?
        .target("ONNX Runtime", 1.1)
        .run_for(15)
}

/// Times a stack of convolutions: a stem with 32 output channels, then `shapes`. Each has a bias and a ReLU.
fn conv_stack(bench: &Bench, name: &str, shapes: Vec<[usize; 3]>) -> Result<()> {
    let Some(row) = bench.row(format!("{name}'s layers")) else { return Ok(()) };
    let (mut layers, mut strides, mut channels) = (Vec::new(), Vec::new(), 3);
    for [own, size, stride] in [[32, 3, 2]].into_iter().chain(shapes) {
        let (outputs, groups) = if own == 0 { (channels, channels) } else { (own, 1) };
        let slide = Slide::new().stride(stride).padding(size / 2).groups(groups);
        let mut layer = Conv::new(channels, outputs, [size; 2], slide)?;
        // Scale the weights up, so that the signal does not vanish and the result still depends on the image.
        scale(6f64.sqrt(), &mut layer.weight)?;
        layer.weight.keep_packed(true);
        layers.push(layer);
        strides.push(stride as i64);
        channels = outputs;
    }
    let (x, strides) = (noise([1, 3, 224, 224], F32)?, Blob::from_vec([strides.len()], strides)?);
    let operands =
        Vec::from_iter([&x, &strides].into_iter().chain(layers.named().into_iter().map(|it| it.1)));
    let forward = |means: &mut Blob| {
        assign(means, layers.iter().fold(x.expr(), |x, layer| layer.forward(x).relu()).mean([2, 3]))
    };
    row.ours(Blob::zeros([1, channels], F32)?, forward)
        .python("conv_stack", &operands)?
        .target("ONNX Runtime", 1.1)
        .run_for(15)
}
