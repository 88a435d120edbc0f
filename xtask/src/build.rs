//! `cargo xtask build`: a board's programs, in every form that a flashing tool may want.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use forebay_shared::description::Flash;
use forebay_shared::flash::{ERASED, FlashSlot, FlashSlotState, ImageHeader, PAGE};

use crate::board::{Board, BoardFlag, Program, Role};
use crate::workspace;

/// The header and the firmware.
pub const IMAGE: &str = "firmware.img";
pub const LINES: &str = "firmware.lines";
pub const FLASH: &str = "flash.img";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
}

pub struct Built {
    pub firmware: Program,
    pub bootloader: Option<Program>,
    /// The file that QEMU would boot.
    pub bootable: PathBuf,
    files: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    for file in build(&args.board.open()?)?.files {
        println!("{}", file.display());
    }
    Ok(())
}

pub fn build(board: &Board) -> Result<Built> {
    let description = &board.description;
    let mut files = Vec::new();
    let mut emit = |name: &str, bytes: &[u8]| {
        files.push(board.output(name));
        workspace::write(&board.output(name), bytes)
    };
    let mut compile = |role: Role| {
        let program = board.compile(role)?;
        emit(&format!("{}.elf", role.name()), &program.elf)?;
        emit(&format!("{}.bin", role.name()), &program.raw)?;
        Ok::<_, anyhow::Error>(program)
    };
    let bootloader = description.flash.as_ref().map(|_| compile(Role::Bootloader)).transpose()?;
    let firmware = compile(Role::Firmware)?;

    let header = ImageHeader::new(&description.target(), &board.version()?, &firmware.raw);
    let image = [&header.to_page()[..], &firmware.raw].concat();
    emit(IMAGE, &image)?;
    let lines = format!("{:08x}\n{}", header.payload_checksum, firmware.line_table()?);
    emit(LINES, lines.as_bytes())?;
    if let Some((flash, bootloader)) = description.flash.as_ref().zip(bootloader.as_ref()) {
        emit(FLASH, &whole_flash(flash, &bootloader.raw, &image)?)?;
    }
    let bootable = board.output(if bootloader.is_some() { FLASH } else { IMAGE });
    Ok(Built { firmware, bootloader, bootable, files })
}

/// A flash as it leaves the factory: the bootloader, and `image` confirmed in slot A.
pub fn whole_flash(flash: &Flash, bootloader: &[u8], image: &[u8]) -> Result<Vec<u8>> {
    let map = flash.map();
    for (key, bytes, room) in [
        ("bootloader_bytes", bootloader.len(), flash.bootloader_bytes),
        ("slot_bytes", FlashSlot::IMAGE_OFFSET as usize + image.len(), flash.slot_bytes),
    ] {
        ensure!(bytes <= room as usize, "`{key}` is {room}, and must be at least {bytes}");
    }
    let mut bytes = vec![ERASED; flash.bytes as usize];
    let mut put = |at: u32, part: &[u8]| bytes[at as usize..][..part.len()].copy_from_slice(part);
    put(0, bootloader);
    for state in [FlashSlotState::Sealed, FlashSlotState::Tried, FlashSlotState::Confirmed] {
        put(map.slots[0] + state.offset(), &FlashSlotState::page(1));
    }
    put(map.slots[0] + FlashSlot::IMAGE_OFFSET, image);
    put(flash.bytes - PAGE as u32, &map.to_page());
    Ok(bytes)
}
