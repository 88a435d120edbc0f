//! The disk under a checkpoint: how fast it reads, and making sure that reads reach it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{io, thread};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};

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
    file.sync_data()?;
    Ok(posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

/// The bytes a second of direct reads of `path`, by the best of a few patterns.
pub fn direct_read_speed(path: &Path) -> Result<f64> {
    let file = File::options().read(true).custom_flags(OFlag::O_DIRECT.bits()).open(path);
    let file = file.with_context(|| format!("cannot open {} for direct reads", path.display()))?;
    PATTERNS.iter().try_fold(0.0, |best: f64, &(read_bytes, in_flight)| {
        Ok(best.max(time_reads(&file, read_bytes, in_flight)?))
    })
}

fn time_reads(file: &File, read_bytes: usize, in_flight: usize) -> io::Result<f64> {
    let length = file.metadata()?.len().min(MAX_BYTES);
    let next = AtomicU64::new(0);
    let read_share = |buffer: &mut [u8]| {
        let mut bytes = 0;
        loop {
            let offset = next.fetch_add(read_bytes as u64, Ordering::Relaxed);
            if offset >= length {
                return Ok(bytes);
            }
            bytes += file.read_at(buffer, offset)?;
        }
    };

    // Reads into huge pages can be twice as fast. They are filled, so that no page fault is timed.
    let mut memory = MmapMut::map_anon(read_bytes * in_flight + HUGE_PAGE)?;
    let _ = memory.advise(Advice::HugePage);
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
