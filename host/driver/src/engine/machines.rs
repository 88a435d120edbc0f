//! Several machines that run one plan. The first leads: it plans, orders each step and samples. The
//! others follow, each with its own chips and its own copy of the checkpoint.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use forebay_os::ranks::Ranks;
use forebay_os::{Watchdog, doorbell};
use forebay_planner::Planned;
use forebay_shared::device::Descriptor;
use forebay_shared::plan::Fingerprint;
use serde::{Deserialize, Serialize};

use super::chip::StepInput;
use super::group::Group;
use super::relay::Packet;
use super::{EngineError, Setup};

/// What a follower needs to start its chips.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlanBroadcast {
    pub plan: Vec<u8>,
    pub context: u32,
    /// Of each model.
    pub checkpoints: Vec<Fingerprint>,
}

/// For each result of a step, the first column and the values of each of a follower's chips.
pub(super) type RemoteResults = Vec<Vec<(usize, Vec<f32>)>>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    PlanBroadcast(PlanBroadcast),
    /// A follower's chips have loaded the plan.
    Ready {
        kernels: String,
    },
    Step(StepInput),
    Packet(Packet),
    Done(RemoteResults),
    Failed(String),
    Shutdown,
}

/// This machine's place among all. By default it is alone.
#[derive(Default)]
pub struct Machines {
    ranks: Option<Ranks>,
    /// All but parcels, with their senders.
    inbox: VecDeque<(usize, Message)>,
}

impl Machines {
    /// Alone, unless `mpirun` has started this process among others.
    pub fn join() -> Result<Self, EngineError> {
        let ranks =
            Ranks::are_several().then(Ranks::join).transpose().map_err(EngineError::Join)?;
        Ok(Self { ranks, inbox: VecDeque::new() })
    }

    pub fn rank(&self) -> usize {
        self.ranks.as_ref().map_or(0, |ranks| ranks.rank)
    }

    pub fn count(&self) -> usize {
        self.ranks.as_ref().map_or(1, |ranks| ranks.count)
    }

    /// Leader: has the followers start their chips. `briefing` is not made if there are none.
    pub fn broadcast_plan<E>(
        &self,
        plan_broadcast: impl FnOnce() -> Result<PlanBroadcast, E>,
    ) -> Result<(), E> {
        if self.count() > 1 {
            self.broadcast(&Message::PlanBroadcast(plan_broadcast()?));
        }
        Ok(())
    }

    /// Follower: `None` if the leader has given up before it had a plan.
    pub fn receive_plan(&mut self) -> Result<Option<PlanBroadcast>, EngineError> {
        loop {
            match self.inbox.pop_front() {
                Some((_, Message::PlanBroadcast(plan_broadcast))) => {
                    return Ok(Some(plan_broadcast));
                }
                Some(_) => return Ok(None),
                None => {
                    let poll_fd = self.poll_fd().into_iter();
                    doorbell::wait_for_any(poll_fd, Watchdog::TICK).map_err(EngineError::Wait)?;
                    self.receive()?;
                }
            }
        }
    }

    /// Follower: tells the others why it ends.
    pub fn abort(&self, cause: &impl ToString) {
        self.broadcast(&Message::Failed(cause.to_string()));
    }

    /// Leader: has the followers run a step.
    pub(super) fn broadcast_step(&self, input: &StepInput) {
        if self.count() > 1 {
            self.broadcast(&Message::Step(input.clone()));
        }
    }

    pub(super) fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.ranks.as_ref().map(Ranks::poll_fd)
    }

    pub(super) fn broadcast(&self, message: &Message) {
        self.send((0..self.count()).filter(|&rank| rank != self.rank()), message);
    }

    /// Takes in what has arrived, and returns the parcels among it.
    pub(super) fn receive(&mut self) -> Result<Vec<Packet>, EngineError> {
        let (Some(ranks), mut packets) = (&mut self.ranks, Vec::new()) else {
            return Ok(Vec::new());
        };
        for (rank, bytes) in ranks.receive() {
            let failed = |cause: &str| EngineError::Rank { rank, cause: cause.to_owned() };
            match postcard::from_bytes(&bytes) {
                Ok(Message::Packet(packet)) => packets.push(packet),
                Ok(Message::Failed(cause)) => return Err(failed(&cause)),
                Ok(message) => self.inbox.push_back((rank, message)),
                Err(_) => return Err(failed("it runs another version of forebay")),
            }
        }
        match ranks.timed_out_rank() {
            Some(rank) => Err(EngineError::Rank { rank, cause: "it has stopped answering".into() }),
            None => Ok(packets),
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
        if self.rank() == 0 {
            self.broadcast(&Message::Shutdown);
        }
    }
}

impl Group {
    /// Leader: waits for one message from each follower.
    fn answers(&mut self) -> Result<Vec<(usize, Message)>, EngineError> {
        let followers = self.machines.count() - 1;
        if followers > 0 {
            self.wait_until(|group| group.machines.inbox.len() >= followers)?;
        }
        Ok(self.machines.inbox.drain(..).collect())
    }

    /// Leader: waits for the followers' parts of the step's results.
    pub fn gather(&mut self) -> Result<Vec<RemoteResults>, EngineError> {
        let remote = self.answers()?.into_iter().map(|(rank, answer)| match answer {
            Message::Done(remote) => Ok(remote),
            _ => Err(EngineError::Rank { rank, cause: "it answered out of turn".into() }),
        });
        remote.collect()
    }

    /// Leader: waits until all chips have loaded. Other kernels would give the spine other bits, and
    /// chips could then disagree on which of them has a token's experts.
    pub fn barrier(&mut self) -> Result<(), EngineError> {
        let ours = Descriptor::text(&self.descriptor().kernels).to_owned();
        self.answers()?.into_iter().try_for_each(|(rank, answer)| match answer {
            Message::Ready { kernels } if kernels != ours => {
                Err(EngineError::OtherKernels { rank, kernels, ours: ours.clone() })
            }
            _ => Ok(()),
        })
    }
}

/// Runs the leader's steps on this machine's chips, until it has no more.
pub fn run_follower(planned: &Planned, setup: Setup<'_>) -> Result<(), EngineError> {
    let mut group = Group::start(planned, setup)?;
    let kernels = Descriptor::text(&group.descriptor().kernels).to_owned();
    let mut answer = Message::Ready { kernels };
    let mut obey = || loop {
        group.machines.send([0].into_iter(), &answer);
        group.wait_until(|group| !group.machines.inbox.is_empty())?;
        let Some((_, Message::Step(input))) = group.machines.inbox.pop_front() else {
            return Ok(());
        };
        group.run(planned, &input)?;
        let result = |output| {
            let parts = group.results(planned, input.program, output).map(|(first, part)| {
                let mut values = vec![0.0; part.len() as usize / 4];
                part.copy_out(&mut values);
                (first, values)
            });
            parts.collect()
        };
        answer = Message::Done((0..input.outputs.len()).map(result).collect());
    };
    obey().inspect_err(|error| group.machines.abort(error))
}
