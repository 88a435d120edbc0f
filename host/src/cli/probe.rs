//! Microbenchmarks for `bench` and `plan`: this machine's memory bandwidth, GEMV throughput and
//! disk bandwidth, all in bytes a second.

use std::cell::Cell;
use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use forebay_firmware::kernels::{Kernels, WeightTile};
use forebay_firmware::sram::Stack;
use forebay_os::ulimit::Ulimit;
use forebay_os::{SharedMemory, page_cache, platform};
use forebay_shared::size::MIB;
use forebay_shared::weight::WeightType;

use crate::Error;

/// Larger than any last-level cache that a few cores can use.
const MEMORY_PROBE_BYTES: u64 = 512 * MIB;
/// A core's prefetchers reach the full speed only on several streams at once.
const STREAMS: usize = 8;
const DISK_READERS: u64 = 6;
const SCRATCH_FILE_BYTES: u64 = 32 * MIB;

/// The heap that a probe may take under `ulimit -d`.
pub(super) fn heap_bytes() -> u64 {
    Ulimit::Data.get().map_or(u64::MAX, |limit| limit / 4)
}

/// Reads at most `max_bytes` of memory on `cores` threads, and gives the best of some rounds.
pub(super) fn memory_speed(cores: u32, max_bytes: u64) -> f64 {
    let bytes = max_bytes.min(MEMORY_PROBE_BYTES).min(heap_bytes());
    let lines = (bytes / u64::from(cores)) as usize / 64 / STREAMS;
    let barrier = Barrier::new(cores as usize);
    let best_round = || {
        let streams = [(); STREAMS].map(|()| vec![[1u64; 8]; lines]);
        let round = |_| {
            barrier.wait();
            let started = Instant::now();
            // One word brings its whole cache line.
            black_box(
                (0..lines)
                    .map(|line| streams.iter().map(|stream| stream[line][0]).sum::<u64>())
                    .sum::<u64>(),
            );
            barrier.wait();
            black_box(&streams);
            started.elapsed()
        };
        (0..5).map(round).min().unwrap_or_default()
    };
    let best = thread::scope(|scope| {
        (1..cores).for_each(|_| drop(scope.spawn(best_round)));
        best_round()
    });
    (64 * STREAMS * lines) as f64 * f64::from(cores) / best.as_secs_f64()
}

/// GEMV with the kernels that a run would use, on synthetic weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemvProbe {
    pub kernels: Kernels,
    pub cores: u32,
    pub ty: WeightType,
    pub columns: usize,
    /// The weights of all cores together.
    pub bytes: u64,
}

/// Counts the bytes of weights that a running [`GemvProbe`] gets through.
#[derive(Debug, Default)]
pub(super) struct Meter {
    bytes: AtomicU64,
    is_done: AtomicBool,
}

impl Meter {
    /// Its speed while `task` runs, and the result of `task`.
    pub fn during<T>(&self, task: impl FnOnce() -> T) -> (f64, T) {
        let before = self.bytes.load(Ordering::Relaxed);
        let started = Instant::now();
        let result = task();
        let bytes = self.bytes.load(Ordering::Relaxed) - before;
        (bytes.max(1) as f64 / started.elapsed().as_secs_f64(), result)
    }
}

impl GemvProbe {
    /// Keeps the cores busy for as long as `measure` runs.
    pub fn run<T>(self, measure: impl FnOnce(&Meter) -> T) -> T {
        let meter = Meter::default();
        let ready = Barrier::new(self.cores as usize + 1);
        thread::scope(|scope| {
            (0..self.cores).for_each(|_| drop(scope.spawn(|| self.multiply(&meter, &ready))));
            ready.wait();
            let result = measure(&meter);
            meter.is_done.store(true, Ordering::Relaxed);
            result
        })
    }

    fn multiply(self, meter: &Meter, ready: &Barrier) {
        const SCRATCH_BYTES: usize = 256 << 10;
        let Self { kernels, cores, ty, columns, bytes } = self;
        let packing = kernels.packing(ty.activation_format(), columns, 1, SCRATCH_BYTES);
        let rows = kernels.tile_rows(ty, packing).most;
        let tile_bytes = rows * ty.row_bytes(columns);
        let tiles = ((bytes / u64::from(cores)) as usize).div_ceil(tile_bytes).max(1);
        // These bytes are an ordinary number in every type.
        let weights = vec![0x3c; tiles * tile_bytes];
        let scales = vec![0x3c; ty.scale_span(0..rows, columns).end as usize];
        let mut memory = vec![0; SCRATCH_BYTES + packing.row_bytes()];
        let high_water = Cell::new(0);
        let mut scratch = Stack::new(&mut memory, &high_water);
        let mut out = vec![0.0; rows];
        let packed = scratch.alloc(packing.row_bytes()).expect("the scratch has room for a row");
        kernels.pack(packing, &vec![1.0; columns], packed);
        ready.wait();
        for (data, round) in weights.chunks(tile_bytes).cycle().zip(1..) {
            let tile = WeightTile { ty, rows, columns, data, scales: &scales };
            kernels.matmul(tile, packing, packed, black_box(&mut out), &mut scratch.frame());
            meter.bytes.fetch_add(tile_bytes as u64, Ordering::Relaxed);
            // The firmware's cores have a barrier after each GEMV, so one that is held up holds up
            // all.
            let due = round * u64::from(cores) * tile_bytes as u64;
            loop {
                if meter.is_done.load(Ordering::Relaxed) {
                    return;
                }
                if meter.bytes.load(Ordering::Relaxed) >= due {
                    break;
                }
                std::hint::spin_loop();
            }
        }
    }
}

/// Reads a file in a loop for `duration`, past the page cache, into at most `max_bytes`.
pub(super) fn disk_speed(path: &Path, max_bytes: u64, duration: Duration) -> Result<f64, Error> {
    let speed = File::open(path).and_then(|file| file_speed(&file, max_bytes, duration));
    speed.map_err(Error::file("read", path))
}

/// An unlinked file in `folder`, to time its disk with.
pub(super) fn scratch_file(folder: &Path) -> io::Result<File> {
    let mut file = platform::unlinked_file(folder)?;
    // No file system compresses this.
    let noise = (0..MIB / 8).scan(1u64, |state, _| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some(*state ^ (*state >> 32))
    });
    let block: Vec<u64> = noise.collect();
    (0..SCRATCH_FILE_BYTES / MIB).try_for_each(|_| file.write_all(bytemuck::cast_slice(&block)))?;
    page_cache::sync_and_drop(&file)?;
    Ok(file)
}

/// As [`disk_speed`], for a file that is open.
pub(super) fn file_speed(file: &File, max_bytes: u64, duration: Duration) -> io::Result<f64> {
    let block = (max_bytes / DISK_READERS).clamp(4096, MIB) / 4096 * 4096;
    let blocks = file.metadata()?.len().div_ceil(block);
    let memory = SharedMemory::new(DISK_READERS * block)?.map()?;
    memory.huge_pages().for_each(|number| memory.use_huge_page(number));
    let is_direct = platform::set_direct(file, true).is_ok() && memory.read_at(file, 0).is_ok();
    if !is_direct {
        platform::set_direct(file, false)?;
    }
    let next = AtomicU64::new(0);
    let started = Instant::now();
    let read = |reader: u64| {
        let mut bytes = 0;
        while started.elapsed() < duration {
            let offset = next.fetch_add(1, Ordering::Relaxed) % blocks * block;
            bytes += memory.part(reader * block, block).read_at(file, offset)?;
            if !is_direct {
                platform::drop_cached(file, offset, block);
            }
        }
        Ok(bytes)
    };
    let bytes: io::Result<usize> = thread::scope(|scope| {
        let readers: Vec<_> =
            (0..DISK_READERS).map(|reader| scope.spawn(move || read(reader))).collect();
        readers.into_iter().map(|reader| reader.join().expect("a reader does not panic")).sum()
    });
    Ok(bytes? as f64 / started.elapsed().as_secs_f64())
}
