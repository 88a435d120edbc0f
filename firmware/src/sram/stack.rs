//! A stack (bump) allocator for tile scratch, freed in the reverse order of its allocation.

use core::cell::Cell;
use core::mem;

use bytemuck::Pod;

use super::{ALIGN, OutOfSram};

/// A stack allocator. The borrow checker does the freeing: what a [`frame`](Self::frame) took
/// returns when the frame and its slices go out of scope.
#[derive(Debug)]
pub struct Stack<'a> {
    free: &'a mut [u8],
    used: usize,
    high_water: &'a Cell<usize>,
}

impl<'a> Stack<'a> {
    /// A stack over the aligned part of `memory`, which raises `high_water` as it grows.
    pub fn new(memory: &'a mut [u8], high_water: &'a Cell<usize>) -> Self {
        let skip = memory.as_ptr().align_offset(ALIGN).min(memory.len());
        let length = (memory.len() - skip) / ALIGN * ALIGN;
        Self { free: &mut memory[skip..skip + length], used: 0, high_water }
    }

    /// Bytes that can still be taken. A multiple of [`ALIGN`].
    pub fn free_bytes(&self) -> usize {
        self.free.len()
    }

    /// Takes `count` values, rounded up to [`ALIGN`] bytes. They hold whatever was there before.
    pub fn alloc<T: Pod>(&mut self, count: usize) -> Result<&'a mut [T], OutOfSram> {
        let wanted = count.saturating_mul(size_of::<T>());
        if wanted > self.free.len() {
            return Err(OutOfSram { wanted, free: self.free.len() });
        }
        let (taken, rest) = mem::take(&mut self.free).split_at_mut(wanted.next_multiple_of(ALIGN));
        self.free = rest;
        self.used += taken.len();
        self.high_water.set(self.high_water.get().max(self.used));
        Ok(bytemuck::try_cast_slice_mut(&mut taken[..wanted]).unwrap_or_default())
    }

    /// A scope whose allocations are freed together.
    pub fn frame(&mut self) -> Stack<'_> {
        Stack { free: self.free, used: self.used, high_water: self.high_water }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(64))]
    struct Memory([u8; 256]);

    #[test]
    fn refuses_what_does_not_fit_and_stays_usable() {
        let mut memory = Memory([0; 256]);
        let high_water = Cell::new(0);
        let mut stack = Stack::new(&mut memory.0, &high_water);
        assert_eq!(stack.alloc::<f32>(17).unwrap().len(), 17);
        assert_eq!(stack.alloc::<u8>(129), Err(OutOfSram { wanted: 129, free: 128 }));
        assert!(stack.alloc::<u32>(usize::MAX).is_err());
        assert_eq!(stack.alloc::<u8>(128).unwrap().len(), 128);
    }

    #[test]
    fn a_frame_frees_its_memory_and_leaves_its_high_water_mark() {
        let mut memory = Memory([0; 256]);
        let high_water = Cell::new(0);
        let mut stack = Stack::new(&mut memory.0, &high_water);
        stack.alloc::<u8>(1).unwrap();
        stack.frame().alloc::<u8>(100).unwrap();
        assert_eq!((stack.free_bytes(), high_water.get()), (192, 192));
    }

    #[test]
    fn unaligned_memory_gives_aligned_slices() {
        let mut memory = Memory([0; 256]);
        let high_water = Cell::new(0);
        let mut stack = Stack::new(&mut memory.0[3..250], &high_water);
        assert_eq!(stack.free_bytes(), 128);
        assert_eq!(stack.alloc::<u8>(1).unwrap().as_ptr().addr() % ALIGN, 0);
    }
}
