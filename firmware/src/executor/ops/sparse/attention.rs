//! Attention over some entries of a paged cache: those that an indexer chose, a sliding window, or
//! all of a compressed cache.
//!
//! The blocks that any row needs are acquired once, oldest first, a few at a time. A tile is some
//! heads of one row. It gathers its entries into scratch, where scores and values are small GEMMs.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, BlockSet, LatentAttention, SparseAttention};
use forebay_shared::weight::ActivationFormat;
use heapless::Vec;

use super::selection::Selection;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::ops::vector::Vector;
use crate::executor::pages::{HeldPage, MAX_HELD_BLOCKS};
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{LatentQueries, Softmax, nan_unless_finite};
use crate::memory::split::{ByCells, Cuts, Grid, Walk};
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;
use crate::work_counter::Work;

const GATHERED: usize = SparseAttention::GATHERED;

pub(in crate::executor) fn attend(
    step: &mut Step<'_, '_>,
    op: &SparseAttention,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let cache = operands.page_set()?;
    let input = step.input;
    let mut out = operands.write(op.out);
    let mut softmax = operands.write(op.softmax);
    let sinks = Vector::acquire_optional(step, operands, op.sinks)?;
    for run in input.chains() {
        let mut run = run?;
        let max_held = input.follow_window(&mut run, op.window, &cache);
        let read = |view| operands.read(view).rows(run.rows.clone());
        let chosen = (op.chosen.width > 0).then(|| read(op.chosen));
        let selection = Selection { op, run: &run, chosen };
        let all = selection.blocks();
        let mut starts_softmax = op.resumes == 0;
        for first in all.clone().step_by(BlockSet::CAPACITY as usize) {
            let some = first..all.end.min(first + BlockSet::CAPACITY);
            let needed = selection.announce(step, &cache, some.clone())?;
            let mut left = some.filter(|block| needed.contains(block - first)).peekable();
            while left.peek().is_some() {
                let wanted = left.clone().map(|block| input.block(&run, &cache, block));
                let mut pages = Vec::<_, MAX_HELD_BLOCKS>::new();
                step.pages.acquire_run(wanted.take(max_held), 1, Access::Write, &mut pages)?;
                pages.iter().try_for_each(HeldPage::check_aligned)?;
                let blocks: Vec<_, MAX_HELD_BLOCKS> = left.by_ref().take(pages.len()).collect();
                let end = blocks[blocks.len() - 1] + 1;
                let task = SparseTask {
                    op,
                    selection: &selection,
                    sinks: sinks.as_ref(),
                    query: read(op.query),
                    blocks: &blocks,
                    held: selection.ratio().in_blocks(blocks[0]..end),
                    starts_softmax: core::mem::take(&mut starts_softmax),
                    is_last: end == all.end,
                };
                step.workers.run_serial(|core| task.store(core, read(op.entry), &mut pages))?;
                let out = out.reborrow().rows(run.rows.clone());
                let softmax = softmax.reborrow().rows(run.rows.clone());
                task.run(step.workers, &pages, out, softmax)?;
                step.pages.release_run(&mut pages);
            }
        }
    }
    if let Some(sinks) = sinks {
        sinks.release(step);
    }
    Ok(())
}

/// One sequence's rows of the inputs, for the blocks that the device holds at one time.
struct SparseTask<'a> {
    op: &'a SparseAttention,
    selection: &'a Selection<'a>,
    sinks: Option<&'a Vector<'a>>,
    query: Area<'a>,
    /// The block in each held page, in ascending order.
    blocks: &'a [u32],
    /// From the first entry of those blocks to the last.
    held: Range<u32>,
    starts_softmax: bool,
    is_last: bool,
}

/// Some heads of one row that share a KV head, and their part of the outputs.
struct HeadTile<'a> {
    row: usize,
    heads: Range<usize>,
    out: AreaMut<'a>,
    softmax: AreaMut<'a>,
}

impl SparseTask<'_> {
    fn key_dim(&self) -> usize {
        (self.op.query.width / self.op.heads()) as usize
    }

    fn value_dim(&self) -> usize {
        (self.op.out.width / self.op.heads()) as usize
    }

    /// The bytes of one KV head in an entry.
    fn head_bytes(&self) -> usize {
        2 * (self.op.entry.width / self.op.kv_heads) as usize
    }

    /// The held page that has an entry, and the entry's bytes in it.
    fn find(&self, entry: u32) -> Option<(usize, Range<usize>)> {
        let (block, place) = self.selection.ratio().locate(entry);
        let bytes = 2 * self.op.entry.width as usize;
        Some((self.blocks.binary_search(&block).ok()?, place * bytes..(place + 1) * bytes))
    }

    /// Writes the new entries that belong in the held blocks.
    fn store(
        &self,
        core: &mut Core<'_>,
        entries: Area<'_>,
        pages: &mut [HeldPage<'_>],
    ) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let ratio = self.selection.ratio();
        let positions = &self.selection.run.positions;
        let new = ratio.written_by(positions.clone());
        for entry in new.start.max(self.held.start)..new.end.min(self.held.end) {
            let Some((page, bytes)) = self.find(entry) else { continue };
            let mut core = core.frame();
            let values =
                core.read(entries.row((ratio.writer(entry) - positions.start) as usize))?;
            core.update(pages[page].area_mut().bytes(bytes), |to| {
                kernels.store_latent(to, values)
            })?;
        }
        Ok(())
    }

    fn run(
        &self,
        workers: &mut Workers<'_>,
        pages: &[HeldPage<'_>],
        out: AreaMut<'_>,
        softmax: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let rows = self.query.row_count();
        let heads = self.op.heads() as usize;
        let kv_heads = self.op.kv_heads as usize;
        let group = heads / kv_heads;
        let fixed = GATHERED * self.head_bytes() + 4 * self.op.chosen.width as usize + 16 * ALIGN;
        let room = workers.scratch_bytes().saturating_sub(fixed) / 2;
        let fit = room / LatentAttention::head_bytes(self.key_dim().max(self.value_dim()));
        let for_all_cores = workers.chip().cores.div_ceil(rows * kv_heads);
        let parts = group.div_ceil(fit.max(1)).max(for_all_cores).min(group);
        let grid = Grid {
            rows: Cuts::every(1, rows),
            columns: Cuts::evenly(parts * kv_heads, heads),
            walk: Walk::RowsUpwards,
        };
        let outputs = (ByCells::new(out, grid), ByCells::new(softmax, grid));
        workers.parallel_for(Tiles::new(grid.items()).sized(1, 1), outputs, |core, tiles| {
            tiles.for_each(core, |core, item, (out, softmax)| {
                let cell = grid.cell(item);
                let tile = HeadTile { row: cell.rows.start, heads: cell.columns, out, softmax };
                self.fold(core, pages, tile, room)
            })
        })
    }

    /// Folds the row's entries in the held blocks into a tile. The kernel may use `room` bytes.
    fn fold(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        HeadTile { row, heads, out, softmax }: HeadTile<'_>,
        room: usize,
    ) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let selection = self.selection.of_row(core, row)?;
        let mut entries = selection.entries(self.held.clone()).peekable();
        if entries.peek().is_none() && !self.starts_softmax && !self.is_last {
            return Ok(());
        }
        let sums = core.load::<f32>(out.shared())?;
        let states = core.load::<Softmax>(softmax.shared())?;
        if self.starts_softmax {
            sums.fill(0.0);
            self.start_softmax(&mut core.frame(), heads.clone(), states)?;
        }

        if entries.peek().is_some() {
            let key_dim = self.key_dim();
            let packing = kernels.packing(ActivationFormat::F32, key_dim, heads.len(), room);
            let packed = core.stack.alloc::<u8>(heads.len() * packing.row_bytes())?;
            for (head, packed) in heads.clone().zip(packed.chunks_exact_mut(packing.row_bytes())) {
                let query = self.query.row(row).columns(head * key_dim..(head + 1) * key_dim);
                kernels.pack(packing, core.frame().read(query)?, packed);
            }
            let mut queries = LatentQueries { packing, packed, scale: self.op.scale, states, sums };
            let kv_head = heads.start / (self.op.heads() / self.op.kv_heads) as usize;
            while entries.peek().is_some() {
                self.gather_and_fold(
                    &mut core.frame(),
                    pages,
                    kv_head,
                    &mut entries,
                    &mut queries,
                )?;
            }
        }

        if self.is_last && selection.is_poisoned() {
            states.iter_mut().for_each(|state| state.sum = f32::NAN);
        }
        if self.is_last && self.op.finishes == 1 {
            kernels.finish_softmax(self.value_dim(), sums, states);
        } else {
            core.store(softmax, states)?;
        }
        core.store(out, sums)
    }

    /// Sets the `states` of some heads to those before any entry.
    fn start_softmax(
        &self,
        core: &mut Core<'_>,
        heads: Range<usize>,
        states: &mut [Softmax],
    ) -> Result<(), TaskError> {
        states.fill(Softmax::EMPTY);
        if let Some(sinks) = self.sinks {
            for (state, &mut max) in states.iter_mut().zip(sinks.decode_part(core, heads)?) {
                *state = Softmax { max, sum: 1.0 + nan_unless_finite(max) };
            }
        }
        Ok(())
    }

    /// Takes the next few `entries`.
    fn gather_and_fold(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        kv_head: usize,
        entries: impl Iterator<Item = u32>,
        queries: &mut LatentQueries<'_>,
    ) -> Result<(), TaskError> {
        let head_bytes = self.head_bytes();
        let key_bytes = 2 * self.key_dim();
        // None, where the value is the start of the key.
        let value_bytes = head_bytes - key_bytes;
        let keys = core.stack.alloc::<u8>(GATHERED * key_bytes)?;
        let values = core.stack.alloc::<u8>(GATHERED * value_bytes)?;
        let mut count = 0;
        for (page, bytes) in entries.filter_map(|entry| self.find(entry)).take(GATHERED) {
            let mut core = core.frame();
            let first = bytes.start + kv_head * head_bytes;
            let head: &[u8] = core.read(pages[page].area().bytes(first..first + head_bytes))?;
            let (key, value) = head.split_at(key_bytes);
            keys[count * key_bytes..][..key_bytes].copy_from_slice(key);
            values[count * value_bytes..][..value_bytes].copy_from_slice(value);
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        let scores = count * queries.states.len();
        core.count(Work::MultiplyAdds(scores * (self.key_dim() + self.value_dim())));
        core.count(Work::Transformed(scores));
        let keys = &keys[..count * key_bytes];
        let values = if value_bytes == 0 { keys } else { &values[..count * value_bytes] };
        Ok(core.kernels.attend_gathered(queries, keys, values, &mut core.stack)?)
    }
}
