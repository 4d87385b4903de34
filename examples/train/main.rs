//! Trains a multilayer perceptron to tell images apart. `model.rs` is the part to read first.

mod checkpoint;
mod data;
mod idx;
mod model;
#[cfg(test)]
mod tests;

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use blobmath::{Blob, Context, DType, Device, Reducer, current, sample_permutation, update};
use clap::Parser;
use data::{Dataset, Split};
use indicatif::{ProgressBar, ProgressStyle};
use model::Mlp;

const HIDDEN: [usize; 2] = [256, 128];
const BATCH: usize = 128;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// Trains a multilayer perceptron, by default on the UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// A folder of MNIST-style idx files, gzipped or not, to train on instead
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where to compute: auto, cpu, cuda:0, opencl:0 or reference
    #[arg(long, env = "BLOBMATH_DEVICE", default_value = "cpu")]
    device: Device,
    /// Threads to use, which does not change the results [default: one for each core]
    #[arg(long, env = "BLOBMATH_THREADS")]
    threads: Option<NonZeroUsize>,
    /// Passes over the training images, those of the checkpoint included
    #[arg(long, default_value_t = 30)]
    epochs: usize,
    /// Decides the first weights and the order of the batches [default: the checkpoint's, or 0]
    #[arg(long)]
    seed: Option<u64>,
    /// A safetensors file to save to after each epoch, and to resume from if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Show the calls, time and rate of each operation
    #[arg(long)]
    profile: bool,
}

fn main() -> ExitCode {
    match train(&Options::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn train(options: &Options, report: &mut impl Write) -> Fallible<()> {
    let mut context = Context::builder(options.device.clone())
        .seed(options.seed.unwrap_or(0))
        .profile(options.profile);
    if let Some(threads) = options.threads {
        context = context.threads(threads.get());
    }
    context.build()?.pin()?;
    writeln!(report, "device {}: {}", current::device()?, current::describe()?)?;

    let Dataset { train, test, classes } =
        options.data.as_deref().map_or_else(Dataset::digits, Dataset::from_folder)?;
    let [_, pixels] = train.images.shape().dims()?;
    writeln!(
        report,
        "{} training and {} test images, {pixels} pixels, {classes} classes",
        train.len(),
        test.len()
    )?;

    let mut model = Mlp::new([pixels, HIDDEN[0], HIDDEN[1], classes], DType::F32)?;
    let mut done = 0;
    if let Some(path) = &options.checkpoint {
        done = checkpoint::resume_or_start(path, options.seed, &mut model)?;
    }
    if done > 0 {
        writeln!(report, "resuming after epoch {done}")?;
    }
    let style = ProgressStyle::with_template("epoch {prefix:>3}  {bar:40} {pos}/{len}")?;
    for epoch in (done..options.epochs).map(|earlier| earlier + 1) {
        // The bar draws itself only on a terminal.
        let bar = ProgressBar::new(train.len() as u64)
            .with_style(style.clone())
            .with_prefix(epoch.to_string());
        let start = Instant::now();
        let loss = run_epoch(&mut model, &train, &bar)?;
        let rate = train.len() as f64 / start.elapsed().as_secs_f64();
        bar.finish_and_clear();
        if let Some(path) = &options.checkpoint {
            checkpoint::save(path, epoch, &mut model)?;
        }
        writeln!(report, "epoch {epoch:>3}  loss {loss:.6}  {rate:>7.0} samples/s")?;
    }
    if options.profile {
        writeln!(report, "\n{}\n", current::stats()?)?;
    }
    Ok(writeln!(report, "test accuracy {:.1}%", 100.0 * accuracy(&model, &test)?)?)
}

/// One pass in a new random order. Returns the mean loss.
fn run_epoch(model: &mut Mlp, data: &Split, bar: &ProgressBar) -> blobmath::Result<f64> {
    let mut order = Blob::zeros([data.len()], DType::U32)?;
    sample_permutation(&mut order)?;
    // The sum stays on the device, so that no step waits for its loss.
    let mut total = Blob::zeros([], DType::F32)?;
    for start in (0..data.len()).step_by(BATCH) {
        let batch = data.select(&order.slice(0, start..data.len().min(start + BATCH))?)?;
        let loss = model.step(&batch.images, &batch.labels)?;
        update(&mut total, |total| total + &loss * batch.len())?;
        bar.inc(batch.len() as u64);
    }
    Ok(total.item()? / data.len() as f64)
}

fn accuracy(model: &Mlp, data: &Split) -> blobmath::Result<f64> {
    let [.., logits] = model.forward(&data.images)?;
    let hits = logits.expr().reduce(Reducer::ArgMax, &[1]).eq(data.labels.expr().cast(DType::I64));
    Ok(hits.reduce_all(Reducer::Sum).item()? / data.len() as f64)
}
