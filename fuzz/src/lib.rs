//! Fuzz targets for checkpoints, tokenizers, prompt and prefix caches, tool calls, grammars, plans,
//! programs, rings and flash images. No input may make one panic, hang or take much memory. Each
//! returns whether the input got through all of its stages.
//!
//! Checksums are recomputed first, or a fuzzer would never get past them.

mod bench_board;
mod flash;
mod gguf;
mod grammar;
mod plan;
mod prefix_cache;
mod prompt_cache;
mod ring;
mod safetensors;
mod tokenizer;
mod tool_calls;

use std::path::{Path, PathBuf};

pub use flash::flash;
pub use gguf::gguf;
pub use grammar::grammar;
pub use plan::{plan, program};
pub use prefix_cache::prefix_cache;
pub use prompt_cache::prompt_cache;
pub use safetensors::safetensors;
pub use tokenizer::tokenizer;
pub use tool_calls::tool_calls;

pub use self::ring::ring;

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../host/tests/fixtures").join(path)
}

/// The tiny Llama's folder, in which `file` holds `bytes`. It is gone when dropped.
fn llama_with(file: &str, bytes: &[u8]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for other in ["config.json", "model.safetensors"].into_iter().filter(|&other| other != file) {
        let original = fixture("models/llama").join(other);
        std::os::unix::fs::symlink(original, folder.path().join(other)).unwrap();
    }
    std::fs::write(folder.path().join(file), bytes).unwrap();
    folder
}

/// The bytes of the JSON value that `text` starts with.
fn json_length(text: &[u8]) -> Option<u64> {
    let mut values =
        serde_json::Deserializer::from_slice(text).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset() as u64)
}

fn small_budget() -> forebay::Options {
    forebay::Options::default().memory(64 << 20).cores(1).context(256)
}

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
