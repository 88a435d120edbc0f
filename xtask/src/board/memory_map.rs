//! Lists what an AArch64 program maps, for the start-up code that builds its page tables
//! (`firmware/src/bare/arch/aarch64_mmu.rs`). All else stays unmapped.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::ops::Range;

use forebay_shared::description::{BoardFile, Extent};

use super::Role;

const PAGE: u64 = 1 << 12;
const BLOCK: u64 = 1 << 21;
const GIB: u64 = 1 << 30;
/// The address bits that one entry spans, in each level above the last.
const ENTRY_BITS: [u32; 3] = [39, 30, 21];
const ADDRESS_LIMIT: u64 = 1 << 48;

/// Indexes the start-up code's `attributes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Code,
    Constants,
    Ram,
    Device,
}

/// Parts of a linker script. They are empty for a core without an MMU.
#[derive(Debug, Default)]
pub struct MemoryMap {
    /// For a section whose permissions differ from the one before.
    pub page_aligned: &'static str,
    /// For `.rodata`.
    pub regions: String,
    /// For `.bss`.
    pub page_tables: String,
}

impl MemoryMap {
    pub fn new(description: &BoardFile, role: Role) -> Self {
        if !description.build.target.starts_with("aarch64") {
            return Self::default();
        }
        let own = own_ram(description, role);
        let others = other_regions(description, role);
        let mut regions = String::from(". = ALIGN(8); __regions = .;\n");
        let mut add = |start: &dyn Display, end: &dyn Display, kind: Kind| {
            let _ = writeln!(regions, "        QUAD({start}) QUAD({end}) QUAD({})", kind as u8);
        };
        add(&own.start, &"ADDR(.rodata)", Kind::Code);
        add(&"ADDR(.rodata)", &"ADDR(.data)", Kind::Constants);
        add(&"ADDR(.data)", &"__stacks_start", Kind::Ram);
        let guard = |core| format!("__stacks_start + {core} * __stack_stride");
        for core in 0..description.cores {
            add(&format!("{} + __guard_bytes", guard(core)), &guard(core + 1), Kind::Ram);
        }
        add(&guard(description.cores), &own.end, Kind::Ram);
        for (range, kind) in &others {
            add(&range.start, &range.end, *kind);
        }
        regions.push_str("        __regions_end = .;");

        let bytes = PAGE * max_tables(&own, others.iter().map(|(range, _)| range));
        Self {
            page_aligned: "ALIGN(4096)",
            regions,
            page_tables: format!(". = ALIGN(4096); __page_tables = .; . += {bytes:#x};"),
        }
    }
}

fn own_ram(description: &BoardFile, role: Role) -> Range<u64> {
    match (role, &description.flash) {
        (Role::Bootloader, Some(flash)) => flash.bootloader_ram.range(),
        _ => description.memory.firmware.range(),
    }
}

/// All but the program's own RAM. No two overlap.
fn other_regions(description: &BoardFile, role: Role) -> Vec<(Range<u64>, Kind)> {
    let memory = description.memory;
    let flash = description.flash.as_ref();
    let mut regions = vec![(rounded_out(memory.shared, PAGE), Kind::Ram)];
    if role == Role::Bootloader {
        regions.push((memory.firmware.range(), Kind::Ram));
    }
    let mut ram = vec![memory.shared.range(), memory.firmware.range()];
    ram.extend(flash.map(|flash| flash.bootloader_ram.range()));

    // A flash takes commands and answers with its status, so it must not be cached.
    let flash =
        flash.map(|it| rounded_out(Extent { start: it.start, bytes: it.bytes.into() }, PAGE));
    let memories = Vec::from_iter(ram.iter().chain(&flash));
    let outside_memory = |start: &u64| !memories.iter().any(|range| range.contains(start));
    let devices = description.devices.iter().filter(|(_, start)| outside_memory(start));
    let devices = devices.map(|(key, &start)| device(start, description.device_bytes.of(key)));
    // A released port may use any device below its firmware's GiB, without naming it.
    let unnamed =
        description.device_bytes.is_empty().then_some(0..memory.firmware.start / GIB * GIB);
    let devices = Vec::from_iter(devices.chain(flash.clone()).chain(unnamed));

    let edges = devices.iter().chain(&ram).flat_map(|range| [range.start, range.end]);
    let edges = Vec::from_iter(BTreeSet::from_iter(edges));
    for piece in edges.windows(2) {
        let lies_in = |ranges: &[Range<u64>]| ranges.iter().any(|it| it.contains(&piece[0]));
        if !lies_in(&devices) || lies_in(&ram) {
            continue;
        }
        match regions.last_mut() {
            Some((last, Kind::Device)) if last.end == piece[0] => last.end = piece[1],
            _ => regions.push((piece[0]..piece[1], Kind::Device)),
        }
    }
    regions
}

/// What one number of `[devices]` maps. Without a size the guess is generous, which is safe: no
/// core speculates into Device memory.
fn device(start: u64, bytes: Option<u64>) -> Range<u64> {
    match bytes {
        Some(0) => 0..0,
        Some(bytes) => rounded_out(Extent { start, bytes }, PAGE),
        None if (1..PAGE).contains(&start) => 0..0,
        None => rounded_out(Extent { start, bytes: BLOCK }, BLOCK),
    }
}

fn rounded_out(extent: Extent, unit: u64) -> Range<u64> {
    let Range { start, end } = extent.range();
    start.min(ADDRESS_LIMIT) / unit * unit..end.min(ADDRESS_LIMIT).next_multiple_of(unit)
}

/// An entry leads to a table if a region ends inside it, or if it is too large to be a block. Only
/// the linker knows the edges in the program's `own` RAM, so all of that counts as paged.
fn max_tables<'a>(own: &Range<u64>, others: impl Iterator<Item = &'a Range<u64>>) -> u64 {
    let entries = |range: &Range<u64>, bits: u32| {
        (range.start >> bits..range.end.div_ceil(1 << bits)).map(move |index| (bits, index))
    };
    let mut parents = BTreeSet::from_iter(ENTRY_BITS.iter().flat_map(|&bits| entries(own, bits)));
    for range in others {
        parents.extend(entries(range, ENTRY_BITS[0]));
        for bits in ENTRY_BITS {
            let inside = [range.start, range.end].into_iter().filter(|it| it % (1 << bits) != 0);
            parents.extend(inside.map(|edge| (bits, edge >> bits)));
        }
    }
    1 + parents.len() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str =
        include_str!("../../../examples/released/boards/qemu-aarch64/board.toml");
    const SHARED: (Range<u64>, Kind) = (0x4040_0000..0x10_4040_0000, Kind::Ram);
    const FLASH: (Range<u64>, Kind) = (0..0x400_0000, Kind::Device);

    /// The released description, with more devices and a table of sizes.
    fn parse(devices: &str, sizes: &str) -> Result<BoardFile, impl std::error::Error + use<>> {
        let text = RELEASED.replace("[devices]", &format!("[devices]\n{devices}"));
        BoardFile::parse(&format!("{text}\n[device_bytes]\n{sizes}"))
    }

    #[test]
    fn a_released_description_keeps_all_the_devices_below_its_firmware() {
        let description = BoardFile::parse(RELEASED).unwrap();
        let regions = other_regions(&description, Role::Firmware);
        assert_eq!(regions, [SHARED, (0..GIB, Kind::Device)]);
        // The root, one table of GiBs, GiBs 1 and 65, and the firmware's block.
        let own = own_ram(&description, Role::Firmware);
        assert_eq!(max_tables(&own, regions.iter().map(|(range, _)| range)), 5);
        let firmware = (0x4020_0000..0x4040_0000, Kind::Ram);
        assert!(other_regions(&description, Role::Bootloader).contains(&firmware));
    }

    #[test]
    fn sizes_narrow_the_map_and_no_device_covers_ram() {
        let devices = "clock = 0x3b9a_ca00\nmagic = 0x7fff_ffff_ffff_ffff\n\
                       beside_ram = 0x400f_f000\nin_ram = 0x4020_0000";
        let sizes = "gic_distributor = 0x1000\ngic_cpu = 0x1004\nuart = 1\nclock = 0";
        let regions = other_regions(&parse(devices, sizes).unwrap(), Role::Firmware);
        let devices = [
            0x800_0000..0x800_1000,
            0x801_0000..0x801_2000,
            0x900_0000..0x900_1000,
            0x4000_0000..0x4010_0000,
            0x4014_0000..0x4020_0000,
        ];
        assert_eq!(regions[..2], [SHARED, FLASH]);
        assert_eq!(regions[2..], devices.map(|range| (range, Kind::Device)));
    }

    #[test]
    fn an_interrupt_number_maps_nothing() {
        assert!(device(33, None).is_empty());
        assert_eq!(device(0x100, Some(4)), 0..PAGE);
    }

    #[test]
    fn a_size_for_no_device_is_refused() {
        let error = parse("", "uarts = 1").unwrap_err().to_string();
        assert!(error.contains("[device_bytes]"), "{error}");
    }
}
