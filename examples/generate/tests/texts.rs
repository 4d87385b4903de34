//! Runs the program as its users do. The tests download the model.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use blobmath::{
    Blob, DType, Encoding, Quantized,
    io::{Archive, GgufWriter, Value},
};
use blobmath_models::hub;

const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PROMPT: &str = "Ein naïver Café in 1999:\n";
const GREEDY: [&str; 2] = ["--temperature=0", "--tokens=24"];

/// The text that `transformers` generates from the prompt in `f32`.
const BY_TRANSFORMERS: &str = "\n\"The first time I saw the city of Paris, I was struck by the sheer scale of its beauty. The\n";

static MODEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    let [path, ..] = files.map(|file| hub::file(NAME, file).unwrap());
    hub::optional_file(NAME, "generation_config.json").unwrap();
    path.parent().unwrap().into()
});

fn generate(model: &Path, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    let output = command.arg("--model").arg(model).args(arguments).output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() { Ok(text) } else { Err(errors) }
}

#[test]
fn greedy_tokens_are_those_of_transformers_however_the_prompt_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prompt.txt");
    fs::write(&path, format!("\u{feff}{}", PROMPT.replace('\n', "\r\n"))).unwrap();
    for prompt in [PROMPT, &format!("--file={}", path.display())] {
        let text = generate(&MODEL, &[prompt, "--weights=f32", GREEDY[0], GREEDY[1]]);
        assert_eq!(text.unwrap(), BY_TRANSFORMERS);
    }
}

/// Writes the model as GGUF with a short context, with tensor names and row order as in llama.cpp's converter.
fn write_gguf(path: &Path) -> blobmath::Result<()> {
    let archive = Archive::open(MODEL.join("model.safetensors"))?;
    let parts = "input_layernorm attn_norm,self_attn.q_proj attn_q,self_attn.k_proj attn_k,\
        self_attn.v_proj attn_v,self_attn.o_proj attn_output,post_attention_layernorm ffn_norm,\
        mlp.gate_proj ffn_gate,mlp.up_proj ffn_up,mlp.down_proj ffn_down";
    let of_layers = (0..30).flat_map(|at| {
        let parts = parts.split(',').filter_map(|it| it.split_once(' '));
        parts.map(move |(from, to)| [format!("layers.{at}.{from}"), format!("blk.{at}.{to}")])
    });
    let ends = [["embed_tokens", "token_embd"], ["norm", "output_norm"]];
    let (mut vectors, mut matrices) = (Vec::new(), Vec::new());
    for [from, to] in of_layers.chain(ends.map(|it| it.map(String::from))) {
        let (mut blob, name) = (archive.load(&format!("model.{from}.weight"))?, to + ".weight");
        if from.ends_with("q_proj") || from.ends_with("k_proj") {
            let halves = blob.expr().reshape([blob.shape()[0] / 64, 2, 32, 576]);
            blob = halves.swap_axes(1, 2).reshape(blob.shape()).eval()?;
        }
        match blob.shape().len() {
            1 => vectors.push((name, blob.cast(DType::F32).eval()?)),
            _ => matrices.push((name, Quantized::new(&blob, Encoding::BF16)?)),
        }
    }

    let mut file = GgufWriter::new();
    vectors.iter().for_each(|(name, it)| _ = file.blob(name, it.view()));
    matrices.iter().for_each(|(name, it)| _ = file.quantized(name, it));
    for (key, size) in [
        ("block_count", 30u32),
        ("context_length", 40),
        ("embedding_length", 576),
        ("feed_forward_length", 1536),
        ("attention.head_count", 9),
        ("attention.head_count_kv", 3),
    ] {
        file.metadata(format!("llama.{key}"), Blob::full([], size)?);
    }
    let json = fs::read_to_string(MODEL.join("tokenizer.json")).unwrap();
    let json = &json.parse::<serde_json::Value>().unwrap()["model"];
    let mut tokens = Vec::from_iter(json["vocab"].as_object().unwrap().keys().cloned());
    tokens.sort_by_cached_key(|token| json["vocab"][token].as_u64());
    let merges = serde_json::from_value(json["merges"].clone()).unwrap();
    file.metadata("general.architecture", "llama")
        .metadata("llama.attention.layer_norm_rms_epsilon", Blob::full([], 1e-5f32)?)
        .metadata("llama.rope.freq_base", Blob::full([], 1e5f32)?)
        .metadata("tokenizer.ggml.model", "gpt2")
        .metadata("tokenizer.ggml.pre", "smollm")
        .metadata("tokenizer.ggml.token_type", Blob::full([tokens.len()], 1)?)
        .metadata("tokenizer.ggml.tokens", Value::Texts(tokens))
        .metadata("tokenizer.ggml.merges", Value::Texts(merges))
        .save(path)
}

#[test]
fn a_gguf_file_gives_the_same_text_and_holds_to_its_context() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("model.gguf");
    write_gguf(path).unwrap();
    let text = generate(path, &[PROMPT, "--weights=f32", GREEDY[0], GREEDY[1]]);
    assert_eq!(text.unwrap(), BY_TRANSFORMERS);
    // Each digit is a token.
    let [two, three, many] = ["--tokens=2", "--tokens=3", "--tokens=99"]
        .map(|most| generate(path, &[&"1".repeat(38), GREEDY[0], most]).unwrap());
    assert!(two != three && three == many, "{two:?}, {three:?}, {many:?}");
    let refusal = generate(path, &[&"1".repeat(41)]).unwrap_err();
    assert!(refusal.contains("41 tokens, but the model's context holds 40"), "{refusal}");
    fs::File::options().write(true).open(path).unwrap().set_len(100 << 20).unwrap();
    assert!(generate(path, &[PROMPT]).unwrap_err().contains("cut short"));
}

#[test]
fn a_seed_gives_one_text_at_any_thread_count() {
    let text = |seed: &str, threads: &str| {
        let options = ["--weights=q4k", "--tokens=16", "--seed", seed, "--threads", threads];
        generate(&MODEL, &[&["Once upon a time"], &options[..]].concat()).unwrap()
    };
    let first = text("1", "1");
    assert_eq!(first, text("1", "3"));
    assert_ne!(first, text("2", "1"));
}

#[test]
fn what_cannot_be_done_is_named() {
    for (arguments, cause) in [
        (&[""][..], "the prompt is empty"),
        (&["a", "--top-p=2"], "top_p is 2"),
        (&["a", "--temperature=NaN"], "temperature is NaN"),
        (&["a", "--perplexity"], "needs 512"),
        (&["a", "--weights=q3k"], "must be f32"),
    ] {
        let refusal = generate(&MODEL, arguments).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let empty = tempfile::tempdir().unwrap();
    assert!(generate(empty.path(), &["a"]).unwrap_err().contains("config.json"));
}

#[test]
fn a_question_needs_a_chat_and_a_chat_remembers_its_turns() {
    let run = |arguments: &[&str], input: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
        command
            .args(arguments)
            .args(GREEDY)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = command.arg("--model").arg(&*MODEL).spawn().unwrap();
        process.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = process.wait_with_output().unwrap();
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap())
    };
    let question = "What is the capital of France?";
    let [text, errors] = run(&[question], "");
    assert!(text == "\n" && errors.contains("try --chat"), "{text:?} {errors}");
    let [text, _] = run(&["--chat", question], "\r\nAnd of Italy?\r\n");
    assert!(
        matches!(text.lines().collect::<Vec<_>>()[..], [first, second] if first.contains("Paris") && second.contains("Rome")),
        "{text}"
    );
}
