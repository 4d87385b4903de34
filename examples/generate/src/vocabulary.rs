//! The tokenizer that the metadata of a GGUF file describes.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use blobmath::{DType, io};
use serde_json::{Value, from_value, json};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer,
    models::bpe::{BPE, Merges, Vocab},
    processors::template::TemplateProcessing,
};

use crate::config::{Metadata, gguf_settings, texts};

/// How Llama 3 cuts a text into words.
const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Types of tokens.
const UNKNOWN: f32 = 2.0;
const CONTROL: f32 = 3.0;
const USERS: f32 = 4.0;

pub fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    require_known_keys(metadata).context("give its tokenizer.json with --tokenizer")?;
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let [model, cutting] =
        ["model", "pre"].map(|key| get(key).and_then(io::Value::text).unwrap_or("default"));
    let is_set = |key: &str, default: bool| {
        get(key).and_then(io::Value::number).map_or(default, |it| it != 0.0)
    };
    let tokens = texts(metadata, "tokenizer.ggml.tokens")?;
    let for_each_token = |key: &str| match get(key) {
        Some(io::Value::Numbers(it)) if it.len() == tokens.len() => {
            Ok(it.cast(DType::F32).eval()?.to_vec::<f32>()?)
        }
        _ => bail!("its tokenizer.ggml.{key} must have a number for each token"),
    };
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();

    let is_llama_3 = ["llama3", "llama-v3", "llama-bpe"].contains(&cutting);
    let mut tokenizer = match model {
        "gpt2" => of_bytes(
            vocabulary,
            texts(metadata, "tokenizer.ggml.merges")?,
            if is_llama_3 { "llama3" } else { cutting },
        ),
        "llama" => of_pieces(
            vocabulary,
            tokens,
            &for_each_token("scores")?,
            is_set("add_space_prefix", true),
        ),
        other => bail!(
            "its tokenizer is {other:?}, but must be gpt2 or llama: give another with --tokenizer"
        ),
    }?;
    let whole = tokens
        .iter()
        .zip(for_each_token("token_type")?)
        .filter(|(_, kind)| [UNKNOWN, CONTROL, USERS].contains(kind));
    let whole = whole.map(|(token, kind)| AddedToken::from(token, kind != USERS).normalized(false));
    tokenizer.add_tokens(whole).map_err(|error| anyhow!(error))?;
    if is_set("add_bos_token", model == "llama" || is_llama_3) {
        let id = get("bos_token_id").and_then(io::Value::number);
        let id = id.or((model == "llama").then_some(1.0)).context("it has no bos_token_id")?;
        let mut template = TemplateProcessing::builder();
        template
            .try_single("start $A")
            .map_err(|error| anyhow!(error))?
            .special_tokens(vec![("start", id as u32)]);
        tokenizer.with_post_processor(Some(template.build()?));
    }
    Ok(tokenizer)
}

/// Refuses the keys that would make llama.cpp split a text differently from [`tokenizer`].
fn require_known_keys(metadata: &Metadata) -> Result<()> {
    let mut keys = gguf_settings(metadata, "tokenizer.ggml.");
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

/// Merges of bytes, within the words that `cutting` names a rule for.
fn of_bytes(vocabulary: Vocab, merges: &[String], cutting: &str) -> Result<Tokenizer> {
    let bytes = |cuts: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts});
    let steps = match cutting {
        "gpt-2" => vec![bytes(true)],
        "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        "llama3" => vec![
            json!({"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ],
        other => bail!(
            "it cuts words as {other:?}, which is not known here: give its tokenizer.json with --tokenizer"
        ),
    };
    let pair =
        |merge: &String| merge.split_once(' ').map(|(left, right)| (left.into(), right.into()));
    let merges =
        merges.iter().map(pair).collect::<Option<Merges>>().context("a merge is no pair")?;
    let model = BPE::builder()
        .vocab_and_merges(vocabulary, merges)
        .ignore_merges(cutting == "llama3")
        .build();
    let mut tokenizer = Tokenizer::new(model.map_err(|error| anyhow!(error))?);
    tokenizer.with_pre_tokenizer(Some(from_value::<PreTokenizerWrapper>(
        json!({"type": "Sequence", "pretokenizers": steps}),
    )?));
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(bytes(false))?));
    Ok(tokenizer)
}

/// SentencePiece merges the neighbours that make the piece of the highest score.
fn of_pieces(
    vocabulary: Vocab,
    tokens: &[String],
    scores: &[f32],
    adds_space: bool,
) -> Result<Tokenizer> {
    const LONGEST: usize = 1024;
    ensure!(
        tokens.iter().all(|token| token.len() <= LONGEST),
        "a token has more than {LONGEST} bytes"
    );
    let mut ranked = Vec::from_iter(tokens.iter().zip(scores));
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let cuts = ranked
        .iter()
        .flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let known = cuts
        .filter(|&(left, right)| vocabulary.contains_key(left) && vocabulary.contains_key(right));
    let merges = known.map(|(left, right)| (left.into(), right.into())).collect();
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).build();

    let replacing = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prefix = adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let inwards: Vec<Value> = prefix.into_iter().chain([replacing(" ", "▁")]).collect();
    let outwards = [replacing("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    let mut tokenizer = Tokenizer::new(model.map_err(|error| anyhow!(error))?);
    let normalizer =
        from_value::<NormalizerWrapper>(json!({"type": "Sequence", "normalizers": inwards}))?;
    tokenizer.with_normalizer(Some(normalizer)).map_err(|error| anyhow!(error))?;
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(
        json!({"type": "Sequence", "decoders": outwards}),
    )?));
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use blobmath::Blob;

    use super::*;
    use crate::spelling::Spelling;

    #[test]
    fn pieces_merge_by_their_scores_and_fall_back_to_bytes() -> Result<()> {
        let tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"].map(String::from);
        let values = [
            ("model", "llama".into()),
            ("tokens", io::Value::Texts(tokens.into())),
            ("scores", Blob::from_vec([8], vec![0, 0, 0, 0, 0, 0, -2, -1])?.into()),
            ("token_type", Blob::from_vec([8], vec![3, 6, 6, 1, 1, 1, 1, 1])?.into()),
            ("bos_token_id", Blob::full([], 0u32)?.into()),
        ];
        let tokenizer =
            tokenizer(&values.map(|(key, it)| (format!("tokenizer.ggml.{key}"), it)).into())?;
        let ids = tokenizer.encode_fast("ab aé", true).unwrap().get_ids().to_vec();
        assert_eq!(ids, [0, 3, 7, 6, 1, 2]);
        // A stray byte, and an id that only the model has, do not end the text.
        let mut spelling = Spelling::new(&tokenizer, 10);
        let texts = ids.into_iter().chain([1, 4, 9]).map(|id| spelling.next(id).unwrap());
        assert!(texts.eq(["", " ", "ab", " a", "", "é", "", "\u{fffd}a", ""]));
        Ok(())
    }
}
