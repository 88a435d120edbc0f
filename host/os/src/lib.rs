//! The system calls that the standard library does not make: shared memory, direct I/O and io_uring,
//! doorbells, child processes, signals, cgroup limits, ulimits, a count of the heap, and MPI.

pub mod doorbell;
pub mod heap;
pub mod limits;
pub mod linkage;
mod mapping;
pub mod page_cache;
mod pending_input;
pub mod process;
mod procfs;
pub mod ranks;
mod replace;
pub mod signals;
pub mod ulimit;
mod unmapped;
#[cfg(all(target_os = "linux", not(feature = "posix")))]
pub mod uring;
mod watchdog;
mod weight_file;

/// Linux's own calls, or the plain POSIX ones that stand in for them.
#[cfg_attr(all(target_os = "linux", not(feature = "posix")), path = "platform/linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), feature = "posix"), path = "platform/posix.rs")]
pub mod platform;

pub use mapping::{HUGE_PAGE, Mapping, SharedMemory, Span, page_bytes, page_slack};
pub use pending_input::pending_bytes;
pub use replace::{PendingFile, replace_file};
pub use unmapped::UnmappedMemory;
pub use watchdog::Watchdog;
pub use weight_file::{FileIdentity, WeightFile};
