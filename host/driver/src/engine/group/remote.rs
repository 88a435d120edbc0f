//! The chips of the other MPI ranks, as this rank sees them.
//!
//! Rank 0 broadcasts each step and gathers its results. Every rank broadcasts what its chips post for
//! an all-reduce or all-gather.

use std::os::fd::BorrowedFd;

use super::chips::Chips;
use crate::engine::error::EngineError;
use crate::engine::machines::{Machines, Message};
use crate::engine::step::{Packet, ResultShard, StepInput};

/// What rank 0 waits for, from each of the others.
enum Awaited {
    /// The barrier after loading. All ranks must have these kernels: others would give the spine
    /// other bits, and chips could then disagree on which of them has a token's experts.
    Ready {
        kernels: String,
    },
    Results,
}

pub struct RemoteChips {
    machines: Machines,
    awaited: Option<Awaited>,
    /// For each other rank, each result of the last step, and each of the rank's chips.
    results: Vec<Vec<Vec<ResultShard>>>,
}

impl RemoteChips {
    /// Enters the barrier: this rank's chips have loaded the plan, and compute with `kernels`.
    pub fn new(machines: Machines, kernels: &str) -> Self {
        let kernels = kernels.to_owned();
        let mut awaited = None;
        if machines.has_followers() {
            awaited = Some(Awaited::Ready { kernels });
        } else {
            machines.send_to_leader(&Message::Ready { kernels });
        }
        Self { machines, awaited, results: Vec::new() }
    }

    pub fn machines(&self) -> &Machines {
        &self.machines
    }

    /// Follower: whether rank 0 has said what to do next.
    pub fn has_command(&self) -> bool {
        !self.machines.inbox.is_empty()
    }

    /// Follower: takes that command. `None` says to shut down.
    pub fn next_step(&mut self) -> Option<StepInput> {
        match self.machines.inbox.pop_front()? {
            (_, Message::Step(input)) => Some(*input),
            _ => None,
        }
    }

    /// Follower: ends a step.
    pub fn send_results(&self, results: Vec<Vec<ResultShard>>) {
        self.machines.send_to_leader(&Message::Results(results));
    }

    fn take_replies(&mut self, awaited: &Awaited) -> Result<(), EngineError> {
        self.results.clear();
        for (rank, reply) in self.machines.inbox.drain(..) {
            match (awaited, reply) {
                (Awaited::Ready { kernels: ours }, Message::Ready { kernels }) => {
                    if kernels != *ours {
                        return Err(EngineError::OtherKernels {
                            rank,
                            kernels,
                            ours: ours.clone(),
                        });
                    }
                }
                (Awaited::Results, Message::Results(results)) => self.results.push(results),
                _ => {
                    return Err(EngineError::Rank {
                        rank,
                        cause: "it answered out of turn".into(),
                    });
                }
            }
        }
        Ok(())
    }
}

impl Chips for RemoteChips {
    /// On a follower the other ranks have the step already.
    fn begin_step(&mut self, input: &StepInput) {
        if self.machines.has_followers() {
            self.machines.broadcast(&Message::Step(Box::new(input.clone())));
            self.awaited = Some(Awaited::Results);
        }
    }

    fn is_busy(&self) -> bool {
        self.awaited.is_some()
    }

    fn progress(&mut self) -> Result<Vec<Packet>, EngineError> {
        let packets = self.machines.receive()?;
        let have_all_replied = self.machines.inbox.len() >= self.machines.count() - 1;
        if let Some(awaited) = self.awaited.take_if(|_| have_all_replied) {
            self.take_replies(&awaited)?;
        }
        Ok(packets)
    }

    fn deliver(&mut self, packets: Vec<Packet>) {
        packets.into_iter().for_each(|packet| self.machines.broadcast(&Message::Packet(packet)));
    }

    fn poll_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.machines.poll_fd().into_iter().collect()
    }

    fn check_health(&mut self, _readable: &[bool]) -> Result<(), EngineError> {
        self.machines.check_heartbeats()
    }

    fn read_result(&self, output: usize, row: &mut [f32]) {
        for shard in self.results.iter().flat_map(|rank| &rank[output]) {
            row[shard.first_column..][..shard.values.len()].copy_from_slice(&shard.values);
        }
    }
}
