//! Pretrained models for [`blobmath`], loaded from the Hugging Face Hub or from a local folder.
//!
//! | type | runs |
//! |---|---|
//! | [`LanguageModel`] | Llama, Mistral, Qwen2 and Qwen3, from safetensors or GGUF; a [`Generator`] answers many requests at once |
//! | [`SentenceTransformer`] | text embeddings with BERT, RoBERTa and MPNet |
//! | [`ResNet`] | image classification |
//!
//! ```no_run
//! use blobmath_models::{LanguageModel, Message};
//!
//! let model = LanguageModel::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let request = model.chat(&[Message::user("What is the capital of France?")])?;
//! println!("{}", model.generate(request)?);
//! # anyhow::Ok(())
//! ```
//!
//! Models compute on the calling thread's [`Context`](blobmath::Context), and any number of threads may share one
//! model. If a model's files contain an unsupported option or tensor, loading fails with an error that names it.

mod bert;
pub mod hub;
mod language;
mod llama;
mod resnet;
mod sentence;
mod settings;
mod tokenizer;

pub use bert::Bert;
pub use language::{
    Event, Finish, Generator, LanguageModel, LoadOptions, Message, Refusal, Request, Role,
    Sampling, weight_format,
};
pub use llama::Llama;
pub use resnet::ResNet;
pub use sentence::SentenceTransformer;
pub use tokenizer::Tokenizer;

/// The manual's code compiles as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/pretrained.md")]
mod manual {}
