//! This machine's chips, each with its board and its pager.

use std::io::{self, Write};
use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use forebay_os::{Span, platform};
use forebay_planner::{Assignment, Planned};
use forebay_shared::device::{Descriptor, EngineCapabilities, GemmLayout};
use forebay_shared::plan::ProgramId;

use super::chips::Chips;
use super::relay::Relay;
use crate::device::Device;
use crate::engine::chip::RunningChip;
use crate::engine::error::EngineError;
use crate::engine::profile::{Labels, Profile};
use crate::engine::setup::{Boards, Setup};
use crate::engine::step::{Packet, ResultShard, StepInput};
use crate::engine::totals::{TierBytes, Totals};
use crate::engine::trace::{self, Trace, TraceOutput};
use crate::engine::{check_image, experts, hardware_fault};
use crate::pager::{self, Backing, Pager};

#[derive(Clone, Copy, PartialEq, Eq)]
enum StepState {
    /// Between steps. The pagers go on with the preload and the read-ahead.
    Idle,
    /// A step waits until every pager can take it.
    Preparing,
    Running,
}

pub struct LocalChips {
    pub chips: Vec<RunningChip>,
    /// With its GEMMs assigned for these boards.
    pub planned: Arc<Planned>,
    pub assignment: Option<Assignment>,
    relay: Relay,
    state: StepState,
    /// The step that runs, or the last one.
    step: Option<StepInput>,
    trace: Option<TraceOutput>,
    peak_host_bytes: u64,
}

impl LocalChips {
    /// Starts the plan's chips with these `numbers`, assigns its GEMMs by what they state, and loads
    /// it.
    pub fn start(
        mut planned: Planned,
        numbers: Range<usize>,
        mut setup: Setup<'_>,
    ) -> Result<Self, EngineError> {
        let plan = &planned.plan;
        let queues =
            numbers.clone().map(|_| setup.queue.take().map_or_else(pager::default_queue, Ok));
        let queues = queues.collect::<Result<Vec<_>, _>>()?;
        // Elsewhere a core's dirty cache line of a buffer could be written back over an expert.
        let is_coherent =
            matches!(setup.boards, Boards::ToStart { board, .. } if board.is_native());
        let (devices, shares_area) = match mem::replace(&mut setup.boards, Boards::Open(Vec::new()))
        {
            Boards::ToStart { board, staged } => {
                let board = board.with_gpu_memory(setup.engine_memory, numbers.len());
                Device::start_chips(&board, plan, numbers.clone(), staged)?
            }
            Boards::Open(devices) if devices.len() == numbers.len() => (devices, false),
            Boards::Open(devices) => {
                return Err(EngineError::DeviceCount {
                    given: devices.len(),
                    needed: numbers.len(),
                });
            }
        };

        let request = common_engine(&devices)?.map(|engine| setup.engine_request(engine));
        let (plan, assignment) = forebay_planner::assign(planned.plan, request.as_ref())
            .map_err(EngineError::Unsound)?;
        planned.plan = plan;
        let planned = Arc::new(planned);
        let plan = &planned.plan;

        let mut chips = Vec::new();
        for ((number, mut device), (queue, direct)) in numbers.zip(devices).zip(queues) {
            let chip = &plan.chips[number];
            check_image(device.name(), &device.stated_image()?, &planned)?;
            device.load(plan, number)?;
            let kernels = experts::kernels(chip, setup.expert_strategy, |strategy, types| {
                strategy.kernel(&device, &[GemmLayout::Nt], types.into_iter())
            })?;
            let backing =
                Backing { files: setup.files, spill_folder: setup.spill_folder, queue, direct };
            let pager = Pager::new(chip, device.memory(), backing, experts::paged_layers(chip))?;
            let shards = &planned.shards[number];
            let prefill_buffers =
                experts::prefill_buffers(chip, shards.len()).filter(|_| is_coherent);
            chips.push(RunningChip::new(device, pager, chip, shards, kernels, prefill_buffers));
        }
        let endpoint = |chip: &RunningChip| {
            (plan.chips[chip.number].plan.exchange, chip.device.memory().tables.clone())
        };
        let relay = Relay::new(chips.iter().map(endpoint), shares_area);
        Ok(Self {
            chips,
            planned,
            assignment,
            relay,
            state: StepState::Idle,
            step: None,
            trace: None,
            peak_host_bytes: 0,
        })
    }

    /// The first chip's, which stands for all.
    pub fn descriptor(&self) -> &Descriptor {
        self.chips[0].device.descriptor()
    }

    /// Names all that decides how these chips round: their kernels, and a matrix engine that sums
    /// floats in an order of its own.
    pub fn arithmetic(&self) -> String {
        let kernels = Descriptor::text(&self.descriptor().kernels);
        match self.assignment.filter(|assignment| assignment.changes_bits) {
            Some(assignment) => format!("{kernels}+{}", assignment.engine.name()),
            None => kernels.to_owned(),
        }
    }

    pub fn shares_exchange_area(&self) -> bool {
        self.relay.is_shared()
    }

    pub fn totals(&self) -> Totals {
        self.chips.iter().map(RunningChip::totals).reduce(Totals::merge).unwrap_or_default()
    }

    pub fn peak_bytes(&mut self) -> TierBytes {
        let host = platform::private_bytes(std::process::id()).unwrap_or(0);
        let add = |all: TierBytes, one: TierBytes| TierBytes {
            sram: all.sram.max(one.sram),
            hbm: all.hbm.max(one.hbm),
            host: all.host + one.host,
        };
        let now = TierBytes { host, ..TierBytes::default() };
        let now = self.chips.iter().map(RunningChip::peak_bytes).fold(now, add);
        self.peak_host_bytes = self.peak_host_bytes.max(now.host);
        TierBytes { host: self.peak_host_bytes, ..now }
    }

    /// For each result of the last step, a copy of each chip's columns.
    pub fn result_shards(&self) -> Vec<Vec<ResultShard>> {
        let copy = |(first_column, columns): (usize, Span)| {
            let mut values = vec![0.0; columns.len() as usize / 4];
            columns.copy_out(&mut values);
            ResultShard { first_column, values }
        };
        let outputs = self.step.as_ref().map_or(0, |step| step.outputs.len());
        (0..outputs).map(|output| self.result_spans(output).map(copy).collect()).collect()
    }

    pub fn start_trace(&mut self, mut out: Box<dyn Write + Send>) -> io::Result<()> {
        out.write_all(trace::OPENING.as_bytes())?;
        self.label_chips();
        let origin = Instant::now();
        let out = Arc::new(Mutex::new(out));
        for chip in &mut self.chips {
            chip.pager.take_transfers();
            chip.trace = Some(Trace::new(chip.number, origin, Arc::clone(&out))?);
        }
        self.trace = Some(out);
        Ok(())
    }

    pub fn finish_trace(&mut self) -> io::Result<()> {
        self.chips.iter_mut().for_each(|chip| chip.trace = None);
        let Some(out) = self.trace.take() else { return Ok(()) };
        let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
        out.write_all(trace::CLOSING.as_bytes()).and_then(|()| out.flush())
    }

    pub fn start_profile(&mut self) {
        self.label_chips();
        self.chips.iter_mut().for_each(|chip| chip.profile = Some(Profile::default()));
    }

    pub fn take_profile(&mut self) -> Option<Profile> {
        self.chips[0].profile.as_ref()?;
        let taken = self.chips.iter_mut().map(|chip| chip.profile.replace(Profile::default()));
        Some(Profile::of_chips(taken.map(Option::unwrap_or_default)))
    }

    fn label_chips(&mut self) {
        let Planned { plan, shards, .. } = &*self.planned;
        for RunningChip { number, labels, .. } in &mut self.chips {
            labels.get_or_insert_with(|| Labels::new(&plan.chips[*number], &shards[*number]));
        }
    }

    /// The program of the step that runs, or of the last one.
    pub fn last_program(&self) -> Option<ProgramId> {
        self.step.as_ref().map(|step| step.program)
    }

    /// Each chip's columns of one result, with the number of the first.
    fn result_spans(&self, output: usize) -> impl Iterator<Item = (usize, Span)> {
        let step = self.step.as_ref().filter(|step| output < step.outputs.len());
        let program = step.expect("the last step has this result").program;
        let Planned { plan, shards, .. } = &*self.planned;
        let origin = shards[0][program.model()].result.column;
        self.chips.iter().map(move |chip| {
            let columns = shards[chip.number][program.model()].result;
            let span = chip.result(&plan.chips[chip.number], program, columns, output);
            ((columns.column - origin) as usize, span)
        })
    }

    fn end_step(&mut self) -> Result<(), EngineError> {
        self.state = StepState::Idle;
        // With every chip at rest, a slow reader of the trace runs no board into its timeout.
        if let Some(input) = &self.step {
            for chip in &mut self.chips {
                chip.record_step(&self.planned.plan.chips[chip.number], input)?;
            }
        }
        // Reading it costs a tenth of a millisecond, and it changes little after the first steps.
        if self.chips[0].totals().steps.is_power_of_two() {
            self.peak_bytes();
        }
        Ok(())
    }

    fn ring_all(&mut self) {
        self.chips.iter_mut().for_each(|chip| chip.device.link().ring());
    }
}

/// The engine that all `devices` have, with the least memory of any. Chips that rounded differently
/// could disagree on a token's experts.
fn common_engine(devices: &[Device]) -> Result<Option<EngineCapabilities>, EngineError> {
    let memories = devices.iter().filter_map(Device::matrix_engine).map(|it| it.memory_bytes);
    let min_memory = memories.min().unwrap_or(0);
    let mut engines = devices.iter().map(|device| {
        let mut engine = *device.matrix_engine()?;
        engine.memory_bytes = min_memory;
        Some(engine)
    });
    let first = engines.next().flatten();
    match engines.position(|engine| engine != first) {
        Some(index) => Err(EngineError::OtherEngine { chip: index + 1 }),
        None => Ok(first),
    }
}

impl Chips for LocalChips {
    fn begin_step(&mut self, input: &StepInput) {
        self.step = Some(input.clone());
        self.state = StepState::Preparing;
    }

    fn is_busy(&self) -> bool {
        self.state != StepState::Idle
    }

    fn progress(&mut self) -> Result<Vec<Packet>, EngineError> {
        let mut packets = Vec::new();
        if self.state != StepState::Running {
            self.chips.iter_mut().try_for_each(|chip| chip.pager.pump().map(drop))?;
        }
        match (self.state, &self.step) {
            (StepState::Preparing, Some(input)) => {
                let can_begin = self.chips.iter_mut().all(|chip| chip.prepare(input));
                if can_begin {
                    self.chips.iter_mut().try_for_each(|chip| chip.begin(input))?;
                    self.state = StepState::Running;
                }
            }
            (StepState::Running, Some(input)) => {
                let mut has_posted = false;
                for chip in &mut self.chips {
                    let served = chip.serve(&self.planned.plan.chips[chip.number], input);
                    has_posted |= served.map_err(|error| {
                        hardware_fault::with_operation(
                            error,
                            &self.planned,
                            chip.number,
                            input.program,
                        )
                    })?;
                }
                if has_posted {
                    packets = self.relay.forward();
                    self.ring_all();
                }
                if !self.chips.iter().any(RunningChip::is_running) {
                    self.end_step()?;
                }
            }
            _ => {}
        }
        Ok(packets)
    }

    fn deliver(&mut self, packets: Vec<Packet>) {
        packets.iter().for_each(|packet| self.relay.deliver(packet));
        if !packets.is_empty() {
            self.ring_all();
        }
    }

    /// The boards' doorbells, then the disks' queues.
    fn poll_fds(&self) -> Vec<BorrowedFd<'_>> {
        let doorbells = self.chips.iter().map(|chip| chip.device.doorbell());
        doorbells.chain(self.chips.iter().map(|chip| chip.pager.poll_fd())).collect()
    }

    fn check_health(&mut self, readable: &[bool]) -> Result<(), EngineError> {
        let mut chips = self.chips.iter_mut().enumerate();
        chips.try_for_each(|(index, chip)| chip.watch(readable[index], self.relay.is_ahead(index)))
    }

    fn read_result(&self, output: usize, row: &mut [f32]) {
        for (first_column, columns) in self.result_spans(output) {
            columns.copy_out(&mut row[first_column..][..columns.len() as usize / 4]);
        }
    }
}
