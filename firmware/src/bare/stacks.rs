//! Each core's stack, and the guard below it, as the linker script lays them out.
//!
//! The start-up code fills a stack with [`PAINT`], so the lowest other word shows how deep it went.

use core::ops::Range;

pub(super) const PAINT: u32 = 0x5a5a_5a5a;

const CANARY_BYTES: usize = 256;

/// Words in the image, because a symbol that is no address may be out of an instruction's reach.
#[repr(C)]
struct Stacks {
    start: usize,
    guard_bytes: usize,
    /// A guard and a stack.
    stride: usize,
    count: usize,
}

unsafe extern "C" {
    safe static __stacks: Stacks;
}

pub(super) fn count() -> usize {
    __stacks.count
}

/// With `guard_bytes = 0` the memory protection unit, if there is one, is left alone.
pub(super) fn have_guards() -> bool {
    __stacks.guard_bytes > 0
}

pub(super) fn guard(core: usize) -> Range<usize> {
    let start = __stacks.start + core * __stacks.stride;
    start..start + __stacks.guard_bytes
}

/// Whether a fault at this address lies in a guard. Without guards: whether it lies just below the
/// stacks, or follows an overflow that the bus let pass.
pub(super) fn is_overflow(address: usize) -> bool {
    let below = __stacks.start.saturating_sub(__stacks.stride)..__stacks.start;
    (0..count()).any(|core| guard(core).contains(&address))
        || !have_guards() && below.contains(&address)
        || has_lost_canary()
}

/// The most bytes that a core has had on its stack.
pub(super) fn used(core: usize) -> usize {
    let stack = guard(core).end..guard(core + 1).start;
    // A core that has yet to start has no paint, and has used nothing.
    let painted = 4 * stack.clone().step_by(4).take_while(is_paint).count();
    if painted == 0 { 0 } else { stack.len() - painted }
}

/// Stands in for a missing guard: whether the first core has written to the end of its stack. That
/// is late, and misses a frame that steps over those words.
pub(super) fn has_lost_canary() -> bool {
    let end = guard(0).end;
    !have_guards() && !(end..end + CANARY_BYTES).step_by(4).all(|at| is_paint(&at))
}

fn is_paint(address: &usize) -> bool {
    // SAFETY: the word is aligned RAM. Its core may be writing it, and either value will do.
    unsafe { core::ptr::with_exposed_provenance::<u32>(*address).read_volatile() == PAINT }
}
