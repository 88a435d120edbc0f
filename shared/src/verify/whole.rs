//! The checks that only the host can make: pages' placements and access modes, and what the tiers
//! add up to.

use alloc::vec::Vec;

use super::verdict::{Verified, VerifyError, require};
use crate::plan::{
    BLOCK_BYTES, Chip, Content, MemoryPlan, PagePlacement, PagePlan, Plan, PlannedBuffer,
    PlannedPage, Program, Reserve,
};
use crate::program::{BufferId, Op, PageAccess, PageSetId, PageUse, Tables, WeightRecord};

/// No file or memory is this large, so sums of a few offsets cannot overflow.
const MAX_OFFSET: u64 = 1 << 60;

/// Verifies a whole plan.
pub fn plan(plan: Plan) -> Result<Verified<Plan>, VerifyError> {
    super::manifest::check(&plan)?;
    let residency = &plan.residency;
    let mut host_left = residency.host_bytes;
    for chip in &plan.chips {
        super::chip(chip.plan.clone(), &chip.words[..])?;
        let [sram, hbm] = chip.plan.banks.map(|bank| bank.bytes);
        require(sram <= residency.sram_bytes && hbm <= residency.hbm_bytes, VerifyError::Capacity)?;
        host_left =
            host_left.checked_sub(chip.pages.host_cache_bytes).ok_or(VerifyError::Capacity)?;
        let tables_hold_all = chip.pages.pages.len() == chip.plan.page_entries.capacity() as usize
            && chip.words.len() as u64 <= chip.plan.page_entries.words().start;
        require(tables_hold_all, VerifyError::Tables)?;
        placements(chip)?;
        uses(chip)?;
        mutable_pages_apart(chip)?;
        super::units::check(chip)?;
        if chip.has_phases() {
            super::phases::check(chip)?;
        }
    }
    reports(&plan)?;
    Ok(Verified(plan))
}

/// What people read in a plan is what its chips will do.
fn reports(plan: &Plan) -> Result<(), VerifyError> {
    let mut memory_plans = plan.memory.iter();
    for (chip, index) in plan.chips.iter().zip(0..) {
        let [sram_bytes, hbm_bytes] = chip.plan.banks.map(|bank| bank.frames);
        let reserve = plan.residency.reserve.get(index as usize);
        let agree = reserve == Some(&Reserve { sram_bytes, hbm_bytes })
            && chip.programs().all(|program| {
                memory_plans.next().is_some_and(|memory| describes(memory, &program))
            });
        require(agree, VerifyError::Report { chip: index })?;
    }
    require(memory_plans.next().is_none(), VerifyError::Manifest)
}

fn describes(memory: &MemoryPlan, program: &Program<'_, [u32]>) -> bool {
    let agrees = |(told, id): (&PlannedBuffer, u32)| {
        program.buffer(BufferId(id)).is_some_and(|real| {
            let bytes = u64::from(program.header.capacity(real.rows)) * u64::from(real.row_bytes);
            (told.tier, told.offset, told.bytes) == (real.bank.into(), real.offset, bytes)
                && (told.first_op, told.last_op) == (real.first_op, real.last_op)
        })
    };
    memory.buffers.len() == program.header.buffers.capacity() as usize
        && memory.buffers.iter().zip(0..).all(agrees)
}

/// No page belongs to two sets or mutable weights. Programs that share a table share its pages.
fn mutable_pages_apart(chip: &Chip) -> Result<(), VerifyError> {
    let mut claims = Vec::new();
    for program in chip.programs() {
        let table = program.header.page_sets;
        let records =
            (0..table.capacity()).map_while(|id| Some((program.page_set(PageSetId(id))?, id)));
        claims.extend(
            records.map(|(set, id)| (set.first_page.0, set.pages, table.words().start, id)),
        );
        let table = program.header.weights.words().start;
        let demands = program.ops().filter_map(|op| op.check(&program).ok());
        for used in demands.flat_map(|demands| demands.pages) {
            if let PageUse::Weight(id, weight) | PageUse::Experts(id, weight) = used
                && chip.pages.is_mutable(&weight)
            {
                claims.push((weight.first_page.0, used.pages().len() as u32, table, id.0));
            }
        }
    }
    claims.sort_unstable();
    claims.dedup();
    let mut end = 0;
    for (page, count, ..) in claims {
        require(end <= page, VerifyError::PageShared { page })?;
        end = page.saturating_add(count);
    }
    Ok(())
}

/// Every placement and frame region lies inside its memory, aligned, and apart from all others.
fn placements(chip: &Chip) -> Result<(), VerifyError> {
    const HOST: usize = 2;
    const SPILL: usize = 3;
    let PagePlan { pages, weight_window, demand_window, host_cache_bytes, spill_bytes, .. } =
        &chip.pages;
    let regions =
        [weight_window, demand_window, &chip.pages.expert_window, &chip.pages.expert_cache];
    let [sram, hbm] = chip.plan.banks.map(|bank| bank.frames..bank.bytes);
    let mut free = [sram, hbm, 0..*host_cache_bytes, 0..*spill_bytes];

    let mut claims = Vec::with_capacity(pages.len() + 2);
    for region in regions.into_iter().filter(|region| region.bytes > 0) {
        require(region.bank.is_known(), VerifyError::Window)?;
        claims.push((region.bank.index(), region.offset, region.bytes, VerifyError::Window));
    }
    for (planned, page) in pages.iter().zip(0..) {
        let error = VerifyError::PageHome { page };
        let (memory, offset) = match (planned.content, planned.home) {
            (Content::Weights { offset: MAX_OFFSET.., .. }, _) => return Err(error),
            (Content::Weights { .. } | Content::Row, PagePlacement::Source) => continue,
            (Content::Row, _) => return Err(error),
            (_, PagePlacement::Device(bank, offset)) if bank.is_known() => (bank.index(), offset),
            (_, PagePlacement::Host(offset)) => (HOST, offset),
            (Content::State, PagePlacement::Spill(offset)) => (SPILL, offset),
            _ => return Err(error),
        };
        claims.push((memory, offset, planned.span_bytes(), error));
    }
    claims.sort_unstable_by_key(|&(memory, offset, ..)| (memory, offset));
    for (memory, offset, bytes, error) in claims {
        let free = &mut free[memory];
        let end = offset.saturating_add(bytes);
        require(
            offset.is_multiple_of(BLOCK_BYTES) && free.start <= offset && end <= free.end,
            error,
        )?;
        free.start = end;
    }
    Ok(())
}

/// Every page has the size and kind that its operation expects, allows its access mode, and can
/// pass through its staging ring.
fn uses(chip: &Chip) -> Result<(), VerifyError> {
    let has_phases = chip.has_phases();
    for program in chip.programs() {
        for op in program.ops() {
            for used in op.check(&program).into_iter().flat_map(|demands| demands.pages) {
                let is_written = op.page_access(&used) != PageAccess::Read;
                let is_mutable = match used {
                    PageUse::Weight(_, weight) | PageUse::Experts(_, weight) => {
                        has_phases && chip.pages.is_mutable(&weight)
                    }
                    PageUse::Set(..) => !matches!(op, Op::Lookup(_) | Op::HashRoute(_)),
                };
                for page in used.pages() {
                    let planned = &chip.pages.pages[page as usize];
                    require(
                        !(is_written && planned.is_weights()),
                        VerifyError::ReadOnlyPage { page },
                    )?;
                    let holds = (planned.content == Content::State) == is_mutable
                        && holds(planned, &used, page - used.pages().start);
                    require(holds, VerifyError::PageContent { page })?;
                    require(fits_ring(planned, &used, &chip.pages), VerifyError::Window)?;
                }
            }
        }
    }
    Ok(())
}

fn holds(page: &PlannedPage, used: &PageUse, index: u32) -> bool {
    match (used, page.content) {
        (
            PageUse::Weight(_, weight) | PageUse::Experts(_, weight),
            Content::Weights { .. } | Content::State,
        ) => weight_page_bytes(weight, index) == Some(page.bytes.into()),
        (PageUse::Set(_, set), Content::Row | Content::State) => page.bytes == set.page_bytes,
        _ => false,
    }
}

fn weight_page_bytes(weight: &WeightRecord, index: u32) -> Option<u64> {
    let run = index / weight.planes() % weight.runs();
    let plane = index % weight.planes();
    Some(weight.run_bytes(run)?[plane as usize])
}

/// An operation holds two pages at once at most. In a staging ring, the second is sure to find
/// room beside the first only if the ring holds three.
fn fits_ring(page: &PlannedPage, used: &PageUse, plan: &PagePlan) -> bool {
    let ring = match (page.content, page.home) {
        (_, PagePlacement::Device(..)) => return true,
        (Content::Weights { .. }, _) if matches!(used, PageUse::Experts(..)) => plan.expert_window,
        (Content::Weights { .. }, _) => plan.weight_window,
        (Content::State | Content::Row, _) => plan.demand_window,
    };
    3 * page.span_bytes() <= ring.bytes
}
