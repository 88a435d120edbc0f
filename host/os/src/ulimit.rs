//! The resource limits of this process (`ulimit`), and what it takes to end in order under them.

use std::sync::OnceLock;
use std::{fmt, io, panic};

use forebay_shared::size::Size;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::{heap, platform};

/// A limit that a run can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ulimit {
    /// `ulimit -v`: all mappings, shared memory included.
    AddressSpace,
    /// `ulimit -d`: the heap and the stacks of threads, but no shared memory.
    Data,
    /// `ulimit -f`: the size of each file, and of each piece of shared memory.
    FileSize,
    /// `ulimit -n`: descriptors.
    OpenFiles,
}

impl Ulimit {
    /// The soft limit, in bytes or descriptors, if there is one.
    #[allow(clippy::useless_conversion, reason = "the type differs between systems")]
    pub fn get(self) -> Option<u64> {
        let resource = match self {
            Self::AddressSpace => Resource::RLIMIT_AS,
            Self::Data => Resource::RLIMIT_DATA,
            Self::FileSize => Resource::RLIMIT_FSIZE,
            Self::OpenFiles => Resource::RLIMIT_NOFILE,
        };
        let (soft, _) = getrlimit(resource).ok()?;
        u64::try_from(soft).ok().filter(|_| soft != RLIM_INFINITY)
    }

    /// The errors with which system calls fail at this limit.
    pub fn errors(self) -> impl Iterator<Item = io::Error> {
        let numbers: &[i32] = match self {
            // A thread that gets no stack fails with `EAGAIN`.
            Self::AddressSpace | Self::Data => &[libc::ENOMEM, libc::EAGAIN],
            Self::FileSize => &[libc::EFBIG],
            Self::OpenFiles => &[libc::EMFILE],
        };
        numbers.iter().map(|&number| io::Error::from_raw_os_error(number))
    }
}

/// The command with the limit's value, and what it limits.
impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.get().unwrap_or(u64::MAX);
        let size = Size(value);
        match self {
            Self::AddressSpace => write!(f, "`ulimit -v` limits the address space to {size}"),
            Self::Data => write!(f, "`ulimit -d` limits the heap and the stacks to {size}"),
            Self::FileSize => write!(f, "`ulimit -f` limits files and shared memory to {size}"),
            Self::OpenFiles => write!(f, "`ulimit -n` limits the open files to {value}"),
        }
    }
}

/// What this process may still map, if `ulimit -v` is set.
pub fn free_address_space() -> Option<u64> {
    /// A guess at the code and the libraries, where the system does not say.
    const FALLBACK_BYTES: u64 = 64 << 20;
    let limit = Ulimit::AddressSpace.get()?;
    Some(limit.saturating_sub(platform::mapped_bytes().unwrap_or(FALLBACK_BYTES)))
}

/// Fails as the kernel would, but without the SIGXFSZ that kills a program by default.
pub(crate) fn check_file_size(bytes: u64) -> io::Result<()> {
    match Ulimit::FileSize.get() {
        Some(limit) if bytes > limit => Err(io::Error::from_raw_os_error(libc::EFBIG)),
        _ => Ok(()),
    }
}

/// The message and the exit status for a heap that is full.
static OUT_OF_MEMORY: OnceLock<(String, i32)> = OnceLock::new();

fn exit_out_of_memory() {
    if let Some((message, status)) = OUT_OF_MEMORY.get() {
        // SAFETY: both calls are async-signal-safe, and the message lives as long as the process.
        unsafe {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(*status);
        }
    }
}

/// A failed allocation aborts. For any other cause this returns, and the abort goes on.
extern "C" fn on_abort(_: libc::c_int) {
    if heap::has_run_out() {
        exit_out_of_memory();
    }
}

/// For the start of a program: a write past `ulimit -f` then fails in place of killing it, and a heap
/// or a stack that reaches `ulimit -v` or `-d` ends it with `status` and an error that names the limit.
pub fn end_in_order_at_limits(status: i32) {
    // SAFETY: ignoring a signal runs no code.
    let _ = unsafe { nix::sys::signal::signal(Signal::SIGXFSZ, SigHandler::SigIgn) };

    let limits = [Ulimit::AddressSpace, Ulimit::Data].into_iter().filter(|it| it.get().is_some());
    let advice: String = limits.map(|limit| format!("  {limit}; raise it\n")).collect();
    if advice.is_empty() {
        return;
    }
    platform::use_one_malloc_arena();
    let _ = OUT_OF_MEMORY.set((format!("error: out of memory\n{advice}"), status));
    let action =
        SigAction::new(SigHandler::Handler(on_abort), SaFlags::SA_RESETHAND, SigSet::empty());
    // SAFETY: the handler reads two atomics, and makes async-signal-safe calls.
    let _ = unsafe { sigaction(Signal::SIGABRT, &action) };

    // The standard library panics when a thread gets no stack, or none for its signals.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        if message.starts_with("failed to spawn thread") || message.contains("alternative stack") {
            exit_out_of_memory();
        }
        report(panic);
    }));
}
