//! A batch's results: one line for each answer, on the disk before the next step begins.
//!
//! The file is also the record of what is done. A kill can tear only its last line, and that line
//! is dropped when the batch resumes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use forebay_os::page_cache;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::input::Entry;
use crate::Error;
use crate::cli::console::note;

/// How every result starts, and no other file that a user is likely to name.
const START: &[u8] = br#"{"key":""#;

/// The fields' names and order are stored.
#[derive(Serialize)]
pub(super) struct ResultLine {
    pub key: String,
    pub id: Value,
    pub text: String,
    pub finish: &'static str,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct StoredResult {
    key: String,
    id: Value,
}

pub(super) struct Results {
    path: PathBuf,
    file: File,
    /// Not so for a pipe, which cannot be read back.
    is_resumable: bool,
}

impl Results {
    /// Removes from `entries` those that the file has answered.
    pub fn open(path: &Path, entries: &mut Vec<Entry>) -> Result<Self, Error> {
        let is_resumable =
            path != "-" && fs::metadata(path).ok().is_none_or(|found| found.is_file());
        let mut open = || {
            if path == "-" {
                return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
            }
            let file = File::options().read(is_resumable).append(true).create(true).open(path)?;
            if is_resumable {
                resume(&file, entries)?;
            }
            Ok(file)
        };
        Ok(Self {
            file: open().map_err(Error::file("write", path))?,
            path: path.into(),
            is_resumable,
        })
    }

    pub fn add(&mut self, result: &ResultLine) -> Result<(), Error> {
        let mut write = || {
            self.file.write_all((serde_json::to_string(result)? + "\n").as_bytes())?;
            if self.is_resumable { page_cache::sync_and_drop(&self.file) } else { Ok(()) }
        };
        write().map_err(Error::file("write", &self.path))
    }

    /// After an interruption.
    pub fn note_how_to_resume(&self) {
        if self.is_resumable {
            note(format_args!(
                "the same command resumes from the results in {}",
                self.path.display()
            ));
        }
    }
}

fn refusal(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{cause}\nmove it away, or give --output another file"))
}

fn resume(file: &File, entries: &mut Vec<Entry>) -> io::Result<()> {
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::other("another run is writing to it\nwait until that ends"));
    }
    let keys: BTreeMap<_, _> =
        entries.iter().map(|it| (it.id.to_string(), it.key.clone())).collect();
    let mut reader = BufReader::new(file);
    let mut done = BTreeSet::new();
    let mut whole_bytes = 0;
    for number in 1.. {
        let not_a_result = || refusal(format_args!("its line {number} is not a result"));
        let mut line = Vec::new();
        reader.by_ref().take(START.len() as u64).read_to_end(&mut line)?;
        if !START.starts_with(&line) {
            return Err(not_a_result());
        }
        reader.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            break;
        }
        let StoredResult { key, id } = serde_json::from_slice(&line).map_err(|_| not_a_result())?;
        if keys.get(&id.to_string()).is_some_and(|wanted| *wanted != key) {
            return Err(refusal(format_args!(
                "its result for id {id} is of another model, prompt or setting"
            )));
        }
        done.insert(id.to_string());
        whole_bytes += line.len() as u64;
    }
    entries.retain(|entry| !done.contains(&entry.id.to_string()));
    file.set_len(whole_bytes)
}
