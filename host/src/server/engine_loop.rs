//! The engine loop, which owns the session: admits and releases requests between steps, and
//! restarts a board that fails. Requests outlive the board, since the scheduler has all their
//! tokens.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use forebay_driver::engine::EngineError;
use forebay_os::signals;

use super::api_error::ApiError;
use super::shared::Server;
use super::submission::{Event, Outcome, Submission};
use crate::error::Cause;
use crate::scheduler::SequenceSlot;
use crate::{Error, Finish, Options, Session};

/// With no good step between them. After that the fault is taken to be permanent.
const MAX_RESTARTS: u32 = 3;
/// How often an idle loop looks for a signal.
const IDLE_POLL: Duration = Duration::from_millis(200);

struct Active {
    submission: Submission,
    slot: SequenceSlot,
    tokens: usize,
}

struct EngineLoop<'a> {
    server: &'a Server,
    submissions: Receiver<Submission>,
    waiting: VecDeque<Submission>,
    active: Vec<Active>,
}

pub(super) fn run(
    server: &Server,
    session: Session,
    options: &Options,
    submissions: Receiver<Submission>,
) -> Result<(), Error> {
    let mut engine_loop =
        EngineLoop { server, submissions, waiting: VecDeque::new(), active: Vec::new() };
    let outcome = engine_loop.run(session, options);
    let outcome = outcome
        .or_else(|error| if signals::stop_request().is_some() { Ok(()) } else { Err(error) });
    engine_loop
        .reject_all(&outcome.as_ref().map_or_else(ApiError::failed, |()| ApiError::stopping()));
    outcome
}

impl EngineLoop<'_> {
    fn run(&mut self, mut session: Session, options: &Options) -> Result<(), Error> {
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
                Err(error) if is_board_failure(&error) && restarts < MAX_RESTARTS => {
                    (self.server.settings.log)(format_args!("{error}\nrestarting the board"));
                    self.server.is_healthy.store(false, Ordering::Relaxed);
                    session = restart(session, options)?;
                    restarts += 1;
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

    /// Cancels requests whose clients have left, and admits waiting ones. Sleeps if there are none.
    fn admit_submissions(&mut self, Session { engine, scheduler, .. }: &mut Session) {
        if self.active.is_empty() && self.waiting.is_empty() {
            self.waiting.extend(self.submissions.recv_timeout(IDLE_POLL));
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
        metrics.running = self.active.len();
        metrics.waiting = self.waiting.len();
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
        metrics.running = self.active.len();
        metrics.timing = session.scheduler.timing;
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

impl Active {
    /// Sends what the last step yielded, and says how the request ended if it has.
    fn advance(
        &mut self,
        server: &Server,
        session: &mut Session,
    ) -> Result<Option<Outcome>, Error> {
        let Session { engine, scheduler, .. } = session;
        let submission = &mut self.submission;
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
            is_truncated: !submission.reply.is_stopped() && finish != Some(Finish::StopToken),
            prompt_tokens: submission.request.prompt.len(),
            cached_tokens: scheduler.cached_tokens(self.slot),
            completion_tokens: self.tokens,
        }))
    }
}

/// The same session on a new board. Its requests continue once their tokens are prefilled again.
fn restart(session: Session, options: &Options) -> Result<Session, Error> {
    let Session { engine, budget, model, scheduler, gpu, why_no_gpu } = session;
    // The old board's memory goes first, and the same budget gives the same plan.
    drop(engine);
    let options = options.clone().memory(budget.memory);
    // `auto` times the GPU, and a second trial could decide otherwise.
    let options = match (gpu, why_no_gpu) {
        (Some(gpu), _) => options.engine(format!("vulkan:{}", gpu.number)),
        (None, Some(_)) => options.engine("cpu"),
        (None, None) => options,
    };
    let restarted = model.load(&options)?;
    Ok(Session { scheduler, budget, ..restarted })
}

fn is_board_failure(error: &Error) -> bool {
    matches!(error.cause(), Cause::Engine(EngineError::Device(_)))
}
