//! Writes a Llama of a few MiB with random weights, for testing a device when no real model is available.

use anyhow::{Context as _, Result};
use blobmath::{
    io::{GgufWriter, Value},
    *,
};

const LAYERS: usize = 2;
const WIDTH: usize = 256;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("give the path of the GGUF file to write")?;
    let tokens = Vec::from_iter(('!'..='~').map(String::from));
    let mut shapes = vec![("output_norm".into(), vec![WIDTH])];
    shapes.extend(["token_embd", "output"].map(|name| (name.into(), vec![tokens.len(), WIDTH])));
    for layer in 0..LAYERS {
        let parts = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down";
        let shape = |part: &str| vec![WIDTH; if part.ends_with("norm") { 1 } else { 2 }];
        shapes.extend(parts.split(' ').map(|part| (format!("blk.{layer}.{part}"), shape(part))));
    }

    current::seed(0)?;
    let mut tensors: Vec<(String, Blob)> = Vec::new();
    for (name, shape) in shapes {
        let mut values = Blob::zeros(&shape[..], DType::F32)?;
        sample_gaussian(if shape.len() == 1 { 1 } else { 0 }, 0.06, &mut values)?;
        tensors.push((name + ".weight", values));
    }

    let mut file = GgufWriter::new();
    tensors.iter().for_each(|(name, values)| _ = file.blob(name, values));
    for (key, size) in [
        ("block_count", LAYERS),
        ("context_length", 256),
        ("embedding_length", WIDTH),
        ("feed_forward_length", WIDTH),
        ("attention.head_count", 4),
    ] {
        file.metadata(format!("llama.{key}"), Blob::full([], size as u32)?);
    }
    file.metadata("general.architecture", "llama")
        .metadata("llama.attention.layer_norm_rms_epsilon", Blob::full([], 1e-5f32)?)
        .metadata("tokenizer.ggml.model", "gpt2")
        .metadata("tokenizer.ggml.pre", "smollm")
        .metadata("tokenizer.ggml.token_type", Blob::full([tokens.len()], 1)?)
        .metadata("tokenizer.ggml.tokens", Value::Texts(tokens))
        .metadata("tokenizer.ggml.merges", Value::Texts(Vec::new()));
    Ok(file.save(path)?)
}
