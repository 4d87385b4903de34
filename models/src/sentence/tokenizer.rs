//! A model's tokenizer, configured in the same way as by `transformers` and sentence-transformers.

use anyhow::{Context as _, Error, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokenizers::{EncodeOptions, TruncationDirection, TruncationParams};

use super::Entry;
use crate::{
    Bert,
    settings::{Settings, read_json},
};

/// A safety margin for tokenising only part of a text. The cut changes the tokens of the last word, and WordPiece
/// splits a word into at most 100 tokens.
const SPARE_TOKENS: usize = 128;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    options: EncodeOptions,
    truncation: TruncationParams,
}

impl Tokenizer {
    /// `max_length` and `lowers_case` come from the Transformer module.
    pub fn load(
        entry: &Entry,
        max_length: Option<usize>,
        bert: &Bert,
        lowers_case: bool,
    ) -> Result<Tokenizer> {
        let mut config = Settings::read_optional(entry.optional_file("tokenizer_config.json")?)?;
        config.forbid(&["auto_map", "fast_tokenizer_files"])?;
        if !config.values.contains_key("added_tokens_decoder") {
            let older = Settings::read_optional(entry.optional_file("special_tokens_map.json")?)?;
            config.values.extend(older.values);
        }
        let path = entry.file("tokenizer.json")?;
        let mut json = Value::Object(read_json(&path)?);
        require_added_tokens(&config, &json)?;
        apply_class(&mut config, bert.tokenizer_class(), &mut json)?;
        if lowers_case {
            let steps = [json!({"type": "Lowercase"}), json["normalizer"].take()];
            let steps = Vec::from_iter(steps.into_iter().filter(|step| !step.is_null()));
            json["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
        }
        let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
        let inner = tokenizers::from_str(&json.to_string()).map_err(unreadable)?;
        let splits = config.take("split_special_tokens")? == Some(true);
        let options = EncodeOptions::default().without_padding().with_encode_special_tokens(splits);

        // A tokenizer without a limit has a `model_max_length` of 1e30.
        let own_length: Option<f64> = config.take("model_max_length")?.or(config.take("max_len")?);
        let max_length = max_length.or(own_length.map(|length| length as usize));
        let max_length = max_length.unwrap_or(usize::MAX).min(bert.max_tokens());
        let direction = match config.take::<String>("truncation_side")?.as_deref() {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(_) => return Err(config.error("truncation_side", "must be left or right")),
            None => inner.get_truncation().map(|it| it.direction).unwrap_or_default(),
        };
        let tokenizer = Tokenizer {
            inner,
            options,
            truncation: TruncationParams::new(max_length).with_direction(direction),
        };
        ensure!(
            max_length > tokenizer.ids("", false)?.len(),
            "the model's maximum length is {max_length} tokens, which leaves none for a text"
        );
        Ok(tokenizer)
    }

    /// The token ids of a text, truncated to the model's maximum length. A long text is tokenised only a little past
    /// that length.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let enough = self.truncation.max_length + SPARE_TOKENS;
        let mut bytes = 8 * enough;
        while bytes < text.len() {
            let part = match self.truncation.direction {
                TruncationDirection::Right => &text[..text.floor_char_boundary(bytes)],
                // Tokens depend on where their word starts.
                TruncationDirection::Left => text[text.floor_char_boundary(text.len() - bytes)..]
                    .trim_start_matches(|it| it != ' '),
            };
            if self.ids(part, false)?.len() >= enough {
                return self.ids(part, true);
            }
            bytes *= 4;
        }
        self.ids(text, true)
    }

    fn ids(&self, text: &str, truncates: bool) -> Result<Vec<u32>> {
        let options = match truncates {
            true => self.options.clone().with_truncation(self.truncation.clone()),
            false => self.options.clone().without_truncation(),
        };
        Ok(self.inner.encode(text, &options).wait().map_err(Error::from_boxed)?[0].ids().into())
    }

    /// Counts the tokens of a prompt, including the special token before it but not the special token after it.
    pub fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let ids = self.encode(prompt)?;
        let mut added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_closed = added.any(|(id, token)| token.special && ids.last() == Some(&id));
        Ok(ids.len() - usize::from(is_closed))
    }
}

/// A tokenizer class of `transformers` keeps the vocabulary of `tokenizer.json`, but builds its
/// other steps from `tokenizer_config.json`. This makes the same changes to the file's `json`.
fn apply_class(config: &mut Settings, default_class: &str, json: &mut Value) -> Result<()> {
    let class: String = config.take("tokenizer_class")?.unwrap_or(default_class.into());
    let mut token = |key: &str, default: &str| {
        anyhow::Ok(config.take(key)?.as_ref().and_then(content).unwrap_or(default).to_owned())
    };
    let enclosing = match class.trim_end_matches("Fast") {
        "PreTrainedTokenizer" | "TokenizersBackend" => return Ok(()),
        name @ ("BertTokenizer" | "MPNetTokenizer") if json["model"]["vocab"].is_object() => {
            let [first, last] =
                if name == "BertTokenizer" { ["[CLS]", "[SEP]"] } else { ["<s>", "</s>"] };
            let enclosing = [token("cls_token", first)?, token("sep_token", last)?];
            json["model"] = json!({
                "type": "WordPiece",
                "vocab": json["model"]["vocab"].take(),
                "unk_token": token("unk_token", "[UNK]")?,
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            });
            json["normalizer"] = json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": config.take("tokenize_chinese_chars")?.unwrap_or(true),
                "strip_accents": config.take::<bool>("strip_accents")?,
                "lowercase": config.take("do_lower_case")?.unwrap_or(true),
            });
            json["pre_tokenizer"] = json!({"type": "BertPreTokenizer"});
            enclosing
        }
        "RobertaTokenizer" if json["model"]["merges"].is_array() => {
            let enclosing = [token("cls_token", "<s>")?, token("sep_token", "</s>")?];
            let (vocabulary, merges) =
                (json["model"]["vocab"].take(), json["model"]["merges"].take());
            json["model"] = json!({"type": "BPE", "vocab": vocabulary, "merges": merges});
            let adds_space = config.take("add_prefix_space")?.unwrap_or(false);
            json["normalizer"] = Value::Null;
            json["pre_tokenizer"] = json!({"type": "ByteLevel", "add_prefix_space": adds_space});
            enclosing
        }
        "XLMRobertaTokenizer" if json["model"]["vocab"].is_array() => {
            let enclosing = [token("bos_token", "<s>")?, token("eos_token", "</s>")?];
            let old = json["normalizer"].take();
            let mut steps = old["normalizers"].as_array().into_iter().flatten().chain([&old]);
            json["normalizer"] = steps.find(|step| step["type"] == "Precompiled").cloned().into();
            let scheme =
                if config.take("add_prefix_space")?.unwrap_or(true) { "always" } else { "never" };
            let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme});
            json["pre_tokenizer"] =
                json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]});
            enclosing
        }
        _ => {
            let fault = format!("is {class:?}, which is not supported with this tokenizer.json");
            return Err(config.error("tokenizer_class", fault));
        }
    };
    let [first, last] = enclosing.map(|token| {
        let id = added_id(json, &token).with_context(|| format!("tokenizer.json lacks {token:?}"));
        id.map(|id| json!([token, id]))
    });
    json["post_processor"] = json!({"type": "BertProcessing", "cls": first?, "sep": last?});
    Ok(())
}

/// Rejects a config that would make `transformers` add a token that `tokenizer.json` does not have.
fn require_added_tokens(config: &Settings, json: &Value) -> Result<()> {
    for (key, value) in &config.values {
        let is_list = key == "added_tokens_decoder" || key.ends_with("_special_tokens");
        let tokens = match value {
            _ if key.ends_with("_token") => vec![value],
            Value::Array(tokens) if is_list => tokens.iter().collect(),
            Value::Object(tokens) if is_list => tokens.values().collect(),
            _ => continue,
        };
        let mut tokens = tokens.into_iter().filter_map(content);
        if let Some(token) = tokens.find(|token| added_id(json, token).is_none()) {
            let fault = format!("has {token:?}, which the added_tokens of tokenizer.json lack");
            return Err(config.error(key, fault));
        }
    }
    Ok(())
}

/// A config gives a token as a string, or as an object with options.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added_id(json: &Value, token: &str) -> Option<u64> {
    json["added_tokens"].as_array()?.iter().find(|added| added["content"] == token)?["id"].as_u64()
}
