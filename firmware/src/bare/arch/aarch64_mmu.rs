//! Identity-mapped page tables, which hold only the regions that the linker script lists.
//!
//! A core may read ahead anywhere in Normal memory, and fetch from anything executable. So only
//! the description's RAM is Normal, and only the code is executable. Stack guards are holes.
//!
//! Without the MMU all memory is Device memory: uncached, with no atomics and no unaligned loads.
//! Compiled code may load from any address, so the tables are built in assembly.

use core::arch::{asm, global_asm};
use core::ops::Range;

use forebay_shared::device::InjectedFault;

const PAGE_BITS: usize = 12;
const INDEX_BITS: usize = 9;
/// What one entry of the root spans, and the largest that may be a block.
const ROOT_ENTRY_BITS: usize = 39;
const MAX_BLOCK_BITS: usize = 30;

// Descriptor bits. The attribute indices are those of `MAIR`.
const VALID: usize = 1;
const TABLE_OR_PAGE: usize = 1 << 1;
const NORMAL: usize = 1 << 2 | 0b11 << 8;
const READ_ONLY: usize = 1 << 7;
const ACCESSED: usize = 1 << 10;
const PXN: usize = 1 << 53;
const UXN: usize = 1 << 54;

/// Attribute 0 is Device-nGnRE, and 1 is write-back RAM.
const MAIR: usize = 0xff04;
/// 48-bit addresses, 4 KiB pages, cached and shared walks, and no upper half.
const TCR: usize = 16 | 0b11_01_01 << 8 | 1 << 23 | 0b10 << 30;
/// `PARange` and `TCR_EL1.IPS` for 48 bits.
const MAX_PHYSICAL_RANGE: usize = 0b101;
/// `SCTLR_EL1` with only its reserved ones.
pub(super) const OFF: usize = 0x30d0_0800;
/// With the MMU, both caches and the stack alignment check.
const ON: usize = OFF | 1 | 1 << 2 | 1 << 3 | 1 << 12;

// Neither routine uses the stack, or a register above x11.
global_asm!(
    r#"
    .section .text.forebay_mmu, "ax"
    .balign 4
    .global forebay_build_page_tables, forebay_mmu_on
forebay_build_page_tables:          // Into zeros, of which xtask has reserved enough.
    ldr     x0, =__regions
    ldr     x1, =__regions_end
    ldr     x2, =__page_tables      // The last table that is in use.
.Lnext_region:
    ldp     x3, x4, [x0], #16
    ldr     x5, [x0], #8
    adr     x6, .Lattributes
    ldr     x5, [x6, x5, lsl #3]
.Lnext_entry:                       // Maps the largest piece that starts at x3 and ends by x4.
    cmp     x3, x4
    b.lo    1f
    cmp     x0, x1
    b.lo    .Lnext_region
    ret
1:  ldr     x6, =__page_tables
    mov     x7, #{ROOT_ENTRY_BITS}
.Lnext_level:                       // An entry of the table at x6 spans x7 bits.
    lsr     x8, x3, x7
    and     x8, x8, #(1 << {INDEX_BITS}) - 1
    add     x8, x6, x8, lsl #3
    mov     x9, #1
    lsl     x9, x9, x7
    orr     x10, x3, x5
    cmp     x7, #{PAGE_BITS}
    b.eq    .Lpage
    cmp     x7, #{MAX_BLOCK_BITS}
    b.hi    2f
    sub     x11, x9, #1
    tst     x3, x11
    b.ne    2f
    add     x11, x3, x9
    cmp     x11, x4
    b.ls    .Lblock
2:  ldr     x6, [x8]
    cbnz    x6, 3f
    add     x2, x2, #1 << {PAGE_BITS}
    orr     x6, x2, #{VALID} | {TABLE_OR_PAGE}
    str     x6, [x8]
3:  and     x6, x6, #-(1 << {PAGE_BITS})
    sub     x7, x7, #{INDEX_BITS}
    b       .Lnext_level
.Lpage:
    orr     x10, x10, #{TABLE_OR_PAGE}
.Lblock:
    str     x10, [x8]
    add     x3, x3, x9
    b       .Lnext_entry

forebay_mmu_on:
    ldr     x0, =__page_tables
    ldr     x1, ={MAIR}
    mrs     x2, id_aa64mmfr0_el1    // As many physical address bits as the core has.
    and     x2, x2, #0xf
    mov     x3, #{MAX_PHYSICAL_RANGE}
    cmp     x2, x3
    csel    x2, x2, x3, lo
    ldr     x3, ={TCR}
    orr     x2, x3, x2, lsl #32
    ldr     x3, ={ON}
    dsb     sy
    msr     mair_el1, x1
    msr     tcr_el1, x2
    msr     ttbr0_el1, x0
    isb
    tlbi    vmalle1
    dsb     sy
    isb
    msr     sctlr_el1, x3
    isb
    ret
    .ltorg

    .balign 8
.Lattributes:                       // By a region's kind.
    .quad   {CODE}, {CONSTANTS}, {RAM}, {DEVICE}
    .text
    "#,
    CODE = const VALID | ACCESSED | UXN | NORMAL | READ_ONLY,
    CONSTANTS = const VALID | ACCESSED | UXN | NORMAL | READ_ONLY | PXN,
    RAM = const VALID | ACCESSED | UXN | NORMAL | PXN,
    DEVICE = const VALID | ACCESSED | UXN | PXN,
    VALID = const VALID,
    TABLE_OR_PAGE = const TABLE_OR_PAGE,
    PAGE_BITS = const PAGE_BITS,
    INDEX_BITS = const INDEX_BITS,
    ROOT_ENTRY_BITS = const ROOT_ENTRY_BITS,
    MAX_BLOCK_BITS = const MAX_BLOCK_BITS,
    MAX_PHYSICAL_RANGE = const MAX_PHYSICAL_RANGE,
    MAIR = const MAIR,
    TCR = const TCR,
    ON = const ON,
);

/// As the linker script lists them.
#[repr(C)]
struct Region {
    start: usize,
    end: usize,
    _kind: usize,
}

unsafe extern "C" {
    static __regions: [Region; 0];
    static __regions_end: [Region; 0];
}

fn regions() -> impl Iterator<Item = Range<usize>> {
    let start = (&raw const __regions).addr();
    let end = (&raw const __regions_end).addr();
    (start..end).step_by(size_of::<Region>()).map(|address| {
        // SAFETY: the linker script puts whole regions between the two symbols.
        let region = unsafe { &*core::ptr::with_exposed_provenance::<Region>(address) };
        region.start..region.end
    })
}

/// The nearest unmapped word below `address`.
fn hole_below(address: usize) -> usize {
    let below = address.wrapping_sub(4);
    regions().find(|region| region.contains(&below)).map_or(below, |it| hole_below(it.start))
}

/// Makes an access that the tables forbid, and which is harmless if they let it through.
pub(in crate::bare) fn violate_map(fault: InjectedFault) {
    const RET: u32 = 0xd65f_03c0;
    let code = super::_start as *const () as usize;
    let on_stack = RET;
    // SAFETY: the trap handler never returns. Without a trap, the load is discarded, the store
    // changes nothing, and the call returns at once.
    unsafe {
        match fault {
            InjectedFault::StrayRead => asm!("ldr wzr, [{}]", in(reg) hole_below(code)),
            InjectedFault::WriteToCode => {
                asm!("ldr {0:w}, [{1}]", "str {0:w}, [{1}]", out(reg) _, in(reg) code);
            }
            InjectedFault::JumpToData => asm!("blr {}", in(reg) &on_stack, out("x30") _),
            _ => {}
        }
    }
}
