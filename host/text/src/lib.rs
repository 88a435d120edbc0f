//! Between text and tokens: the BPE tokenizer, Jinja chat templates, streaming detokenization and
//! constrained decoding.
//!
//! Memory that stays here is taken from the weights, so a [`Tokenizer`] is compact and can be
//! dropped once the prompt is encoded. The [`Vocabulary`] that remains is enough to print tokens.

mod bpe;
mod byte_level;
mod chat;
mod config;
mod cuts;
mod deepseek;
mod encoder;
mod environment;
mod error;
mod formats;
mod grammar;
mod harmony;
mod limits;
mod memory;
mod python;
mod spec;
mod strings;
mod template_limits;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod vocabulary;

pub use chat::{ChatTemplate, Message, map_bytes};
pub use encoder::Overflow;
pub use error::TextError;
pub use formats::has_tokenizer;
pub use grammar::{Grammar, GrammarError, GrammarOptions, Matcher, Syntax};
pub use limits::{Limits, UNLIMITED_BYTES_PER_BYTE};
pub use memory::{TokenizerMemory, tokenizer_memory};
pub use tokenizer::Tokenizer;
pub use vocabulary::{Decoder, Vocabulary};
