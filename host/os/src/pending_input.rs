//! Looks at an input without reading it or waiting for it.

use std::os::fd::{AsRawFd, BorrowedFd};

/// The bytes that a pipe, a socket or a file would give at once. Anything else has none.
pub fn pending_bytes(input: BorrowedFd<'_>) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open, and `FIONREAD` writes one `int`.
    let status = unsafe { libc::ioctl(input.as_raw_fd(), libc::FIONREAD, &raw mut count) };
    if status == 0 { count.try_into().unwrap_or(0) } else { 0 }
}
