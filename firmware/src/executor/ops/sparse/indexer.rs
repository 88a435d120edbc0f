//! The indexer: scores every key of its cache, and keeps each row's top-k.
//!
//! Blocks are acquired once, oldest first, a few at a time. All cores score them, and each row's
//! scores then go into its heap of the best so far. So the memory needed does not grow with the
//! context. A row that sees no more than k entries takes them all, and scores none.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, IndexTopK, Ratio};
use forebay_shared::weight::KV_BLOCK_POSITIONS;
use heapless::Vec;

use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::pages::{HeldPage, MAX_HELD_BLOCKS};
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::Candidate;
use crate::memory::split::{ByCells, ByRows, Cuts, Grid, Walk};
use crate::memory::{Area, AreaMut};
use crate::work_counter::Work;

const PANEL: usize = IndexTopK::PANEL;

pub(in crate::executor) fn top_k(
    step: &mut Step<'_, '_>,
    op: &IndexTopK,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let cache = operands.page_set()?;
    let input = step.input;
    let ratio = Ratio(op.ratio);
    let mut out = operands.write(op.out);
    let mut scores = operands.write(op.candidates);
    let mut heaps = scores.split_off_columns(2 * out.width());
    let max_held = scores.width() / ratio.per_block();
    for run in input.chains() {
        let run = run?;
        let read = |view| operands.read(view).rows(run.rows.clone());
        let mut first = 0;
        let end = run.positions.end.div_ceil(KV_BLOCK_POSITIONS as u32);
        while first < end {
            let wanted = (first..end).map(|block| input.block(&run, &cache, block));
            let mut pages = Vec::<_, MAX_HELD_BLOCKS>::new();
            step.pages.acquire_run(wanted.take(max_held), 1, Access::Write, &mut pages)?;
            pages.iter().try_for_each(HeldPage::check_aligned)?;
            let blocks = first..first + pages.len() as u32;
            first = blocks.end;
            let task = IndexTask {
                ratio,
                top_k: op.out.width,
                positions: run.positions.clone(),
                query: read(op.query),
                head_weights: (op.head_weights.width > 0).then(|| read(op.head_weights)),
                key: read(op.key),
                held: ratio.in_blocks(blocks),
                is_last: first == end,
            };
            let mut scores = scores.reborrow().rows(run.rows.clone());
            step.workers.run_serial(|core| task.store(core, &mut pages))?;
            task.score(step.workers, &pages, scores.reborrow())?;
            step.pages.release_run(&mut pages);
            let heaps = heaps.reborrow().rows(run.rows.clone());
            let out = out.reborrow().rows(run.rows.clone());
            task.select(step.workers, scores.shared(), heaps, out)?;
        }
    }
    Ok(())
}

/// One sequence's rows of the inputs, for the blocks that the device holds at one time.
struct IndexTask<'a> {
    ratio: Ratio,
    top_k: u32,
    positions: Range<u32>,
    query: Area<'a>,
    head_weights: Option<Area<'a>>,
    key: Area<'a>,
    /// The entries in those blocks.
    held: Range<u32>,
    is_last: bool,
}

impl IndexTask<'_> {
    fn visible(&self, row: usize) -> u32 {
        self.ratio.visible(self.positions.start + row as u32)
    }

    /// How many of the held entries a row has to score.
    fn scored(&self, row: usize) -> usize {
        let visible = self.visible(row);
        if visible > self.top_k { (self.held.start..self.held.end.min(visible)).len() } else { 0 }
    }

    /// Writes the new keys that belong in the held blocks.
    fn store(&self, core: &mut Core<'_>, pages: &mut [HeldPage<'_>]) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let new = self.ratio.written_by(self.positions.clone());
        for entry in new.start.max(self.held.start)..new.end.min(self.held.end) {
            let mut core = core.frame();
            let row = self.ratio.writer(entry) - self.positions.start;
            let key = core.read(self.key.row(row as usize))?;
            let index = (entry - self.held.start) as usize;
            let places = self.ratio.per_block();
            core.count(Work::Transformed(key.len()));
            core.update_with(pages[index / places].area_mut(), |_, block| {
                kernels.store_index_key(block, index % places, key);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// A tile is some panels of keys for one row.
    fn score(
        &self,
        workers: &mut Workers<'_>,
        pages: &[HeldPage<'_>],
        scores: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let rows = self.query.row_count();
        let panels = self.scored(rows - 1).div_ceil(PANEL);
        if panels == 0 {
            return Ok(());
        }
        let grid = Grid {
            rows: Cuts::every(1, rows),
            columns: Cuts::evenly(workers.chip().cores.div_ceil(rows).min(panels), panels),
            walk: Walk::RowsUpwards,
        };
        let scores = ByCells::new(scores.columns(0..panels * PANEL), grid);
        workers.parallel_for(Tiles::new(grid.items()).sized(1, 1), scores, |core, tiles| {
            tiles.for_each(core, |core, item, scores| {
                let cell = grid.cell(item);
                let row = cell.rows.start;
                let end = cell.columns.end.min(self.scored(row).div_ceil(PANEL));
                self.score_panels(core, pages, row, cell.columns.start..end, scores)
            })
        })
    }

    fn score_panels(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        row: usize,
        panels: Range<usize>,
        mut out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        if panels.is_empty() {
            return Ok(());
        }
        let query: &[f32] = core.read(self.query.row(row))?;
        let weights = self.head_weights.map(|weights| core.read(weights.row(row))).transpose()?;
        for blocks in pages.chunks(self.ratio.0 as usize).take(panels.end).skip(panels.start) {
            let mut core = core.frame();
            let panel = self.panel(&mut core, blocks)?;
            core.count(Work::MultiplyAdds(PANEL * query.len()));
            let scores = core.kernels.index_scores(query, weights, panel, &mut core.stack)?;
            core.store(out.split_off_columns(PANEL), &scores)?;
        }
        Ok(())
    }

    /// The keys of some blocks side by side. A block without compression is a whole panel.
    fn panel<'p, 'c: 'p>(
        &self,
        core: &mut Core<'c>,
        blocks: &'p [HeldPage<'_>],
    ) -> Result<&'p [u8], TaskError> {
        if self.ratio.0 == 1 {
            return core.read(blocks[0].area());
        }
        let panel = core.stack.alloc::<u8>(2 * PANEL * self.key.width())?;
        let bytes = 2 * self.ratio.per_block();
        for (index, block) in blocks.iter().enumerate() {
            let mut core = core.frame();
            let block = core.read(block.area())?;
            // The usual ratio gets a copy of a constant size, which is one instruction.
            match bytes {
                16 => copy_columns(panel, index * 16, block, 16),
                _ => copy_columns(panel, index * bytes, block, bytes),
            }
        }
        Ok(panel)
    }

    /// Offers each row's scores to its heap. After the last block, lists its choice.
    fn select(
        &self,
        workers: &mut Workers<'_>,
        scores: Area<'_>,
        heaps: AreaMut<'_>,
        out: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let rows = self.query.row_count();
        if self.scored(rows - 1) == 0 && !self.is_last {
            return Ok(());
        }
        let outputs = (ByRows::new(heaps), ByRows::new(out));
        workers.parallel_for(Tiles::new(rows), outputs, |core, tiles| {
            tiles.for_each(core, |core, row, (heap, out)| {
                self.select_row(core, row, scores.row(row), heap, out)
            })
        })
    }

    fn select_row(
        &self,
        core: &mut Core<'_>,
        row: usize,
        scores: Area<'_>,
        mut heap: AreaMut<'_>,
        out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let scored = self.scored(row);
        if scored > 0 {
            core.update_with(heap.reborrow(), |core, best: &mut [Candidate]| {
                if self.held.start == 0 {
                    best.fill(Candidate::NONE);
                }
                Candidate::offer(best, self.held.start, core.read(scores.columns(0..scored))?);
                Ok(())
            })?;
        }
        if !self.is_last {
            return Ok(());
        }
        let visible = self.visible(row);
        if visible > self.top_k {
            let best = core.read(heap.shared())?;
            return core.update(out, |entries| Candidate::list(best, entries));
        }
        core.update(out, |entries: &mut [u32]| {
            entries.fill(IndexTopK::NO_ENTRY);
            entries.iter_mut().zip(0..visible).for_each(|(entry, number)| *entry = number);
        })
    }
}

/// Copies each row of `block`, of so many `bytes`, into that row of `panel` from byte `first` on.
#[inline(always)]
fn copy_columns(panel: &mut [u8], first: usize, block: &[u8], bytes: usize) {
    for (to, from) in panel.chunks_exact_mut(2 * PANEL).zip(block.chunks_exact(bytes)) {
        to[first..first + bytes].copy_from_slice(from);
    }
}
