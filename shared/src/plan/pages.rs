//! Where each page comes from, its placement between uses, and the staging rings.

use alloc::vec::Vec;
use core::ops::Range;

use serde::{Deserialize, Serialize};

use super::Tier;
use crate::program::{Bank, WeightRecord};

/// The alignment of direct I/O, in the file and in memory. It covers every common device.
pub const BLOCK_BYTES: u64 = 4096;

/// The aligned span of a file that holds `bytes` bytes at `offset`.
pub const fn block_span(offset: u64, bytes: u64) -> Range<u64> {
    offset / BLOCK_BYTES * BLOCK_BYTES..(offset + bytes).next_multiple_of(BLOCK_BYTES)
}

/// What a page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// Rows of a weight, as they lie in the checkpoint.
    Weights {
        /// The file's place among the checkpoint's.
        file: u32,
        /// Bytes from its start.
        offset: u64,
    },
    /// What the device may write: the KV cache, recurrent state, trained weights and their
    /// gradients.
    State,
    /// One row of another page, picked anew for each step.
    Row,
}

/// Where a page is kept between uses. Offsets are those of its aligned span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PagePlacement {
    /// Pinned in a bank of the device.
    Device(Bank, u64),
    /// In the host's cache.
    Host(u64),
    /// In the spill file.
    Spill(u64),
    /// Nowhere but where it came from.
    Source,
}

impl PagePlacement {
    /// The tier that it belongs to.
    pub fn tier(self) -> Tier {
        match self {
            Self::Device(bank, _) => bank.into(),
            Self::Host(_) => Tier::Host,
            Self::Spill(_) | Self::Source => Tier::Disk,
        }
    }
}

/// One entry of the page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedPage {
    /// What it holds.
    pub content: Content,
    /// Its size.
    pub bytes: u32,
    /// Its placement.
    pub home: PagePlacement,
}

impl PlannedPage {
    /// Whether it is read from the checkpoint.
    pub const fn is_weights(&self) -> bool {
        matches!(self.content, Content::Weights { .. })
    }

    /// The room that the page takes in memory, with what an aligned read brings along.
    pub const fn span_bytes(&self) -> u64 {
        let span = match self.content {
            Content::Weights { offset, .. } => block_span(offset, self.bytes as u64),
            Content::State => block_span(0, self.bytes as u64),
            Content::Row => block_span(BLOCK_BYTES - 1, self.bytes as u64),
        };
        span.end - span.start
    }
}

/// A run of frames: a staging ring, or the expert cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameRegion {
    /// The bank that holds it.
    pub bank: Bank,
    /// Bytes from the start of the bank.
    pub offset: u64,
    /// Its size.
    pub bytes: u64,
}

impl FrameRegion {
    /// No frames.
    pub const EMPTY: Self = Self { bank: Bank::SRAM, offset: 0, bytes: 0 };
}

/// Every page of one chip.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagePlan {
    /// Indexed by `PageId`.
    pub pages: Vec<PlannedPage>,
    /// The staging ring for weights, which are read ahead, also across steps.
    pub weight_window: FrameRegion,
    /// The staging ring for state and embedding rows, which only the step names. Read-ahead cannot
    /// starve it.
    pub demand_window: FrameRegion,
    /// The staging ring for experts that are used once and not cached.
    pub expert_window: FrameRegion,
    /// For the experts that are used most. The pager divides it, and evicts from it.
    pub expert_cache: FrameRegion,
    /// The size of the host's cache.
    pub host_cache_bytes: u64,
    /// The size of the spill file when all of it is used.
    pub spill_bytes: u64,
}

impl PagePlan {
    /// Whether the device may write a weight. It then lies in pages of state, and in no checkpoint.
    pub fn is_mutable(&self, weight: &WeightRecord) -> bool {
        self.pages.get(weight.first_page.index()).is_some_and(|page| page.content == Content::State)
    }
}
