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

// Each module is one stage of a token's way, and imports only those above it.
// `cargo xtask lint` holds them to that.
mod os;
mod size;

mod checkpoint;
mod graph;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod sampler;
#[cfg(feature = "text")]
mod text;

mod plan_file;
mod planner;

mod device;
mod pager;

mod engine;

mod error;
#[cfg(feature = "cli")]
mod probe;
mod scheduler;
mod session;

#[cfg(feature = "cli")]
mod conversation;
#[cfg(feature = "cli")]
mod server;
pub mod training;

pub mod planning;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use engine::MoeExpertStrategy;
pub use error::{Error, ErrorKind};
pub use forebay_shared::plan::ExecutionResidency;
#[cfg(feature = "hub")]
pub use hub::Download;
pub use sampler::Sampling;
pub use scheduler::Finish;
pub use session::{Generation, Model, Options, Session};
#[cfg(feature = "text")]
pub use text::{Decoder, Message, Tokenizer, Vocabulary};
