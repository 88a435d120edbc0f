//! Starts child processes that cannot outlive the host, and takes over the descriptors that such a
//! process inherits.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;
use nix::unistd::{getpid, getppid};

use crate::platform;

/// A child in a process group of its own, so that Ctrl-C reaches the host alone. It is killed when
/// this is dropped, and when the host dies.
#[derive(Debug)]
pub struct ChildGuard {
    child: Child,
    /// The kernel ties a child to the thread that started it, which lives until this is dropped.
    _parent_thread: Sender<()>,
    /// Where the kernel has no such tie.
    _reaper: Option<Reaper>,
}

impl ChildGuard {
    /// The child finds `inherited` under the numbers that they have here.
    pub fn spawn(mut command: Command, inherited: &[BorrowedFd<'_>]) -> io::Result<Self> {
        let inherited: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let host = getpid();
        let prepare = move || {
            platform::die_with_parent()?;
            if getppid() != host {
                return Err(Errno::ESRCH.into());
            }
            for &descriptor in &inherited {
                // SAFETY: this clears the close-on-exec flag of a descriptor that `spawn` borrows.
                Errno::result(unsafe { libc::fcntl(descriptor, libc::F_SETFD, 0) })?;
            }
            Ok(())
        };
        let reaper = (!platform::DIES_WITH_PARENT).then(Reaper::start).transpose()?;
        command.process_group(reaper.as_ref().map_or(0, Reaper::group));
        // SAFETY: `prepare` only makes async-signal-safe calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) };

        let (report, spawned) = mpsc::channel();
        let (parent_thread, released) = mpsc::channel();
        thread::Builder::new().name("board-parent".into()).spawn(move || {
            if report.send(command.spawn()).is_ok() {
                let _ = released.recv();
            }
        })?;
        Ok(Self {
            child: spawned.recv().map_err(io::Error::other)??,
            _parent_thread: parent_thread,
            _reaper: reaper,
        })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// How the child ended. Its descriptors close a moment before that is known.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + Duration::from_millis(500);
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A shell that leads a new process group, and kills it when a pipe from the host closes. That also
/// ends a child that is stopped, or that would never notice, as QEMU would not.
#[derive(Debug)]
struct Reaper(Child);

impl Reaper {
    fn start() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "trap '' HUP; read -r line; kill -s KILL 0"]);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.env_clear().process_group(0).spawn().map(Self)
    }

    fn group(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A private duplicate of a descriptor that the parent left open.
pub fn inherit(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating is harmless for any number, and nothing else owns the duplicate.
    unsafe {
        let duplicate = Errno::result(libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0))?;
        Ok(OwnedFd::from_raw_fd(duplicate))
    }
}
