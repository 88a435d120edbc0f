//! A step's inputs: the batch's sequences, their KV block tables, and the rows that want logits.

use core::ops::Range;
use core::sync::atomic::AtomicU32;

use forebay_shared::device::{Failure, SequenceRun};
use forebay_shared::kv::window_blocks;
use forebay_shared::plan::{ProgramHeader, StepTables};
use forebay_shared::program::{ExpertMode, PageId, PageSetRecord, Rows};

use super::branches::{Branches, HAS_TREES};
use super::pages::PageRequest;

/// What a step command says.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepCommand {
    pub program: u32,
    pub runs: u32,
    pub branches: u32,
    pub outputs: u32,
    pub trace: bool,
    pub experts: ExpertMode,
}

/// The rows of one sequence in a step.
#[derive(Clone, Debug)]
pub(super) struct Run {
    /// Never empty.
    pub rows: Range<usize>,
    /// As long as `rows`.
    pub positions: Range<u32>,
    /// The sequence's page in each set of recurrent state.
    pub state_slot: u32,
    /// The page that its recurrent state starts from.
    pub source_slot: u32,
    pub snapshot: Option<Snapshot>,
    /// The rows of its [`Branches`], which follow `rows`.
    pub branch_rows: Range<usize>,
    first_branch: u32,
    block_table: u32,
}

/// A copy of the recurrent state that a run leaves, so that its sequence can roll back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot {
    pub state_slot: u32,
    pub after_rows: usize,
}

/// The step's tables. Each record is checked every time that it is read.
#[derive(Clone, Copy)]
pub(super) struct Input<'s> {
    words: &'s [AtomicU32],
    tables: StepTables,
    command: StepCommand,
    rows: u32,
}

impl<'s> Input<'s> {
    /// Fails if the step has more rows or outputs than its program takes, or a branch row of no run.
    pub fn new(
        words: &'s [AtomicU32],
        tables: StepTables,
        header: &ProgramHeader,
        command: StepCommand,
    ) -> Result<Self, Failure> {
        let largest = Self { words, tables, command, rows: header.step_rows };
        let mut rows = 0;
        let mut branches = 0;
        for run in largest.runs() {
            let run = run?;
            rows = run.branch_rows.end as u32;
            branches += run.branch_rows.len() as u32;
        }
        if command.outputs > header.output_rows || branches != command.branches {
            return Err(Failure::BadStep);
        }
        Ok(Self { rows, ..largest })
    }

    /// How many rows of this kind the step has.
    pub fn count(&self, rows: Rows) -> u32 {
        match rows {
            Rows::STEP => self.rows,
            // `guess` turns expert prefetch on.
            Rows::PREFETCH if !self.command.experts.guess => 0,
            _ => self.command.outputs,
        }
    }

    pub fn experts(&self) -> ExpertMode {
        self.command.experts
    }

    pub fn runs(self) -> impl Iterator<Item = Result<Run, Failure>> + use<'s> {
        let mut next_row = 0u32;
        let mut next_branch = 0;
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
            let first_branch = next_branch;
            while HAS_TREES
                && next_branch < self.command.branches
                && u32::from(self.tables.branches().get(self.words, next_branch)?.run) == index
            {
                next_branch += 1;
            }
            let all_rows = rows.checked_add(next_branch - first_branch)?;
            next_row =
                first_row.checked_add(all_rows).filter(|&end| rows > 0 && end <= self.rows)?;
            first_position.checked_add(all_rows)?;
            let positions = first_position..first_position + rows;
            if snapshot_rows > rows || (snapshot_rows > 0 && snapshot == slot) {
                return None;
            }
            let snapshot = Snapshot { state_slot: snapshot, after_rows: snapshot_rows as usize };
            let snapshot = (snapshot_rows > 0).then_some(snapshot);
            let rows = first_row as usize..(first_row + rows) as usize;
            Some(Run {
                branch_rows: rows.end..next_row as usize,
                first_branch,
                rows,
                positions,
                state_slot: slot,
                source_slot: source,
                snapshot,
                block_table,
            })
        };
        (0..self.command.runs).map(move |index| read(index).ok_or(Failure::BadStep))
    }

    /// The runs, for an operation that takes no branch rows.
    pub fn chains(self) -> impl Iterator<Item = Result<Run, Failure>> + use<'s> {
        self.runs()
            .map(move |run| run.ok().filter(|_| self.command.branches == 0).ok_or(Failure::BadStep))
    }

    /// Copies out a run's branches, and checks them.
    pub fn branches(&self, run: &Run) -> Result<Branches, Failure> {
        let mut branches = Branches::new(run.positions.start, run.rows.len());
        let count = if HAS_TREES { run.branch_rows.len() } else { 0 };
        for index in (run.first_branch..).take(count) {
            let record = self.tables.branches().get(self.words, index);
            record.and_then(|record| branches.push(record.parent)).ok_or(Failure::BadStep)?;
        }
        Ok(branches)
    }

    /// The step row behind an output row.
    pub fn output(&self, index: usize) -> Result<usize, Failure> {
        let row = self.tables.outputs.get(self.words, index as u32).filter(|&row| row < self.rows);
        row.map(|row| row as usize).ok_or(Failure::BadStep)
    }

    /// Points `run` at its block table in the window pool, if `cache` is in one. Returns how many
    /// of its blocks may be held at once: a step that is longer than the window reuses pages.
    pub fn follow_window(&self, run: &mut Run, window: u32, cache: &PageSetRecord) -> usize {
        let Some(first) = self.tables.window_tables(window, cache) else { return usize::MAX };
        run.block_table = run.block_table.saturating_add(first);
        window_blocks(window) as usize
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
    Ok(PageRequest { page: page.ok_or(Failure::BadStep)?, bytes: set.page_bytes.into() })
}
