//! Decode attention on more cores than it has KV heads. One row takes the held blocks in three
//! parallel-fors, which pass their results on in shared scratch:
//!
//! | phase | a tile | reads |
//! |---|---|---|
//! | scores | a KV head and a run of positions | those keys |
//! | softmax | a query head | its scores |
//! | values | a KV head and some of its columns | those values |
//!
//! Unlike split-K (flash-decoding), this keeps the order of every sum, and no second accumulator
//! outlives the held blocks. So the bits are those of a tile that has a whole head, and each set of
//! held blocks may go either way.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::kv::KvType;
use forebay_shared::weight::KV_BLOCK_POSITIONS;
use heapless::Vec;

use super::{AttentionTask, BLOCK, Sequence};
use crate::executor::fault::TaskError;
use crate::executor::pages::{MAX_HELD, MAX_HELD_BLOCKS};
use crate::executor::parallel_for::{IS_FOR_MANY_CORES, Workers};
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{BlockScores, KvBlock, SeenBlocks, Softmax};
use crate::memory::split::{ByCells, ByRows, Cuts, Grid, GridCell, Walk};
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;
use crate::work_counter::Work;

/// The multiply-adds that the busiest core must be spared, to repay further barriers.
const MIN_SAVING: usize = 1 << 18;

/// Blocks in a tile of scores.
const RUN_BLOCKS: usize = 4;

/// What a query head has in shared scratch for each block: its scores and its decay.
const BLOCK_BYTES: usize = size_of::<BlockScores>() + size_of::<f32>();

/// Whether so many tiles leave a third of the cores idle, and two at least.
fn are_few(tiles: usize, cores: usize) -> bool {
    2 * cores >= 3 * tiles && cores >= tiles + 2
}

/// Whether it pays to cut each of `tiles` further, if they have `multiply_adds` in all.
pub(super) fn pays(cores: usize, tiles: usize, multiply_adds: usize) -> bool {
    are_few(tiles, cores) && multiply_adds / tiles - multiply_adds / cores >= MIN_SAVING
}

/// The most blocks that a sequence can take in phases: 0 if it has tiles enough. A staged board would
/// have to fetch each block once for its keys, and again for each range of columns.
fn capacity(sequence: &Sequence<'_>, workers: &Workers<'_>) -> usize {
    let chip = workers.chip();
    let tiles = sequence.query.row_count() * sequence.kv_heads();
    if !IS_FOR_MANY_CORES || chip.staged || !are_few(tiles, chip.cores) {
        return 0;
    }
    workers.max_shared_bytes() / sequence.query_heads() / ALIGN * ALIGN / BLOCK_BYTES
}

/// How many of a sequence's blocks to hold at a time. More repay the phases' barriers better.
pub(super) fn max_held(sequence: &Sequence<'_>, workers: &Workers<'_>) -> usize {
    capacity(sequence, workers).clamp(MAX_HELD, MAX_HELD_BLOCKS)
}

/// Whether [`attend`] can run `task`, and gains on a tile for each row and head.
pub(super) fn suits(task: &AttentionTask<'_>, workers: &Workers<'_>) -> bool {
    let rows = task.sequence.query.row_count();
    let tiles = rows * task.sequence.kv_heads();
    IS_FOR_MANY_CORES
        && task.blocks.len() <= capacity(task.sequence, workers)
        && (0..rows).all(|row| pays(workers.chip().cores, tiles, task.multiply_adds(row)))
}

/// Folds the held blocks, which have a row for each KV head, into each row in turn.
pub(super) fn attend(
    task: &AttentionTask<'_>,
    workers: &mut Workers<'_>,
    cache: &[AreaMut<'_>],
    mut out: AreaMut<'_>,
    mut softmax: AreaMut<'_>,
) -> Result<(), Failure> {
    let row_bytes = (task.blocks.len() * BLOCK_BYTES).next_multiple_of(ALIGN);
    workers.with_shared_scratch(row_bytes * task.sequence.query_heads(), |workers, mut shared| {
        (0..out.row_count()).try_for_each(|index| {
            let row = Row {
                task,
                cache,
                query: task.sequence.query.row(index),
                visible: task.sequence.visible(index),
                blocks: task.seen_by(index),
            };
            let mut decays = shared.reborrow().in_rows_of(row_bytes);
            let mut scores = decays.split_off_columns(row.blocks.len() * KV_BLOCK_POSITIONS);
            let mut decays = decays.columns(0..row.blocks.len());
            let mut states = softmax.reborrow().row(index).in_rows_of(size_of::<Softmax>());
            let sums = out.reborrow().row(index).in_rows_of(4 * task.sequence.head_dim());

            row.score(workers, scores.reborrow())?;
            row.exponentiate(workers, scores.reborrow(), decays.reborrow(), states.reborrow())?;
            row.weigh(workers, scores.shared(), decays.shared(), states.shared(), sums)
        })
    })
}

/// One row of a step. The areas that its methods take have a row for each query head.
struct Row<'a> {
    task: &'a AttentionTask<'a>,
    cache: &'a [AreaMut<'a>],
    query: Area<'a>,
    visible: Range<u32>,
    /// The held blocks that it sees: one at least.
    blocks: Range<u32>,
}

impl Row<'_> {
    fn score(&self, workers: &mut Workers<'_>, scores: AreaMut<'_>) -> Result<(), Failure> {
        let sequence = self.task.sequence;
        let head_dim = sequence.head_dim();
        let grid = Grid {
            rows: Cuts::every(sequence.group(), scores.row_count()),
            columns: Cuts::every(RUN_BLOCKS, self.blocks.len()),
            walk: Walk::RowsDownwards,
        };
        let tiles = Tiles::new(grid.items()).partitioned(workers.chip().cores);
        workers.parallel_for(tiles, ByCells::new(scores, grid), |core, tiles| {
            tiles.for_each(core, |core, item, mut scores| {
                let GridCell { rows: heads, columns: run } = grid.cell(item);
                let values = heads.start * head_dim..heads.end * head_dim;
                let queries: &[f32] = core.read(self.query.columns(values))?;
                let count = heads.len() * run.len() * KV_BLOCK_POSITIONS;
                core.count(Work::MultiplyAdds(count * head_dim));
                core.count(Work::Moved(count));
                // This core will most likely claim the next run too.
                let with_next = run.start..self.blocks.len().min(run.end + 1);
                let blocks = self.head_blocks(heads.start / sequence.group(), with_next);
                let blocks = self.seen(&blocks);
                core.kernels.score_blocks(blocks, run.len(), queries, |query, block, found| {
                    let row = scores.reborrow().row(query).into_slice();
                    bytemuck::cast_slice_mut(row)[block] = *found;
                });
                Ok(())
            })
        })
    }

    fn exponentiate(
        &self,
        workers: &mut Workers<'_>,
        scores: AreaMut<'_>,
        decays: AreaMut<'_>,
        states: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let tiles = Tiles::new(scores.row_count());
        let outputs = ((ByRows::new(scores), ByRows::new(decays)), ByRows::new(states));
        workers.parallel_for(tiles, outputs, |core, tiles| {
            tiles.for_each(core, |core, head, ((scores, decays), stored)| {
                let state = core.load::<Softmax>(stored.shared())?;
                if self.task.is_first {
                    self.task.sequence.start_softmax(core, head..head + 1, state)?;
                }
                core.count(Work::Moved(scores.width()));
                core.count(Work::Transformed(scores.width()));
                core.kernels.exponentiate_blocks(
                    self.task.sequence.op.scale,
                    &self.visible,
                    self.blocks.start * BLOCK,
                    bytemuck::cast_slice_mut(scores.into_slice()),
                    bytemuck::cast_slice_mut(decays.into_slice()),
                    &mut state[0],
                );
                core.store(stored, state)
            })
        })
    }

    fn weigh(
        &self,
        workers: &mut Workers<'_>,
        weights: Area<'_>,
        decays: Area<'_>,
        states: Area<'_>,
        out: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let sequence = self.task.sequence;
        let cores = workers.chip().cores;
        let grid = value_grid(sequence.kv_heads(), sequence.group(), sequence.head_dim(), cores);
        let tiles = Tiles::new(grid.items()).sized(1, 1);
        workers.parallel_for(tiles, ByCells::new(out, grid), |core, tiles| {
            tiles.for_each(core, |core, item, out| {
                let GridCell { rows: heads, columns } = grid.cell(item);
                let sums = core.load::<f32>(out.shared())?;
                if self.task.is_first {
                    sums.fill(0.0);
                }
                let count = heads.len() * weights.width();
                core.count(Work::MultiplyAdds(count * columns.len()));
                core.count(Work::Moved(count));
                let blocks = self.head_blocks(heads.start / sequence.group(), 0..self.blocks.len());
                let get = |query: usize, block: usize| {
                    let weights = weights.row(heads.start + query).as_slice();
                    let decays = decays.row(heads.start + query).as_slice();
                    (&bytemuck::cast_slice(weights)[block], bytemuck::cast_slice(decays)[block])
                };
                core.kernels.weigh_blocks(self.seen(&blocks), columns, get, sums);
                self.finish(core, states.rows(heads), sums)?;
                core.store(out, sums)
            })
        })
    }

    /// After the last block, divides each query's sums by the sum of its weights.
    fn finish(
        &self,
        core: &mut Core<'_>,
        states: Area<'_>,
        sums: &mut [f32],
    ) -> Result<(), TaskError> {
        if self.task.is_last {
            let states: &[Softmax] = core.read(states)?;
            core.kernels.finish_softmax(sums.len() / states.len(), sums, states);
        }
        Ok(())
    }

    /// One KV head's part of `some` blocks, which count from the first that the row sees.
    fn head_blocks(&self, head: usize, some: Range<usize>) -> Vec<KvBlock<'_>, MAX_HELD_BLOCKS> {
        let blocks = some.map(|index| self.blocks.start + index as u32).map(|block| KvBlock {
            first_position: block * BLOCK,
            bytes: self.cache[self.task.held_index(block)].shared().row(head).as_slice(),
        });
        blocks.collect()
    }

    fn seen<'b>(&'b self, blocks: &'b [KvBlock<'b>]) -> SeenBlocks<'b> {
        let sequence = self.task.sequence;
        let head_dim = sequence.head_dim();
        SeenBlocks { ty: sequence.kv_type, head_dim, visible: &self.visible, blocks }
    }
}

/// Cuts the query heads and their columns into the tiles with which `cores` finish first. A range of
/// columns is whole Q8_0 groups, and so whole cache lines of F16. Cutting a KV head's queries apart
/// costs more, because each tile then widens the same values.
fn value_grid(kv_heads: usize, group: usize, head_dim: usize, cores: usize) -> Grid {
    /// Loading and widening a value takes as long as its multiply-adds for this many queries.
    const WIDENING: usize = 2;

    let heights = (1..=group).rev().filter(|&height| group.is_multiple_of(height));
    let widths = (1..=head_dim.div_ceil(KvType::GROUP)).rev().map(|it| it * KvType::GROUP);
    let shapes = heights.flat_map(|height| widths.clone().map(move |width| (height, width)));
    let time = |&(height, width): &(usize, usize)| {
        let tiles = kv_heads * (group / height) * head_dim.div_ceil(width);
        tiles.div_ceil(cores) * (height + WIDENING) * width.min(head_dim)
    };
    let (height, width) = shapes.min_by_key(time).unwrap_or((group, head_dim));
    Grid {
        rows: Cuts::every(height, kv_heads * group),
        columns: Cuts::every(width, head_dim),
        walk: Walk::RowsDownwards,
    }
}
