//! Between text and tokens: the tokenizer, chat templates, and the decoding of a stream of tokens.
//!
//! Memory that stays here is taken from the weights, so a [`Tokenizer`] is compact and can be
//! dropped once the prompt is encoded. The [`Vocabulary`] that remains is enough to print tokens.

#![allow(missing_docs)]

mod bpe;
mod chat;
mod config;
mod error;
mod harmony;
mod memory;
mod source;
mod strings;
mod template_limits;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod vocabulary;

pub use chat::Message;
pub use error::TextError;
pub use memory::tokenizer_memory;
pub use source::has_tokenizer;
pub use tokenizer::Tokenizer;
pub use vocabulary::{Decoder, Vocabulary};
