//! What the values of a `board.toml` must keep to.

use alloc::vec::Vec;

use super::{Banks, BoardFile, Extent, Memory};
use crate::device::Layout;

impl BoardFile {
    /// Whether each holds, and its text.
    pub(super) fn rules(&self) -> impl IntoIterator<Item = (bool, &'static str)> + use<> {
        let Memory { firmware, shared, stack_bytes, guard_bytes } = self.memory;
        let flash = self.flash.as_ref();
        let simulator = self.simulator.as_ref();
        let ways = [self.qemu.is_some(), self.hardware.is_some(), simulator.is_some()];
        let ways = ways.into_iter().filter(|&is_given| is_given).count();
        let mut ram = Vec::from([firmware, shared]);
        ram.extend(flash.map(|flash| flash.bootloader_ram));
        let rom = self.rom.map(|rom| rom.extent());
        // A simulator finds its ROM in its RAM file.
        ram.extend(rom.filter(|_| simulator.is_some()));
        ram.sort_by_key(|extent| extent.start);
        // A port with a runtime of its own builds without this feature.
        let has_our_runtime = self.build.features.iter().any(|it| it.ends_with("bare"));
        let page_aligned = |number: u64| number.is_multiple_of(Layout::ALIGN);
        let is_word = |text: &str, joiner| {
            let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == joiner;
            text.starts_with(|c: char| c.is_ascii_lowercase()) && text.chars().all(plain)
        };
        let stacks = stack_bytes.saturating_add(guard_bytes).saturating_mul(self.cores.into());
        let banks_fit = |banks: Banks| {
            let sizes = [banks.table_bytes, banks.sram_bytes, banks.hbm_bytes];
            sizes.iter().all(|&bytes| bytes < 1 << 56) && banks.layout().fits(shared.bytes)
        };
        [
            (
                is_word(&self.name, '-') && self.name.len() <= 32,
                "`name` takes up to 32 lower-case letters, digits and hyphens",
            ),
            (
                self.devices.keys().all(|key| is_word(key, '_')),
                "the keys of [devices] take lower-case letters, digits and underscores",
            ),
            (
                self.device_bytes.names_only(&self.devices),
                "each key of [device_bytes] must be one of [devices]",
            ),
            ((1..=256).contains(&self.cores), "`cores` must be from 1 to 256"),
            (
                self.cores == 1 || has_atomics(&self.build.target),
                "several `cores` need atomic instructions: name a `target` that has them, or 1 core",
            ),
            (
                !(self.build.is_cortex_m() && has_our_runtime)
                    || self.cores == 1 && flash.is_none(),
                "the runtime of a Cortex-M has 1 core and no bootloader, so no [flash]",
            ),
            (guard_bytes > 0 || self.cores == 1, "several `cores` need `guard_bytes` above 0"),
            (self.ticks_per_second > 0, "`ticks_per_second` must not be 0"),
            (
                rom.is_none_or(|rom| {
                    let is_apart =
                        |ram: Extent| ram.range().end <= rom.start || rom.range().end <= ram.start;
                    let is_aligned = page_aligned(rom.start) && page_aligned(rom.bytes);
                    rom.bytes > 0 && is_aligned && is_apart(firmware) && is_apart(shared)
                }),
                "[rom] must be a multiple of 4096 bytes, apart from `firmware` and `shared`",
            ),
            (
                rom.is_none() || flash.is_none(),
                "an image in [rom] is written whole, and takes no A/B update: leave [flash] out",
            ),
            (
                rom.is_none() || !self.build.target.starts_with("aarch64"),
                "the AArch64 runtime executes only from RAM: leave [rom] out",
            ),
            (
                ram.iter().all(|extent| page_aligned(extent.start) && page_aligned(extent.bytes))
                    && page_aligned(stack_bytes)
                    && page_aligned(guard_bytes),
                "RAM regions, stacks and guards must be multiples of 4096 bytes",
            ),
            (
                ram.windows(2).all(|pair| pair[0].range().end <= pair[1].start),
                "`firmware`, `shared` and `bootloader_ram` must not overlap",
            ),
            (
                stack_bytes > 0 && stacks < firmware.bytes,
                "`firmware` must have room for a stack and a guard for each core",
            ),
            (
                self.banks.map_or(self.qemu.is_some(), banks_fit),
                "[banks] must fit in `shared`, and only a [qemu] board may leave it out",
            ),
            (
                flash.is_none_or(|flash| flash.map().is_sound()),
                "the bootloader and both slots must be whole sectors, and leave a page of [flash]",
            ),
            (
                ways == 1 || (ways == 0 && self.rates.is_some()),
                "it needs either [qemu] or [hardware] or [simulator], and only one; to be planned for, [rates] will do",
            ),
            (
                simulator.is_none_or(|it| {
                    let end = ram.iter().map(|extent| extent.range().end).max().unwrap_or(0);
                    page_aligned(it.ram_start) && it.ram_start <= ram[0].start && end < 1 << 56
                }),
                "a simulator's `ram_start` must be a multiple of 4096, with all regions above it",
            ),
            (
                simulator.is_none() || flash.is_none(),
                "a [simulator] has no [flash]: the host loads its image into RAM",
            ),
            (
                simulator.is_none_or(|it| !it.build_command.is_empty()),
                "`build_command` must name a program",
            ),
            (simulator.is_none_or(|it| it.timeout_seconds > 0), "`timeout_seconds` must not be 0"),
            (
                self.qemu.as_ref().is_none_or(|qemu| {
                    let can_grow = ram.iter().all(|it| it.start <= shared.start);
                    qemu.ram_start <= ram[0].start && (can_grow || self.banks.is_some())
                }),
                "under QEMU all regions must lie above `ram_start`, and without [banks] `shared` is the last",
            ),
            (
                self.qemu.as_ref().is_none_or(|qemu| {
                    let end = qemu.fixed_ram_bytes().map(|it| it.saturating_add(qemu.ram_start));
                    end.is_none_or(|end| ram.iter().all(|it| it.range().end <= end))
                }),
                "all regions must lie within the RAM that `-m` gives QEMU",
            ),
            (
                self.hardware.as_ref().is_none_or(|hardware| !hardware.flash_command.is_empty()),
                "`flash_command` must name a program",
            ),
        ]
    }
}

/// Judged by the name. The firmware's build refuses any other target that lacks them.
fn has_atomics(target: &str) -> bool {
    let architecture = target.split('-').next().unwrap_or_default();
    let extensions = architecture.strip_prefix("riscv32").or(architecture.strip_prefix("riscv64"));
    extensions.is_none_or(|letters| letters.contains(['a', 'g']))
}
