//! Why a core gives up its task, and how that reaches the first core.

use core::cell::UnsafeCell;

use forebay_shared::device::{Failure, HardwareFault};

use crate::atomics::Lock;
use crate::sram::OutOfSram;

#[derive(Clone, Copy, Debug)]
pub(super) enum TaskError {
    OutOfSram(OutOfSram),
    Dma(HardwareFault),
    Engine(HardwareFault),
}

impl From<OutOfSram> for TaskError {
    fn from(shortfall: OutOfSram) -> Self {
        Self::OutOfSram(shortfall)
    }
}

/// A task does not know its operation: [`in_operation`] fills that in.
impl From<TaskError> for Failure {
    fn from(error: TaskError) -> Self {
        match error {
            TaskError::OutOfSram(shortfall) => shortfall.into(),
            TaskError::Dma(fault) => Self::DmaFault { op: 0, fault },
            TaskError::Engine(fault) => Self::EngineFault { op: 0, fault },
        }
    }
}

/// The failure, with the operation's place if it is a hardware fault.
pub(super) fn in_operation(mut failure: Failure, index: u32) -> Failure {
    if let Failure::DmaFault { op, .. } | Failure::EngineFault { op, .. } = &mut failure {
        *op = index;
    }
    failure
}

/// The first error of any core.
#[derive(Default)]
pub(super) struct FirstError {
    /// Never unlocked.
    first: Lock,
    error: UnsafeCell<Option<TaskError>>,
}

// SAFETY: only the core that takes `first` writes `error`, and only the owner reads it.
unsafe impl Sync for FirstError {}

impl FirstError {
    pub fn report(&self, error: TaskError) {
        if self.first.try_lock() {
            // SAFETY: no other core gets here.
            unsafe { *self.error.get() = Some(error) };
        }
    }

    pub fn into_result(self) -> Result<(), TaskError> {
        self.error.into_inner().map_or(Ok(()), Err)
    }
}
