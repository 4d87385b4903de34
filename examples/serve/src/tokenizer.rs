//! A model's tokenizer, set up as `transformers` and sentence-transformers set it up.

use anyhow::{Context as _, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokenizers::{TruncationDirection, TruncationParams};

use crate::{
    modules::Entry,
    settings::{Settings, read_json},
};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// `max_length` and `lowers_case` come from the Transformer module, and `positions` from the encoder.
    pub fn load(
        entry: &Entry,
        max_length: Option<usize>,
        positions: usize,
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
        apply_class(&mut config, &mut json)?;
        if lowers_case {
            let steps = [json!({"type": "Lowercase"}), json["normalizer"].take()];
            let steps = Vec::from_iter(steps.into_iter().filter(|step| !step.is_null()));
            json["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
        }
        let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
        let mut tokenizer: tokenizers::Tokenizer = json.to_string().parse().map_err(unreadable)?;
        tokenizer.set_encode_special_tokens(config.take("split_special_tokens")? == Some(true));

        // A tokenizer without a limit has a `model_max_length` of 1e30.
        let own_length: Option<f64> = config.take("model_max_length")?.or(config.take("max_len")?);
        let max_length = max_length.or(own_length.map(|length| length as usize));
        let max_length = max_length.unwrap_or(positions).min(positions);
        let direction = match config.take::<String>("truncation_side")?.as_deref() {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(_) => return Err(config.error("truncation_side", "must be left or right")),
            None => tokenizer.get_truncation().map(|it| it.direction).unwrap_or_default(),
        };
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        ensure!(
            max_length > tokenizer.encode_fast("", true).map_err(unreadable)?.len(),
            "the model takes {max_length} tokens, which leaves none for a text"
        );
        let truncation = TruncationParams { max_length, direction, ..Default::default() };
        tokenizer.with_truncation(Some(truncation)).map_err(unreadable)?;
        Ok(Tokenizer(tokenizer))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true).map_err(|error| anyhow!(error))?.get_ids().into())
    }

    /// Counts the tokens of a prompt with the special token before it, but not the one after it.
    pub fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let ids = self.encode(prompt)?;
        let last = ids.last().and_then(|&id| self.0.id_to_token(id));
        let is_closed = last.is_some_and(|it| self.0.get_added_vocabulary().is_special_token(&it));
        Ok(ids.len() - usize::from(is_closed))
    }
}

/// A tokenizer class of `transformers` keeps the vocabulary of `tokenizer.json`, but builds its
/// other steps from `tokenizer_config.json`. This makes the same changes to the file's `json`.
fn apply_class(config: &mut Settings, json: &mut Value) -> Result<()> {
    let class: String = config.take("tokenizer_class")?.unwrap_or("BertTokenizer".into());
    let mut token = |key: &str, default: &str| {
        anyhow::Ok(config.take(key)?.as_ref().and_then(content).unwrap_or(default).to_owned())
    };
    let enclosing = match class.trim_end_matches("Fast") {
        "PreTrainedTokenizer" | "TokenizersBackend" => return Ok(()),
        "BertTokenizer" if json["model"]["vocab"].is_object() => {
            let enclosing = [token("cls_token", "[CLS]")?, token("sep_token", "[SEP]")?];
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

/// Refuses a config that would make `transformers` add a token to those of `tokenizer.json`.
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
