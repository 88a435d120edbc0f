//! One run of one program: walks its operations, checking each again as it is copied out.

use core::ops::Range;
use core::sync::atomic::AtomicU32;

use forebay_shared::device::{Event, Failure, SequenceRun, StepReport};
use forebay_shared::plan::{Program, StepTables};
use forebay_shared::program::{
    Demands, ExpertMode, OpError, PageId, PageSetRecord, PageUse, Rows, Tables, View, WeightId,
    WeightRecord,
};
use forebay_shared::weight::WeightType;

use super::banks::Banks;
use super::mailbox::Mailbox;
use super::pages::{PageRequest, Pages};
use super::parallel_for::Workers;
use super::peers::Peers;
use super::{Loaded, ops};
use crate::board::Board;
use crate::memory::Area;

/// What a step command says.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub program: u32,
    pub runs: u32,
    pub outputs: u32,
    pub experts: ExpertMode,
}

pub(super) struct Step<'s, 'a> {
    pub workers: &'s mut Workers<'a>,
    pub pages: Pages<'s, 'a>,
    pub peers: &'s Peers<'a>,
    pub input: Input<'s>,
    pub program: Program<'s, [AtomicU32]>,
}

impl<'s, 'a> Step<'s, 'a> {
    pub fn new(
        board: &'a dyn Board,
        Loaded { plan, banks, peers }: &'s Loaded<'a>,
        shape: Shape,
        workers: &'s mut Workers<'a>,
        mailbox: &'s mut Mailbox<'a>,
    ) -> Result<Self, Failure> {
        let words = board.memory().tables();
        let header = plan.programs.get(shape.program as usize).ok_or(Failure::BadStep)?;
        let mut input = Input { words, tables: plan.step, shape, rows: header.step_rows };
        input.rows = input.runs().try_fold(0, |_, run| run.map(|run| run.rows.end as u32))?;
        if shape.outputs > header.output_rows {
            return Err(Failure::BadStep);
        }
        let pages =
            Pages { board, table: plan.page_table(words), banks, mailbox, stalled_ticks: 0 };
        Ok(Self { workers, pages, peers, input, program: Program { header, words } })
    }

    pub fn run(mut self, trace: bool) -> Result<Event, Failure> {
        let board = self.pages.board;
        let (start, ticks_per_second) = (board.ticks(), board.info().ticks_per_second.max(1));
        for index in 0..self.program.header.ops.capacity() {
            if trace {
                let micros = (board.ticks() - start).saturating_mul(1_000_000) / ticks_per_second;
                let starts = self.input.tables.op_starts;
                starts.set(self.input.words, index, &(micros as u32)).ok_or(Failure::BadStep)?;
            }
            let bad_op = |error| Failure::BadOp { op: index, error };
            let op = self.program.op(index).ok_or(bad_op(OpError::UnknownCode))?;
            let demands = op.check(&self.program).map_err(bad_op)?;
            if self.input.count(demands.rows) > 0 {
                let operands = Operands { demands, input: self.input, banks: self.pages.banks };
                ops::run(&mut self, &op, &operands)?;
            }
        }
        self.clean_result()?;

        let mut peak_bytes = self.pages.banks.peak_bytes();
        peak_bytes[0] += self.workers.peak_scratch_bytes();
        let (ticks, stalled_ticks) = (board.ticks() - start, self.pages.stalled_ticks);
        Ok(Event::StepDone(StepReport { ticks, stalled_ticks, peak_bytes }))
    }

    fn clean_result(&self) -> Result<(), Failure> {
        let result = self.program.buffer(self.program.header.result).ok_or(Failure::BadBuffer)?;
        let rows = self.pages.banks.rows(&result, self.input.count(Rows::OUTPUT));
        self.pages.board.clean(rows.ok_or(Failure::BadBuffer)?.addresses());
        Ok(())
    }
}

/// The rows of one sequence in a step.
#[derive(Clone, Debug)]
pub(super) struct Run {
    /// Never empty.
    pub rows: Range<usize>,
    /// As long as `rows`.
    pub positions: Range<u32>,
    pub slot: u32,
    pub source: u32,
    /// A slot, and the number of rows after which it gets a copy of the recurrent state.
    pub snapshot: Option<(u32, usize)>,
    block_table: u32,
}

/// The step's tables. Each record is checked every time that it is read.
#[derive(Clone, Copy)]
pub(super) struct Input<'s> {
    words: &'s [AtomicU32],
    tables: StepTables,
    shape: Shape,
    rows: u32,
}

impl<'s> Input<'s> {
    fn count(&self, rows: Rows) -> u32 {
        match rows {
            Rows::STEP => self.rows,
            Rows::PREFETCH if !self.shape.experts.guess => 0,
            _ => self.shape.outputs,
        }
    }

    pub fn experts(&self) -> ExpertMode {
        self.shape.experts
    }

    pub fn runs(self) -> impl Iterator<Item = Result<Run, Failure>> + use<'s> {
        let mut next_row = 0u32;
        let mut read = move |index| {
            let SequenceRun {
                rows,
                first_position,
                slot,
                source,
                snapshot,
                snapshot_rows,
                block_table,
            } = self.tables.runs.get(self.words, index)?;
            let first_row = next_row;
            next_row = first_row.checked_add(rows).filter(|&end| rows > 0 && end <= self.rows)?;
            let positions = first_position..first_position.checked_add(rows)?;
            if snapshot_rows > rows || (snapshot_rows > 0 && snapshot == slot) {
                return None;
            }
            let snapshot = (snapshot_rows > 0).then_some((snapshot, snapshot_rows as usize));
            let rows = first_row as usize..next_row as usize;
            Some(Run { rows, positions, slot, source, snapshot, block_table })
        };
        (0..self.shape.runs).map(move |index| read(index).ok_or(Failure::BadStep))
    }

    /// The step row behind an output row.
    pub fn output(&self, index: usize) -> Result<usize, Failure> {
        let row = self.tables.outputs.get(self.words, index as u32).filter(|&row| row < self.rows);
        row.map(|row| row as usize).ok_or(Failure::BadStep)
    }

    /// The page of `cache` that holds a block of a run's sequence.
    pub fn block(
        &self,
        run: &Run,
        cache: &PageSetRecord,
        block: u32,
    ) -> Result<PageRequest, Failure> {
        let entry = run.block_table.checked_add(block);
        let index = entry.and_then(|entry| self.tables.blocks.get(self.words, entry));
        member(cache, index.ok_or(Failure::BadStep)?)
    }
}

/// One page of a set.
pub(super) fn member(set: &PageSetRecord, index: u32) -> Result<PageRequest, Failure> {
    let page = (index < set.pages).then(|| PageId(set.first_page.0 + index));
    Ok((page.ok_or(Failure::BadStep)?, set.page_bytes.into()))
}

/// The records that one operation was checked against. It uses these, and never the tables again.
pub(super) struct Operands<'s, 'a> {
    demands: Demands,
    input: Input<'s>,
    banks: &'s Banks<'a>,
}

impl<'a> Operands<'_, 'a> {
    pub fn rows(&self) -> Rows {
        self.demands.rows
    }

    /// This step's rows of a view.
    pub fn area(&self, view: View) -> Result<Area<'a>, Failure> {
        let operand = self.demands.operands.iter().find(|operand| operand.view == view);
        let buffer = &operand.ok_or(Failure::BadBuffer)?.buffer;
        let rows = self.banks.rows(buffer, self.input.count(buffer.rows));
        let first = view.column as usize;
        Ok(rows.ok_or(Failure::BadBuffer)?.columns(first..first + view.width as usize))
    }

    pub fn weight(&self, id: WeightId) -> Result<(WeightRecord, WeightType), Failure> {
        let found = self.demands.pages.iter().find_map(|used| match *used {
            PageUse::Weight(used, record) | PageUse::Experts(used, record) if used == id => {
                Some((record, record.weight_type()?))
            }
            _ => None,
        });
        found.ok_or(Failure::BadStep)
    }

    /// The operation's one page set.
    pub fn page_set(&self) -> Result<PageSetRecord, Failure> {
        let found = self.demands.pages.iter().find_map(|used| match *used {
            PageUse::Set(_, set) => Some(set),
            _ => None,
        });
        found.ok_or(Failure::BadStep)
    }
}
