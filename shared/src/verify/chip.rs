//! The checks that need no heap: one chip's memory, tables and programs.

use core::ops::Range;

use super::verdict::{Verified, VerifyError, require};
use crate::device::{ExchangeArea, MAX_CHIPS, Words};
use crate::plan::{ChipPlan, MAX_PROGRAMS, Program};
use crate::program::{BufferId, BufferRecord, Op, OpError, PageUse, Rows, Tables};

/// Verifies one chip's plan and the programs in its `words`.
pub fn chip<W: Words + ?Sized>(
    plan: ChipPlan,
    words: &W,
) -> Result<Verified<ChipPlan>, VerifyError> {
    banks(&plan)?;
    tables(&plan)?;
    for (header, index) in plan.programs.iter().zip(0..) {
        let checks = ProgramChecks { plan: &plan, program: Program { header, words }, index };
        checks.buffers()?;
        checks.ops()?;
    }
    Ok(Verified(plan))
}

fn banks(plan: &ChipPlan) -> Result<(), VerifyError> {
    let scratch = u64::from(plan.cores) * u64::from(plan.scratch_bytes);
    let ordered = plan.banks.iter().all(|bank| [bank.buffers, bank.frames, bank.bytes].is_sorted());
    let scratch_fits = plan.scratch_bytes.is_multiple_of(64) && scratch <= plan.banks[0].buffers;
    require(plan.cores > 0 && ordered && scratch_fits, VerifyError::Banks)
}

fn tables(plan: &ChipPlan) -> Result<(), VerifyError> {
    let step = &plan.step;
    let mut tables = heapless::Vec::<Range<u64>, { 7 + 5 * MAX_PROGRAMS }>::new();
    tables.extend([plan.page_entries.words(), plan.page_returns.words(), step.runs.words()]);
    tables.extend([step.outputs.words(), step.blocks.words(), step.op_starts.words()]);
    let exchange_area = plan.exchange;
    let is_sound = exchange_area.chip < exchange_area.chips
        && exchange_area.chips as usize <= MAX_CHIPS
        && exchange_area.words().start.is_multiple_of(ExchangeArea::PAGE_WORDS)
        && exchange_area.slot_words.is_multiple_of(16);
    require(is_sound, VerifyError::OutOfStep { chip: exchange_area.chip })?;
    tables.extend([exchange_area.words()]);
    for program in &plan.programs {
        let fits_step = program.ops.capacity() <= step.op_starts.capacity()
            && program.output_rows <= step.outputs.capacity();
        require(fits_step, VerifyError::Tables)?;
        tables.extend([program.ops.words(), program.buffers.words(), program.weights.words()]);
        tables.extend([program.page_sets.words(), program.constants.words()]);
    }
    for (index, table) in tables.iter().enumerate() {
        // Programs of one model may share a table, whole. They only read it.
        let apart = tables[..index].iter().enumerate().all(|(other_index, other)| {
            !overlap(table, other) || (other_index >= 7 && table == other)
        });
        require(apart && table.end <= plan.table_words.into(), VerifyError::Tables)?;
    }
    require(plan.page_entries.capacity() == plan.page_returns.capacity(), VerifyError::Tables)
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

struct ProgramChecks<'a, W: ?Sized> {
    plan: &'a ChipPlan,
    program: Program<'a, W>,
    index: u32,
}

impl<W: Words + ?Sized> ProgramChecks<'_, W> {
    fn buffers(&self) -> Result<(), VerifyError> {
        let program = self.index;
        let header = self.program.header;
        let mut latest_first_op = 0;
        for first in 0..header.buffers.capacity() {
            let (a, a_bytes) = self.placed(first)?;
            let in_order = latest_first_op <= a.first_op && a.first_op <= a.last_op;
            require(in_order, VerifyError::BufferOutside { program, buffer: first })?;
            latest_first_op = a.first_op;
            // Buffers come in the order of their first use, so those that meet this one follow it.
            for second in first + 1..header.buffers.capacity() {
                let (b, b_bytes) = self.placed(second)?;
                if b.first_op > a.last_op {
                    break;
                }
                let apart = a.bank != b.bank || !overlap(&a_bytes, &b_bytes);
                require(apart, VerifyError::BuffersOverlap { program, first, second })?;
            }
        }
        let lives_to_end = self.program.buffer(header.result).is_some_and(|result| {
            result.rows == Rows::OUTPUT && result.last_op.saturating_add(1) >= header.ops.capacity()
        });
        require(lives_to_end, VerifyError::Result { program })
    }

    /// A buffer and its bytes, which lie among its bank's buffers.
    fn placed(&self, buffer: u32) -> Result<(BufferRecord, Range<u64>), VerifyError> {
        let inside = |record: BufferRecord| {
            let bank = self.plan.banks.get(record.bank.index())?;
            let rows = self.program.header.capacity(record.rows);
            let end = record.offset.checked_add(u64::from(rows) * u64::from(record.row_bytes))?;
            (bank.buffers <= record.offset && end <= bank.frames)
                .then_some((record, record.offset..end))
        };
        let outside = VerifyError::BufferOutside { program: self.index, buffer };
        self.program.buffer(BufferId(buffer)).and_then(inside).ok_or(outside)
    }

    fn ops(&self) -> Result<(), VerifyError> {
        let program = self.index;
        for op in 0..self.program.header.ops.capacity() {
            let demands = (self.program.op(op).ok_or(OpError::UnknownCode))
                .and_then(|decoded| decoded.check(&self.program))
                .map_err(|error| VerifyError::Op { program, op, error })?;

            let needs = demands.scratch_bytes as u64;
            let has = self.plan.scratch_bytes;
            require(needs <= has.into(), VerifyError::Scratch { program, op, needs, has })?;
            for operand in &demands.operands {
                let live = (operand.buffer.first_op..=operand.buffer.last_op).contains(&op);
                require(live, VerifyError::NotLive { program, op, buffer: operand.view.buffer.0 })?;
            }
            if let Some(Op::Exchange(exchange)) = self.program.op(op) {
                let ExchangeArea { chip, chips, slot_words, .. } = self.plan.exchange;
                let has_no_part =
                    |shard_widths: &[u32]| shard_widths.iter().all(|&width| width == 0);
                let fits = chips > 1
                    && exchange.widest() <= slot_words
                    && has_no_part(&exchange.widths[chips as usize..]);
                require(fits, VerifyError::OutOfStep { chip })?;
            }
            let pages = self.plan.page_entries.capacity();
            let inside = demands.pages.iter().map(PageUse::pages).all(|used| used.end <= pages);
            require(inside, VerifyError::PagesOutside { program, op })?;
        }
        Ok(())
    }
}
