//! A running board: the handshake with its firmware, loading a plan, and admin commands.

use std::iter;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_os::HUGE_PAGE;
use forebay_shared::description::ImageContents;
use forebay_shared::device::{
    AdminCommand, BootRequest, Capabilities, Command, Control, Descriptor, EngineCapabilities,
    Event, Failure, Layout, Table, WIRE_VERSION,
};
use forebay_shared::flash::ImageHeader;
use forebay_shared::plan::container::{Tag, Writer};
use forebay_shared::plan::{Chip, Plan};
use forebay_shared::program::OpKinds;
use forebay_shared::verify::Verified;

use super::error::DeviceError;
use super::link::Link;
use super::memory::DeviceMemory;
use super::spec::BoardSpec;
use super::transport::Transport;

/// Room after a plan's tables: for the container that describes them, and once that is loaded for
/// the timeline of a traced step.
const SPARE_TABLE_BYTES: u64 = 16 << 10;

const UPDATE_IT: &str = "update its firmware with `forebay update`";

/// A board whose firmware has answered. An [`Engine`](crate::engine::Engine) loads a plan on it.
pub struct Device {
    link: Link,
    descriptor: Descriptor,
    capabilities: Capabilities,
    /// The board's engine, unless the user has chosen the cores.
    engine: Option<EngineCapabilities>,
    memory: DeviceMemory,
}

impl Device {
    /// Waits until the board behind `transport` has booted, and takes it over from any earlier host.
    /// Errors call it `name`.
    pub fn open(name: &str, transport: impl Transport + 'static) -> Result<Self, DeviceError> {
        let memory = transport.memory();
        if memory.is_unmapped()
            || memory.len() < size_of::<Control>() as u64
            || !memory.start().cast::<Control>().is_aligned()
        {
            let cause = "its transport maps no whole, aligned control block".to_owned();
            return Err(DeviceError::Protocol { board: name.to_owned(), cause });
        }
        let link = Link::new(name.to_owned(), Box::new(transport), None);
        let remedy = "build its firmware from this version of Forebay";
        let device = Self::handshake(link, remedy, false)?;
        device.check_wire(remedy)?;
        Ok(device)
    }

    /// Starts a built-in board with no plan. The sizes are for a board whose memory the host sizes.
    pub fn idle(
        board: &BoardSpec,
        cores: u32,
        table_bytes: u64,
        sram_bytes: u64,
    ) -> Result<Self, DeviceError> {
        let layout = Layout::packed(table_bytes, sram_bytes, 0);
        Self::start(board, &BootRequest::new(layout, cores, false))
    }

    /// As [`idle`](Self::idle), but it also starts a board whose firmware is of an older wire
    /// version, to describe or update it. Such a board takes no plan and no kernel test.
    pub fn for_maintenance(
        board: &BoardSpec,
        cores: u32,
        table_bytes: u64,
    ) -> Result<Self, DeviceError> {
        Self::boot(board, &BootRequest::new(Layout::packed(table_bytes, 0, 0), cores, false))
    }

    /// The memory that `chip` takes on a board whose memory the host sizes.
    pub fn layout_for(chip: &Chip) -> Layout {
        boot_request(chip, false).layout
    }

    /// The wire version that its firmware speaks.
    pub fn wire_version(&self) -> u32 {
        self.link.control().descriptor().and_then(Result::err).unwrap_or(WIRE_VERSION)
    }

    /// What the board says of itself: its name, cores, instruction set and memory layout.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// What its image was built with, and what its hardware adds.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The matrix engine that its GEMMs may go to: the board's, unless the cores were chosen.
    pub fn matrix_engine(&self) -> Option<&EngineCapabilities> {
        self.engine.as_ref()
    }

    /// How long the driver waits for its heartbeat: the transport's timeout, or what the board has
    /// stated if that is longer.
    pub fn timeout(&self) -> Duration {
        self.link.watchdog().timeout()
    }

    /// Its tables and banks.
    pub fn memory(&self) -> &DeviceMemory {
        &self.memory
    }

    /// The firmware image that runs, on a board whose bootloader says so.
    pub fn image(&self) -> Option<ImageHeader> {
        self.link.control().image()
    }

    /// Sends an admin command, and waits for its answer.
    pub fn admin_command(&mut self, command: AdminCommand) -> Result<u32, DeviceError> {
        if matches!(command, AdminCommand::Exercise(_)) {
            self.check_wire(UPDATE_IT)?;
        }
        self.link.send(&Command::Admin(command))?;
        match self.link.wait_for("serving an admin command", Link::next_event)? {
            Event::Done(answer) => Ok(answer),
            other => Err(self.link.unexpected(&other)),
        }
    }

    /// The most that any core has had on its stack, on a board that can tell.
    pub fn stack_bytes(&mut self) -> Result<Option<u32>, DeviceError> {
        match self.admin_command(AdminCommand::MeasureStack) {
            Err(DeviceError::Refused { failure: Failure::Unsupported, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// The last line that the firmware has logged.
    pub fn last_log_line(&self) -> Option<&str> {
        self.link.last_log_line.as_deref()
    }

    /// Starts `board` for each of the plan's chips with these `numbers`, with the cores and memory
    /// that it needs. Also returns whether they map one exchange area.
    pub(crate) fn start_chips(
        board: &BoardSpec,
        plan: &Plan,
        numbers: Range<usize>,
        staged: bool,
    ) -> Result<(Vec<Self>, bool), DeviceError> {
        let chips = &plan.chips[numbers];
        let area = match chips {
            [first, _, ..] => board.new_exchange_area(&first.plan.exchange)?,
            _ => None,
        };
        let start = |chip: &Chip| {
            let board = board.with_exchange_area(area.clone(), &chip.plan.exchange);
            Self::start(&board, &boot_request(chip, staged))
        };
        Ok((chips.iter().map(start).collect::<Result<_, _>>()?, area.is_some()))
    }

    /// What errors call it.
    pub(crate) fn name(&self) -> &str {
        &self.link.board
    }

    /// The operations and weight types that it states. A firmware of an older wire version has none.
    pub(crate) fn stated_image(&self) -> Result<ImageContents, DeviceError> {
        self.check_wire(UPDATE_IT)?;
        let operations = OpKinds::from_words(self.capabilities.operations);
        Ok(ImageContents::new(self.capabilities.weight_types, operations))
    }

    /// Loads the plan's chip number `chip`. The firmware verifies it again.
    pub(crate) fn load(&mut self, plan: &Verified<Plan>, chip: usize) -> Result<(), DeviceError> {
        self.check_wire(UPDATE_IT)?;
        self.load_chip(&plan.chips[chip])?;
        if plan.chips.len() > 1 {
            self.link.set_chip(chip);
        }
        Ok(())
    }

    /// What the board takes of the host's RAM, beside its banks and tables.
    pub(crate) fn private_bytes(&self) -> u64 {
        self.link.transport.private_bytes()
    }

    /// Readable when the board has rung.
    pub(crate) fn doorbell(&self) -> BorrowedFd<'_> {
        self.link.transport.doorbell().as_fd()
    }

    /// The command and event rings.
    pub(crate) fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn start(board: &BoardSpec, request: &BootRequest) -> Result<Self, DeviceError> {
        let mut device = Self::boot(board, request).map_err(|error| match error {
            // Opening the GPU is all that can fail while a native board boots.
            DeviceError::Crashed { cause, .. } if board.gpu().is_some() => {
                DeviceError::NoGpu { cause }
            }
            error => error,
        })?;
        device.check_wire(&board.update_remedy())?;
        device.engine = board.engine().pick(&device.link.board, &device.capabilities)?;
        Ok(device)
    }

    /// Fails on a firmware that can only be described and updated.
    fn check_wire(&self, remedy: &str) -> Result<(), DeviceError> {
        let board = self.link.board.clone();
        match self.wire_version() {
            WIRE_VERSION => Ok(()),
            version => Err(DeviceError::Wire { board, version, remedy: remedy.to_owned() }),
        }
    }

    fn boot(board: &BoardSpec, request: &BootRequest) -> Result<Self, DeviceError> {
        let link = Link::new(board.name(), board.start(request)?, board.line_table());
        Self::handshake(link, &board.wire_remedy(), request.staged != 0)
    }

    /// Waits for the descriptor and opens a session. `wire_remedy` says what to do about a firmware
    /// of an unknown wire version.
    fn handshake(mut link: Link, wire_remedy: &str, staged: bool) -> Result<Self, DeviceError> {
        let found = link.wait_for("booting", |link| Ok(link.control().updatable_descriptor()))?;
        let descriptor = found.map_err(|version| DeviceError::Wire {
            board: link.board.clone(),
            version,
            remedy: wire_remedy.to_owned(),
        })?;
        let memory = link.transport.regions(&descriptor.layout);
        let memory = memory.filter(|_| descriptor.ticks_per_second > 0);
        let memory =
            memory.ok_or_else(|| link.protocol("its descriptor does not fit its memory"))?;
        if staged && descriptor.staged == 0 {
            return Err(DeviceError::NotStaged { board: link.board });
        }
        // A firmware of an older wire version states none.
        let capabilities = link.control().capabilities().unwrap_or(Capabilities::new(None));
        link.stated_timeout = link.control().stated_timeout();
        link.open_session()?;
        Ok(Self { link, descriptor, capabilities, engine: capabilities.engine().copied(), memory })
    }

    fn load_chip(&mut self, chip: &Chip) -> Result<(), DeviceError> {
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
                let board = self.link.board.clone();
                return Err(DeviceError::TooSmall { board, part, has, needs });
            }
        }
        // The zeros clear what an earlier host has left in the page table.
        let planned =
            chip.words.iter().chain(iter::repeat(&0)).take(chip.plan.table_words as usize);
        for (word, &value) in tables.words().iter().zip(planned.chain(&sections)) {
            word.store(value, Ordering::Relaxed);
        }

        self.link.send(&Command::Load { container })?;
        match self.link.wait_for("checking the plan", Link::next_event) {
            Ok(Event::Loaded) => Ok(()),
            Ok(other) => Err(self.link.unexpected(&other)),
            Err(DeviceError::Refused { board, failure: Failure::Unsupported }) => {
                Err(DeviceError::NoTraining { board })
            }
            Err(error) => Err(error),
        }
    }
}

/// Asks for the cores and memory that `chip` needs.
fn boot_request(chip: &Chip, staged: bool) -> BootRequest {
    let [sram, hbm] = chip.plan.banks.map(|bank| bank.bytes);
    let table_bytes = 4 * u64::from(chip.plan.table_words) + SPARE_TABLE_BYTES;
    let mut layout = Layout::packed(table_bytes, sram, hbm);
    // The gap is never touched, and lets huge pages cover HBM from its first byte.
    if hbm >= HUGE_PAGE as u64 {
        layout.banks[1].offset = layout.banks[1].offset.next_multiple_of(HUGE_PAGE as u64);
    }
    BootRequest::new(layout, chip.plan.cores, staged)
}
