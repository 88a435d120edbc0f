//! Start-up, traps and stack guards for RV32 and RV64, in machine mode.
//!
//! Interrupts are never taken. They only end a `wfi`, which they do even when masked in `mstatus`.
//! Quoted titles are those of the privileged specification.

use core::arch::{asm, global_asm};
use core::ops::Range;

use super::{crash, stacks};

#[cfg(target_arch = "riscv32")]
global_asm!(".macro load_word to, from\n lw \\to, \\from\n .endm");
#[cfg(target_arch = "riscv64")]
global_asm!(".macro load_word to, from\n ld \\to, \\from\n .endm");

global_asm!(
    r#"
    .section .text.start, "ax"
    .option push
    .option arch, +zifencei
    .global _start
_start:                             # May run from anywhere, up to the jump to `linked`.
    li      t0, {WAKES}
    csrw    mie, t0
    csrr    a0, mhartid
    lla     t0, addresses
    beqz    a0, 2f
1:  wfi                             # Other harts wait for their software interrupt.
    csrr    t1, mip
    andi    t1, t1, {SOFTWARE}
    beqz    t1, 1b
    j       5f

2:  lla     t1, _start              # Copy the image, or from a ROM its data, to where it was linked,
    load_word t2, 4*{WORD}(t0)
    add     t1, t1, t2
    load_word t2, 0*{WORD}(t0)
    load_word t3, 1*{WORD}(t0)
    j       0f
3:  lw      t4, 0(t1)
    sw      t4, 0(t2)
    addi    t1, t1, 4
    addi    t2, t2, 4
0:  bltu    t2, t3, 3b
    load_word t3, 2*{WORD}(t0)      # and clear what follows it.
4:  sw      zero, 0(t2)
    addi    t2, t2, 4
    bltu    t2, t3, 4b
5:  fence
    fence.i
    load_word t1, 3*{WORD}(t0)
    jr      t1

linked:
    li      t0, {UNITS_ON}
    csrs    mstatus, t0
    lla     t0, 9f                  # "Reset" leaves the rounding mode open, even to illegal ones.
    csrw    mtvec, t0
    csrw    {FCSR}, zero            # A hart without floats traps, to the next line.
    .balign 4
9:  lla     t0, trap
    csrw    mtvec, t0
    lla     t0, __stacks
    load_word sp, 0*{WORD}(t0)
    load_word t1, 1*{WORD}(t0)
    load_word t2, 2*{WORD}(t0)
    mv      t3, a0
6:  add     t4, sp, t1              # Step over the stacks of the harts before this one.
    add     sp, sp, t2
    addi    t3, t3, -1
    bgez    t3, 6b
    li      t0, {PAINT}
7:  sw      t0, 0(t4)
    addi    t4, t4, 4
    bltu    t4, sp, 7b
    tail    forebay_main

    .balign 4
trap:                               # The first hart to trap gets the spare stack.
    lla     t0, trap_taken
    li      t1, 1
.if {HAS_ATOMICS}
    .option arch, +a
    amoswap.w t2, t1, (t0)
.else
    lw      t2, 0(t0)
    sw      t1, 0(t0)
.endif
8:  bnez    t2, 8b
    lla     sp, __trap_stack_end
    csrr    a0, mcause
    csrr    a1, mepc
    csrr    a2, mtval
    tail    {trapped}

    .balign 8
addresses:
    .dc.a   __copy_start, __image_end, __bss_end, linked, __copy_offset
    .option pop

    .section .rodata.stacks, "a"
    .balign 8
    .global __stacks
__stacks:
    .dc.a   __stacks_start, __guard_bytes, __stack_stride, __stack_count

    .section .bss.trap_taken, "aw", @nobits
    .balign 4
trap_taken:
    .zero   4
    .text
    "#,
    WORD = const size_of::<usize>(),
    SOFTWARE = const SOFTWARE_INTERRUPT,
    WAKES = const SOFTWARE_INTERRUPT | EXTERNAL_INTERRUPT,
    UNITS_ON = const FLOATS_ON | VECTORS_ON,
    HAS_ATOMICS = const cfg!(target_has_atomic = "32") as u8,
    FCSR = const 3,
    PAINT = const stacks::PAINT,
    trapped = sym trapped,
);

// Bits of `mie` and `mip`.
const SOFTWARE_INTERRUPT: usize = 1 << 3;
const EXTERNAL_INTERRUPT: usize = 1 << 11;
// Bits of `mstatus`, which do nothing on a hart without the unit.
const FLOATS_ON: usize = 1 << 13;
const VECTORS_ON: usize = 1 << 9;

extern "C" fn trapped(cause: usize, pc: usize, address: usize) -> ! {
    let kind = match cause {
        0 | 1 => "a bad instruction address",
        2 => "an illegal instruction",
        4 | 6 => "a misaligned access",
        5 => "a load from a bad address",
        7 => "a store to a bad address",
        _ => "an exception",
    };
    crash::trapped(kind, cause, pc, address)
}

/// The number of the calling core.
pub fn core() -> usize {
    let hart;
    // SAFETY: machine mode may read this register.
    unsafe { asm!("csrr {}, mhartid", out(reg) hart, options(nomem, nostack)) };
    hart
}

/// Sleeps until a software or an external interrupt is pending. It may return early ("Wait for
/// Interrupt").
pub fn wait_for_interrupt() {
    // SAFETY: it only waits.
    unsafe { asm!("wfi", options(nostack)) };
}

/// Stops the calling core for good.
pub fn halt() -> ! {
    // SAFETY: it only waits.
    unsafe { asm!("csrw mie, zero", "2: wfi", "j 2b", options(noreturn, nostack)) }
}

/// Orders accesses to memory and to devices.
pub(super) fn device_fence() {
    // SAFETY: it only orders.
    unsafe { asm!("fence iorw, iorw", options(nostack)) };
}

#[inline(always)]
pub(super) fn illegal_instruction() {
    // SAFETY: the trap handler never returns.
    unsafe { asm!("unimp", options(nostack)) };
}

/// Makes the calling core trap on any access to `addresses`, until it is reset ("Physical Memory
/// Protection"). The hart needs two PMP entries, with a grain of 4 KiB or less.
pub(super) fn guard(addresses: Range<usize>) {
    // PMP entry 1: from the address of entry 0 up to its own, no access, and locked, which makes it
    // bind machine mode too.
    const LOCKED_RANGE: usize = (1 << 7 | 1 << 3) << 8;
    // SAFETY: nothing lies in a guard.
    unsafe {
        asm!(
            "csrw pmpaddr0, {}", "csrw pmpaddr1, {}", "csrw pmpcfg0, {}",
            in(reg) addresses.start >> 2, in(reg) addresses.end >> 2, in(reg) LOCKED_RANGE,
            options(nostack),
        );
    }
}

/// Jumps to the start of an image.
///
/// # Safety
/// A whole image for this board lies there.
pub(super) unsafe fn enter(image: Range<usize>) -> ! {
    // SAFETY: the caller vouches for the code, and the fences make this hart see it.
    unsafe {
        asm!(
            ".option push", ".option arch, +zifencei", "fence", "fence.i", ".option pop", "jr {}",
            in(reg) image.start, options(noreturn),
        )
    }
}
