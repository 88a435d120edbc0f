//! The exchange window of several native boards: one memory, mapped over a part of each one's tables.

use std::sync::Arc;
use std::{env, io};

use forebay_os::{self, SharedMemory, Span};
use forebay_shared::device::{ExchangeArea, Layout};

use crate::device::{BoardSpec, DeviceError};

#[derive(Clone, Debug)]
pub struct SharedExchangeArea {
    pub(super) memory: Arc<SharedMemory>,
    /// Where this board has it, in bytes from the start of its tables.
    pub(super) offset: u64,
}

impl SharedExchangeArea {
    pub(super) fn map_over(&self, whole: &Span, layout: &Layout) -> io::Result<()> {
        whole
            .part(layout.tables.offset, layout.tables.bytes)
            .rest(self.offset)
            .replace_with(&self.memory)
    }
}

impl BoardSpec {
    /// Memory for a window that boards of this kind can share. `FOREBAY_RELAY` has the host carry
    /// exchanges all the same, as it does for all other boards.
    pub fn new_exchange_area(
        &self,
        plan: &ExchangeArea,
    ) -> Result<Option<Arc<SharedMemory>>, DeviceError> {
        let is_wanted =
            plan.chips > 1 && env::var_os("FOREBAY_RELAY").is_none_or(|it| it.is_empty());
        let can_map = matches!(self, Self::Native(_)) && forebay_os::page_bytes() <= Layout::ALIGN;
        let create =
            || SharedMemory::new(4 * (plan.words().end - plan.words().start)).map(Arc::new);
        (is_wanted && can_map).then(create).transpose().map_err(super::start_error)
    }

    /// This board as one of the chips that share `memory`.
    pub fn with_exchange_area(
        &self,
        memory: Option<Arc<SharedMemory>>,
        plan: &ExchangeArea,
    ) -> Self {
        let mut board = self.clone();
        if let Self::Native(launch) = &mut board {
            launch.exchange =
                memory.map(|memory| SharedExchangeArea { memory, offset: 4 * plan.words().start });
        }
        board
    }
}
