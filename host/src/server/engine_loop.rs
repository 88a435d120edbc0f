//! The engine loop, which owns the session: admits, pauses and releases requests between steps, and
//! restarts a board that fails. Requests outlive the board, since the session has all their
//! tokens.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use forebay_os::signals;
use tokio::sync::OwnedSemaphorePermit;

use super::answer::{Answer, TOKEN_BYTES};
use super::api_error::ApiError;
use super::events::{Event, EventSender};
use super::shared::Server;
use crate::chat::ReplyParser;
use crate::{Error, Request, RequestId, Session};

/// With no good step between them. After that the fault is taken to be permanent.
const MAX_RESTARTS: u32 = 3;
/// How often an idle loop looks for a signal.
const IDLE_POLL: Duration = Duration::from_millis(200);
/// How long the last responses may take to leave when the server stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// A request as a connection hands it to the engine loop.
pub(super) struct Submission {
    pub request: Request,
    pub reply: ReplyParser,
    /// See [`ResponseWriter::text_copies`](super::completion::ResponseWriter::text_copies).
    pub text_copies: usize,
    pub events: EventSender,
    pub arrived: Instant,
    pub permit: Arc<OwnedSemaphorePermit>,
}

struct EngineLoop<'a> {
    server: &'a Server,
    submissions: Receiver<Submission>,
    waiting: VecDeque<(Answer, Request)>,
    active: Vec<(Answer, RequestId)>,
    /// Requests whose clients read too slowly. They have given up their sequence slots.
    paused: Vec<(Answer, RequestId)>,
}

pub(super) fn run(
    server: &Server,
    session: Session,
    submissions: Receiver<Submission>,
) -> Result<(), Error> {
    let mut engine_loop = EngineLoop {
        server,
        submissions,
        waiting: VecDeque::new(),
        active: Vec::new(),
        paused: Vec::new(),
    };
    let outcome = engine_loop.run(session);
    let outcome = outcome
        .or_else(|error| if signals::stop_request().is_some() { Ok(()) } else { Err(error) });
    engine_loop
        .reject_all(&outcome.as_ref().map_or_else(ApiError::failed, |()| ApiError::stopping()));
    let since = Instant::now();
    while server.open_responses.load(Ordering::Relaxed) > 0 && since.elapsed() < STOP_TIMEOUT {
        thread::sleep(Duration::from_millis(5));
    }
    outcome
}

impl EngineLoop<'_> {
    fn run(&mut self, mut session: Session) -> Result<(), Error> {
        let mut restarts = 0;
        while signals::stop_request().is_none() {
            self.cancel_abandoned(&mut session)?;
            if self.admit(&mut session)? {
                // Forced tokens need no step, and are then computed with the prompt.
                self.send_tokens(&mut session)?;
            }
            self.shrink_prefix_cache(&mut session);
            if self.active.is_empty() {
                if self.waiting.is_empty() {
                    thread::park_timeout(IDLE_POLL);
                }
                continue;
            }
            match session.step() {
                Ok(()) => restarts = 0,
                Err(error) if error.is_board_failure() && restarts < MAX_RESTARTS => {
                    (self.server.settings.log)(format_args!("{error}\nrestarting the board"));
                    self.server.is_healthy.store(false, Ordering::Relaxed);
                    session = session.restart()?;
                    restarts += 1;
                    self.server.is_healthy.store(true, Ordering::Relaxed);
                    self.server.metrics().restarts += 1;
                    continue;
                }
                Err(error) => return Err(error),
            }
            self.send_tokens(&mut session)?;
        }
        Ok(())
    }

    /// Takes in the new requests, and drops all whose clients have left.
    fn cancel_abandoned(&mut self, session: &mut Session) -> Result<(), Error> {
        self.waiting.extend(self.submissions.try_iter().map(Answer::new));
        let before = self.requests();
        self.waiting.retain(|(answer, _)| answer.events.has_client());
        for submitted in [&mut self.paused, &mut self.active] {
            for (_, id) in submitted.extract_if(.., |(answer, _)| !answer.events.has_client()) {
                session.release(id)?;
            }
        }
        self.server.metrics().cancelled += before - self.requests();
        Ok(())
    }

    /// Fills the free sequence slots, first with paused requests whose clients have caught up.
    /// Returns whether any request is new.
    fn admit(&mut self, session: &mut Session) -> Result<bool, Error> {
        while session.has_room()
            && let Some(index) = self.paused.iter().position(|(it, _)| it.events.is_drained())
        {
            session.resume(self.paused[index].1)?;
            self.active.push(self.paused.remove(index));
        }
        let before = self.active.len();
        while let Some((answer, request)) = self.waiting.pop_front_if(|_| session.has_room()) {
            match session.submit(request) {
                Ok(id) => self.active.push((answer, id)),
                Err(error) => answer.end(Event::Failed(ApiError::refused(error))),
            }
        }
        self.update_gauges();
        Ok(self.active.len() > before)
    }

    /// The tokens of idle sequences are on the heap too, and must not crowd out new requests. Those
    /// that together could not fill a quarter of the share are never evicted.
    fn shrink_prefix_cache(&self, session: &mut Session) {
        let Server { heap, settings, .. } = self.server;
        heap.set_exempt(session.index_bytes());
        let quarter = settings.heap_bytes() / 4;
        let min_tokens = 1 + quarter as usize / session.sequences() / TOKEN_BYTES;
        let is_short = || heap.unused() < 2 * quarter && !heap.has_reservations();
        while is_short() && session.evict_cached_prefix(min_tokens) {}
    }

    fn send_tokens(&mut self, session: &mut Session) -> Result<(), Error> {
        let mut ended = Vec::new();
        for (mut answer, id) in std::mem::take(&mut self.active) {
            // One step may score a backlog's worth of tokens, which is no sign of a slow reader.
            let was_full = answer.events.is_full();
            let last = match answer.advance(self.server, session, id) {
                Ok(None) if was_full && answer.events.is_full() => {
                    session.pause(id)?;
                    self.paused.push((answer, id));
                    continue;
                }
                Ok(None) => {
                    self.active.push((answer, id));
                    continue;
                }
                Ok(Some(outcome)) => Event::Done(outcome),
                Err(error) => Event::Failed(error),
            };
            session.release(id)?;
            ended.push((answer, last));
        }
        // A client that has its answer finds it in the metrics.
        self.update_gauges();
        self.server.metrics().counters = session.counters();
        ended.into_iter().for_each(|(answer, last)| answer.end(last));
        Ok(())
    }

    fn requests(&self) -> usize {
        self.waiting.len() + self.active.len() + self.paused.len()
    }

    fn update_gauges(&self) {
        let mut metrics = self.server.metrics();
        metrics.running = self.active.len();
        metrics.waiting = self.waiting.len();
        metrics.paused = self.paused.len();
    }

    fn reject_all(self, error: &ApiError) {
        let new = self.submissions.try_iter().map(Answer::new);
        let waiting = self.waiting.into_iter().chain(new).map(|(answer, _)| answer);
        let active = self.active.into_iter().map(|(answer, _)| answer);
        let paused = self.paused.into_iter().map(|(answer, _)| answer);
        for answer in active.chain(paused).chain(waiting) {
            answer.end(Event::Failed(error.clone()));
        }
    }
}
