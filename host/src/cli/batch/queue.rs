//! The requests of a batch that wait for their turn, on a disk, and the index of their ids.
//!
//! The index is sorted by a hash of the id. An id that is given twice is then its own neighbour, and
//! one pass beside the sorted results finds the lines that have been answered.

use std::io::{self, BufRead, Write};

use bytemuck::{Pod, Zeroable};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::fields::Overrides;
use super::sort::{Sorted, Sorter};
use super::spool::{Spool, SpoolSpace};

/// A line, tokenized.
#[derive(Deserialize, Serialize)]
pub(super) struct Entry {
    pub line: usize,
    /// As JSON.
    pub id: String,
    /// A hash of the model and the whole request.
    pub key: String,
    /// The key that release 0.1.0 gave it, if that made another prompt of its messages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_key: Option<String>,
    #[serde(skip)]
    pub prompt: Vec<u32>,
    /// Whether the prompt came through the chat template.
    pub is_chat: bool,
    pub overrides: Overrides,
    /// The line's text, if its answer has constraints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// An entry or a result in an index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    id: [u64; 2],
    /// Of an entry in the queue.
    offset: u64,
    key: u64,
}

impl Record {
    pub fn new(id: &str, key: &str) -> Self {
        let hash = |text: &str| -> [u64; 2] {
            bytemuck::pod_read_unaligned(&digest(&SHA256, text.as_bytes()).as_ref()[..16])
        };
        Self { id: hash(id), offset: 0, key: hash(key)[0] }
    }
}

pub(super) struct QueueWriter<'a> {
    space: &'a SpoolSpace,
    /// For each: a line of JSON with its number of tokens and its other fields, then the tokens.
    entries: Spool<'a>,
    index: Sorter<'a, Record>,
    count: usize,
}

impl<'a> QueueWriter<'a> {
    pub fn new(space: &'a SpoolSpace) -> Self {
        Self { space, entries: Spool::new(space), index: Sorter::new(space), count: 0 }
    }

    pub fn push(&mut self, entry: &Entry) -> io::Result<()> {
        let offset = self.entries.len();
        self.index.push(Record { offset, ..Record::new(&entry.id, &entry.key) })?;
        self.count += 1;
        serde_json::to_writer(&mut self.entries, &(entry.prompt.len(), entry))?;
        self.entries.write_all(b"\n")?;
        self.entries.write_all(bytemuck::cast_slice(&entry.prompt))
    }

    pub fn finish(self) -> io::Result<Queue<'a>> {
        let Self { space, mut entries, index, count } = self;
        entries.sync()?;
        let answered = Sorter::new(space).finish()?;
        Ok(Queue { space, entries, index: index.finish()?, answered, total: count, len: count })
    }
}

pub(super) struct Queue<'a> {
    pub space: &'a SpoolSpace,
    entries: Spool<'a>,
    index: Sorted<'a, Record>,
    /// The offsets of the entries that have results.
    answered: Sorted<'a, u64>,
    /// All entries.
    pub total: usize,
    /// Those that wait.
    pub len: usize,
}

impl Queue<'_> {
    /// The first entry that repeats an id, after the one that has it first.
    pub fn repeated_id(&self) -> io::Result<Option<[Entry; 2]>> {
        let mut index = self.index.merge()?;
        let mut found: Option<[u64; 2]> = None;
        while let Some(first) = index.next()? {
            if let Some(second) = index.next_if(|next| next.id == first.id)?
                && found.is_none_or(|[_, earliest]| second.offset < earliest)
            {
                found = Some([first.offset, second.offset]);
            }
        }
        found.map(|[first, second]| Ok([self.at(first)?, self.at(second)?])).transpose()
    }

    /// Leaves out the entries that have `results`. Returns the first whose result has another key.
    pub fn skip_answered(&mut self, results: &Sorted<'_, Record>) -> io::Result<Option<Entry>> {
        let mut index = self.index.merge()?;
        let mut results = results.merge()?;
        let mut answered = Sorter::new(self.space);
        let mut mismatch: Option<u64> = None;
        while let Some(entry) = index.next()? {
            while results.next_if(|result| result.id < entry.id)?.is_some() {}
            let mut is_answered = false;
            while let Some(result) = results.next_if(|result| result.id == entry.id)? {
                is_answered = true;
                if result.key != entry.key && !self.has_released_key(entry.offset, result)? {
                    mismatch = mismatch.into_iter().chain([entry.offset]).min();
                }
            }
            if is_answered {
                answered.push(entry.offset)?;
                self.len -= 1;
            }
        }
        self.answered = answered.finish()?;
        mismatch.map(|offset| self.at(offset)).transpose()
    }

    fn has_released_key(&self, offset: u64, result: Record) -> io::Result<bool> {
        let Entry { id, released_key, .. } = self.at(offset)?;
        Ok(released_key.is_some_and(|key| Record::new(&id, &key).key == result.key))
    }

    /// The entries that wait, in the order of their lines.
    pub fn waiting(&self) -> io::Result<impl Iterator<Item = io::Result<Entry>>> {
        let mut answered = self.answered.merge()?;
        let mut entries = self.entries.reader(0);
        let mut offset = 0;
        let mut next = move || {
            while answered.next_if(|&at| at == offset)?.is_some() {
                offset += read_entry(&mut entries)?.1;
            }
            let (entry, bytes) = read_entry(&mut entries)?;
            offset += bytes;
            Ok(entry)
        };
        Ok((0..self.len).map(move |_| next()))
    }

    /// What it keeps in memory.
    pub fn buffered_bytes(&self) -> u64 {
        self.entries.buffered_bytes() + self.space.held_bytes() as u64
    }

    fn at(&self, offset: u64) -> io::Result<Entry> {
        Ok(read_entry(&mut self.entries.reader(offset))?.0)
    }
}

/// With the bytes that it took.
fn read_entry(entries: &mut impl BufRead) -> io::Result<(Entry, u64)> {
    let mut line = Vec::new();
    entries.read_until(b'\n', &mut line)?;
    let (tokens, mut entry): (usize, Entry) = serde_json::from_slice(&line)?;
    entry.prompt = vec![0; tokens];
    entries.read_exact(bytemuck::cast_slice_mut(&mut entry.prompt))?;
    Ok((entry, (line.len() + size_of::<u32>() * tokens) as u64))
}
