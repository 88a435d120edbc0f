//! Cuts GEMMs into tiles for the matrix engine. Each of its queues gets a share of the result.

use forebay_shared::device::{Failure, GemmLayout};
use forebay_shared::program::Epilogue;
use forebay_shared::weight::WeightType;

use super::matrix::{Matrix, RowPanel};
use crate::executor::engine::{
    Attached, Blocking, Destination, Pipeline, RowSerial, Staging, Tile, cut,
};
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::kernels::Shape;
use crate::memory::split::{ByCells, ByColumnsInTurn, Cuts, Grid, GridCell, Walk};
use crate::memory::{Area, AreaMut};

/// One `[N, K]` matrix times some packed rows.
#[derive(Clone, Copy)]
pub(super) struct EngineGemm<'a> {
    pub matrix: Matrix,
    pub packed: Area<'a>,
    /// That of the first packed row.
    pub serial: RowSerial,
    pub epilogue: Epilogue,
    pub scale: f32,
}

/// Multiplies a matrix, as its pages come.
pub(super) fn multiply(
    step: &mut Step<'_, '_>,
    engine: &Attached<'_>,
    gemm: EngineGemm<'_>,
    mut out: AreaMut<'_>,
) -> Result<(), Failure> {
    gemm.matrix.for_each_long_panel(step, |workers, panel| {
        let out = out.reborrow().columns(panel.rows.clone());
        multiply_panels(workers, engine, &|_| (gemm, panel.clone()), &mut [out])
    })
}

/// Multiplies whole matrices of one shape in one pipeline. `pages` are all of theirs, in order.
pub(super) fn multiply_group<'a>(
    workers: &mut Workers<'_>,
    engine: &Attached<'_>,
    gemm: &(dyn Fn(usize) -> EngineGemm<'a> + Sync),
    pages: &'a [HeldPage<'a>],
    outputs: &mut [AreaMut<'_>],
) -> Result<(), Failure> {
    let each = pages.len() / outputs.len();
    let panel = |index: usize| {
        let gemm = gemm(index);
        (gemm, gemm.matrix.whole(&pages[index * each..][..each]))
    };
    multiply_panels(workers, engine, &panel, outputs)
}

/// Each output has a GEMM and a row panel, and a column for each row of that.
fn multiply_panels<'a>(
    workers: &mut Workers<'_>,
    engine: &Attached<'_>,
    panels: &(dyn Fn(usize) -> (EngineGemm<'a>, RowPanel<'a>) + Sync),
    outputs: &mut [AreaMut<'_>],
) -> Result<(), Failure> {
    let matrix = panels(0).0.matrix;
    let width = outputs[0].width();
    let columns = outputs.len() * width;
    let queues = queues(workers, engine);
    let share = share(columns, queues, engine).min(width);
    let mut max = Shape { m: 1, n: share.min(matrix.tile_boundary()), k: matrix.columns() };
    let mut staging = Staging::default();
    for (gemm, panel) in (0..outputs.len()).map(panels) {
        max.m = max.m.max(gemm.packed.row_count());
        workers.engine.count(Shape { m: gemm.packed.row_count(), n: width, k: max.k });
        staging.activations |= !engine.reads_parts(&gemm.packed, gemm.packed.stride());
        staging.weights |= panel.planes().any(|(page, row)| !engine.reads_parts(&page, row));
    }
    staging.shared_rows = (outputs.len() == 1).then_some(max.m);
    let blocking = Blocking { layout: GemmLayout::Nt, ty: matrix.ty, max, staging };
    let blocking = blocking.fitted(engine, workers.scratch_bytes());
    let pins = workers.engine.pins();
    let boundary = matrix.tile_boundary();

    let tiles = Tiles::new(columns).sized(share, share).with_boundary(width);
    workers.parallel_for_on(queues, tiles, ByColumnsInTurn::new(outputs, width), |core, tiles| {
        Pipeline::run(core, engine, blocking, |core, pipeline| {
            while let Some((claimed, mut rest)) = tiles.claim(core) {
                let (gemm, panel) = panels(claimed.start / width);
                let mut first = claimed.start % width;
                while rest.width() > 0 {
                    let n =
                        blocking.next_width(engine, rest.width()).min(boundary - first % boundary);
                    let [weights, scales] = panel.tile(&(first..first + n));
                    let weights = weights.in_rows_of(matrix.row_bytes()[0]);
                    let mut out = rest.split_off_columns(n);
                    for rows in cut(gemm.packed.row_count(), blocking.max.m) {
                        let m = rows.len();
                        let out = Some(out.split_off_rows(m));
                        let tile = Tile {
                            shape: Shape { m, n, k: max.k },
                            activations_id: gemm.serial.after(rows.start).activations_id(m),
                            operands: [gemm.packed.rows(rows), weights, scales],
                            pinned: pins.then(|| panel.key(first)),
                            destination: Destination {
                                out,
                                epilogue: gemm.epilogue,
                                scale: gemm.scale,
                            },
                        };
                        pipeline.push(core, tile)?;
                    }
                    first += n;
                }
            }
            Ok(())
        })
    })
}

/// Adds `input` times a `[K, N]` matrix to `out`, which starts from zeros if it `is_fresh`.
pub(super) fn accumulate(
    step: &mut Step<'_, '_>,
    engine: &Attached<'_>,
    input: Area<'_>,
    matrix: Matrix,
    mut out: AreaMut<'_>,
    is_fresh: bool,
) -> Result<(), Failure> {
    matrix.for_each_long_panel(step, |workers, panel| {
        let is_fresh = is_fresh && panel.rows.start == 0;
        accumulate_panel(workers, engine, input, panel, out.reborrow(), is_fresh)
    })
}

fn accumulate_panel(
    workers: &mut Workers<'_>,
    engine: &Attached<'_>,
    input: Area<'_>,
    panel: &RowPanel<'_>,
    out: AreaMut<'_>,
    is_fresh: bool,
) -> Result<(), Failure> {
    let matrix = panel.matrix;
    let input = input.columns(panel.rows.clone());
    let per_page = matrix.rows_per_page();
    let page = |index: usize| {
        let terms = index * per_page..panel.rows.len().min((index + 1) * per_page);
        let weights = panel.tile(&terms)[0].in_rows_of(matrix.row_bytes()[0]);
        [input.columns(terms), weights]
    };
    let parts = panel.rows.len().div_ceil(per_page);
    let sum = Sum { layout: GemmLayout::Nn, ty: matrix.ty, parts, part: &page };
    sum.add_to(workers, engine, out, is_fresh)
}

/// Stores `gradient^T input` in `out`.
pub(super) fn weight_gradient(
    workers: &mut Workers<'_>,
    engine: &Attached<'_>,
    gradient: Area<'_>,
    input: Area<'_>,
    out: AreaMut<'_>,
) -> Result<(), Failure> {
    let part = &|_| [gradient, input];
    Sum { layout: GemmLayout::Tn, ty: WeightType::F32, parts: 1, part }
        .add_to(workers, engine, out, true)
}

/// A GEMM that is split along `K`. The cores add the engine's partial sums in the order of `K`.
struct Sum<'s, 'a> {
    layout: GemmLayout,
    ty: WeightType,
    parts: usize,
    /// The activations and the weights of a run of terms. Each row of the weights is one term.
    part: &'s (dyn Fn(usize) -> [Area<'a>; 2] + Sync),
}

impl Sum<'_, '_> {
    fn add_to(
        &self,
        workers: &mut Workers<'_>,
        engine: &Attached<'_>,
        out: AreaMut<'_>,
        is_fresh: bool,
    ) -> Result<(), Failure> {
        let Self { layout, ty, parts, part } = *self;
        let queues = queues(workers, engine);
        let n = share(out.width(), queues, engine).min(out.width());
        let mut max = Shape { m: out.row_count(), n, k: 1 };
        let mut staging = Staging::default();
        for [activations, weights] in (0..parts).map(part) {
            max.k = max.k.max(weights.row_count());
            workers.engine.count(Shape { m: max.m, n: out.width(), k: weights.row_count() });
            staging.activations |= !engine.reads_parts(&activations, size_of::<f32>());
            staging.weights |= !engine.reads_parts(&weights, ty.row_bytes(1));
        }
        let blocking =
            Blocking { layout, ty, max, staging }.fitted(engine, workers.scratch_bytes());
        let grid = Grid {
            rows: Cuts::every(blocking.max.m, out.row_count()),
            columns: Cuts::every(blocking.max.n, out.width()),
            walk: Walk::ColumnsUpwards,
        };
        let tiles = Tiles::new(grid.items()).sized(1, 1);
        workers.parallel_for_on(queues, tiles, ByCells::new(out, grid), |core, tiles| {
            Pipeline::run(core, engine, blocking, |core, pipeline| {
                while let Some((item, out)) = tiles.claim(core) {
                    let GridCell { rows, columns } = grid.cell(item.start);
                    let bytes = ty.row_bytes(columns.start)..ty.row_bytes(columns.end);
                    let mut out = Some(out);
                    for [activations, weights] in (0..parts).map(part) {
                        for terms in cut(weights.row_count(), blocking.max.k) {
                            let shape = Shape { m: rows.len(), n: columns.len(), k: terms.len() };
                            let activations = if layout == GemmLayout::Tn {
                                activations.rows(terms.clone()).columns(rows.clone())
                            } else {
                                activations.rows(rows.clone()).columns(terms.clone())
                            };
                            let weights = weights.rows(terms).bytes(bytes.clone());
                            let stores = is_fresh && out.is_some();
                            let epilogue = if stores { Epilogue::STORE } else { Epilogue::ADD };
                            let tile = Tile {
                                shape,
                                operands: [activations, weights, weights.bytes(0..0)],
                                activations_id: None,
                                pinned: None,
                                destination: Destination { out: out.take(), epilogue, scale: 1.0 },
                            };
                            pipeline.push(core, tile)?;
                        }
                    }
                }
                Ok(())
            })
        })
    }
}

fn queues(workers: &Workers<'_>, engine: &Attached<'_>) -> usize {
    workers.chip().cores.min(engine.capabilities.queues as usize)
}

/// One queue's share of so many columns.
fn share(columns: usize, queues: usize, engine: &Attached<'_>) -> usize {
    columns.div_ceil(queues).next_multiple_of(engine.capabilities.n_multiple.max(1) as usize)
}
