//! The decoding options that a model's `generation_config.json` gives to `transformers`.

use std::path::Path;

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::{hub, settings::Settings};

/// Returns the tokens that end a text. Unless `is_lenient`, it refuses an option that changes the choice
/// of tokens and that the command line lacks. The command line always sets the temperature, top-k,
/// top-p and length.
pub fn read(model: &str, config: &Path, is_lenient: bool) -> Result<Vec<u32>> {
    let path = hub::optional_file(model, "generation_config.json")?;
    // Older models have these options in their `config.json`.
    let mut file = Settings::read(path.as_deref().unwrap_or(config))?;
    if !is_lenient {
        require_plain_decoding(&mut file)
            .context("its decoding is not supported: --ignore-generation-config runs it anyway")?;
    }
    if file.values.get("eos_token_id").is_some_and(Value::is_array) {
        return file.required("eos_token_id");
    }
    Ok(Vec::from_iter(file.take("eos_token_id")?))
}

fn require_plain_decoding(file: &mut Settings) -> Result<()> {
    let off_at_0 = "encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff min_length \
        min_new_tokens min_p no_repeat_ngram_size penalty_alpha";
    let off_at_1 =
        "encoder_repetition_penalty guidance_scale num_beams repetition_penalty typical_p";
    let off_if_absent = "bad_words_ids begin_suppress_tokens constraints dola_layers \
        exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id \
        sequence_bias stop_strings suppress_tokens top_h watermarking_config";
    off_at_0.split(' ').try_for_each(|key| file.only(key, 0))?;
    off_at_1.split(' ').try_for_each(|key| file.only(key, 1))?;
    file.only("token_healing", false)?;
    file.forbid(&Vec::from_iter(off_if_absent.split(' ')))
}
