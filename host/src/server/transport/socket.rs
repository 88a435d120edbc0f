//! The stream and the response body that hyper sees. Both report their progress to the
//! connection's [`Peer`], from which its timeouts and its place in the eviction order follow.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::response::ResponseBody;
use super::table::{Peer, Phase};
use crate::server::request_log::Record;

pub(super) struct Socket {
    stream: Rc<RefCell<TcpStream>>,
    peer: Rc<Peer>,
    /// hyper has tried to refuse a head that it could not parse. That response has no body, so it
    /// is dropped, and the connection writes its own.
    pub owes_refusal: bool,
}

impl Socket {
    pub fn new(stream: Rc<RefCell<TcpStream>>, peer: Rc<Peer>) -> Self {
        Self { stream, peer, owes_refusal: false }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Otherwise the kernel would keep the unsent bytes for minutes, outside every cap.
        if self.peer.blocked_since.get().is_some() {
            let _ = self.stream.borrow().set_zero_linger();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut *self.stream.borrow_mut()).poll_read(context, buffer))?;
        if buffer.filled().len() > before {
            self.peer.last_read.set(Instant::now());
            if self.peer.phase() == Phase::Idle {
                self.peer.enter(Phase::Head);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if matches!(self.peer.phase(), Phase::Idle | Phase::Head) {
            self.owes_refusal = true;
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        let written = Pin::new(&mut *self.stream.borrow_mut()).poll_write_vectored(context, slices);
        let blocked_since = &self.peer.blocked_since;
        blocked_since
            .set(written.is_pending().then(|| blocked_since.get().unwrap_or_else(Instant::now)));
        written
    }

    /// Otherwise hyper would copy each whole answer into its own buffer, and keep that.
    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this when its buffer is empty.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.peer.phase() == Phase::Flushing {
            self.peer.enter(Phase::Idle);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.borrow_mut()).poll_shutdown(context)
    }
}

/// A response's body, which hyper drops when it has taken the last byte.
pub(super) struct TrackedBody {
    pub body: ResponseBody,
    pub peer: Rc<Peer>,
    /// The request is logged when this goes.
    pub _record: Rc<Record>,
}

impl Body for TrackedBody {
    type Data = <ResponseBody as Body>::Data;
    type Error = <ResponseBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        if self.peer.phase() == Phase::Answering {
            self.peer.enter(Phase::Flushing);
        }
    }
}
