//! `board.toml`, a board's memory map and build settings: the one place where its addresses are
//! written.
//!
//! xtask derives the linker script and the firmware's constants from it, and the host the QEMU
//! command line. `docs/porting.md` explains each key.

mod device_bytes;
mod file;
mod image;
mod rates;
mod rom;
mod rules;
mod simulator;
mod synthesis;

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::ops::Range;
use std::path::{Path, PathBuf};
use std::{env, format};

use serde::Deserialize;

pub use self::device_bytes::DeviceBytes;
pub use self::file::BoardFile;
pub use self::image::ImageContents;
pub use self::rates::{Rate, Rates};
pub use self::rom::Rom;
pub use self::simulator::Simulator;
pub use self::synthesis::Synthesis;
use crate::device::Layout;
use crate::flash::{FlashMap, Target};
use crate::size::MIB;

/// Where a board's flash lies unless `--flash` says otherwise: in the user's data folder.
pub fn default_flash(board: &str) -> PathBuf {
    let set = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data = set.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".local/share"));
    data.join("forebay").join(format!("{board}.img"))
}

/// The table beside a flash that gives each instruction's place in the source.
pub fn line_table(flash: &Path) -> PathBuf {
    flash.with_added_extension("lines")
}

/// Why a text does not describe a board.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DescriptionError {
    /// It is not TOML, or a key is unknown, missing or of the wrong type.
    #[error("{0}")]
    Syntax(String),
    /// Its values break a rule.
    #[error("{0}")]
    Rule(&'static str),
}

/// A board.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    /// What images and messages call it.
    pub name: String,
    /// The most cores that it has.
    pub cores: u32,
    /// The rate of its counter.
    pub ticks_per_second: u64,
    /// How its firmware is built.
    pub build: Build,
    /// Its RAM.
    pub memory: Memory,
    /// The sizes of its tiers. Without them, the host sizes an emulated board for each run.
    pub banks: Option<Banks>,
    /// Its flash. Without one, the image is loaded into RAM.
    pub flash: Option<Flash>,
    /// Addresses and interrupt numbers, which become constants in the firmware.
    #[serde(default)]
    pub devices: BTreeMap<String, u64>,
    /// How to emulate it.
    pub qemu: Option<Qemu>,
    /// How to flash and reach a physical one.
    pub hardware: Option<Hardware>,
}

/// How a firmware is built.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Build {
    /// The Rust target.
    pub target: String,
    /// The firmware's binary, in the package that holds the description.
    pub binary: String,
    /// The features of the package that it needs.
    #[serde(default)]
    pub features: Vec<String>,
    /// Further flags for rustc.
    #[serde(default)]
    pub rustflags: Vec<String>,
}

impl Build {
    fn is_cortex_m(&self) -> bool {
        self.target.starts_with("thumb")
    }

    /// Where an emulator enters an image. A Cortex-M's has 16 vectors first, and an odd address
    /// stands for Thumb code.
    fn entry_offset(&self) -> u64 {
        if self.is_cortex_m() { 16 * 4 + 1 } else { 0 }
    }
}

/// A range of physical addresses.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    /// Its first address.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
}

impl Extent {
    /// Its addresses.
    pub fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.bytes)
    }
}

/// A board's RAM.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Memory {
    /// The firmware's data and stacks, and its code unless that is in a [`Rom`].
    pub firmware: Extent,
    /// The control block, tables, SRAM and HBM, at their largest.
    pub shared: Extent,
    /// Each core's stack.
    pub stack_bytes: u64,
    /// The addresses below each stack that trap, or 0 for a core that cannot protect memory.
    pub guard_bytes: u64,
}

/// The sizes of a board's tiers.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Banks {
    /// Room for programs and the page table.
    pub table_bytes: u64,
    /// SRAM.
    pub sram_bytes: u64,
    /// HBM, or 0.
    pub hbm_bytes: u64,
    /// Whether its cores reach HBM only through the DMA engine.
    #[serde(default)]
    pub staged: bool,
}

impl Banks {
    /// Where they lie in shared memory.
    pub fn layout(&self) -> Layout {
        Layout::packed(self.table_bytes, self.sram_bytes, self.hbm_bytes)
    }
}

/// A board's flash: the bootloader, then two flash slots.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flash {
    /// Its address, at which the board starts.
    pub start: u64,
    /// Its size.
    pub bytes: u32,
    /// The unit of erasing.
    pub sector_bytes: u32,
    /// The room for the bootloader.
    pub bootloader_bytes: u32,
    /// The size of each flash slot.
    pub slot_bytes: u32,
    /// The bootloader's binary, in the same package as the firmware's.
    pub bootloader: String,
    /// The RAM that the bootloader moves to, since a flash cannot be read while it is written.
    pub bootloader_ram: Extent,
}

impl Flash {
    /// Where its flash slots lie.
    pub fn map(&self) -> FlashMap {
        let Self { bytes, sector_bytes, slot_bytes, bootloader_bytes: first, .. } = *self;
        let slots = [first, first.saturating_add(slot_bytes)];
        FlashMap { bytes, sector_bytes, slot_bytes, slots }
    }
}

/// How QEMU emulates a board.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Qemu {
    /// The emulator.
    pub program: String,
    /// The arguments that choose the machine and the CPU.
    pub arguments: Vec<String>,
    /// The address of the machine's RAM.
    pub ram_start: u64,
}

impl Qemu {
    /// The RAM that holds the firmware, and the first `shared_bytes` of shared memory.
    pub fn ram_bytes(&self, memory: &Memory, shared_bytes: u64) -> u64 {
        let end = memory.firmware.range().end.max(memory.shared.start.saturating_add(shared_bytes));
        // QEMU puts a device tree in the last 2 MiB that are aligned.
        (end - self.ram_start).next_multiple_of(2 << 20) + (2 << 20)
    }

    /// The size after `-m` in the arguments, for a machine that takes no other. `None` if there is
    /// none, or if it is not a number of `M` or `G`.
    pub fn fixed_ram_bytes(&self) -> Option<u64> {
        let size = self.arguments.iter().skip_while(|word| *word != "-m").nth(1)?;
        let (number, unit) = match size.strip_suffix('G') {
            Some(number) => (number, 1024 * MIB),
            None => (size.strip_suffix('M').unwrap_or(size), MIB),
        };
        number.parse::<u64>().ok()?.checked_mul(unit)
    }

    /// The arguments that start `board` with a file as its RAM, but for its flash and its UART.
    pub fn command_line(
        &self,
        board: &Description,
        cores: u32,
        ram: &str,
        bytes: u64,
    ) -> Vec<String> {
        let mut line = self.arguments.clone();
        let mut add = |flag: &str, value: String| line.extend([flag.into(), value]);
        add("-smp", cores.to_string());
        add("-object", format!("memory-backend-file,id=ram,size={bytes},mem-path={ram},share=on"));
        add("-machine", "memory-backend=ram".into());
        add("-display", "none".into());
        for core in (0..cores).filter(|_| board.flash.is_none()) {
            let entry = board.memory.firmware.start + board.build.entry_offset();
            add("-device", format!("loader,addr={entry:#x},cpu-num={core}"));
        }
        line.push("-nodefaults".into());
        line
    }
}

/// How a physical board is flashed and reached.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hardware {
    /// `pci:ADDRESS` or `uio:DEVICE`.
    pub device: String,
    /// The flashing tool and its arguments, with `{elf}`, `{raw}`, `{flash}` and `{address}`.
    pub flash_command: Vec<String>,
}

impl Description {
    /// Reads and checks a description.
    pub fn parse(text: &str) -> Result<Self, DescriptionError> {
        BoardFile::parse(text).map(|file| file.description)
    }

    /// What its images are built for.
    pub fn target(&self) -> Target<'_> {
        let Memory { firmware, shared, .. } = self.memory;
        Target { board: &self.name, firmware: firmware.range(), shared_address: shared.start }
    }
}
