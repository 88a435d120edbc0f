//! The driver: starts a board, maps its memory, and exchanges commands and events with it.
//!
//! Above [`Transport`](transport::Transport) nothing asks which board it is. All that the board writes is checked.

mod admin;
mod attached;
mod error;
mod lines;
mod link;
mod native;
mod qemu;
mod spec;
mod transport;
mod update;

use std::iter;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use forebay_os::{HUGE_PAGE, Span};
use forebay_shared::device::{BootRequest, Command, Descriptor, Event, Layout, Table};
use forebay_shared::plan::container::{Tag, Writer};
use forebay_shared::plan::{Chip, Plan};
use forebay_shared::verify::Verified;

pub use self::error::DeviceError;
pub use self::link::Link;
pub use self::native::{BOARD_ARGUMENT, kernels as native_kernels, serve_inherited};
pub use self::spec::BoardSpec;
pub use self::update::{Updated, update};

/// Room after a plan's tables for the container that describes them.
const CONTAINER_BYTES: u64 = 2048;

/// The parts of a board's memory that the host fills and reads.
#[derive(Clone, Debug)]
pub struct DeviceMemory {
    pub tables: Span,
    /// SRAM, then HBM.
    pub banks: [Span; 2],
}

impl DeviceMemory {
    /// Whether each access is a transaction on a bus, and not one of this machine's RAM.
    pub fn is_behind_bus(&self) -> bool {
        self.banks.iter().any(Span::is_unmapped)
    }

    pub fn tables_start_with(&self, words: &[u32]) -> bool {
        self.tables.words().iter().zip(words).all(|(word, &it)| word.load(Ordering::Relaxed) == it)
    }
}

/// A running board.
pub struct Device {
    link: Link,
    descriptor: Descriptor,
    memory: DeviceMemory,
}

impl Device {
    /// Starts a board with the cores and memory that one chip of `plan` needs, and loads that chip.
    pub fn for_plan(
        board: &BoardSpec,
        plan: &Verified<Plan>,
        chip: usize,
        staged: bool,
    ) -> Result<Self, DeviceError> {
        let mut device = Self::for_chip(board, &plan.chips[chip], staged)?;
        if plan.chips.len() > 1 {
            device.link.set_chip(chip);
        }
        Ok(device)
    }

    /// The same for a chip that is no part of a plan. Its firmware verifies it.
    pub fn for_chip(board: &BoardSpec, chip: &Chip, staged: bool) -> Result<Self, DeviceError> {
        let [sram, hbm] = chip.plan.banks.map(|bank| bank.bytes);
        let mut layout =
            Layout::packed(4 * u64::from(chip.plan.table_words) + CONTAINER_BYTES, sram, hbm);
        // The gap is never touched, and lets huge pages cover HBM from its first byte.
        if hbm >= HUGE_PAGE as u64 {
            layout.banks[1].offset = layout.banks[1].offset.next_multiple_of(HUGE_PAGE as u64);
        }
        let request = BootRequest::new(layout, chip.plan.cores, staged);
        let mut device = Self::start(board, &request)?;
        device.load(chip)?;
        Ok(device)
    }

    /// Starts a board, and waits until it has described itself.
    pub fn start(board: &BoardSpec, request: &BootRequest) -> Result<Self, DeviceError> {
        let mut link = Link::new(board, board.start(request)?);
        let descriptor = link.wait_for("booting", |link| match link.control().descriptor() {
            Some(Err(version)) => Err(board.wrong_wire(version)),
            found => Ok(found.and_then(Result::ok)),
        })?;
        let memory = link.transport.regions(&descriptor.layout);
        let memory = memory.filter(|_| descriptor.ticks_per_second > 0);
        let memory =
            memory.ok_or_else(|| link.protocol("its descriptor does not fit its memory"))?;
        if request.staged > descriptor.staged {
            return Err(DeviceError::NotStaged { board: link.board });
        }
        link.open_session()?;
        Ok(Self { link, descriptor, memory })
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    pub fn memory(&self) -> &DeviceMemory {
        &self.memory
    }

    /// What the board takes of the host's RAM, beside its banks and tables.
    pub fn private_bytes(&self) -> u64 {
        self.link.transport.private_bytes()
    }

    /// Readable when the board has rung.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.link.transport.doorbell().as_fd()
    }

    pub fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn load(&mut self, chip: &Chip) -> Result<(), DeviceError> {
        let mut bytes = Writer::default().section(Tag::CHIP, &chip.plan).finish();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let sections: Vec<u32> =
            bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();

        let container = Table::new(chip.plan.table_words, sections.len() as u32);
        let DeviceMemory { tables, banks } = &self.memory;
        for (part, has, needs) in [
            ("tables", tables.len(), 4 * container.words().end),
            ("SRAM", banks[0].len(), chip.plan.banks[0].bytes),
            ("HBM", banks[1].len(), chip.plan.banks[1].bytes),
        ] {
            if has < needs {
                return Err(DeviceError::TooSmall {
                    board: self.link.board.clone(),
                    part,
                    has,
                    needs,
                });
            }
        }
        // The zeros clear what an earlier host has left in the page table.
        let planned =
            chip.words.iter().chain(iter::repeat(&0)).take(chip.plan.table_words as usize);
        for (word, &value) in tables.words().iter().zip(planned.chain(&sections)) {
            word.store(value, Ordering::Relaxed);
        }

        self.link.send(&Command::Load { container })?;
        match self.link.wait_for("checking the plan", Link::next_event)? {
            Event::Loaded => Ok(()),
            other => Err(self.link.unexpected(&other)),
        }
    }
}
