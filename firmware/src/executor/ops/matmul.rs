//! GEMM and GEMV with weights stored `[N, K]`, and the packing of their activations.
//!
//! A tile is a range of weight rows. One core multiplies it with every activation row, so each
//! weight crosses the memory bus once, whatever the number of tokens.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Epilogue, MatMul, Pack};
use forebay_shared::weight::ActivationFormat;

use super::engine_gemm::{self, EngineGemm};
use super::matrix::{Matrix, RowPanel};
use super::norm::HeldNorm;
use super::rows::row_tiles;
use crate::board::MAX_TILE_MULTIPLY_ADDS;
use crate::executor::epilogue::epilogue;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::{Tiled, Workers};
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{Kernels, Packing, WeightTile};
use crate::memory::split::{ByColumns, ByRows};
use crate::memory::{Area, AreaMut};
use crate::sram::{ALIGN, Pool};
use crate::work_counter::Work;

/// Chooses a packing, the same for a `Pack` and for the GEMMs that read it.
pub(super) struct Packer {
    kernels: Kernels,
    format: ActivationFormat,
    columns: usize,
    for_kernel: usize,
    /// From so many rows on, the matrix engine reads them.
    engine_rows: Option<usize>,
}

impl Packer {
    pub fn new(workers: &Workers<'_>, format: ActivationFormat, columns: usize) -> Self {
        let for_kernel = workers.scratch_bytes() / if workers.chip().staged { 4 } else { 1 };
        let engine_rows = workers.engine.min_rows();
        Self { kernels: workers.chip().kernels, format, columns, for_kernel, engine_rows }
    }

    pub fn of(&self, rows: usize) -> Packing {
        self.kernels.packing(self.format, self.columns, rows, self.for_kernel)
    }

    /// Packs one of `rows` rows. A matrix engine gets floats as they are.
    pub fn pack(&self, rows: usize, values: &[f32], out: &mut [u8]) {
        let is_for_engine = self.engine_rows.is_some_and(|min| rows >= min);
        if is_for_engine && self.format != ActivationFormat::Block32 {
            out[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        } else {
            self.kernels.pack(self.of(rows), values, out);
        }
    }
}

pub(super) fn pack(
    step: &mut Step<'_, '_>,
    op: &Pack,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let input = operands.read(op.input);
    let out = operands.write(op.out);
    let packer = Packer::new(step.workers, format, input.width());
    let norm =
        op.norm.weight.get().map(|_| HeldNorm::acquire(step, operands, op.norm)).transpose()?;
    step.workers.parallel_for(row_tiles(&input), ByRows::new(out), |core, tiles| {
        let norm = norm.as_ref().map(|norm| norm.decode(core)).transpose()?;
        tiles.for_each(core, |core, row, out| {
            let values = match &norm {
                Some(norm) => {
                    let values = core.load(input.row(row))?;
                    norm.apply(values);
                    values
                }
                None => core.read(input.row(row))?,
            };
            core.update(out, |out| packer.pack(input.row_count(), values, out))
        })
    })?;
    if let Some(norm) = norm {
        norm.release(step);
    }
    Ok(())
}

pub(super) fn multiply(
    step: &mut Step<'_, '_>,
    op: &MatMul,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let matrix = Matrix::new(operands.weight(op.weight)?, 0);
    let packed = operands.read(op.packed);
    let out = operands.write(op.out);
    if let Some(engine) = step.workers.engine.for_rows(packed.row_count()) {
        let serial = step.workers.engine.number_rows(&packed);
        let gemm = EngineGemm { matrix, packed, serial, epilogue: op.merge, scale: op.scale };
        return engine_gemm::multiply(step, &engine, gemm, out);
    }
    let packing = Packer::new(step.workers, matrix.ty.activation_format(), matrix.columns())
        .of(packed.row_count());
    Gemm::new(step.workers, matrix, packing, packed)
        .with_epilogue(op.merge, op.scale)
        .run(step, out)
}

/// How much of each operand one call of the kernel gets.
#[derive(Clone, Copy)]
struct Blocking {
    multiple: usize,
    weight_rows: usize,
    activation_rows: usize,
}

impl Blocking {
    /// Results take a quarter of the scratch at most, and staged weights and staged activations a
    /// quarter each. The kernel packs its panels in what is left.
    fn new(workers: &Workers<'_>, matrix: Matrix, packing: Packing, packed: Area<'_>) -> Self {
        let chip = workers.chip();
        let quarter = workers.scratch_bytes().saturating_sub(8 * ALIGN) / 4;
        let preferred = chip.kernels.tile_rows(matrix.ty, packing);
        let mut weight_rows = preferred.most.min(matrix.tile_boundary()).min(quarter / 8);
        let mut activation_rows = packed.row_count();
        if chip.staged {
            weight_rows = weight_rows.min(quarter / (2 * matrix.row_bytes().iter().sum::<usize>()));
        }
        if !chip.reaches(&packed) {
            activation_rows = activation_rows.min(quarter / packed.row_bytes());
        }
        let weight_rows = weight_rows.max(1);
        // One more row of results' width is for a staged epilogue.
        activation_rows =
            activation_rows.min((quarter / (4 * weight_rows)).saturating_sub(1)).max(1);
        if cfg!(target_os = "none") {
            let row_cost = weight_rows.saturating_mul(matrix.columns()).max(1);
            activation_rows = activation_rows.min((MAX_TILE_MULTIPLY_ADDS / row_cost).max(1));
        }
        // Groups of equal height, since a low last one would use the weights' panel badly.
        let activation_rows =
            packed.row_count().div_ceil(packed.row_count().div_ceil(activation_rows));
        Self { multiple: preferred.multiple, weight_rows, activation_rows }
    }
}

/// One matrix times some packed rows.
pub(super) struct Gemm<'a> {
    matrix: Matrix,
    packing: Packing,
    packed: Area<'a>,
    blocking: Blocking,
    epilogue: Epilogue,
    scale: f32,
}

impl<'a> Gemm<'a> {
    /// It stores its result unscaled.
    pub fn new(workers: &Workers<'_>, matrix: Matrix, packing: Packing, packed: Area<'a>) -> Self {
        let blocking = Blocking::new(workers, matrix, packing, packed);
        Self { matrix, packing, packed, blocking, epilogue: Epilogue::STORE, scale: 1.0 }
    }

    fn with_epilogue(self, epilogue: Epilogue, scale: f32) -> Self {
        Self { epilogue, scale, ..self }
    }

    /// Tiles are best a multiple of this many weight rows.
    pub fn row_multiple(&self) -> usize {
        self.blocking.multiple
    }

    /// All of it, on all cores, as its pages come.
    pub fn run(&self, step: &mut Step<'_, '_>, mut out: AreaMut<'_>) -> Result<(), Failure> {
        let Blocking { multiple, weight_rows, .. } = self.blocking;
        self.matrix.for_each_row_panel(step, |workers, panel| {
            let tiles = Tiles::new(panel.rows.len())
                .sized(multiple, weight_rows)
                .with_boundary(self.matrix.tile_boundary())
                .partitioned(workers.chip().cores);
            let out = ByColumns::new(out.reborrow().columns(panel.rows.clone()));
            workers.parallel_for(tiles, out, |core, tiles| self.work(core, tiles, panel))
        })
    }

    /// Some weight rows, on one core. `pages` are all of the matrix's, and `out` has a column for
    /// each of `rows`.
    pub fn run_on_core(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        rows: Range<usize>,
        out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let max = self.blocking.weight_rows;
        let tiles = Tiles::of(rows).sized(max, max).with_boundary(self.matrix.tile_boundary());
        self.work(core, &Tiled::new(tiles, ByColumns::new(out)), &self.matrix.whole(pages))
    }

    fn work(
        &self,
        core: &mut Core<'_>,
        tiles: &Tiled<ByColumns<'_>>,
        panel: &RowPanel<'_>,
    ) -> Result<(), TaskError> {
        if core.chip.staged {
            self.staged(core, tiles, panel)
        } else {
            self.direct(core, tiles, panel)
        }
    }

    /// The weights are used in place.
    fn direct(
        &self,
        core: &mut Core<'_>,
        tiles: &Tiled<ByColumns<'_>>,
        panel: &RowPanel<'_>,
    ) -> Result<(), TaskError> {
        while let Some((rows, out)) = tiles.claim(core) {
            // The kernel prefetches past the tile, into what this core will most likely claim next.
            self.tile(core, panel.tile(&tiles.with_lookahead(&rows)).map(Area::as_slice), out)?;
        }
        Ok(())
    }

    /// Double buffering: DMA fetches the next tile while the core multiplies this one.
    fn staged<'c>(
        &self,
        core: &mut Core<'c>,
        tiles: &Tiled<ByColumns<'_>>,
        panel: &RowPanel<'_>,
    ) -> Result<(), TaskError> {
        let [data_bytes, scale_bytes] = self.matrix.row_bytes();
        let block_bytes = self.blocking.weight_rows * (data_bytes + scale_bytes);
        let mut blocks = Pool::<2>::new(&mut core.stack, block_bytes)?;
        let fetch = |core: &Core<'c>, blocks: &mut Pool<'c, 2>| {
            let Some((rows, out)) = tiles.claim(core) else { return Ok(None) };
            core.prefetch(panel.tile(&rows), blocks.alloc()?).map(|it| Some((it, out)))
        };
        let mut next = fetch(core, &mut blocks)?;
        while let Some((prefetch, out)) = next {
            next = fetch(core, &mut blocks)?;
            let block = prefetch.wait(core)?;
            self.tile(core, block.split_at(out.width() * data_bytes).into(), out)?;
            blocks.free(block);
        }
        Ok(())
    }

    /// Multiplies by a weight row for each column of `out`.
    fn tile(
        &self,
        core: &mut Core<'_>,
        [data, scales]: [&[u8]; 2],
        mut out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let columns = self.matrix.columns();
        let weights = WeightTile { ty: self.matrix.ty, rows: out.width(), columns, data, scales };
        for first in (0..out.row_count()).step_by(self.blocking.activation_rows) {
            let group = first..out.row_count().min(first + self.blocking.activation_rows);
            let mut core = core.frame();
            let packed = core.read(self.packed.rows(group.clone()))?;
            let result = core.stack.alloc(group.len() * weights.rows)?;
            core.kernels.matmul(weights, self.packing, packed, result, &mut core.stack.frame());
            core.count(Work::MultiplyAdds(result.len() * columns));
            epilogue(&mut core, out.reborrow().rows(group), result, self.epilogue, self.scale)?;
        }
        Ok(())
    }
}
