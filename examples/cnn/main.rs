//! Trains a convolutional network to classify images. Read `model.rs` first.

use std::{path::PathBuf, process::ExitCode, time::Instant};

use anstream::{eprintln, println};
use blobmath::{nn::Parameters, optim::Optimizer, *};
use blobmath_examples::{
    Fallible,
    cnn::model::Cnn,
    train::data::{Dataset, Split},
};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

const BATCH: usize = 64;

/// Trains a convolutional network, by default on the UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).
#[derive(Parser)]
#[command(name = "cnn")]
struct Options {
    /// Train on the MNIST-style idx files in this folder, such as Fashion-MNIST, instead of the built-in digits
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Device to run on: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Precision to which matrix products and convolutions may round their operands: f32, tf32 or bf16
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// After training, prepare the model for inference in this precision, such as int8, and test it again
    #[arg(long, value_name = "PRECISION")]
    serve_in: Option<Precision>,
    /// Number of passes over the training images
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    epochs: u16,
    /// Random seed for the initial weights and the order of the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the call count, time and throughput of each operation
    #[arg(long)]
    profile: bool,
}

fn main() -> ExitCode {
    train(Options::parse()).map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn train(options: Options) -> Fallible<()> {
    let context = Context::builder(options.device).precision(options.precision);
    context.seed(options.seed).profile(options.profile).build()?.pin()?;
    println!("device {}: {}", current::device()?, current::describe()?);
    let Dataset { train, test, classes, image, .. } =
        options.data.as_deref().map_or_else(Dataset::digits, Dataset::from_folder)?;
    let side = match image[..] {
        [height, width] if height == width && width >= 4 => width,
        _ => {
            return Err(format!(
                "the images have shape {image}, but must be square and at least 4x4"
            )
            .into());
        }
    };
    println!(
        "{} training and {} test images of {side}x{side}, {classes} classes",
        train.len(),
        test.len()
    );

    let (mut model, len) = (Cnn::new(side, classes)?, train.len() as f64);
    let loader = train.into_loader(BATCH)?.shuffle(options.seed);
    let batches = loader.batches_per_epoch();
    let mut adam =
        Optimizer::adam(&model, 3e-3)?.cosine(batches * u64::from(options.epochs), 0.0)?;
    let style = "epoch {prefix:>3}  {bar:40} {pos}/{len}";
    for epoch in 1..=options.epochs {
        let bar = ProgressBar::new(batches).with_style(ProgressStyle::with_template(style)?);
        let (mut total, start) = (Blob::zeros([], DType::F32)?, Instant::now());
        bar.set_prefix(epoch.to_string());
        for batch in bar.wrap_iter(loader.epoch(epoch.into())) {
            let [images, labels] = batch?;
            let loss = adam.step(&mut model, |model| {
                // The labels are known to be valid. `Clip` skips the bounds check, which would make the host wait for a
                // GPU.
                let labels = Labels::new(&labels).bounds(Bounds::Clip);
                model
                    .forward(images.expr().reshape([INFER, 1, side, side]))
                    .cross_entropy(1, labels)
            })?;
            update(&mut total, |total| total + &loss * labels.len())?;
        }
        let (loss, rate) = (total.item()? / len, len / start.elapsed().as_secs_f64());
        bar.finish_and_clear();
        println!("epoch {epoch:>3}  loss {loss:.6}  {rate:>7.0} samples/s");
    }
    if options.profile {
        println!("\n{}\n", current::stats()?);
    }

    println!("test accuracy {:.1}%", accuracy(&model, &test, side)?);
    if let Some(precision) = options.serve_in {
        model.prepare(precision)?;
        println!("test accuracy {:.1}% in {precision}", accuracy(&model, &test, side)?);
    }
    Ok(())
}

/// Returns the percentage of test images that the model classifies correctly.
fn accuracy(model: &Cnn, test: &Split, side: usize) -> Result<f64> {
    let mut hits = 0.0;
    for some in (0..test.len()).step_by(BATCH).map(|first| first..test.len().min(first + BATCH)) {
        let guesses = model
            .forward(test.images.expr().slice(0, some.clone()).reshape([INFER, 1, side, side]));
        hits +=
            guesses.argmax(1).eq(test.labels.slice(0, some)?.cast(DType::I64)).sum(..).item()?;
    }
    Ok(100.0 * hits / test.len() as f64)
}
