//! Measures how fast this machine reads its memory and a disk, in bytes a second.

use std::fs::File;
use std::hint::black_box;
use std::io;
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::os::{SharedMemory, platform};
use crate::size::MIB;

/// Larger than any last-level cache that a few cores can use.
const MEMORY_PROBE_BYTES: u64 = 512 * MIB;
/// A core's prefetchers reach the full speed only on several streams at once.
const STREAMS: usize = 8;
const DISK_READERS: u64 = 6;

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

/// Reads a file round and round for `length`, past the page cache, into at most `room` bytes.
pub(crate) fn disk_speed(path: &Path, room: u64, length: Duration) -> Result<f64, Error> {
    let measure = || {
        let file = File::open(path)?;
        let block = (room / DISK_READERS).clamp(4096, MIB) / 4096 * 4096;
        let (blocks, memory) = (
            file.metadata()?.len().div_ceil(block),
            SharedMemory::new(DISK_READERS * block)?.map()?,
        );
        memory.huge_pages().for_each(|number| memory.use_huge_page(number));
        let is_direct =
            platform::set_direct(&file, true).is_ok() && memory.read_at(&file, 0).is_ok();
        if !is_direct {
            platform::set_direct(&file, false)?;
        }
        let (next, started) = (AtomicU64::new(0), Instant::now());
        let read = |reader: u64| {
            let mut bytes = 0;
            while started.elapsed() < length {
                let offset = next.fetch_add(1, Ordering::Relaxed) % blocks * block;
                bytes += memory.part(reader * block, block).read_at(&file, offset)?;
                if !is_direct {
                    platform::drop_cached(&file, offset, block);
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
    };
    measure().map_err(Error::file("read", path))
}
