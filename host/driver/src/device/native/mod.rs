//! The `native` transport: the firmware on this machine's own cores, over shared memory.
//!
//! This file is the host's side. `board.rs` is the firmware's, and sees nothing but the memory and
//! the doorbell.

mod board;
mod exchange;
mod gpu;
#[cfg_attr(not(feature = "vulkan"), path = "no_vulkan.rs")]
mod vulkan;

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{env, io};

use forebay_firmware::kernels::{Isa, Kernels};
use forebay_firmware::work_counter::WorkCounter;
use forebay_os::doorbell::Doorbell;
use forebay_os::process::{self, ChildGuard};
use forebay_os::{SharedMemory, Span, platform};
use forebay_shared::device::BootRequest;

pub(super) use self::board::NAME;
pub(super) use self::exchange::SharedExchangeArea;
use self::gpu::GpuRequest;
pub use self::gpu::{Gpu, GpuKind};
use super::error::DeviceError;
use super::transport::Transport;

/// The first argument with which the program is run again as a board.
const BOARD_ARGUMENT: &str = "__native-board";

/// Precedes the request for the GPU that such a board drives.
const GPU_ARGUMENT: &str = "--gpu";

/// What a GPU may keep on a board with no plan: enough for a selftest.
const IDLE_PINNED_BYTES: u64 = 16 << 20;

/// Where the firmware runs.
#[derive(Clone, Copy, Debug)]
pub enum Isolation {
    /// In a process of its own, which never opens the checkpoint.
    Process,
    /// In the host's process, for a program that cannot be run again as a board.
    Threads,
}

/// How to start one native board.
#[derive(Clone, Debug)]
pub struct Launch {
    isolation: Isolation,
    pub exchange: Option<SharedExchangeArea>,
    pub gpu: Option<Box<Gpu>>,
    /// The cap on the weights that the GPU keeps.
    pub pinned_bytes: u64,
    /// Counts the tiles of a board on threads.
    pub counter: Option<Arc<WorkCounter>>,
}

impl From<Isolation> for Launch {
    fn from(isolation: Isolation) -> Self {
        Self {
            isolation,
            exchange: None,
            gpu: None,
            pinned_bytes: IDLE_PINNED_BYTES,
            counter: None,
        }
    }
}

impl Launch {
    pub fn overhead_bytes(&self, cores: u32) -> u64 {
        let gpu = self.gpu.as_ref().map_or(0, |gpu| gpu.host_bytes);
        // Each mapping of the process ends in a partly used page, and so do a core's stack and heap.
        let slack = forebay_os::page_slack(32 + 2 * u64::from(cores));
        (768 << 10) + u64::from(cores) * (128 << 10) + slack + gpu
    }
}

/// The kernels that a native board runs: the best of this CPU, or those that `FOREBAY_ISA` names.
pub fn kernels() -> Result<Kernels, DeviceError> {
    let Some(name) = env::var_os("FOREBAY_ISA").filter(|name| !name.is_empty()) else {
        return Ok(Kernels::best());
    };
    let name = name.to_string_lossy().into_owned();
    Isa::from_name(&name).and_then(Kernels::new).ok_or_else(|| {
        let available = Isa::ALL.iter().filter(|isa| Kernels::new(**isa).is_some());
        DeviceError::Isa { name, available: available.map(|isa| isa.name()).collect() }
    })
}

/// This program, behind the one that `FOREBAY_RUNNER` names. Without `binfmt_misc` a process under
/// qemu-user can start it in no other way.
fn own_program() -> io::Result<Command> {
    let program = env::current_exe()?;
    let Some(runner) = env::var_os("FOREBAY_RUNNER").filter(|runner| !runner.is_empty()) else {
        return Ok(Command::new(program));
    };
    let mut command = Command::new(runner);
    command.arg(program);
    Ok(command)
}

pub(super) fn start_error(source: io::Error) -> DeviceError {
    DeviceError::Start { board: NAME.to_owned(), source }
}

pub(super) fn start(
    launch: &Launch,
    request: &BootRequest,
) -> Result<Box<dyn Transport>, DeviceError> {
    Ok(Box::new(Native::start(launch, kernels()?, request).map_err(start_error)?))
}

/// Runs the firmware if this process was started as a native board, and returns `None` otherwise.
///
/// A program that gives its boards [their own processes](super::BoardSpec::new) calls this first in
/// `main`, and exits if it returns an outcome.
pub fn serve_if_board_process() -> Option<Result<(), DeviceError>> {
    let mut arguments = env::args_os().skip(1).peekable();
    arguments.next().filter(|first| first == BOARD_ARGUMENT)?;
    let gpu = arguments.next_if(|it| it == GPU_ARGUMENT).and_then(|_| arguments.next());
    let gpu = gpu.and_then(|request| GpuRequest::parse(request.to_str()?));
    let numbers: Option<Vec<u64>> = arguments.map(|it| it.to_str()?.parse().ok()).collect();
    let serve = |kernels| serve(&numbers.unwrap_or_default(), kernels, gpu).map_err(start_error);
    Some(kernels().and_then(serve))
}

/// `arguments` are the inherited descriptors of the memory and the doorbell, and then perhaps that of
/// a shared exchange area and its offset.
fn serve(arguments: &[u64], kernels: Kernels, gpu: Option<GpuRequest>) -> io::Result<()> {
    let inherit = |number| process::inherit(RawFd::try_from(number).map_err(io::Error::other)?);
    let (memory, doorbell, exchange) = match *arguments {
        [memory, doorbell] => (memory, doorbell, None),
        [memory, doorbell, area, offset] => {
            let area = Arc::new(inherit(area)?.into());
            (memory, doorbell, Some(SharedExchangeArea { memory: area, offset }))
        }
        _ => return Err(io::Error::other(format!("only a host passes {BOARD_ARGUMENT}"))),
    };
    let doorbell = Doorbell::new(inherit(doorbell)?)?;
    board::run(&inherit(memory)?.into(), exchange.as_ref(), &doorbell, kernels, gpu, None)
}

struct Native {
    memory: Span,
    doorbell: Doorbell,
    runner: Runner,
    /// Open, so that other runs see how much of it is still to be touched.
    _shared: SharedMemory,
}

enum Runner {
    Process(ChildGuard),
    Threads(Option<JoinHandle<io::Result<()>>>),
}

impl Native {
    fn start(
        Launch { isolation, exchange, gpu, pinned_bytes, counter }: &Launch,
        kernels: Kernels,
        request: &BootRequest,
    ) -> io::Result<Self> {
        let shared = SharedMemory::new(request.layout.bytes())?;
        let memory = shared.map()?;
        memory.control().request_boot(request);
        exchange.iter().try_for_each(|exchange| exchange.map_over(&memory, &request.layout))?;
        let (doorbell, far_end) = Doorbell::pair()?;
        let gpu =
            gpu.as_ref().map(|gpu| GpuRequest { number: gpu.number, pinned_bytes: *pinned_bytes });
        let runner = match isolation {
            Isolation::Process => {
                let mut inherited = vec![shared.as_fd(), far_end.as_fd()];
                inherited.extend(exchange.iter().map(|exchange| exchange.memory.as_fd()));
                let mut command = own_program()?;
                command.arg(BOARD_ARGUMENT);
                command.args(gpu.iter().flat_map(|gpu| [GPU_ARGUMENT.to_owned(), gpu.argument()]));
                command.args(inherited.iter().map(|fd| fd.as_raw_fd().to_string()));
                command.args(exchange.iter().map(|exchange| exchange.offset.to_string()));
                command.stdin(Stdio::null()).stdout(Stdio::null());
                let program = command.get_program().display().to_string();
                let named = |error: io::Error| match error.kind() {
                    io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                        io::Error::new(error.kind(), format!("cannot run {program}: {error}"))
                    }
                    _ => error,
                };
                Runner::Process(ChildGuard::spawn(command, &inherited).map_err(named)?)
            }
            Isolation::Threads => {
                let shared = shared.try_clone()?;
                let exchange = exchange.clone();
                let counter = counter.clone();
                let first_core = thread::Builder::new().name("core-0".into());
                Runner::Threads(Some(first_core.spawn(move || {
                    let counter = counter.as_deref();
                    board::run(&shared, exchange.as_ref(), &far_end, kernels, gpu, counter)
                })?))
            }
        };
        Ok(Self { memory, doorbell, runner, _shared: shared })
    }
}

impl Transport for Native {
    fn memory(&self) -> &Span {
        &self.memory
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    fn exit_reason(&mut self) -> String {
        match &mut self.runner {
            Runner::Process(process) => match process.exit_status() {
                Some(status) => format!("its process ended with {status}"),
                None => "it closed its doorbell".to_owned(),
            },
            Runner::Threads(first_core) => match first_core.take().map(JoinHandle::join) {
                Some(Ok(Err(error))) => error.to_string(),
                _ => "its threads ended".to_owned(),
            },
        }
    }

    fn private_bytes(&self) -> u64 {
        match &self.runner {
            Runner::Process(process) => platform::private_bytes(process.id()).unwrap_or(0),
            Runner::Threads(_) => 0,
        }
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        self.doorbell.hang_up();
        if let Runner::Threads(first_core) = &mut self.runner {
            // The firmware ends at its next wait. Its memory must be free before the next run's.
            first_core.take().map(JoinHandle::join);
        }
    }
}
