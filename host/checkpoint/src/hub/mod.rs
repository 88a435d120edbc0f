//! A client for the Hugging Face hub: downloads a model by name, or only its headers.
//!
//! The cache is the one that `huggingface_hub` keeps, and either program may use what the other
//! wrote. A file appears in it only when it is complete and matches its hash.

mod cache;
mod client;
mod download;
mod error;
mod header_only;
mod listing;
#[cfg(test)]
mod mock;
mod name;
mod resolve;
mod select;
mod settings;
#[cfg(test)]
mod tests;

pub use download::Download;
pub use error::HubError;
pub use header_only::HeaderOnlyCheckpoint;
pub use resolve::locate;
