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

/// Perplexity is measured over windows of this many tokens.
const WINDOW: usize = 512;

/// Continues a text, or chats, with a Llama, Mistral, Qwen2 or Qwen3 model.
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// The text to continue, or your first message with --chat
    #[arg(required_unless_present_any = ["file", "chat"], conflicts_with = "file")]
    prompt: Option<String>,
    /// Read the prompt from this file
    #[arg(long)]
    file: Option<PathBuf>,
    /// Chat using the model's chat template; each line of standard input is one message
    #[arg(long, conflicts_with = "perplexity")]
    chat: bool,
    /// The system prompt for --chat
    #[arg(long, requires = "chat")]
    system: Option<String>,
    /// A model name on the Hugging Face Hub, a local folder, a local GGUF file, or owner/model/file.gguf on the Hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Convert the weights to this format: f32, f16, bf16, i8, q8, q6k, q5k, q5, q4k or q4 [default: the file's format]
    #[arg(long, value_parser = weight_format)]
    weights: Option<Encoding>,
    /// The dtype of the key-value cache: f32, f16 or i8 [default: f16, or f32 if the weights are f32]
    #[arg(long)]
    cache_dtype: Option<DType>,
    /// The precision of matrix products; with bf16 weights, bf16 also rounds the activations, which speeds up prompt
    /// processing
    #[arg(long, default_value_t = Precision::F32)]
    precision: Precision,
    /// Use this tokenizer.json instead of the model's own tokenizer
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// The maximum number of tokens to generate [default: 128, or 1,024 per answer with --chat]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Option<u32>,
    /// Keep generating after the model's end-of-sequence token
    #[arg(long)]
    endless: bool,
    /// The sampling temperature; higher is more random, and 0 always takes the most likely token
    #[arg(long, default_value_t = 0.8)]
    temperature: f32,
    /// Top-k sampling: keep only this many of the most likely tokens; 0 keeps all
    #[arg(long, default_value_t = 40)]
    top_k: usize,
    /// Nucleus sampling: keep the most likely tokens until their probabilities add up to this value
    #[arg(long, default_value_t = 0.95)]
    top_p: f32,
    /// Turn off speculative decoding, which guesses tokens from earlier parts of the text; this changes only the speed
    #[arg(long)]
    no_speculation: bool,
    /// Run the model even if its generation_config.json asks for unsupported decoding, such as beam search
    #[arg(long)]
    ignore_generation_config: bool,
    /// The random seed; the same seed gives the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the text's perplexity instead of generating; as in llama.cpp, it scores the second half of each 512-token
    /// window
    #[arg(long)]
    perplexity: bool,
    /// The device to run on: auto, cpu, cuda:0 or opencl:0
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The maximum number of threads [default: one per core]
    #[arg(long)]
    threads: Option<usize>,
}

fn main() -> Result<()> {
    match run(&Options::parse()) {
        // The reader has closed the pipe, as `head` does.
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
        eprintln!("the model generated no text: it is a chat model, so try --chat");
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
    // The cache keeps the earlier turns, so each turn processes only its new message.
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

/// Prints the answer as it is generated. Returns the answer and the time at which each token arrived.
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
            // Remove control characters, which a terminal would interpret.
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

/// Each window begins with the tokenizer's start token, if it has one, as a new text would.
fn perplexity(model: &LanguageModel, text: &str, options: &Options) -> Result<f64> {
    let (ids, opening, network) =
        (model.tokenizer().encode(text)?, model.tokenizer().encode("")?, model.network());
    let (len, context) = (ids.len(), network.context());
    ensure!(
        len.min(context) >= WINDOW,
        "the text has {len} tokens and the model's context holds {context}, but --perplexity needs {WINDOW} in both"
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
