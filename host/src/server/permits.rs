//! Admission control: a counting semaphore over the requests that run or wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The number of permits that are free.
pub(super) struct Permits(Arc<AtomicUsize>);

/// The right to run or wait, until it is dropped.
pub(super) struct Permit(Arc<AtomicUsize>);

impl Permits {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(count.into()))
    }

    pub fn try_acquire(&self) -> Option<Permit> {
        let take = |free: usize| free.checked_sub(1);
        self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Permit(Arc::clone(&self.0)))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}
