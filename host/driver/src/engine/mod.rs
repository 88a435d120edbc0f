//! The step engine: runs forward passes of a verified plan on its boards, and keeps each sequence's
//! KV cache and recurrent state. It knows tokens and sequences, and nothing of text or sampling.
//!
//! One shape of step serves prefill, decode, continuous batching and speculative decoding: some
//! tokens for each of some sequences of one model, of which the last few want logits. A step
//! of a training graph runs one of its phases, in the same loop.

mod block_pool;
mod chip;
mod error;
mod experts;
#[cfg(test)]
mod faults;
mod group;
mod hardware_fault;
mod image;
mod machines;
mod model;
mod prefixes;
mod profile;
mod schedule;
mod sequences;
mod setup;
mod snapshots;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod totals;
mod trace;
mod window;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use forebay_os::Span;
pub use forebay_os::WeightFile;
use forebay_planner::{Assignment, Planned, Traffic};
use forebay_shared::device::{Descriptor, StepReport};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{ExpertKernel, Tables, View, WeightId};

pub use self::error::EngineError;
pub use self::experts::MoeExpertStrategy;
use self::group::Group;
pub use self::image::check_image;
pub use self::machines::{Machines, PlanBroadcast};
use self::model::LoadedModel;
pub use self::profile::{Layer, OpCost, Profile};
pub use self::setup::Setup;
pub use self::state::{SavedPage, StatePage, StatePart};
use self::step::StepInput;
pub use self::step::{BatchEntry, PhaseInput, SequenceId};
pub use self::totals::{TierBytes, Totals};
use crate::device::{Device, DeviceMemory};
use crate::pager::{Pager, PagerError, Reader};

/// A plan, loaded on its boards. Dropping it stops the boards that it started.
///
/// [`step`](Self::step) refuses a model or a sequence that the plan lacks. The other methods panic
/// on one, as an index out of bounds does.
pub struct Engine {
    planned: Arc<Planned>,
    group: Group,
    models: Vec<LoadedModel>,
    /// A step that failed may have left the boards in any state.
    is_broken: bool,
}

/// On an MPI rank other than 0: runs rank 0's steps on this machine's chips, until it shuts down.
pub fn run_follower(planned: Planned, setup: Setup<'_>) -> Result<(), EngineError> {
    Group::start(planned, setup)?.follow()
}

/// Steps and sequences.
impl Engine {
    /// Loads the plan on its boards. Pinned weights are read while the first step runs.
    pub fn start(planned: Planned, setup: Setup<'_>) -> Result<Self, EngineError> {
        let group = Group::start(planned, setup)?;
        let planned = Arc::clone(&group.local.planned);
        let load = |model| LoadedModel::new(&planned, model, &group.local.chips);
        // A training graph has no sequences.
        let count = if planned.plan.chips[0].has_phases() { 0 } else { planned.shards[0].len() };
        let models = (0..count).map(load).collect();
        Ok(Self { planned, group, models, is_broken: false })
    }

    /// The plan that it runs.
    pub fn planned(&self) -> &Planned {
        &self.planned
    }

    /// Appends each entry's tokens to its sequence, in one forward pass.
    ///
    /// A batch that is malformed or does not fit is refused, and changes nothing. After any other
    /// error the engine is [broken](EngineError::Broken).
    pub fn step(&mut self, batch: &[BatchEntry<'_>]) -> Result<(), EngineError> {
        self.step_with_inputs(batch, Arc::default())
    }

    /// The same for a graph with inputs, on one machine. `values` has the batch's rows of the first
    /// input, then those of the second.
    pub fn step_with_inputs(
        &mut self,
        batch: &[BatchEntry<'_>],
        values: Arc<[f32]>,
    ) -> Result<(), EngineError> {
        self.step_from(batch, values.len(), values)
    }

    /// The same with the first `length` of `values`, so that one buffer serves steps of any size.
    pub fn step_from(
        &mut self,
        batch: &[BatchEntry<'_>],
        length: usize,
        values: Arc<[f32]>,
    ) -> Result<(), EngineError> {
        if self.is_broken {
            return Err(EngineError::Broken);
        }
        let model = batch.first().and_then(|entry| self.models.get_mut(entry.sequence.model));
        let model = model.ok_or(EngineError::BadBatch("name sequences that the plan has"))?;
        let rows: usize = batch.iter().map(|entry| entry.tokens.len()).sum();
        if length != rows * model.input_columns || length > values.len() {
            return Err(EngineError::BadBatch("have a row of each input for each token"));
        }
        if !values.is_empty() && self.group.remote.machines().count() > 1 {
            return Err(EngineError::BadBatch("have no inputs on several machines"));
        }
        let input = StepInput { values, ..model.extend(&self.planned.plan, batch)? };
        self.or_break(|group| group.run(&input))
    }

    /// Copies out the last step's result number `output`, counted through the batch in its order.
    ///
    /// # Panics
    /// If the step had no such result, or `into` is shorter than the graph's result.
    pub fn read_result(&self, output: usize, into: &mut [f32]) {
        self.group.read_result(output, into);
    }

    /// The width of the value that a model [exports](forebay_planner::graph::Builder::export), or 0.
    pub fn export_width(&self, model: usize) -> usize {
        self.models[model].export.map_or(0, |view| view.width as usize)
    }

    /// Copies out one row of the value that the last step has exported.
    ///
    /// # Panics
    /// If it has exported none, or `into` is not as wide as the value.
    pub fn read_export(&self, row: usize, into: &mut [f32]) {
        let program = self.group.local.last_program().expect("a step has run");
        let view = self.models[program.model()].export.expect("its graph exports a value");
        // Every chip has the whole value.
        let chip = &self.group.local.chips[0];
        chip.result(&self.planned.plan.chips[0], program, view, row).copy_out(into);
    }

    /// The tokens that a sequence holds.
    pub fn tokens(&self, sequence: SequenceId) -> &[u32] {
        self.models[sequence.model].sequences.tokens(sequence.slot)
    }

    /// Rolls a sequence back to `length` tokens or, where their recurrent state or sliding window is
    /// gone, to its last snapshot within them. Returns the length that is left.
    pub fn roll_back(&mut self, sequence: SequenceId, length: usize) -> usize {
        self.models[sequence.model].sequences.roll_back(sequence.slot, length)
    }

    /// The length that [`roll_back`](Self::roll_back) would leave.
    pub fn rollback_length(&self, sequence: SequenceId, length: usize) -> usize {
        self.models[sequence.model].sequences.rollback_length(sequence.slot, length)
    }

    /// Keeps a sequence's sliding window at each of `lengths`, so that it can roll back there, or
    /// to a little before. Where the plan lacks the room, the first is kept longest.
    pub fn snapshot_windows_at(&mut self, sequence: SequenceId, lengths: &[usize]) {
        self.models[sequence.model].sequences.snapshot_windows_at(sequence.slot, lengths);
    }

    /// The lengths that were last given to [`snapshot_windows_at`](Self::snapshot_windows_at).
    pub fn window_snapshots(&self, sequence: SequenceId) -> &[usize] {
        self.models[sequence.model].sequences.window_snapshots(sequence.slot)
    }

    /// Whether a model has recurrent state, which rolls back only to a snapshot.
    pub fn is_recurrent(&self, model: usize) -> bool {
        self.models[model].state[0].is_recurrent()
    }

    /// The most [branch rows](BatchEntry::with_branches) in a batch of a model. 0 with recurrent
    /// state, with latent attention (MLA), or on an image without `TreeAttention`: these take only
    /// chains.
    pub fn max_branch_rows(&self, model: usize) -> usize {
        self.models[model].max_branch_rows
    }

    /// Runs `work` on the chips. If it fails, nothing more is run.
    fn or_break(
        &mut self,
        work: impl FnOnce(&mut Group) -> Result<(), EngineError>,
    ) -> Result<(), EngineError> {
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(EngineError::Broken);
        }
        work(&mut self.group)?;
        self.is_broken = false;
        Ok(())
    }
}

/// Copying the KV cache and recurrent state, for a prefix cache or a prompt cache on disk.
impl Engine {
    /// Whether [`copy_prefix`](Self::copy_prefix) works. Recurrent state has no earlier positions,
    /// and other machines' pages are out of reach.
    pub fn can_copy_prefixes(&self, model: usize) -> bool {
        !self.is_recurrent(model) && self.group.remote.machines().count() == 1
    }

    /// Makes `to` hold the first `length` tokens of `from`, with their KV cache.
    ///
    /// # Panics
    /// If the two are the same, `from` could not roll back to `length`, or prefixes cannot be copied.
    pub fn copy_prefix(
        &mut self,
        from: SequenceId,
        to: SequenceId,
        length: usize,
    ) -> Result<(), EngineError> {
        assert!(from != to && self.can_copy_prefixes(from.model));
        assert_eq!(self.rollback_length(from, length), length);
        let tokens = self.tokens(from)[..length].to_vec();
        self.restore(to, &tokens, self.window_blocks(from).as_ref())?;
        let mut bytes = Vec::new();
        for (from, to) in self.state_pages(from).into_iter().zip(self.state_pages(to)) {
            self.read_state(from, &mut bytes)?;
            self.write_state(to, &bytes)?;
        }
        Ok(())
    }

    /// Makes a sequence hold `tokens` with no step. The caller then writes its state pages.
    pub fn set_tokens(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<(), EngineError> {
        self.models[sequence.model].sequences.set_tokens(sequence.slot, tokens, |_| true)
    }

    /// The same for a sequence that was saved with these [`window_blocks`](Self::window_blocks),
    /// perhaps under another plan. Returns the [`state_pages`](Self::state_pages) that it had.
    pub fn restore(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
        window_blocks: Option<&BTreeSet<usize>>,
    ) -> Result<Vec<SavedPage>, EngineError> {
        let in_window = |block: &usize| window_blocks.is_none_or(|held| held.contains(block));
        let model = &mut self.models[sequence.model];
        model.sequences.set_tokens(sequence.slot, tokens, in_window)?;
        let (recurrent_page, kv_blocks) = model.sequences.pages(sequence.slot);
        Ok(state::pages(&model.state, recurrent_page, kv_blocks, in_window))
    }

    /// The KV blocks that a sequence holds in its sliding-window layers, unless it holds them all.
    pub fn window_blocks(&self, sequence: SequenceId) -> Option<BTreeSet<usize>> {
        self.models[sequence.model].sequences.window_blocks(sequence.slot)
    }

    /// All of a sequence's state: the recurrent pages, then the KV cache from its first block on.
    pub fn state_pages(&self, sequence: SequenceId) -> Vec<StatePage> {
        let model = &self.models[sequence.model];
        let (recurrent_page, kv_blocks) = model.sequences.pages(sequence.slot);
        let pages = state::pages(&model.state, recurrent_page, kv_blocks, |_| true);
        pages.into_iter().filter_map(|it| it.page).collect()
    }

    /// Replaces the contents of `into` with those of a page.
    pub fn read_state(&mut self, page: StatePage, into: &mut Vec<u8>) -> Result<(), EngineError> {
        into.resize(page.bytes, 0);
        self.read_state_into(page, into)
    }

    /// Copies out a page.
    ///
    /// # Panics
    /// If `into` is not as long as the page.
    pub fn read_state_into(&mut self, page: StatePage, into: &mut [u8]) -> Result<(), EngineError> {
        assert_eq!(into.len(), page.bytes);
        self.when_settled(page, |pager| pager.read_state(page.page, into))
    }

    /// Fills a page.
    ///
    /// # Panics
    /// If `bytes` is not as long as the page.
    pub fn write_state(&mut self, page: StatePage, bytes: &[u8]) -> Result<(), EngineError> {
        assert_eq!(bytes.len(), page.bytes);
        self.when_settled(page, |pager| pager.write_state(page.page, bytes))
    }

    /// A failure leaves a sequence with a part of its state, so it breaks the engine like a step's.
    fn when_settled(
        &mut self,
        StatePage { chip, page, .. }: StatePage,
        copy: impl FnOnce(&mut Pager) -> Result<(), PagerError>,
    ) -> Result<(), EngineError> {
        self.or_break(|group| {
            group.wait_until(|group| {
                let pager = &mut group.local.chips[chip].pager;
                pager.make_room([page].into_iter()) && pager.is_settled()
            })?;
            Ok(copy(&mut group.local.chips[chip].pager)?)
        })
    }
}

/// Training. These methods panic on a phase, value or weight that the planned graph lacks.
impl Engine {
    /// Runs one phase of a training graph, and waits until its dirty pages are written back. The
    /// earlier phases whose values it reads must have run.
    pub fn run_phase(&mut self, program: ProgramId, phase: PhaseInput) -> Result<(), EngineError> {
        assert!(self.models.is_empty() && phase.rows <= self.planned.plan.max_outputs());
        self.or_break(|group| {
            if phase.rows > 0 {
                group.run(&StepInput { phase: Some(phase), ..StepInput::new(program) })?;
            }
            group.wait_until(|group| !group.local.chips[0].pager.is_waiting_for_disk())?;
            // With the board and the disk idle, a lease that is still out would never come back.
            let is_settled = group.local.chips[0].pager.is_settled();
            is_settled
                .then_some(())
                .ok_or(EngineError::BadBatch("name only experts that have rows"))
        })
    }

    /// The memory of each row of a value that the host gives to `program`, or takes from it.
    pub fn value_rows(&self, program: ProgramId, value: View) -> impl Iterator<Item = Span> {
        let plan = &self.planned.plan;
        let buffer = plan.chips[0].program(program.index()).buffer(value.buffer);
        let buffer = buffer.expect("the plan has the graph's values");
        let bank = &self.device_memory().banks[buffer.bank.index()];
        let first = buffer.offset + 4 * u64::from(value.column);
        let bytes = 4 * u64::from(value.width);
        let rows = 0..u64::from(plan.max_outputs());
        rows.map(move |row| bank.part(first + row * u64::from(buffer.row_bytes), bytes))
    }

    /// The pages of a mutable weight, to read and write like those of a sequence's state.
    pub fn weight_pages(&self, weight: WeightId) -> Vec<StatePage> {
        state::weight_pages(&self.planned.plan.chips[0], weight)
    }

    /// The first chip's tables and banks.
    pub fn device_memory(&self) -> &DeviceMemory {
        self.group.local.chips[0].device.memory()
    }
}

/// Measurements, all of this machine's chips.
impl Engine {
    /// What the first chip's board says of itself.
    pub fn descriptor(&self) -> &Descriptor {
        self.group.local.descriptor()
    }

    /// The first chip's board.
    pub fn device(&self) -> &Device {
        &self.group.local.chips[0].device
    }

    /// What the plan gives to the boards' matrix engine, if one is in use.
    pub fn assignment(&self) -> Option<&Assignment> {
        self.group.local.assignment.as_ref()
    }

    /// Names what decides the last bits of a result: the instruction set and, if it sums floats in
    /// an order of its own, the matrix engine.
    pub fn arithmetic(&self) -> String {
        self.group.local.arithmetic()
    }

    /// The kernel that multiplies by a model's experts, which decides last bits too.
    pub fn expert_kernel(&self, model: usize) -> ExpertKernel {
        self.group.local.chips[0].expert_kernels[ProgramId::decode(model).index()]
    }

    /// How the weight files are being read.
    pub fn reader(&self) -> Reader {
        self.group.local.chips[0].pager.reader()
    }

    /// Whether the chips map one exchange area, so that the host copies nothing between them.
    pub fn shares_exchange_area(&self) -> bool {
        self.group.local.shares_exchange_area()
    }

    /// The most experts that the expert caches hold.
    pub fn expert_capacity(&self) -> usize {
        self.group.local.chips.iter().map(|chip| chip.pager.expert_capacity()).sum()
    }

    /// The weights' placement: as planned, but those cached in unused KV blocks count as pinned.
    pub fn traffic(&self) -> Traffic {
        let kv_cached: u64 =
            self.group.local.chips.iter().map(|chip| chip.pager.kv_cached_weight_bytes()).sum();
        let planned = self.planned.traffic;
        Traffic {
            pinned: planned.pinned + kv_cached,
            on_disk: planned.on_disk - kv_cached,
            ..planned
        }
    }

    /// What all steps so far have taken.
    pub fn totals(&self) -> Totals {
        self.group.local.totals()
    }

    /// What the chip that took longest measured of the last step.
    pub fn last_step(&self) -> StepReport {
        let reports = self.group.local.chips.iter().map(|chip| chip.last_step);
        reports.max_by_key(|report| report.ticks).unwrap_or_default()
    }

    /// The most that each memory tier has held.
    pub fn peak_bytes(&mut self) -> TierBytes {
        self.group.local.peak_bytes()
    }

    /// The most that any core has had on its stack, on a board that can tell.
    pub fn stack_bytes(&mut self) -> Result<Option<u32>, EngineError> {
        Ok(self.group.local.chips[0].device.stack_bytes()?)
    }

    /// Has the firmware time each operation of the steps that follow.
    pub fn start_profile(&mut self) {
        self.group.local.start_profile();
    }

    /// The profile of the steps since the last call, once one has been started.
    pub fn take_profile(&mut self) -> Option<Profile> {
        self.group.local.take_profile()
    }

    /// Writes the steps that follow to `out`, as a timeline that Perfetto opens.
    pub fn start_trace(&mut self, out: Box<dyn Write + Send>) -> Result<(), EngineError> {
        self.group.local.start_trace(out).map_err(EngineError::Trace)
    }

    /// Completes and flushes the trace, if there is one.
    pub fn finish_trace(&mut self) -> Result<(), EngineError> {
        self.group.local.finish_trace().map_err(EngineError::Trace)
    }
}
