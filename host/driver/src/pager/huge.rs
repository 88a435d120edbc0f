//! Backs memory with huge pages just before it is first filled.
//!
//! A GEMV misses the TLB on every small page that it touches. And a direct read
//! into small pages is pinned, and handed to the disk, in 4 KiB pieces, which can halve its speed.

use forebay_os::Span;

#[derive(Debug)]
pub(super) struct HugePages {
    memory: Span,
    /// For each huge page that `memory` touches.
    is_asked_for: Vec<bool>,
}

impl HugePages {
    /// All of `memory` must be inside the budget, because a huge page is taken whole.
    pub fn new(memory: Span) -> Self {
        Self { is_asked_for: vec![false; memory.huge_pages().len()], memory }
    }

    pub fn cover(&mut self, offset: u64, bytes: u64) {
        let first = self.memory.huge_pages().start;
        for number in self.memory.part(offset, bytes).huge_pages() {
            if bytes > 0 && !std::mem::replace(&mut self.is_asked_for[number - first], true) {
                self.memory.use_huge_page(number);
            }
        }
    }
}
