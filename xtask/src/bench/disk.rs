//! The disk under a checkpoint: how fast it reads, and making sure that reads reach it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;
use std::{io, thread};

use anyhow::{Context, Result};
use forebay_os::{page_cache, platform};
use memmap2::MmapMut;

use super::table::MIB;

/// The size of each read, and how many are in flight.
const PATTERNS: [(usize, usize); 3] = [(1 << 20, 4), (1 << 20, 16), (4 << 20, 4)];
const HUGE_PAGE: usize = 2 << 20;
const MAX_BYTES: u64 = 1 << 30;

/// Drops a file, or every file in a folder, from the page cache. A cgroup is not charged for pages
/// that were cached before it read them.
pub fn evict(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(page_cache::sync_and_drop(&file)?)
}

/// Half of a file's size, in whole MiB.
pub fn half_of(file: &Path) -> Result<u64> {
    Ok(file.metadata()?.len() / 2 / MIB)
}

/// The bytes a second of direct reads of `path`, by the best of a few patterns.
pub fn direct_read_speed(path: &Path) -> Result<f64> {
    Ok(Reader::fastest(path)?.speed)
}

/// Direct reads of one file, in the fastest of [`PATTERNS`].
pub struct Reader {
    file: File,
    length: u64,
    read_bytes: usize,
    in_flight: usize,
    /// Bytes a second, with idle cores.
    pub speed: f64,
}

impl Reader {
    pub fn fastest(path: &Path) -> Result<Self> {
        let file = File::open(path).and_then(|it| platform::set_direct(&it, true).map(|()| it));
        let file =
            file.with_context(|| format!("cannot open {} for direct reads", path.display()))?;
        let length = file.metadata()?.len().min(MAX_BYTES);
        let mut best = Self { file, length, read_bytes: 0, in_flight: 0, speed: f64::MIN };
        for (read_bytes, in_flight) in PATTERNS {
            let offset = |read| Some(read * read_bytes as u64).filter(|&offset| offset < length);
            let speed = time_reads(&best.file, read_bytes, in_flight, &offset)?;
            if speed > best.speed {
                best = Self { read_bytes, in_flight, speed, ..best };
            }
        }
        Ok(best)
    }

    /// Reads as fast as it can while `work` runs. Gives the outcome of that, and the bytes a second
    /// of the reads in its last `seconds`.
    pub fn speed_beside<T>(
        &self,
        work: impl FnOnce() -> Result<T>,
        seconds: impl FnOnce(&T) -> f64,
    ) -> Result<(T, f64)> {
        let Self { ref file, length, read_bytes, in_flight, .. } = *self;
        let reads = length / read_bytes as u64;
        let is_over = AtomicBool::new(false);
        let starts = Mutex::new(Vec::new());
        let offset = |read| {
            starts.lock().expect("a reader does not panic").push(Instant::now());
            (!is_over.load(Ordering::Relaxed)).then_some(read % reads.max(1) * read_bytes as u64)
        };
        let (outcome, end) = thread::scope(|scope| {
            let readers = scope.spawn(|| time_reads(file, read_bytes, in_flight, &offset));
            let outcome = work().map(|outcome| (outcome, Instant::now()));
            is_over.store(true, Ordering::Relaxed);
            readers.join().expect("a reader does not panic")?;
            outcome
        })?;
        let seconds = seconds(&outcome);
        let counts = |start: &&Instant| **start < end && (end - **start).as_secs_f64() < seconds;
        let reads = starts.into_inner()?.iter().filter(counts).count();
        Ok((outcome, (reads * read_bytes) as f64 / seconds))
    }
}

/// `offset` says where the read of each number starts, or that there are no more.
fn time_reads(
    file: &File,
    read_bytes: usize,
    in_flight: usize,
    offset: &(dyn Fn(u64) -> Option<u64> + Sync),
) -> io::Result<f64> {
    let next = AtomicU64::new(0);
    let read_share = |buffer: &mut [u8]| {
        let mut bytes = 0;
        while let Some(offset) = offset(next.fetch_add(1, Ordering::Relaxed)) {
            bytes += file.read_at(buffer, offset)?;
        }
        Ok(bytes)
    };

    // Reads into huge pages can be twice as fast. They are filled, so that no page fault is timed.
    let mut memory = MmapMut::map_anon(read_bytes * in_flight + HUGE_PAGE)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let skip = memory.as_ptr().align_offset(HUGE_PAGE);
    let buffers = memory[skip..].chunks_exact_mut(read_bytes).take(in_flight);
    let start = Instant::now();
    let bytes: io::Result<usize> = thread::scope(|scope| {
        let readers: Vec<_> = buffers.map(|it| scope.spawn(|| read_share(it))).collect();
        readers.into_iter().map(|reader| reader.join().expect("a reader does not panic")).sum()
    });
    Ok(bytes? as f64 / start.elapsed().as_secs_f64())
}
