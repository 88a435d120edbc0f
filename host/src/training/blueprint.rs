//! Lays out programs that share all their buffers and weights.
//!
//! The planner cannot do this: a model's buffers end with their step, and its weights are read-only.
//! Here a backward program reads what the forward one left, and weights are pages of state.

use bytemuck::Pod;
use forebay_shared::device::Table;
use forebay_shared::plan::{
    BLOCK_BYTES, BankPlan, Chip, ChipPlan, Content, Home, PagePlan, PlannedPage, ProgramHeader,
    StepTables, Window,
};
use forebay_shared::program::{
    Bank, BufferId, BufferRecord, MAX_EXPERTS, Op, PageId, Rows, Share, TERM_GROUP, View, WeightId,
    WeightRecord, slots_width,
};
use forebay_shared::verify::{self, VerifyError};
use forebay_shared::weight::WeightType;

use crate::device::BoardSpec;
use crate::error::Cause;
use crate::size::{KIB, MIB, Size};
use crate::{Error, Options};

const MOST_SIZE: usize = 1 << 18;
const MOST_ROWS: usize = 1 << 24;
const MOST_SCRATCH: u64 = 768 * KIB;
const PAGE_BYTES: u64 = MIB;
/// An operation holds two pages, and a ring of frames needs room for three to be sure of two.
const LEAST_WINDOW_PAGES: u64 = 3;
const WINDOW_PAGES: u64 = 8;

/// A program's place on the board.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProgramId(pub usize);

pub(super) struct Blueprint<'a> {
    pub options: &'a Options,
    pub board: BoardSpec,
    cores: u32,
    /// The caps on SRAM and HBM.
    caps: [u64; 2],
    most_rows: u32,
    /// Their offsets count from the first.
    buffers: Vec<BufferRecord>,
    buffer_bytes: u64,
    stacks: Vec<WeightRecord>,
    pages: Vec<PlannedPage>,
    programs: Vec<Vec<Op>>,
}

/// Checks the shape of a stack: the experts, then the outputs and the inputs of each.
pub(super) fn sizes(shape @ [experts, outputs, inputs]: [usize; 3]) -> Result<[u32; 3], Error> {
    if shape.contains(&0) || experts > MAX_EXPERTS || outputs.max(inputs) > MOST_SIZE {
        return Err(Error::usage(format!(
            "weights cannot have the shape {shape:?}\ngive 1 to {MAX_EXPERTS} experts, of 1 to {MOST_SIZE} outputs and inputs"
        )));
    }
    Ok(shape.map(|size| size as u32))
}

impl<'a> Blueprint<'a> {
    pub fn new(options: &'a Options, most_rows: usize) -> Result<Self, Error> {
        let board = BoardSpec::new(&options.board, options.flash.as_deref(), false)?;
        let cores = options.cores.unwrap_or_else(|| board.default_cores() as u32);
        if cores == 0 || !(1..=MOST_ROWS).contains(&most_rows) {
            return Err(Error::usage(format!(
                "a board cannot take {most_rows} rows on {cores} cores\ngive 1 to {MOST_ROWS} rows, and at least one core"
            )));
        }
        let fixed = board.fixed_layout().map(|layout| layout.banks.map(|bank| bank.bytes));
        let [sram, hbm] = fixed.unwrap_or([u64::from(cores) * MIB, u64::MAX]);
        let caps = [options.sram.unwrap_or(sram), options.hbm.unwrap_or(hbm)];
        let (buffers, stacks, pages, programs) = Default::default();
        let most_rows = most_rows as u32;
        Ok(Self {
            options,
            board,
            cores,
            caps,
            most_rows,
            buffers,
            buffer_bytes: 0,
            stacks,
            pages,
            programs,
        })
    }

    /// The bank of all buffers and frames.
    fn bank(&self) -> Bank {
        if self.caps[1] == 0 { Bank::SRAM } else { Bank::HBM }
    }

    /// A buffer with so many slots in each row.
    pub fn slots(&mut self, choices: u32, width: u32) -> View {
        let width = slots_width(choices, width);
        let (offset, row_bytes) = (self.buffer_bytes, (4 * width).next_multiple_of(64));
        self.buffer_bytes += u64::from(self.most_rows) * u64::from(row_bytes);
        let (bank, rows, last_op) = (self.bank(), Rows::OUTPUT, u32::MAX);
        self.buffers.push(BufferRecord {
            offset,
            bank,
            rows,
            row_bytes,
            first_op: 0,
            last_op,
            reserved: 0,
        });
        View { buffer: BufferId(self.buffers.len() as u32 - 1), column: 0, width }
    }

    pub fn buffer(&mut self, width: u32) -> View {
        self.slots(1, width)
    }

    /// Slots for the packed input of weights of this type.
    pub fn packed(&mut self, choices: u32, ty: WeightType, width: u32) -> View {
        self.slots(choices, ty.activation_format().packed_row_bytes(width as usize) as u32 / 4)
    }

    /// Stacks that come first get the faster homes. Those of one shape have the same runs of rows.
    pub fn stack(&mut self, ty: WeightType, [matrices, rows, columns]: [u32; 3]) -> WeightId {
        let room = self.caps[self.bank().index()].min(self.options.memory.unwrap_or(u64::MAX));
        let groups = PAGE_BYTES.min(room / (8 * WINDOW_PAGES))
            / (4 * u64::from(columns))
            / TERM_GROUP as u64;
        let rows_per_page = rows.min(groups.max(1) as u32 * TERM_GROUP as u32);
        let first_page = PageId(self.pages.len() as u32);
        let stack = WeightRecord {
            type_code: ty as u32,
            matrices,
            rows,
            columns,
            rows_per_page,
            first_page,
        };
        for run in (0..matrices).flat_map(|_| 0..stack.runs()) {
            let bytes = rows_per_page.min(rows - run * rows_per_page)
                * ty.row_bytes(columns as usize) as u32;
            self.pages.push(PlannedPage { content: Content::State, bytes, home: Home::Source });
        }
        self.stacks.push(stack);
        WeightId(self.stacks.len() as u32 - 1)
    }

    /// A program before which the host writes `inputs`, and after which it reads `outputs`.
    pub fn program(&mut self, inputs: &[View], ops: &[Op], outputs: &[View]) -> ProgramId {
        let share = |to_host| move |&values: &View| Op::from(Share { values, to_host });
        let all = inputs.iter().map(share(0)).chain(ops.iter().copied());
        self.programs.push(all.chain(outputs.iter().map(share(1))).collect());
        ProgramId(self.programs.len() - 1)
    }

    /// Gives everything a place, and has the verifier check the result.
    pub fn finish(&self) -> Result<Chip, Error> {
        let share = self.caps[0] / 4 * if self.bank() == Bank::SRAM { 1 } else { 3 };
        let mut scratch_bytes = MOST_SCRATCH.min(share / u64::from(self.cores)) / 64 * 64;
        loop {
            let chip = self.with_scratch(scratch_bytes)?;
            match verify::chip(chip.plan.clone(), &chip.words[..]) {
                Ok(_) => return Ok(chip),
                Err(VerifyError::Scratch { needs, .. }) => {
                    scratch_bytes = needs.next_multiple_of(64)
                }
                Err(error) => {
                    return Err(Error::usage(format!(
                        "the board cannot run these shapes: {error}"
                    )));
                }
            }
        }
    }

    fn with_scratch(&self, scratch_bytes: u64) -> Result<Chip, Error> {
        let all_scratch = scratch_bytes * u64::from(self.cores);
        let mut banks =
            [all_scratch, 0].map(|end| BankPlan { buffers: end, frames: end, bytes: end });
        let (index, elsewhere) =
            (self.bank().index(), if self.bank() == Bank::HBM { all_scratch } else { 0 });
        let memory =
            self.options.memory.or_else(crate::os::limits::free_memory).unwrap_or(u64::MAX);
        let largest = self.pages.iter().map(PlannedPage::span_bytes).max().unwrap_or(0);

        let main = &mut banks[index];
        main.frames = (main.buffers + self.buffer_bytes).next_multiple_of(BLOCK_BYTES);
        let least = main.frames + LEAST_WINDOW_PAGES * largest;
        let caps = [
            (["SRAM", "HBM"][index], self.caps[index], least),
            ("SRAM", self.caps[0], all_scratch),
            ("memory", memory, least + elsewhere),
        ];
        if let Some(&(tier, given, needs)) = caps.iter().find(|(_, given, needs)| needs > given) {
            let needs = Size(needs.next_multiple_of(KIB));
            return Err(
                Cause::TooSmall { rows: self.most_rows, tier, given: Size(given), needs }.into()
            );
        }
        let pages = self.house(
            main.frames..self.caps[index].min(memory - elsewhere),
            memory - elsewhere,
            largest,
        );
        main.bytes = pages.demand_window.offset + pages.demand_window.bytes;
        Ok(self.write_tables(banks, scratch_bytes as u32, pages))
    }

    /// Pins what fits beside a window. The rest goes to the host, and then to a scratch file.
    fn house(&self, frames: std::ops::Range<u64>, memory: u64, largest: u64) -> PagePlan {
        let mut pages = self.pages.clone();
        let (room, all) =
            (frames.end - frames.start, pages.iter().map(PlannedPage::span_bytes).sum::<u64>());
        let window = if all < room / BLOCK_BYTES * BLOCK_BYTES {
            BLOCK_BYTES
        } else {
            WINDOW_PAGES.min(room / largest) * largest
        };
        let on_host = self.options.host_cache.unwrap_or(u64::MAX).min(memory - frames.end);
        let (mut pinned, mut host_cache_bytes, mut spill_bytes) = (frames.start, 0, 0);
        for page in &mut pages {
            let bytes = page.span_bytes();
            let take = |end: &mut u64| std::mem::replace(end, *end + bytes);
            page.home = if pinned + bytes <= frames.end - window {
                Home::Device(self.bank(), take(&mut pinned))
            } else if host_cache_bytes + bytes <= on_host {
                Home::Host(take(&mut host_cache_bytes))
            } else {
                Home::Spill(take(&mut spill_bytes))
            };
        }
        let demand_window = Window { bank: self.bank(), offset: pinned, bytes: window };
        let [weight_window, expert_window, expert_cache] = [Window::EMPTY; 3];
        PagePlan {
            pages,
            weight_window,
            demand_window,
            expert_window,
            expert_cache,
            host_cache_bytes,
            spill_bytes,
        }
    }

    fn write_tables(&self, banks: [BankPlan; 2], scratch_bytes: u32, pages: PagePlan) -> Chip {
        let mut tables = Tables::default();
        let start = banks[self.bank().index()].buffers;
        let placed =
            self.buffers.iter().map(|it| BufferRecord { offset: start + it.offset, ..*it });
        let (buffers, weights) =
            (tables.write(&Vec::from_iter(placed)), tables.write(&self.stacks));
        let (page_sets, constants) = (tables.write(&[]), tables.write(&[]));
        let programs = self.programs.iter().map(|ops| ProgramHeader {
            step_rows: 0,
            output_rows: self.most_rows,
            result: BufferId(0),
            ops: tables.write(&Vec::from_iter(ops.iter().map(Op::encode))),
            buffers,
            weights,
            page_sets,
            constants,
        });
        let programs = programs.collect();
        let plan = ChipPlan {
            exchange: forebay_shared::device::ExchangeWindow::NONE,
            cores: self.cores,
            scratch_bytes,
            banks,
            programs,
            page_entries: tables.reserve(pages.pages.len()),
            step: StepTables {
                runs: tables.reserve(0),
                blocks: tables.reserve(0),
                outputs: tables.reserve(self.most_rows as usize),
                op_starts: tables.reserve(self.programs.iter().map(Vec::len).max().unwrap_or(0)),
            },
            page_returns: tables.reserve(pages.pages.len()),
            table_words: tables.end,
        };
        Chip { plan, words: tables.words, pages }
    }
}

/// Tables one after the other, each on a cache line of its own.
#[derive(Default)]
struct Tables {
    words: Vec<u32>,
    end: u32,
}

impl Tables {
    fn reserve<T: Pod>(&mut self, len: usize) -> Table<T> {
        let table = Table::new(self.end, len as u32);
        self.end = table.words().end.next_multiple_of(16) as u32;
        table
    }

    fn write<T: Pod>(&mut self, records: &[T]) -> Table<T> {
        self.words.resize(self.end as usize, 0);
        self.words.extend_from_slice(bytemuck::cast_slice(records));
        self.reserve(records.len())
    }
}
