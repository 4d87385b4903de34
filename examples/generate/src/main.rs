//! Continues a text. `model.rs` is the part to read first.

mod config;
mod generation;
#[path = "../../serve/src/hub.rs"]
mod hub;
mod loading;
mod model;
mod sampling;
#[expect(dead_code, reason = "the server uses more of it")]
#[path = "../../serve/src/settings.rs"]
mod settings;
mod spelling;
mod vocabulary;
mod weights;

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Instant,
};

use anstream::eprintln;
use anyhow::{Context as _, Result, anyhow, ensure};
use blobmath::{Context, Device, Encoding, Precision};
use clap::{Parser, ValueEnum};
use model::Llama;
use sampling::Sampling;
use spelling::Spelling;

/// The tokens that are read at once, which bounds the memory for their activations.
const BATCH: usize = 256;

/// The tokens in each part of a text whose perplexity is measured.
const WINDOW: usize = 512;

/// These end a text too, though a model's files often name only one.
const ENDS: [&str; 4] = ["<|end_of_text|>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>"];

/// Continues a text with a language model of the Llama family.
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// The text to continue
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    prompt: Option<String>,
    /// Take the text from this file
    #[arg(long)]
    file: Option<PathBuf>,
    /// A model on Hugging Face's hub, its folder, a GGUF file, or owner/model/file.gguf on the hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// How to hold the weights [default: as the file has them]
    #[arg(long)]
    weights: Option<Format>,
    /// With bf16, products with bf16 weights round their other factor too, which speeds up a prompt
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// A tokenizer.json, in place of the model's own
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// The most tokens to add
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// Go on when the model ends its text
    #[arg(long)]
    endless: bool,
    #[command(flatten)]
    sampling: Sampling,
    /// Run a model whose generation_config.json asks for unsupported decoding, such as a repetition penalty
    #[arg(long)]
    ignore_generation_config: bool,
    /// The same seed gives the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the text's perplexity instead, over the second half of each 512 tokens as llama.cpp does
    #[arg(long)]
    perplexity: bool,
    /// Where to compute: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The most threads [default: one for each core]
    #[arg(long)]
    threads: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    F32,
    F16,
    Bf16,
    I8,
    Q8,
    Q6k,
    Q4k,
    Q4,
}

fn main() -> Result<()> {
    let (start, options) = (Instant::now(), Options::parse());
    options.sampling.check()?;
    let builder =
        Context::builder(options.device.clone()).precision(options.precision).seed(options.seed);
    options.threads.into_iter().fold(builder, |it, threads| it.threads(threads)).build()?.pin()?;
    let text = match &options.file {
        Some(path) => settings::read_text(path)?.replace("\r\n", "\n"),
        None => options.prompt.clone().unwrap_or_default(),
    };

    eprintln!("loading {}", options.model);
    let unusable = || format!("{} cannot be loaded", options.model);
    let opened = loading::open(
        &options.model,
        options.tokenizer.as_deref(),
        options.weights.map(Encoding::from),
        options.ignore_generation_config,
    );
    let (mut config, tokenizer, weights) = opened.with_context(unusable)?;
    let encode = |text: &str| {
        tokenizer.encode_fast(text, true).map(|it| it.get_ids().to_vec()).map_err(|it| anyhow!(it))
    };
    let (ids, opening) = (encode(&text)?, encode("")?);
    let (len, context) = (ids.len(), config.context);
    if options.perplexity {
        ensure!(
            len.min(context) >= WINDOW,
            "the text has {len} tokens and the context {context}, but a perplexity needs {WINDOW}"
        );
    } else {
        ensure!(len > 0, "the prompt is empty");
        ensure!(
            len <= context,
            "the prompt has {len} tokens, but the model's context holds {context}"
        );
    }
    config.ends.extend(ENDS.iter().filter_map(|end| tokenizer.token_to_id(end)));
    let spelling = Spelling::new(&tokenizer, config.vocabulary);
    // The weights get its memory.
    drop(tokenizer);
    let model = Llama::load(config, weights).with_context(unusable)?;
    let outcome = if options.perplexity {
        let perplexity = perplexity(&model, &opening, &ids)?;
        writeln!(io::stdout(), "perplexity {perplexity:.4}").map_err(Into::into)
    } else {
        generate(&model, spelling, &ids, &options, start)
    };
    match outcome {
        // Its reader has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

fn generate(
    model: &Llama,
    mut spelling: Spelling,
    prompt: &[u32],
    options: &Options,
    start: Instant,
) -> Result<()> {
    // The last token is not read again.
    let room = model.config.context.min(prompt.len() + options.tokens as usize - 1);
    let (mut cache, loaded) = (model.cache(room)?, Instant::now());
    let mut batches = prompt.chunks(BATCH).map(|batch| model.forward(batch, &mut cache, 1));
    let logits =
        batches.try_fold(None, |_, logits| logits.map(Some))?.context("the prompt is empty")?;
    let (mut id, prompted) = (options.sampling.choose(&logits)?, Instant::now());

    let mut out = io::stdout().lock();
    while options.endless || !model.config.ends.contains(&id) {
        let text = spelling.next(id)?;
        // A terminal would obey these.
        write!(out, "{}", text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), ""))?;
        out.flush()?;
        if cache.len == room {
            break;
        }
        id = options.sampling.choose(&model.forward(&[id], &mut cache, 1)?)?;
    }
    writeln!(out)?;

    let (decoded, mebibytes) = (cache.len - prompt.len(), model.bytes() as f64 / 1048576.0);
    if cache.len == model.config.context {
        eprintln!("the model's context of {} tokens is full", cache.len);
    }
    eprintln!(
        "weights {mebibytes:.1} MiB, first token after {:.3} s",
        (prompted - start).as_secs_f64()
    );
    eprintln!(
        "prompt {} tokens, {:.2} tokens/s",
        prompt.len(),
        prompt.len() as f64 / (prompted - loaded).as_secs_f64()
    );
    eprintln!(
        "decode {decoded} tokens, {:.2} tokens/s",
        decoded as f64 / prompted.elapsed().as_secs_f64()
    );
    Ok(())
}

/// Each window starts with the `opening`, as a text does.
fn perplexity(model: &Llama, opening: &[u32], ids: &[u32]) -> Result<f64> {
    let (mut cache, mut loss) = (model.cache(WINDOW)?, 0.0);
    for window in ids.chunks_exact(WINDOW) {
        let window = [opening, &window[opening.len()..]].concat();
        let (read, targets) = (&window[..WINDOW - 1], &window[WINDOW / 2 + 1..]);
        cache.len = 0;
        loss += model.forward(read, &mut cache, targets.len())?.cross_entropy(1, targets).item()?;
    }
    Ok((loss / (ids.len() / WINDOW) as f64).exp())
}

impl From<Format> for Encoding {
    fn from(format: Format) -> Encoding {
        match format {
            Format::F32 => Encoding::F32,
            Format::F16 => Encoding::F16,
            Format::Bf16 => Encoding::BF16,
            Format::I8 => Encoding::I8,
            Format::Q8 => Encoding::Q8_0,
            Format::Q6k => Encoding::Q6_K,
            Format::Q4k => Encoding::Q4_K,
            Format::Q4 => Encoding::Q4_0,
        }
    }
}
