//! Takes recurrent state through a step, with state snapshots.
//!
//! Unlike a KV cache, such state cannot be truncated. So a run may leave a snapshot of it part of
//! the way through, and a later run may roll back to that snapshot.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, PageSetRecord};

use crate::executor::input::{Snapshot, member};
use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::memory::split::ByColumns;
use crate::memory::{Area, AreaMut};

/// Has `advance` take each sequence's state through its rows of the step, in order.
pub(super) fn advance_state<'s, 'a>(
    step: &mut Step<'s, 'a>,
    states: &PageSetRecord,
    mut advance: impl FnMut(&mut Workers<'a>, AreaMut<'_>, Range<usize>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let acquire = |step: &mut Step<'s, 'a>, state_slot, access| -> Result<HeldPage<'s>, Failure> {
        let page = step.pages.acquire(member(states, state_slot)?, access)?;
        page.check_aligned().map(|()| page)
    };
    for run in step.input.chains() {
        let run = run?;
        let rolls_back = run.source_slot != run.state_slot;
        let source =
            rolls_back.then(|| acquire(step, run.source_slot, Access::Read)).transpose()?;
        let mut state = acquire(step, run.state_slot, Access::Write)?;
        if rolls_back || run.positions.start == 0 {
            overwrite(step.workers, state.area_mut(), source.as_ref().map(HeldPage::area))?;
        }
        if let Some(source) = source {
            step.pages.release(source);
        }

        let mut rows = run.rows;
        if let Some(Snapshot { state_slot, after_rows }) = run.snapshot {
            advance(step.workers, state.area_mut(), rows.start..rows.start + after_rows)?;
            rows.start += after_rows;
            let mut snapshot = acquire(step, state_slot, Access::Write)?;
            overwrite(step.workers, snapshot.area_mut(), Some(state.area()))?;
            step.pages.release(snapshot);
        }
        if !rows.is_empty() {
            advance(step.workers, state.area_mut(), rows)?;
        }
        step.pages.release(state);
    }
    Ok(())
}

/// Fills a page with another's bytes, or else with zeros.
fn overwrite(
    workers: &mut Workers<'_>,
    page: AreaMut<'_>,
    with: Option<Area<'_>>,
) -> Result<(), Failure> {
    let tile_bytes = (workers.scratch_bytes() / 2).min(64 << 10);
    let tiles = Tiles::new(page.row_bytes()).sized(tile_bytes, tile_bytes);
    workers.parallel_for(tiles, ByColumns::of_bytes(page, 1), |core, tiles| {
        while let Some((bytes, to)) = tiles.claim(core) {
            let mut core = core.frame();
            match with {
                Some(from) => {
                    let bytes: &[u8] = core.read(from.bytes(bytes))?;
                    core.store(to, bytes)?;
                }
                None => core.update(to, |bytes: &mut [u8]| bytes.fill(0))?,
            }
        }
        Ok(())
    })
}
