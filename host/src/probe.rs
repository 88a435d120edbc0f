//! Measures how fast this machine reads its memory and a disk, in bytes a second.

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
use forebay_os::{SharedMemory, page_cache, platform};
use forebay_shared::size::MIB;
use forebay_shared::weight::WeightType;

use crate::error::Error;

/// Larger than any last-level cache that a few cores can use.
const MEMORY_PROBE_BYTES: u64 = 512 * MIB;
/// A core's prefetchers reach the full speed only on several streams at once.
const STREAMS: usize = 8;
const DISK_READERS: u64 = 6;
const SCRATCH_FILE_BYTES: u64 = 32 * MIB;

/// Reads at most `room` bytes of memory on `cores` threads, and gives the best of some passes.
pub(crate) fn memory_speed(cores: u32, room: u64) -> f64 {
    let lines = (room.min(MEMORY_PROBE_BYTES) / u64::from(cores)) as usize / 64 / STREAMS;
    let barrier = Barrier::new(cores as usize);
    let best_pass = || {
        let streams = [(); STREAMS].map(|()| vec![[1u64; 8]; lines]);
        let pass = |_| {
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
        (0..5).map(pass).min().unwrap_or_default()
    };
    let best = thread::scope(|scope| {
        (1..cores).for_each(|_| drop(scope.spawn(best_pass)));
        best_pass()
    });
    (64 * STREAMS * lines) as f64 * f64::from(cores) / best.as_secs_f64()
}

/// Matrix-vector products with the kernels that a run would use, on made-up weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemvProbe {
    pub kernels: Kernels,
    pub cores: u32,
    pub ty: WeightType,
    pub columns: usize,
    /// The weights of all cores together.
    pub bytes: u64,
}

/// Counts the bytes of weights that running [`GemvProbe`] get through.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    bytes: AtomicU64,
    is_done: AtomicBool,
}

impl Meter {
    /// Their speed while `task` runs, and its result.
    pub fn during<T>(&self, task: impl FnOnce() -> T) -> (f64, T) {
        let (before, started) = (self.bytes.load(Ordering::Relaxed), Instant::now());
        let result = task();
        let bytes = self.bytes.load(Ordering::Relaxed) - before;
        (bytes.max(1) as f64 / started.elapsed().as_secs_f64(), result)
    }
}

impl GemvProbe {
    /// Keeps the cores busy for as long as `measure` runs.
    pub fn run<T>(self, measure: impl FnOnce(&Meter) -> T) -> T {
        let (meter, ready) = (Meter::default(), Barrier::new(self.cores as usize + 1));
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
        let (mut memory, high_water) = (vec![0; SCRATCH_BYTES + packing.row_bytes()], Cell::new(0));
        let (mut scratch, mut out) = (Stack::new(&mut memory, &high_water), vec![0.0; rows]);
        let packed = scratch.alloc(packing.row_bytes()).expect("the scratch has room for a row");
        kernels.pack(packing, &vec![1.0; columns], packed);
        ready.wait();
        for (data, round) in weights.chunks(tile_bytes).cycle().zip(1..) {
            let tile = WeightTile { ty, rows, columns, data, scales: &scales };
            kernels.matmul(tile, packing, packed, black_box(&mut out), &mut scratch.frame());
            meter.bytes.fetch_add(tile_bytes as u64, Ordering::Relaxed);
            // The firmware's cores meet after each product, so one that is held up holds up all.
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

/// Reads a file round and round for `length`, past the page cache, into at most `room` bytes.
pub(crate) fn disk_speed(path: &Path, room: u64, length: Duration) -> Result<f64, Error> {
    let speed = File::open(path).and_then(|file| file_speed(&file, room, length));
    speed.map_err(Error::file("read", path))
}

/// A file without a name in `folder`, to time its disk with.
pub(crate) fn scratch_file(folder: &Path) -> io::Result<File> {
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
pub(crate) fn file_speed(file: &File, room: u64, length: Duration) -> io::Result<f64> {
    let block = (room / DISK_READERS).clamp(4096, MIB) / 4096 * 4096;
    let (blocks, memory) =
        (file.metadata()?.len().div_ceil(block), SharedMemory::new(DISK_READERS * block)?.map()?);
    memory.huge_pages().for_each(|number| memory.use_huge_page(number));
    let is_direct = platform::set_direct(file, true).is_ok() && memory.read_at(file, 0).is_ok();
    if !is_direct {
        platform::set_direct(file, false)?;
    }
    let (next, started) = (AtomicU64::new(0), Instant::now());
    let read = |reader: u64| {
        let mut bytes = 0;
        while started.elapsed() < length {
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
