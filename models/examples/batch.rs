//! Times the decoding of many texts at once. `benches/peers/language` runs it beside llama.cpp.

use std::{fs, path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use blobmath::{Context, Device, Precision};
use blobmath_models::{Generator, LanguageModel, Request};
use clap::Parser;

/// Cuts a text into prompts, reads them, and then times their greedy continuation in one batch.
#[derive(Parser)]
struct Options {
    /// A model on the hub, its folder or its GGUF file
    #[arg(long)]
    model: String,
    /// The text
    #[arg(long)]
    file: PathBuf,
    /// The number of prompts
    #[arg(long)]
    chats: usize,
    /// The tokens of each prompt
    #[arg(long, default_value_t = 128)]
    prompt_tokens: usize,
    /// The tokens to add to each
    #[arg(long, default_value_t = 65)]
    tokens: usize,
    /// The most threads
    #[arg(long)]
    threads: usize,
}

fn main() -> Result<()> {
    let Options { model, file, chats, prompt_tokens, tokens, threads } = Options::parse();
    Context::builder(Device::cpu()).threads(threads).precision(Precision::Bf16).build()?.pin()?;
    let model = LanguageModel::open(&model)?;
    let ids = model.tokenizer().encode(&fs::read_to_string(file)?)?;
    ensure!(prompt_tokens > 0 && ids.len() / prompt_tokens >= chats, "the text is too short");

    let mut generator = Generator::new(&model, chats * (prompt_tokens + tokens + 16), None)?;
    for prompt in ids.chunks(prompt_tokens).take(chats) {
        let mut request = Request::new(prompt.into());
        (request.ignores_end, request.speculates) = (true, false);
        generator.add(request, ())?;
    }
    // The prompts share each step evenly, so they end together.
    while generator.step()?.len() < chats {}
    let (start, mut decoded) = (Instant::now(), 0);
    for _ in 1..tokens {
        decoded += generator.step()?.len();
    }
    println!(
        "decode {decoded} tokens, {:.2} tokens/s",
        decoded as f64 / start.elapsed().as_secs_f64()
    );
    Ok(())
}
