//! The checksums that identify a plan's checkpoint.

use serde::{Deserialize, Serialize};

/// Checksums that tell one checkpoint from another, wherever it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of each tensor's name, type, shape and place.
    pub headers: u64,
    /// Of a sample of the weights, which tells a fine-tuned model from its base. Unknown where only
    /// the headers were fetched.
    pub weights: Option<u64>,
}
