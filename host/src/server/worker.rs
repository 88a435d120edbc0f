//! The thread that owns the session: lets requests join and leave between passes, and starts the
//! board again if it fails. Requests outlive the board, since the scheduler has all their tokens.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use forebay_driver::engine::EngineError;
use forebay_os::signals;

use super::{ApiError, Permit, Server};
use crate::conversation::{ReplyDelta, ReplyParser};
use crate::error::Cause;
use crate::scheduler::{Request, SequenceSlot};
use crate::{Error, Finish, Options, Session};

/// With no good pass between them. After that the fault is taken to be lasting.
const MAX_RESTARTS: u32 = 3;
/// How often an idle worker looks for a signal.
const IDLE_WATCH: Duration = Duration::from_millis(200);

pub(super) struct Submission {
    pub request: Request,
    pub reply: ReplyParser,
    pub events: Sender<Event>,
    /// Lives for as long as somebody waits for the events.
    pub client: Weak<()>,
    pub arrived: Instant,
    pub _permit: Permit,
}

pub(super) enum Event {
    ReplyDelta(ReplyDelta),
    Done(Outcome),
    Failed(ApiError),
}

pub(super) struct Outcome {
    pub is_cut_short: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

struct Active {
    submission: Submission,
    slot: SequenceSlot,
    tokens: usize,
}

struct Worker<'a> {
    server: &'a Server,
    submissions: Receiver<Submission>,
    waiting: VecDeque<Submission>,
    active: Vec<Active>,
}

pub(super) fn work(
    server: &Server,
    session: Session,
    options: &Options,
    submissions: Receiver<Submission>,
    log: fn(std::fmt::Arguments<'_>),
) -> Result<(), Error> {
    let mut worker = Worker { server, submissions, waiting: VecDeque::new(), active: Vec::new() };
    let outcome = worker.run(session, options, log);
    let outcome = outcome
        .or_else(|error| if signals::stop_request().is_some() { Ok(()) } else { Err(error) });
    worker.reject_all(&outcome.as_ref().map_or_else(ApiError::failed, |()| ApiError::stopping()));
    outcome
}

impl Worker<'_> {
    fn run(
        &mut self,
        mut session: Session,
        options: &Options,
        log: fn(std::fmt::Arguments<'_>),
    ) -> Result<(), Error> {
        let mut restarts = 0;
        while signals::stop_request().is_none() {
            self.admit_submissions(&mut session);
            if self.active.is_empty() {
                continue;
            }
            let Session { engine, scheduler, .. } = &mut session;
            let read_before = engine.totals().disk.streamed_bytes;
            match scheduler.step(engine) {
                Ok(()) => restarts = 0,
                Err(error) if is_boards(&error) && restarts < MAX_RESTARTS => {
                    log(format_args!("{error}\nstarting the board again"));
                    self.server.is_healthy.store(false, Ordering::Relaxed);
                    (session, restarts) = (session.restart(options)?, restarts + 1);
                    self.server.is_healthy.store(true, Ordering::Relaxed);
                    self.server.metrics().restarts += 1;
                    continue;
                }
                Err(error) => return Err(error),
            }
            self.server.metrics().disk_bytes +=
                engine.totals().disk.streamed_bytes.saturating_sub(read_before);
            self.send_tokens(&mut session);
        }
        Ok(())
    }

    /// Lets go of requests whose clients have left, and admits waiting ones. Sleeps if there are none.
    fn admit_submissions(&mut self, Session { engine, scheduler, .. }: &mut Session) {
        if self.active.is_empty() && self.waiting.is_empty() {
            self.waiting.extend(self.submissions.recv_timeout(IDLE_WATCH));
        }
        self.waiting.extend(self.submissions.try_iter());
        let before = self.active.len() + self.waiting.len();
        self.waiting.retain(|submission| submission.client.strong_count() > 0);
        for left in
            self.active.extract_if(.., |active| active.submission.client.strong_count() == 0)
        {
            scheduler.release(left.slot);
        }
        let cancelled = before - self.active.len() - self.waiting.len();

        while let Some(submission) = self.waiting.pop_front_if(|_| scheduler.has_room()) {
            match scheduler.admit(engine, submission.request.clone()) {
                Ok(slot) => self.active.push(Active { submission, slot, tokens: 0 }),
                Err(error) => submission.end(Event::Failed(ApiError::refused(error))),
            }
        }
        let mut metrics = self.server.metrics();
        metrics.cancelled += cancelled;
        (metrics.running, metrics.waiting) = (self.active.len(), self.waiting.len());
    }

    fn send_tokens(&mut self, session: &mut Session) {
        let mut ended = Vec::new();
        for mut active in std::mem::take(&mut self.active) {
            match active.advance(self.server, session) {
                Ok(None) => self.active.push(active),
                Ok(Some(outcome)) => ended.push((active, Event::Done(outcome))),
                Err(error) => ended.push((active, Event::Failed(ApiError::failed(&error)))),
            }
        }
        let mut metrics = self.server.metrics();
        (metrics.running, metrics.timing) = (self.active.len(), session.scheduler.timing);
        for (Active { submission, slot, .. }, last) in ended {
            session.scheduler.release(slot);
            submission.end(last);
        }
    }

    /// Tells every client, and gives their connections a moment to pass it on.
    fn reject_all(self, error: &ApiError) {
        let active = self.active.into_iter().map(|active| active.submission);
        let tell = |submission: Submission| {
            let client = submission.client.clone();
            submission.end(Event::Failed(error.clone()));
            client
        };
        let clients: Vec<_> =
            active.chain(self.waiting).chain(self.submissions.try_iter()).map(tell).collect();
        let since = Instant::now();
        while clients.iter().any(|client| client.strong_count() > 0)
            && since.elapsed().as_secs() < 1
        {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Submission {
    /// The ticket goes first, so that the client's next request finds it free.
    fn end(self, last: Event) {
        drop(self._permit);
        let _ = self.events.send(last);
    }

    fn send(&self, deltas: Vec<ReplyDelta>) {
        let _ = deltas
            .into_iter()
            .try_for_each(|reply_delta| self.events.send(Event::ReplyDelta(reply_delta)));
    }
}

impl Active {
    /// Sends what the last pass yielded, and says how the request ended if it has.
    fn advance(
        &mut self,
        server: &Server,
        session: &mut Session,
    ) -> Result<Option<Outcome>, Error> {
        let (Session { engine, scheduler, .. }, submission) = (session, &mut self.submission);
        while !submission.reply.is_stopped()
            && let Some(token) = scheduler.next_token(engine, self.slot)?
        {
            let mut metrics = server.metrics();
            if self.tokens == 0 {
                metrics.first_tokens += 1;
                metrics.first_token_seconds += submission.arrived.elapsed().as_secs_f64();
                metrics.cached_tokens += scheduler.cached_tokens(self.slot);
            }
            metrics.generated_tokens += 1;
            self.tokens += 1;
            let deltas = submission.reply.push(token);
            submission.send(deltas);
        }
        let finish = scheduler.finish(self.slot);
        if finish.is_none() && !submission.reply.is_stopped() {
            return Ok(None);
        }
        let deltas = submission.reply.finish();
        submission.send(deltas);
        Ok(Some(Outcome {
            is_cut_short: !submission.reply.is_stopped() && finish != Some(Finish::StopToken),
            prompt_tokens: submission.request.prompt.len(),
            cached_tokens: scheduler.cached_tokens(self.slot),
            completion_tokens: self.tokens,
        }))
    }
}

fn is_boards(error: &Error) -> bool {
    matches!(error.cause(), Cause::Engine(EngineError::Device(_)))
}
