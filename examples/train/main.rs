//! Trains a multilayer perceptron to classify images. Read `model.rs` first.

mod checkpoint;
mod ranks;
#[cfg(test)]
mod tests;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use blobmath::{Blob, Context, DType, Device, current, data::Loader, update};
use blobmath_examples::{
    Fallible,
    train::{
        data::{Dataset, Split},
        model::Mlp,
        report::Report,
    },
};
use checkpoint::State;
use clap::{CommandFactory, FromArgMatches, Parser};
use indicatif::{ProgressBar, ProgressStyle};
use ranks::Ranks;

const HIDDEN: [usize; 2] = [256, 128];
const BATCH: usize = 128;

/// Trains a multilayer perceptron, by default on the UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// Train on the MNIST-style idx files (gzipped or not) in this folder instead of the built-in digits
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Device to run on: auto, cpu, cuda:0, opencl:0 or reference
    #[arg(long, env = "BLOBMATH_DEVICE", default_value = "cpu")]
    device: Device,
    /// Number of threads; it does not affect the results [default: one per core, divided among a host's MPI ranks]
    #[arg(long, env = "BLOBMATH_THREADS")]
    threads: Option<NonZeroUsize>,
    /// Total number of passes over the training images, including the epochs already in the checkpoint
    #[arg(long, default_value_t = 30)]
    epochs: usize,
    /// Random seed for the initial weights and the order of the batches [default: the checkpoint's seed, or 0]
    #[arg(long)]
    seed: Option<u64>,
    /// Save to this safetensors file after each epoch, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Print the call count, time and throughput of each operation
    #[arg(long)]
    profile: bool,
}

impl Options {
    /// Parses the command line. An empty environment variable counts as unset, as it does in the library.
    fn read(arguments: impl IntoIterator<Item: Into<OsString> + Clone>) -> Options {
        let command =
            Options::command().mut_args(|option| match option.get_env().and_then(env::var_os) {
                Some(value) if value.is_empty() => option.env(None),
                _ => option,
            });
        Options::from_arg_matches(&command.get_matches_from(arguments))
            .unwrap_or_else(|error| error.exit())
    }
}

fn main() -> ExitCode {
    let options = Options::read(env::args_os());
    let run = || {
        let ranks = Ranks::of_the_job()?;
        let mut report: Box<dyn Write> =
            if ranks.rank() == 0 { Box::new(Report(io::stdout())) } else { Box::new(io::sink()) };
        train(&options, &ranks, &mut report)
    };
    match run() {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            anstream::eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn train(options: &Options, ranks: &Ranks, report: &mut impl Write) -> Fallible<Mlp> {
    let context = Context::builder(ranks.device(&options.device))
        .threads(options.threads.map_or_else(|| ranks.threads(), NonZeroUsize::get))
        .seed(options.seed.unwrap_or(0))
        .profile(options.profile);
    context.build()?.pin()?;
    let device = current::device()?;
    writeln!(report, "device {device}: {}", current::describe()?)?;
    if ["cuda:", "opencl:"].iter().any(|kind| device.to_string().starts_with(kind)) {
        writeln!(
            report,
            "compiling kernels for this device, which can take a minute the first time"
        )?;
    }
    if ranks.size() > 1 {
        writeln!(report, "each batch is split across {} ranks", ranks.size())?;
    }

    let Dataset { train, test, classes, fingerprint, .. } =
        options.data.as_deref().map_or_else(Dataset::digits, Dataset::from_folder)?;
    let [_, pixels] = train.images.shape().dims()?;
    writeln!(
        report,
        "{} training and {} test images, {pixels} pixels, {classes} classes",
        train.len(),
        test.len()
    )?;

    let mut state = State::new([pixels, HIDDEN[0], HIDDEN[1], classes], fingerprint)?;
    let checkpoint = options.checkpoint.as_deref().filter(|_| ranks.rank() == 0);
    checkpoint.map_or(Ok(()), |path| state.resume_or_start(path, options.seed, report))?;
    state.share(ranks)?;
    let (len, [seed, _]) = (train.len(), current::rng_state()?);
    let loader = train.into_loader(BATCH)?.shuffle(seed).shard(ranks.rank(), ranks.size())?;
    let style = ProgressStyle::with_template("epoch {prefix:>3}  {bar:40} {pos}/{len}")?;
    for epoch in (state.epoch..options.epochs).map(|earlier| earlier + 1) {
        // The bar draws itself only on a terminal.
        let bar =
            if ranks.rank() == 0 { ProgressBar::new(len as u64) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.clone()).with_prefix(epoch.to_string());
        let start = Instant::now();
        let loss = run_epoch(&mut state, &loader, ranks, &bar)? / len as f64;
        let rate = len as f64 / start.elapsed().as_secs_f64();
        bar.finish_and_clear();
        if let Some(path) = checkpoint {
            state.save(path)?;
        }
        writeln!(report, "epoch {epoch:>3}  loss {loss:.6}  {rate:>7.0} samples/s")?;
    }
    if options.profile {
        writeln!(report, "\n{}\n", current::stats()?)?;
    }
    writeln!(report, "test accuracy {:.1}%", 100.0 * accuracy(&state.model, &test)?)?;
    Ok(state.model)
}

/// Trains for one epoch, in a new random order. Returns the loss summed over all images.
fn run_epoch(
    State { model, adam, epoch, .. }: &mut State,
    loader: &Loader<[Blob; 2]>,
    ranks: &Ranks,
    bar: &ProgressBar,
) -> blobmath::Result<f64> {
    // The generator's position selects the shuffle order. The checkpoint stores it, so a resumed run shuffles alike.
    let [seed, order] = current::rng_state()?;
    // The running total stays on the device, so that no step has to wait to read its loss back.
    let mut total = Blob::zeros([], DType::F32)?;
    for (batch, number) in loader.epoch(order).zip(0..) {
        let ([images, labels], of_all_ranks) = (batch?, loader.batch_len(number));
        let mut loss = adam.backward(model, model.loss(&images, &labels))?;
        let weight = labels.len() as f64 / of_all_ranks as f64;
        ranks.average(weight, adam.gradients_mut().chain([&mut loss]))?;
        adam.update(model)?;
        update(&mut total, |total| total + &loss * of_all_ranks)?;
        bar.inc(of_all_ranks as u64);
    }
    *epoch += 1;
    current::set_rng_state([seed, order.wrapping_add(1)])?;
    total.item()
}

fn accuracy(model: &Mlp, data: &Split) -> blobmath::Result<f64> {
    let hits = model.forward(&data.images).argmax(1).eq(data.labels.cast(DType::I64));
    Ok(hits.sum(..).item()? / data.len() as f64)
}
