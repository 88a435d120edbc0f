//! A client for the Hugging Face hub: downloads a model by name, or only its headers. It also lists,
//! verifies, repairs and removes what the cache holds.
//!
//! The cache is the one that `huggingface_hub` keeps, and either program may use what the other
//! wrote. A file appears in it only when it is complete and matches its hash.

mod address;
mod cache;
mod client;
mod contents;
mod download;
mod error;
mod gguf_name;
mod hash;
mod header_only;
mod listing;
mod lookup;
#[cfg(test)]
mod mock;
mod name;
mod pull;
mod remove;
mod resolve;
mod select;
mod settings;
mod shared_store;
#[cfg(test)]
mod tests;
mod verify;

pub use contents::{CachedModel, CachedRepository, HubCache};
pub use download::Download;
pub use error::HubError;
pub use header_only::HeaderOnlyCheckpoint;
pub use pull::{LostFile, PullStage, Pulled};
pub use remove::Removed;
pub use resolve::locate;
pub use verify::{CheckedFile, FileState};
