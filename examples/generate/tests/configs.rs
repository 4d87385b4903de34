//! Each config key and tensor of a model is either honoured or rejected by name. The fixtures come from `configs.py`.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use blobmath::{Blob, DType, io};
use serde_json::{Value, json};
use tempfile::TempDir;

fn command(model: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.args(["--weights=f32", "--temperature=0", "--tokens=24", "--model"]);
    command.arg(model).args(arguments);
    command
}

/// Returns the printed text, or the error message.
fn generate(model: impl AsRef<Path>, arguments: &[&str]) -> Result<String, String> {
    let output = command(model.as_ref(), arguments).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().into();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
fn assert_refused(model: impl AsRef<Path>, name: &str) {
    let refusal = generate(model, &["abc"]).expect_err(name);
    assert!(refusal.contains(name) && !refusal.contains("panicked"), "{name}: {refusal}");
}

/// The tiny model's tensors, plus the tensors that a case of `configs.py` adds.
fn tensors(case: &Value) -> BTreeMap<String, Blob> {
    let [mut all, extras] = ["model", "extras"]
        .map(|it| io::load_safetensors(format!("tests/fixtures/{it}.safetensors")).unwrap());
    let wanted: Vec<String> = serde_json::from_value(case["with"].clone()).unwrap_or_default();
    all.extend(extras.into_iter().filter(|(name, _)| wanted.iter().any(|it| name.ends_with(it))));
    all
}

fn cases() -> impl Iterator<Item = (Value, String)> {
    include_str!("fixtures/configs.jsonl").lines().map(|line| {
        let case: Value = line.parse().unwrap();
        let pieces: Vec<(String, usize)> = serde_json::from_value(case["prompt"].clone()).unwrap();
        (case, pieces.iter().map(|(piece, count)| piece.repeat(*count)).collect())
    })
}

/// Writes the tiny model with the changes that a case of `configs.py` describes, and an extra tensor.
fn folder(case: &Value) -> TempDir {
    let (folder, mut tensors) = (tempfile::tempdir().unwrap(), tensors(case));
    let within = |name| folder.path().join(name);
    let mut config: serde_json::Map<_, _> = include_str!("fixtures/config.json").parse().unwrap();
    config.extend(case["set"].as_object().cloned().unwrap_or_default());
    config.retain(|key, _| case["drop"] != *key);
    tensors.retain(|name, _| case["without"] != *name);
    let extra = case["extra"].as_str();
    tensors.extend(extra.map(|name| (name.into(), Blob::full([2], 2f32).unwrap())));
    fs::write(within("config.json"), Value::from(config).to_string()).unwrap();
    if let Some(generation) = case.get("generation") {
        fs::write(within("generation_config.json"), generation.to_string()).unwrap();
    }
    fs::copy("tests/fixtures/tokenizer.json", within("tokenizer.json")).unwrap();
    io::save_safetensors(within("model.safetensors"), &tensors).unwrap();
    folder
}

#[test]
fn each_config_gives_the_text_and_perplexity_of_transformers() {
    for (case, prompt) in cases() {
        let (folder, name) = (folder(&case), &case["name"]);
        assert_eq!(generate(&folder, &[&prompt]).unwrap(), case["text"], "{name}");
        if let Some(wanted) = case["perplexity"].as_f64() {
            let line = generate(&folder, &[&prompt, "--perplexity"]).unwrap();
            let got: f64 = line.trim_start_matches("perplexity ").parse().unwrap();
            assert!((got / wanted - 1.0).abs() < 1e-4, "{name}: {got} against {wanted}");
        }
    }
}

#[test]
fn a_key_that_is_not_honoured_is_refused_by_name() {
    let keys = json!({
        "model_type": "gemma", "hidden_act": "gelu", "mlp_bias": true,
        "is_causal": false, "sliding_window": 8, "layer_types": ["full_attention"],
        "partial_rotary_factor": 0.5, "quantization_config": {"bits": 4}, "auto_map": {"AutoModel": "a.B"},
        "rms_norm_eps": "1e-5", "tie_word_embeddings": "yes", "num_key_value_heads": 0,
        "rope_scaling": {"type": "linear", "factor": 0}, "rope_parameters": {"full_attention": {"factor": 2}},
        "eos_token_id": "end", "num_beams": 2, "num_hidden_layers": 4_000_000_000u32,
    });
    for (key, value) in keys.as_object().unwrap() {
        assert_refused(folder(&json!({"set": {key: value}})), key);
    }
    assert_refused(folder(&json!({"set": {"rope_scaling": {"rope_type": "yarn"}}})), "yarn");

    let suppressing = folder(&json!({"generation": {"suppress_tokens": [3], "top_k": 5}}));
    assert_refused(&suppressing, "suppress_tokens");
    let plain = generate(folder(&json!({})), &["abc"]).unwrap();
    assert_eq!(generate(&suppressing, &["abc", "--ignore-generation-config"]).unwrap(), plain);
}

#[test]
fn a_tensor_that_is_not_used_is_refused_by_name() {
    for name in ["model.layers.0.self_attn.q_norm.weight", "lm_head.bias", "rope_freqs.weight"] {
        assert_refused(folder(&json!({"extra": name})), name);
    }
    assert_refused(folder(&json!({"set": {"num_hidden_layers": 1}})), "model.layers.1.");
    assert_refused(folder(&json!({"without": "lm_head.weight"})), "lm_head.weight");
    let old = json!({"extra": "model.layers.0.self_attn.rotary_emb.inv_freq"});
    let [old, plain] = [old, json!({})].map(|case| generate(folder(&case), &["abc"]).unwrap());
    assert_eq!(old, plain);
}

#[test]
fn an_unknown_family_is_refused_before_any_other_file_is_looked_for() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("config.json"),
        r#"{"model_type": "gpt2", "auto_map": {"a": "b"}}"#,
    )
    .unwrap();
    assert_refused(&folder, "model_type is \"gpt2\"");
}

#[test]
fn a_qwen_gives_the_same_text_from_a_gguf_file() {
    let names = "model.layers blk,model.embed_tokens token_embd,model.norm output_norm,lm_head output,\
        input_layernorm attn_norm,post_attention_layernorm ffn_norm,self_attn.o_proj attn_output,self_attn. attn_,mlp. ffn_,_proj ";
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("model.gguf");
    for (case, prompt) in cases().filter(|(case, _)| case["name"] == case["set"]["model_type"]) {
        let (tensors, family, mut file) =
            (tensors(&case), case["name"].as_str().unwrap(), io::GgufWriter::new());
        for (name, blob) in &tensors {
            let pairs = names.split(',').filter_map(|it| it.split_once(' '));
            file.blob(pairs.fold(name.clone(), |name, (from, to)| name.replace(from, to)), blob);
        }
        let sizes = json!({
            "block_count": 2, "context_length": 1024, "embedding_length": 16, "feed_forward_length": 8, "attention.head_count": 16,
            "attention.head_count_kv": 8, "attention.key_length": 4, "attention.layer_norm_rms_epsilon": 1e-6,
        });
        for (key, size) in sizes.as_object().unwrap() {
            file.metadata(
                format!("{family}.{key}"),
                Blob::full([], size.as_f64().unwrap()).unwrap(),
            );
        }
        file.metadata("general.architecture", family)
            .metadata("tokenizer.ggml.tokens", io::Value::Texts(vec![String::new(); 16]));
        file.save(path).unwrap();
        assert_eq!(
            generate(path, &[&prompt, "--tokenizer=tests/fixtures/tokenizer.json"]).unwrap(),
            case["text"],
            "{family}"
        );
    }
}

/// Writes a GGUF file of one layer, with one more key or tensor.
fn write_gguf(path: &Path, extra: &str, value: Blob) {
    let ones = |shape: &[usize]| Blob::full(shape, 1f32).unwrap();
    let (vector, matrix) = (ones(&[4]), ones(&[4, 4]));
    let mut file = io::GgufWriter::new();
    file.blob("token_embd.weight", &matrix).blob("output_norm.weight", &vector);
    for part in
        "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down".split(' ')
    {
        let values = if part.ends_with("norm") { &vector } else { &matrix };
        file.blob(format!("blk.0.{part}.weight"), values);
    }
    let sizes = json!({
        "block_count": 1, "context_length": 32, "embedding_length": 4, "feed_forward_length": 4,
        "attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1, "vocab_size": 4,
    });
    for (key, size) in sizes.as_object().unwrap() {
        file.metadata(format!("llama.{key}"), Blob::full([], size.as_f64().unwrap()).unwrap());
    }
    let tokens = io::Value::Texts(["a", "b", "c", "d"].map(String::from).into());
    file.metadata("general.architecture", "llama").metadata("tokenizer.ggml.tokens", tokens);
    file.metadata("tokenizer.ggml.model", "gpt2").metadata("tokenizer.ggml.pre", "gpt-2");
    file.metadata("tokenizer.ggml.merges", io::Value::Texts(Vec::new()));
    file.metadata("tokenizer.ggml.token_type", Blob::full([4], 1).unwrap());
    if extra.starts_with("blk.") {
        file.blob(extra, &value).save(path).unwrap();
    } else {
        file.metadata(extra, value.clone()).save(path).unwrap();
    }
}

#[test]
fn a_gguf_key_or_tensor_that_is_not_honoured_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("model.gguf");
    write_gguf(path, "llama.attention.causal", Blob::full([], true).unwrap());
    assert_eq!(generate(path, &["abc"]).unwrap(), "a".repeat(24));
    let list = Blob::zeros([2], DType::F32).unwrap();
    for (name, value) in [
        ("llama.attention.causal", Blob::full([], false).unwrap()),
        ("llama.attention.head_count_kv", list.clone()),
        ("llama.attention.scale", Blob::full([], 0.5f32).unwrap()),
        ("llama.expert_count", Blob::full([], 8u32).unwrap()),
        ("llama.rope.dimension_count", Blob::full([], 1u32).unwrap()),
        ("llama.rope.scaling.attn_factor", Blob::full([], 2f32).unwrap()),
        ("llama.rope.scaling.factor", Blob::full([], f32::NAN).unwrap()),
        ("tokenizer.ggml.add_eos_token", Blob::full([], true).unwrap()),
        ("tokenizer.ggml.normalizer.lowercase", Blob::full([], true).unwrap()),
        ("tokenizer.ggml.suppress_tokens", list.clone()),
        ("blk.0.attn_q_norm.weight", list.clone()),
        ("blk.0.attn_output.bias", list),
    ] {
        write_gguf(path, name, value);
        assert_refused(path, name);
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (folder, prompt) = (folder(&json!({})), "ab".repeat(256));
    for arguments in [&[&prompt[..]][..], &[&prompt, "--perplexity"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = command(folder.path(), arguments);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert!(status.success(), "{status}");
    }
}
