//! Keeps a session's memory within `ulimit -v` and `ulimit -f`. `ulimit -d` counts no shared memory,
//! and so no part of a plan.

use forebay_driver::device::Device;
use forebay_os::ulimit::{Ulimit, free_address_space};
use forebay_os::{HUGE_PAGE, page_bytes};
use forebay_planner::{PlanRequest, Planned};
use forebay_shared::size::MIB;

/// The stacks of the host's threads, which take addresses and little RAM.
const HOST_STACK_BYTES: u64 = 8 * MIB;
const CORE_STACK_BYTES: u64 = 2 * MIB;
/// Each of a chip's mappings is padded to start on a huge page, and so is its HBM.
const PADDING_BYTES: u64 = 3 * HUGE_PAGE as u64;

/// The largest budget that can be mapped. The host maps the memory of all its chips.
pub(super) fn mappable_bytes(chips: u32, cores: u32, is_staged: bool) -> u64 {
    free_address_space().map_or(u64::MAX, |free| {
        let each = u64::from(cores) * CORE_STACK_BYTES + PADDING_BYTES;
        let bytes = free.saturating_sub(HOST_STACK_BYTES + u64::from(chips) * each);
        // A staged board has two ranges of addresses for its HBM.
        if is_staged { bytes / 2 } else { bytes }
    })
}

/// Lower caps than those of `request`, if a native board's plan passes `ulimit -f`. The kernel takes
/// each piece of shared memory for a file: a chip's tables and banks together, and its host cache.
pub(super) fn tighter_caps(request: &PlanRequest, planned: &Planned) -> Option<PlanRequest> {
    // Shared memory has whole pages.
    let limit = Ulimit::FileSize.get()? / page_bytes() * page_bytes();
    let chips = &planned.plan.chips;
    let layout = chips.iter().map(Device::layout_for).max_by_key(|layout| layout.bytes())?;
    let host_cache = Some(request.host_cache.map_or(limit, |cap| cap.min(limit)));
    let request = PlanRequest { host_cache, ..request.clone() };
    if layout.bytes() <= limit {
        return chips.iter().any(|chip| chip.pages.host_cache_bytes > limit).then_some(request);
    }
    let [sram, hbm] = layout.banks;
    Some(if hbm.offset <= limit / 2 {
        PlanRequest { hbm: Some(limit - hbm.offset), ..request }
    } else {
        PlanRequest { sram: Some(sram.bytes / 2), hbm: Some(hbm.bytes.min(limit) / 2), ..request }
    })
}
