//! Runs language models that do not fit in memory.

mod device;
mod graph;

mod checkpoint;

#[cfg(feature = "hub")]
mod hub;
mod model;
mod os;
mod sampler;
#[cfg(feature = "text")]
mod text;

#[cfg(feature = "hub")]
pub use hub::{Download, HubError};
pub use sampler::{SampleError, Sampling};
#[cfg(feature = "text")]
pub use text::{Decoder, Message, TextError, Tokenizer, Vocabulary};
