//! Runs language models that do not fit in memory.
//!
//! A firmware computes in a fixed SRAM, and this crate feeds it pages from RAM and disk by a plan
//! that is checked before the run.
//!
//! ```no_run
#![cfg_attr(feature = "text", doc = include_str!("../examples/generate.rs"))]
//! ```

// The default build still finds code that nothing uses.
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "most stages have methods that only the command calls")
)]

mod error;
#[cfg(feature = "cli")]
mod probe;
mod sampler;
mod scheduler;
mod session;
#[cfg(feature = "text")]
mod tokenizer;

#[cfg(feature = "cli")]
mod conversation;
#[cfg(feature = "cli")]
mod server;
pub mod training;

pub mod planning;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use error::{Error, ErrorKind};
#[cfg(feature = "hub")]
pub use forebay_checkpoint::hub::Download;
pub use forebay_driver::engine::MoeExpertStrategy;
pub use forebay_shared::plan::ExecutionResidency;
#[cfg(feature = "text")]
pub use forebay_text::{Decoder, Message, Vocabulary};
pub use sampler::Sampling;
pub use scheduler::Finish;
pub use session::{Generation, Model, Options, Session};
#[cfg(feature = "text")]
pub use tokenizer::Tokenizer;
