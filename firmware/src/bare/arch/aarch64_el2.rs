//! Drops a core that starts at EL2, as under Trusted Firmware-A, to EL1.
//!
//! Most of EL2's registers are unknown after a reset, and each can trap or limit what EL1 does.
//! All are set so that EL1 has the whole core, with no second stage of translation. EL2 keeps two
//! jobs: it reports a trap that reaches it, and takes the core back from a bootloader, so that a
//! firmware is entered as the bootloader was.

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// `CurrentEL` at EL2.
pub(super) const EL2: usize = 2 << 2;

/// `CurrentEL` when the first core entered the image. The start-up code sets it.
pub(super) static ENTRY_LEVEL: AtomicUsize = AtomicUsize::new(0);

/// The `hvc` that jumps to `x0` at EL2, and its syndrome.
const JUMP: usize = 0xfb;
const JUMP_SYNDROME: usize = 0x16 << 26 | 1 << 25 | JUMP;

/// Only its reserved ones: little-endian, with the MMU off.
const SCTLR_EL2: usize = 0x30c5_0830;
/// EL1 is AArch64 (`RW`), and may use pointer authentication (`APK`, `API`) and tags (`ATA`).
const HCR_EL2: usize = 1 << 31 | 0b11 << 40 | 1 << 56;
/// Its reserved ones, with `TZ` and `TSM`, which are among them without SVE and SME.
const CPTR_EL2: usize = 0x33ff;
/// EL1 on its own stack pointer, with `DAIF` masked.
const SPSR_EL2: usize = 0x3c5;

// Registers of extensions go by their encodings, which need no `.arch`.
global_asm!(
    r#"
    .section .text.forebay_el2, "ax"
    .balign 4
    .global forebay_leave_el2, forebay_el2_trap
forebay_leave_el2:                  // Returns at EL1. Takes the vectors in x0, and uses x0 to x3.
    msr     vbar_el2, x0
    ldr     x0, ={HCR_EL2}          // First, since E2H changes the meaning of other registers.
    msr     hcr_el2, x0
    isb
    ldr     x0, ={SCTLR_EL2}
    msr     sctlr_el2, x0
    ldr     x0, ={SCTLR_EL1}
    msr     sctlr_el1, x0
    msr     hstr_el2, xzr
    msr     vttbr_el2, xzr          // Its VMID tags EL1's TLB entries even without a stage 2.
    mrs     x0, midr_el1            // EL1 reads these two in place of the core's own.
    msr     vpidr_el2, x0
    mrs     x0, mpidr_el1
    msr     vmpidr_el2, x0

    mov     x0, #0b11               // EL1 may use the physical counter and timer,
    msr     cnthctl_el2, x0
    msr     cntvoff_el2, xzr        // and every core counts the same virtual time.
    msr     cnthp_ctl_el2, xzr

    mrs     x0, id_aa64dfr0_el1     // No debug traps, and all of a PMU's counters (HPMN).
    sbfx    x1, x0, #8, #4
    mov     x0, #0
    cmp     x1, #0
    b.le    1f
    mrs     x0, pmcr_el0
    ubfx    x0, x0, #11, #5
1:  msr     mdcr_el2, x0

    mrs     x1, id_aa64pfr0_el1
    mrs     x2, id_aa64pfr1_el1
    ubfx    x2, x2, #24, #4         // SME's version.
    mov     x0, #{CPTR_EL2}         // Floating point and NEON.
    msr     cptr_el2, x0
    tst     x1, #0xf << 32          // SVE, at its full length.
    b.eq    2f
    bic     x0, x0, #1 << 8
    msr     cptr_el2, x0
    isb
    mov     x3, #0xf
    msr     s3_4_c1_c2_0, x3        // ZCR_EL2
2:  mov     x3, #0                  // The fine-grained controls that trap when they are 0.
    cbz     x2, 4f                  // SME, at its full length,
    bic     x0, x0, #1 << 12
    msr     cptr_el2, x0
    isb
    mrs     x0, s3_0_c0_c4_5        // ID_AA64SMFR0_EL1
    lsr     x0, x0, #63
    mov     x3, #0xf
    orr     x0, x3, x0, lsl #31     // with FA64 and SME2's ZT0 where it has them.
    cmp     x2, #2
    b.lo    3f
    orr     x0, x0, #1 << 30
3:  msr     s3_4_c1_c2_6, x0        // SMCR_EL2
    mov     x3, #0b11 << 54         // nSMPRI_EL1 and nTPIDR2_EL0

4:  mrs     x0, id_aa64mmfr0_el1    // Fine-grained traps.
    tst     x0, #0xf << 56
    b.eq    5f
    msr     s3_4_c1_c1_4, x3        // HFGRTR_EL2
    msr     s3_4_c1_c1_5, x3        // HFGWTR_EL2
    msr     s3_4_c1_c1_6, xzr       // HFGITR_EL2
    msr     s3_4_c3_c1_4, xzr       // HDFGRTR_EL2
    msr     s3_4_c3_c1_5, xzr       // HDFGWTR_EL2
5:  mrs     x0, id_aa64mmfr1_el1
    tst     x0, #0xf << 40
    b.eq    6f
    msr     s3_4_c1_c2_2, xzr       // HCRX_EL2

6:  tst     x1, #0xf << 24          // A GICv3's system registers (SRE, Enable),
    b.eq    7f
    mrs     x0, icc_sre_el2
    mov     x1, #0b1001
    orr     x0, x0, x1
    msr     icc_sre_el2, x0
    isb
    mrs     x0, icc_sre_el2         // unless EL3 keeps it in GICv2 mode.
    tbz     x0, #0, 7f
    msr     ich_hcr_el2, xzr

7:  msr     elr_el2, x30
.Lto_el1:
    mov     x0, #{SPSR_EL2}
    msr     spsr_el2, x0
    isb
    eret

forebay_el2_trap:                   // Takes EL1's handler in x1.
    mrs     x2, esr_el2
    ldr     x3, ={JUMP_SYNDROME}
    cmp     x2, x3
    b.ne    1f
    br      x0
1:  msr     esr_el1, x2             // EL1 reports it as its own.
    mrs     x2, elr_el2
    msr     elr_el1, x2
    mrs     x2, far_el2
    msr     far_el1, x2
    msr     elr_el2, x1
    b       .Lto_el1
    .ltorg
    .text
    "#,
    HCR_EL2 = const HCR_EL2,
    SCTLR_EL2 = const SCTLR_EL2,
    SCTLR_EL1 = const super::mmu::OFF,
    CPTR_EL2 = const CPTR_EL2,
    SPSR_EL2 = const SPSR_EL2,
    JUMP_SYNDROME = const JUMP_SYNDROME,
);

/// Whether the image was entered at EL2, so that no hypervisor lies above it.
pub(super) fn is_ours() -> bool {
    ENTRY_LEVEL.load(Relaxed) == EL2
}

/// Turns the MMU off, and jumps to `entry` at the level at which this image was entered.
///
/// # Safety
/// Start-up code lies there, cleaned to the point of coherency.
pub(super) unsafe fn jump_as_entered(entry: usize) -> ! {
    // SAFETY: addresses map to themselves, so this code stays in place. The caller vouches for the
    // rest.
    unsafe {
        asm!(
            "dsb sy", "msr sctlr_el1, {off}", "ic iallu", "dsb sy", "isb",
            "cbz {is_ours}, 2f", "hvc #{JUMP}", "2: br x0",
            off = in(reg) super::mmu::OFF, is_ours = in(reg) usize::from(is_ours()),
            JUMP = const JUMP, in("x0") entry, options(noreturn),
        )
    }
}
