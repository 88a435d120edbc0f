//! HTTP/1.1 with hyper, on one thread. Every connection is bounded in memory and in time, and
//! their number is capped, so that clients which send or read nothing cost the others nothing.
//!
//! | module | holds |
//! |---|---|
//! | this one | the listener and its event loop |
//! | [`limits`] | the caps on connections, within the process's descriptors |
//! | [`table`] | what each connection is doing, and which one to close for room |
//! | [`connection`] | one connection's life, with its timeouts |
//! | [`socket`] | the stream that hyper sees, which reports its progress |
//! | [`upload`] | request bodies, charged as their bytes arrive |
//! | [`response`] | responses and their headers |

mod connection;
mod limits;
mod response;
mod socket;
mod table;
mod upload;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{self, Runtime};
use tokio::task::{self, LocalSet};

pub(super) use self::limits::ConnectionLimits;
pub(super) use self::response::{EVENT_STREAM, JSON, Response, no_content, streamed, whole};
use self::table::Table;
pub(super) use self::upload::{RequestBody, Upload};
use super::shared::Server;

/// A client that finds the backlog full waits a second before it tries again.
const BACKLOG: u32 = 1024;
/// The wait after a failed `accept`, as when the system is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub(super) struct Transport {
    server: Arc<Server>,
    listener: TcpListener,
    limits: ConnectionLimits,
    runtime: Runtime,
}

impl Transport {
    pub fn new(
        server: Arc<Server>,
        listener: std::net::TcpListener,
        limits: ConnectionLimits,
    ) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        listener.set_nonblocking(true)?;
        // A connection inherits the listener's buffer sizes, which bound its first window too.
        let socket = TcpSocket::from_std_stream(std::net::TcpStream::from(OwnedFd::from(listener)));
        let buffer_bytes = server.settings.socket_buffer_bytes() as u32;
        socket.set_recv_buffer_size(buffer_bytes)?;
        socket.set_send_buffer_size(buffer_bytes)?;
        let listener = runtime.block_on(async { socket.listen(BACKLOG) })?;
        Ok(Self { server, listener, limits, runtime })
    }

    /// Serves until the process ends.
    pub fn run(self) {
        let table = Rc::new(Table::new(self.server, self.limits));
        LocalSet::new().block_on(&self.runtime, async {
            loop {
                let Ok((stream, _)) = self.listener.accept().await else {
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                };
                let entry = table.add();
                let peer = Rc::clone(&entry.peer);
                peer.set_task(task::spawn_local(connection::serve(entry, stream)).abort_handle());
                // An evicted connection closes now, and a flood cannot keep the others waiting.
                task::yield_now().await;
            }
        })
    }
}
