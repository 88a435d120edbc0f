//! Runs steps of a plan on a board. It knows tokens and sequences, and nothing of text or sampling.
//!
//! One shape of step serves prompts, decode, batches and speculation: some tokens for each of some
//! sequences of one model, of which the last few want logits.

mod chip;
mod error;
mod experts;
mod marks;
mod schedule;
mod sequences;
mod state;
#[cfg(test)]
mod tests;
mod trace;

use std::io::Write;
use std::path::Path;

use forebay_shared::device::Descriptor;

pub(crate) use self::chip::Totals;
use self::chip::{RunningChip, StepInput};
pub(crate) use self::error::EngineError;
pub use self::experts::MoeExpertStrategy;
use self::schedule::Schedule;
pub(crate) use self::sequences::SequenceId;
use self::sequences::Sequences;
use self::state::StateSets;
use self::trace::Trace;
use crate::checkpoint::WeightFile;
use crate::device::{BoardSpec, Device};
use crate::pager::{Backing, Pager, Queue, Reader};
use crate::planner::{Planned, Workload};

/// What a plan is run on.
pub(crate) struct Setup<'a> {
    pub board: &'a BoardSpec,
    pub staged: bool,
    pub expert_strategy: MoeExpertStrategy,
    /// The weight files of all the models.
    pub files: &'a [WeightFile],
    pub spill_folder: Option<&'a Path>,
    /// The disk's queue, and whether to try direct I/O.
    pub queue: (Box<dyn Queue>, bool),
}

/// One sequence's share of a step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Feed<'a> {
    pub sequence: SequenceId,
    /// Never empty.
    pub tokens: &'a [u32],
    /// How many of the last tokens want logits.
    pub outputs: usize,
}

/// The most that each tier has held, as measured.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub(crate) struct TierBytes {
    pub sram: u64,
    pub hbm: u64,
    pub host: u64,
}

struct LoadedModel {
    schedule: Schedule,
    sequences: Sequences,
    state: StateSets,
}

pub(crate) struct Engine {
    planned: Planned,
    chip: RunningChip,
    models: Vec<LoadedModel>,
    /// The program and the number of results of the last step.
    results: (usize, usize),
    /// A step that failed may have left the board anywhere.
    is_broken: bool,
}

impl Engine {
    /// Starts the board. Weights load behind the first step.
    pub fn start(
        workloads: &[Workload<'_>],
        planned: Planned,
        setup: Setup<'_>,
    ) -> Result<Self, EngineError> {
        let Setup { board, staged, expert_strategy, files, spill_folder, queue: (queue, direct) } =
            setup;
        let device = Device::for_plan(board, &planned.plan, 0, staged)?;
        let chip = &planned.plan.chips[0];
        let kernel = expert_strategy.kernel(device.descriptor(), experts::weight_types(chip))?;
        let backing = Backing { files, spill_folder, queue, direct };
        let pager = Pager::new(chip, device.memory(), backing, experts::paged_layers(chip))?;
        let load = |(workload, program): (&Workload<'_>, _)| {
            let schedule = Schedule::new(workload.graph, &program, |page| pager.is_streamed(page));
            let (count, state) =
                (chip.plan.step.runs.capacity(), StateSets::new(workload.graph, &program));
            let sequences = Sequences::new(
                count,
                planned.context,
                schedule.is_recurrent(),
                state.has_marks(count),
            );
            LoadedModel { schedule, sequences, state }
        };
        let models = workloads.iter().zip(chip.programs().step_by(2)).map(load).collect();
        let chip = RunningChip::new(device, pager, chip.plan.step, kernel);
        Ok(Self { planned, chip, models, results: (0, 0), is_broken: false })
    }

    pub fn planned(&self) -> &Planned {
        &self.planned
    }

    pub fn descriptor(&self) -> &Descriptor {
        self.chip.device.descriptor()
    }

    pub fn reader(&self) -> Reader {
        self.chip.pager.reader()
    }

    /// The most experts that the cache holds.
    pub fn expert_capacity(&self) -> usize {
        self.chip.pager.expert_capacity()
    }

    pub fn totals(&self) -> Totals {
        self.chip.totals()
    }

    pub fn peak_bytes(&mut self) -> TierBytes {
        self.chip.peak_bytes()
    }

    /// The tokens that a sequence holds.
    pub fn tokens(&self, sequence: SequenceId) -> &[u32] {
        self.models[sequence.model].sequences.tokens(sequence.slot)
    }

    /// Cuts a sequence back to `length` tokens or, with recurrent state, to its last mark before
    /// that. Returns the length that is left.
    pub fn cut_back(&mut self, sequence: SequenceId, length: usize) -> usize {
        self.models[sequence.model].sequences.cut_back(sequence.slot, length)
    }

    /// Appends each feed's tokens to its sequence, in one pass over the weights.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<(), EngineError> {
        if self.is_broken {
            return Err(EngineError::Broken);
        }
        let index = feeds[0].sequence.model;
        let LoadedModel { schedule, sequences, .. } = &mut self.models[index];
        for feed in feeds {
            assert!(feed.sequence.model == index && feed.outputs <= feed.tokens.len());
            schedule.check_tokens(feed.tokens)?;
            sequences.check_room(feed.sequence.slot, feed.tokens.len())?;
        }

        let mut input = StepInput::default();
        for feed in feeds {
            input.runs.push(sequences.extend(feed, &mut input.blocks));
            input.tokens.extend_from_slice(feed.tokens);
            input.outputs.extend(
                (input.tokens.len() - feed.outputs..input.tokens.len()).map(|row| row as u32),
            );
        }
        let chip = &self.planned.plan.chips[0];
        let is_long = input.tokens.len() > chip.plan.programs[2 * index].step_rows as usize;
        let program = 2 * index + usize::from(is_long);

        self.is_broken = true;
        self.chip.run(chip, program, &input, schedule)?;
        (self.is_broken, self.results) = (false, (program, input.outputs.len()));
        Ok(())
    }

    /// Copies out the last step's result number `output`.
    pub fn read_result(&self, output: usize, into: &mut [f32]) {
        let (program, outputs) = self.results;
        assert!(output < outputs);
        self.chip.read_result(&self.planned.plan.chips[0], program, output, into);
    }

    /// Writes the steps that follow to `out`, as a timeline that Perfetto opens.
    pub fn start_trace(&mut self, out: Box<dyn Write + Send>) -> Result<(), EngineError> {
        self.chip.pager.take_transfers();
        self.chip.trace = Some(Trace::new(out).map_err(EngineError::Trace)?);
        Ok(())
    }

    pub fn finish_trace(&mut self) -> Result<(), EngineError> {
        self.chip.trace.take().map_or(Ok(()), Trace::finish).map_err(EngineError::Trace)
    }
}
