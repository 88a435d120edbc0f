//! Tree attention: each branch row attends to its ancestors, with the bits that it would have in a
//! chain.
//!
//! Those bits depend on where a position lies in its block, so a mask over siblings would change
//! them. A row instead folds the cache's blocks up to the one in which it forks from the trunk. It
//! builds that block and any later one in scratch, with its ancestors at their true positions.
//! Nothing of a branch stays in the cache.

use core::array;
use core::ops::Range;

use forebay_shared::device::Failure;

use super::{AttentionTask, BLOCK};
use crate::executor::branches::Branches;
use crate::executor::fault::TaskError;
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{KvBlock, Softmax};
use crate::memory::split::{ByCells, Cuts, Grid, Walk};
use crate::memory::{Area, AreaMut};

/// The most query heads in one call of the kernel.
const MAX_GROUP: usize = 8;

/// Runs `task`, whose sequence has the branch rows, once the trunk's rows are in the held blocks.
pub(super) fn attend(
    task: &AttentionTask<'_>,
    branches: &Branches,
    workers: &mut Workers<'_>,
    pages: &mut [HeldPage<'_>],
    mut out: AreaMut<'_>,
    mut softmax: AreaMut<'_>,
) -> Result<(), Failure> {
    let before_forks = AttentionTask { is_last: false, blocks: task.blocks.clone(), ..*task };
    before_forks.run(workers, pages, out.reborrow(), softmax.reborrow())?;

    let heads = task.sequence.kv_heads();
    let grid = Grid {
        rows: Cuts::every(1, out.row_count()),
        columns: Cuts::every(1, heads),
        walk: Walk::ColumnsUpwards,
    };
    let outputs = (ByCells::new(out, grid), ByCells::new(softmax, grid));
    let pages = &*pages;
    workers.parallel_for(Tiles::new(grid.items()), outputs, |core, tiles| {
        tiles.for_each(core, |core, item, (out, softmax)| {
            let cell = grid.cell(item);
            let tile = Tile { task, branches, row: cell.rows.start, head: cell.columns.start };
            tile.run(core, pages, out, softmax)
        })
    })
}

/// One KV head of one branch row.
struct Tile<'a> {
    task: &'a AttentionTask<'a>,
    branches: &'a Branches,
    row: usize,
    head: usize,
}

impl Tile<'_> {
    fn run(
        &self,
        core: &mut Core<'_>,
        pages: &[HeldPage<'_>],
        mut out: AreaMut<'_>,
        mut softmax: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let sequence = self.task.sequence;
        let held = &self.task.blocks;
        let head_bytes = sequence.kv_type.head_block_bytes(sequence.head_dim());
        let first = held.start.max(self.branches.fork_position(self.row) / BLOCK);
        let end = self.branches.position(self.row) / BLOCK + 1;
        // A branch may reach beyond the trunk's last block.
        for block in first..if self.task.is_last { end } else { end.min(held.end) } {
            let mut core = core.frame();
            let bytes = match pages.get(self.task.held_index(block)) {
                Some(page) => core.load(page.area().in_rows_of(head_bytes).row(self.head))?,
                None => core.stack.alloc(head_bytes)?,
            };
            self.store_ancestors(&mut core, block, bytes)?;
            let block = KvBlock { first_position: block * BLOCK, bytes };
            self.fold(&mut core, block, out.reborrow(), softmax.reborrow())?;
        }
        if !self.task.is_last {
            return Ok(());
        }
        let kernels = core.kernels;
        let states: &[Softmax] = core.read(softmax.shared())?;
        core.update(out, |sums: &mut [f32]| {
            kernels.finish_softmax(sequence.head_dim(), sums, states);
        })
    }

    /// Writes the keys and values of the row and of its ancestors over those of the trunk.
    fn store_ancestors(
        &self,
        core: &mut Core<'_>,
        block: u32,
        bytes: &mut [u8],
    ) -> Result<(), TaskError> {
        let sequence = self.task.sequence;
        let positions = (0..=self.branches.position(self.row)).rev();
        for (row, position) in self.branches.path(self.row).zip(positions) {
            if position / BLOCK == block {
                let mut core = core.frame();
                let key = core.read(self.of_head(sequence.key, row))?;
                let value = core.read(self.of_head(sequence.value, row))?;
                core.kernels.store_kv_as(
                    sequence.kv_type,
                    bytes,
                    (position % BLOCK) as usize,
                    key,
                    value,
                );
            }
        }
        Ok(())
    }

    fn fold(
        &self,
        core: &mut Core<'_>,
        block: KvBlock<'_>,
        out: AreaMut<'_>,
        softmax: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let sequence = self.task.sequence;
        let head_dim = sequence.head_dim();
        let window = sequence.window_at(self.branches.position(self.row));
        let visible: [Range<u32>; MAX_GROUP] = array::from_fn(|_| window.clone());
        let queries: &[f32] = core.read(self.of_head(sequence.query, self.row))?;
        let sums = core.load::<f32>(out.shared())?;
        let states = core.load::<Softmax>(softmax.shared())?;
        for (first, states) in (0..).step_by(MAX_GROUP).zip(states.chunks_mut(MAX_GROUP)) {
            let values = first * head_dim..(first + states.len()) * head_dim;
            core.kernels.attend_as(
                sequence.kv_type,
                head_dim,
                sequence.op.scale,
                &queries[values.clone()],
                &visible[..states.len()],
                &[block],
                &mut sums[values],
                states,
            );
        }
        core.store(softmax, states)?;
        core.store(out, sums)
    }

    /// This KV head's columns of one row of an input.
    fn of_head<'r>(&self, input: Area<'r>, row: usize) -> Area<'r> {
        let width = input.width() / self.task.sequence.kv_heads();
        input.row(row).columns(self.head * width..(self.head + 1) * width)
    }
}
