//! The firmware's side of the `native` board: a thread for each core of its worker pool.

use std::convert::Infallible;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::{ErrorType, OutputPin};
use forebay_firmware::kernels::Kernels;
use forebay_firmware::matrix_engine::MatrixEngine;
use forebay_firmware::work_counter::WorkCounter;
use forebay_firmware::{
    Board, BoardInfo, DmaTicket, DmaTransfer, HostLink, Memory, Wake, WorkerPool,
};
use forebay_os::doorbell::Doorbell;
use forebay_os::{Mapping, SharedMemory, platform};
use forebay_shared::device::Producer;
use forebay_shared::program::Bank;

use super::exchange::SharedExchangeArea;
use super::gpu::GpuRequest;
use super::vulkan;

pub const NAME: &str = "native";

/// Runs the firmware until the host hangs up. `gpu` becomes its matrix engine.
pub(super) fn run(
    shared: &SharedMemory,
    exchange: Option<&SharedExchangeArea>,
    doorbell: &Doorbell,
    kernels: Kernels,
    gpu: Option<GpuRequest>,
    counter: Option<&WorkCounter>,
) -> io::Result<()> {
    let span = shared.map()?;
    let request = span.control().boot_request().and_then(Result::ok);
    let request =
        request.ok_or_else(|| io::Error::other("the host left no boot request of this version"))?;
    exchange.iter().try_for_each(|exchange| exchange.map_over(&span, &request.layout))?;
    // SAFETY: `span` starts on a page and outlives `memory`, which only this firmware uses.
    let memory = unsafe { Memory::new(span.start(), span.len() as usize, request.layout) };
    let mut memory =
        memory.ok_or_else(|| io::Error::other("the host's layout does not fit the memory"))?;

    let hbm = request.layout.banks[Bank::HBM.index()];
    let dma_only_hbm =
        (request.staged != 0).then(|| Mapping::reserve(hbm.bytes as usize)).transpose()?;
    let dma_only_hbm = dma_only_hbm
        .map(|reserved| DmaOnlyHbm { reserved, real: span.part(hbm.offset, hbm.bytes) });
    if let Some(hbm) = &dma_only_hbm {
        // SAFETY: the addresses stay reserved. A staged firmware only hands them to `start_dma`,
        // and a core that touched them would fault.
        memory = unsafe { memory.with_bank_at(Bank::HBM, hbm.reserved.start()) };
    }

    let engine = match gpu.map(|gpu| vulkan::open(gpu, request.cores)).transpose() {
        Ok(engine) => engine,
        Err(cause) => {
            memory.control().report_crash(format_args!("{cause}"));
            doorbell.ring();
            return Ok(());
        }
    };

    let info = BoardInfo {
        name: NAME,
        cores: (request.cores as usize).min(forebay_firmware::MAX_CORES),
        staged: dma_only_hbm.is_some(),
        ticks_per_second: 1_000_000_000,
        kernels,
    };
    let board = &NativeBoard {
        info,
        memory,
        dma_only_hbm: dma_only_hbm.as_ref(),
        engine: engine.as_deref(),
        counter,
        booted: Instant::now(),
        log: Mutex::default(),
    };
    let pool = &WorkerPool::new();
    thread::scope(|scope| {
        let started = (1..info.cores).try_for_each(|core| {
            // SAFETY: each number is used once.
            let work = move || board.report_panics(doorbell, || unsafe { pool.work(board, core) });
            thread::Builder::new().name(format!("core-{core}")).spawn_scoped(scope, work).map(drop)
        });
        if started.is_err() {
            // The first core still has to serve, if only to shut down the cores that did start.
            doorbell.hang_up();
        }
        board.report_panics(doorbell, || {
            forebay_firmware::serve(board, pool, &mut Socket(doorbell))
        });
        started
    })
}

/// HBM as a staged chip has it: the cores know its addresses, and only the DMA engine reaches it.
struct DmaOnlyHbm {
    /// The addresses that the cores know. Nothing is mapped there.
    reserved: Mapping,
    real: forebay_os::Span,
}

struct NativeBoard<'a> {
    info: BoardInfo,
    memory: Memory<'a>,
    dma_only_hbm: Option<&'a DmaOnlyHbm>,
    engine: Option<&'a dyn MatrixEngine>,
    counter: Option<&'a WorkCounter>,
    booted: Instant,
    log: Mutex<Producer>,
}

impl NativeBoard<'_> {
    /// Runs a core, and leaves the cause of a panic where the host looks for it.
    fn report_panics(&self, doorbell: &Doorbell, core: impl FnOnce()) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(core)) {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let cause = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            self.memory.control().report_crash(format_args!("{cause}"));
            doorbell.ring();
        }
    }
}

impl Board for NativeBoard<'_> {
    fn info(&self) -> BoardInfo {
        self.info
    }

    fn memory(&self) -> Memory<'_> {
        self.memory
    }

    fn ticks(&self) -> u64 {
        self.booted.elapsed().as_nanos() as u64
    }

    fn log(&self, line: fmt::Arguments<'_>) {
        let mut producer = self.log.lock().unwrap_or_else(PoisonError::into_inner);
        self.memory.control().write_log(&mut producer, Location::caller(), line);
    }

    fn start_dma(&self, _core: usize, mut transfer: DmaTransfer<'_>) -> DmaTicket {
        if let Some(DmaOnlyHbm { reserved, real }) = self.dma_only_hbm {
            let translate =
                |address: *mut u8| match address.addr().wrapping_sub(reserved.start().addr()) {
                    offset if (offset as u64) < real.len() => real.start().wrapping_add(offset),
                    _ => address,
                };
            // SAFETY: an address among those of `reserved` stands for the same offset in `real`.
            transfer = unsafe { transfer.translated(translate) };
        }
        transfer.copy_now();
        DmaTicket::default()
    }

    fn matrix_engine(&self) -> Option<&dyn MatrixEngine> {
        self.engine
    }

    fn work_counter(&self) -> Option<&WorkCounter> {
        self.counter
    }

    fn relax(&self) {
        thread::yield_now();
    }

    fn park(&self, word: &AtomicU32, value: u32) {
        platform::park(word, value);
    }

    fn unpark(&self, word: &AtomicU32) {
        platform::unpark(word);
    }
}

/// The doorbell as the firmware's interrupt line, in both directions.
struct Socket<'a>(&'a Doorbell);

impl HostLink for Socket<'_> {
    fn line(&mut self) -> &mut impl OutputPin {
        self
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        self
    }

    fn sleep(&mut self) -> Wake {
        if self.0.wait() { Wake::Rung } else { Wake::HungUp }
    }
}

impl ErrorType for Socket<'_> {
    type Error = Infallible;
}

impl OutputPin for Socket<'_> {
    fn set_high(&mut self) -> Result<(), Infallible> {
        self.0.ring();
        Ok(())
    }

    fn set_low(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl DelayNs for Socket<'_> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        thread::sleep(Duration::from_nanos(nanoseconds.into()));
    }
}
