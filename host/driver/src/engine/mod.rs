//! Runs steps of a plan on its boards. It knows tokens and sequences, and nothing of text or sampling.
//!
//! One shape of step serves prompts, decode, batches and speculation: some tokens for each of some
//! sequences of one model, of which the last few want logits.

mod chip;
mod error;
mod experts;
#[cfg(test)]
mod faults;
mod group;
mod machines;
mod relay;
mod schedule;
mod sequences;
mod snapshots;
mod state;
#[cfg(test)]
mod tests;
mod trace;

use std::io::Write;
use std::path::Path;

use forebay_os::WeightFile;
use forebay_planner::graph::{LookupKey, PageSetKind};
use forebay_planner::{Planned, Traffic};
use forebay_shared::device::Descriptor;
use forebay_shared::plan::ProgramId;
use forebay_shared::program::Tables;

use self::chip::StepInput;
pub use self::chip::Totals;
pub use self::error::EngineError;
pub use self::experts::MoeExpertStrategy;
use self::group::Group;
use self::machines::RemoteResults;
pub use self::machines::{Machines, PlanBroadcast, run_follower};
pub use self::sequences::SequenceId;
use self::sequences::Sequences;
pub use self::state::StatePage;
use self::state::StateSets;
use crate::device::BoardSpec;
use crate::pager::{Queue, Reader};

/// What a plan is run on.
pub struct Setup<'a> {
    pub board: &'a BoardSpec,
    pub staged: bool,
    pub expert_strategy: MoeExpertStrategy,
    /// The weight files of all the models.
    pub files: &'a [WeightFile],
    pub spill_folder: Option<&'a Path>,
    /// For each of this machine's chips: the disk's queue, and whether to try direct I/O.
    pub queues: Vec<(Box<dyn Queue>, bool)>,
    pub machines: Machines,
}

/// One sequence's share of a step.
#[derive(Clone, Copy, Debug)]
pub struct BatchEntry<'a> {
    pub sequence: SequenceId,
    /// Never empty.
    pub tokens: &'a [u32],
    /// How many of the last tokens want logits.
    pub outputs: usize,
}

/// The most that each tier has held, as measured.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct TierBytes {
    pub sram: u64,
    pub hbm: u64,
    pub host: u64,
}

struct LoadedModel {
    sequences: Sequences,
    /// For each of this machine's chips.
    state: Vec<StateSets>,
    /// The rows of the embedding, on all chips together.
    known_tokens: u32,
}

/// What the last step has left.
struct Results {
    program: ProgramId,
    count: usize,
    /// From each other machine.
    remote: Vec<RemoteResults>,
}

pub struct Engine {
    planned: Planned,
    group: Group,
    models: Vec<LoadedModel>,
    results: Option<Results>,
    /// A step that failed may have left the boards anywhere.
    is_broken: bool,
}

impl LoadedModel {
    fn new(planned: &Planned, model: usize, own_chips: usize) -> Self {
        let chips = planned.plan.chips.iter().zip(&planned.shards);
        let chips = chips.map(|(chip, shards)| {
            (chip.program(ProgramId::decode(model).index()), &shards[model].sets)
        });
        let state =
            chips.clone().take(own_chips).map(|(program, sets)| StateSets::new(sets, &program));
        let state: Vec<_> = state.collect();
        let table_ends = chips.flat_map(|(program, sets)| {
            sets.iter().filter_map(move |&set| match set {
                PageSetKind::Lookup { table, key: LookupKey::Token, first_row } => {
                    Some(first_row + program.weight(table)?.rows)
                }
                _ => None,
            })
        });
        let count = planned.plan.max_sequences();
        let (is_recurrent, has_snapshots) =
            (state[0].is_recurrent(), state[0].has_snapshots(count));
        let sequences = Sequences::new(count, planned.context, is_recurrent, has_snapshots);
        Self { sequences, state, known_tokens: table_ends.max().unwrap_or(u32::MAX) }
    }
}

impl Engine {
    /// Starts the boards. Weights load behind the first step.
    pub fn start(planned: Planned, setup: Setup<'_>) -> Result<Self, EngineError> {
        let mut group = Group::start(&planned, setup)?;
        group.barrier()?;
        let load = |model| LoadedModel::new(&planned, model, group.chips.len());
        let models = (0..planned.shards[0].len()).map(load).collect();
        Ok(Self { planned, group, models, results: None, is_broken: false })
    }

    pub fn planned(&self) -> &Planned {
        &self.planned
    }

    pub fn descriptor(&self) -> &Descriptor {
        self.group.descriptor()
    }

    pub fn reader(&self) -> Reader {
        self.group.chips[0].pager.reader()
    }

    /// Whether this machine's chips exchange through one window, and not through the host.
    pub fn shares_exchange_area(&self) -> bool {
        self.group.relay.is_shared()
    }

    /// The most experts that the caches hold.
    pub fn expert_capacity(&self) -> usize {
        self.group.chips.iter().map(|chip| chip.pager.expert_capacity()).sum()
    }

    /// Where the weights rest now. Some lodge in the KV cache's room until it is needed.
    pub fn traffic(&self) -> Traffic {
        let kv_cached: u64 =
            self.group.chips.iter().map(|chip| chip.pager.kv_cached_weight_bytes()).sum();
        let planned = self.planned.traffic;
        Traffic {
            pinned: planned.pinned + kv_cached,
            on_disk: planned.on_disk - kv_cached,
            ..planned
        }
    }

    /// Of this machine, like the peaks.
    pub fn totals(&self) -> Totals {
        self.group.totals()
    }

    pub fn peak_bytes(&mut self) -> TierBytes {
        self.group.peak_bytes()
    }

    /// The most that any core has had on its stack, on a board that can tell.
    pub fn stack_bytes(&mut self) -> Result<Option<u32>, EngineError> {
        Ok(self.group.chips[0].device.stack_bytes()?)
    }

    /// The tokens that a sequence holds.
    pub fn tokens(&self, sequence: SequenceId) -> &[u32] {
        self.models[sequence.model].sequences.tokens(sequence.slot)
    }

    /// Cuts a sequence back to `length` tokens or, with recurrent state, to its last mark before
    /// that. Returns the length that is left.
    pub fn roll_back(&mut self, sequence: SequenceId, length: usize) -> usize {
        self.models[sequence.model].sequences.roll_back(sequence.slot, length)
    }

    /// Appends each feed's tokens to its sequence, in one pass over the weights.
    pub fn step(&mut self, entries: &[BatchEntry<'_>]) -> Result<(), EngineError> {
        if self.is_broken {
            return Err(EngineError::Broken);
        }
        let index = entries[0].sequence.model;
        let LoadedModel { sequences, known_tokens, .. } = &mut self.models[index];
        for entry in entries {
            assert!(entry.sequence.model == index && entry.outputs <= entry.tokens.len());
            if let Some(&token) = entry.tokens.iter().find(|&token| token >= known_tokens) {
                return Err(EngineError::UnknownToken { token, last: *known_tokens - 1 });
            }
            sequences.check_room(entry.sequence.slot, entry.tokens.len())?;
        }

        let rows = entries.iter().map(|entry| entry.tokens.len()).sum();
        let mut input = StepInput::new(self.planned.plan.program_for(index, rows));
        for entry in entries {
            input.runs.push(sequences.extend(entry, &mut input.blocks));
            input.tokens.extend_from_slice(entry.tokens);
            input.outputs.extend(
                (input.tokens.len() - entry.outputs..input.tokens.len()).map(|row| row as u32),
            );
        }

        self.is_broken = true;
        self.group.machines.broadcast_step(&input);
        self.group.run(&self.planned, &input)?;
        let remote = self.group.gather()?;
        self.results = Some(Results { program: input.program, count: input.outputs.len(), remote });
        self.is_broken = false;
        Ok(())
    }

    /// Copies out the last step's result number `output`.
    pub fn read_result(&self, output: usize, into: &mut [f32]) {
        let Results { program, count, remote } = self.results.as_ref().expect("a step has run");
        assert!(output < *count);
        for (first, part) in self.group.results(&self.planned, *program, output) {
            part.copy_out(&mut into[first..][..part.len() as usize / 4]);
        }
        for (first, values) in remote.iter().flat_map(|machine| &machine[output]) {
            into[*first..][..values.len()].copy_from_slice(values);
        }
    }

    /// Writes the steps that follow to `out`, as a timeline that Perfetto opens.
    pub fn start_trace(&mut self, out: Box<dyn Write + Send>) -> Result<(), EngineError> {
        self.group.start_trace(out).map_err(EngineError::Trace)
    }

    pub fn finish_trace(&mut self) -> Result<(), EngineError> {
        self.group.finish_trace().map_err(EngineError::Trace)
    }
}
