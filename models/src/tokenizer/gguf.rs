//! Builds a tokenizer from the metadata of a GGUF file.

use std::collections::HashSet;

use anyhow::{Context as _, Error, Result, bail, ensure};
use blobmath::{DType, io};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::settings::{Metadata, Settings, texts};

/// Llama 3's pre-tokenizer pattern, which splits a text into words. Qwen's differs only in taking digits one at a time.
const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Token types, as `tokenizer.ggml.token_type` numbers them.
const UNKNOWN: f32 = 2.0;
const CONTROL: f32 = 3.0;
const USERS: f32 = 4.0;

type Merges<'a> = Vec<(&'a str, &'a str)>;

/// A `tokenizer.json`. Its large parts are borrowed, since a tree of JSON values would take ten times their size.
#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    steps: Map<String, Value>,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    options: Map<String, Value>,
    #[serde(serialize_with = "with_ids")]
    vocab: &'a [String],
    merges: Merges<'a>,
}

fn with_ids<S: Serializer>(tokens: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0u32..))
}

pub fn tokenizer(metadata: &Metadata) -> Result<tokenizers::Tokenizer> {
    require_known_keys(metadata).context("give its tokenizer.json instead")?;
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let [model, pre_name] =
        ["model", "pre"].map(|key| get(key).and_then(io::Value::text).unwrap_or("default"));
    let is_set = |key: &str, default: bool| {
        get(key).and_then(io::Value::number).map_or(default, |it| it != 0.0)
    };
    let tokens = texts(metadata, "tokenizer.ggml.tokens")?;
    let for_each_token = |key: &str| match get(key) {
        Some(io::Value::Numbers(it)) if it.len() == tokens.len() => {
            Ok(it.cast(DType::F32).to_vec::<f32>()?)
        }
        _ => bail!("its tokenizer.ggml.{key} must have a number for each token"),
    };

    let is_llama_3 = ["llama3", "llama-v3", "llama-bpe"].contains(&pre_name);
    let (mut steps, merges) = match model {
        "gpt2" => of_bytes(
            texts(metadata, "tokenizer.ggml.merges")?,
            if is_llama_3 { "llama3" } else { pre_name },
        ),
        "llama" => of_pieces(tokens, &for_each_token("scores")?, is_set("add_space_prefix", true)),
        other => bail!(
            "its tokenizer is {other:?}, but must be gpt2 or llama: give its tokenizer.json instead"
        ),
    }?;
    let whole = tokens
        .iter()
        .zip(for_each_token("token_type")?)
        .enumerate()
        .filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USERS].contains(kind));
    steps["added_tokens"] = Value::from_iter(whole.map(|(id, (token, kind))| {
        json!({"id": id, "content": token, "special": kind != USERS, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    }));
    if is_set("add_bos_token", model == "llama" || is_llama_3) {
        let id = get("bos_token_id").and_then(io::Value::number);
        let id = id.or((model == "llama").then_some(1.0)).context("it has no bos_token_id")? as u32;
        let [start, first, second] =
            [("SpecialToken", "start"), ("Sequence", "A"), ("Sequence", "B")]
                .map(|(kind, id)| json!({kind: {"id": id, "type_id": 0}}));
        steps["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"start": {"id": "start", "ids": [id], "tokens": ["start"]}},
        });
    }
    let mut steps: Map<_, _> = tokenizers::canonicalize_str(&steps.to_string())?.parse()?;
    let options = serde_json::from_value(steps.remove("model").unwrap_or_default())?;
    let file =
        serde_json::to_string(&File { steps, model: Model { options, vocab: tokens, merges } })?;
    tokenizers::from_json(&file).map_err(Error::from_boxed)
}

/// Rejects the keys that would make llama.cpp split a text differently from [`tokenizer`].
fn require_known_keys(metadata: &Metadata) -> Result<()> {
    let mut keys = Settings::of_gguf(metadata, "tokenizer.ggml.");
    keys.values.retain(|key, _| !key.ends_with("_token_id"));
    for flag in ["add_eos_token", "add_sep_token", "remove_extra_whitespaces"] {
        keys.only(&format!("tokenizer.ggml.{flag}"), 0)?;
    }
    let known =
        "model pre tokens token_type token_type_count scores merges add_bos_token add_space_prefix";
    for key in known.split(' ') {
        keys.values.remove(&format!("tokenizer.ggml.{key}"));
    }
    keys.finish(&[])
}

/// Byte-level BPE, with the pre-tokenizer that `pre_name` names.
fn of_bytes<'a>(merges: &'a [String], pre_name: &str) -> Result<(Value, Merges<'a>)> {
    let bytes = |cuts: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts});
    let split = |words: &str| json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let cuts = match pre_name {
        "gpt-2" => vec![bytes(true)],
        "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        "llama3" => vec![split(WORDS), bytes(false)],
        "qwen2" | "deepseek-r1-qwen" => vec![split(&WORDS.replace("{1,3}", "")), bytes(false)],
        other => bail!(
            "its pre-tokenizer is {other:?}, which is not supported: give its tokenizer.json instead"
        ),
    };
    let steps = json!({
        "model": {"type": "BPE", "ignore_merges": pre_name == "llama3"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
        "decoder": bytes(false),
    });
    let merges = merges.iter().map(|merge| merge.split_once(' ')).collect::<Option<_>>();
    Ok((steps, merges.context("an entry of tokenizer.ggml.merges is not a pair")?))
}

/// SentencePiece as BPE: neighbours are merged in the order of the merged piece's score, highest first.
fn of_pieces<'a>(
    tokens: &'a [String],
    scores: &[f32],
    adds_space: bool,
) -> Result<(Value, Merges<'a>)> {
    const LONGEST: usize = 1024;
    ensure!(
        tokens.iter().all(|token| token.len() <= LONGEST),
        "a token has more than {LONGEST} bytes"
    );
    let known: HashSet<&str> = tokens.iter().map(String::as_str).collect();
    let mut ranked = Vec::from_iter(tokens.iter().zip(0usize..));
    ranked.sort_by(|&(_, a), &(_, b)| f32::total_cmp(&scores[b], &scores[a]));
    let cuts = ranked
        .iter()
        .flat_map(|&(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges =
        cuts.filter(|(left, right)| known.contains(left) && known.contains(right)).collect();

    let replacing = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prefix = adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let strip = adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    let outwards = [replacing("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    let steps = json!({
        "model": {"type": "BPE", "byte_fallback": true},
        "normalizer": {"type": "Sequence", "normalizers": Value::from_iter(prefix.into_iter().chain([replacing(" ", "▁")]))},
        "decoder": {"type": "Sequence", "decoders": Value::from_iter(outwards.into_iter().chain(strip))},
    });
    Ok((steps, merges))
}
