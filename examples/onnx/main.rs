//! Describes, runs or times an ONNX model.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use anstream::{eprintln, println};
use blobmath::{
    Blob, Context, DType, Device, Error, ErrorKind, Precision, Result, current, io,
    nn::Parameters,
    onnx::{Extent, Model, Port},
    optim::Optimizer,
};
use clap::Parser;

/// Describes an ONNX model. With --inputs it also runs the model.
#[derive(Parser)]
#[command(name = "onnx")]
struct Options {
    /// The .onnx file
    model: PathBuf,
    /// An .npz file with one array per input, named as the model's inputs are
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// Save the outputs to this .npz file, under their names
    #[arg(long, value_name = "OUT.npz", requires = "inputs")]
    outputs: Option<PathBuf>,
    /// The device to run on: cpu, cuda:0, opencl:0 or auto
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The maximum number of threads [default: all cores]
    #[arg(long)]
    threads: Option<usize>,
    /// The precision of matrix products and convolutions: f32, tf32, bf16 or int8
    #[arg(long, default_value = "f32")]
    precision: Precision,
    /// Also run the model on the CPU in f32, and fail if an output's relative error (L2 norm) exceeds this value
    #[arg(long, value_name = "SHARE", conflicts_with = "train")]
    compare: Option<f64>,
    /// Print the number of calls, the time and the throughput of each operation
    #[arg(long)]
    profile: bool,
    /// Print the median time of a run. Without --inputs, the inputs are filled with ones, and each dynamic axis has
    /// length 1
    #[arg(long)]
    bench: bool,
    /// How many seconds --bench keeps running
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Make each run a training step, with AdamW and the mean square of the first output as the loss. That loss is the
    /// only output
    #[arg(long)]
    train: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let context = Context::builder(options.device.clone())
        .precision(options.precision)
        .profile(options.profile);
    options
        .threads
        .into_iter()
        .fold(context, |context, threads| context.threads(threads))
        .build()?
        .pin()?;
    let started = Instant::now();
    let mut model = Model::open(&options.model)?;
    let mut optimizer = if options.train {
        model.set_training(true);
        Some(Optimizer::adamw(&model, 1e-5)?)
    } else {
        model.prepare(options.precision)?;
        None
    };
    let loading = started.elapsed();
    println!("{model}");
    let inputs = match &options.inputs {
        Some(path) => io::load_npz(path)?,
        None if options.bench || options.profile || options.train || options.compare.is_some() => {
            model.inputs().iter().map(ones).collect::<Result<BTreeMap<_, _>>>()?
        }
        None => return Ok(()),
    };

    let names = Vec::from_iter(model.outputs().iter().map(|port| port.name().to_owned()));
    let mut timed_run = || -> Result<(Vec<Blob>, Duration)> {
        let started = Instant::now();
        let outputs = match &mut optimizer {
            None => model.run(&inputs, Vec::from_iter(&names))?,
            Some(optimizer) => vec![optimizer.step(&mut model, |model| {
                let first = names.first().map_or("", String::as_str);
                model.expressions(&inputs, [first]).map(|[y]| y.square().mean(..)).into()
            })?],
        };
        current::synchronize().map(|()| (outputs, started.elapsed()))
    };
    let (outputs, first) = timed_run()?;
    let labels = if options.train { &[String::from("loss")][..] } else { &names };
    let outputs = Vec::from_iter(labels.iter().zip(outputs));
    for (name, blob) in &outputs {
        println!("{}: {} {}", name.escape_debug(), blob.dtype(), blob.shape());
    }
    println!("loaded in {}, first run in {}", milliseconds(loading), milliseconds(first));
    if let Some(share) = options.compare {
        Context::new(Device::cpu())?.run(|| compare(&options.model, &inputs, &outputs, share))?;
    }
    if let Some(path) = &options.outputs {
        io::save_npz(path, outputs)?;
    }
    if options.profile {
        // An optimiser allocates its state in the first step, so the second step has another plan.
        timed_run()?;
        current::reset_stats()?;
        timed_run()?;
        println!("{}", current::stats()?);
    }
    if options.bench {
        let (started, mut times) = (Instant::now(), Vec::new());
        while times.len() < 3 || started.elapsed().as_secs_f64() < options.seconds {
            times.push(timed_run()?.1);
        }
        times.sort();
        println!("median {}", milliseconds(times[times.len() / 2]));
    }
    Ok(())
}

fn compare(
    file: &Path,
    inputs: &BTreeMap<String, Blob>,
    outputs: &[(&String, Blob)],
    most: f64,
) -> Result<()> {
    let names = Vec::from_iter(outputs.iter().map(|it| it.0));
    for ((name, got), expected) in outputs.iter().zip(Model::open(file)?.run(inputs, names)?) {
        let [got, expected] = [got, &expected].map(|it| it.cast(DType::F64));
        let difference = (got - &expected).norm(.., 2.0).item()?;
        let share =
            if difference == 0.0 { 0.0 } else { difference / expected.norm(.., 2.0).item()? };
        let verdict = format!(
            "{} differs from the CPU's f32 by {share:.1e} of its norm",
            name.escape_debug()
        );
        if share.is_nan() || share > most {
            return Err(Error::new(ErrorKind::Device, verdict));
        }
        println!("{verdict}");
    }
    Ok(())
}

fn ones(port: &Port) -> Result<(String, Blob)> {
    let extents = port
        .shape()
        .unwrap_or_default()
        .iter()
        .map(|it| if let Extent::Fixed(len) = it { *len } else { 1 });
    let zeros = Blob::zeros(Vec::from_iter(extents), port.dtype().unwrap_or(DType::F32))?;
    Ok((port.name().into(), zeros.ones_like().eval()?))
}

/// Formats a duration in milliseconds, with about three significant digits or more.
fn milliseconds(time: Duration) -> String {
    let ms = time.as_secs_f64() * 1e3;
    format!("{ms:.*} ms", (2.0 - ms.log10().floor()).clamp(1.0, 4.0) as usize)
}
