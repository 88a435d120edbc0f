//! Searches for the smallest budget with which a plan fits.

use forebay_shared::size::{KIB, MIB};

use crate::chips::{ChipFit, Chips, Division};
use crate::error::{PlanError, Shortfall};
use crate::fit;
use crate::request::{BoardMemory, Limit, PlanRequest, Workload};
use crate::tables::PAGE_TABLE_BYTES;

/// More than any machine has, and far from overflowing.
const UNLIMITED: u64 = 1 << 56;

/// Finds the cap that is in the way, and the smallest value of it with which the planner succeeds.
pub(super) fn does_not_fit(chips: &Chips<'_>, request: &PlanRequest) -> PlanError {
    let with = |request: &PlanRequest, limit: Limit, bytes: u64| {
        let mut changed = request.clone();
        match limit {
            Limit::Memory => changed.memory = bytes,
            Limit::Sram => changed.sram = Some(bytes),
            Limit::Hbm => changed.hbm = Some(bytes),
            Limit::HostCache => changed.host_cache = Some(bytes),
            Limit::Tables => changed.board.table_bytes = Some(bytes),
        }
        changed
    };
    // Caps are lifted one by one. The last one lifted is named, as if the others were not there.
    let mut lifted = request.clone();
    for _ in 0..5 {
        let Err(limit) = chips.fit(&lifted, fit::best) else { break };
        let trial = |bytes| chips.fit(&with(&lifted, limit, bytes), fit::leanest);
        if trial(UNLIMITED).is_err() {
            lifted = with(&lifted, limit, UNLIMITED);
            continue;
        }
        let (given, unit) = match limit {
            Limit::Memory => (request.memory, MIB),
            Limit::Sram => (request.sram.unwrap_or(0), 4 * KIB),
            Limit::Hbm => (request.hbm.unwrap_or(0), 4 * KIB),
            Limit::HostCache => (request.host_cache.unwrap_or(0), 4 * KIB),
            Limit::Tables => (request.board.table_bytes.unwrap_or(0), 4 * KIB),
        };
        let smallest = unit * least(given / unit, |units| trial(units * unit).is_ok());
        let parts = match (limit, trial(smallest)) {
            (Limit::Memory, Ok(fits)) => {
                memory_parts(&fits[..fits.len() / request.machines as usize])
            }
            (Limit::Tables, Ok(fits)) => table_parts(&fits, smallest),
            _ => Vec::new(),
        };
        let could_stream =
            chips.fit(&PlanRequest { residency: None, ..request.clone() }, fit::leanest).is_ok();
        let shortest = PlanRequest { context: Some(1), ..request.clone() };
        let could_shorten = limit == Limit::Tables && chips.fit(&shortest, fit::leanest).is_ok();
        let setting = setting(&request.board, limit, smallest);
        let shortfall =
            Shortfall { limit, given, smallest, parts, could_stream, setting, could_shorten };
        return PlanError::DoesNotFit(shortfall);
    }
    PlanError::TooLarge
}

/// What the board's description must say for a cap to reach `bytes`, unless a flag is enough.
fn setting(board: &BoardMemory, limit: Limit, bytes: u64) -> Option<(&'static str, u64)> {
    let is_short = |bank: usize| board.bank_bytes.is_some_and(|banks| banks[bank] < bytes);
    match limit {
        Limit::Sram if is_short(0) => Some(("sram_bytes", bytes)),
        Limit::Hbm if is_short(1) => Some(("hbm_bytes", bytes)),
        Limit::Tables if board.has_bounce_buffer => {
            Some(("table_bytes", (bytes.div_ceil(3) * 4).next_multiple_of(4 * KIB)))
        }
        Limit::Tables => Some(("table_bytes", bytes)),
        _ => None,
    }
}

/// The least memory, in whole MiB, with which the planner meets a `request` that it can meet.
pub fn smallest_memory(
    workloads: &[Workload<'_>],
    request: &PlanRequest,
) -> Result<u64, PlanError> {
    let division = Division::new(workloads, request.chips)?;
    let chips = division.analyse()?;
    let works =
        |memory| chips.fit(&PlanRequest { memory, ..request.clone() }, fit::leanest).is_ok();
    Ok(MIB * least(0, |count| count * MIB >= request.memory || works(count * MIB)))
}

/// Of one machine's chips together.
fn memory_parts(fits: &[ChipFit]) -> Vec<(u64, &'static str)> {
    let mut parts = Vec::<(u64, &str)>::new();
    for (bytes, what) in fits.iter().flat_map(|(request, fit)| fit.memory_parts(request)) {
        match parts.iter_mut().find(|part| part.1 == what) {
            Some(part) => part.0 += bytes,
            None => parts.push((bytes, what)),
        }
    }
    parts
}

/// Of the chip with the most pages, in tables of `bytes`.
fn table_parts(fits: &[ChipFit], bytes: u64) -> Vec<(u64, &'static str)> {
    let pages = fits.iter().map(|(_, fit)| fit.pages.pages.len() as u64).max().unwrap_or(0);
    let page_table = pages * PAGE_TABLE_BYTES;
    vec![(bytes - page_table, "programs"), (page_table, "the page table")]
}

/// A number above `fails` that works while the one below it does not.
fn least(mut fails: u64, works: impl Fn(u64) -> bool) -> u64 {
    let mut succeeds = 2 * fails + 1;
    while !works(succeeds) {
        fails = succeeds;
        succeeds *= 2;
    }
    while succeeds - fails > 1 {
        let middle = fails.midpoint(succeeds);
        *if works(middle) { &mut succeeds } else { &mut fails } = middle;
    }
    succeeds
}
