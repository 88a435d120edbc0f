//! The transport to an emulated board: a child process whose RAM is shared memory, and whose doorbell
//! is a socket. The process is QEMU, or a port's own simulator.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, iter};

use forebay_os::doorbell::Doorbell;
use forebay_os::process::ChildGuard;
use forebay_os::{SharedMemory, Span, platform};
use forebay_shared::description::{BoardFile, Description, Qemu};
use forebay_shared::device::{BootRequest, Descriptor};
use forebay_shared::flash::file::{self, Contents, ImageFileError};

use super::error::DeviceError;
use super::qemu;
use super::simulator::SimulatorProgram;
use super::transport::Transport;

/// QEMU with its code and its cache of translated code, or a simulator.
const EMULATOR_BYTES: u64 = 56 << 20;

/// A board that the host starts from a flash file.
#[derive(Clone, Debug)]
pub struct Emulated {
    pub description: BoardFile,
    pub emulator: Emulator,
    pub flash: PathBuf,
    /// The command that writes `flash`.
    pub flash_command: String,
    /// A run leaves the flash as it is, so that many can share it. An update does not.
    pub writes_flash: bool,
}

#[derive(Clone, Debug)]
pub enum Emulator {
    Qemu(Qemu),
    Simulator(SimulatorProgram),
}

/// The open files that an emulator finds.
pub(super) struct Inherited {
    pub ram_path: String,
    pub ram_bytes: u64,
    pub flash: RawFd,
    /// The bytes of a ROM that lies outside the RAM file.
    pub rom: Option<RawFd>,
    pub doorbell: RawFd,
}

/// How to start an emulator, and how to treat it.
pub(super) struct Invocation {
    pub command: Command,
    /// What messages call it.
    pub name: &'static str,
    pub timeout: Duration,
    /// Then it gets a moment to finish its files, such as a waveform, before it is killed.
    pub exits_on_hang_up: bool,
}

struct Running {
    memory: Span,
    /// Before `process`, so that it closes first.
    doorbell: Doorbell,
    process: Process,
    stderr: File,
    name: &'static str,
    timeout: Duration,
    /// Open for its lock.
    _flash: File,
    /// Open, so that other runs see how much of it is still to be touched.
    _ram: SharedMemory,
}

struct Process {
    child: ChildGuard,
    exits_on_hang_up: bool,
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.exits_on_hang_up {
            self.child.exit_status();
        }
    }
}

impl Emulated {
    /// QEMU keeps a copy of the whole flash.
    pub(super) fn overhead_bytes(&self) -> u64 {
        let Description { flash, memory, .. } = &*self.description;
        EMULATOR_BYTES + memory.firmware.bytes + flash.as_ref().map_or(0, |it| it.bytes.into())
    }

    /// Opens, locks and checks the file to boot.
    pub(super) fn open_flash(&self) -> Result<(File, Contents), DeviceError> {
        let board = self.description.name.clone();
        let path = self.flash.clone();
        let unbootable = |reason| DeviceError::Unbootable {
            board: board.clone(),
            path: path.clone(),
            reason,
            command: self.flash_command.clone(),
        };
        let opened = file::lock(&path, self.writes_flash);
        let Some(file) = opened.map_err(|error| unbootable(ImageFileError::Io(error)))? else {
            return Err(DeviceError::InUse { board, path });
        };
        let contents = Contents::read(&file).map_err(unbootable)?;
        contents.check_for(&self.description).map_err(unbootable)?;
        Ok((file, contents))
    }

    pub(super) fn start(&self, request: &BootRequest) -> Result<Box<dyn Transport>, DeviceError> {
        let (flash, contents) = self.open_flash()?;
        let board = self.description.name.clone();
        if let Emulator::Simulator(simulator) = &self.emulator {
            simulator.check().map_err(|reason| DeviceError::NoSimulator {
                board: board.clone(),
                path: simulator.path.clone(),
                reason,
                command: self.flash_command.clone(),
            })?;
        }
        match (self.launch(request, flash, &contents), &self.emulator) {
            (Ok(running), _) => Ok(Box::new(running)),
            (Err(error), Emulator::Qemu(qemu)) if error.kind() == io::ErrorKind::NotFound => {
                Err(DeviceError::NoEmulator { board, program: qemu.program.clone() })
            }
            (Err(source), _) => Err(DeviceError::Start { board, source }),
        }
    }

    fn launch(
        &self,
        request: &BootRequest,
        flash: File,
        contents: &Contents,
    ) -> io::Result<Running> {
        let Description { memory: map, banks, .. } = &*self.description;
        let shared_bytes = banks.map_or(request.layout, |banks| banks.layout()).bytes();
        let (ram_start, used_bytes) = match &self.emulator {
            Emulator::Qemu(qemu) => (qemu.ram_start, qemu.ram_bytes(map, shared_bytes)),
            Emulator::Simulator(simulator) => {
                let start = simulator.settings.ram_start;
                let ends =
                    [self.description.code(), map.firmware, map.shared].map(|it| it.range().end);
                (start, ends.into_iter().fold(start, u64::max) - start)
            }
        };
        let fixed_bytes = self.description.qemu.as_ref().and_then(Qemu::fixed_ram_bytes);
        let ram_bytes = fixed_bytes.unwrap_or(used_bytes);
        let ram = SharedMemory::sparse(ram_bytes, used_bytes)?;
        let whole = ram.map()?;
        let at = |address: u64, bytes: u64| whole.part(address - ram_start, bytes);

        let memory = at(map.shared.start, shared_bytes);
        let kernels = Descriptor::label(&env::var("FOREBAY_ISA").unwrap_or_default());
        memory.control().request_boot(&BootRequest { kernels, ..*request });
        let mut rom = None;
        if let Contents::Image(image) = contents {
            if self.description.rom.is_some() && matches!(self.emulator, Emulator::Qemu(_)) {
                rom.insert(platform::anonymous_file()?).write_all(&image.payload)?;
            } else {
                let start = self.description.code().start;
                at(start, image.payload.len() as u64).copy_in(&image.payload);
            }
            memory.control().announce_image(&image.header);
        }

        let (doorbell, far_end) = Doorbell::pair()?;
        let mut inherited = vec![ram.as_fd(), flash.as_fd(), far_end.as_fd()];
        inherited.extend(rom.as_ref().map(File::as_fd));
        let files = Inherited {
            ram_path: format!("/dev/fd/{}", ram.as_fd().as_raw_fd()),
            ram_bytes,
            flash: flash.as_raw_fd(),
            rom: rom.as_ref().map(File::as_raw_fd),
            doorbell: far_end.as_fd().as_raw_fd(),
        };
        let Invocation { mut command, name, timeout, exits_on_hang_up } = match &self.emulator {
            Emulator::Qemu(qemu) => qemu::invocation(qemu, self, request.cores, &files),
            Emulator::Simulator(simulator) => simulator.invocation(&files),
        };

        let stderr = platform::anonymous_file()?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        let process = Process { child: ChildGuard::spawn(command, &inherited)?, exits_on_hang_up };
        Ok(Running { memory, doorbell, process, stderr, name, timeout, _flash: flash, _ram: ram })
    }
}

impl Transport for Running {
    fn memory(&self) -> &Span {
        &self.memory
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn exit_reason(&mut self) -> String {
        let ending = match self.process.child.exit_status() {
            Some(status) => format!("{} ended with {status}", self.name),
            None => format!("{} closed its doorbell", self.name),
        };
        let mut output = Vec::new();
        // If its stderr cannot be read, the exit status has to do.
        let _ = self.stderr.rewind();
        let _ = (&self.stderr).take(4096).read_to_end(&mut output);
        let output = String::from_utf8_lossy(&output);
        iter::once(ending.as_str()).chain(output.lines()).collect::<Vec<_>>().join("\n")
    }

    fn private_bytes(&self) -> u64 {
        platform::private_bytes(self.process.child.id()).unwrap_or(0)
    }
}
