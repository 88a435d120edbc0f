//! The QEMU transport: a bare-metal board whose RAM is shared memory, and whose UART is the doorbell.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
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
use super::transport::Transport;

/// The cache of translated code, which would otherwise grow outside the budget.
const CODE_CACHE_MIB: u64 = 16;

/// QEMU itself, with its code and the cache above.
const EMULATOR_BYTES: u64 = 56 << 20;

/// A board that QEMU can start.
#[derive(Clone, Debug)]
pub struct Emulated {
    pub description: BoardFile,
    pub qemu: Qemu,
    pub flash: PathBuf,
    /// The command that writes `flash`.
    pub flash_command: String,
    /// A run leaves the flash as it is, so that many can share it. An update does not.
    pub writes_flash: bool,
}

struct Running {
    memory: Span,
    doorbell: Doorbell,
    process: ChildGuard,
    stderr: File,
    is_debugged: bool,
    /// Open for its lock.
    _flash: File,
    /// Open, so that other runs see how much of it is still to be touched.
    _ram: SharedMemory,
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
        contents.check(&self.description).map_err(unbootable)?;
        Ok((file, contents))
    }

    pub(super) fn start(&self, request: &BootRequest) -> Result<Box<dyn Transport>, DeviceError> {
        let (flash, contents) = self.open_flash()?;
        match self.launch(request, flash, &contents) {
            Ok(running) => Ok(Box::new(running)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let board = self.description.name.clone();
                Err(DeviceError::NoEmulator { board, program: self.qemu.program.clone() })
            }
            Err(source) => Err(DeviceError::Start { board: self.description.name.clone(), source }),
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
        let ram_bytes = self.qemu.ram_bytes(map, shared_bytes);
        let ram = SharedMemory::new(ram_bytes)?;
        let whole = ram.map()?;
        let at = |address: u64, bytes: u64| whole.part(address - self.qemu.ram_start, bytes);

        let memory = at(map.shared.start, shared_bytes);
        let kernels = Descriptor::label(&env::var("FOREBAY_ISA").unwrap_or_default());
        memory.control().request_boot(&BootRequest { kernels, ..*request });
        if let Contents::Image(image) = contents {
            at(map.firmware.start, image.payload.len() as u64).copy_in(&image.payload);
            memory.control().announce_image(&image.header);
        }

        let (doorbell, far_end) = Doorbell::pair()?;
        let inherited = [ram.as_fd(), flash.as_fd(), far_end.as_fd()];
        let [ram_file, flash_file, socket] = inherited.map(|descriptor| descriptor.as_raw_fd());
        let mut command = Command::new(&self.qemu.program);
        let ram_path = format!("/dev/fd/{ram_file}");
        command.args(self.qemu.command_line(
            &self.description,
            request.cores,
            &ram_path,
            ram_bytes,
        ));
        command.args(["-accel", &format!("tcg,tb-size={CODE_CACHE_MIB}")]);
        command.args(["-chardev", &format!("socket,id=bell,fd={socket}")]);
        command.args(["-serial", "chardev:bell"]);
        if self.description.flash.is_some() {
            let readonly = if self.writes_flash { "off" } else { "on" };
            command.arg("-drive").arg(format!(
                "if=pflash,format=raw,file=/dev/fd/{flash_file},file.locking=off,readonly={readonly}"
            ));
        }
        let debugger = env::var("FOREBAY_GDB").ok().filter(|address| !address.is_empty());
        command.args(debugger.iter().flat_map(|address| ["-S", "-gdb", address]));

        let stderr = platform::anonymous_memory()?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        let process = ChildGuard::spawn(command, &inherited)?;
        let is_debugged = debugger.is_some();
        Ok(Running { memory, doorbell, process, stderr, is_debugged, _flash: flash, _ram: ram })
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
        if self.is_debugged { Duration::MAX } else { Duration::from_secs(30) }
    }

    fn exit_reason(&mut self) -> String {
        let ending = match self.process.exit_status() {
            Some(status) => format!("QEMU ended with {status}"),
            None => "QEMU closed its doorbell".to_owned(),
        };
        let mut output = Vec::new();
        // If its stderr cannot be read, the exit status has to do.
        let _ = self.stderr.rewind();
        let _ = (&self.stderr).take(4096).read_to_end(&mut output);
        let output = String::from_utf8_lossy(&output);
        iter::once(ending.as_str()).chain(output.lines()).collect::<Vec<_>>().join("\n")
    }

    fn private_bytes(&self) -> u64 {
        platform::private_bytes(self.process.id()).unwrap_or(0)
    }
}
