//! `forebay update`: an A/B firmware update, which a running board writes to its own flash.

use std::path::PathBuf;

use forebay_driver::device::{self, BoardSpec, DeviceError, Updated};
use forebay_shared::device::WIRE_VERSION;
use forebay_shared::flash::file::Image;

use super::console::note;
use crate::Error;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  forebay update target/boards/qemu-riscv64/firmware.img --board qemu-riscv64"
)]
pub(super) struct Args {
    /// An image from `cargo xtask build`
    image: PathBuf,
    /// The board to update
    #[arg(long, value_name = "NAME")]
    board: String,
    /// The flash file of an emulated board
    #[arg(long, value_name = "FILE")]
    flash: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let board = BoardSpec::new(&args.board, args.flash.as_deref(), true)?;
    let name = board.name();
    let image = Image::open(&args.image).and_then(|image| board.check_image(&image).and(Ok(image)));
    let unfit =
        |reason| DeviceError::Unfit { board: name.clone(), path: args.image.clone(), reason };
    let image = image.map_err(unfit)?;
    let version = image.header.version();
    note(match device::update(&board, &image)? {
        Updated::Unchanged => format!("{name} runs this firmware already"),
        Updated::Confirmed => {
            format!("{name} has booted firmware {version} on trial, and keeps it")
        }
        Updated::AwaitsReset => format!(
            "{name} will try firmware {version} once: reset it, then run this command again to keep it"
        ),
    });
    let wire = image.header.wire_version;
    if wire != WIRE_VERSION {
        note(format_args!(
            "it speaks wire version {wire}: this host can update it, but runs models only on version {WIRE_VERSION}"
        ));
    }
    Ok(())
}
