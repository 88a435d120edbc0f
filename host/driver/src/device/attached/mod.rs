//! The `pci:` and `uio:` transports: a board that runs on its own, and shows its memory in a PCI BAR
//! or a UIO map.
//!
//! The host neither starts nor stops it, and writes nothing to a memory that does not open with
//! Forebay's descriptor. Such a board polls for its host.

mod bank;
mod bus;
mod watcher;

use std::fs::{File, TryLockError};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use forebay_os::Span;
use forebay_os::doorbell::Doorbell;
use forebay_shared::description::BoardFile;
use forebay_shared::device::{Control, Descriptor, Layout};
use forebay_shared::program::Bank;

use self::bank::{BarBank, BounceBuffer};
use self::bus::{Address, BarMapping};
use super::error::DeviceError;
use super::memory::DeviceMemory;
use super::transport::Transport;

/// The watcher, and the buffers of the threads that read for it.
const OVERHEAD_BYTES: u64 = 2 << 20;

pub(super) const REFLASH: &str = "run `cargo xtask flash --erase` with its description file";

/// The share of the tables that the bounce buffer takes, on a board that needs one.
const BOUNCE_BUFFER_SHARE: u64 = 4;

/// A board that was there, and running, when it was named; or one that is only described.
#[derive(Clone, Debug)]
pub struct Attached {
    pub name: String,
    pub descriptor: Descriptor,
    /// The file that named it.
    pub description: Option<BoardFile>,
    /// `None` if its description names no device.
    address: Option<Address>,
    bar_bytes: u64,
}

struct Connected {
    bar: Span,
    doorbell: Doorbell,
    watcher: Option<JoinHandle<()>>,
    /// Open for its lock.
    _file: File,
}

impl Attached {
    /// `None` if `name` is not that of such a board.
    pub(super) fn find(name: &str) -> Option<Result<Self, DeviceError>> {
        let address = Address::parse(name)?;
        let found = open(name, &address);
        Some(found.map(|(_, bar, descriptor)| Self {
            name: name.to_owned(),
            descriptor,
            description: None,
            address: Some(address),
            bar_bytes: bar.len(),
        }))
    }

    /// A board as `file` describes it, with all its memory in its BAR. `None` without `[banks]`.
    pub(super) fn described(file: BoardFile) -> Option<Self> {
        let banks = file.banks?;
        let descriptor = Descriptor {
            layout: banks.layout(),
            ticks_per_second: file.ticks_per_second,
            cores: file.cores,
            staged: banks.staged.into(),
            board: Descriptor::label(&file.name),
            kernels: Descriptor::label(""),
        };
        let device = file.hardware.as_ref().map(|hardware| &hardware.device);
        Some(Self {
            name: device.unwrap_or(&file.name).clone(),
            descriptor,
            address: device.and_then(|device| Address::parse(device)),
            bar_bytes: descriptor.layout.bytes(),
            description: Some(file),
        })
    }

    pub(super) fn with_description(self, file: BoardFile) -> Self {
        Self { description: Some(file), ..self }
    }

    /// What the bounce buffer leaves of its tables.
    pub(super) fn table_bytes(&self) -> u64 {
        let layout = &self.descriptor.layout;
        (layout.tables.bytes - bounce_buffer_bytes(layout, self.bar_bytes)) / 4 * 4
    }

    /// With the kernel's page tables for the BAR.
    pub(super) fn overhead_bytes(&self) -> u64 {
        OVERHEAD_BYTES + self.bar_bytes / 512
    }

    /// The name in its description file.
    pub(super) fn firmware_name(&self) -> &str {
        Descriptor::text(&self.descriptor.board)
    }

    pub(super) fn connect(&self) -> Result<Box<dyn Transport>, DeviceError> {
        let no_device = || DeviceError::OnlyDescribed { board: self.name.clone() };
        let address = self.address.as_ref().ok_or_else(no_device)?;
        let (file, bar, _) = open(&self.name, address)?;
        let connect = || {
            let (doorbell, far_end) = Doorbell::pair()?;
            let watcher = watcher::spawn(bar.clone(), far_end, address.interrupt(&file))?;
            Ok(Connected { bar, doorbell, watcher: Some(watcher), _file: file })
        };
        Ok(Box::new(connect().map_err(|source| unreachable_board(&self.name, source))?))
    }
}

/// The part of the tables through which HBM beyond the BAR is reached.
fn bounce_buffer_bytes(layout: &Layout, bar_bytes: u64) -> u64 {
    let is_whole = layout.bytes() <= bar_bytes;
    if is_whole { 0 } else { layout.tables.bytes / BOUNCE_BUFFER_SHARE / 64 * 64 }
}

fn unreachable_board(board: &str, source: io::Error) -> DeviceError {
    DeviceError::Unreachable { board: board.to_owned(), source }
}

/// Locks a device against other hosts, maps it, and reads its descriptor.
fn open(name: &str, address: &Address) -> Result<(File, Span, Descriptor), DeviceError> {
    let board = name.to_owned();
    let failed = |source| unreachable_board(name, source);
    let BarMapping { path, offset, page_offset, bytes } = address.bar_mapping().map_err(failed)?;
    let file = File::options().read(true).write(true).open(&path);
    let file = file.map_err(bus::path_error(&path)).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(DeviceError::InUse { board, path }),
        Err(TryLockError::Error(error)) => return Err(failed(error)),
    }
    if bytes < size_of::<Control>() as u64
        || !page_offset.is_multiple_of(align_of::<Control>() as u64)
    {
        return Err(DeviceError::NoFirmware { board });
    }
    address.enable().map_err(failed)?;
    let bar = Span::map(&file, offset, page_offset + bytes).map_err(bus::path_error(&path));
    let bar = bar.map_err(failed)?.rest(page_offset);
    match (bar.control().crash(), bar.control().updatable_descriptor()) {
        (Some(report), _) => {
            Err(DeviceError::Crashed { board, cause: format!("{}\nreset it", report.text()) })
        }
        (_, Some(Ok(descriptor))) => Ok((file, bar, descriptor)),
        (_, Some(Err(version))) => {
            Err(DeviceError::Wire { board, version, remedy: REFLASH.into() })
        }
        (_, None) => Err(DeviceError::NoFirmware { board }),
    }
}

impl Transport for Connected {
    fn memory(&self) -> &Span {
        &self.bar
    }

    /// All but HBM must lie in the BAR.
    fn regions(&self, layout: &Layout) -> Option<DeviceMemory> {
        let bar = &self.bar;
        let Layout { tables, banks } = layout;
        let is_whole = layout.bytes() <= bar.len();
        let spare = bounce_buffer_bytes(layout, bar.len());
        let is_valid = layout.fits(1 << 56) && banks[0].end() <= bar.len();
        (is_valid && (is_whole || spare > 0)).then_some(())?;

        let table_offset = (tables.bytes - spare) / 4 * 4;
        let banks = Bank::ALL.map(|bank| {
            let region = banks[bank.index()];
            let mapped = bar.rest(region.offset.min(bar.len()));
            let bounce = (mapped.len() < region.bytes).then(|| {
                let bytes = bar.part(tables.offset + table_offset, spare.min(1 << 20));
                Mutex::new(BounceBuffer {
                    bar: bar.clone(),
                    bytes,
                    table_offset,
                    has_failed: false,
                })
            });
            Span::unmapped(Arc::new(BarBank { mapped, bounce }), region.bytes)
        });
        Some(DeviceMemory { tables: bar.part(tables.offset, table_offset), banks })
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.doorbell.hang_up();
        // The watcher may hold the device's node, and with it the lock.
        self.watcher.take().map(JoinHandle::join);
    }
}
