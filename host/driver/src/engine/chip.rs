//! One chip in a step: writes the step's tables, starts it, and answers the firmware's page faults and
//! expert choices through its pager. Nothing here blocks: the step loop sleeps for all chips at once.

use std::time::{Duration, Instant};

use bytemuck::Pod;
use forebay_os::{Span, Watchdog};
use forebay_planner::{ModelShard, StepWork};
use forebay_shared::device::{Command, Event, StepReport, Table, TimelineBuffer};
use forebay_shared::plan::{Chip, FrameRegion, ProgramId, ProgramKind, StepTables};
use forebay_shared::program::{ExpertKernel, ExpertMode, Tables, View};

use super::error::EngineError;
use super::profile::{Labels, Profile, Timeline};
use super::schedule::Schedule;
use super::state::StateSets;
use super::step::StepInput;
use super::totals::{TierBytes, Totals};
use super::trace::{Trace, TracedStep};
use crate::device::Device;
use crate::pager::Pager;

pub(super) struct RunningChip {
    pub number: usize,
    pub device: Device,
    pub pager: Pager,
    pub trace: Option<Trace>,
    pub profile: Option<Profile>,
    /// Made for the first trace or profile.
    pub labels: Option<Labels>,
    /// Of the step that runs, if it is traced or profiled.
    timeline: Option<Timeline>,
    /// When the last step was started, and how long it took.
    last_span: Option<(Instant, Duration)>,
    /// The words of the tables that the plan takes.
    plan_words: u32,
    /// For each program.
    schedules: Vec<Schedule>,
    /// The same.
    work: Vec<StepWork>,
    /// The same.
    pub expert_kernels: Vec<ExpertKernel>,
    tables: StepTables,
    /// When the step that runs was started.
    started: Option<Instant>,
    watchdog: Watchdog,
    totals: Totals,
    pub last_step: StepReport,
}

impl RunningChip {
    pub fn new(
        mut device: Device,
        mut pager: Pager,
        chip: &Chip,
        shards: &[ModelShard],
        expert_kernels: Vec<ExpertKernel>,
        prefill_buffers: Option<FrameRegion>,
    ) -> Self {
        let has_phases = chip.has_phases();
        let programs = 0..chip.plan.programs.len();
        let model_of = ProgramId::all(shards.len()).map(ProgramId::model).collect::<Vec<_>>();
        let schedule = |program: usize, pager: &Pager| {
            let shard = &shards[if has_phases { 0 } else { model_of[program] }];
            Schedule::new(shard, chip, program, |page| pager.is_streamed(page))
        };
        let as_planned = schedule(0, &pager);
        let kv_pages = shards.iter().enumerate().flat_map(|(model, shard)| {
            let program = chip.program(ProgramId::decode(model).index());
            StateSets::new(&shard.sets, &program).into_kv_pages()
        });
        pager.lend_idle_memory(as_planned.all_weights(), kv_pages, prefill_buffers);
        Self {
            number: chip.plan.exchange.chip as usize,
            schedules: programs.map(|program| schedule(program, &pager)).collect(),
            work: chip.programs().map(|program| StepWork::of(&program)).collect(),
            watchdog: device.link().watchdog(),
            device,
            pager,
            trace: None,
            profile: None,
            labels: None,
            timeline: None,
            last_span: None,
            plan_words: chip.plan.table_words,
            tables: chip.plan.step,
            expert_kernels,
            started: None,
            totals: Totals::default(),
            last_step: StepReport::default(),
        }
    }

    pub fn totals(&self) -> Totals {
        Totals { disk: self.pager.counters(), ..self.totals }
    }

    /// The host's figure is what this chip adds to the process.
    pub fn peak_bytes(&self) -> TierBytes {
        let shared = self.pager.host_cache_bytes() + self.device.memory().tables.len();
        let [sram, hbm] = self.last_step.peak_bytes;
        TierBytes { sram, hbm, host: self.device.private_bytes() + shared }
    }

    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    /// Returns whether the step can begin, or has to wait for the disk first.
    pub fn prepare(&mut self, input: &StepInput) -> bool {
        let schedule = &self.schedules[input.program.index()];
        self.pager.make_room(schedule.demand(input).map(|access| access.page))
            && (input.program.kind() == ProgramKind::Decode || self.pager.make_room_for_prefill())
            && self.pager.can_begin(schedule.weights(input))
    }

    pub fn begin(&mut self, input: &StepInput) -> Result<(), EngineError> {
        let schedule = &self.schedules[input.program.index()];
        self.write(self.tables.runs, &input.runs);
        self.write(self.tables.branches(), &input.branches);
        self.write(self.tables.outputs, &input.outputs);
        self.write(self.tables.blocks, &input.blocks);
        self.write(self.window_tables(), &input.window_blocks);
        self.pager.release_state(schedule.freed(input));
        if input.program.kind() == ProgramKind::Decode {
            self.pager.release_prefill_buffers();
        }
        self.pager.set_input_values(input.values.clone());
        self.pager.begin_step(schedule.weights(input), schedule.demand(input));
        self.pager.pump()?;

        let program = input.program.index() as u32;
        let runs = input.runs.len() as u32;
        let branches = input.branches.len() as u32;
        let outputs = input.output_rows();
        let trace = self.trace.is_some() || self.profile.is_some();
        self.timeline = trace.then(|| Timeline::new(self.trace.is_some()));
        if trace {
            timeline_buffer(&self.device, self.plan_words).offer();
        }
        let (are_paged, can_prefetch) = self.pager.wants_experts();
        // A prefill chunk routes to most experts, so a prefetch for its last row is of no use.
        let prefetch =
            can_prefetch && schedule.can_prefetch() && input.tokens.len() == input.outputs.len();
        let experts = ExpertMode {
            kernel: input
                .phase
                .map_or(self.expert_kernels[input.program.index()], |phase| phase.kernel),
            announce: are_paged || trace,
            guess: prefetch,
        };
        self.started = Some(Instant::now());
        self.watchdog.reset();
        let step = Command::Step { program, runs, branches, outputs, trace, experts };
        Ok(self.device.link().send(&step)?)
    }

    /// Handles the board's events, and keeps its pages coming. Returns whether it has posted a round
    /// of an all-reduce or all-gather that other chips wait for.
    pub fn serve(&mut self, chip: &Chip, input: &StepInput) -> Result<bool, EngineError> {
        let mut had_events = false;
        let mut has_posted = false;
        while let Some(started) = self.started
            && let Some(event) = self.device.link().next_event()?
        {
            had_events = true;
            match event {
                Event::StepDone(report) => self.end(chip, input, started, &report)?,
                Event::Posted => has_posted = true,
                Event::PageFault(page) => {
                    self.pager.fault(page);
                    self.trace.iter_mut().for_each(|trace| trace.fault(page));
                }
                Event::ExpertsChosen { layer, experts } => {
                    self.pager.choose_experts(layer, experts);
                    self.trace.iter_mut().for_each(|trace| trace.experts(layer, experts));
                    self.timeline.iter_mut().for_each(|it| it.choose_experts(layer, experts));
                }
                Event::BlocksChosen { first, blocks } => self.pager.choose_blocks(first, blocks),
                Event::Timed(count) => {
                    let buffer = timeline_buffer(&self.device, self.plan_words);
                    let ops = chip.plan.programs[input.program.index()].ops.capacity();
                    let timeline = self.timeline.as_mut();
                    let read = timeline.and_then(|it| it.read(buffer, count, ops, chip.plan.cores));
                    read.ok_or_else(|| self.device.link().bad_timeline())?;
                }
                Event::PrefetchExperts { layer, experts } => {
                    self.pager.prefetch_experts(layer, experts)
                }
                other => return Err(self.device.link().unexpected(&other).into()),
            }
        }
        // The board may be waiting for room in the event ring, or in the timeline's buffer.
        if (self.pager.pump()? || had_events) && self.is_running() {
            self.device.link().ring();
        }
        if let Some(trace) = &mut self.trace {
            trace.end_stall_if(|page| self.pager.is_present(page));
        }
        Ok(has_posted)
    }

    /// After a sleep: fails if the board is gone, or if it or the disk has timed out. Waiting for the
    /// disk or for another chip resets the board's watchdog.
    pub fn watch(&mut self, has_rung: bool, awaits_peer: bool) -> Result<(), EngineError> {
        if self.pager.is_waiting_for_disk() || awaits_peer || !self.is_running() {
            self.watchdog.reset();
        }
        self.pager.watch_disk()?;
        Ok(self.device.link().check(has_rung, &mut self.watchdog, "running a step")?)
    }

    /// This chip's `columns` of one result of the last step.
    pub fn result(&self, chip: &Chip, program: ProgramId, columns: View, output: usize) -> Span {
        let result =
            chip.program(program.index()).buffer(columns.buffer).expect("the plan is verified");
        let row = result.offset + output as u64 * u64::from(result.row_bytes);
        self.device.memory().banks[result.bank.index()]
            .part(row + 4 * u64::from(columns.column), 4 * u64::from(columns.width))
    }

    fn end(
        &mut self,
        chip: &Chip,
        input: &StepInput,
        started: Instant,
        report: &StepReport,
    ) -> Result<(), EngineError> {
        self.started = None;
        self.pager.end_step()?;
        self.check_tables(chip, input)?;
        let rate = self.device.descriptor().ticks_per_second as f64;
        let time = |ticks| Duration::try_from_secs_f64(ticks as f64 / rate).unwrap_or_default();
        self.totals.steps += 1;
        for (total, ticks) in [
            (&mut self.totals.running, report.ticks),
            (&mut self.totals.stalled, report.stalled_ticks),
            (&mut self.totals.dma_wait, report.dma_wait_ticks),
            (&mut self.totals.engine_wait, report.engine_wait_ticks),
        ] {
            *total = total.saturating_add(time(ticks));
        }
        self.last_step = *report;
        let positions = input.position_ranges();
        let work = &self.work[input.program.index()];
        let work = work.multiply_adds(input.tokens.len() as u32, input.output_rows(), positions);
        self.totals.multiply_adds = self.totals.multiply_adds.saturating_add(work);
        for (total, count) in [
            (&mut self.totals.engine_multiply_adds, report.engine_multiply_adds),
            (&mut self.totals.preferred_choices, report.preferred_choices),
            (&mut self.totals.changed_choices, report.changed_choices),
        ] {
            *total = total.saturating_add(count);
        }
        self.last_span = Some((started, time(report.ticks)));
        Ok(())
    }

    /// Adds the step that has ended to the profile and the trace, if there are any.
    pub fn record_step(&mut self, chip: &Chip, input: &StepInput) -> Result<(), EngineError> {
        let (Some(timeline), Some(labels), Some((started, length))) =
            (self.timeline.take(), &self.labels, self.last_span)
        else {
            return Ok(());
        };
        let ops = timeline.ops(labels, chip, input);
        self.profile.iter_mut().for_each(|profile| profile.add_step(&ops));
        let Some(trace) = &mut self.trace else { return Ok(()) };
        let step = TracedStep {
            started,
            length,
            ticks_per_second: self.device.descriptor().ticks_per_second,
            rows: input.tokens.len(),
            ops: &ops,
            transfers: &self.pager.take_transfers(),
            labels,
        };
        trace.step(&step).map_err(EngineError::Trace)
    }

    /// A result counts only if the tables that led to it are still as the host wrote them.
    fn check_tables(&mut self, chip: &Chip, input: &StepInput) -> Result<(), EngineError> {
        let memory = self.device.memory();
        let is_intact = memory.is_behind_bus()
            || (memory.tables_start_with(&chip.words)
                && self.pager.is_page_table_intact()
                && self.holds(self.tables.runs, &input.runs)
                && self.holds(self.tables.branches(), &input.branches)
                && self.holds(self.tables.outputs, &input.outputs)
                && self.holds(self.tables.blocks, &input.blocks)
                && self.holds(self.window_tables(), &input.window_blocks));
        is_intact.then_some(()).ok_or_else(|| self.device.link().overwrote_tables().into())
    }

    /// The second half of the block tables, which is a window pool's if the model has one.
    fn window_tables(&self) -> Table<u32> {
        let half = self.tables.blocks.capacity() / 2;
        Table::new(self.tables.blocks.words().start as u32 + half, half)
    }

    fn holds<T: Pod + PartialEq>(&self, table: Table<T>, records: &[T]) -> bool {
        let words = self.device.memory().tables.words();
        (0..).zip(records).all(|(index, &record)| table.get(words, index) == Some(record))
    }

    fn write<T: Pod>(&self, table: Table<T>, records: &[T]) {
        for (index, record) in (0..).zip(records) {
            table
                .set(self.device.memory().tables.words(), index, record)
                .expect("steps are no larger than planned");
        }
    }
}

fn timeline_buffer(device: &Device, plan_words: u32) -> TimelineBuffer<'_> {
    let buffer = TimelineBuffer::after(device.memory().tables.words(), plan_words);
    buffer.expect("the plan's container lay there, and is larger than a span")
}
