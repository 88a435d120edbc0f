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
use super::relay::Parcel;
use super::{EngineError, Setup};

/// What a follower needs to start its chips.
#[derive(Debug, Serialize, Deserialize)]
pub struct Briefing {
    pub plan: Vec<u8>,
    pub context: u32,
    /// Of each model.
    pub checkpoints: Vec<Fingerprint>,
}

/// For each result of a step, the first column and the values of each of a follower's chips.
pub(super) type Brought = Vec<Vec<(usize, Vec<f32>)>>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Briefing(Briefing),
    /// A follower's chips have loaded the plan.
    Ready {
        kernels: String,
    },
    Step(StepInput),
    Parcel(Parcel),
    Done(Brought),
    Failed(String),
    Dismissed,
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
    pub fn brief<E>(&self, briefing: impl FnOnce() -> Result<Briefing, E>) -> Result<(), E> {
        if self.count() > 1 {
            self.tell_all(&Message::Briefing(briefing()?));
        }
        Ok(())
    }

    /// Follower: `None` if the leader has given up before it had a plan.
    pub fn await_briefing(&mut self) -> Result<Option<Briefing>, EngineError> {
        loop {
            match self.inbox.pop_front() {
                Some((_, Message::Briefing(briefing))) => return Ok(Some(briefing)),
                Some(_) => return Ok(None),
                None => {
                    let readiness = self.readiness().into_iter();
                    doorbell::wait_for_any(readiness, Watchdog::TICK).map_err(EngineError::Wait)?;
                    self.listen()?;
                }
            }
        }
    }

    /// Follower: tells the others why it ends.
    pub fn give_up(&self, cause: &impl ToString) {
        self.tell_all(&Message::Failed(cause.to_string()));
    }

    /// Leader: has the followers run a step.
    pub(super) fn order(&self, input: &StepInput) {
        if self.count() > 1 {
            self.tell_all(&Message::Step(input.clone()));
        }
    }

    pub(super) fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.ranks.as_ref().map(Ranks::readiness)
    }

    pub(super) fn tell_all(&self, message: &Message) {
        self.tell((0..self.count()).filter(|&rank| rank != self.rank()), message);
    }

    /// Takes in what has arrived, and returns the parcels among it.
    pub(super) fn listen(&mut self) -> Result<Vec<Parcel>, EngineError> {
        let (Some(ranks), mut parcels) = (&mut self.ranks, Vec::new()) else {
            return Ok(Vec::new());
        };
        for (rank, bytes) in ranks.receive() {
            let failed = |cause: &str| EngineError::Rank { rank, cause: cause.to_owned() };
            match postcard::from_bytes(&bytes) {
                Ok(Message::Parcel(parcel)) => parcels.push(parcel),
                Ok(Message::Failed(cause)) => return Err(failed(&cause)),
                Ok(message) => self.inbox.push_back((rank, message)),
                Err(_) => return Err(failed("it runs another version of forebay")),
            }
        }
        match ranks.silent() {
            Some(rank) => Err(EngineError::Rank { rank, cause: "it has stopped answering".into() }),
            None => Ok(parcels),
        }
    }

    fn tell(&self, to: impl Iterator<Item = usize>, message: &Message) {
        if let Some(ranks) = &self.ranks {
            let bytes = postcard::to_allocvec(message).expect("a message has no type that fails");
            to.for_each(|rank| ranks.send(rank, bytes.clone()));
        }
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        if self.rank() == 0 {
            self.tell_all(&Message::Dismissed);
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
    pub fn gather(&mut self) -> Result<Vec<Brought>, EngineError> {
        let brought = self.answers()?.into_iter().map(|(rank, answer)| match answer {
            Message::Done(brought) => Ok(brought),
            _ => Err(EngineError::Rank { rank, cause: "it answered out of turn".into() }),
        });
        brought.collect()
    }

    /// Leader: waits until all chips have loaded. Other kernels would give the spine other bits, and
    /// chips could then disagree on which of them has a token's experts.
    pub fn muster(&mut self) -> Result<(), EngineError> {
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
pub fn follow(planned: &Planned, setup: Setup<'_>) -> Result<(), EngineError> {
    let mut group = Group::start(planned, setup)?;
    let kernels = Descriptor::text(&group.descriptor().kernels).to_owned();
    let mut answer = Message::Ready { kernels };
    let mut obey = || loop {
        group.machines.tell([0].into_iter(), &answer);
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
    obey().inspect_err(|error| group.machines.give_up(error))
}
