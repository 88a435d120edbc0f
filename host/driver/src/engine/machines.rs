//! The messages between the MPI ranks that run one plan.
//!
//! Rank 0 is the leader: it plans, broadcasts each step and samples. The others are followers, each
//! with its own chips and its own copy of the checkpoint.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use forebay_os::ranks::Ranks;
use forebay_os::{Watchdog, doorbell};
use forebay_planner::Planned;
use forebay_shared::plan::Fingerprint;
use serde::{Deserialize, Serialize};

use super::error::EngineError;
use super::step::{Packet, ResultShard, StepInput};

const LEADER: usize = 0;

/// What a follower needs to start its chips.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanBroadcast {
    /// The plan in its stored form. A follower verifies it again.
    pub plan: Vec<u8>,
    /// The most tokens in a sequence.
    pub context: u32,
    /// The leader's checkpoint of each model, for a follower to compare with its own.
    pub checkpoints: Vec<Fingerprint>,
}

impl PlanBroadcast {
    /// The broadcast of `planned`, which was made from these `checkpoints`.
    pub fn new(planned: &Planned, checkpoints: Vec<Fingerprint>) -> Self {
        Self { plan: planned.plan.encode(), context: planned.context, checkpoints }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    PlanBroadcast(PlanBroadcast),
    /// A follower's chips have loaded the plan.
    Ready {
        kernels: String,
    },
    Step(Box<StepInput>),
    Packet(Packet),
    /// For each result of a step, the columns of each of a follower's chips.
    Results(Vec<Vec<ResultShard>>),
    Failed(String),
    Shutdown,
}

/// This machine's place among the ranks of an `mpirun`. By default it is alone.
#[derive(Default)]
pub struct Machines {
    ranks: Option<Ranks>,
    /// The messages that have arrived, except packets, each with its sender's rank.
    pub(super) inbox: VecDeque<(usize, Message)>,
}

impl Machines {
    /// Alone, unless `mpirun` has started this process among others.
    pub fn join() -> Result<Self, EngineError> {
        let ranks =
            Ranks::are_several().then(Ranks::join).transpose().map_err(EngineError::Join)?;
        Ok(Self { ranks, inbox: VecDeque::new() })
    }

    /// This machine's rank. The leader's is 0.
    pub fn rank(&self) -> usize {
        self.ranks.as_ref().map_or(LEADER, |ranks| ranks.rank)
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.ranks.as_ref().map_or(1, |ranks| ranks.count)
    }

    /// Leader: has the followers start their chips. `make` is not called if there are none.
    pub fn broadcast_plan<E>(
        &self,
        make: impl FnOnce() -> Result<PlanBroadcast, E>,
    ) -> Result<(), E> {
        if self.has_followers() {
            self.broadcast(&Message::PlanBroadcast(make()?));
        }
        Ok(())
    }

    /// Follower: waits for the plan. `None` if the leader has shut down before it had one.
    pub fn receive_plan(&mut self) -> Result<Option<PlanBroadcast>, EngineError> {
        loop {
            match self.inbox.pop_front() {
                Some((_, Message::PlanBroadcast(plan))) => return Ok(Some(plan)),
                Some(_) => return Ok(None),
                None => {
                    let poll_fd = self.poll_fd().into_iter();
                    doorbell::wait_for_any(poll_fd, Watchdog::TICK).map_err(EngineError::Wait)?;
                    self.receive()?;
                    self.check_heartbeats()?;
                }
            }
        }
    }

    /// Follower: tells the other ranks why it ends.
    pub fn abort(&self, cause: &impl ToString) {
        self.broadcast(&Message::Failed(cause.to_string()));
    }

    /// Whether this is the leader, and not alone.
    pub(super) fn has_followers(&self) -> bool {
        self.rank() == LEADER && self.count() > 1
    }

    pub(super) fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.ranks.as_ref().map(Ranks::poll_fd)
    }

    pub(super) fn broadcast(&self, message: &Message) {
        self.send((0..self.count()).filter(|&rank| rank != self.rank()), message);
    }

    pub(super) fn send_to_leader(&self, message: &Message) {
        self.send([LEADER].into_iter(), message);
    }

    /// Returns the packets that have arrived, and puts the other messages in the inbox.
    pub(super) fn receive(&mut self) -> Result<Vec<Packet>, EngineError> {
        let mut packets = Vec::new();
        for (rank, bytes) in self.ranks.iter_mut().flat_map(Ranks::receive) {
            let failed = |cause: &str| EngineError::Rank { rank, cause: cause.to_owned() };
            match postcard::from_bytes(&bytes) {
                Ok(Message::Packet(packet)) => packets.push(packet),
                Ok(Message::Failed(cause)) => return Err(failed(&cause)),
                Ok(message) => self.inbox.push_back((rank, message)),
                Err(_) => return Err(failed("it runs another version of forebay")),
            }
        }
        Ok(packets)
    }

    /// Fails if a rank had been silent for too long at the last `receive`.
    pub(super) fn check_heartbeats(&self) -> Result<(), EngineError> {
        match self.ranks.as_ref().and_then(Ranks::timed_out_rank) {
            Some(rank) => Err(EngineError::Rank { rank, cause: "it has stopped answering".into() }),
            None => Ok(()),
        }
    }

    fn send(&self, to: impl Iterator<Item = usize>, message: &Message) {
        if let Some(ranks) = &self.ranks {
            let bytes = postcard::to_allocvec(message).expect("a message has no type that fails");
            to.for_each(|rank| ranks.send(rank, bytes.clone()));
        }
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        if self.has_followers() {
            self.broadcast(&Message::Shutdown);
        }
    }
}
