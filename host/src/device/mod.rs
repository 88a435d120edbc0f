//! The driver: starts a board, maps its memory, and exchanges commands and events with it.
//!
//! Above [`Transport`] nothing asks which board it is. All that the board writes is checked.

mod attached;
mod error;
mod lines;
mod native;
mod qemu;
mod spec;
mod transport;
#[cfg(feature = "cli")]
mod update;
#[cfg(feature = "cli")]
mod upkeep;
mod watchdog;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{env, iter};

use forebay_shared::device::{
    BootRequest, Command, Consumer, Control, Descriptor, Event, Layout, LogLine, Producer, Table,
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
#[cfg(feature = "cli")]
pub(crate) use self::update::{Updated, update};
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

/// The rings and the doorbell of a board.
pub(crate) struct Link {
    board: String,
    has_peers: bool,
    transport: Box<dyn Transport>,
    line_table: Option<PathBuf>,
    commands: Producer,
    events: Consumer,
    session: Option<u32>,
    log: Consumer,
    last_log_line: Option<LogLine>,
    shows_log: bool,
}

impl Link {
    fn new(board: &BoardSpec, transport: Box<dyn Transport>) -> Self {
        let (commands, events, session, last_log_line) = Default::default();
        let log = Consumer::follow(&transport.memory().control().log);
        let shows_log = env::var_os("FOREBAY_LOG").is_some_and(|value| !value.is_empty());
        let (line_table, board) = (board.line_table(), board.name());
        Self {
            board,
            has_peers: false,
            transport,
            line_table,
            commands,
            events,
            session,
            log,
            last_log_line,
            shows_log,
        }
    }

    /// Has the board drop whatever an earlier host left it with, and takes over that host's rings.
    fn open_session(&mut self) -> Result<(), DeviceError> {
        let session = self.control().session().wrapping_add(1).max(1);
        self.control().open_session(session);
        self.ring();
        self.wait_for("turning to this host", |link| {
            Ok((link.control().served_session() == session).then_some(()))
        })?;
        self.session = Some(session);
        self.commands = Producer::resume(&self.control().commands);
        self.events = Consumer::resume(&self.control().events);
        Ok(())
    }

    /// Takes the lines that wait, and no endless stream of them.
    fn read_log(&mut self) {
        let (log, ring) = (&mut self.log, &self.transport.memory().control().log);
        for line in iter::from_fn(|| log.pop(ring).ok().flatten()).take(16) {
            if self.shows_log {
                let _ = writeln!(io::stderr(), "{}: {}", self.board, line.escape_debug());
            }
            self.last_log_line = Some(line);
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
        let popped = self.events.pop(&self.transport.memory().control().events);
        self.read_log();
        match popped {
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
            self.read_log();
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
        let mut cause = located.unwrap_or_else(|| cause.to_owned());
        cause.extend(self.last_log_line.iter().map(|line| format!("\nits last log line: {line}")));
        DeviceError::Crashed { board: self.board.clone(), cause }
    }

    fn protocol(&self, cause: impl ToString) -> DeviceError {
        // A reset empties the rings, which then seem corrupt.
        if self.session.is_some_and(|session| session != self.control().served_session()) {
            let (board, cause) = (self.board.clone(), attached::GONE.to_owned());
            return DeviceError::Died { board, phase: "in use", cause };
        }
        DeviceError::Protocol { board: self.board.clone(), cause: cause.to_string() }
    }
}
