//! The `pci:` transport, on a card whose caches are not coherent and whose HBM outgrows its BAR.
//!
//! The card is the real firmware on a thread, behind a folder that looks like one of sysfs.

use std::convert::Infallible;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, ptr, thread};

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::{ErrorType, OutputPin};
use forebay::{Error, ExecutionResidency, Model, Options, Sampling};
use forebay_firmware::{Board, BoardInfo, HostLink, Memory, Wake, WorkerPool};
use forebay_shared::device::Layout;
use forebay_shared::program::Bank;

const LAYOUT: Layout = Layout::packed(128 << 10, 64 << 10, 1 << 20);
const BYTES: usize = LAYOUT.bytes() as usize;
/// It ends in the middle of HBM's first pages.
const SMALL_BAR: usize = 256 << 10;
const CACHE_LINE: usize = 64;

/// Its cores work on a copy of the banks, as on a write-back cache. Only the firmware's cleans and
/// invalidates bring the copy and the real memory together.
struct Card {
    memory: Memory<'static>,
    /// The addresses of the real memory and of the copy.
    real: usize,
    cached: usize,
    maintains_caches: bool,
    is_unplugged: AtomicBool,
    booted: Instant,
}

impl Card {
    fn copy_lines(&self, addresses: Range<usize>, from: usize, to: usize) {
        let start = (addresses.start - self.cached) / CACHE_LINE * CACHE_LINE;
        let bytes = (addresses.end - self.cached).next_multiple_of(CACHE_LINE) - start;
        if self.maintains_caches && !addresses.is_empty() {
            // SAFETY: both memories have `BYTES`, and the firmware names only addresses in its banks.
            unsafe { ptr::copy((from + start) as *const u8, (to + start) as *mut u8, bytes) };
        }
    }
}

impl Board for Card {
    fn info(&self) -> BoardInfo {
        let ticks_per_second = 1_000_000;
        let kernels = crate::fixture::kernels();
        BoardInfo { name: "card", cores: 1, staged: false, ticks_per_second, kernels }
    }

    fn memory(&self) -> Memory<'_> {
        self.memory
    }

    fn ticks(&self) -> u64 {
        self.booted.elapsed().as_micros() as u64
    }

    fn log(&self, _: fmt::Arguments<'_>) {}

    fn clean(&self, addresses: Range<usize>) {
        self.copy_lines(addresses, self.cached, self.real);
    }

    fn invalidate(&self, addresses: Range<usize>) {
        self.copy_lines(addresses, self.real, self.cached);
    }
}

/// No interrupt in either direction.
pub struct Polled<'a>(pub &'a AtomicBool);

impl HostLink for Polled<'_> {
    fn line(&mut self) -> &mut impl OutputPin {
        self
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        self
    }

    fn sleep(&mut self) -> Wake {
        if self.0.load(Relaxed) { Wake::HungUp } else { Wake::NoInterrupt }
    }
}

impl ErrorType for Polled<'_> {
    type Error = Infallible;
}

impl OutputPin for Polled<'_> {
    fn set_high(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn set_low(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl DelayNs for Polled<'_> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        thread::sleep(Duration::from_nanos(nanoseconds.into()));
    }
}

/// A device with registers in BAR 0, and `bar_bytes` of a memory full of noise in BAR 2.
fn pci_device(folder: &Path, bar_bytes: usize) -> (File, Options) {
    pci_device_of(folder, bar_bytes, BYTES)
}

/// The same for a memory of `bytes`.
pub fn pci_device_of(folder: &Path, bar_bytes: usize, bytes: usize) -> (File, Options) {
    let bars = format!("0x1000 0x10ff 0x40200\n0x0 0x0 0x0\n0x0 {:#x} 0x14220c\n", bar_bytes - 1);
    fs::write(folder.join("resource"), bars).unwrap();
    fs::write(folder.join("enable"), "0\n").unwrap();
    fs::write(folder.join("resource2"), vec![0xa5; bytes]).unwrap();
    let bar = File::options().read(true).write(true).open(folder.join("resource2")).unwrap();
    (bar, Options::default().board(format!("pci:{}", folder.display())))
}

fn with_card(bar_bytes: usize, maintains_caches: bool, test: impl FnOnce(&Options, &Card)) {
    struct Unplug<'a>(&'a Card);
    impl Drop for Unplug<'_> {
        fn drop(&mut self) {
            self.0.is_unplugged.store(true, Relaxed);
        }
    }

    let folder = tempfile::tempdir().unwrap();
    let (bar, options) = pci_device(folder.path(), bar_bytes);
    let [real, cached] = [libc::MAP_SHARED, libc::MAP_PRIVATE].map(|sharing| {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), BYTES, access, sharing, bar.as_raw_fd(), 0) };
        assert_ne!(start, libc::MAP_FAILED);
        start.cast::<u8>()
    });
    // SAFETY: both mappings have `BYTES`, and are never unmapped.
    let memory = unsafe {
        // Writing to a private mapping cuts its tie to the file.
        cached.write_bytes(0xff, BYTES);
        Bank::ALL.into_iter().fold(Memory::new(real, BYTES, LAYOUT).unwrap(), |memory, bank| {
            memory.with_bank_at(bank, cached.add(LAYOUT.banks[bank.index()].offset as usize))
        })
    };
    memory.control().reset();
    let real = real as usize;
    let cached = cached as usize;
    let booted = Instant::now();
    let card = Card { memory, real, cached, maintains_caches, is_unplugged: false.into(), booted };
    thread::scope(|scope| {
        scope.spawn(|| {
            forebay_firmware::serve(&card, &WorkerPool::new(), &mut Polled(&card.is_unplugged))
        });
        let _unplug = Unplug(&card);
        while memory.control().descriptor().is_none() {
            thread::yield_now();
        }
        test(&options, &card);
    });
}

fn model(name: &str) -> Model {
    Model::open(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(name))
        .unwrap()
}

/// The bits of the logits of three tokens, after a prompt that fills a block of the KV cache.
fn logits(model: &Model, options: &Options) -> Result<Vec<u32>, Error> {
    let mut session = model.load(&options.clone().context(256))?;
    let prompt: Vec<u32> = (3..40).collect();
    let mut generation = session.generate(&prompt, Sampling::default())?.stop_at(&[]);
    let mut bits = vec![];
    for _ in 0..3 {
        generation.next().transpose()?;
        bits.extend(generation.logits().iter().map(|logit| logit.to_bits()));
    }
    Ok(bits)
}

#[test]
fn a_card_gives_the_bits_of_the_native_board_to_one_host_after_another() {
    for (name, bar_bytes) in [("llama", BYTES), ("llama", SMALL_BAR), ("lfm2", SMALL_BAR)] {
        let model = model(name);
        let expected = logits(&model, &Options::default()).unwrap();
        with_card(bar_bytes, true, |card, _| {
            use ExecutionResidency::*;
            let streamed = card.clone().residency(DenseDiskStream).hbm(160 << 10).host_cache(0);
            for options in [card.clone(), card.clone().residency(LayerwiseHost), streamed] {
                assert!(logits(&model, &options).unwrap() == expected, "{name} {options:?}");
            }
        });
    }
}

#[test]
fn the_card_gives_other_bits_without_cache_maintenance() {
    let model = model("llama");
    let expected = logits(&model, &Options::default()).unwrap();
    with_card(BYTES, false, |card, _| assert!(logits(&model, card).ok() != Some(expected)));
}

#[test]
fn a_second_host_is_refused_and_a_reset_is_noticed() {
    let model = model("llama");
    with_card(BYTES, true, |options, card| {
        let mut session = model.load(options).unwrap();
        let refusal = model.load(options).unwrap_err().to_string();
        assert!(refusal.contains("is in use"), "{refusal}");

        card.memory.control().reset();
        let next = session.generate(&[1], Sampling::default()).unwrap().next().unwrap();
        assert!(next.as_ref().unwrap_err().to_string().contains("was reset"), "{next:?}");
    });
}

#[test]
fn a_device_without_the_firmware_is_not_written_to() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = model("llama").load(&pci_device(folder.path(), BYTES).1).unwrap_err().to_string();
    assert!(refusal.contains("no Forebay firmware"), "{refusal}");
    assert!(fs::read(folder.path().join("resource2")).unwrap() == vec![0xa5; BYTES]);
}

#[test]
fn a_card_of_another_wire_version_runs_no_model_and_the_error_says_what_to_do() {
    with_card(BYTES, true, |options, card| {
        // SAFETY: the version is the control block's second word, and is only used atomically.
        let stated = unsafe { &*(card.real as *const std::sync::atomic::AtomicU32).add(1) };
        for (version, remedy) in [(1, "update its firmware"), (99, "--erase")] {
            stated.store(version, Relaxed);
            let refusal = model("llama").load(options).unwrap_err().to_string();
            let names_version = refusal.contains(&format!("speaks wire version {version},"));
            assert!(names_version && refusal.contains(remedy), "{refusal}");
        }
    });
}
