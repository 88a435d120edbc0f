//! One prompt's way through the cache: finds its longest stored prefix, loads what the sequence
//! lacks of that, and stores the rest as it is computed.
//!
//! The entries of one block form a radix tree. The first is named after the block's first token,
//! and a prompt that diverges from an entry names its own after the token that differs. So a prefix
//! is found to the token, in a few lookups, with no listing of the folder.

use std::time::{Duration, SystemTime};

use forebay_driver::engine::{Engine, EngineError, SequenceId, StatePart};
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK;

use super::entry::{self, CopyError, Entry, NewEntry};
use super::key::{Chain, Key};
use super::{DiskCache, folder, snapshots};

/// One call stores this many blocks that earlier steps computed, so that other requests wait little.
const MAX_BACKLOG_BLOCKS: usize = 8;

/// Its methods take the cache, the engine and the prompt that it was made with, and the sequence that
/// holds a start of that prompt at present.
#[derive(Debug)]
pub(crate) struct Cursor {
    /// Which of the engine's models.
    model: usize,
    chain: Chain,
    started: SystemTime,
    /// The tokens before this need no storing.
    stored: usize,
    /// The lengths at which recurrent state is still to be stored, in ascending order.
    snapshots: Vec<usize>,
    /// A page was damaged, and so may be those of the entries that were not read. All are replaced.
    has_seen_damage: bool,
    /// The cache has refused an entry, without which the later ones are of no use.
    is_refused: bool,
}

/// Where a lookup has ended.
struct Found {
    /// The entry that has the most of the tokens.
    entry: Option<Entry>,
    /// How many tokens of its block that is.
    matched: usize,
    /// The key for an entry that has them all.
    vacancy: Key,
}

/// What the disk has of a prompt.
struct Stored {
    /// The prefix whose full-attention blocks are all there.
    length: usize,
    /// The tokens that each of those blocks has in its sliding-window entry, if the model has one.
    in_window: Vec<u8>,
}

impl Cursor {
    /// Extends `sequence`, which holds a start of `prompt`, to at most `limit` of its tokens.
    pub fn load(
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        prompt: &[u32],
        mut limit: usize,
    ) -> Result<Self, EngineError> {
        let mut cursor = Self {
            model: sequence.model,
            chain: Chain::new(&cache.identities[sequence.model], prompt),
            started: SystemTime::now(),
            stored: 0,
            snapshots: Vec::new(),
            has_seen_damage: false,
            is_refused: false,
        };
        let stored = cursor.look_up(cache, engine, prompt);
        limit = limit.min(stored.length);
        while let Some(length) =
            cursor.resumable(cache, engine, sequence, &prompt[..limit], &stored)
        {
            match cursor.extend(cache, engine, sequence, &prompt[..length])? {
                None => break,
                Some(shorter) => limit = shorter,
            }
        }

        let held = engine.tokens(sequence).len();
        let lacks_window = stored.in_window.iter().position(|&count| usize::from(count) < BLOCK);
        cursor.stored = stored.length.min(lacks_window.map_or(usize::MAX, |block| block * BLOCK));
        if cursor.has_seen_damage {
            cursor.stored = cursor.stored.min(held);
        }
        if engine.is_recurrent(sequence.model) {
            let first_message = snapshots::after_first_message(prompt, &cache.stop_tokens);
            cursor.snapshots = snapshots::lengths(prompt.len(), held, stored.length, first_message);
            // Those that the sequence has passed are in use too.
            for &length in cursor.snapshots.iter().filter(|&&length| length < held) {
                cursor.find(cache, engine, StatePart::Recurrent, &prompt[..length]);
            }
        }
        Ok(cursor)
    }

    /// Stores some of the blocks that the sequence had before. Returns whether that was all.
    pub fn store_backlog(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        prompt: &[u32],
    ) -> Result<bool, EngineError> {
        self.store_blocks(cache, engine, sequence, prompt, MAX_BACKLOG_BLOCKS)
    }

    /// Stores all that the sequence holds of the prompt, and the disk does not.
    pub fn store(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        prompt: &[u32],
    ) -> Result<(), EngineError> {
        self.store_blocks(cache, engine, sequence, prompt, usize::MAX)?;
        let held = engine.tokens(sequence).len();
        if self.snapshots.contains(&held) && !self.is_refused {
            self.store_part(cache, engine, sequence, StatePart::Recurrent, &prompt[..held])?;
        }
        Ok(())
    }

    /// The length that the next step must not pass, or it would overwrite state before that is
    /// stored.
    pub fn step_end(&self, engine: &Engine, sequence: SequenceId) -> usize {
        if self.is_refused {
            return usize::MAX;
        }
        let held = engine.tokens(sequence).len();
        let snapshot = self.snapshots.iter().copied().find(|&length| length > held);
        snapshot.unwrap_or(usize::MAX).min(engine.window_pool_reach(sequence))
    }

    fn look_up(&self, cache: &mut DiskCache, engine: &Engine, prompt: &[u32]) -> Stored {
        let mut stored = Stored { length: 0, in_window: Vec::new() };
        for block in 0..prompt.len().div_ceil(BLOCK) {
            let mut matched = |part| self.find(cache, engine, part, prompt).matched;
            let count = matched(StatePart::FullAttention { block });
            stored.length += count;
            if count > 0 && self.has_window(engine) {
                stored.in_window.push(matched(StatePart::SlidingWindow { block }) as u8);
            }
            if count < BLOCK {
                break;
            }
        }
        stored
    }

    /// The longest start of `prefix` whose window and recurrent state are stored too, if that is
    /// more than the sequence holds.
    fn resumable(
        &self,
        cache: &mut DiskCache,
        engine: &Engine,
        sequence: SequenceId,
        prefix: &[u32],
        stored: &Stored,
    ) -> Option<usize> {
        let model = self.model;
        let held = engine.tokens(sequence).len();
        (held + 1..=prefix.len()).rev().find(|&length| {
            let mut window = engine.window_at(model, length).filter(|&it| it >= held / BLOCK);
            let is_stored = |block: usize| {
                usize::from(stored.in_window[block]) >= BLOCK.min(length - block * BLOCK)
            };
            window.all(is_stored)
                && (!engine.is_recurrent(model)
                    || self.find(cache, engine, StatePart::Recurrent, &prefix[..length]).holds(0))
        })
    }

    /// Makes the sequence hold `prefix`. If an entry fails, it holds no more than before, and this
    /// returns the longest prefix that can do without that entry.
    fn extend(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        prefix: &[u32],
    ) -> Result<Option<usize>, EngineError> {
        let model = self.model;
        let held = engine.tokens(sequence).len();
        let new = held / BLOCK..prefix.len().div_ceil(BLOCK);
        let state = engine.is_recurrent(model).then_some(StatePart::Recurrent);
        let window = engine.window_at(model, prefix.len()).filter(|block| new.contains(block));
        let window = window.map(|block| StatePart::SlidingWindow { block });
        let blocks = new.clone().map(|block| StatePart::FullAttention { block });

        engine.append_tokens(sequence, &prefix[held..])?;
        for part in state.into_iter().chain(window).chain(blocks) {
            if !self.load_part(cache, engine, sequence, part, prefix)? {
                engine.roll_back(sequence, new.start * BLOCK);
                return Ok(Some(part.block().map_or(prefix.len() - 1, |block| block * BLOCK)));
            }
        }
        Ok(None)
    }

    fn load_part(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        part: StatePart,
        prefix: &[u32],
    ) -> Result<bool, EngineError> {
        // Another process may have evicted or replaced it since the lookup.
        let found = self.find(cache, engine, part, prefix);
        let is_whole = found.holds(tokens_of(part, prefix).len());
        let Some(entry) = found.entry.filter(|_| is_whole) else { return Ok(false) };
        let key = entry.key;
        let pages = engine.part_pages(sequence, part).expect("its tokens were appended");
        match entry.load(engine, &pages, &mut cache.buffer) {
            Ok(()) => Ok(true),
            Err(CopyError::Engine(error)) => Err(error),
            Err(CopyError::File(error)) => {
                cache.warn_bad_entry(key, &error);
                cache.folder.remove(key);
                self.has_seen_damage = true;
                Ok(false)
            }
        }
    }

    /// Writes at most `max_blocks`. Returns whether that was enough.
    fn store_blocks(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        prompt: &[u32],
        max_blocks: usize,
    ) -> Result<bool, EngineError> {
        let held = engine.tokens(sequence).len();
        // Only the prompt's last block is stored before it is full.
        let end = if held < prompt.len() { held / BLOCK * BLOCK } else { prompt.len() };
        let mut written = 0;
        while self.stored < end && !self.is_refused {
            if written == max_blocks {
                return Ok(false);
            }
            let block = self.stored / BLOCK;
            let mut store = |part| self.store_part(cache, engine, sequence, part, prompt);
            let full = store(StatePart::FullAttention { block })?;
            let window = store(StatePart::SlidingWindow { block })?;
            written += usize::from(full || window);
            self.stored = (block + 1) * BLOCK;
        }
        Ok(true)
    }

    /// Returns whether it had to be written, and could be.
    fn store_part(
        &mut self,
        cache: &mut DiskCache,
        engine: &mut Engine,
        sequence: SequenceId,
        part: StatePart,
        prefix: &[u32],
    ) -> Result<bool, EngineError> {
        let pages = engine.part_pages(sequence, part).filter(|_| !self.is_refused);
        let Some(pages) = pages else { return Ok(false) };
        let tokens = tokens_of(part, prefix);
        let found = self.find(cache, engine, part, prefix);
        if found.holds(tokens.len()) && !self.has_seen_damage {
            return Ok(false);
        }
        let entry = NewEntry { key: found.vacancy, tokens, pages: &pages };
        self.is_refused = !cache.add(engine, &entry, self.used_at(part, prefix))?;
        Ok(!self.is_refused)
    }

    /// Looks for a block of `prefix`, or for the recurrent state after all of it. Every entry on
    /// the way counts as used.
    fn find(
        &self,
        cache: &mut DiskCache,
        engine: &Engine,
        part: StatePart,
        prefix: &[u32],
    ) -> Found {
        let bytes = entry::file_bytes(engine.part_sizes(self.model, part).into_iter());
        let wanted = tokens_of(part, prefix);
        let key_after = |matched: usize| {
            let end = part.block().map_or(prefix.len(), |block| block * BLOCK + matched + 1);
            self.chain.key(part, &prefix[..end])
        };
        let mut found = Found { entry: None, matched: 0, vacancy: key_after(0) };
        while let Some(entry) = cache.entry(found.vacancy, bytes) {
            let pairs = entry.tokens().iter().zip(wanted);
            let matched = pairs.take_while(|(stored, wanted)| stored == wanted).count();
            if matched <= found.matched && !wanted.is_empty() {
                cache.warn_bad_entry(entry.key, &entry::damage());
                break;
            }
            folder::touch(entry.file(), self.used_at(part, prefix));
            // An entry that only ends sooner is replaced by the longer one.
            let diverges = matched < wanted.len().min(entry.tokens().len());
            found = Found { entry: Some(entry), matched, ..found };
            if !diverges {
                break;
            }
            found.vacancy = key_after(matched);
        }
        found
    }

    /// Later blocks count as older, so that a prompt is evicted from its end.
    fn used_at(&self, part: StatePart, prefix: &[u32]) -> SystemTime {
        let block = part.block().unwrap_or(prefix.len() / BLOCK);
        self.started - Duration::from_micros(block as u64)
    }

    fn has_window(&self, engine: &Engine) -> bool {
        !engine.part_sizes(self.model, StatePart::SlidingWindow { block: 0 }).is_empty()
    }
}

impl Found {
    /// Whether there is an entry, with this many of its block's tokens.
    fn holds(&self, tokens: usize) -> bool {
        self.entry.is_some() && self.matched >= tokens
    }
}

/// The tokens of `prefix` in the part's block. Recurrent state has none.
fn tokens_of(part: StatePart, prefix: &[u32]) -> &[u32] {
    part.block().and_then(|block| prefix.chunks(BLOCK).nth(block)).unwrap_or_default()
}
