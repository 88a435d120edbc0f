//! Runs language models that do not fit in memory.
//!
//! A firmware computes in a fixed SRAM, and this crate feeds it pages from RAM and disk by a plan
//! that is checked before the run.
//!
//! ```no_run
#![cfg_attr(feature = "text", doc = include_str!("../examples/generate.rs"))]
//! ```

// The library. A module imports only from the groups above its own.
mod checksum;
mod error;
mod sampler;

mod disk_cache;
mod public_error;

mod scheduler;
#[cfg(feature = "text")]
mod tokenizer;

#[cfg(feature = "text")]
mod grammar;

mod session;

#[cfg(feature = "text")]
pub mod chat;
pub mod planning;
pub mod training;

// The `forebay` command. The library knows nothing of these.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
#[allow(unreachable_patterns, reason = "it matches the library's enums as another crate must")]
mod server;

pub use error::{Error, ErrorKind};
#[cfg(feature = "hub")]
pub use forebay_checkpoint::hub::Download;
pub use forebay_driver::engine::MoeExpertStrategy;
pub use forebay_shared::kv::KvType;
pub use forebay_shared::plan::ExecutionResidency;
#[cfg(feature = "text")]
pub use forebay_text::{Decoder, GrammarOptions, Message, Vocabulary};
#[cfg(feature = "text")]
pub use grammar::{Grammar, GrammarMatcher};
pub use public_error::ContextOverflow;
pub use sampler::{LogitsProcessor, ProcessorError, Sampling, Token, TokenKind};
pub use scheduler::{Counters, Finish, ModelLimits, Request};
pub use session::{Generation, Model, Options, RequestId, Session};
#[cfg(feature = "text")]
pub use tokenizer::Tokenizer;
