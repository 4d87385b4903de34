//! Names what images show.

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

/// Prints the five likeliest of ImageNet's classes for each image, by a pretrained ResNet.
#[derive(Parser)]
#[command(name = "classify")]
struct Options {
    /// JPEG, PNG or WebP files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// A ResNet of torchvision, timm or transformers: its name on Hugging Face's hub, or its folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A model or a folder whose config.json names the classes in its id2label
    #[arg(long, default_value = "microsoft/resnet-18")]
    labels: String,
    /// Where to compute: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// What the layers multiply in: f32, tf32, bf16 or int8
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
        let [shares, classes] =
            eval_all(model.forward(&image).softmax(1).top_k(1, classes.min(5)))?;
        let (shares, classes) = (shares.to_vec::<f32>()?, classes.to_vec::<i64>()?);
        let mut lines = format!("{} ({:.0?})\n", path.display(), start.elapsed());
        for (share, class) in shares.into_iter().zip(classes) {
            let name = labels[class as usize].replace(char::is_control, " ");
            lines += &format!("{:>6.1}%  {class:>3}  {name}\n", 100.0 * share);
        }
        match io::stdout().write_all(lines.as_bytes()) {
            // The reader has left, as `head` does, so the other images are not wanted.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            outcome => outcome.context("the classes cannot be printed")?,
        }
    }
    Ok(())
}
