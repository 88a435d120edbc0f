//! The driver: starts a board, maps its memory, and exchanges commands and events with it.
//!
//! Above [`Transport`] nothing asks which board it is. All that the board writes is checked.

mod error;
mod lines;
mod native;
mod qemu;
mod spec;
mod transport;
mod watchdog;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use forebay_shared::device::{
    BootRequest, Command, Consumer, Control, Descriptor, Event, Layout, Producer, Table,
};
use forebay_shared::plan::container::{Tag, Writer};
use forebay_shared::plan::{Chip, Plan};
use forebay_shared::verify::Verified;

pub(crate) use self::error::DeviceError;
#[cfg(feature = "cli")]
pub(crate) use self::native::kernels as native_kernels;
pub(crate) use self::native::{BOARD_ARGUMENT, serve_inherited};
pub(crate) use self::spec::BoardSpec;
use self::transport::Transport;
pub(crate) use self::watchdog::Watchdog;
use crate::os::{HUGE_PAGE, Span, doorbell};

/// Room after a plan's tables for the container that describes them.
const CONTAINER_BYTES: u64 = 2048;

/// A chip that stands still holds all the others up, so it is named sooner.
const PATIENCE_AMONG_PEERS: Duration = Duration::from_secs(4);

/// The parts of a board's memory that the host fills and reads.
#[derive(Clone, Debug)]
pub(crate) struct DeviceMemory {
    pub tables: Span,
    /// SRAM, then HBM.
    pub banks: [Span; 2],
}

/// A running board.
pub(crate) struct Device {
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
            device.link.board = format!("{} (chip {chip})", device.link.board);
            device.link.has_peers = true;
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
        let (whole, layout) = (link.transport.memory(), descriptor.layout);
        if !layout.fits(whole.len()) || descriptor.ticks_per_second == 0 {
            return Err(link.protocol("its descriptor does not fit its memory"));
        }
        let banks = layout.banks.map(|bank| whole.part(bank.offset, bank.bytes));
        let tables = whole.part(layout.tables.offset, layout.tables.bytes);
        Ok(Self { link, descriptor, memory: DeviceMemory { tables, banks } })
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
        let programs = Table::new(0, chip.words.len() as u32);
        let words = self.memory.tables.words();
        let written =
            [(programs, &chip.words), (container, &sections)].iter().all(|(table, values)| {
                (0..).zip(*values).all(|(at, word)| table.set(words, at, word).is_some())
            });
        let banks_fit = self
            .memory
            .banks
            .iter()
            .zip(chip.plan.banks)
            .all(|(has, needs)| needs.bytes <= has.len());
        if !written || !banks_fit {
            return Err(self.link.protocol("it has less memory than the plan needs"));
        }

        self.link.send(&Command::Load { container })?;
        match self.link.wait_for("checking the plan", Link::next_event)? {
            Event::Loaded => Ok(()),
            other => Err(self.link.unexpected(&other)),
        }
    }
}

/// The rings and the doorbell of a board.
pub(crate) struct Link {
    board: String,
    has_peers: bool,
    transport: Box<dyn Transport>,
    line_table: Option<PathBuf>,
    commands: Producer,
    events: Consumer,
}

impl Link {
    fn new(board: &BoardSpec, transport: Box<dyn Transport>) -> Self {
        let (commands, events) = Default::default();
        Self {
            board: board.name(),
            has_peers: false,
            transport,
            line_table: board.line_table(),
            commands,
            events,
        }
    }

    pub fn send(&mut self, command: &Command) -> Result<(), DeviceError> {
        let sent = self.commands.push(&self.transport.memory().control().commands, command);
        sent.map_err(|error| self.protocol(error))?;
        self.ring();
        Ok(())
    }

    /// The next event. A failure that the board reports is an error.
    pub fn next_event(&mut self) -> Result<Option<Event>, DeviceError> {
        match self.events.pop(&self.transport.memory().control().events) {
            Ok(Some(Event::Failed(failure))) => {
                Err(DeviceError::Refused { board: self.board.clone(), failure })
            }
            popped => popped.map_err(|error| self.protocol(error)),
        }
    }

    pub fn ring(&self) {
        self.transport.doorbell().ring();
    }

    pub fn watchdog(&self) -> Watchdog {
        let patience = self.transport.patience();
        let is_endless = patience == Duration::MAX;
        Watchdog::new(if self.has_peers && !is_endless { PATIENCE_AMONG_PEERS } else { patience })
    }

    /// Sleeps until the board rings, `also` can be read, or one tick of the watchdog has passed.
    /// Returns whether `also` can be read.
    pub fn sleep(
        &mut self,
        also: Option<BorrowedFd<'_>>,
        watchdog: &mut Watchdog,
        phase: &'static str,
    ) -> Result<bool, DeviceError> {
        let bell = self.transport.doorbell();
        let slept =
            doorbell::wait([bell.as_fd(), also.unwrap_or(bell.as_fd())], Some(Watchdog::TICK));
        let [rung, ready] = slept.map_err(|error| self.protocol(error))?;
        self.check(rung, watchdog, phase).map(|()| ready)
    }

    /// After a sleep: fails if the board has crashed, died or stood still for too long.
    pub fn check(
        &mut self,
        rung: bool,
        watchdog: &mut Watchdog,
        phase: &'static str,
    ) -> Result<(), DeviceError> {
        let is_there = !rung || self.transport.doorbell().answer();
        if let Some(report) = self.control().crash() {
            return Err(self.crashed(report.text()));
        }
        if !is_there {
            return Err(DeviceError::Died {
                board: self.board.clone(),
                phase,
                cause: self.transport.epitaph(),
            });
        }
        if watchdog.has_run_out(self.control().heartbeat()) {
            return Err(DeviceError::Stalled {
                board: self.board.clone(),
                phase,
                patience: watchdog.patience(),
            });
        }
        Ok(())
    }

    pub fn unexpected(&self, event: &Event) -> DeviceError {
        self.protocol(format_args!("it sent {event:?} out of turn"))
    }

    fn wait_for<T>(
        &mut self,
        phase: &'static str,
        mut ready: impl FnMut(&mut Self) -> Result<Option<T>, DeviceError>,
    ) -> Result<T, DeviceError> {
        let mut watchdog = self.watchdog();
        loop {
            if let Some(answer) = ready(self)? {
                return Ok(answer);
            }
            self.sleep(None, &mut watchdog, phase)?;
        }
    }

    fn control(&self) -> &Control {
        self.transport.memory().control()
    }

    fn crashed(&self, cause: &str) -> DeviceError {
        let located = self.line_table.as_ref().zip(self.control().image());
        let located =
            located.and_then(|(table, image)| lines::locate(cause, table, image.payload_checksum));
        let cause = located.unwrap_or_else(|| cause.to_owned());
        DeviceError::Crashed { board: self.board.clone(), cause }
    }

    fn protocol(&self, cause: impl ToString) -> DeviceError {
        DeviceError::Protocol { board: self.board.clone(), cause: cause.to_string() }
    }
}
