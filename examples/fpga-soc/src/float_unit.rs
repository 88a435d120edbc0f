//! Puts `rtl/float_unit.v` behind the compiler's soft-float calls, whose own definitions are weak.

use core::arch::{asm, global_asm};

global_asm!(
    r#"
    .macro operation name, function
    .global \name
\name:
    .insn r CUSTOM_0, \function, 0, a0, a0, a1
    ret
    .endm

    .section .text.float_unit, "ax"
    .balign 32                      # All three in one cache line.
    operation __addsf3, 0
    operation __subsf3, 1
    operation __mulsf3, 2
    "#
);

/// Until this, the core takes a custom instruction for an illegal one.
pub fn enable() {
    // SAFETY: the top bit of this register of VexRiscv's does nothing else.
    unsafe { asm!("csrs 0xbc0, {}", in(reg) 1_u32 << 31, options(nomem, nostack)) };
}
