//! The collectives of tensor parallelism: all-gather, broadcast and all-reduce. Each round moves as
//! many rows as an exchange buffer holds.

use forebay_shared::device::Failure;
use forebay_shared::program::{CollectiveOp, Epilogue, Exchange};

use super::rows::row_tiles;
use crate::executor::epilogue::epilogue;
use crate::executor::operands::Operands;
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::memory::split::ByRows;
use crate::memory::{Area, AreaMut};

pub(super) fn exchange(
    step: &mut Step<'_, '_>,
    op: &Exchange,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut all = operands.write(op.values);
    let exchange = step.peers.exchange();
    let is_reduce = op.fold == CollectiveOp::ALL_REDUCE;
    let shards = (0..).zip(op.widths).filter(|&(_, width)| width > 0);
    let shards = shards.scan(0, |next, (chip, width)| {
        let first = if is_reduce { 0 } else { *next };
        *next = first + width as usize;
        Some((chip, first..*next))
    });

    let height = (exchange.slot_words / op.widest()).max(1) as usize;
    while all.row_count() > 0 {
        let rows = height.min(all.row_count());
        let mut values = all.split_off_rows(rows);
        let mut words = 0;
        if let Some((_, columns)) = shards.clone().find(|(chip, _)| *chip == exchange.chip) {
            words = rows * columns.len();
            let buffer = step.peers.outgoing(rows, columns.len())?;
            copy_rows(step.workers, values.shared().columns(columns), buffer, Epilogue::STORE)?;
        }
        step.peers.barrier(step.pages.board, step.pages.mailbox, words)?;

        // An all-reduce reads its own shard back too, so that every chip adds in the same order.
        let wanted = shards.clone().filter(|(chip, _)| is_reduce || *chip != exchange.chip);
        for (index, (chip, columns)) in wanted.enumerate() {
            let how = if is_reduce && index > 0 { Epilogue::ADD } else { Epilogue::STORE };
            let buffer = step.peers.incoming(chip, rows, columns.len())?;
            copy_rows(step.workers, buffer, values.reborrow().columns(columns), how)?;
        }
    }
    Ok(())
}

fn copy_rows(
    workers: &mut Workers<'_>,
    from: Area<'_>,
    to: AreaMut<'_>,
    how: Epilogue,
) -> Result<(), Failure> {
    workers.parallel_for(row_tiles(&from), ByRows::new(to), |core, tiles| {
        tiles.for_each(core, |core, row, mut to| {
            for first in (0..from.width()).step_by(Exchange::TILE_COLUMNS) {
                let columns = first..from.width().min(first + Exchange::TILE_COLUMNS);
                let mut core = core.frame();
                let values = core.load(from.row(row).columns(columns.clone()))?;
                epilogue(&mut core, to.reborrow().columns(columns), values, how, 1.0)?;
            }
            Ok(())
        })
    })
}
