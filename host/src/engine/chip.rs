//! One board and its pager: rings for a step, then sleeps until either side stirs.

use std::time::{Duration, Instant};

use bytemuck::Pod;
use forebay_shared::device::{Command, Event, SequenceRun, StepReport, Table};
use forebay_shared::plan::{Chip, StepTables};
use forebay_shared::program::{ExpertKernel, ExpertMode, Tables};

use super::schedule::Schedule;
use super::trace::Trace;
use super::{EngineError, TierBytes};
use crate::device::{Device, Watchdog};
use crate::os::{platform, signals};
use crate::pager::{Counters, Pager, PagerError};

/// A disk that has to spin up, or a network file system that has to reconnect, answers in less.
const DISK_PATIENCE: Duration = Duration::from_secs(120);

/// A step as its tables hold it, with the tokens that stay on the host.
#[derive(Debug, Default)]
pub(super) struct StepInput {
    pub runs: Vec<SequenceRun>,
    pub outputs: Vec<u32>,
    pub blocks: Vec<u32>,
    pub tokens: Vec<u32>,
}

/// What all steps so far have taken.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub steps: u64,
    /// On the board's clock, like `stalled`.
    pub running: Duration,
    /// The part of `running` in which the board waited for a page.
    pub stalled: Duration,
    pub disk: Counters,
}

pub(super) struct RunningChip {
    pub device: Device,
    pub pager: Pager,
    pub trace: Option<Trace>,
    tables: StepTables,
    expert_kernel: ExpertKernel,
    totals: Totals,
    peak: TierBytes,
}

/// The deadlines of one wait. The board is not to blame while the disk keeps it waiting.
struct Deadlines {
    board: Watchdog,
    disk: Watchdog,
}

impl RunningChip {
    pub fn new(
        device: Device,
        pager: Pager,
        tables: StepTables,
        expert_kernel: ExpertKernel,
    ) -> Self {
        Self {
            device,
            pager,
            trace: None,
            tables,
            expert_kernel,
            totals: Totals::default(),
            peak: TierBytes::default(),
        }
    }

    pub fn totals(&self) -> Totals {
        Totals { disk: self.pager.counters(), ..self.totals }
    }

    pub fn peak_bytes(&mut self) -> TierBytes {
        let process = platform::private_bytes(std::process::id()).unwrap_or(0);
        let shared = self.pager.host_cache_bytes() + self.device.memory().tables.len();
        self.peak.host = self.peak.host.max(process + self.device.private_bytes() + shared);
        self.peak
    }

    pub fn run(
        &mut self,
        chip: &Chip,
        program: usize,
        input: &StepInput,
        schedule: &Schedule,
    ) -> Result<(), EngineError> {
        let mut deadlines = self.deadlines();
        let weights = schedule.weights(input);
        self.pager.pump()?;
        while !self.pager.can_begin(weights) {
            self.sleep(&mut deadlines)?;
            self.pager.pump()?;
        }
        self.write(self.tables.runs, &input.runs);
        self.write(self.tables.outputs, &input.outputs);
        self.write(self.tables.blocks, &input.blocks);
        self.pager.begin_step(weights, schedule.demand(input));
        self.pager.pump()?;

        let (runs, outputs) = (input.runs.len() as u32, input.outputs.len() as u32);
        let (started, trace) = (Instant::now(), self.trace.is_some());
        let (are_paged, can_guess) = self.pager.wants_experts();
        // A chunk of a prompt chooses most experts, whatever its last row does.
        let guess = can_guess && schedule.can_guess() && input.tokens.len() == input.outputs.len();
        let experts =
            ExpertMode { kernel: self.expert_kernel, announce: are_paged || trace, guess };
        self.device.link().send(&Command::Step {
            program: program as u32,
            runs,
            outputs,
            trace,
            experts,
        })?;
        let report = self.serve(&mut deadlines)?;
        self.pager.end_step()?;

        let length = self.count(&report);
        if let Some(trace) = &mut self.trace {
            let (words, program) = (self.device.memory().tables.words(), chip.program(program));
            let ops = (0..).map_while(|index| {
                Some((program.op(index)?, self.tables.op_starts.get(words, index)?))
            });
            trace
                .step(started, length, input.tokens.len(), ops, &self.pager.take_transfers())
                .map_err(EngineError::Trace)?;
        }
        Ok(())
    }

    pub fn read_result(&self, chip: &Chip, program: usize, output: usize, into: &mut [f32]) {
        let program = chip.program(program);
        let result = program.buffer(program.header.result).expect("the plan is verified");
        let offset = result.offset + output as u64 * u64::from(result.row_bytes);
        self.device.memory().banks[result.bank.index()]
            .part(offset, size_of_val(into) as u64)
            .copy_out(into);
    }

    /// Waits until the state that steps have written is at home.
    pub fn settle(&mut self) -> Result<(), EngineError> {
        let mut deadlines = self.deadlines();
        self.pager.pump()?;
        while !self.pager.is_settled() {
            self.sleep(&mut deadlines)?;
            self.pager.pump()?;
        }
        Ok(())
    }

    fn deadlines(&mut self) -> Deadlines {
        Deadlines { board: self.device.link().watchdog(), disk: Watchdog::new(DISK_PATIENCE) }
    }

    /// Keeps pages coming until the step is done.
    fn serve(&mut self, deadlines: &mut Deadlines) -> Result<StepReport, EngineError> {
        loop {
            let mut has_heard = false;
            while let Some(event) = self.device.link().next_event()? {
                has_heard = true;
                match event {
                    Event::StepDone(report) => return Ok(report),
                    Event::PageFault(page) => {
                        self.pager.fault(page);
                        self.trace.iter_mut().for_each(|trace| trace.fault(page));
                    }
                    Event::ExpertsChosen { layer, experts } => {
                        self.pager.choose_experts(layer, experts);
                        self.trace.iter_mut().for_each(|trace| trace.experts(layer, experts));
                    }
                    Event::ExpertsGuessed { layer, experts } => {
                        self.pager.guess_experts(layer, experts)
                    }
                    other => return Err(self.device.link().unexpected(&other).into()),
                }
            }
            // The board may be waiting for room in the ring of events.
            if self.pager.pump()? || has_heard {
                self.device.link().ring();
            }
            if let Some(trace) = &mut self.trace {
                trace.end_stall_if(|page| self.pager.is_present(page));
            }
            self.sleep(deadlines)?;
        }
    }

    fn sleep(&mut self, Deadlines { board, disk }: &mut Deadlines) -> Result<(), EngineError> {
        if let Some(signal) = signals::stop_request() {
            return Err(EngineError::Stopped(signal));
        }
        if self.pager.is_waiting_for_disk() {
            board.excuse()
        } else {
            disk.excuse()
        }
        if disk.has_run_out(self.pager.counters().transfers as u32) {
            return Err(PagerError::Stalled(DISK_PATIENCE.as_secs()).into());
        }
        self.device.link().sleep(Some(self.pager.readiness()), board, "running a step")?;
        Ok(())
    }

    /// Returns the step's length.
    fn count(&mut self, report: &StepReport) -> Duration {
        let rate = self.device.descriptor().ticks_per_second as f64;
        let [length, stalled] = [report.ticks, report.stalled_ticks]
            .map(|ticks| Duration::try_from_secs_f64(ticks as f64 / rate).unwrap_or_default());
        let Totals { steps, running, stalled: all_stalled, .. } = &mut self.totals;
        (*steps, *running, *all_stalled) =
            (*steps + 1, running.saturating_add(length), all_stalled.saturating_add(stalled));
        [self.peak.sram, self.peak.hbm] = report.peak_bytes;
        // Reading it costs a tenth of a millisecond, and it changes little after the first steps.
        if self.totals.steps.is_power_of_two() {
            self.peak_bytes();
        }
        length
    }

    fn write<T: Pod>(&self, table: Table<T>, records: &[T]) {
        for (index, record) in (0..).zip(records) {
            table
                .set(self.device.memory().tables.words(), index, record)
                .expect("steps are no larger than planned");
        }
    }
}
