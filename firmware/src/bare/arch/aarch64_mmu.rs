//! Identity-mapped page tables, with holes for the stack guards.
//!
//! Without the MMU all memory is device memory: uncached, with no atomics and no unaligned loads.
//! Every GiB below the one that holds the firmware is taken for devices, and the rest for RAM.
//!
//! Compiled code may load from any address, so none runs with the MMU off. The first core builds the
//! tables under a coarse map of whole GiBs.

use core::arch::global_asm;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::bare::stacks;

const ENTRIES: usize = 512;
const PAGE: usize = 4096;
const BLOCK: usize = PAGE * ENTRIES;
const GIBIBYTE: usize = BLOCK * ENTRIES;

// Descriptor bits. The attribute indices are those of `ATTRIBUTES`.
const IS_BLOCK: usize = 0b01;
const IS_TABLE_OR_PAGE: usize = 0b11;
const ACCESSED: usize = 1 << 10;
const DEVICE: usize = ACCESSED | 0b11 << 53;
const RAM: usize = ACCESSED | 0b11 << 8 | 1 << 2;

/// `MAIR_EL1`: 0 is Device-nGnRE, 1 is write-back RAM.
const ATTRIBUTES: usize = 0xff04;
/// `TCR_EL1`: 39-bit addresses, 4 KiB pages, cached and shared walks, no upper half, 40-bit RAM.
const TRANSLATION: usize = 25 | 0b11_01_01 << 8 | 1 << 23 | 0b10 << 30 | 0b010 << 32;
/// `SCTLR_EL1` with only its reserved ones.
pub(super) const OFF: usize = 0x30d0_0800;
/// With the MMU, both caches and the stack alignment check.
const ON: usize = OFF | 1 | 1 << 2 | 1 << 3 | 1 << 12;

#[repr(align(4096))]
struct Table([AtomicUsize; ENTRIES]);

/// The root, the GiB of the stacks, and the two blocks that they may span.
static TABLES: [Table; 4] = [const { Table([const { AtomicUsize::new(0) }; ENTRIES]) }; 4];

static COARSE_ROOT: Table = Table([const { AtomicUsize::new(0) }; ENTRIES]);

// Neither routine uses the stack, or a register above x5. The MMU is off while the root changes,
// since a live block may not be replaced by a table ("break-before-make" in Arm's manual).
global_asm!(
    r#"
    .section .text.forebay_mmu_on, "ax"
    .balign 4
    .global forebay_mmu_on_coarsely, forebay_mmu_on
forebay_mmu_on_coarsely:
    ldr     x0, ={coarse_root}
    ldr     x1, =_start
    lsr     x1, x1, #30
    ldr     x2, ={DEVICE_BLOCK}
    ldr     x3, ={RAM_BLOCK}
    mov     x4, #0
1:  cmp     x4, x1
    csel    x5, x2, x3, lo
    orr     x5, x5, x4, lsl #30
    str     x5, [x0, x4, lsl #3]
    add     x4, x4, #1
    cmp     x4, #{ENTRIES}
    b.lo    1b
    b       2f

forebay_mmu_on:
    ldr     x0, ={tables}
2:  ldr     x1, ={OFF}
    ldr     x2, ={ATTRIBUTES}
    ldr     x3, ={TRANSLATION}
    ldr     x4, ={ON}
    dsb     sy
    msr     sctlr_el1, x1
    isb
    msr     mair_el1, x2
    msr     tcr_el1, x3
    msr     ttbr0_el1, x0
    isb
    tlbi    vmalle1
    dsb     sy
    isb
    msr     sctlr_el1, x4
    isb
    ret
    .ltorg
    .text
    "#,
    DEVICE_BLOCK = const DEVICE | IS_BLOCK,
    RAM_BLOCK = const RAM | IS_BLOCK,
    ENTRIES = const ENTRIES,
    OFF = const OFF,
    ON = const ON,
    ATTRIBUTES = const ATTRIBUTES,
    TRANSLATION = const TRANSLATION,
    coarse_root = sym COARSE_ROOT,
    tables = sym TABLES,
);

impl Table {
    fn fill(&self, start: usize, step: usize, entry: impl Fn(usize) -> usize) {
        for (index, descriptor) in self.0.iter().enumerate() {
            descriptor.store(entry(start + index * step), Relaxed);
        }
    }

    fn descriptor(&self) -> usize {
        self.0.as_ptr().addr() | IS_TABLE_OR_PAGE
    }
}

/// Called by the start-up code of the first core, before any other starts.
pub(super) extern "C" fn build_tables() {
    let [root, middle, leaves @ ..] = &TABLES;
    let first = stacks::guard(0).start;
    let own_gibibyte = first / GIBIBYTE * GIBIBYTE;
    let paged = first / BLOCK * BLOCK;
    assert!(
        stacks::guard(stacks::count()).start <= paged + 2 * BLOCK,
        "the stacks take over 2 MiB"
    );
    root.fill(0, GIBIBYTE, |address| match address.cmp(&own_gibibyte) {
        core::cmp::Ordering::Less => address | DEVICE | IS_BLOCK,
        core::cmp::Ordering::Equal => middle.descriptor(),
        core::cmp::Ordering::Greater => address | RAM | IS_BLOCK,
    });
    middle.fill(own_gibibyte, BLOCK, |address| {
        let leaf = leaves.get(address.wrapping_sub(paged) / BLOCK);
        leaf.map_or(address | RAM | IS_BLOCK, Table::descriptor)
    });
    for (index, leaf) in leaves.iter().enumerate() {
        leaf.fill(paged + index * BLOCK, PAGE, |address| {
            let is_guard = (0..stacks::count()).any(|core| stacks::guard(core).contains(&address));
            if is_guard { 0 } else { address | RAM | IS_TABLE_OR_PAGE }
        });
    }
}
