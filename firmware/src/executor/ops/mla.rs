//! Causal attention over a paged cache of latents.
//!
//! Blocks are taken as in plain attention: once, oldest first, a few at a time. All heads read the
//! same latents, so a tile is a run of one row's heads, and both products are small GEMMs.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::LatentAttention;
use forebay_shared::weight::{ActivationFormat, KV_BLOCK_POSITIONS, latent_block_bytes};

use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{LatentQueries, Softmax};
use crate::memory::Area;
use crate::sram::{ALIGN, OutOfSram};

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

pub(super) fn attend<'a>(
    step: &mut Step<'_, 'a>,
    op: &LatentAttention,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (cache, input) = (operands.page_set()?, step.input);
    for run in input.runs() {
        let run = run?;
        let area = |view| operands.area(view).map(|area| area.rows(run.rows.clone()));
        let (mut first, end) = (0, run.positions.end.div_ceil(BLOCK));
        while first < end {
            let wanted = (first..end).map(|block| input.block(&run, &cache, block));
            let pages = step.pages.acquire_run(wanted, 1)?;
            pages.iter().try_for_each(HeldPage::check_aligned)?;
            let task = MlaTask {
                scale: op.scale,
                positions: run.positions.clone(),
                query: area(op.query)?,
                rotary_query: area(op.rotary_query)?,
                latent: area(op.latent)?,
                out: area(op.out)?,
                softmax: area(op.softmax)?,
                pages: &pages,
                held: first * BLOCK..(first + pages.len() as u32).saturating_mul(BLOCK),
            };
            task.run(step.workers)?;
            first += pages.len() as u32;
            step.pages.release_written(&pages);
        }
    }
    Ok(())
}

/// One sequence's rows of the operands, and the blocks that the device holds at one time.
struct MlaTask<'p, 'a> {
    scale: f32,
    positions: Range<u32>,
    query: Area<'a>,
    rotary_query: Area<'a>,
    latent: Area<'a>,
    out: Area<'a>,
    softmax: Area<'a>,
    pages: &'p [HeldPage<'a>],
    /// The positions in `pages`.
    held: Range<u32>,
}

impl<'a> MlaTask<'_, 'a> {
    fn run(&self, workers: &mut Workers<'_>) -> Result<(), Failure> {
        let new = self.positions.start.max(self.held.start)..self.positions.end.min(self.held.end);
        workers
            .run_serial(|core| new.clone().try_for_each(|at| self.store(&mut core.frame(), at)))?;

        // Rows before the held blocks are finished.
        let rows = (new.start - self.positions.start) as usize..self.query.row_count();
        let (heads, width) = (self.heads(), self.latent.width());
        let room =
            workers.scratch_bytes().saturating_sub(latent_block_bytes(width) + 16 * ALIGN) / 2;
        let fit = (room / LatentAttention::head_bytes(width)).max(1);
        let parts = heads.div_ceil(fit).max(workers.chip().cores.div_ceil(rows.len())).min(heads);
        workers.parallel_for(Tiles::new(rows.len() * parts).sized(1, 1), &|core, tiles| {
            core.for_each(tiles, |core, item| {
                // The last rows see the most, so they go first and the cores finish together.
                let (row, part) = (rows.end - 1 - item / parts, item % parts);
                self.fold(core, row, part * heads / parts..(part + 1) * heads / parts, room)
            })
        })
    }

    fn heads(&self) -> usize {
        self.softmax.width() / 2
    }

    /// The latents of some positions of one block.
    fn latents(&self, positions: Range<u32>) -> Area<'a> {
        let page = self.pages[((positions.start - self.held.start) / BLOCK) as usize].area;
        let (first, bytes) = ((positions.start % BLOCK) as usize, 2 * self.latent.width());
        page.bytes(first * bytes..(first + positions.len()) * bytes)
    }

    fn store(&self, core: &mut Core<'_>, position: u32) -> Result<(), OutOfSram> {
        let kernels = core.kernels;
        let latent = core.read(self.latent.row((position - self.positions.start) as usize))?;
        core.update(self.latents(position..position + 1), |row| kernels.store_latent(row, latent))
    }

    /// Folds the held blocks into some heads of one row. The kernel may use `room` bytes.
    fn fold(
        &self,
        core: &mut Core<'_>,
        row: usize,
        heads: Range<usize>,
        room: usize,
    ) -> Result<(), OutOfSram> {
        let part = |area: Area<'a>, heads: Range<usize>| {
            let words = area.width() / self.heads();
            area.row(row).columns(heads.start * words..heads.end * words)
        };
        let (kernels, width) = (core.kernels, self.latent.width());
        let packing = kernels.packing(ActivationFormat::F32, width, heads.len(), room);
        let packed = core.stack.alloc::<u8>(heads.len() * packing.row_bytes())?;
        for (head, packed) in heads.clone().zip(packed.chunks_exact_mut(packing.row_bytes())) {
            let mut core = core.frame();
            let whole = core.stack.alloc::<f32>(width)?;
            let (start, rest) = whole.split_at_mut(self.query.width() / self.heads());
            start.copy_from_slice(core.read(part(self.query, head..head + 1))?);
            rest.copy_from_slice(core.read(part(self.rotary_query, head..head + 1))?);
            kernels.pack(packing, whole, packed);
        }

        let (out, softmax) = (part(self.out, heads.clone()), part(self.softmax, heads.clone()));
        let (sums, states) = (core.load::<f32>(out)?, core.load::<Softmax>(softmax)?);
        if self.held.start == 0 {
            sums.fill(0.0);
            states.fill(Softmax::EMPTY);
        }
        let mut queries = LatentQueries { packing, packed, scale: self.scale, states, sums };
        let end = self.positions.start + row as u32 + 1;
        for first in (self.held.start..end.min(self.held.end)).step_by(KV_BLOCK_POSITIONS) {
            let mut core = core.frame();
            let latents = core.read(self.latents(first..end.min(first.saturating_add(BLOCK))))?;
            kernels.attend_latent(&mut queries, latents, &mut core.stack)?;
        }

        if end <= self.held.end {
            for (sums, state) in sums.chunks_exact_mut(out.width() / heads.len()).zip(&*states) {
                kernels.scale(sums, state.sum.recip());
            }
        } else {
            core.store(softmax, states);
        }
        core.store(out, sums);
        Ok(())
    }
}
