//! The collectives: all-gather, broadcast and all-reduce, as many rows a round as a slot holds.

use forebay_shared::device::Failure;
use forebay_shared::program::{CollectiveOp, Epilogue, Exchange};

use super::epilogue::epilogue;
use super::rows::row_tiles;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Operands, Step};
use crate::memory::Area;

pub(super) fn exchange<'a>(
    step: &mut Step<'_, 'a>,
    op: &Exchange,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (all, peers) = (operands.area(op.values)?, step.peers);
    let (own, is_sum) = (peers.exchange.chip, op.fold == CollectiveOp::ALL_REDUCE);
    let parts = (0..).zip(op.widths).filter(|&(_, width)| width > 0);
    let parts = parts.scan(0, |next, (chip, width)| {
        let first = if is_sum { 0 } else { *next };
        *next = first + width as usize;
        Some((chip, first..*next))
    });

    let height = (peers.exchange.slot_words / op.widest()).max(1) as usize;
    for first in (0..all.row_count()).step_by(height) {
        let values = all.rows(first..all.row_count().min(first + height));
        let (rows, mut words) = (values.row_count(), 0);
        if let Some((_, columns)) = parts.clone().find(|(chip, _)| *chip == own) {
            words = rows * columns.len();
            let slot = peers.outgoing(rows, columns.len())?;
            copy_rows(step.workers, values.columns(columns), slot, Epilogue::STORE)?;
        }
        peers.barrier(step.pages.board, step.pages.mailbox, words)?;

        // A sum takes its own part from the slot too, so that every chip adds in the same order.
        let wanted = parts.clone().filter(|(chip, _)| is_sum || *chip != own);
        for (index, (chip, columns)) in wanted.enumerate() {
            let how = if is_sum && index > 0 { Epilogue::ADD } else { Epilogue::STORE };
            let slot = peers.incoming(chip, rows, columns.len())?;
            copy_rows(step.workers, slot, values.columns(columns), how)?;
        }
    }
    Ok(())
}

fn copy_rows(
    workers: &mut Workers<'_>,
    from: Area<'_>,
    to: Area<'_>,
    how: Epilogue,
) -> Result<(), Failure> {
    workers.parallel_for(row_tiles(from), &|core, tiles| {
        core.for_each(tiles, |core, row| {
            for first in (0..from.width()).step_by(Exchange::TILE_COLUMNS) {
                let columns = first..from.width().min(first + Exchange::TILE_COLUMNS);
                let mut core = core.frame();
                let values = core.load(from.row(row).columns(columns.clone()))?;
                epilogue(&mut core, to.row(row).columns(columns), values, how, 1.0)?;
            }
            Ok(())
        })
    })
}
