//! Continues a text, or chats, with a language model of `blobmath-models`.

use std::{
    fs,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    time::Instant,
};

use anstream::{eprint, eprintln};
use anyhow::{Context as _, Result, ensure};
use blobmath::{Context, DType, Device, Encoding, Precision};
use blobmath_models::{
    Event, Finish, Generator, LanguageModel, LoadOptions, Message, Request, Sampling, weight_format,
};
use clap::Parser;

/// The tokens in each part of a text whose perplexity is measured.
const WINDOW: usize = 512;

/// Continues a text, or chats, with a Llama, Mistral, Qwen2 or Qwen3.
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// The text to continue, or with --chat your first message
    #[arg(required_unless_present_any = ["file", "chat"], conflicts_with = "file")]
    prompt: Option<String>,
    /// Take that text from this file
    #[arg(long)]
    file: Option<PathBuf>,
    /// Talk in turns, by the model's chat template; each line of standard input is a message
    #[arg(long, conflicts_with = "perplexity")]
    chat: bool,
    /// The instructions before a chat
    #[arg(long, requires = "chat")]
    system: Option<String>,
    /// A model on Hugging Face's hub, its folder, a GGUF file, or owner/model/file.gguf on the hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// How to hold the weights: f32, f16, bf16, i8, q8, q6k, q5k, q5, q4k or q4 [default: as the file has them]
    #[arg(long, value_parser = weight_format)]
    weights: Option<Encoding>,
    /// How to hold the key-value cache: f32, f16 or i8 [default: f16, or f32 beside f32 weights]
    #[arg(long)]
    cache_dtype: Option<DType>,
    /// With bf16, products with bf16 weights round their other factor too, which speeds up a prompt
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// A tokenizer.json, in place of the model's own
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// The most tokens to add [default: 128, or 1,024 for each answer of a chat]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Option<u32>,
    /// Go on when the model ends its text
    #[arg(long)]
    endless: bool,
    /// Above 1 is bolder, and 0 always takes the most likely token
    #[arg(long, default_value_t = 0.8)]
    temperature: f32,
    /// Keep only this many of the most likely tokens, or with 0 all
    #[arg(long, default_value_t = 40)]
    top_k: usize,
    /// Nucleus sampling: keep the most likely tokens until their probabilities add up to this value
    #[arg(long, default_value_t = 0.95)]
    top_p: f32,
    /// Do not guess tokens from earlier parts of the text; this changes only the speed
    #[arg(long)]
    no_speculation: bool,
    /// Run a model whose generation_config.json asks for unsupported decoding, such as beam search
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

fn main() -> Result<()> {
    match run(&Options::parse()) {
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

fn run(options: &Options) -> Result<()> {
    let start = Instant::now();
    options.sampling(Sampling::default()).check()?;
    let builder = Context::builder(options.device.clone()).precision(options.precision);
    options.threads.into_iter().fold(builder, |it, threads| it.threads(threads)).build()?.pin()?;
    let read = |path: &PathBuf| {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    };
    let text = options.file.as_ref().map(read).transpose()?.or(options.prompt.clone());

    eprintln!("loading {}", options.model);
    let loading = LoadOptions {
        weights: options.weights,
        tokenizer: options.tokenizer.clone(),
        ignores_generation_config: options.ignore_generation_config,
    };
    let model = LanguageModel::open_with(&options.model, &loading)?;
    match text {
        Some(text) if options.perplexity => {
            Ok(writeln!(io::stdout(), "perplexity {:.4}", perplexity(&model, &text, options)?)?)
        }
        Some(text) if !options.chat => complete(&model, &text, options, start),
        first => chat(&model, first, options),
    }
}

fn complete(model: &LanguageModel, text: &str, options: &Options, start: Instant) -> Result<()> {
    let (request, network) = (options.request(model.completion(text)?, 128), model.network());
    let (prompt, most) = (request.prompt.len(), request.max_tokens);
    let mut generator =
        Generator::new(model, network.context().min(prompt + most), options.cache_dtype)?;
    let (loaded, (answer, times)) = (Instant::now(), print_answer(&mut generator, request)?);

    if answer.trim().is_empty() && model.can_chat().unwrap_or(false) {
        eprintln!("the model has added nothing: it is made for chats, so try --chat");
    }
    let (decoded, mebibytes) = (times.len() - 1, network.byte_len() as f64 / 1048576.0);
    eprintln!(
        "weights {mebibytes:.1} MiB, first token after {:.3} s",
        (times[0] - start).as_secs_f64()
    );
    eprintln!(
        "prompt {prompt} tokens, {:.2} tokens/s",
        prompt as f64 / (times[0] - loaded).as_secs_f64()
    );
    eprintln!(
        "decode {decoded} tokens, {:.2} tokens/s",
        decoded as f64 / times[0].elapsed().as_secs_f64()
    );
    Ok(())
}

fn chat(model: &LanguageModel, first: Option<String>, options: &Options) -> Result<()> {
    ensure!(model.can_chat()?, "{} has no chat template", options.model);
    // The cache keeps the earlier turns, so each turn reads only its new message.
    let mut generator = Generator::new(model, model.network().context(), options.cache_dtype)?;
    let mut messages = Vec::from_iter(options.system.iter().map(Message::system));
    let mut lines = io::stdin().lines();
    let typed = std::iter::from_fn(|| {
        eprint!("{}", if io::stdin().is_terminal() { "> " } else { "" });
        lines.next()
    });
    for line in first.map(Ok).into_iter().chain(typed) {
        let line = line.context("cannot read standard input")?;
        if !line.trim().is_empty() {
            messages.push(Message::user(line.trim_start_matches('\u{feff}')));
            let request = options.request(model.chat(&messages)?, 1024);
            messages.push(Message::assistant(print_answer(&mut generator, request)?.0));
        }
    }
    Ok(())
}

/// Prints the answer as it comes. Returns it, and the time of each token.
fn print_answer(generator: &mut Generator<()>, request: Request) -> Result<(String, Vec<Instant>)> {
    let (mut answer, mut times, mut out, most) =
        (String::new(), Vec::new(), io::stdout().lock(), request.max_tokens);
    let mut is_context_full = false;
    generator.add(request, ())?;
    while !generator.is_empty() {
        for ((), event) in generator.step()? {
            let text = match event {
                Event::Token { text, .. } => {
                    times.push(Instant::now());
                    text
                }
                Event::Finished { text, reason } => {
                    is_context_full = reason == Finish::Length && times.len() < most;
                    text
                }
                Event::Failed(error) => return Err(error),
            };
            // A terminal would obey these.
            write!(
                out,
                "{}",
                text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
            )?;
            answer += &text;
        }
        out.flush()?;
    }
    writeln!(out)?;
    if is_context_full {
        eprintln!("the model's context is full");
    }
    Ok((answer, times))
}

/// Each window starts as a text does.
fn perplexity(model: &LanguageModel, text: &str, options: &Options) -> Result<f64> {
    let (ids, opening, network) =
        (model.tokenizer().encode(text)?, model.tokenizer().encode("")?, model.network());
    let (len, context) = (ids.len(), network.context());
    ensure!(
        len.min(context) >= WINDOW,
        "the text has {len} tokens and the context {context}, but a perplexity needs {WINDOW}"
    );
    let (mut cache, mut loss) = (network.cache(WINDOW, options.cache_dtype)?, 0.0);
    let wanted = Vec::from_iter(WINDOW as u32 / 2..WINDOW as u32 - 1);
    for window in ids.chunks_exact(WINDOW) {
        let (window, mut sequence) =
            ([&opening, &window[opening.len()..]].concat(), cache.sequence(&[]));
        let logits =
            network.forward(&mut cache, &mut [(&mut sequence, &window[..WINDOW - 1])], &wanted)?;
        loss += logits.cross_entropy(1, &window[WINDOW / 2 + 1..]).item()?;
    }
    Ok((loss / (len / WINDOW) as f64).exp())
}

impl Options {
    fn sampling(&self, defaults: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            seed: self.seed,
            ..defaults
        }
    }

    fn request(&self, mut request: Request, default_tokens: u32) -> Request {
        request.sampling = self.sampling(request.sampling);
        request.max_tokens = self.tokens.unwrap_or(default_tokens) as usize;
        (request.ignores_end, request.speculates) = (self.endless, !self.no_speculation);
        request
    }
}
