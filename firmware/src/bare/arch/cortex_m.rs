//! Start-up, traps and the stack guard for one Armv8-M Mainline core with a floating-point unit, such
//! as a Cortex-M55. It stays in privileged Thread mode, on the main stack.
//!
//! Interrupts are never taken. They only end a `wfi`, which they do even when `PRIMASK` masks them.
//! So the vector table has no entries for them, and every fault escalates to a HardFault.

use core::arch::{asm, global_asm};
use core::ops::Range;
use core::ptr::with_exposed_provenance;

use super::{crash, stacks};

#[cfg(not(target_abi = "eabihf"))]
compile_error!("the runtime for 32-bit Arm needs the target thumbv8m.main-none-eabihf");

global_asm!(
    r#"
    .section .text.start, "ax"
    .fpu    fpv5-sp-d16
    .balign 128
vectors:
    .word   __trap_stack_end, _start
    .rept   14
    .word   trap
    .endr

    .global _start                  @ An emulator enters here, right after the 16 vectors.
    .thumb_func
_start:
    cpsid   i
    movs    r2, #0
    msr     msplim, r2              @ An earlier stage may have left a limit.
    ldr     r0, ={VTOR}
    ldr     r1, =vectors
    str     r1, [r0]
    ldr     r0, ={CPACR}
    ldr     r1, ={UNITS_ON}
    str     r1, [r0]
    dsb
    isb
    ldr     r0, ={CCR}              @ Without its cache, a low-overhead loop branches each time.
    ldr     r1, [r0]
    orr     r1, r1, #{LOOP_CACHE}
    str     r1, [r0]
    ldr     r0, ={FPCCR}            @ No handler returns, so none saves the floating-point state.
    ldr     r1, [r0]
    bic     r1, r1, #{PRESERVE_FLOATS}
    str     r1, [r0]
    dsb
    isb
    ldr     r1, ={IEEE_ARITHMETIC}
    vmsr    fpscr, r1

    ldr     r3, =__data_stored      @ Copy the data, which in RAM is in its place already,
    ldr     r0, =__data_start
    ldr     r1, =__image_end
0:  cmp     r0, r1
    ittt    lo
    ldrlo   r4, [r3], #4
    strlo   r4, [r0], #4
    blo     0b
    ldr     r1, =__bss_end          @ and clear what follows it.
1:  cmp     r0, r1
    itt     lo
    strlo   r2, [r0], #4
    blo     1b

    ldr     r3, =__stacks
    ldm     r3, {{r0, r2, r3}}
    adds    r1, r0, r3              @ The top of the stack,
    adds    r0, r0, r2              @ and its bottom, above the guard.
    ldr     r2, ={PAINT}
2:  str     r2, [r0], #4
    cmp     r0, r1
    blo     2b
    mov     sp, r1
    movs    r0, #0
    movs    r7, #0                  @ The end of the chain of frame records.
    b       forebay_main

    .thumb_func
trap:                               @ The report gets the spare stack.
    mov     r0, sp
    mov     r1, r7
    mrs     r2, msplim
    movs    r3, #0
    msr     msplim, r3
    ldr     r3, =__trap_stack_end
    mov     sp, r3
    b       {trapped}
    .ltorg

    .section .rodata.stacks, "a"
    .balign 4
    .global __stacks
__stacks:
    .word   __stacks_start, __guard_bytes, __stack_stride, __stack_count
    .text
    "#,
    VTOR = const VTOR,
    CPACR = const CPACR,
    CCR = const CCR,
    LOOP_CACHE = const LOB,
    FPCCR = const FPCCR,
    UNITS_ON = const FULL_ACCESS_TO_CP10_AND_CP11,
    PRESERVE_FLOATS = const ASPEN | LSPEN,
    IEEE_ARITHMETIC = const NO_TAIL_PREDICATION,
    PAINT = const stacks::PAINT,
    trapped = sym trapped,
);

// Registers of the System Control Space.
const VTOR: usize = 0xe000_ed08;
const CFSR: usize = 0xe000_ed28;
const MMFAR: usize = 0xe000_ed34;
const BFAR: usize = 0xe000_ed38;
const CPACR: usize = 0xe000_ed88;
const CCR: usize = 0xe000_ed14;
const FPCCR: usize = 0xe000_ef34;

/// In `CPACR`. It turns on the floating-point unit and Helium.
const FULL_ACCESS_TO_CP10_AND_CP11: usize = 0xf << 20;
// A bit of `CCR`.
const LOB: u32 = 1 << 19;
// Bits of `FPCCR`.
const ASPEN: usize = 1 << 31;
const LSPEN: usize = 1 << 30;
/// `FPSCR.LTPSIZE`. The zeros around it round to nearest and keep subnormals.
const NO_TAIL_PREDICATION: usize = 4 << 16;

// Bits of `CFSR`.
const IACCVIOL: usize = 1 << 0;
const DACCVIOL: usize = 1 << 1;
const MSTKERR: usize = 1 << 4;
const MMARVALID: usize = 1 << 7;
const IBUSERR: usize = 1 << 8;
const PRECISERR: usize = 1 << 9;
const IMPRECISERR: usize = 1 << 10;
const STKERR: usize = 1 << 12;
const BFARVALID: usize = 1 << 15;
const UNDEFINSTR: usize = 1 << 16;
const INVSTATE: usize = 1 << 17;
const NOCP: usize = 1 << 19;
const STKOF: usize = 1 << 20;
const UNALIGNED: usize = 1 << 24;

/// Where the `pc` lies in the registers that an exception pushes.
const STACKED_PC: usize = 24;
/// Where the return address lies in the frame record that `r7` points to.
const RETURN_ADDRESS: usize = 4;

/// Takes `sp`, `r7` and `MSPLIM` as the exception left them.
extern "C" fn trapped(sp: usize, frame_record: usize, limit: usize) -> ! {
    // SAFETY: it is given registers of the core, and addresses that were found to lie in the stack.
    let read = |address| unsafe { with_exposed_provenance::<usize>(address).read_volatile() };
    let stack = stacks::guard(0).end..stacks::guard(1).start;
    let in_stack = |at: usize| (stack.contains(&at) && at.is_multiple_of(4)).then(|| read(at));
    let cause = read(CFSR);
    let has = |bits| cause & bits != 0;

    // An exception that finds no room on the stack pushes nothing, and the `pc` is lost. The call
    // of the innermost function stands in for it.
    let is_pushed = !(has(MSTKERR | STKERR) || has(STKOF) && sp == limit);
    let pc = if is_pushed {
        in_stack(sp.wrapping_add(STACKED_PC))
    } else {
        in_stack(frame_record.wrapping_add(RETURN_ADDRESS)).map(|to| (to & !1).wrapping_sub(2))
    };
    let kinds = [
        (STKOF, if is_pushed { "a stack overflow" } else { "a stack overflow inside the call" }),
        (MSTKERR | STKERR, "a bad stack pointer inside the call"),
        (IACCVIOL | IBUSERR | INVSTATE, "a bad instruction address"),
        (UNDEFINSTR | NOCP, "an illegal instruction"),
        (UNALIGNED, "a misaligned access"),
        (DACCVIOL | PRECISERR, "an access to a bad address"),
        (IMPRECISERR, "an earlier store to a bad address"),
    ];
    let kind = kinds.iter().find(|(bits, _)| has(*bits)).map_or("an exception", |(_, kind)| kind);
    let address = match () {
        () if has(MMARVALID) => read(MMFAR),
        () if has(BFARVALID) => read(BFAR),
        () if has(STKOF | MSTKERR | STKERR) => sp,
        () => 0,
    };
    crash::trapped(kind, cause, pc.unwrap_or(0), address)
}

/// The number of the calling core.
pub fn core() -> usize {
    0
}

/// Sleeps until an interrupt that the NVIC enables is pending. It may return early.
pub fn wait_for_interrupt() {
    // SAFETY: it only waits.
    unsafe { asm!("dsb", "wfi", options(nostack, preserves_flags)) };
}

/// Stops the calling core for good.
pub fn halt() -> ! {
    // SAFETY: it only waits. With `FAULTMASK` set, no interrupt ends the wait.
    unsafe { asm!("cpsid f", "2: wfi", "b 2b", options(noreturn, nostack)) }
}

/// Orders accesses to memory and to devices.
pub(super) fn device_fence() {
    // SAFETY: it only orders.
    unsafe { asm!("dsb", options(nostack, preserves_flags)) };
}

#[inline(always)]
pub(super) fn illegal_instruction() {
    // SAFETY: the trap handler never returns.
    unsafe { asm!("udf #0", options(nostack)) };
}

/// Makes the core trap when its stack pointer would go below the end of `addresses`. `MSPLIM`
/// checks the pointer itself, so no frame is large enough to step over the guard.
pub(super) fn guard(addresses: Range<usize>) {
    // SAFETY: the stack lies above its guard.
    unsafe { asm!("msr msplim, {}", in(reg) addresses.end, options(nostack, preserves_flags)) };
}

/// Jumps to the reset vector of an image.
///
/// # Safety
/// A whole image for this board lies there.
pub(super) unsafe fn enter(image: Range<usize>) -> ! {
    // SAFETY: the caller vouches for the code, whose second word is that vector.
    unsafe {
        asm!("dsb", "isb", "ldr pc, [{}, #4]", in(reg) image.start, options(noreturn));
    }
}
