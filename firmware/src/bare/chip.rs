//! Implements [`Board`] on top of a [`Port`], and starts the firmware on each core.

use core::cell::UnsafeCell;
use core::fmt;
use core::hint::black_box;
use core::marker::PhantomData;
use core::ops::Range;
use core::panic::Location;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32, fence};
use core::task::Poll;

use embedded_hal::digital::OutputPin;
use forebay_shared::device::{BootRequest, Descriptor, HardwareFault, Producer};

use super::{Port, arch, host, speed, stacks};
use crate::atomics::Lock;
use crate::kernels::{Isa, Kernels};
use crate::matrix_engine::MatrixEngine;
use crate::{
    Board, BoardInfo, DmaAlignment, DmaTicket, DmaTransfer, MAX_CORES, Memory, WorkerPool,
};

static POOL: WorkerPool = WorkerPool::new();

/// The first core's `Chip`, which lives as long as the board runs.
static CHIP: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());

const DATA_MARK: u32 = 0xda7a_da7a;

/// Initialised data, which the start-up code copies from where the image is stored.
static COPIED: AtomicU32 = AtomicU32::new(DATA_MARK);

/// The sending end of the log's ring, for whichever core holds `lock`.
struct Log {
    lock: Lock,
    producer: UnsafeCell<Producer>,
}

// SAFETY: `producer` is used only under `lock`.
unsafe impl Sync for Log {}

struct Chip<P> {
    info: BoardInfo,
    memory: Memory<'static>,
    log: Log,
    timeout_seconds: u32,
    port: PhantomData<fn() -> P>,
}

/// Runs the firmware on one core.
///
/// # Safety
/// It is called once on each core, with that core's number.
pub unsafe fn main<P: Port>(core: usize) -> ! {
    const {
        assert!(P::MAP.cores <= MAX_CORES, "several cores need a target with atomic instructions");
    }
    if stacks::have_guards() {
        arch::guard(stacks::guard(core));
    }
    P::init(core);
    if core == 0 {
        let chip = Chip::<P>::new();
        CHIP.store((&raw const chip).cast_mut().cast(), Release);
        (1..chip.info.cores).for_each(P::start_core);
        chip.log(format_args!("started {} of {} cores", chip.info.cores, P::MAP.cores));
        crate::serve(&chip, &POOL, &mut host::link::<P>(&chip));
        arch::halt()
    }
    #[cfg(target_has_atomic = "32")]
    if P::MAP.cores > 1 {
        let chip = CHIP.load(core::sync::atomic::Ordering::Acquire).cast::<Chip<P>>();
        // SAFETY: the first core set `CHIP` before it started this one, and never leaves its frame.
        // The caller vouches for the number.
        unsafe { POOL.work(&*chip, core) };
    }
    arch::halt()
}

/// Leaves the cause of a panic or a trap for the host, and stops the core.
pub fn crash<P: Port>(cause: fmt::Arguments<'_>) -> ! {
    // SAFETY: a port vouches for its map.
    unsafe { P::MAP.control() }.report_crash(cause);
    let mut line = P::line();
    // The host also finds the report when its wait times out.
    let _ = line.set_high().and_then(|()| line.set_low());
    arch::halt()
}

/// The best kernels, unless the host names others.
fn kernels(request: Option<BootRequest>) -> Kernels {
    let label = request.map_or([0; 32], |request| request.kernels);
    match Descriptor::text(&label) {
        "" => Kernels::best(),
        name => Isa::from_name(name).and_then(Kernels::new).unwrap_or_else(|| {
            panic!("FOREBAY_ISA is `{name}`, which is not an instruction set that this CPU has")
        }),
    }
}

impl<P: Port> Chip<P> {
    fn new() -> Self {
        let map = P::MAP;
        // SAFETY: a port vouches for its map.
        let control = unsafe { map.control() };
        control.reset();
        let is_copied = black_box(&COPIED).load(Relaxed) == DATA_MARK;
        assert!(is_copied, "the image's data is not in RAM: write all of the image");
        let request = control.boot_request().and_then(Result::ok);
        let layout = map.layout.or(request.map(|request| request.layout));
        let layout = layout.expect("the host left no boot request of this wire version");
        // SAFETY: as above, and this runs once.
        let memory = unsafe { Memory::new(map.shared(), map.shared_bytes, layout) };
        let info = BoardInfo {
            name: map.target.board,
            cores: request.map_or(map.cores, |it| (it.cores as usize).clamp(1, map.cores)),
            staged: map.staged || request.is_some_and(|request| request.staged != 0),
            ticks_per_second: map.ticks_per_second,
            kernels: kernels(request),
        };
        let memory = memory.expect("the layout does not fit the board's shared memory");
        let log = Log { lock: Lock::new(), producer: UnsafeCell::default() };
        let timeout_seconds = speed::timeout_seconds::<P>();
        Self { info, memory, log, timeout_seconds, port: PhantomData }
    }
}

impl<P: Port> Board for Chip<P> {
    fn info(&self) -> BoardInfo {
        self.info
    }

    fn memory(&self) -> Memory<'_> {
        self.memory
    }

    fn ticks(&self) -> u64 {
        P::ticks()
    }

    fn timeout_seconds(&self) -> u32 {
        self.timeout_seconds
    }

    fn check_stack(&self) {
        assert!(!stacks::has_lost_canary(), "its stack has overflowed: raise `stack_bytes`");
    }

    fn log(&self, line: fmt::Arguments<'_>) {
        while !self.log.lock.try_lock() {
            self.relax();
        }
        // SAFETY: this core holds `lock`.
        let producer = unsafe { &mut *self.log.producer.get() };
        self.memory.control().write_log(producer, Location::caller(), line);
        self.log.lock.unlock();
    }

    fn matrix_engine(&self) -> Option<&dyn MatrixEngine> {
        P::matrix_engine()
    }

    fn start_dma(&self, core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        P::start_dma(core, transfer)
    }

    fn wait_dma(&self, core: usize, ticket: DmaTicket) {
        P::wait_dma(core, ticket);
    }

    fn poll_dma(&self, core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        P::poll_dma(core, ticket)
    }

    fn abort_dma(&self, core: usize, ticket: DmaTicket) {
        P::abort_dma(core, ticket);
    }

    fn dma_alignment(&self) -> Option<&DmaAlignment> {
        P::dma_alignment()
    }

    fn clean(&self, addresses: Range<usize>) {
        P::clean(addresses);
    }

    fn invalidate(&self, addresses: Range<usize>) {
        P::invalidate(addresses);
    }

    fn park(&self, word: &AtomicU32, value: u32) {
        if word.load(Relaxed) == value {
            P::sleep_core();
            fence(SeqCst);
        }
    }

    fn unpark(&self, _word: &AtomicU32) {
        (1..self.info.cores).for_each(P::wake_core);
    }
}
