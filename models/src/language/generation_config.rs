//! Reads the decoding options that `transformers` takes from a model's `generation_config.json`.

use std::path::Path;

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::{
    hub,
    settings::{Metadata, Settings},
};

pub struct Decoding {
    /// The end-of-sequence tokens.
    pub ends: Vec<u32>,
    pub repetition_penalty: f32,
}

impl Decoding {
    /// Unless `is_lenient` is set, this rejects any option that affects the choice of tokens and that a request cannot
    /// set. The temperature, top-k, top-p and length always come from the request.
    pub fn of_folder(model: &str, config: &Path, is_lenient: bool) -> Result<Decoding> {
        let path = hub::optional_file(model, "generation_config.json")?;
        // Older models have these options in their `config.json`.
        let (mut file, mut repetition_penalty) =
            (Settings::read(path.as_deref().unwrap_or(config))?, None);
        if !is_lenient {
            require_plain_decoding(&mut file).context(
                "the model asks for an unsupported decoding option: ignore its generation config to run it anyway",
            )?;
            repetition_penalty = file.take("repetition_penalty")?;
        }
        let ends = match file.values.get("eos_token_id").is_some_and(Value::is_array) {
            true => file.required("eos_token_id")?,
            false => Vec::from_iter(file.take("eos_token_id")?),
        };
        Ok(Decoding { ends, repetition_penalty: repetition_penalty.unwrap_or(1.0) })
    }

    pub fn of_gguf(metadata: &Metadata) -> Result<Decoding> {
        let (mut file, mut ends) = (Settings::of_gguf(metadata, "tokenizer.ggml."), Vec::new());
        file.forbid(&["tokenizer.ggml.suppress_tokens"])?;
        if file.take::<String>("tokenizer.ggml.model")?.is_some_and(|it| it == "llama") {
            file.values.entry("tokenizer.ggml.eos_token_id").or_insert(2.into());
        }
        for end in ["eos", "eot", "eom"] {
            ends.extend(file.take::<u32>(&format!("tokenizer.ggml.{end}_token_id"))?);
        }
        Ok(Decoding { ends, repetition_penalty: 1.0 })
    }
}

fn require_plain_decoding(file: &mut Settings) -> Result<()> {
    let off_at_0 = "encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff min_length \
        min_new_tokens min_p no_repeat_ngram_size penalty_alpha";
    let off_at_1 = "encoder_repetition_penalty guidance_scale num_beams typical_p";
    let off_if_absent = "bad_words_ids begin_suppress_tokens constraints dola_layers \
        exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id \
        sequence_bias stop_strings suppress_tokens top_h watermarking_config";
    off_at_0.split(' ').try_for_each(|key| file.only(key, 0))?;
    off_at_1.split(' ').try_for_each(|key| file.only(key, 1))?;
    file.only("token_healing", false)?;
    file.forbid(&Vec::from_iter(off_if_absent.split(' ')))
}
