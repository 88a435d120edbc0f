//! Multi-head latent attention (MLA), in its absorbed form, over a paged KV cache of latents.
//!
//! Blocks are acquired as in plain attention: once, oldest first, a few at a time. All heads read
//! the same latents, so a tile is a range of one row's heads, and scores and values are small GEMMs.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, LatentAttention};
use forebay_shared::weight::{ActivationFormat, KV_BLOCK_POSITIONS, latent_block_bytes};

use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::pages::{HeldPage, HeldPages};
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{LatentQueries, Softmax};
use crate::memory::split::{ByCells, Cuts, Grid, Walk};
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

pub(super) fn attend(
    step: &mut Step<'_, '_>,
    op: &LatentAttention,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let cache = operands.page_set()?;
    let input = step.input;
    let mut out = operands.write(op.out);
    let mut softmax = operands.write(op.softmax);
    for run in input.chains() {
        let run = run?;
        let read = |view| operands.read(view).rows(run.rows.clone());
        let mut first = 0;
        let end = run.positions.end.div_ceil(BLOCK);
        while first < end {
            let wanted = (first..end).map(|block| input.block(&run, &cache, block));
            let mut pages = HeldPages::new();
            step.pages.acquire_run(wanted, 1, Access::Write, &mut pages)?;
            pages.iter().try_for_each(HeldPage::check_aligned)?;
            let task = MlaTask {
                scale: op.scale,
                heads: softmax.width() / 2,
                positions: run.positions.clone(),
                query: read(op.query),
                rotary_query: read(op.rotary_query),
                latent: read(op.latent),
                held: first * BLOCK..(first + pages.len() as u32).saturating_mul(BLOCK),
            };
            let out = out.reborrow().rows(run.rows.clone());
            let softmax = softmax.reborrow().rows(run.rows.clone());
            task.run(step.workers, &mut pages, out, softmax)?;
            first += pages.len() as u32;
            step.pages.release_run(&mut pages);
        }
    }
    Ok(())
}

/// One sequence's rows of the inputs, for the blocks that the device holds at one time.
struct MlaTask<'a> {
    scale: f32,
    heads: usize,
    positions: Range<u32>,
    query: Area<'a>,
    rotary_query: Area<'a>,
    latent: Area<'a>,
    /// The positions in those blocks.
    held: Range<u32>,
}

/// Some heads of one row, and their part of the outputs.
struct HeadTile<'a> {
    row: usize,
    heads: Range<usize>,
    out: AreaMut<'a>,
    softmax: AreaMut<'a>,
}

impl<'a> MlaTask<'a> {
    fn run(
        &self,
        workers: &mut Workers<'_>,
        pages: &mut [HeldPage<'_>],
        out: AreaMut<'_>,
        softmax: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let new = self.positions.start.max(self.held.start)..self.positions.end.min(self.held.end);
        workers.run_serial(|core| {
            new.clone().try_for_each(|position| self.store(&mut core.frame(), pages, position))
        })?;

        // Rows before the held blocks are finished.
        let rows = (new.start - self.positions.start) as usize..self.query.row_count();
        let heads = self.heads;
        let width = self.latent.width();
        let room =
            workers.scratch_bytes().saturating_sub(latent_block_bytes(width) + 16 * ALIGN) / 2;
        let fit = (room / LatentAttention::head_bytes(width)).max(1);
        let parts = heads.div_ceil(fit).max(workers.chip().cores.div_ceil(rows.len())).min(heads);
        let grid = Grid {
            rows: Cuts::every(1, rows.len()),
            columns: Cuts::evenly(parts, heads),
            walk: Walk::RowsUpwards,
        };
        let out = ByCells::new(out.rows(rows.clone()), grid);
        let softmax = ByCells::new(softmax.rows(rows.clone()), grid);
        let pages = &*pages;
        workers.parallel_for(Tiles::new(grid.items()).sized(1, 1), (out, softmax), |core, tiles| {
            tiles.for_each(core, |core, item, (out, softmax)| {
                let cell = grid.cell(item);
                let row = rows.start + cell.rows.start;
                self.fold(core, pages, HeadTile { row, heads: cell.columns, out, softmax }, room)
            })
        })
    }

    /// The held page that has a position.
    fn page_of(&self, position: u32) -> usize {
        ((position - self.held.start) / BLOCK) as usize
    }

    /// The bytes of some positions of one block, within its page.
    fn bytes_of(&self, positions: Range<u32>) -> Range<usize> {
        let first = (positions.start % BLOCK) as usize;
        let latent_bytes = 2 * self.latent.width();
        first * latent_bytes..(first + positions.len()) * latent_bytes
    }

    fn store(
        &self,
        core: &mut Core<'_>,
        pages: &mut [HeldPage<'_>],
        position: u32,
    ) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let latent = core.read(self.latent.row((position - self.positions.start) as usize))?;
        let page = pages[self.page_of(position)].area_mut();
        let row = page.bytes(self.bytes_of(position..position + 1));
        core.update(row, |row| kernels.store_latent(row, latent))
    }

    /// Folds the held blocks into a tile. The kernel may use `room` bytes.
    fn fold(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        HeadTile { row, heads, out, softmax }: HeadTile<'_>,
        room: usize,
    ) -> Result<(), TaskError> {
        let of_head = |area: Area<'a>, head: usize| {
            let words = area.width() / self.heads;
            area.row(row).columns(head * words..(head + 1) * words)
        };
        let kernels = core.kernels;
        let width = self.latent.width();
        let packing = kernels.packing(ActivationFormat::F32, width, heads.len(), room);
        let packed = core.stack.alloc::<u8>(heads.len() * packing.row_bytes())?;
        for (head, packed) in heads.clone().zip(packed.chunks_exact_mut(packing.row_bytes())) {
            let mut core = core.frame();
            let whole = core.stack.alloc::<f32>(width)?;
            let (start, rest) = whole.split_at_mut(self.query.width() / self.heads);
            start.copy_from_slice(core.read(of_head(self.query, head))?);
            rest.copy_from_slice(core.read(of_head(self.rotary_query, head))?);
            kernels.pack(packing, whole, packed);
        }

        let sums = core.load::<f32>(out.shared())?;
        let states = core.load::<Softmax>(softmax.shared())?;
        if self.held.start == 0 {
            sums.fill(0.0);
            states.fill(Softmax::EMPTY);
        }
        let mut queries = LatentQueries { packing, packed, scale: self.scale, states, sums };
        let end = self.positions.start + row as u32 + 1;
        for first in (self.held.start..end.min(self.held.end)).step_by(KV_BLOCK_POSITIONS) {
            let mut core = core.frame();
            let seen = self.bytes_of(first..end.min(first.saturating_add(BLOCK)));
            let latents = core.read(pages[self.page_of(first)].area().bytes(seen))?;
            kernels.attend_latent(&mut queries, latents, &mut core.stack)?;
        }

        if end <= self.held.end {
            kernels.finish_softmax(out.width() / heads.len(), sums, states);
        } else {
            core.store(softmax, states)?;
        }
        core.store(out, sums)
    }
}
