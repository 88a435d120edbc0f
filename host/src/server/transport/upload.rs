//! Request bodies. They share one pool of bytes and are charged as they arrive, so a stalled upload
//! holds little, whatever length it states. When the pool runs out, an upload waits for another to
//! end or to stall. A stalled one is closed, and a live one never.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

use super::table::{Peer, Phase, ROOM_POLL, ROOM_TIMEOUT, Table};
use crate::server::api_error::ApiError;
use crate::server::shared::Server;

/// For a whole body.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A body, whose capacity is charged to the pool until it is dropped.
#[derive(Default)]
pub(in crate::server) struct Upload {
    bytes: Vec<u8>,
    charge: Option<OwnedSemaphorePermit>,
}

impl Upload {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn grow(&mut self, charge: OwnedSemaphorePermit) {
        let capacity = self.bytes.capacity() + charge.num_permits();
        self.bytes.reserve_exact(capacity - self.bytes.len());
        match &mut self.charge {
            Some(held) => held.merge(charge),
            None => self.charge = Some(charge),
        }
    }
}

/// A body that has not been read yet.
pub(in crate::server) struct RequestBody<'a> {
    incoming: Incoming,
    table: &'a Table,
    peer: &'a Peer,
    is_read: bool,
}

impl<'a> RequestBody<'a> {
    pub(super) fn new(incoming: Incoming, table: &'a Table, peer: &'a Peer) -> Self {
        Self { is_read: incoming.is_end_stream(), incoming, table, peer }
    }

    pub(super) fn is_read(&self) -> bool {
        self.is_read
    }

    pub async fn read(&mut self) -> Result<Upload, ApiError> {
        // Before the first frame is asked for, since that sends `100 Continue`.
        self.check_size(self.incoming.size_hint().lower())?;
        self.peer.enter(Phase::Body);
        let outcome =
            tokio::time::timeout(self.peer.timeout(BODY_TIMEOUT), self.read_frames()).await;
        self.peer.enter(Phase::Answering);
        let upload = self.peer.upload.take().unwrap_or_default();
        outcome.unwrap_or_else(|_| Err(ApiError::too_slow()))?;
        self.is_read = true;
        Ok(upload)
    }

    async fn read_frames(&mut self) -> Result<(), ApiError> {
        let max = self.table.server.settings.body_limit();
        let max_capacity = self.incoming.size_hint().exact().unwrap_or(max) as usize;
        while let Some(frame) = self.incoming.frame().await {
            let frame = frame.map_err(|error| match error.source() {
                Some(cause) => ApiError::malformed(cause),
                None => ApiError::malformed(error),
            })?;
            if let Some(data) = frame.data_ref() {
                self.append(data, max_capacity).await?;
            }
        }
        Ok(())
    }

    async fn append(&self, data: &[u8], max_capacity: usize) -> Result<(), ApiError> {
        // While it is out of the table, it cannot be evicted to make room for itself.
        let mut upload = self.peer.upload.take().unwrap_or_default();
        let length = upload.bytes.len() + data.len();
        self.check_size(length as u64)?;
        if length > upload.bytes.capacity() {
            let capacity = (2 * upload.bytes.capacity()).min(max_capacity).max(length);
            upload.grow(self.charge(capacity - upload.bytes.capacity()).await?);
        }
        upload.bytes.extend_from_slice(data);
        self.peer.upload.replace(Some(upload));
        Ok(())
    }

    /// Answers may have taken the heap that the pool still has permits for.
    async fn charge(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let Server { heap, upload_pool, .. } = &*self.table.server;
        let deadline = Instant::now() + self.peer.timeout(ROOM_TIMEOUT);
        loop {
            // A body is shorter than 4 GiB.
            if bytes as u64 <= heap.unused()
                && let Ok(charge) = Arc::clone(upload_pool).try_acquire_many_owned(bytes as u32)
            {
                return Ok(charge);
            }
            if self.table.evict_stalled_upload() {
                continue;
            }
            // If all the others wait here too, this one's bytes let them go on.
            if !self.table.has_upload() || Instant::now() > deadline {
                return Err(ApiError::memory_full());
            }
            sleep(ROOM_POLL).await;
            // The wait is not the client's doing.
            self.peer.last_read.set(Instant::now());
        }
    }

    fn check_size(&self, bytes: u64) -> Result<(), ApiError> {
        let max = self.table.server.settings.body_limit();
        if bytes > max { Err(ApiError::too_large(max)) } else { Ok(()) }
    }
}
