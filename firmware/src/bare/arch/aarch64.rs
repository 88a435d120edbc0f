//! Start-up, traps and stack guards for AArch64. It runs at EL1, and may be entered at EL2.
//!
//! Interrupts are never taken. They only end a `wfi`, which they do even when masked in `DAIF`.
//! Whatever enters the image has the MMU off, and has cleaned the image to the point of coherency.

#[path = "aarch64_el2.rs"]
mod el2;
#[path = "aarch64_mmu.rs"]
mod mmu;

use core::arch::{asm, global_asm};
use core::ops::Range;

pub(super) use self::mmu::violate_map;
use super::{crash, stacks};

global_asm!(
    r#"
    .section .text.start, "ax"
    .global _start
_start:                             // May run from anywhere, up to the jump to `linked`.
    msr     daifset, #0xf
    mrs     x19, mpidr_el1          // As in `core`.
    tbz     x19, #{THREADED_BIT}, 0f
    lsr     x19, x19, #8
0:  and     x19, x19, #0xff
    cbnz    x19, 3f
    ldr     x2, =_start             // Lines that an earlier stage left in the cache would hide
    ldr     x3, =__trap_stack_end   // what is written before the MMU is on.
7:  dc      civac, x2
    add     x2, x2, #{SMALLEST_CACHE_LINE}
    cmp     x2, x3
    b.lo    7b
    dsb     sy
    adr     x1, _start              // Move the image to where it was linked,
    ldr     x2, =_start
    ldr     x3, =__image_end
1:  ldr     x4, [x1], #8
    str     x4, [x2], #8
    cmp     x2, x3
    b.lo    1b
    ldr     x3, =__bss_end          // and clear what follows it.
2:  str     xzr, [x2], #8
    cmp     x2, x3
    b.lo    2b
3:  dsb     sy
    ic      iallu
    dsb     sy
    isb
    ldr     x1, =linked
    br      x1

linked:
    mrs     x22, CurrentEL
    cmp     x22, #{EL2}
    b.ne    1f
    ldr     x0, =vectors
    bl      forebay_leave_el2
1:  ldr     x0, ={MMU_OFF}
    msr     sctlr_el1, x0
    msr     spsel, #1
    mov     x0, #{FLOATS_ON}
    msr     cpacr_el1, x0
    ldr     x0, =vectors
    msr     vbar_el1, x0
    isb
    msr     fpcr, xzr               // A reset leaves the rounding mode unknown.
    ldr     x0, =__stacks
    ldp     x1, x2, [x0]
    ldr     x3, [x0, #16]
    madd    x1, x19, x3, x1
    add     x20, x1, x2
    add     x21, x1, x3
    mov     sp, x21
    cbnz    x19, 8f
    ldr     x0, ={entry_level}
    str     x22, [x0]
    bl      forebay_build_page_tables
8:  bl      forebay_mmu_on          // Before a later core touches its stack, which the first
    ldr     w0, ={PAINT}            // may have in its cache.
4:  str     w0, [x20], #4
    cmp     x20, x21
    b.lo    4b
    mov     x0, x19
    b       forebay_main

trap:                               // Both levels have these vectors.
    mrs     x2, CurrentEL
    cmp     x2, #{EL2}
    adr     x1, trap
    b.eq    forebay_el2_trap
    ldr     x0, =trap_taken         // The first core to trap gets the spare stack.
5:  ldaxr   w1, [x0]
6:  cbnz    w1, 6b
    stxr    w1, w0, [x0]
    cbnz    w1, 5b
    ldr     x0, =__trap_stack_end
    mov     sp, x0
    mrs     x0, cpacr_el1           // Compiled code cannot run in SME's streaming mode.
    tbz     x0, #{SME_ON_BIT}, 9f
    .inst   {SMSTOP}
9:  mrs     x0, esr_el1
    mrs     x1, elr_el1
    mrs     x2, far_el1
    b       {trapped}
    .ltorg

    .balign 2048
vectors:
    .rept   16
    .balign 128
    b       trap
    .endr

    .section .rodata.stacks, "a"
    .balign 8
    .global __stacks
__stacks:
    .quad   __stacks_start, __guard_bytes, __stack_stride, __stack_count

    .section .bss.trap_taken, "aw", @nobits
    .balign 4
trap_taken:
    .zero   4
    .text
    "#,
    FLOATS_ON = const 3 << 20,
    SME_ON_BIT = const 24,
    SMSTOP = const 0xd503_467fu32,
    PAINT = const stacks::PAINT,
    THREADED_BIT = const THREADED_BIT,
    SMALLEST_CACHE_LINE = const SMALLEST_CACHE_LINE,
    EL2 = const el2::EL2,
    MMU_OFF = const mmu::OFF,
    entry_level = sym el2::ENTRY_LEVEL,
    trapped = sym trapped,
);

const SMALLEST_CACHE_LINE: usize = 16;

/// `MPIDR_EL1.MT`: the lowest level of affinity counts threads, and the next one cores.
const THREADED_BIT: usize = 24;

unsafe extern "C" {
    fn _start() -> !;
}

extern "C" fn trapped(syndrome: usize, pc: usize, address: usize) -> ! {
    // An abort's fault status, less the level of the table.
    const TRANSLATION: usize = 0b0001;
    const PERMISSION: usize = 0b0011;
    let kind = match (syndrome >> 26 & 0x3f, syndrome >> 2 & 0xf) {
        (0x00, _) => "an illegal instruction",
        (0x1d, _) => "an SME instruction, or one that streaming mode forbids",
        (0x21, PERMISSION) => "a jump to data",
        (0x21 | 0x22, _) => "a bad instruction address",
        (0x25, TRANSLATION) => "an address that the description does not name",
        (0x25, PERMISSION) => "a write to code or constants",
        (0x25, _) => "an access to a bad address",
        (0x26, _) => "a misaligned stack",
        _ => "an exception",
    };
    crash::trapped(kind, syndrome, pc, address)
}

/// The calling core's `MPIDR_EL1`, and the bit at which the core's number starts in it.
fn affinity() -> (usize, usize) {
    let affinity: usize;
    // SAFETY: EL1 may read this register.
    unsafe { asm!("mrs {}, mpidr_el1", out(reg) affinity, options(nomem, nostack)) };
    (affinity, 8 * (affinity >> THREADED_BIT & 1))
}

/// The number of the calling core within its cluster.
pub fn core() -> usize {
    let (affinity, shift) = affinity();
    affinity >> shift & 0xff
}

/// The generic timer's count.
pub fn counter() -> u64 {
    let count;
    // SAFETY: EL1 may read this register.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
    count
}

/// Has PSCI start a core of this cluster at the start-up code. It calls the level above the one at
/// which the image was entered: a hypervisor by `hvc`, or the secure firmware by `smc`.
pub fn power_on(core: usize) {
    if el2::is_ours() { cpu_on::<3>(core) } else { cpu_on::<2>(core) }
}

/// As [`power_on`], where secure firmware enters the image at EL1.
pub fn power_on_by_smc(core: usize) {
    cpu_on::<3>(core);
}

/// PSCI's `CPU_ON`, as a call to this exception level.
fn cpu_on<const LEVEL: u32>(core: usize) {
    const CPU_ON: usize = 0xc400_0003;
    /// The four levels of affinity. The other bits of the target must be 0.
    const LEVELS: usize = 0xff_00ff_ffff;
    /// `svc #0`, `hvc #0` and `smc #0` are this plus the level that they call.
    const CALL: u32 = 0xd400_0000;
    let (own, shift) = affinity();
    let target = own & LEVELS & !(0xff << shift) | core << shift;
    let status: isize;
    device_fence();
    // SAFETY: the start-up code gives each core its own stack, and PSCI starts none twice.
    unsafe {
        asm!(
            ".inst {call}", call = const CALL + LEVEL,
            inout("x0") CPU_ON => status, in("x1") target, in("x2") _start as *const (),
            in("x3") 0, clobber_abi("C"),
        );
    }
    // Its error codes have 32 bits.
    let status = status as i32;
    assert!(status == 0, "PSCI refused to start core {core}: error {status}");
}

/// Sleeps until an interrupt is pending.
pub fn wait_for_interrupt() {
    // SAFETY: it only waits.
    unsafe { asm!("dsb sy", "wfi", options(nostack)) };
}

/// Stops the calling core for good.
pub fn halt() -> ! {
    loop {
        wait_for_interrupt();
    }
}

/// Orders accesses to memory and to devices.
pub(super) fn device_fence() {
    // SAFETY: it only orders.
    unsafe { asm!("dsb sy", options(nostack)) };
}

#[inline(always)]
pub(super) fn illegal_instruction() {
    // SAFETY: the trap handler never returns.
    unsafe { asm!("udf #0", options(nostack)) };
}

/// The translation tables leave every guard unmapped, so there is nothing more to do.
pub(super) fn guard(_addresses: Range<usize>) {}

/// Jumps to the start of an image, with the MMU off and at the level at which this one was entered.
///
/// # Safety
/// A whole image for this board lies there.
pub(super) unsafe fn enter(image: Range<usize>) -> ! {
    for line in image.clone().step_by(SMALLEST_CACHE_LINE) {
        // SAFETY: writing a line back changes no value.
        unsafe { asm!("dc civac, {}", in(reg) line, options(nostack)) };
    }
    // SAFETY: the caller vouches for the image, and it has been cleaned.
    unsafe { el2::jump_as_entered(image.start) }
}
