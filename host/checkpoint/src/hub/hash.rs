//! The hashes that name blobs: SHA-256 for a large file, and Git's SHA-1 for any other.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use forebay_os::page_cache;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub(super) const SHA1_DIGITS: usize = 40;
pub(super) const SHA256_DIGITS: usize = 64;
pub(super) const BUFFER_BYTES: usize = 64 << 10;
/// The most of a file that stays in the page cache. Dirty pages cannot be reclaimed, so without a
/// bound a fast network gets a small cgroup killed.
pub(super) const MAX_CACHED_BYTES: u64 = 8 << 20;

/// A running hash.
#[derive(Clone)]
pub(super) struct Hasher(Context);

impl Hasher {
    /// Of the same kind as `expected`, for a file of `size` bytes.
    pub fn new(expected: &str, size: u64) -> Self {
        if expected.len() == SHA256_DIGITS {
            return Self(Context::new(&SHA256));
        }
        let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        digest.update(format!("blob {size}\0").as_bytes());
        Self(digest)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn hex(&self) -> String {
        self.0.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// Whether the file on the disk has the hash `expected`. Reports the bytes read, and all of them.
pub(super) fn file_has(
    path: &Path,
    expected: &str,
    report: &mut dyn FnMut(u64, u64),
) -> io::Result<bool> {
    // Opening a pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Ok(false);
    }
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut hasher = Hasher::new(expected, size);
    let mut buffer = vec![0; BUFFER_BYTES];
    for done in (0..size).step_by(BUFFER_BYTES) {
        if done.is_multiple_of(MAX_CACHED_BYTES) {
            // A run reads past the page cache, so a sound copy there proves nothing. A read-only
            // filesystem may refuse this.
            let _ = page_cache::sync_and_drop(&file);
            report(done, size);
        }
        let piece = &mut buffer[..(size - done).min(BUFFER_BYTES as u64) as usize];
        file.read_exact(piece)?;
        hasher.update(piece);
    }
    Ok(hasher.hex() == expected)
}
