//! Generates a board's linker script.
//!
//! ```text
//! | code | constants | data | zeros | guard | stack 0 | guard | stack 1 | ... | trap stack |
//! ```

use forebay_shared::description::{BoardFile, Extent};

use super::Role;
use super::memory_map::MemoryMap;

/// The bootloader's stack and guard, and the stack that reports a trap.
const SMALL_STACK: u64 = 0x4000;
const SMALL_GUARD: u64 = 0x1000;

pub fn linker_script(description: &BoardFile, role: Role) -> String {
    let memory = description.memory;
    let cores = description.cores;
    let (Extent { start, bytes }, stack, guard) = match (role, &description.flash) {
        (Role::Bootloader, Some(flash)) => {
            (flash.bootloader_ram, SMALL_STACK, SMALL_GUARD.min(memory.guard_bytes))
        }
        _ => (memory.firmware, memory.stack_bytes, memory.guard_bytes),
    };
    let region = role.name();
    let stride = stack + guard;
    let MemoryMap { page_aligned, regions, page_tables } = MemoryMap::new(description, role);
    format!(
        "ENTRY(_start)
MEMORY {{ {region} : ORIGIN = {start:#x}, LENGTH = {bytes:#x} }}
__guard_bytes = {guard:#x};
__stack_stride = {stride:#x};
__stack_count = {cores};
SECTIONS {{
    .text : {{ KEEP(*(.text.start)) *(.text .text.*) }} > {region}
    .rodata : {page_aligned} {{ *(.rodata .rodata.* .srodata .srodata.*) {regions} }} > {region}
    .data : {page_aligned} {{ *(.data .data.* .sdata .sdata.* .got) . = ALIGN(8); __image_end = .; }} > {region}
    .bss (NOLOAD) : {{ *(.bss .bss.* .sbss .sbss.*) {page_tables} . = ALIGN(8); __bss_end = .; }} > {region}
    .stacks (NOLOAD) : ALIGN(4096) {{
        __stacks_start = .;
        . += __stack_count * __stack_stride + {SMALL_STACK:#x};
        __trap_stack_end = .;
    }} > {region}
    /DISCARD/ : {{ *(.eh_frame .eh_frame_hdr) }}
}}
"
    )
}
