//! A lock-free single-producer single-consumer (SPSC) ring of messages.
//!
//! Each end keeps a private copy of the index that it publishes, and never reads it back.

use core::marker::PhantomData;
use core::num::Wrapping;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::atomic::{AtomicU32, Ordering};
use super::words::{Words, copy_in};

const ENTRIES: u32 = 8;
const ENTRY_WORDS: usize = 32;

/// A word on a cache line of its own, so that the two writers never share one.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub(super) struct Line(pub AtomicU32);

/// The shared part of a ring. All zeros is an empty one.
#[derive(Debug)]
#[repr(C)]
pub struct Ring<M> {
    pub(super) produced: Line,
    pub(super) consumed: Line,
    pub(super) entries: [[AtomicU32; ENTRY_WORDS]; ENTRIES as usize],
    message: PhantomData<fn(M) -> M>,
}

/// Why a message did not pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// The consumer has yet to make room.
    #[error("the ring is full")]
    Full,
    /// The other side's index is impossible.
    #[error("the ring claims {0} messages, but holds {ENTRIES} at most")]
    BadIndex(u32),
    /// An entry does not hold a message, or a message does not fit an entry.
    #[error("a message is malformed")]
    BadMessage,
}

impl<M> Default for Ring<M> {
    fn default() -> Self {
        Self {
            produced: Line::default(),
            consumed: Line::default(),
            entries: Default::default(),
            message: PhantomData,
        }
    }
}

impl<M> Ring<M> {
    /// Empties the ring, before either end exists.
    pub(super) fn clear(&self) {
        self.produced.0.store(0, Ordering::Relaxed);
        self.consumed.0.store(0, Ordering::Relaxed);
    }
}

fn occupancy(produced: Wrapping<u32>, consumed: Wrapping<u32>) -> Result<u32, RingError> {
    match (produced - consumed).0 {
        count @ 0..=ENTRIES => Ok(count),
        count => Err(RingError::BadIndex(count)),
    }
}

/// The sending end's private state.
#[derive(Debug, Default)]
pub struct Producer(Wrapping<u32>);

impl Producer {
    /// Takes over from an earlier producer, which has stopped.
    pub fn resume<M>(ring: &Ring<M>) -> Self {
        Self(Wrapping(ring.produced.0.load(Ordering::Acquire)))
    }

    /// Publishes a message, and with it all that this thread wrote before.
    pub fn push<M: Serialize>(&mut self, ring: &Ring<M>, message: &M) -> Result<(), RingError> {
        let consumed = Wrapping(ring.consumed.0.load(Ordering::Acquire));
        if occupancy(self.0, consumed)? == ENTRIES {
            return Err(RingError::Full);
        }
        let mut entry = [0u32; ENTRY_WORDS];
        postcard::to_slice(message, bytemuck::bytes_of_mut(&mut entry))
            .map_err(|_| RingError::BadMessage)?;
        copy_in(&ring.entries[(self.0.0 % ENTRIES) as usize], &entry)
            .ok_or(RingError::BadMessage)?;
        self.0 += 1;
        ring.produced.0.store(self.0.0, Ordering::Release);
        Ok(())
    }
}

/// The receiving end's private state.
#[derive(Debug, Default)]
pub struct Consumer(Wrapping<u32>);

impl Consumer {
    /// Takes over from an earlier consumer, and drops what that has left unread.
    pub fn resume<M>(ring: &Ring<M>) -> Self {
        let produced = ring.produced.0.load(Ordering::Acquire);
        ring.consumed.0.store(produced, Ordering::Release);
        Self(Wrapping(produced))
    }

    /// Takes over from an earlier consumer, and goes on with what that has left unread.
    pub fn follow<M>(ring: &Ring<M>) -> Self {
        Self(Wrapping(ring.consumed.0.load(Ordering::Acquire)))
    }

    /// Copies the next message out, then decodes the copy.
    pub fn pop<M: DeserializeOwned>(&mut self, ring: &Ring<M>) -> Result<Option<M>, RingError> {
        let produced = Wrapping(ring.produced.0.load(Ordering::Acquire));
        if occupancy(produced, self.0)? == 0 {
            return Ok(None);
        }
        let entry: [u32; ENTRY_WORDS] =
            ring.entries[(self.0.0 % ENTRIES) as usize].record(0).ok_or(RingError::BadMessage)?;
        self.0 += 1;
        ring.consumed.0.store(self.0.0, Ordering::Release);
        postcard::from_bytes(bytemuck::bytes_of(&entry))
            .map(Some)
            .map_err(|_| RingError::BadMessage)
    }
}
