//! Trains a small GPT on the letters of a text, and has it write. `model.rs` is the part to read first.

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
/// The steps between two reports, each of which also saves.
const ROUND: u64 = 100;

/// Trains a GPT of four layers to continue a text letter by letter, and prints a sample.
#[derive(Parser)]
#[command(name = "gpt")]
struct Options {
    /// Any text in UTF-8
    file: PathBuf,
    /// Batches to train on, those of the checkpoint included
    #[arg(long, default_value_t = 2000)]
    steps: u64,
    /// A safetensors file to save to every 100 steps, and to resume from if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// The letters of the sample
    #[arg(long, default_value_t = 400)]
    sample: usize,
    /// Where to compute: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// What products may round their factors to: f32, tf32 or bf16
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// Show the calls, time and rate of each operation
    #[arg(long)]
    profile: bool,
}

/// All that a run needs to go on with the same bits.
struct State {
    model: Gpt,
    adamw: Optimizer,
    /// Their code points.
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
    writeln!(report, "{} letters of {} kinds", text.len(), text.letters.len())?;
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
            let loss = state
                .adamw
                .step(&mut state.model, |model| model.forward(&ids).cross_entropy(-1, &next))?;
            update(&mut total, |total| total + &loss)?;
            bar.inc(1);
        }
        let (loss, steps) = (total.item()?, (end - done) as f64);
        let rate = steps * (BATCH * CONTEXT) as f64 / start.elapsed().as_secs_f64();
        bar.finish_and_clear();
        options.checkpoint.as_ref().map_or(Ok(()), |path| state.save(path))?;
        writeln!(report, "step {end:>5}  loss {:.4}  {rate:>7.0} letters/s", loss / steps)?;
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
                    "{} is no checkpoint for a text with these letters",
                    path.display()
                )
                .into());
            }
            state.load_from(saved)?;
        }
        // A bad path then costs no training.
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
        // With Gumbel's noise, the greatest logit is a draw from their softmax.
        let logits = model.forward(&recent).index(1, last) / 0.8 - (-noise.log()).log();
        ids.push(logits.argmax(..).item()? as u32);
    }
    // A terminal would obey the others.
    let is_shown = |letter: &char| !letter.is_control() || ['\n', '\t'].contains(letter);
    Ok(ids[1..].iter().map(|&id| text.letters[id as usize]).filter(is_shown).collect())
}
