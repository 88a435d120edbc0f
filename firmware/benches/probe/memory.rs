//! Memory in huge pages, as a board has it.

use std::alloc::{Layout, alloc, dealloc};
use std::ops::Range;
use std::slice;

use bytemuck::Pod;

const HUGE_PAGE: usize = 2 << 20;

pub struct Buffer {
    start: *mut u8,
    length: usize,
    layout: Layout,
}

// SAFETY: a shared buffer is written only through `part`, whose caller keeps the threads apart.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// `length` bytes of `pattern`, over and over.
    pub fn new(length: usize, pattern: &[u8]) -> Self {
        let layout = Layout::from_size_align(length.max(1), HUGE_PAGE).unwrap().pad_to_align();
        // SAFETY: the layout is not empty, the advice changes no contents, and the copies stay
        // within `length`.
        unsafe {
            let start = alloc(layout);
            assert!(!start.is_null(), "there is no room for {length} bytes");
            #[cfg(target_os = "linux")]
            libc::madvise(start.cast(), layout.size(), libc::MADV_HUGEPAGE);
            for at in (0..length).step_by(pattern.len().max(1)) {
                start.add(at).copy_from(pattern.as_ptr(), pattern.len().min(length - at));
            }
            Self { start, length, layout }
        }
    }

    pub fn values<T: Pod>(&self) -> &[T] {
        // SAFETY: `new` wrote these bytes.
        bytemuck::cast_slice(unsafe { slice::from_raw_parts(self.start, self.length) })
    }

    pub fn values_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is borrowed as a whole.
        unsafe { self.part(0..self.length) }
    }

    /// # Safety
    /// Nothing else may use these values while the result lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part<T: Pod>(&self, values: Range<usize>) -> &mut [T] {
        assert!(values.start <= values.end && values.end <= self.length / size_of::<T>());
        // SAFETY: the range was checked, and the caller vouches that it is not shared.
        unsafe { slice::from_raw_parts_mut(self.start.cast::<T>().add(values.start), values.len()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { dealloc(self.start, self.layout) };
    }
}
