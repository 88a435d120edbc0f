//! Generates a board's linker script.
//!
//! ```text
//! RAM | code | constants | data | zeros | guard | stack 0 | guard | stack 1 | ... | trap stack |
//! ```
//!
//! With a `[rom]` the stacks come first, so that one without a guard overflows out of the firmware's
//! RAM and not into its data:
//!
//! ```text
//! ROM | code | constants | data, as stored |
//! RAM | guard | stack 0 | ... | trap stack | data | zeros |
//! ```
//!
//! The start-up code copies from `__copy_offset` bytes past its own first instruction to
//! `__copy_start..__image_end`, and clears from there to `__bss_end`.

use forebay_shared::description::{BoardFile, Extent};

use super::Role;
use super::memory_map::MemoryMap;

/// The bootloader's stack and guard, and the stack that reports a trap.
const SMALL_STACK: u64 = 0x4000;
const SMALL_GUARD: u64 = 0x1000;

pub fn linker_script(description: &BoardFile, role: Role) -> String {
    let memory = description.memory;
    let cores = description.cores;
    let (ram, stack, guard) = match (role, &description.flash) {
        (Role::Bootloader, Some(flash)) => {
            (flash.bootloader_ram, SMALL_STACK, SMALL_GUARD.min(memory.guard_bytes))
        }
        _ => (memory.firmware, memory.stack_bytes, memory.guard_bytes),
    };
    let stride = stack + guard;
    // A trap never returns, so a lone core reports it on its own stack.
    let trap_stack = if cores == 1 { 0 } else { SMALL_STACK };
    let MemoryMap { page_aligned, regions, page_tables } = MemoryMap::new(description, role);
    let stacks_alignment = if guard == 0 && page_aligned.is_empty() { 16 } else { 4096 };

    let region = role.name();
    let declare = |name: &str, Extent { start, bytes }| {
        format!("{name} : ORIGIN = {start:#x}, LENGTH = {bytes:#x}")
    };
    let stacks = format!(
        ".stacks (NOLOAD) : ALIGN({stacks_alignment}) {{
        __stacks_start = .;
        . += __stack_count * __stack_stride + {trap_stack:#x};
        __trap_stack_end = .;
    }} > {region}"
    );
    let rom = description.rom.map(|rom| declare("rom", rom.extent()));
    let (code, first_copied, stacks_before, stacks_after) = match rom {
        Some(_) => ("rom", ".data", stacks.as_str(), ""),
        None => (region, ".text", "", stacks.as_str()),
    };
    let stored = if rom.is_some() { " AT > rom" } else { "" };
    let rom = rom.unwrap_or_default();
    let ram = declare(region, ram);
    format!(
        "ENTRY(_start)
MEMORY {{ {rom} {ram} }}
__guard_bytes = {guard:#x};
__stack_stride = {stride:#x};
__stack_count = {cores};
SECTIONS {{
    .text : {{ KEEP(*(.text.start)) *(.text .text.*) }} > {code}
    .rodata : {page_aligned} {{
        *(.rodata .rodata.* .srodata .srodata.*)
        {regions}
        . = ALIGN(8);
    }} > {code}
    {stacks_before}
    .data : {page_aligned} {{
        *(.data .data.* .sdata .sdata.* .got)
        . = ALIGN(8);
        __image_end = .;
    }} > {region}{stored}
    .bss (NOLOAD) : {{
        *(.bss .bss.* .sbss .sbss.*)
        {page_tables}
        . = ALIGN(8);
        __bss_end = .;
    }} > {region}
    {stacks_after}
    /DISCARD/ : {{ *(.eh_frame .eh_frame_hdr .ARM.exidx .ARM.exidx.*) }}
}}
__data_start = ADDR(.data);
__data_stored = LOADADDR(.data);
__copy_start = ADDR({first_copied});
__copy_offset = LOADADDR({first_copied}) - ADDR(.text);
"
    )
}
