//! The free pages of a KV cache. A number stands for one page in each of the pool's layers.

use std::collections::BTreeSet;

#[derive(Debug, Default)]
pub(super) struct BlockPool {
    free: BTreeSet<u32>,
    /// Those that were freed since the last step, and are still free.
    freed: BTreeSet<u32>,
}

impl BlockPool {
    pub fn new(pages: u32) -> Self {
        Self { free: (0..pages).collect(), freed: BTreeSet::new() }
    }

    /// The lowest is taken first, because the plan gives low pages the fastest placement.
    pub fn take(&mut self) -> u32 {
        let page = self.free.pop_first().expect("the plan has pages for every sequence");
        self.freed.remove(&page);
        page
    }

    pub fn free(&mut self, page: u32) {
        self.free.insert(page);
        self.freed.insert(page);
    }

    /// The pages that have been freed since the last call, and are still free.
    pub fn take_freed(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.freed).into_iter().collect()
    }
}
