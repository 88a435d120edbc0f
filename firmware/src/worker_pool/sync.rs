//! The worker pool's synchronization primitives, which loom replaces in its model.

pub(super) use core::hint::spin_loop;
pub(super) use core::sync::atomic::AtomicU32;

pub(super) use crate::board::Board;

/// Rounds of waiting before a core lets others use its processor, and before it sleeps. Operations
/// follow each other within the first; only a stall or the end of a step outlasts the second.
pub(super) const SPIN_ROUNDS: u32 = 400;
pub(super) const AWAKE_ROUNDS: u32 = 1000;

#[derive(Debug, Default)]
pub(super) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}
