//! Trains a small character-level GPT on a text file, and then generates text. Read `model.rs` first.

#[cfg(test)]
mod tests;
mod text;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use blobmath::{nn::Parameters, optim::Optimizer, *};
use blobmath_examples::{
    Fallible,
    gpt::model::{CONTEXT, Gpt},
    train::report::Report,
};
use clap::Parser;
use indicatif::ProgressBar;
use text::Text;

const BATCH: usize = 12;
/// The number of steps between progress reports. The checkpoint is saved at each report.
const ROUND: u64 = 100;

/// Trains a four-layer, character-level GPT on a text file, and prints a sample of generated text.
#[derive(Parser)]
#[command(name = "gpt")]
struct Options {
    /// UTF-8 text file to train on
    file: PathBuf,
    /// Total number of training steps, including the steps already in the checkpoint
    #[arg(long, default_value_t = 2000)]
    steps: u64,
    /// Save to this safetensors file every 100 steps, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Number of characters to generate after training
    #[arg(long, default_value_t = 400)]
    sample: usize,
    /// Device to run on: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Precision to which matrix products and attention may round their operands: f32, tf32 or bf16
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// Print the call count, time and throughput of each operation
    #[arg(long)]
    profile: bool,
}

/// The contents of a checkpoint: everything that a run needs to resume with bit-identical results.
struct State {
    model: Gpt,
    adamw: Optimizer,
    /// The vocabulary, as Unicode code points.
    letters: Blob,
}
parameters!(State { model, adamw, letters });

fn main() -> ExitCode {
    let outcome = run(&Options::parse(), &mut Report(io::stdout()));
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        anstream::eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options, report: &mut impl Write) -> Fallible<()> {
    let text = Text::read(&options.file)?;
    let context = Context::builder(options.device.clone()).precision(options.precision);
    context.seed(0).profile(options.profile).build()?.pin()?;
    writeln!(report, "device {}: {}", current::device()?, current::describe()?)?;
    writeln!(report, "{} characters, {} distinct", text.len(), text.letters.len())?;
    let mut state = start(&text, options)?;
    if state.adamw.steps()? > 0 {
        writeln!(report, "resuming after step {}", state.adamw.steps()?)?;
    }

    let loader = text.loader(BATCH)?;
    while let done = state.adamw.steps()?
        && done < options.steps
    {
        let (end, mut total) =
            (options.steps.min(done / ROUND * ROUND + ROUND), Blob::zeros([], DType::F32)?);
        let (bar, start) = (ProgressBar::new(options.steps).with_position(done), Instant::now());
        for batch in loader.batches(done..end) {
            let [ids, next] = batch?;
            // The labels are always valid, and checking them would make the host wait for a GPU.
            let loss = state.adamw.step(&mut state.model, |model| {
                model.forward(&ids).cross_entropy(-1, Labels::new(&next).bounds(Bounds::Clip))
            })?;
            update(&mut total, |total| total + &loss)?;
            bar.inc(1);
        }
        let (loss, steps) = (total.item()?, (end - done) as f64);
        let rate = steps * (BATCH * CONTEXT) as f64 / start.elapsed().as_secs_f64();
        bar.finish_and_clear();
        options.checkpoint.as_ref().map_or(Ok(()), |path| state.save(path))?;
        writeln!(report, "step {end:>5}  loss {:.4}  {rate:>7.0} characters/s", loss / steps)?;
    }
    if options.profile {
        writeln!(report, "\n{}", current::stats()?)?;
    }
    writeln!(report, "\n{}", sample(&state.model, &text, options.sample)?)?;
    Ok(())
}

fn start(text: &Text, options: &Options) -> Fallible<State> {
    let model = Gpt::new(text.letters.len())?;
    let adamw = Optimizer::adamw(&model, 2e-3)?.betas(0.9, 0.99)?.warm_up(100).clip_norm(1.0)?;
    let codes = Vec::from_iter(text.letters.iter().map(|&letter| u32::from(letter)));
    let mut state = State { model, adamw, letters: Blob::from_vec([codes.len()], codes.clone())? };
    match &options.checkpoint {
        Some(path) if path.exists() => {
            let saved = blobmath::io::load_safetensors(path)?;
            if saved.get("letters").and_then(|it| it.as_slice().ok()) != Some(&codes[..]) {
                return Err(format!(
                    "{} is not a checkpoint for this text: its vocabulary is different or missing",
                    path.display()
                )
                .into());
            }
            state.load_from(saved)?;
        }
        // Save at once, so that a bad path fails before any time is spent on training.
        Some(path) => state.save(path)?,
        None => {}
    }
    Ok(state)
}

fn sample(model: &Gpt, text: &Text, len: usize) -> Result<String> {
    let (mut ids, mut noise) = (vec![text.first()], Blob::zeros([text.letters.len()], DType::F32)?);
    current::seed(0)?;
    for _ in 0..len {
        let recent = &ids[ids.len().saturating_sub(CONTEXT)..];
        let (last, recent) =
            (recent.len() - 1, Blob::from_vec([1, recent.len()], recent.to_vec())?);
        sample_uniform(0, 1, &mut noise)?;
        // The Gumbel-max trick: after adding Gumbel noise, the argmax is a sample from the softmax of the logits. The
        // temperature is 0.8.
        let logits = model.forward(&recent).index(1, last) / 0.8 - (-noise.log()).log();
        ids.push(logits.argmax(..).item()? as u32);
    }
    // Drop control characters other than newline and tab, because a terminal would interpret them.
    let is_shown = |letter: &char| !letter.is_control() || ['\n', '\t'].contains(letter);
    Ok(ids[1..].iter().map(|&id| text.letters[id as usize]).filter(is_shown).collect())
}
