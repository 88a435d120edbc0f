//! The exchange area of several native boards, through which they all-reduce and all-gather: one
//! shared memory, mapped over a part of each one's tables.

use std::sync::Arc;
use std::{env, io};

use forebay_os::{SharedMemory, Span};
use forebay_shared::device::{ExchangeArea, Layout};

#[derive(Clone, Debug)]
pub struct SharedExchangeArea {
    pub(super) memory: Arc<SharedMemory>,
    /// Where this board has it, in bytes from the start of its tables.
    pub(super) offset: u64,
}

impl SharedExchangeArea {
    /// Memory for an exchange area, unless the host is to relay: because `FOREBAY_RELAY` says so, or
    /// because this system's pages are too large to map the area on its own.
    pub fn new_memory(area: &ExchangeArea) -> io::Result<Option<Arc<SharedMemory>>> {
        let is_wanted = env::var_os("FOREBAY_RELAY").is_none_or(|it| it.is_empty());
        let can_map = forebay_os::page_bytes() <= Layout::ALIGN;
        let bytes = 4 * (area.words().end - area.words().start);
        (is_wanted && can_map).then(|| SharedMemory::new(bytes).map(Arc::new)).transpose()
    }

    /// `memory`, as the chip whose plan has `area` maps it.
    pub fn new(memory: Arc<SharedMemory>, area: &ExchangeArea) -> Self {
        Self { memory, offset: 4 * area.words().start }
    }

    pub(super) fn map_over(&self, whole: &Span, layout: &Layout) -> io::Result<()> {
        whole
            .part(layout.tables.offset, layout.tables.bytes)
            .rest(self.offset)
            .replace_with(&self.memory)
    }
}
