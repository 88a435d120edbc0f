//! Carries recurrent state through a step.
//!
//! Such state cannot be wound back. So a run may leave a copy of it, a mark, part of the way
//! through, and a later run may start from that mark.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::PageSetRecord;

use crate::executor::pages::HeldPage;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Step, member};
use crate::executor::tiles::Tiles;
use crate::memory::Area;

/// Has `advance` take each sequence's state through its rows of the step, in order.
pub(super) fn advance_state<'a>(
    step: &mut Step<'_, 'a>,
    states: &PageSetRecord,
    advance: impl Fn(&mut Workers<'a>, Area<'a>, Range<usize>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let take = |step: &mut Step<'_, 'a>, slot| -> Result<HeldPage<'a>, Failure> {
        let page = step.pages.acquire(member(states, slot)?)?;
        page.check_aligned().map(|()| page)
    };
    for run in step.input.runs() {
        let run = run?;
        let source = (run.source != run.slot).then(|| take(step, run.source)).transpose()?;
        let state = take(step, run.slot)?;
        if source.is_some() || run.positions.start == 0 {
            overwrite(step.workers, state.area, source.map(|source| source.area))?;
        }
        step.pages.release(source.as_slice());

        let mut rows = run.rows;
        if let Some((slot, count)) = run.snapshot {
            advance(step.workers, state.area, rows.start..rows.start + count)?;
            rows.start += count;
            let snapshot = take(step, slot)?;
            overwrite(step.workers, snapshot.area, Some(state.area))?;
            step.pages.release_written(&[snapshot]);
        }
        if !rows.is_empty() {
            advance(step.workers, state.area, rows)?;
        }
        step.pages.release_written(&[state]);
    }
    Ok(())
}

/// Fills a page with another's bytes, or else with zeros.
fn overwrite(
    workers: &mut Workers<'_>,
    page: Area<'_>,
    with: Option<Area<'_>>,
) -> Result<(), Failure> {
    let piece = (workers.scratch_bytes() / 2).min(64 << 10);
    workers.parallel_for(Tiles::new(page.row_bytes()).sized(piece, piece), &|core, tiles| {
        while let Some(bytes) = core.claim(tiles) {
            let (mut core, to) = (core.frame(), page.bytes(bytes.clone()));
            match with {
                Some(from) => {
                    let bytes: &[u8] = core.read(from.bytes(bytes))?;
                    core.store(to, bytes);
                }
                None => core.update(to, |bytes: &mut [u8]| bytes.fill(0))?,
            }
        }
        Ok(())
    })
}
