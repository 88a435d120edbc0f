//! Counts the process's heap, so that work which would pass the heap's share of the budget can be
//! refused before it starts.
//!
//! A failed allocation aborts a Rust program, so the allocator itself never refuses. Instead, each
//! piece of work asks a [`HeapShare`] for room, and is then held to that by its own bounds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

/// The system's allocator, with a count of what it has handed out.
#[derive(Clone, Copy, Debug)]
pub struct CountingAllocator;

/// What malloc takes for a block: a header of one word, in steps of two words, and four at least.
/// Many small blocks cost several times their size.
fn chunk_bytes(size: usize) -> usize {
    const WORD: usize = size_of::<usize>();
    (size + WORD).next_multiple_of(2 * WORD).max(4 * WORD)
}

/// Counts `block`, which takes the place of `replaced` bytes, unless the allocation failed.
fn counted(block: *mut u8, size: usize, replaced: usize) -> *mut u8 {
    if block.is_null() {
        HAS_RUN_OUT.store(true, Relaxed);
    } else {
        LIVE_BYTES.fetch_add(chunk_bytes(size).wrapping_sub(replaced), Relaxed);
    }
    block
}

// SAFETY: every method passes its arguments on to `System`, and returns what that returns.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        counted(unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        counted(unsafe { System.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        counted(unsafe { System.realloc(block, layout, size) }, size, chunk_bytes(layout.size()))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(chunk_bytes(layout.size()), Relaxed);
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The bytes in use. Always 0 in a program whose global allocator is not [`CountingAllocator`].
pub fn live_bytes() -> u64 {
    LIVE_BYTES.load(Relaxed) as u64
}

/// Whether an allocation has failed.
pub(crate) fn has_run_out() -> bool {
    HAS_RUN_OUT.load(Relaxed)
}

/// The bytes by which the heap may grow.
#[derive(Debug)]
pub struct HeapShare {
    /// The most that [`live_bytes`] and the reservations may come to.
    ceiling: u64,
    reserved: AtomicUsize,
    exempt: AtomicUsize,
}

impl HeapShare {
    /// A share of `bytes` on top of what is in use now.
    pub fn new(bytes: u64) -> Arc<Self> {
        let ceiling = live_bytes().saturating_add(bytes);
        Arc::new(Self { ceiling, reserved: 0.into(), exempt: 0.into() })
    }

    /// Says how much of the heap's growth another part of the budget pays for at present.
    pub fn set_exempt(&self, bytes: usize) {
        self.exempt.store(bytes, Relaxed);
    }

    /// The bytes that are neither in use nor reserved.
    pub fn room(&self) -> u64 {
        self.room_beside(self.reserved.load(Relaxed))
    }

    /// The bytes that are not in use, though they may be reserved.
    pub fn unused(&self) -> u64 {
        self.room_beside(0)
    }

    /// Whether some work holds a reservation, and so is about to use room and give it back.
    pub fn has_reservations(&self) -> bool {
        self.reserved.load(Relaxed) > 0
    }

    /// Sets `bytes` aside for allocations to come, if there is room. They count twice once they are
    /// made, so drop the reservation then.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let add = |reserved| (bytes as u64 <= self.room_beside(reserved)).then(|| reserved + bytes);
        self.reserved.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Reservation { share: Arc::clone(self), bytes })
    }

    fn room_beside(&self, reserved: usize) -> u64 {
        let ceiling = self.ceiling.saturating_add(self.exempt.load(Relaxed) as u64);
        ceiling.saturating_sub(live_bytes() + reserved as u64)
    }
}

/// Room in a [`HeapShare`], until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    share: Arc<HeapShare>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.share.reserved.fetch_sub(self.bytes, Relaxed);
    }
}
