//! The atomic read-modify-writes of the firmware, outside the worker pool's own.
//!
//! A target without such instructions has no worker pool, and the firmware takes no interrupts. So
//! one thread of control runs there, and a load followed by a store does the same.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

/// A flag that one core holds at a time.
#[derive(Debug, Default)]
pub(crate) struct Lock(AtomicBool);

impl Lock {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Whether the caller has taken it.
    pub fn try_lock(&self) -> bool {
        cfg_select! {
            target_has_atomic = "32" => !self.0.swap(true, Acquire),
            _ => {
                let was_held = self.0.load(Acquire);
                self.0.store(true, Relaxed);
                !was_held
            }
        }
    }

    pub fn unlock(&self) {
        self.0.store(false, Release);
    }
}

/// Replaces a word with what `next` makes of it, if anything, and returns what it held. Relaxed.
#[inline]
pub(crate) fn fetch_update(
    word: &AtomicUsize,
    mut next: impl FnMut(usize) -> Option<usize>,
) -> Option<usize> {
    cfg_select! {
        target_has_atomic = "32" => word.fetch_update(Relaxed, Relaxed, &mut next).ok(),
        _ => {
            let held = word.load(Relaxed);
            word.store(next(held)?, Relaxed);
            Some(held)
        }
    }
}
