//! The whole of a `board.toml`.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use core::ops::Deref;

use serde::Deserialize;

use super::{
    Banks, Build, Description, DescriptionError, DeviceBytes, Extent, Flash, Hardware,
    ImageContents, Memory, Qemu, Rates, Rom, Simulator, Synthesis,
};
use crate::flash::Target;

/// A [`Description`] and the optional tables beside it. Programs may build a `Description` field by
/// field, so that cannot grow, and this can.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BoardFile {
    /// Its memory map and build settings.
    pub description: Description,
    /// How fast its parts are.
    pub rates: Option<Rates>,
    /// The sizes of its devices.
    pub device_bytes: DeviceBytes,
    /// Where its code executes in place, if not in RAM.
    pub rom: Option<Rom>,
    /// What its firmware is built with.
    pub image: ImageContents,
    /// How to build and start its simulator.
    pub simulator: Option<Simulator>,
    /// Its Verilog.
    pub synthesis: Option<Synthesis>,
}

/// Every top-level key. With `flatten`, serde would neither refuse unknown keys nor keep their lines.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: String,
    cores: u32,
    ticks_per_second: u64,
    build: Build,
    memory: Memory,
    banks: Option<Banks>,
    flash: Option<Flash>,
    rom: Option<Rom>,
    #[serde(default)]
    devices: BTreeMap<String, u64>,
    #[serde(default)]
    device_bytes: DeviceBytes,
    qemu: Option<Qemu>,
    hardware: Option<Hardware>,
    rates: Option<Rates>,
    #[serde(default)]
    image: ImageContents,
    simulator: Option<Simulator>,
    synthesis: Option<Synthesis>,
}

impl BoardFile {
    /// Reads and checks it.
    pub fn parse(text: &str) -> Result<Self, DescriptionError> {
        let keys = toml::from_str::<Keys>(text.trim_start_matches('\u{feff}'));
        let keys = keys.map_err(|error| DescriptionError::Syntax(error.to_string()))?;
        let this = Self {
            description: Description {
                name: keys.name,
                cores: keys.cores,
                ticks_per_second: keys.ticks_per_second,
                build: keys.build,
                memory: keys.memory,
                banks: keys.banks,
                flash: keys.flash,
                devices: keys.devices,
                qemu: keys.qemu,
                hardware: keys.hardware,
            },
            device_bytes: keys.device_bytes,
            rom: keys.rom,
            image: keys.image,
            rates: keys.rates,
            simulator: keys.simulator,
            synthesis: keys.synthesis,
        };
        match this.rules().into_iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(DescriptionError::Rule(rule)),
            None => Ok(this),
        }
    }

    /// Where its image lies while it runs: the ROM, or else the firmware's RAM.
    pub fn code(&self) -> Extent {
        self.rom.map_or(self.memory.firmware, |rom| rom.extent())
    }

    /// What its images are built for.
    pub fn target(&self) -> Target<'_> {
        Target { firmware: self.code().range(), ..self.description.target() }
    }
}

impl Deref for BoardFile {
    type Target = Description;

    fn deref(&self) -> &Description {
        &self.description
    }
}
