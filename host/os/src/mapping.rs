//! Every access of the host to mapped memory.
//!
//! A [`Span`] is range-checked once, when it is made, and keeps its mapping alive. The other side
//! may write its bytes at any time, so they are never borrowed as plain slices: they are copied,
//! handed to the kernel, or seen as atomics.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytemuck::Pod;
use forebay_shared::device::Control;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::unmapped::{self, UnmappedMemory};
use crate::{platform, ulimit};

/// The size of a huge page.
pub const HUGE_PAGE: usize = 2 << 20;

pub(crate) const SMALLEST_PAGE_BYTES: u64 = 4096;

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
const SHARED_FIXED: MapFlags = MapFlags::MAP_SHARED.union(MapFlags::MAP_FIXED);

/// The unit in which the system maps memory.
pub fn page_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// How much more `pages` partly used pages take here than on a system with pages of 4 KiB.
pub fn page_slack(pages: u64) -> u64 {
    pages * (page_bytes() - SMALLEST_PAGE_BYTES)
}

/// Zeroed memory that another process can map. A page takes RAM only once it is touched.
#[derive(Debug)]
pub struct SharedMemory {
    file: File,
    /// As they were asked for. The file has whole pages.
    bytes: u64,
}

impl SharedMemory {
    /// Creates `bytes` of it.
    pub fn new(bytes: u64) -> io::Result<Self> {
        Self::sized(platform::anonymous_memory()?, bytes)
    }

    /// Creates `bytes` of it, of which at most `used_bytes` will be touched. Other runs count only
    /// those as taken.
    pub fn sparse(bytes: u64, used_bytes: u64) -> io::Result<Self> {
        if used_bytes >= bytes {
            return Self::new(bytes);
        }
        Self::sized(platform::sparse_memory(used_bytes)?, bytes)
    }

    fn sized(file: File, bytes: u64) -> io::Result<Self> {
        // macOS would round it up, and qemu-user cannot share a part of a large page.
        let whole_pages = bytes.checked_next_multiple_of(page_bytes()).unwrap_or(bytes);
        ulimit::check_file_size(whole_pages)?;
        file.set_len(whole_pages)?;
        Ok(Self { file, bytes })
    }

    /// Another handle to the same memory.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, ..*self })
    }

    /// The RAM that it takes now. macOS does not say, and gives 0.
    pub fn resident_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| 512 * metadata.blocks())
    }

    /// Maps all of it.
    pub fn map(&self) -> io::Result<Span> {
        Span::map(&self.file, 0, self.bytes)
    }
}

impl From<OwnedFd> for SharedMemory {
    fn from(descriptor: OwnedFd) -> Self {
        let file = File::from(descriptor);
        Self { bytes: file.metadata().map_or(0, |metadata| metadata.len()), file }
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A range of addresses that starts on a huge page.
#[derive(Debug)]
pub struct Mapping {
    reserved: NonNull<u8>,
    reserved_bytes: NonZeroUsize,
}

// SAFETY: a mapping is an address range, valid on every thread until it is dropped.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Addresses with nothing behind them: touching one is a fault.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        let reserved_bytes = NonZeroUsize::MIN.saturating_add(bytes).saturating_add(HUGE_PAGE);
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks the address, so no other mapping changes.
        let reserved =
            unsafe { mmap_anonymous(None, reserved_bytes, ProtFlags::PROT_NONE, flags) }?;
        Ok(Self { reserved: reserved.cast(), reserved_bytes })
    }

    /// The first address.
    pub fn start(&self) -> *mut u8 {
        self.reserved.as_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and every span of it is gone.
        let _ = unsafe { munmap(self.reserved.cast(), self.reserved_bytes.get()) };
    }
}

#[derive(Clone, Debug)]
enum Backing {
    Mapped(Arc<Mapping>),
    Unmapped(Arc<dyn UnmappedMemory>),
}

/// A range of bytes that the host shares with a device. They are mapped, or they are
/// [unmapped device memory](UnmappedMemory), which can only be copied.
///
/// A method panics on a range outside the span, on a slice of another length, and if it needs an
/// address that the span lacks.
#[derive(Clone, Debug)]
pub struct Span {
    backing: Backing,
    offset: usize,
    bytes: usize,
}

impl Span {
    /// Maps a part of a file, shared and writable.
    pub fn map(file: &File, offset: u64, bytes: u64) -> io::Result<Self> {
        let bytes = usize::try_from(bytes).map_err(io::Error::other)?;
        let mapping = Mapping::reserve(bytes)?;
        let address = NonZeroUsize::new(mapping.start().addr());
        if let Some(length) = NonZeroUsize::new(bytes.next_multiple_of(page_bytes() as usize)) {
            // SAFETY: the fixed address range is the reservation that `mapping` owns.
            unsafe { mmap(address, length, READ_WRITE, SHARED_FIXED, file, offset as _) }?;
        }
        Ok(Self { backing: Backing::Mapped(Arc::new(mapping)), offset: 0, bytes })
    }

    /// The first `bytes` of a memory that the host cannot map.
    pub fn unmapped(memory: Arc<dyn UnmappedMemory>, bytes: u64) -> Self {
        Self { backing: Backing::Unmapped(memory), offset: 0, bytes: bytes as usize }
    }

    /// Whether it can only be copied, and has no address.
    pub fn is_unmapped(&self) -> bool {
        matches!(self.backing, Backing::Unmapped(_))
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.bytes as u64
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The address of its first byte.
    pub fn start(&self) -> *mut u8 {
        let Backing::Mapped(mapping) = &self.backing else {
            panic!("unmapped memory has no address")
        };
        mapping.start().wrapping_add(self.offset)
    }

    /// A part of the span. Offsets come from verified plans, so one outside it is a bug.
    pub fn part(&self, offset: u64, bytes: u64) -> Self {
        assert!(
            offset <= self.len() && bytes <= self.len() - offset,
            "{offset}+{bytes} of {self:?}"
        );
        let offset = self.offset + offset as usize;
        Self { backing: self.backing.clone(), offset, bytes: bytes as usize }
    }

    /// The span from `offset` on.
    pub fn rest(&self, offset: u64) -> Self {
        self.part(offset, self.len().saturating_sub(offset))
    }

    /// Its 32-bit words. It must start on one.
    pub fn words(&self) -> &[AtomicU32] {
        assert!(self.start().cast::<AtomicU32>().is_aligned());
        // SAFETY: the bytes are mapped while `self` lives, aligned, and any bits are an atomic.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.bytes / 4) }
    }

    /// Maps `memory` in place of the span's start, which lies on a page.
    pub fn replace_with(&self, memory: &SharedMemory) -> io::Result<()> {
        let part = self.part(0, memory.bytes);
        let length = NonZeroUsize::new(part.bytes).ok_or(io::ErrorKind::InvalidInput)?;
        let address = NonZeroUsize::new(part.start().addr());
        // SAFETY: the range is this mapping's own, and stays shared bytes that anyone may change.
        unsafe { mmap(address, length, READ_WRITE, SHARED_FIXED, &memory.file, 0) }?;
        Ok(())
    }

    /// The control block at the span's start.
    pub fn control(&self) -> &Control {
        assert!(self.bytes >= size_of::<Control>() && self.start().cast::<Control>().is_aligned());
        // SAFETY: as for `words`; a control block is nothing but atomics.
        unsafe { &*self.start().cast() }
    }

    /// Copies the span into `out`, which is as long. Unmapped memory that fails reads as all ones, as
    /// it does on a bus.
    pub fn copy_out<T: Pod>(&self, out: &mut [T]) {
        assert_eq!(size_of_val(out), self.bytes);
        if let Backing::Unmapped(memory) = &self.backing {
            let out = bytemuck::cast_slice_mut(out);
            return memory.read(self.offset as u64, out).unwrap_or_else(|_| out.fill(0xff));
        }
        // SAFETY: both are valid for this length, a Rust slice is never mapped memory, and any bits
        // are a `T`.
        unsafe { ptr::copy_nonoverlapping(self.start(), out.as_mut_ptr().cast(), self.bytes) };
    }

    /// Fills the span with `bytes`, which are as many.
    pub fn copy_in(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.bytes);
        if let Backing::Unmapped(memory) = &self.backing {
            // Unmapped memory that fails stops its board, and the driver reports that.
            return memory.write(self.offset as u64, bytes).unwrap_or(());
        }
        // SAFETY: both are valid for this length, and a Rust slice is never mapped memory.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start(), self.bytes) };
    }

    /// Copies another span, which is as long, into this one.
    pub fn copy_from(&self, source: &Self) {
        assert_eq!(source.bytes, self.bytes);
        if self.is_unmapped() || source.is_unmapped() {
            return unmapped::with_buffer(self.bytes, |buffer| {
                for at in (0..self.bytes).step_by(buffer.len().max(1)) {
                    let bytes = buffer.len().min(self.bytes - at);
                    source.part(at as u64, bytes as u64).copy_out(&mut buffer[..bytes]);
                    self.part(at as u64, bytes as u64).copy_in(&buffer[..bytes]);
                }
            });
        }
        // SAFETY: both are mapped for this length, and no reference to their bytes exists.
        unsafe { ptr::copy(source.start(), self.start(), self.bytes) };
    }

    /// As [`copy_out`](Self::copy_out), for a BAR, where an unaligned access may fault.
    pub fn read_aligned(&self, out: &mut [u8]) {
        self.each_aligned(out.len(), |from, at, bytes| {
            // SAFETY: `each_aligned` gives mapped bytes, and aligned ones for a whole word.
            unsafe {
                match &mut out[at..at + bytes] {
                    [byte] => *byte = from.read_volatile(),
                    word => word.copy_from_slice(&from.cast::<u64>().read_volatile().to_ne_bytes()),
                }
            }
        });
    }

    /// The same for [`copy_in`](Self::copy_in).
    pub fn write_aligned(&self, values: &[u8]) {
        self.each_aligned(values.len(), |to, at, bytes| {
            // SAFETY: as for `read_aligned`.
            unsafe {
                match &values[at..at + bytes] {
                    [byte] => to.write_volatile(*byte),
                    word => to.cast::<u64>().write_volatile(bytemuck::pod_read_unaligned(word)),
                }
            }
        });
    }

    /// Visits the span as aligned 64-bit words and, at its ends, single bytes: with the address, the
    /// offset and the size of each.
    fn each_aligned(&self, length: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        assert_eq!(length, self.bytes);
        let start = self.start();
        let mut at = 0;
        while at < length {
            let address = start.wrapping_add(at);
            let bytes = if address.cast::<u64>().is_aligned() && length - at >= 8 { 8 } else { 1 };
            visit(address, at, bytes);
            at += bytes;
        }
    }

    /// One `pread` into the span.
    pub fn read_at(&self, file: &File, offset: u64) -> io::Result<usize> {
        if let Backing::Unmapped(memory) = &self.backing {
            return memory.fill(self.offset as u64, self.bytes, file, offset);
        }
        // SAFETY: the kernel writes mapped bytes to which no reference exists.
        let count =
            unsafe { libc::pread(file.as_raw_fd(), self.start().cast(), self.bytes, offset as _) };
        Ok(Errno::result(count)? as usize)
    }

    /// One `pwrite` of the span.
    pub fn write_at(&self, file: &File, offset: u64) -> io::Result<usize> {
        if let Backing::Unmapped(memory) = &self.backing {
            return memory.drain(self.offset as u64, self.bytes, file, offset);
        }
        // SAFETY: the kernel only reads mapped bytes.
        let count =
            unsafe { libc::pwrite(file.as_raw_fd(), self.start().cast(), self.bytes, offset as _) };
        Ok(Errno::result(count)? as usize)
    }

    /// The numbers, within the mapping, of the huge pages that the span touches.
    pub fn huge_pages(&self) -> std::ops::Range<usize> {
        self.offset / HUGE_PAGE..(self.offset + self.bytes).div_ceil(HUGE_PAGE)
    }

    /// Makes a huge page of the mapping's page `number`, if that lies wholly inside this span.
    pub fn use_huge_page(&self, number: usize) {
        let Backing::Mapped(mapping) = &self.backing else { return };
        let start = number * HUGE_PAGE;
        if self.offset <= start && start + HUGE_PAGE <= self.offset + self.bytes {
            // SAFETY: the range lies in this span.
            unsafe { platform::use_huge_pages(mapping.start().wrapping_add(start), HUGE_PAGE) };
        }
    }
}
