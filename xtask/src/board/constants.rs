//! Generates Rust constants from `board.toml`, which a port includes through `FOREBAY_BOARD`.

use std::fmt::Write;

use forebay_shared::description::{BoardFile, Description};

/// `MAP`, the three `FLASH` constants, and one for each key of `[devices]`.
pub fn constants(description: &BoardFile) -> String {
    let Description { name, cores, ticks_per_second, memory, banks, flash, .. } = &**description;
    let firmware = description.code().range();
    let shared = memory.shared;
    let layout = banks.map(|banks| banks.layout());
    let staged = banks.is_some_and(|banks| banks.staged);
    let slots = flash.as_ref().map(|flash| flash.map());
    // The records print as the expressions that make them.
    let mut source = format!(
        "const MAP: forebay_firmware::bare::Map = {{
    #[allow(unused_imports)]
    use forebay_firmware::bare::map::{{FlashMap, Layout, Region, Target}};
    forebay_firmware::bare::Map {{
        target: Target {{ board: {name:?}, firmware: {firmware:#x?}, shared_address: {:#x} }},
        cores: {cores},
        ticks_per_second: {ticks_per_second},
        shared_bytes: {:#x},
        layout: {layout:?},
        staged: {staged},
        flash: {slots:?},
    }}
}};
",
        shared.start, shared.bytes
    );
    let of_flash = flash.iter().flat_map(|flash| {
        let sizes = [("flash_bytes", flash.bytes), ("flash_sector_bytes", flash.sector_bytes)];
        sizes.map(|(key, bytes)| (key, bytes.into())).into_iter().chain([("flash", flash.start)])
    });
    let devices = description.devices.iter().map(|(key, &value)| (key.as_str(), value));
    for (key, value) in devices.chain(of_flash) {
        let key = key.to_uppercase();
        let _ = writeln!(source, "#[allow(dead_code)]\nconst {key}: usize = {value:#x};");
    }
    source
}
