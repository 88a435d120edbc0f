//! The prefix cache on disk: the KV blocks and recurrent state of prompts, kept across restarts.
//!
//! Each file is one *entry*, named by a hash chain over the tokens before it. So prompts share the
//! entries of their common prefix, a conversation only adds entries, and no index can go stale.
//!
//! | module | holds |
//! |---|---|
//! | this one | the cache, and its warnings |
//! | [`cursor`] | one prompt's lookup, loading and storing |
//! | [`key`] | the hash chain |
//! | [`entry`] | the format of a file |
//! | [`folder`] | the size limit, eviction, and the lock between processes |
//! | [`snapshots`] | where recurrent state is stored |
//!
//! No fault of a file or of the disk fails a request. It costs a recomputation, and a warning.

mod cursor;
mod entry;
mod folder;
mod key;
mod snapshots;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;
use std::{fmt, fs, mem};

use forebay_driver::engine::{Engine, EngineError, StatePart};
use forebay_os::platform;
use forebay_shared::size::Size;

pub(crate) use self::cursor::Cursor;
pub(crate) use self::entry::MAGIC;
use self::entry::{CopyError, Entry, NewEntry};
use self::folder::Folder;
use self::key::Key;
pub(crate) use self::key::{Digest, finish};
use crate::error::Error;

/// One of each kind.
pub(crate) const PARTS: [StatePart; 3] = [
    StatePart::FullAttention { block: 0 },
    StatePart::SlidingWindow { block: 0 },
    StatePart::Recurrent,
];

pub(crate) struct DiskCache {
    folder: Folder,
    /// For each of the engine's models, the hash of all that decides the bits of its state.
    identities: Vec<Digest>,
    /// The tokens that end a message.
    stop_tokens: Vec<u32>,
    /// Holds the largest page.
    buffer: Vec<u8>,
    warn: fn(&str),
    /// Indexed by [`Fault`].
    has_warned: [bool; 3],
}

/// A session warns once of each.
#[derive(Clone, Copy)]
enum Fault {
    BadEntry,
    Unwritable,
    TooSmall,
}

impl DiskCache {
    /// The memory that it takes, where no page of state is larger than `page_bytes`. A page that
    /// has spilled passes through a second buffer.
    pub fn memory_bytes(page_bytes: u64) -> u64 {
        // As `UncachedWriter` and `ChecksumReader` bound it.
        const PAGE_CACHE_BYTES: u64 = 1 << 20;
        2 * page_bytes + folder::SCAN_BYTES as u64 + PAGE_CACHE_BYTES
    }

    /// Makes the folder if need be. It is an error if `path` cannot be one, but not if its disk is
    /// full or read-only. The cache has no model yet.
    pub fn open(path: &Path, max_bytes: u64, warn: fn(&str)) -> Result<Self, Error> {
        let refuse = |cause: &dyn fmt::Display| {
            let cause = io::Error::other(format!("{cause}\ngive --prefix-cache another folder"));
            Error::file("keep a prefix cache in", path)(cause)
        };
        if fs::metadata(path).is_ok_and(|found| !found.is_dir()) {
            return Err(refuse(&"it is not a folder"));
        }
        let absolute = std::path::absolute(path).map_err(|error| refuse(&error))?;
        let mut cache = Self {
            folder: Folder::new(absolute, max_bytes),
            identities: Vec::new(),
            stop_tokens: Vec::new(),
            buffer: Vec::new(),
            warn,
            has_warned: [false; 3],
        };
        let usable = cache.folder.create().and_then(|()| fs::read_dir(path));
        if let Err(error) = usable.as_ref()
            && !matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem
            )
        {
            return Err(refuse(error));
        }
        if let Err(error) = usable.and_then(|_| cache.folder.trim()) {
            cache.warn_unwritable(&error);
        }
        if platform::is_in_memory(path) {
            let path = path.display();
            warn(&format!("the prefix cache in {path} takes RAM, which --memory does not count"));
        }
        Ok(cache)
    }

    /// `identities` has one for each of the engine's models.
    pub fn for_models(self, engine: &Engine, identities: Vec<Digest>, stop_tokens: &[u32]) -> Self {
        let parts = (0..identities.len()).flat_map(|model| PARTS.map(|part| (model, part)));
        let largest = parts.flat_map(|(model, part)| engine.part_sizes(model, part)).max();
        let buffer = vec![0; largest.unwrap_or(0)];
        Self { identities, stop_tokens: stop_tokens.to_vec(), buffer, ..self }
    }

    /// Writes an entry. Returns whether the cache has taken it.
    fn add(
        &mut self,
        engine: &mut Engine,
        entry: &NewEntry<'_>,
        used_at: SystemTime,
    ) -> Result<bool, EngineError> {
        let mut add = || {
            let pending = self.folder.begin(entry.key, entry.bytes())?;
            entry.write(pending.file(), engine, &mut self.buffer)?;
            Ok(self.folder.commit(entry.key, pending, used_at)?)
        };
        match add() {
            Ok(true) => return Ok(true),
            Ok(false) => {
                let size = Size(self.folder.max_bytes());
                let message = format!(
                    "a prefix cache of {size} has no room for all of a prompt; \
                     --prefix-cache-size raises it"
                );
                self.warn_once(Fault::TooSmall, &message);
            }
            Err(CopyError::File(error)) => self.warn_unwritable(&error),
            Err(CopyError::Engine(error)) => return Err(error),
        }
        Ok(false)
    }

    /// `None` if it is missing or unusable.
    fn entry(&mut self, key: Key, bytes: u64) -> Option<Entry> {
        let opened = Entry::open(&self.folder.path_of(key), key, bytes);
        opened.inspect_err(|error| self.warn_bad_entry(key, error)).ok().flatten()
    }

    fn warn_bad_entry(&mut self, key: Key, error: &io::Error) {
        let path = self.folder.path_of(key);
        let message = format!("could not use {}: {error}; its tokens are computed", path.display());
        self.warn_once(Fault::BadEntry, &message);
    }

    fn warn_unwritable(&mut self, error: &io::Error) {
        let path = self.folder.path().display();
        let message = format!(
            "could not write to the prefix cache in {path}: {error}; prompts are not kept until it can"
        );
        self.warn_once(Fault::Unwritable, &message);
    }

    fn warn_once(&mut self, fault: Fault, message: &str) {
        if !mem::replace(&mut self.has_warned[fault as usize], true) {
            (self.warn)(message);
        }
    }
}
