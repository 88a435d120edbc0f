//! The bounded part of a plan that one chip's firmware decodes.

use core::sync::atomic::AtomicU32;

use serde::{Deserialize, Serialize};

use crate::device::{BranchRow, ExchangeArea, PageTable, SequenceRun, Table, Words};
use crate::program::{
    BufferId, BufferRecord, Op, OpRecord, PageSetId, PageSetRecord, Rows, Tables, WeightId,
    WeightRecord,
};

/// The most programs that a chip holds at once.
pub const MAX_PROGRAMS: usize = 8;

/// How one chip's memory is divided, and where its programs lie among its tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChipPlan {
    /// The cores that take part.
    pub cores: u32,
    /// Each core's scratch. They lie one after the other at the start of SRAM.
    pub scratch_bytes: u32,
    /// SRAM, then HBM.
    pub banks: [BankPlan; 2],
    /// The size of the tables.
    pub table_words: u32,
    /// The host's half of the page table.
    pub page_entries: Table<[u32; 4]>,
    /// The device's half of the page table.
    pub page_returns: Table<u32>,
    /// The tables that change with each step.
    pub step: StepTables,
    /// The exchange area, for all-reduce and all-gather with the other chips.
    pub exchange: ExchangeArea,
    /// The programs, of one model or several, or the phases of a training graph. They run one at a
    /// time, and share the buffers' memory.
    pub programs: heapless::Vec<ProgramHeader, MAX_PROGRAMS>,
}

impl ChipPlan {
    /// The largest batch: the most sequences in a step.
    pub fn max_sequences(&self) -> u32 {
        self.step.runs.capacity()
    }

    /// The most rows of a step that want a result.
    pub fn max_outputs(&self) -> u32 {
        self.step.outputs.capacity()
    }

    /// The entries of the block tables: one for each KV block that the sequences of one model
    /// share, and as many again where sliding windows have a pool of their own.
    pub fn kv_blocks(&self) -> u32 {
        self.step.blocks.capacity()
    }

    /// The page table in a board's tables.
    pub fn page_table<'a>(&self, words: &'a [AtomicU32]) -> PageTable<'a> {
        PageTable::new(words, self.page_entries, self.page_returns)
    }
}

/// A bank holds scratch (SRAM only), then buffers, then frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BankPlan {
    /// Where the buffers start.
    pub buffers: u64,
    /// Where the frames start.
    pub frames: u64,
    /// Where they end.
    pub bytes: u64,
}

/// The tables that describe a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepTables {
    /// Its sequences.
    pub runs: Table<SequenceRun>,
    /// The rows that want a result.
    pub outputs: Table<u32>,
    /// The sequences' block tables.
    pub blocks: Table<u32>,
    /// A word for each operation, which a plan file of version 1 reserves. It holds the
    /// [`branches`](Self::branches).
    pub op_starts: Table<u32>,
}

impl StepTables {
    /// The step's branch rows.
    pub fn branches(&self) -> Table<BranchRow> {
        Table::new(self.op_starts.words().start as u32, self.op_starts.capacity())
    }

    /// Where the block tables of an attention's `cache` start, if it is in a *window pool*: it has a
    /// sliding `window`, and fewer pages than [`blocks`](Self::blocks) has entries. Those tables
    /// take the second half.
    #[doc(hidden)]
    pub fn window_tables(&self, window: u32, cache: &PageSetRecord) -> Option<u32> {
        let entries = self.blocks.capacity();
        (window > 0 && cache.pages < entries).then_some(entries / 2)
    }
}

/// Where one program's records lie, and the largest step that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramHeader {
    /// The most rows in a step.
    pub step_rows: u32,
    /// The most rows that want a result.
    pub output_rows: u32,
    /// The buffer that the host reads afterwards.
    pub result: BufferId,
    /// The operations, in order.
    pub ops: Table<OpRecord>,
    /// The buffers, in the order of their first use.
    pub buffers: Table<BufferRecord>,
    /// The weights.
    pub weights: Table<WeightRecord>,
    /// The page sets.
    pub page_sets: Table<PageSetRecord>,
    /// The constants.
    pub constants: Table<f32>,
}

impl ProgramHeader {
    /// The most rows of this kind in a step.
    pub fn capacity(&self, rows: Rows) -> u32 {
        if rows == Rows::STEP { self.step_rows } else { self.output_rows }
    }
}

/// A program, read in place.
#[derive(Debug)]
pub struct Program<'a, W: ?Sized> {
    /// Where its records lie.
    pub header: &'a ProgramHeader,
    /// The tables that hold them.
    pub words: &'a W,
}

impl<W: Words + ?Sized> Program<'_, W> {
    /// The operation at `index`, unless there is none or its kind is unknown.
    pub fn op(&self, index: u32) -> Option<Op> {
        Op::decode(&self.header.ops.get(self.words, index)?)
    }

    /// The operations, up to the first of an unknown kind.
    pub fn ops(&self) -> impl Iterator<Item = Op> {
        (0..).map_while(|index| self.op(index))
    }

    /// The buffers, in the order of their ids.
    pub fn buffers(&self) -> impl Iterator<Item = BufferRecord> {
        (0..).map_while(|id| self.buffer(BufferId(id)))
    }
}

impl<W: Words + ?Sized> Tables for Program<'_, W> {
    fn buffer(&self, id: BufferId) -> Option<BufferRecord> {
        self.header.buffers.get(self.words, id.0)
    }

    fn weight(&self, id: WeightId) -> Option<WeightRecord> {
        self.header.weights.get(self.words, id.0)
    }

    fn page_set(&self, id: PageSetId) -> Option<PageSetRecord> {
        self.header.page_sets.get(self.words, id.0)
    }

    fn constant(&self, index: u32) -> Option<f32> {
        self.header.constants.get(self.words, index)
    }
}
