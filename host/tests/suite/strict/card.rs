//! A PCI card with the two fakes: the real firmware on two threads, through its public items alone.

use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{fmt, ptr, thread};

use forebay::Options;
use forebay_firmware::matrix_engine::{HardwareFault, MatrixEngine, WeightTypes};
use forebay_firmware::{
    Board, BoardInfo, DmaAlignment, DmaTicket, DmaTransfer, Memory, WorkerPool,
};
use forebay_shared::device::{Layout, Region};

use super::dma::StrictDma;
use super::engine::{Kind, StrictEngine};
use super::queue::SKIPPED_SECONDS;
use crate::attached::{Polled, pci_device_of};

const LAYOUT: Layout = Layout::packed(256 << 10, 128 << 10, 2 << 20);
const BYTES: usize = LAYOUT.bytes() as usize;
/// It ends in the middle of HBM's first pages.
const SMALL_BAR: usize = 448 << 10;
const TICKS_PER_SECOND: u64 = 1_000_000;

/// How a card is built.
#[derive(Clone, Copy, Debug)]
pub struct Build {
    pub engine: Option<Kind>,
    pub types: WeightTypes,
    pub staged: bool,
    pub dma_alignment: usize,
    /// Whether most of HBM lies beyond the BAR, so that the host needs the bounce buffer.
    pub has_small_bar: bool,
}

pub struct Card {
    /// Names it on the command line.
    pub flag: String,
    pub dma: StrictDma,
    pub engine: Option<StrictEngine>,
    /// Transfers that were started while the engine had work of the same core.
    pub overlapped: AtomicU32,
    /// How often the heartbeat has moved on while some work hung.
    pub beats_while_hung: AtomicU32,
    last_beat: AtomicU32,
    alignment: Option<DmaAlignment>,
    staged: bool,
    memory: Memory<'static>,
    booted: Instant,
}

impl Board for Card {
    fn info(&self) -> BoardInfo {
        BoardInfo {
            name: "strict",
            cores: 2,
            staged: self.staged,
            ticks_per_second: TICKS_PER_SECOND,
            kernels: crate::fixture::kernels(),
        }
    }

    fn memory(&self) -> Memory<'_> {
        self.memory
    }

    fn ticks(&self) -> u64 {
        self.booted.elapsed().as_micros() as u64 + SKIPPED_SECONDS.get() * TICKS_PER_SECOND
    }

    fn log(&self, _: fmt::Arguments<'_>) {}

    fn matrix_engine(&self) -> Option<&dyn MatrixEngine> {
        self.engine.as_ref().map(|engine| engine as _)
    }

    fn start_dma(&self, core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        let overlaps = self.engine.as_ref().is_some_and(|engine| engine.queue.is_busy(core));
        self.overlapped.fetch_add(overlaps.into(), Relaxed);
        self.dma.start(core, transfer)
    }

    fn poll_dma(&self, core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        self.dma.poll(core, ticket)
    }

    fn abort_dma(&self, core: usize, ticket: DmaTicket) {
        self.dma.queue.abandon(core, Some(ticket.0));
    }

    fn dma_alignment(&self) -> Option<&DmaAlignment> {
        self.alignment.as_ref()
    }

    fn relax(&self) {
        if SKIPPED_SECONDS.get() > 0 {
            let beat = self.memory.control().heartbeat();
            self.beats_while_hung
                .fetch_add((self.last_beat.swap(beat, Relaxed) != beat).into(), Relaxed);
        }
    }

    fn park(&self, _: &AtomicU32, _: u32) {
        thread::sleep(Duration::from_micros(200));
    }
}

impl Build {
    /// Runs `test` with the options that name such a card. Nothing may be in flight afterwards.
    pub fn run(self, test: impl FnOnce(&Options, &Card)) {
        struct Unplug<'a>(&'a AtomicBool);
        impl Drop for Unplug<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }

        println!("{self:?}");
        let folder = tempfile::tempdir().unwrap();
        let bar_bytes = if self.has_small_bar { SMALL_BAR } else { BYTES };
        let (bar, options) = pci_device_of(folder.path(), bar_bytes, BYTES);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address.
        let base = unsafe {
            libc::mmap(ptr::null_mut(), BYTES, access, libc::MAP_SHARED, bar.as_raw_fd(), 0)
        };
        assert_ne!(base, libc::MAP_FAILED);
        // SAFETY: the mapping has `BYTES`, and is never unmapped.
        let memory = unsafe { Memory::new(base.cast(), BYTES, LAYOUT) }.unwrap();
        memory.control().reset();
        let card =
            self.card(memory, base.addr(), format!("--board=pci:{}", folder.path().display()));

        let pool = WorkerPool::new();
        let is_unplugged = AtomicBool::new(false);
        thread::scope(|scope| {
            // SAFETY: no other thread is core 1.
            scope.spawn(|| unsafe { pool.work(&card, 1) });
            scope.spawn(|| {
                let serve = || forebay_firmware::serve(&card, &pool, &mut Polled(&is_unplugged));
                if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(serve)) {
                    memory.control().report_crash(format_args!("a fake's assertion failed"));
                    panic::resume_unwind(panic);
                }
            });
            let _unplug = Unplug(&is_unplugged);
            while memory.control().descriptor().is_none() {
                thread::yield_now();
            }
            test(&options.context(96), &card);
        });
        assert!(card.dma.queue.is_empty() && card.engine.is_none_or(|it| it.queue.is_empty()));
    }

    fn card(self, memory: Memory<'static>, base: usize, flag: String) -> Card {
        let addresses = |it: Region| base + it.offset as usize..base + it.end() as usize;
        let [sram, hbm] = LAYOUT.banks.map(addresses);
        let reached = if self.staged { sram.clone() } else { sram.start..hbm.end };
        Card {
            flag,
            dma: StrictDma::new(self.dma_alignment, addresses(LAYOUT.tables), hbm),
            engine: self.engine.map(|kind| StrictEngine::new(kind, self.types, sram, reached)),
            overlapped: 0.into(),
            beats_while_hung: 0.into(),
            last_beat: 0.into(),
            alignment: (self.dma_alignment > 1).then(|| DmaAlignment::new(self.dma_alignment)),
            staged: self.staged,
            memory,
            booted: Instant::now(),
        }
    }
}
