//! The calls to the operating system that the standard library does not make.

pub(crate) mod doorbell;
mod far;
pub(crate) mod limits;
mod mapping;
#[cfg(feature = "hub")]
pub(crate) mod page_cache;
pub(crate) mod process;
pub(crate) mod ranks;
mod replace;
pub(crate) mod signals;
#[cfg(all(target_os = "linux", not(feature = "posix")))]
pub(crate) mod uring;
mod watchdog;

/// Linux's own calls, or the plain POSIX ones that stand in for them.
#[cfg_attr(all(target_os = "linux", not(feature = "posix")), path = "platform/linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), feature = "posix"), path = "platform/posix.rs")]
pub(crate) mod platform;

pub(crate) use far::FarMemory;
pub(crate) use mapping::{HUGE_PAGE, Mapping, SharedMemory, Span, page_bytes};
pub(crate) use replace::replace_file;
pub(crate) use watchdog::Watchdog;
