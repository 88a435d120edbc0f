//! Concurrent requests: the scheduler's continuous batching, behind ids that cannot be misused.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Session;
use crate::error::Error;
use crate::sampler::Token;
use crate::scheduler::{Counters, Finish, Preempted, Request, Running, SequenceSlot};

/// Names a request from [`Session::submit`] until [`Session::release`].
///
/// No two requests of a process get the same. Every method refuses one that was released, or that
/// is another session's, with [`ErrorKind::Usage`](crate::ErrorKind::Usage).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

/// Where a submitted request is.
pub(super) enum Place {
    Running(SequenceSlot),
    Paused(Preempted),
}

/// Concurrent requests. Submit as many as there are [sequences](crate::Options::sequences), then in
/// turn run a [`step`](Self::step) and take each request's [tokens](Self::next_token). A request
/// gets the tokens that it would get alone.
impl Session {
    /// Whether a sequence is free, for [`submit`](Self::submit) or [`resume`](Self::resume).
    pub fn has_room(&self) -> bool {
        self.requests.is_empty() || self.scheduler.has_room()
    }

    /// Adds a request to the batch, where it holds a sequence until its
    /// [`release`](Self::release). It is refused if it fails its [`check`](Request::check), or if
    /// there is no [room](Self::has_room).
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        self.check_room()?;
        if self.requests.is_empty() {
            // The request of the last `Generation` is still there.
            self.scheduler.release_all();
        }
        let slot = self.scheduler.admit(&self.engine, request)?;
        let id = RequestId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        self.requests.insert(id, Place::Running(slot));
        Ok(id)
    }

    /// Runs one forward pass for the requests that are neither paused nor finished. What the last
    /// step yielded and was not taken is computed again.
    ///
    /// After a [board's failure](Error::is_board_failure), [`restart`](Self::restart) goes on.
    pub fn step(&mut self) -> Result<(), Error> {
        if self.requests.is_empty() {
            return Ok(());
        }
        self.scheduler.step(&mut self.engine)
    }

    /// The request's next token. A step may yield several, so ask until it gives `None`: the
    /// request has then [finished](Self::finish), is paused, or needs another step.
    ///
    /// An error ends this request with [`Finish::Failed`], and leaves the others alone.
    pub fn next_token(&mut self, id: RequestId) -> Result<Option<Token>, Error> {
        match *self.requests.get(&id).ok_or_else(unknown)? {
            Place::Running(slot) => self.scheduler.take(&self.engine, slot),
            Place::Paused(_) => Ok(None),
        }
    }

    /// Why the request has ended, once its last token is taken.
    pub fn finish(&self, id: RequestId) -> Result<Option<Finish>, Error> {
        Ok(self.state(id)?.finish)
    }

    /// The tokens of the request's answer that have been taken.
    pub fn answer(&self, id: RequestId) -> Result<&[u32], Error> {
        Ok(self.state(id)?.answer())
    }

    /// The tokens of the request's prompt that come from the prefix cache. Those from the
    /// [disk](crate::Options::prefix_cache) count once a step has run.
    pub fn cached_tokens(&self, id: RequestId) -> Result<usize, Error> {
        Ok(self.state(id)?.cached_tokens)
    }

    /// Takes a request out of the batch, if it is there, and frees its sequence for another.
    pub fn pause(&mut self, id: RequestId) -> Result<(), Error> {
        let place = self.requests.get_mut(&id).ok_or_else(unknown)?;
        if let Place::Running(slot) = *place {
            *place = Place::Paused(self.scheduler.preempt(slot));
        }
        Ok(())
    }

    /// Puts a paused request back, which needs [room](Self::has_room). It goes on as if it had
    /// never stopped, and computes again only what the prefix cache has lost.
    pub fn resume(&mut self, id: RequestId) -> Result<(), Error> {
        if let Place::Running(_) = self.requests.get(&id).ok_or_else(unknown)? {
            return Ok(());
        }
        self.check_room()?;
        if let Some(Place::Paused(preempted)) = self.requests.remove(&id) {
            let slot = self.scheduler.resume(&self.engine, preempted);
            self.requests.insert(id, Place::Running(slot));
        }
        Ok(())
    }

    /// Forgets a request, and cancels it if it has not finished. What was computed for it stays in
    /// the prefix cache.
    pub fn release(&mut self, id: RequestId) -> Result<(), Error> {
        if let Place::Running(slot) = self.requests.remove(&id).ok_or_else(unknown)? {
            self.scheduler.release(slot);
        }
        Ok(())
    }

    /// The same session on a new board, with an empty prefix cache. Its requests go on with the
    /// tokens that they would have had, once theirs so far are prefilled again.
    pub fn restart(self) -> Result<Self, Error> {
        let used_mtp = self.uses_mtp();
        let Self { engine, budget, model, mut scheduler, gpu, why_no_gpu, mtp, options, requests } =
            self;
        // The old board's memory goes first, and the same budget gives the same plan.
        drop(engine);
        scheduler.discard_results();
        let options = options.memory(budget.memory).mtp(used_mtp);
        // `auto` times the GPU, and a second trial could decide otherwise.
        let options = match (gpu, &why_no_gpu) {
            (Some(gpu), _) => options.engine(format!("vulkan:{}", gpu.number)),
            (None, Some(_)) => options.engine("cpu"),
            (None, None) => options,
        };
        let restarted = model.load(&options)?;
        if let Some(reason) = restarted.why_no_mtp().filter(|_| used_mtp) {
            return Err(Error::usage(format!(
                "the new board cannot have the MTP head: {reason}\nload the model again"
            )));
        }
        Ok(Self { scheduler, budget, why_no_gpu, mtp, requests, ..restarted })
    }

    /// What the steps have done since the last [`Generation`](crate::Generation) began, or else
    /// since the model was loaded.
    pub fn counters(&self) -> Counters {
        self.scheduler.timing.counters()
    }

    /// The number of requests that can share a step.
    pub fn sequences(&self) -> usize {
        self.engine.planned().plan.max_sequences() as usize
    }

    /// Drops the least recently used prefix of `min_tokens` or more that no request holds, which
    /// frees the heap of its token ids. Returns whether there was one.
    pub fn evict_cached_prefix(&mut self, min_tokens: usize) -> bool {
        self.scheduler.evict_idle(&mut self.engine, min_tokens.max(1))
    }

    /// The heap of the running requests' n-gram indexes. The plan pays for it, so a caller that
    /// holds the heap within its [reserve](crate::Options::reserve) leaves it out.
    pub fn index_bytes(&self) -> usize {
        self.scheduler.ngram_index_bytes()
    }

    fn state(&self, id: RequestId) -> Result<&Running, Error> {
        Ok(match self.requests.get(&id).ok_or_else(unknown)? {
            Place::Running(slot) => self.scheduler.state(*slot),
            Place::Paused(preempted) => preempted.state(),
        })
    }

    fn check_room(&self) -> Result<(), Error> {
        if self.has_room() {
            return Ok(());
        }
        Err(Error::usage(
            "every sequence of the session has a request\n\
             release or pause one, or raise `Options::sequences`",
        ))
    }
}

fn unknown() -> Error {
    Error::usage("the session has no such request\nit was released, or is another session's")
}
