//! Fuzz targets for GGUF files, plans, programs, rings and flash images. No input may make one
//! panic, hang or take much memory. Each returns whether the input got through all of its stages.
//!
//! Checksums are recomputed first, or a fuzzer would never get past them.

mod bench_board;
mod flash;
mod gguf;
mod plan;
mod ring;

pub use flash::flash;
pub use gguf::gguf;
pub use plan::{plan, program};
pub use ring::ring;

/// A file that holds `bytes`, and is gone when dropped.
fn file(suffix: &str, bytes: &[u8]) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::with_suffix(suffix).unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file
}

/// The value, if there is one. An error must be fit to print.
fn accepted<T>(outcome: Result<T, impl ToString>) -> Option<T> {
    outcome.inspect_err(|error| assert!(!error.to_string().is_empty())).ok()
}
