//! Products with weights stored `[N, K]`, for one row or for many.
//!
//! A tile is a run of weight rows. One core multiplies it with every activation row, so each weight
//! crosses the memory bus once, whatever the number of tokens.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Epilogue, MatMul, Pack};
use forebay_shared::weight::ActivationFormat;

use super::epilogue::epilogue;
use super::matrix::{Matrix, RowPanel};
use super::norm::HeldNorm;
use super::rows::row_tiles;
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;
use crate::executor::worker::{Core, Prefetch};
use crate::kernels::{Kernels, Packing, WeightTile};
use crate::memory::Area;
use crate::sram::{ALIGN, OutOfSram, Pool};

/// The same for a `Pack` and for the products that read it.
pub(super) struct Packer {
    kernels: Kernels,
    format: ActivationFormat,
    columns: usize,
    for_kernel: usize,
}

impl Packer {
    pub fn new(workers: &Workers<'_>, format: ActivationFormat, columns: usize) -> Self {
        let for_kernel = workers.scratch_bytes() / if workers.chip().staged { 4 } else { 1 };
        Self { kernels: workers.chip().kernels, format, columns, for_kernel }
    }

    pub fn of(&self, rows: usize) -> Packing {
        self.kernels.packing(self.format, self.columns, rows, self.for_kernel)
    }
}

pub(super) fn pack<'a>(
    step: &mut Step<'_, 'a>,
    op: &Pack,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let (input, out) = (operands.area(op.input)?, operands.area(op.out)?);
    let packing = Packer::new(step.workers, format, input.width()).of(input.row_count());
    let norm =
        op.norm.weight.get().map(|_| HeldNorm::acquire(step, operands, op.norm)).transpose()?;
    step.workers.parallel_for(row_tiles(input), &|core, tiles| {
        let (kernels, norm) =
            (core.kernels, norm.as_ref().map(|norm| norm.decode(core)).transpose()?);
        core.for_each(tiles, |core, row| {
            let values = match &norm {
                Some(norm) => {
                    let values = core.load(input.row(row))?;
                    norm.apply(values);
                    values
                }
                None => core.read(input.row(row))?,
            };
            core.update(out.row(row), |out| kernels.pack(packing, values, out))
        })
    })?;
    if let Some(norm) = norm {
        norm.release(step);
    }
    Ok(())
}

pub(super) fn multiply<'a>(
    step: &mut Step<'_, 'a>,
    op: &MatMul,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let matrix = Matrix::new(operands.weight(op.weight)?, 0);
    let (packed, out) = (operands.area(op.packed)?, operands.area(op.out)?);
    let packing = Packer::new(step.workers, matrix.ty.activation_format(), matrix.columns())
        .of(packed.row_count());
    Gemm::new(step.workers, matrix, packing, [packed, out], (op.merge, op.scale)).run(step)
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
        let (chip, quarter) =
            (workers.chip(), workers.scratch_bytes().saturating_sub(8 * ALIGN) / 4);
        let wish = chip.kernels.tile_rows(matrix.ty, packing);
        let mut weight_rows = wish.most.min(matrix.tile_boundary()).min(quarter / 8);
        let mut activation_rows = packed.row_count();
        if chip.staged {
            weight_rows = weight_rows.min(quarter / (2 * matrix.row_bytes().iter().sum::<usize>()));
        }
        if !chip.reaches(packed) {
            activation_rows = activation_rows.min(quarter / packed.row_bytes());
        }
        let weight_rows = weight_rows.max(1);
        // One more row of results' width is for a staged merge.
        activation_rows =
            activation_rows.min((quarter / (4 * weight_rows)).saturating_sub(1)).max(1);
        // Groups of equal height, since a low last one would use the weights' panel badly.
        let activation_rows =
            packed.row_count().div_ceil(packed.row_count().div_ceil(activation_rows));
        Self { multiple: wish.multiple, weight_rows, activation_rows }
    }
}

/// One matrix times some packed rows.
pub(super) struct Gemm<'a> {
    epilogue: (Epilogue, f32),
    matrix: Matrix,
    packing: Packing,
    packed: Area<'a>,
    out: Area<'a>,
    blocking: Blocking,
}

impl<'a> Gemm<'a> {
    pub fn new(
        workers: &Workers<'_>,
        matrix: Matrix,
        packing: Packing,
        [packed, out]: [Area<'a>; 2],
        epilogue: (Epilogue, f32),
    ) -> Self {
        let blocking = Blocking::new(workers, matrix, packing, packed);
        Self { epilogue, matrix, packing, packed, out, blocking }
    }

    /// Tiles are best a multiple of this many weight rows.
    pub fn row_multiple(&self) -> usize {
        self.blocking.multiple
    }

    /// All of it, on all cores, as its pages come.
    pub fn run(&self, step: &mut Step<'_, 'a>) -> Result<(), Failure> {
        let Blocking { multiple, weight_rows, .. } = self.blocking;
        self.matrix.for_each_row_panel(step, |workers, panel| {
            let tiles = Tiles::new(panel.rows.len())
                .sized(multiple, weight_rows)
                .with_boundary(self.matrix.tile_boundary())
                .partitioned(workers.chip().cores);
            workers.parallel_for(tiles, &|core, tiles| self.work(core, tiles, panel))
        })
    }

    /// Some weight rows, on one core. `pages` are all of the matrix's.
    pub fn run_alone(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'a>],
        rows: Range<usize>,
    ) -> Result<(), OutOfSram> {
        let max = self.blocking.weight_rows;
        let tiles = Tiles::of(rows).sized(max, max).with_boundary(self.matrix.tile_boundary());
        self.work(core, &tiles, &self.matrix.whole(pages))
    }

    fn work(
        &self,
        core: &mut Core<'_>,
        tiles: &Tiles,
        panel: &RowPanel<'_, '_>,
    ) -> Result<(), OutOfSram> {
        if core.chip.staged {
            self.staged(core, tiles, panel)
        } else {
            self.direct(core, tiles, panel)
        }
    }

    /// The weights are used where they lie.
    fn direct(
        &self,
        core: &mut Core<'_>,
        tiles: &Tiles,
        panel: &RowPanel<'_, '_>,
    ) -> Result<(), OutOfSram> {
        while let Some(rows) = core.claim(tiles) {
            // The kernel prefetches past the tile, into what this core will most likely claim next.
            self.tile(
                core,
                panel,
                &rows,
                panel.tile(&tiles.with_lookahead(&rows)).map(Area::borrow),
            )?;
        }
        Ok(())
    }

    /// The copy engine fetches the next tile while the core multiplies this one.
    fn staged<'c>(
        &self,
        core: &mut Core<'c>,
        tiles: &Tiles,
        panel: &RowPanel<'_, '_>,
    ) -> Result<(), OutOfSram> {
        let [data_bytes, scale_bytes] = self.matrix.row_bytes();
        let block_bytes = self.blocking.weight_rows * (data_bytes + scale_bytes);
        let mut blocks = Pool::<2>::new(&mut core.stack, block_bytes)?;
        let fetch = |core: &Core<'c>, blocks: &mut Pool<'c, 2>| {
            let start = |rows| {
                Ok::<(Prefetch<'c>, _), _>((
                    core.prefetch(panel.tile(&rows), blocks.alloc()?),
                    rows,
                ))
            };
            core.claim(tiles).map(start).transpose()
        };
        let mut next = fetch(core, &mut blocks)?;
        while let Some((prefetch, rows)) = next {
            next = fetch(core, &mut blocks)?;
            let block = prefetch.wait();
            self.tile(core, panel, &rows, block.split_at(rows.len() * data_bytes).into())?;
            blocks.free(block);
        }
        Ok(())
    }

    fn tile(
        &self,
        core: &mut Core<'_>,
        panel: &RowPanel<'_, '_>,
        rows: &Range<usize>,
        [data, scales]: [&[u8]; 2],
    ) -> Result<(), OutOfSram> {
        let (ty, columns) = (self.matrix.ty, self.matrix.columns());
        let weights = WeightTile { ty, rows: rows.len(), columns, data, scales };
        let out = self.out.columns(panel.rows.start + rows.start..panel.rows.start + rows.end);
        for first in (0..out.row_count()).step_by(self.blocking.activation_rows) {
            let group = first..out.row_count().min(first + self.blocking.activation_rows);
            let mut core = core.frame();
            let packed = core.read(self.packed.rows(group.clone()))?;
            let result = core.stack.alloc(group.len() * rows.len())?;
            core.kernels.matmul(weights, self.packing, packed, result, &mut core.stack.frame());
            epilogue(&mut core, out.rows(group), result, self.epilogue.0, self.epilogue.1)?;
        }
        Ok(())
    }
}
