//! The registers of `rtl/command_queue.v`, which the DMA engine and the matrix unit both have.

use core::ptr::with_exposed_provenance_mut;
use core::sync::atomic::{Ordering, compiler_fence};
use core::task::Poll;

/// A queue of commands that finish in order. The SRAM is not cached and the bus keeps its order, so
/// only the compiler needs a fence.
#[derive(Clone, Copy)]
pub struct CommandQueue(usize);

impl CommandQueue {
    /// # Safety
    /// Such a queue lies at `address`.
    pub const unsafe fn new(address: usize) -> Self {
        Self(address)
    }

    /// Queues a command, and returns its number.
    ///
    /// # Safety
    /// The queue has room, and the command's memory is the hardware's until it has finished.
    pub unsafe fn push(self, command: [usize; 6]) -> u32 {
        compiler_fence(Ordering::Release);
        for (index, word) in command.into_iter().enumerate() {
            // SAFETY: the caller vouches for the command.
            unsafe { self.register(index).write_volatile(word as u32) };
        }
        // SAFETY: this is the count of started commands.
        unsafe { self.register(0).read_volatile() }
    }

    /// Whether the command with this number has finished.
    pub fn poll(self, number: u32) -> Poll<()> {
        // SAFETY: this is the count of finished commands.
        let finished = unsafe { self.register(1).read_volatile() };
        compiler_fence(Ordering::Acquire);
        if finished.wrapping_sub(number).cast_signed() >= 0 {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Stops the matrix unit, and empties its queue.
    pub fn reset(self) {
        // SAFETY: the hardware only lets go of memory.
        unsafe { self.register(7).write_volatile(1) };
        compiler_fence(Ordering::Acquire);
    }

    fn register(self, index: usize) -> *mut u32 {
        with_exposed_provenance_mut(self.0 + 4 * index)
    }
}
