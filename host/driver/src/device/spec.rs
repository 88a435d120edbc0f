//! Which built-in board to start. This is the one place that knows their kinds.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_firmware::ALL_BOARDS;
use forebay_firmware::work_counter::WorkCounter;
use forebay_os::SharedMemory;
use forebay_planner::BoardMemory;
use forebay_shared::description::{self, BoardFile};
use forebay_shared::device::{BootRequest, ExchangeArea, Layout};
use forebay_shared::flash::file::{Image, ImageFileError};

use super::attached::{self, Attached};
use super::emulated::{Emulated, Emulator};
use super::engine_choice::EngineChoice;
use super::error::DeviceError;
use super::native::{self, Gpu, Isolation, Launch, SharedExchangeArea};
use super::simulator::SimulatorProgram;
use super::transport::Transport;

/// One of the built-in boards, named but not yet started.
#[derive(Clone, Debug)]
pub struct BoardSpec {
    kind: Kind,
    engine: EngineChoice,
}

#[derive(Clone, Debug)]
enum Kind {
    Native(Launch),
    Emulated(Box<Emulated>),
    Attached(Box<Attached>),
}

impl BoardSpec {
    /// The names of the boards that need no description file or bus address.
    pub const NAMES: &[&str] = &[native::NAME, ALL_BOARDS[0].0, ALL_BOARDS[1].0, ALL_BOARDS[2].0];

    /// `name` is one of [`NAMES`](Self::NAMES), the path of a description file, `pci:ADDRESS` or
    /// `uio:DEVICE`. `flash` replaces an emulated board's flash file.
    ///
    /// With `own_process` a native board is this program, started again, which must then call
    /// [`serve_if_board_process`](super::serve_if_board_process). Otherwise it runs on threads.
    pub fn new(name: &str, flash: Option<&Path>, own_process: bool) -> Result<Self, DeviceError> {
        Self::find(name, flash, own_process, false)
    }

    /// As [`new`](Self::new), but a description stands in for `[hardware]` that does not answer.
    pub fn for_planning(
        name: &str,
        flash: Option<&Path>,
        own_process: bool,
    ) -> Result<Self, DeviceError> {
        Self::find(name, flash, own_process, true)
    }

    /// The native board on threads, whose first core runs all tiles and tells `counter` of them.
    #[doc(hidden)]
    pub fn counting(counter: Arc<WorkCounter>) -> Self {
        let mut launch = Launch::from(Isolation::Threads);
        launch.counter = Some(counter);
        Self { kind: Kind::Native(launch), engine: EngineChoice::Auto }
    }

    fn find(
        name: &str,
        flash: Option<&Path>,
        own_process: bool,
        may_be_absent: bool,
    ) -> Result<Self, DeviceError> {
        let kind = match name {
            native::NAME if own_process => Kind::Native(Isolation::Process.into()),
            native::NAME => Kind::Native(Isolation::Threads.into()),
            _ => match Attached::find(name) {
                Some(found) => Kind::Attached(Box::new(found?)),
                None => Self::described(name, flash, may_be_absent)?,
            },
        };
        let board = Self { kind, engine: EngineChoice::Auto };
        match (&board.kind, flash) {
            (Kind::Emulated(_), _) | (_, None) => Ok(board),
            _ => Err(DeviceError::TakesNoFlash { board: board.name() }),
        }
    }

    /// The same board, with this choice of a matrix engine. Only the native board drives a GPU.
    pub fn with_engine(self, engine: EngineChoice) -> Result<Self, DeviceError> {
        match engine {
            EngineChoice::Vulkan(number) if self.is_native() => {
                Ok(self.with_gpu(Gpu::find(number)?))
            }
            EngineChoice::Vulkan(_) => Err(DeviceError::GpuNotNative { board: self.name() }),
            _ => Ok(Self { engine, ..self }),
        }
    }

    /// The same board with `gpu` as its matrix engine, if it is the native one.
    #[must_use]
    pub fn with_gpu(mut self, gpu: Gpu) -> Self {
        if let Kind::Native(launch) = &mut self.kind {
            self.engine = EngineChoice::Vulkan(Some(gpu.number));
            launch.gpu = Some(Box::new(gpu));
        }
        self
    }

    /// The same board as one of `chips`, each of which keeps at most `cap` bytes in the GPU.
    pub(crate) fn with_gpu_memory(&self, cap: Option<u64>, chips: usize) -> Self {
        let mut board = self.clone();
        if let Kind::Native(Launch { gpu: Some(gpu), pinned_bytes, .. }) = &mut board.kind {
            *pinned_bytes = cap.unwrap_or_else(|| gpu.default_pinned_bytes(chips));
        }
        board
    }

    /// The GPU that it drives.
    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.kind {
            Kind::Native(launch) => launch.gpu.as_deref(),
            _ => None,
        }
    }

    /// The choice of a matrix engine.
    pub fn engine(&self) -> &EngineChoice {
        &self.engine
    }

    fn described(
        name: &str,
        flash: Option<&Path>,
        may_be_absent: bool,
    ) -> Result<Kind, DeviceError> {
        let bad_description = |cause| DeviceError::Description { path: name.into(), cause };
        let text = match ALL_BOARDS.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => (*text).to_owned(),
            None if Path::new(name).is_file() => {
                fs::read_to_string(name).map_err(|error| bad_description(error.to_string()))?
            }
            None => return Err(DeviceError::UnknownBoard { name: name.to_owned() }),
        };
        let description = BoardFile::parse(&text).map_err(|it| bad_description(it.to_string()))?;
        let flag = flash.map(|path| format!(" --flash {}", path.display())).unwrap_or_default();
        let flash = flash.map_or_else(|| description::default_flash(&description.name), Into::into);
        let emulator = if let Some(qemu) = description.qemu.clone() {
            Emulator::Qemu(qemu)
        } else if let Some(settings) = description.simulator.clone() {
            Emulator::Simulator(SimulatorProgram::new(settings, Path::new(name), &flash))
        } else {
            let rule = "`device` must be `pci:ADDRESS` or `uio:DEVICE`";
            let find = |device| Attached::find(device).ok_or_else(|| bad_description(rule.into()));
            let found = description.hardware.as_ref().map(|it| find(&it.device)).transpose()?;
            let board = match found {
                Some(Ok(board)) => board.with_description(description),
                Some(Err(error)) if !may_be_absent => return Err(error),
                _ => Attached::described(description).expect("only QEMU does without [banks]"),
            };
            return Ok(Kind::Attached(Box::new(board)));
        };
        Ok(Kind::Emulated(Box::new(Emulated {
            flash,
            flash_command: format!("cargo xtask flash --board {name}{flag}"),
            writes_flash: false,
            description,
            emulator,
        })))
    }

    /// Whether it runs on this machine's own cores.
    pub fn is_native(&self) -> bool {
        matches!(self.kind, Kind::Native(_))
    }

    /// What messages call it.
    pub fn name(&self) -> String {
        match &self.kind {
            Kind::Native(_) => native::NAME.to_owned(),
            Kind::Emulated(board) => board.description.name.clone(),
            Kind::Attached(board) => board.name.clone(),
        }
    }

    /// The cores that it gets unless the user says otherwise.
    pub fn default_cores(&self) -> usize {
        match &self.kind {
            Kind::Native(_) | Kind::Emulated(_) => {
                forebay_os::limits::physical_cores().min(self.max_cores())
            }
            Kind::Attached(_) => self.max_cores(),
        }
    }

    /// The most cores that it can start.
    pub fn max_cores(&self) -> usize {
        match &self.kind {
            Kind::Native(_) => forebay_firmware::MAX_CORES,
            Kind::Emulated(board) => board.description.cores as usize,
            Kind::Attached(board) => {
                (board.descriptor.cores as usize).clamp(1, forebay_firmware::MAX_CORES)
            }
        }
    }

    /// Its memory, unless the host sizes that for each run.
    pub fn fixed_layout(&self) -> Option<Layout> {
        match &self.kind {
            Kind::Native(_) => None,
            Kind::Emulated(board) => board.description.banks.map(|banks| banks.layout()),
            Kind::Attached(board) => Some(board.descriptor.layout),
        }
    }

    /// The description file that it was named by.
    pub fn description(&self) -> Option<&BoardFile> {
        match &self.kind {
            Kind::Native(_) => None,
            Kind::Emulated(board) => Some(&board.description),
            Kind::Attached(board) => board.description.as_ref(),
        }
    }

    /// What a plan must know of its memory, beyond the sizes of its banks.
    pub fn memory(&self) -> BoardMemory {
        let layout = self.fixed_layout();
        let all_tables = layout.map(|layout| layout.tables.bytes);
        let card = if let Kind::Attached(board) = &self.kind { Some(board) } else { None };
        let table_bytes = card.map(|card| card.table_bytes()).or(all_tables);
        BoardMemory {
            table_bytes,
            has_bounce_buffer: table_bytes < all_tables.map(|bytes| bytes / 4 * 4),
            bank_bytes: layout.map(|layout| layout.banks.map(|bank| bank.bytes)),
            has_own_banks: card.is_some(),
        }
    }

    /// All that it can address, if it is an emulated board that the host sizes for each run.
    pub fn max_shared_bytes(&self) -> Option<u64> {
        self.description().filter(|file| file.banks.is_none()).map(|file| file.memory.shared.bytes)
    }

    /// Refuses a layout that is larger than that.
    pub fn check_holds(&self, layout: Layout) -> Result<(), DeviceError> {
        let needs = layout.bytes();
        match self.max_shared_bytes() {
            Some(has) if needs > has => {
                Err(DeviceError::TooMuchMemory { board: self.name(), needs, has })
            }
            _ => Ok(()),
        }
    }

    /// Whether only its DMA engine reaches HBM, even in a run that does not ask for that.
    pub fn is_staged(&self) -> bool {
        match &self.kind {
            Kind::Attached(board) => board.descriptor.staged != 0,
            _ => self.description().and_then(|file| file.banks).is_some_and(|banks| banks.staged),
        }
    }

    /// Refuses more `cores` than it has, and `staged` if it has booted as a direct board.
    pub fn check_takes(&self, cores: u32, staged: bool) -> Result<(), DeviceError> {
        let max = self.max_cores();
        if cores as usize > max {
            return Err(DeviceError::TooManyCores { board: self.name(), max });
        }
        if staged && self.outlives_host() && !self.is_staged() {
            return Err(DeviceError::NotStaged { board: self.name() });
        }
        Ok(())
    }

    /// Caps on SRAM and HBM, lowered to what the board has.
    pub fn within_banks(&self, caps: [Option<u64>; 2]) -> [Option<u64>; 2] {
        let Some(Layout { banks, .. }) = self.fixed_layout() else { return caps };
        [0, 1].map(|bank| Some(banks[bank].bytes.min(caps[bank].unwrap_or(u64::MAX))))
    }

    /// The most that it takes of the host's RAM, beside its banks and tables.
    pub fn overhead_bytes(&self, cores: u32) -> u64 {
        match &self.kind {
            Kind::Native(launch) => launch.overhead_bytes(cores),
            Kind::Emulated(board) => board.overhead_bytes(),
            Kind::Attached(board) => board.overhead_bytes(),
        }
    }

    pub(super) fn start(&self, request: &BootRequest) -> Result<Box<dyn Transport>, DeviceError> {
        self.check_takes(request.cores, request.staged != 0)?;
        self.check_holds(request.layout)?;
        match &self.kind {
            Kind::Native(launch) => native::start(launch, request),
            Kind::Emulated(board) => board.start(request),
            Kind::Attached(board) => board.connect(),
        }
    }

    /// Where xtask has left the line table of its firmware.
    pub(super) fn line_table(&self) -> Option<PathBuf> {
        match &self.kind {
            Kind::Native(_) => None,
            Kind::Emulated(board) => Some(description::line_table(&board.flash)),
            Kind::Attached(board) => {
                Some(description::line_table(&description::default_flash(board.firmware_name())))
            }
        }
    }

    /// Whether it runs on when the host is done with it, so that the host cannot reset it.
    pub fn outlives_host(&self) -> bool {
        matches!(self.kind, Kind::Attached(_))
    }

    /// Whether `image` is for this board, as far as the host can tell.
    pub fn check_image(&self, image: &Image) -> Result<(), ImageFileError> {
        match &self.kind {
            Kind::Native(_) => image.check_name(native::NAME),
            Kind::Emulated(board) => image.check_for(&board.description),
            Kind::Attached(board) => image.check_name(board.firmware_name()),
        }
    }

    /// The same board, allowed to write its flash.
    pub(super) fn for_update(&self) -> Self {
        let mut board = self.clone();
        if let Kind::Emulated(emulated) = &mut board.kind {
            emulated.writes_flash = true;
        }
        board
    }

    /// Memory for an exchange area, if boards of this kind can all map one.
    pub(super) fn new_exchange_area(
        &self,
        area: &ExchangeArea,
    ) -> Result<Option<Arc<SharedMemory>>, DeviceError> {
        if !self.is_native() {
            return Ok(None);
        }
        SharedExchangeArea::new_memory(area).map_err(native::start_error)
    }

    /// The same board, as one of the chips that map `memory` at their `area`.
    pub(super) fn with_exchange_area(
        &self,
        memory: Option<Arc<SharedMemory>>,
        area: &ExchangeArea,
    ) -> Self {
        let mut board = self.clone();
        if let Kind::Native(launch) = &mut board.kind {
            launch.exchange = memory.map(|memory| SharedExchangeArea::new(memory, area));
        }
        board
    }

    /// What to do if its firmware speaks an older wire version.
    pub fn update_remedy(&self) -> String {
        match &self.kind {
            Kind::Native(_) => self.wire_remedy(),
            Kind::Emulated(board) => format!("update its firmware: run `{}`", board.flash_command),
            Kind::Attached(_) => {
                "update its firmware: run `cargo xtask flash` with its description file".to_owned()
            }
        }
    }

    /// What to do if its firmware speaks an unknown wire version.
    pub(super) fn wire_remedy(&self) -> String {
        match &self.kind {
            Kind::Native(_) => "the program was replaced while it started; run it again".to_owned(),
            Kind::Emulated(board) => format!("run `{}`", board.flash_command),
            Kind::Attached(_) => attached::REFLASH.to_owned(),
        }
    }
}
