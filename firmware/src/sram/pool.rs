//! A pool allocator: blocks of one size, freed in any order, for the tiles that the DMA engine
//! fills.

use heapless::Vec;

use super::{OutOfSram, Stack};

/// A pool of `N` blocks.
#[derive(Debug)]
pub struct Pool<'a, const N: usize> {
    free: Vec<&'a mut [u8], N>,
    block_bytes: usize,
    high_water: usize,
}

impl<'a, const N: usize> Pool<'a, N> {
    /// Carves the pool out of `stack`.
    pub fn new(stack: &mut Stack<'a>, block_bytes: usize) -> Result<Self, OutOfSram> {
        let free = (0..N).map(|_| stack.alloc(block_bytes)).collect::<Result<_, _>>()?;
        Ok(Self { free, block_bytes, high_water: 0 })
    }

    /// Takes a block, if one is free.
    pub fn alloc(&mut self) -> Result<&'a mut [u8], OutOfSram> {
        let block = self.free.pop().ok_or(OutOfSram { wanted: self.block_bytes, free: 0 })?;
        self.high_water = self.high_water.max(N - self.free.len());
        Ok(block)
    }

    /// Returns a block that [`alloc`](Self::alloc) gave out.
    pub fn free(&mut self, block: &'a mut [u8]) {
        assert!(
            block.len() == self.block_bytes && self.free.push(block).is_ok(),
            "a foreign block"
        );
    }

    /// The most blocks that were out at once.
    pub fn high_water(&self) -> usize {
        self.high_water
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;

    #[test]
    fn refuses_when_empty_and_reuses_blocks_in_any_order() {
        let mut memory = [0; 400];
        let high_water = Cell::new(0);
        let mut stack = Stack::new(&mut memory, &high_water);
        assert!(Pool::<4>::new(&mut stack.frame(), 100).is_err());
        let mut pool = Pool::<2>::new(&mut stack, 100).unwrap();
        let first = pool.alloc().unwrap();
        let _second = pool.alloc().unwrap();
        assert_eq!(pool.alloc(), Err(OutOfSram { wanted: 100, free: 0 }));
        let address = first.as_ptr();
        pool.free(first);
        assert_eq!((pool.alloc().unwrap().as_ptr(), pool.high_water()), (address, 2));
    }
}
