//! Classifies images with a pretrained ResNet.

mod picture;

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Instant,
};

use anstream::eprintln;
use anyhow::{Context as _, Result, ensure};
use blobmath::{Context, Device, Precision, eval_all, nn::Parameters};
use blobmath_models::ResNet;
use clap::Parser;

/// Prints the five most likely ImageNet classes for each image, using a pretrained ResNet.
#[derive(Parser)]
#[command(name = "classify")]
struct Options {
    /// JPEG, PNG or WebP files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// A ResNet from torchvision, timm or transformers: a name on the Hugging Face Hub, or a local folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A model or folder whose config.json has the class names in id2label
    #[arg(long, default_value = "microsoft/resnet-18")]
    labels: String,
    /// The device to run on: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The precision of matrix products and convolutions: f32, tf32, bf16 or int8
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
}

fn main() -> Result<()> {
    let options = Options::parse();
    Context::builder(options.device).precision(options.precision).build()?.pin()?;

    eprintln!("loading {}, which is downloaded the first time", options.model);
    let mut model = ResNet::open(&options.model)?;
    model.prepare(options.precision)?;
    let (labels, classes) = (ResNet::labels(&options.labels)?, model.fc.weight.shape()[0]);
    ensure!(
        labels.len() == classes,
        "the model has {classes} classes, but --labels names {}",
        labels.len()
    );

    for path in &options.images {
        let (image, start) = (picture::read(path)?, Instant::now());
        let [probs, classes] = eval_all(model.forward(&image).softmax(1).top_k(1, classes.min(5)))?;
        let (probs, classes) = (probs.to_vec::<f32>()?, classes.to_vec::<i64>()?);
        let mut lines = format!("{} ({:.0?})\n", path.display(), start.elapsed());
        for (prob, class) in probs.into_iter().zip(classes) {
            let name = labels[class as usize].replace(char::is_control, " ");
            lines += &format!("{:>6.1}%  {class:>3}  {name}\n", 100.0 * prob);
        }
        match io::stdout().write_all(lines.as_bytes()) {
            // The reader has closed the pipe, as `head` does, so skip the remaining images.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            outcome => outcome.context("the classes cannot be printed")?,
        }
    }
    Ok(())
}
