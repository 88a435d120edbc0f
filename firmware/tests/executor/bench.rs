//! A board's memory, a plan for one operation, and a host that takes its turn when the firmware
//! sleeps.

use std::convert::Infallible;
use std::fmt;
use std::sync::atomic::AtomicU32;

use bytemuck::{Pod, Zeroable};
use embedded_hal::delay::DelayNs;
use embedded_hal::digital::{ErrorType, OutputPin};
use forebay_firmware::kernels::Kernels;
use forebay_firmware::{Board, BoardInfo, HostLink, Memory, Wake, WorkerPool};
use forebay_shared::device::{
    BranchRow, Command, Consumer, Event, ExchangeArea, Frame, Layout, Lease, Producer, SequenceRun,
    Table,
};
use forebay_shared::plan::container::{Tag, Writer};
use forebay_shared::plan::{BankPlan, ChipPlan, ProgramHeader, StepTables};
use forebay_shared::program::{
    Bank, BufferId, BufferRecord, ExpertKernel, ExpertMode, Op, PageId, PageSetRecord, Rows, Unit,
    View, WeightRecord,
};
use forebay_shared::weight::{ActivationFormat, WeightType};

const LAYOUT: Layout = Layout::packed(4 << 10, 32 << 10, 8 << 10);
const CONTAINER_WORD: u32 = 512;
/// Where HBM's frames start. Its buffers lie before them.
const FRAMES: u64 = 4 << 10;
const BUFFER_BYTES: u64 = 512;

/// Rows of a step, and words in a row of a buffer.
pub const ROWS: u32 = 2;
pub const WIDTH: u32 = ActivationFormat::F32.packed_row_bytes(32) as u32 / 4;

pub const STEP: Command = Command::Step {
    program: 0,
    runs: 1,
    branches: 0,
    outputs: 0,
    trace: false,
    experts: ExpertMode::silent(ExpertKernel::VECTOR),
};

/// One of three buffers, whole.
pub const fn view(buffer: u32) -> View {
    View { buffer: BufferId(buffer), column: 0, width: WIDTH }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

pub struct Bench {
    lines: *mut [Line],
    plan: ChipPlan,
    op: Op,
    pub load: Command,
}

impl Bench {
    /// Weight 0, on page 0, has two taps for each column. Page set 0 is page 1, of one row.
    pub fn new(op: impl Into<Op>) -> Self {
        let header = ProgramHeader {
            step_rows: ROWS,
            output_rows: 1,
            result: BufferId(3),
            ops: Table::new(32, 1),
            buffers: Table::new(64, 4),
            weights: Table::new(96, 1),
            page_sets: Table::new(104, 1),
            constants: Table::new(108, 0),
        };
        let scratch = LAYOUT.banks[0].bytes;
        let plan = ChipPlan {
            cores: 1,
            scratch_bytes: scratch as u32,
            banks: [
                BankPlan { buffers: scratch, frames: scratch, bytes: scratch },
                BankPlan { buffers: 0, frames: FRAMES, bytes: LAYOUT.banks[1].bytes },
            ],
            table_words: CONTAINER_WORD,
            page_entries: Table::new(0, 2),
            page_returns: Table::new(8, 2),
            step: StepTables {
                runs: Table::new(10, 1),
                outputs: Table::new(20, 1),
                blocks: Table::new(21, 1),
                op_starts: Table::new(22, 1),
            },
            exchange: ExchangeArea::NONE,
            programs: [header].into_iter().collect(),
        };
        let mut bytes = Writer::default().section(Tag::CHIP, &plan).finish();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let container = Table::new(CONTAINER_WORD, bytes.len() as u32 / 4);
        let lines = Box::into_raw(vec![Line::zeroed(); LAYOUT.bytes() as usize / 64].into());
        let op = op.into();
        let bench = Self { lines, plan, op, load: Command::Load { container } };

        for (index, &word) in (0..).zip(bytes.as_chunks().0) {
            bench.set(container, index, u32::from_le_bytes(word));
        }
        bench.set(header.ops, 0, op.encode());
        (0..4).for_each(|buffer| bench.place_buffer(buffer, buffer.into()));
        let taps = WeightRecord {
            type_code: WeightType::F32 as u32,
            matrices: 1,
            rows: 1,
            columns: 2 * WIDTH,
            rows_per_page: 1,
            first_page: PageId(0),
        };
        bench.set(header.weights, 0, taps);
        let state = PageSetRecord { first_page: PageId(1), pages: 1, page_bytes: 4 * WIDTH };
        bench.set(header.page_sets, 0, state);
        bench.set(bench.plan.step.runs, 0, SequenceRun { rows: ROWS, ..Zeroable::zeroed() });
        bench
    }

    /// Assigns the operation to a unit.
    pub fn assign(&self, unit: Unit) {
        self.set(self.plan.programs[0].ops, 0, self.op.encode().on(unit));
    }

    /// Gives the run `rows` rows, and lists one branch row.
    pub fn set_tree(&self, rows: u32, branch: BranchRow) {
        self.set(self.plan.step.runs, 0, SequenceRun { rows, ..Zeroable::zeroed() });
        self.set(self.plan.step.branches(), 0, branch);
    }

    /// Gives the page of page set 0 another size.
    pub fn size_page_set(&self, page_bytes: u32) {
        let set = PageSetRecord { first_page: PageId(1), pages: 1, page_bytes };
        self.set(self.plan.programs[0].page_sets, 0, set);
    }

    /// Puts a buffer where the one numbered `place` belongs.
    pub fn place_buffer(&self, buffer: u32, place: u64) {
        let record = BufferRecord {
            offset: place * BUFFER_BYTES,
            bank: Bank::HBM,
            rows: if buffer == 3 { Rows::OUTPUT } else { Rows::STEP },
            row_bytes: 4 * WIDTH,
            ..Zeroable::zeroed()
        };
        self.set(self.plan.programs[0].buffers, buffer, record);
    }

    /// Publishes a page, `offset` bytes into the frames.
    pub fn place_page(&self, page: u32, offset: u64) {
        self.publish(page, FRAMES + offset);
    }

    /// Publishes a page where the buffer numbered `place` belongs.
    pub fn place_page_among_buffers(&self, page: u32, place: u64) {
        self.publish(page, place * BUFFER_BYTES);
    }

    fn publish(&self, page: u32, offset: u64) {
        let frame = Frame { bank: Bank::HBM, offset };
        self.plan
            .page_table(self.tables())
            .publish(PageId(page), frame, Lease::PERSISTENT)
            .unwrap();
    }

    /// Writes the start of a buffer's row.
    pub fn write<T: Pod>(&self, buffer: u32, row: u32, value: T) {
        // SAFETY: the row lies in the memory, and no step is running.
        unsafe { self.row(buffer, row).cast::<T>().write(value) }
    }

    /// The first value of a buffer's row.
    pub fn read(&self, buffer: u32, row: u32) -> f32 {
        // SAFETY: as above.
        unsafe { self.row(buffer, row).cast::<f32>().read() }
    }

    pub fn memory(&self) -> Memory<'_> {
        // SAFETY: the lines are aligned, live as long as `self`, and serve one firmware at a time.
        unsafe { Memory::new(self.lines.cast(), LAYOUT.bytes() as usize, LAYOUT) }.unwrap()
    }

    /// Serves a host that sends what `script` returns for 0, 1, ..., and returns the answers.
    pub fn serve(&self, script: impl FnMut(usize) -> Option<Command>) -> Vec<Event> {
        let mut host = Host::new(self.memory(), script);
        forebay_firmware::serve(&Plain(self.memory()), &WorkerPool::new(), &mut host);
        host.answers
    }

    fn at(&self, offset: u64) -> *mut u8 {
        self.lines.cast::<u8>().wrapping_add(offset as usize)
    }

    fn row(&self, buffer: u32, row: u32) -> *mut u8 {
        self.at(LAYOUT.banks[1].offset
            + u64::from(buffer) * BUFFER_BYTES
            + u64::from(row * 4 * WIDTH))
    }

    fn tables(&self) -> &[AtomicU32] {
        let words = LAYOUT.tables.bytes as usize / 4;
        // SAFETY: the tables lie in the memory, and both sides take them as atomics.
        unsafe { std::slice::from_raw_parts(self.at(LAYOUT.tables.offset).cast(), words) }
    }

    fn set<T: Pod>(&self, table: Table<T>, index: u32, record: T) {
        table.set(self.tables(), index, &record).unwrap();
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        // SAFETY: `new` made the pointer from a box.
        drop(unsafe { Box::from_raw(self.lines) });
    }
}

pub fn info(staged: bool) -> BoardInfo {
    BoardInfo { name: "bench", cores: 1, staged, ticks_per_second: 1, kernels: Kernels::SCALAR }
}

struct Plain<'a>(Memory<'a>);

impl Board for Plain<'_> {
    fn info(&self) -> BoardInfo {
        info(false)
    }

    fn memory(&self) -> Memory<'_> {
        self.0
    }

    fn ticks(&self) -> u64 {
        0
    }

    fn log(&self, _: fmt::Arguments<'_>) {}
}

pub struct Host<'a, S> {
    memory: Memory<'a>,
    script: S,
    commands: Producer,
    events: Consumer,
    pins: Pins,
    pub answers: Vec<Event>,
}

impl<'a, S> Host<'a, S> {
    pub fn new(memory: Memory<'a>, script: S) -> Self {
        Self {
            memory,
            script,
            commands: Producer::default(),
            events: Consumer::default(),
            pins: Pins,
            answers: Vec::new(),
        }
    }
}

impl<S: FnMut(usize) -> Option<Command>> HostLink for Host<'_, S> {
    fn line(&mut self) -> &mut impl OutputPin {
        &mut self.pins
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        &mut self.pins
    }

    fn sleep(&mut self) -> Wake {
        let control = self.memory.control();
        self.answers.extend(self.events.pop(&control.events).unwrap());
        let Some(command) = (self.script)(self.answers.len()) else { return Wake::HungUp };
        self.commands.push(&control.commands, &command).unwrap();
        Wake::Rung
    }
}

/// A doorbell and a delay that nobody needs.
struct Pins;

impl ErrorType for Pins {
    type Error = Infallible;
}

impl OutputPin for Pins {
    fn set_high(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn set_low(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl DelayNs for Pins {
    fn delay_ns(&mut self, _: u32) {}
}
