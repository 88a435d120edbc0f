//! The doorbell: an interrupt line in both directions, made of a socket pair.
//!
//! A socket, not an eventfd, because it also says when the other side has died, and because QEMU
//! takes one as a UART. The bytes mean nothing.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// One end of a doorbell. Its descriptor is readable when the other end has rung or hung up.
#[derive(Debug)]
pub struct Doorbell(UnixStream);

impl Doorbell {
    /// Both ends of a new doorbell.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far_end) = UnixStream::pair()?;
        Ok((Self::new(near.into())?, Self::new(far_end.into())?))
    }

    /// An end that was made elsewhere, such as an inherited one.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Wakes the other end. It never blocks, and several rings may arrive as one.
    pub fn ring(&self) {
        // A full socket has been rung already, and `acknowledge` reports a closed one.
        let _ = (&self.0).write(&[1]);
    }

    /// Clears the rings so far. Returns false if the other end is closed.
    pub fn acknowledge(&self) -> bool {
        match (&self.0).read(&mut [0; 256]) {
            Ok(count) => count > 0,
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    /// Sleeps until the other end rings or a signal comes, and clears the rings. Returns false if the
    /// other end is closed.
    pub fn wait(&self) -> bool {
        wait([self.as_fd()], None).is_ok() && self.acknowledge()
    }

    /// Closes the socket for both ends, whoever else holds its descriptor.
    pub fn hang_up(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until a descriptor can be read, a signal comes or the time is up; says which can be read.
pub fn wait<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
    sleep(&mut polled, timeout).map(|()| polled.map(is_ready))
}

/// As [`wait`], for any number of descriptors.
pub fn wait_for_any<'a>(
    descriptors: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
    sleep(&mut polled, Some(timeout)).map(|()| polled.into_iter().map(is_ready).collect())
}

fn is_ready(polled: PollFd<'_>) -> bool {
    polled.any().unwrap_or(true)
}

fn sleep(polled: &mut [PollFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let timeout =
        timeout.map_or(PollTimeout::NONE, |time| time.try_into().unwrap_or(PollTimeout::MAX));
    match poll(polled, timeout) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
