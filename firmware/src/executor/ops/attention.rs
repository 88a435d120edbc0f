//! Causal attention over a paged KV cache.
//!
//! Each sequence's blocks are taken once, oldest first, a few at a time. New keys and values go
//! into their blocks, then every query folds those blocks into its running softmax. So the memory
//! needed does not grow with the context, and a cache that has spilled streams like a weight.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::Attention;
use forebay_shared::weight::{KV_BLOCK_POSITIONS, kv_head_block_bytes};
use heapless::Vec;

use super::vector::Vector;
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{KvBlock, Softmax};
use crate::memory::Area;
use crate::sram::{ALIGN, OutOfSram};

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

/// The most queries and blocks in one call of the kernel.
const MAX_QUERIES: usize = 64;
const MAX_BLOCKS: usize = 32;

pub(super) fn attend<'a>(
    step: &mut Step<'_, 'a>,
    op: &Attention,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (cache, input) = (operands.page_set()?, step.input);
    let sinks = Vector::acquire_optional(step, operands, op.sinks)?;
    for run in input.runs() {
        let run = run?;
        let area = |view| operands.area(view).map(|area| area.rows(run.rows.clone()));
        let sequence = Sequence {
            op,
            sinks,
            positions: run.positions.clone(),
            query: area(op.query)?,
            key: area(op.key)?,
            value: area(op.value)?,
            out: area(op.out)?,
            softmax: area(op.softmax)?,
        };
        let all = sequence.visible(0).start / BLOCK..run.positions.end.div_ceil(BLOCK);
        let mut first = all.start;
        while first < all.end {
            let wanted = (first..all.end).map(|block| input.block(&run, &cache, block));
            let pages = step.pages.acquire_run(wanted, 1)?;
            pages.iter().try_for_each(HeldPage::check_aligned)?;
            let blocks = first..first + pages.len() as u32;
            let (is_first, is_last) = (blocks.start == all.start, blocks.end == all.end);
            first = blocks.end;
            AttentionTask { sequence: &sequence, pages: &pages, blocks, is_first, is_last }
                .run(step.workers)?;
            step.pages.release_written(&pages);
        }
    }
    step.pages.release(sinks.map(|sinks| sinks.page).as_slice());
    Ok(())
}

/// One sequence's rows of the operands.
struct Sequence<'o, 'a> {
    op: &'o Attention,
    sinks: Option<Vector<'a>>,
    positions: Range<u32>,
    query: Area<'a>,
    key: Area<'a>,
    value: Area<'a>,
    out: Area<'a>,
    softmax: Area<'a>,
}

impl Sequence<'_, '_> {
    fn head_dim(&self) -> usize {
        self.op.head_dim as usize
    }

    fn kv_heads(&self) -> usize {
        self.key.width() / self.head_dim()
    }

    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.query.width() / self.key.width()
    }

    /// The positions that a row sees.
    fn visible(&self, row: usize) -> Range<u32> {
        let end = self.positions.start + row as u32 + 1;
        (if self.op.window == 0 { 0 } else { end.saturating_sub(self.op.window) })..end
    }
}

/// The work on the blocks that the device holds at one time.
struct AttentionTask<'p, 'a> {
    sequence: &'p Sequence<'p, 'a>,
    pages: &'p [HeldPage<'a>],
    blocks: Range<u32>,
    is_first: bool,
    is_last: bool,
}

impl<'a> AttentionTask<'_, 'a> {
    fn run(&self, workers: &mut Workers<'_>) -> Result<(), Failure> {
        let sequence = self.sequence;
        let (heads, rows) = (sequence.kv_heads(), sequence.query.row_count());
        let for_queries = workers
            .scratch_bytes()
            .saturating_sub(kv_head_block_bytes(sequence.head_dim()) + 4 * ALIGN);
        let queries =
            MAX_QUERIES.min(for_queries / (8 * sequence.head_dim() + size_of::<Softmax>()));
        let rows_per_tile = (queries / sequence.group()).max(1);
        let tiles_per_head = rows.div_ceil(rows_per_tile);

        // Where one core has a whole head, it can store the head's keys without a barrier.
        if tiles_per_head > 1 {
            workers.parallel_for(Tiles::new(heads), &|core, tiles| {
                core.for_each(tiles, |core, head| self.store(core, head))
            })?;
        }
        workers.parallel_for(Tiles::new(heads * tiles_per_head).sized(1, 1), &|core, tiles| {
            core.for_each(tiles, |core, item| {
                // The last rows see the most, so they go first and the cores finish together.
                let (head, tile) =
                    (item / tiles_per_head, tiles_per_head - 1 - item % tiles_per_head);
                if tiles_per_head == 1 {
                    self.store(core, head)?;
                }
                self.fold(core, head, tile * rows_per_tile..rows.min((tile + 1) * rows_per_tile))
            })
        })
    }

    /// The held blocks that cover any of `positions`.
    fn covering(&self, positions: &Range<u32>) -> Range<u32> {
        self.blocks.start.max(positions.start / BLOCK)
            ..self.blocks.end.min(positions.end.div_ceil(BLOCK))
    }

    fn head_block(&self, block: u32, head: usize) -> Area<'a> {
        let page = self.pages[(block - self.blocks.start) as usize].area;
        page.in_rows_of(kv_head_block_bytes(self.sequence.head_dim())).row(head)
    }

    /// Writes one head's new keys and values to the held blocks that they belong in.
    fn store(&self, core: &mut Core<'_>, head: usize) -> Result<(), OutOfSram> {
        let Sequence { positions, key, value, .. } = self.sequence;
        let columns = head * self.sequence.head_dim()..(head + 1) * self.sequence.head_dim();
        self.covering(positions).try_for_each(|block| {
            let new = positions.start.max(block * BLOCK)
                ..positions.end.min((block * BLOCK).saturating_add(BLOCK));
            core.update_with(self.head_block(block, head), |core, bytes| {
                new.into_iter().try_for_each(|position| {
                    let (mut core, row) = (core.frame(), (position - positions.start) as usize);
                    let key = core.read(key.row(row).columns(columns.clone()))?;
                    let value = core.read(value.row(row).columns(columns.clone()))?;
                    core.kernels.store_kv(bytes, (position % BLOCK) as usize, key, value);
                    Ok(())
                })
            })
        })
    }

    /// Folds the held blocks into the queries of `rows` that share one KV head.
    fn fold(&self, core: &mut Core<'_>, head: usize, rows: Range<usize>) -> Result<(), OutOfSram> {
        let sequence = self.sequence;
        let (head_dim, group) = (sequence.head_dim(), sequence.group());
        let seen = self
            .covering(&(sequence.visible(rows.start).start..sequence.visible(rows.end - 1).end));
        if seen.is_empty() && !self.is_first && !self.is_last {
            return Ok(());
        }
        let part = |area: Area<'a>, words: usize| {
            area.rows(rows.clone()).columns(head * group * words..(head + 1) * group * words)
        };
        let (out, softmax) = (part(sequence.out, head_dim), part(sequence.softmax, 2));
        let queries: &[f32] = core.read(part(sequence.query, head_dim))?;
        let (sums, states) = (core.load::<f32>(out)?, core.load::<Softmax>(softmax)?);
        if self.is_first {
            sums.fill(0.0);
            states.fill(Softmax::EMPTY);
            if let Some(sinks) = sequence.sinks {
                let mut core = core.frame();
                let sinks = sinks.decode_part(&mut core, head * group..(head + 1) * group)?;
                for (state, &max) in states.iter_mut().zip(sinks.iter().cycle()) {
                    *state = Softmax { max, sum: 1.0 };
                }
            }
        }

        let blocks_per_call = if core.chip.staged { 1 } else { MAX_BLOCKS };
        for first_block in seen.clone().step_by(blocks_per_call) {
            let mut core = core.frame();
            let blocks = (first_block..seen.end).take(blocks_per_call).map(|block| {
                let bytes = core.read(self.head_block(block, head))?;
                Ok(KvBlock { first_position: block * BLOCK, bytes })
            });
            let blocks: Vec<_, MAX_BLOCKS> = blocks.collect::<Result<_, _>>()?;
            for first in (0..states.len()).step_by(MAX_QUERIES) {
                let some = first..states.len().min(first + MAX_QUERIES);
                let values = some.start * head_dim..some.end * head_dim;
                let visible: Vec<_, MAX_QUERIES> = some
                    .clone()
                    .map(|query| sequence.visible(rows.start + query / group))
                    .collect();
                let (queries, sums) = (&queries[values.clone()], &mut sums[values]);
                core.kernels.attend(
                    head_dim,
                    sequence.op.scale,
                    queries,
                    &visible,
                    &blocks,
                    sums,
                    &mut states[some],
                );
            }
        }

        if self.is_last {
            for (sums, state) in sums.chunks_exact_mut(head_dim).zip(&*states) {
                core.kernels.scale(sums, state.sum.recip());
            }
        } else {
            core.store(softmax, states);
        }
        core.store(out, sums);
        Ok(())
    }
}
