//! Declares programs that share all their buffers and weights.
//!
//! The planner cannot do this: a model's buffers end with their step, and its weights are read-only.
//! Here a backward program reads what the forward one left, and weights are pages of state.

mod layout;

use forebay_driver::device::BoardSpec;
use forebay_shared::plan::{Content, PagePlacement, PlannedPage};
use forebay_shared::program::{
    Bank, BufferId, BufferRecord, CacheSync, MAX_EXPERTS, Op, PageId, Rows, TERM_GROUP, View,
    WeightId, WeightRecord, choice_slots_width,
};
use forebay_shared::size::MIB;
use forebay_shared::weight::WeightType;

use crate::{Error, Options};

const MAX_SIZE: usize = 1 << 18;
const MAX_ROWS: usize = 1 << 24;
const PAGE_BYTES: u64 = MIB;
const STAGING_RING_PAGES: u64 = 8;

/// A program's place on the board.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProgramId(pub usize);

pub(super) struct Blueprint<'a> {
    pub options: &'a Options,
    pub board: BoardSpec,
    cores: u32,
    /// The caps on SRAM and HBM.
    caps: [u64; 2],
    max_rows: u32,
    /// Their offsets count from the first.
    buffers: Vec<BufferRecord>,
    buffer_bytes: u64,
    stacks: Vec<WeightRecord>,
    pages: Vec<PlannedPage>,
    programs: Vec<Vec<Op>>,
}

/// Checks the shape of a stack: the experts, then the outputs and the inputs of each.
pub(super) fn sizes(shape @ [experts, outputs, inputs]: [usize; 3]) -> Result<[u32; 3], Error> {
    if shape.contains(&0) || experts > MAX_EXPERTS || outputs.max(inputs) > MAX_SIZE {
        return Err(Error::usage(format!(
            "weights cannot have the shape {shape:?}\ngive 1 to {MAX_EXPERTS} experts, of 1 to {MAX_SIZE} outputs and inputs"
        )));
    }
    Ok(shape.map(|size| size as u32))
}

impl<'a> Blueprint<'a> {
    pub fn new(options: &'a Options, max_rows: usize) -> Result<Self, Error> {
        let board = options.board_spec()?;
        let cores = options.cores.unwrap_or_else(|| board.default_cores() as u32);
        if cores == 0 || !(1..=MAX_ROWS).contains(&max_rows) {
            return Err(Error::usage(format!(
                "a board cannot take {max_rows} rows on {cores} cores\ngive 1 to {MAX_ROWS} rows, and at least one core"
            )));
        }
        let fixed = board.fixed_layout().map(|layout| layout.banks.map(|bank| bank.bytes));
        let [sram, hbm] = fixed.unwrap_or([u64::from(cores) * MIB, u64::MAX]);
        let caps = [options.sram.unwrap_or(sram), options.hbm.unwrap_or(hbm)];
        let (buffers, stacks, pages, programs) = Default::default();
        let max_rows = max_rows as u32;
        Ok(Self {
            options,
            board,
            cores,
            caps,
            max_rows,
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
        let width = choice_slots_width(choices, width);
        let (offset, row_bytes) = (self.buffer_bytes, (4 * width).next_multiple_of(64));
        self.buffer_bytes += u64::from(self.max_rows) * u64::from(row_bytes);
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
        let groups = PAGE_BYTES.min(room / (8 * STAGING_RING_PAGES))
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
            self.pages.push(PlannedPage {
                content: Content::State,
                bytes,
                home: PagePlacement::Source,
            });
        }
        self.stacks.push(stack);
        WeightId(self.stacks.len() as u32 - 1)
    }

    /// A program before which the host writes `inputs`, and after which it reads `outputs`.
    pub fn program(&mut self, inputs: &[View], ops: &[Op], outputs: &[View]) -> ProgramId {
        let share = |to_host| move |&values: &View| Op::from(CacheSync { values, to_host });
        let all = inputs.iter().map(share(0)).chain(ops.iter().copied());
        self.programs.push(all.chain(outputs.iter().map(share(1))).collect());
        ProgramId(self.programs.len() - 1)
    }
}
