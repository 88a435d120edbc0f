//! The step loop, over all the chips that share a plan by tensor and expert parallelism.
//!
//! One thread drives this machine's chips and those of the other MPI ranks through one trait,
//! [`Chips`]. It hands each side what the other has posted for an all-reduce or all-gather, and
//! sleeps until a board, a disk or a rank has news.

mod chips;
mod local;
mod relay;
mod remote;

use std::mem;

use forebay_os::{Watchdog, doorbell, signals};
use forebay_planner::Planned;

use self::chips::Chips;
use self::local::LocalChips;
use self::remote::RemoteChips;
use super::error::EngineError;
use super::setup::Setup;
use super::step::StepInput;

pub(super) struct Group {
    pub local: LocalChips,
    /// Has no chips on a machine that runs alone.
    pub remote: RemoteChips,
}

impl Group {
    /// Loads the plan on this machine's chips. On rank 0 this is a barrier: it returns when all ranks
    /// have done so.
    pub fn start(planned: Planned, mut setup: Setup<'_>) -> Result<Self, EngineError> {
        let machines = mem::take(&mut setup.machines);
        let per_machine = planned.plan.chips.len() / machines.count();
        let first = machines.rank() * per_machine;
        let local = LocalChips::start(planned, first..first + per_machine, setup)?;
        let remote = RemoteChips::new(machines, &local.arithmetic());
        let mut group = Self { local, remote };
        if group.remote.is_busy() {
            group.wait_until_idle()?;
        }
        Ok(group)
    }

    /// Runs one step to its end.
    pub fn run(&mut self, input: &StepInput) -> Result<(), EngineError> {
        self.sides().into_iter().for_each(|side| side.begin_step(input));
        self.wait_until_idle()
    }

    /// Gathers the last step's result number `output` from all chips.
    pub fn read_result(&self, output: usize, row: &mut [f32]) {
        self.local.read_result(output, row);
        self.remote.read_result(output, row);
    }

    /// Runs the steps that rank 0 broadcasts, until it shuts down.
    pub fn follow(&mut self) -> Result<(), EngineError> {
        let mut serve = || loop {
            self.wait_until(|group| group.remote.has_command())?;
            let Some(input) = self.remote.next_step() else { return Ok(()) };
            self.run(&input)?;
            self.remote.send_results(self.local.result_shards());
        };
        serve().inspect_err(|error| self.remote.machines().abort(error))
    }

    /// Keeps all chips and pagers going until `is_done`.
    pub fn wait_until(&mut self, is_done: impl Fn(&mut Self) -> bool) -> Result<(), EngineError> {
        loop {
            let [one, other] = self.sides();
            other.deliver(one.progress()?);
            one.deliver(other.progress()?);
            if is_done(self) {
                return Ok(());
            }
            self.sleep()?;
        }
    }

    fn wait_until_idle(&mut self) -> Result<(), EngineError> {
        self.wait_until(|group| !group.sides().iter().any(|side| side.is_busy()))
    }

    fn sleep(&mut self) -> Result<(), EngineError> {
        if let Some(signal) = signals::stop_request() {
            return Err(EngineError::Stopped(signal));
        }
        let [one, other] = self.sides();
        let fds = one.poll_fds();
        let split = fds.len();
        let fds = fds.into_iter().chain(other.poll_fds());
        let readable = doorbell::wait_for_any(fds, Watchdog::TICK).map_err(EngineError::Wait)?;
        // A local chip that has died explains a silent rank, and not the other way round.
        other.check_health(&readable[split..])?;
        one.check_health(&readable[..split])
    }

    /// The other ranks come first, so that a step is on its way to them while this one prepares.
    fn sides(&mut self) -> [&mut dyn Chips; 2] {
        [&mut self.remote, &mut self.local]
    }
}
