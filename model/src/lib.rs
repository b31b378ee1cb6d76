//! A small decoder for Llama, Mistral, Qwen, Gemma 3 and gpt-oss, quantised or not, that runs on [`ferrofuse`]'s public
//! operations alone.
//!
//! ```no_run
//! # #[cfg(feature = "text")] {
//! use ferrofuse::Device;
//! use ferrofuse_model::{Decoder, Model, Sampling, Source};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let tokenizer = source.tokenizer()?;
//! let prompt = tokenizer.encode_chat(&[("user", "What is the capital of France?")])?;
//!
//! let model = Model::load(&Device::cuda(0)?.stream()?, &source, |_, _| ())?;
//! let mut decoder = Decoder::new(&model, &[prompt.len()], 100, Sampling::default())?.run_ahead(true);
//! decoder.prefill(&[prompt])?;
//! let mut text = tokenizer.text_stream(&[]);
//! while let Some(&[token]) = decoder.next_tokens()? {
//!     if source.eos_tokens().contains(&token) {
//!         break;
//!     }
//!     print!("{}", text.push(token)?);
//! }
//! println!("{}", text.finish()?);
//! decoder.check()?;
//! # }
//! # Ok::<(), ferrofuse_model::Error>(())
//! ```
//!
//! # Features
//!
//! All are on by default. `cuda` is `ferrofuse`'s, `hub` downloads models by their ids, and `text` adds the
//! tokenizer and the chat template.

#![warn(missing_docs)]

#[doc(hidden)]
pub mod checkpoint;
mod config;
mod decoder;
mod error;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod source;
#[cfg(feature = "text")]
mod text;
mod weights;

pub use config::Config;
pub use decoder::{Decoder, Sampling};
pub use error::{Error, Result};
pub use source::Source;
#[cfg(feature = "text")]
pub use text::{TextStream, Tokenizer};
#[doc(hidden)]
pub use weights::Inventory;
pub use weights::Model;
