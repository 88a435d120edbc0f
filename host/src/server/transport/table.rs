//! The table of open connections: what each is doing, and which one to close when a cap is reached.
//!
//! Silent connections have a cap of their own, so that a flood of them closes no other kind. A
//! connection that waits for the model is never closed for room, nor one whose body still arrives:
//! a newcomer waits until such an upload has ended or stalled.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use super::limits::ConnectionLimits;
use super::upload::Upload;
use crate::server::shared::Server;

/// An upload of which nothing has come for this long has stalled. It outlasts a lost packet.
const STALL: Duration = Duration::from_secs(1);
/// How long a newcomer waits for room, and how often it looks.
pub(super) const ROOM_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const ROOM_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has sent nothing, and has no buffers yet.
    Silent,
    /// Between two requests.
    Idle,
    /// A request's head is arriving.
    Head,
    /// A request's body is arriving.
    Body,
    /// From a whole request until its response's last byte is in hyper's buffer.
    Answering,
    /// From then until the kernel has that byte.
    Flushing,
    /// Our side is shut, and what still arrives is discarded.
    Closing,
}

impl Phase {
    fn owes_response(self) -> bool {
        matches!(self, Self::Answering | Self::Flushing)
    }
}

/// What a connection's task and the table share.
pub(super) struct Peer {
    server: Arc<Server>,
    phase: Cell<Phase>,
    /// When the phase began.
    since: Cell<Instant>,
    pub last_read: Cell<Instant>,
    /// Since when the client has taken none of what there is to send.
    pub blocked_since: Cell<Option<Instant>>,
    /// The body so far. It is here so that an eviction frees it at once.
    pub upload: RefCell<Option<Upload>>,
    task: OnceCell<AbortHandle>,
}

impl Peer {
    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn since(&self) -> Instant {
        self.since.get()
    }

    pub fn enter(&self, phase: Phase) {
        self.since.set(Instant::now());
        let open_responses = &self.server.open_responses;
        match (self.phase.replace(phase).owes_response(), phase.owes_response()) {
            (false, true) => _ = open_responses.fetch_add(1, Relaxed),
            (true, false) => _ = open_responses.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    pub fn set_task(&self, task: AbortHandle) {
        let _ = self.task.set(task);
    }

    /// One of the timeouts for a client, as the settings scale it.
    pub fn timeout(&self, usual: Duration) -> Duration {
        usual * self.server.settings.timeout_scale
    }

    fn has_stalled(&self) -> bool {
        self.last_read.get().elapsed() >= self.timeout(STALL)
    }

    /// Whether closing it now might reset a client that is still sending.
    fn is_receiving(&self) -> bool {
        matches!(self.phase(), Phase::Body | Phase::Closing) && !self.has_stalled()
    }

    /// The lowest goes first: idle connections, then the stalest requests, then stalled readers.
    fn eviction_order(&self) -> Option<(u8, Instant)> {
        match (self.phase(), self.blocked_since.get()) {
            (Phase::Silent, _) => None,
            _ if self.is_receiving() => None,
            (Phase::Idle | Phase::Closing, _) => Some((0, self.since())),
            (Phase::Head | Phase::Body, _) => Some((1, self.last_read.get())),
            (Phase::Answering | Phase::Flushing, since) => Some((2, since?)),
        }
    }
}

pub(super) struct Table {
    pub server: Arc<Server>,
    limits: ConnectionLimits,
    /// In the order of their arrival.
    peers: RefCell<Vec<Rc<Peer>>>,
}

/// A connection's place in the table, until it is dropped.
pub(super) struct Entry {
    pub table: Rc<Table>,
    pub peer: Rc<Peer>,
}

impl Table {
    pub fn new(server: Arc<Server>, limits: ConnectionLimits) -> Self {
        Self { server, limits, peers: RefCell::default() }
    }

    /// Adds a silent connection. At their cap, it takes the place of the oldest.
    pub fn add(self: &Rc<Self>) -> Entry {
        if self.silent_connections() >= self.limits.silent {
            self.evict(|peer| (peer.phase() == Phase::Silent).then(|| peer.since()));
        }
        let now = Instant::now();
        let peer = Rc::new(Peer {
            server: Arc::clone(&self.server),
            phase: Phase::Silent.into(),
            since: now.into(),
            last_read: now.into(),
            blocked_since: None.into(),
            upload: None.into(),
            task: OnceCell::new(),
        });
        self.peers.borrow_mut().push(Rc::clone(&peer));
        Entry { table: Rc::clone(self), peer }
    }

    /// Counts a connection that has begun to send as active. Returns whether there was room.
    pub async fn activate(&self, peer: &Peer) -> bool {
        let deadline = Instant::now() + peer.timeout(ROOM_TIMEOUT);
        while self.active_connections() >= self.limits.active && !self.evict(Peer::eviction_order) {
            if Instant::now() > deadline || !self.any(Peer::is_receiving) {
                return false;
            }
            sleep(ROOM_POLL).await;
        }
        peer.enter(Phase::Head);
        true
    }

    /// Frees the body that has stalled for longest. Returns whether there was one.
    pub fn evict_stalled_upload(&self) -> bool {
        let is_stalled = |peer: &Peer| peer.upload.borrow().is_some() && peer.has_stalled();
        self.evict(|peer| is_stalled(peer).then(|| peer.last_read.get()))
    }

    /// Whether a body waits for its client, and so will soon be complete or stalled.
    pub fn has_upload(&self) -> bool {
        self.any(|peer| peer.upload.borrow().is_some())
    }

    fn any(&self, test: impl Fn(&Peer) -> bool) -> bool {
        self.peers.borrow().iter().any(|peer| test(peer))
    }

    fn active_connections(&self) -> usize {
        self.peers.borrow().len() - self.silent_connections()
    }

    fn silent_connections(&self) -> usize {
        self.peers.borrow().iter().filter(|peer| peer.phase() == Phase::Silent).count()
    }

    /// Closes the connection with the lowest key, if any has one.
    fn evict<K: Ord>(&self, key: impl Fn(&Peer) -> Option<K>) -> bool {
        let mut peers = self.peers.borrow_mut();
        let keyed = peers.iter().enumerate().filter_map(|(index, peer)| Some((key(peer)?, index)));
        let Some((_, index)) = keyed.min() else { return false };
        let peer = peers.remove(index);
        peer.upload.take();
        peer.task.get().inspect(|task| task.abort());
        self.server.metrics().evicted_connections += 1;
        true
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.peer.enter(Phase::Closing);
        self.table.peers.borrow_mut().retain(|peer| !Rc::ptr_eq(peer, &self.peer));
    }
}
