//! Turns SIGINT and SIGTERM into a request to stop, so that a run can end in order.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static CAUGHT: AtomicI32 = AtomicI32::new(0);

extern "C" fn record_stop(signal: libc::c_int) {
    CAUGHT.store(signal, Ordering::Relaxed);
}

/// From now on the first of each signal is only recorded. A second one ends the process at once.
pub fn catch_stop_requests() -> io::Result<()> {
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_RESTART;
    let action = SigAction::new(SigHandler::Handler(record_stop), flags, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// The signal that asked to stop. Never any in a program that does not catch them.
pub fn stop_request() -> Option<i32> {
    Some(CAUGHT.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn record_interrupt(_: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

/// While this lives, Ctrl-C is only recorded, and does not abort a step.
pub struct Interrupts {
    before: Option<SigAction>,
}

impl Interrupts {
    /// Installs the handler, and forgets any earlier Ctrl-C.
    pub fn catch() -> Self {
        let handler = SigHandler::Handler(record_interrupt);
        let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
        INTERRUPTED.store(false, Ordering::Relaxed);
        // SAFETY: the handler only stores to an atomic.
        Self { before: unsafe { sigaction(Signal::SIGINT, &action) }.ok() }
    }

    /// Whether Ctrl-C has been pressed since.
    pub fn is_pending(&self) -> bool {
        INTERRUPTED.load(Ordering::Relaxed)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        if let Some(before) = &self.before {
            // SAFETY: this action was in place before.
            let _ = unsafe { sigaction(Signal::SIGINT, before) };
        }
    }
}
