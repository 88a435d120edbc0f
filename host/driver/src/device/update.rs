//! An A/B firmware update: the running firmware writes the new image to its spare flash slot.
//!
//! The old image stays until the new one has booted on trial, answered, and been confirmed. Any
//! other ending, a power cut included, leaves the bootloader to go back to it. Either image may be
//! of an older wire version: all that is sent here has the same bytes in each.

use forebay_shared::device::{AdminCommand, Failure, ImagePage, Table, WIRE_VERSION};
use forebay_shared::flash::file::Image;
use forebay_shared::flash::{ERASED, FlashError, ImageHeader, PAGE};

use super::error::DeviceError;
use super::running::Device;
use super::spec::BoardSpec;

/// The most pages in one admin command, so that a slow flash answers within the timeout.
const MAX_PAGES_PER_COMMAND: usize = 64;

/// How far an update has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Updated {
    /// The board had the image already.
    Unchanged,
    /// The image waits for its trial, on a board that the host cannot reset.
    AwaitsReset,
    /// The image has booted on trial, and the board keeps it.
    Confirmed,
}

/// Has `board` write `image` to its flash, then boots it on trial and confirms it.
pub fn update(board: &BoardSpec, image: &Image) -> Result<Updated, DeviceError> {
    try_update(&board.for_update(), image).map_err(|error| match error {
        DeviceError::Refused { board, failure: Failure::Unsupported } => {
            DeviceError::NoFlashSlots { board }
        }
        error => error,
    })
}

fn try_update(board: &BoardSpec, image: &Image) -> Result<Updated, DeviceError> {
    let boot = || Device::for_maintenance(board, 1, (MAX_PAGES_PER_COMMAND * PAGE) as u64);
    let mut device = boot()?;
    if device.image() == Some(image.header) {
        return match confirm(&mut device, &image.header) {
            Err(DeviceError::Refused {
                failure: Failure::Flash(FlashError::OutOfTurn), ..
            }) => Ok(Updated::Unchanged),
            outcome => outcome,
        };
    }
    write(&mut device, image)?;
    drop(device);
    if board.outlives_host() {
        return Ok(Updated::AwaitsReset);
    }

    boot().and_then(|mut device| confirm(&mut device, &image.header)).or_else(|cause| {
        let version = boot()?.image().map(|old| release_name(&old)).unwrap_or_default();
        Err(DeviceError::RolledBack { board: board.name(), cause: Box::new(cause), version })
    })
}

/// Two builds of one package version may differ in their wire.
fn release_name(header: &ImageHeader) -> String {
    match header.wire_version {
        WIRE_VERSION => header.version().to_owned(),
        older => format!("{} of wire version {older}", header.version()),
    }
}

fn confirm(device: &mut Device, header: &ImageHeader) -> Result<Updated, DeviceError> {
    device
        .admin_command(AdminCommand::ConfirmImage(header.payload_checksum))
        .map(|_| Updated::Confirmed)
}

fn write(device: &mut Device, image: &Image) -> Result<(), DeviceError> {
    let max_pages = (device.memory().tables.len() as usize / PAGE).clamp(1, MAX_PAGES_PER_COMMAND);
    let mut send = |command: fn(Table<ImagePage>) -> AdminCommand, bytes: &[u8]| {
        let table = Table::new(0, bytes.len().div_ceil(PAGE) as u32);
        for (index, piece) in (0..).zip(bytes.chunks(PAGE)) {
            let page: [u8; PAGE] = std::array::from_fn(|at| *piece.get(at).unwrap_or(&ERASED));
            let written = table.set(device.memory().tables.words(), index, &bytemuck::cast(page));
            written.ok_or_else(|| device.link().protocol("its tables do not hold one page"))?;
        }
        device.admin_command(command(table)).map(drop)
    };
    send(AdminCommand::BeginImage, &image.header.to_page())?;
    image
        .payload
        .chunks(max_pages * PAGE)
        .try_for_each(|pages| send(AdminCommand::AppendImage, pages))?;
    device.admin_command(AdminCommand::SealImage).map(drop)
}
