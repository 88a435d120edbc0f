//! A batch's results: one line for each answer, on the disk before the next step begins.
//!
//! The file is also the record of what is done. A kill can tear only its last line, and that line
//! is dropped when the batch resumes. No line is ever whole in memory.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use forebay_os::page_cache::UncachedWriter;
use serde::{Deserialize, Serializer as _};
use serde_json::{Serializer, Value};

use super::fields::id_text;
use super::input::MAX_ID_BYTES;
use super::queue::{Entry, Queue, Record};
use super::sort::Sorter;
use crate::Error;
use crate::cli::console::note;

/// How every result starts, and no other file that a user is likely to name.
const START: &str = r#"{"key":""#;
/// What follows the id.
const TEXT_FIELD: &str = r#","text":"#;
/// The start of a line that is read to resume. It holds the key and the id.
const HEAD_BYTES: usize = MAX_ID_BYTES + 256;

pub(super) struct ResultLine<'a, Text> {
    pub key: &'a str,
    /// As JSON.
    pub id: &'a str,
    pub text: Text,
    pub finish: &'static str,
    pub prompt_tokens: &'a [u32],
    pub tokens: &'a [u32],
}

impl<Text: Display> ResultLine<'_, Text> {
    /// The fields' names and order are stored.
    fn write(&self, mut out: impl Write) -> io::Result<()> {
        let Self { key, id, text, finish, prompt_tokens, tokens } = self;
        write!(out, r#"{START}{key}","id":{id}{TEXT_FIELD}"#)?;
        Serializer::new(&mut out).collect_str(text)?;
        write!(out, r#","finish":"{finish}","prompt_tokens":"#)?;
        serde_json::to_writer(&mut out, prompt_tokens)?;
        out.write_all(br#","tokens":"#)?;
        serde_json::to_writer(&mut out, tokens)?;
        out.write_all(b"}\n")?;
        out.flush()
    }
}

#[derive(Deserialize)]
struct StoredResult {
    key: String,
    id: Value,
}

pub(super) struct Results {
    path: PathBuf,
    file: BufWriter<UncachedWriter>,
    /// Not so for a pipe, which cannot be read back.
    is_resumable: bool,
}

impl Results {
    /// Has `queue` skip the entries that the file has answered.
    pub fn open(path: &Path, queue: &mut Queue<'_>) -> Result<Self, Error> {
        let is_resumable =
            path != "-" && fs::metadata(path).ok().is_none_or(|found| found.is_file());
        let mut open = || {
            if path == "-" {
                return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
            }
            let file = File::options().read(is_resumable).append(true).create(true).open(path)?;
            if is_resumable {
                resume(&file, queue)?;
            }
            Ok(file)
        };
        let file = open().map_err(Error::file("write", path))?;
        Ok(Self {
            file: BufWriter::new(UncachedWriter::new(file)),
            path: path.into(),
            is_resumable,
        })
    }

    pub fn add(&mut self, result: &ResultLine<'_, impl Display>) -> Result<(), Error> {
        let mut write = || {
            result.write(&mut self.file)?;
            if self.is_resumable { self.file.get_mut().sync() } else { Ok(()) }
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

fn refusal(cause: impl Display) -> io::Error {
    io::Error::other(format!("{cause}\nmove it away, or give --output another file"))
}

fn resume(file: &File, queue: &mut Queue<'_>) -> io::Result<()> {
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::other("another run is writing to it\nwait until that ends"));
    }
    let mut reader = BufReader::new(file);
    let mut results = Sorter::new(queue.space);
    let mut whole_bytes = 0;
    for number in 1.. {
        let not_a_result = || refusal(format_args!("its line {number} is not a result"));
        let mut head = Vec::new();
        reader.by_ref().take(HEAD_BYTES as u64).read_until(b'\n', &mut head)?;
        if !START.as_bytes().starts_with(&head[..head.len().min(START.len())]) {
            return Err(not_a_result());
        }
        let mut end = whole_bytes + head.len() as u64;
        if !head.ends_with(b"\n") {
            let rest = reader.skip_until(b'\n')?;
            end += rest as u64;
            let mut last = [0; 2];
            if rest > 0 {
                file.read_exact_at(&mut last, end - 2)?;
            }
            match last {
                [b'}' | b'\r', b'\n'] => end_after_id(&mut head),
                [_, b'\n'] => return Err(not_a_result()),
                _ => break,
            }
        }
        let StoredResult { key, id } = serde_json::from_slice(&head).map_err(|_| not_a_result())?;
        results.push(Record::new(&id_text(id), &key))?;
        whole_bytes = end;
    }
    if let Some(Entry { id, .. }) = queue.skip_answered(&results.finish()?)? {
        return Err(refusal(format_args!(
            "its result for id {id} is of another model, prompt or setting"
        )));
    }
    file.set_len(whole_bytes)
}

/// Makes an object of the start of a long result. A string cannot hold the name of a field, whose
/// quotes it would escape, but an id can. So the last one counts.
fn end_after_id(head: &mut Vec<u8>) {
    if let Some(at) = head.windows(TEXT_FIELD.len()).rposition(|it| it == TEXT_FIELD.as_bytes()) {
        head.truncate(at);
        head.push(b'}');
    }
}
