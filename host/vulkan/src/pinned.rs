//! Weights that stay in device memory: where each page's rows are, and which have arrived.
//!
//! Pages fill large blocks in the order of their first use. A page that does not fit the rest of a
//! block goes on in the next, so the cap is not lost to fragmentation.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk;
use forebay_firmware::matrix_engine::WeightKey;

use crate::api::{Buffer, Device, Span};

/// Few enough allocations for any driver, and within the 128 MiB that every device can bind.
const BLOCK_BYTES: u64 = 64 << 20;

/// What the last block has beyond the cap, for the alignment of its pages.
pub const SLACK_BYTES: u64 = 1 << 20;

/// Consecutive rows of a page.
struct Extent {
    rows: Range<usize>,
    span: Span,
}

struct Page {
    row_bytes: usize,
    extents: Vec<Extent>,
    uploaded: Vec<bool>,
}

/// The place of some rows.
pub struct PinnedRows {
    pub rows: usize,
    pub span: Span,
    pub uploaded: bool,
}

pub struct PinnedWeights {
    device: Arc<Device>,
    cap: u64,
    used: u64,
    pages: HashMap<u32, Page>,
    blocks: Vec<Buffer>,
    /// The rest of the last block.
    free: Option<Span>,
}

impl PinnedWeights {
    pub fn new(device: &Arc<Device>, cap: u64) -> Self {
        let device = Arc::clone(device);
        Self { device, cap, used: 0, pages: HashMap::new(), blocks: Vec::new(), free: None }
    }

    /// The place of up to `rows` rows from `key` on: as many as lie together.
    pub fn place(&mut self, key: WeightKey, rows: usize, row_bytes: usize) -> VkResult<PinnedRows> {
        if !self.pages.contains_key(&key.page) {
            let page = self.allocate(key.page_rows, row_bytes)?;
            self.pages.insert(key.page, page);
        }
        let page = &self.pages[&key.page];
        let extent = page.extents.iter().find(|extent| extent.rows.contains(&key.row));
        // A key that disagrees with the page's first is the caller's mistake.
        let extent =
            extent.filter(|_| page.row_bytes == row_bytes).ok_or(vk::Result::ERROR_UNKNOWN)?;
        let rows = rows.min(extent.rows.end - key.row);
        let start = (key.row - extent.rows.start) * row_bytes;
        Ok(PinnedRows {
            rows,
            span: extent.span.part(start..start + rows * row_bytes),
            uploaded: !page.uploaded[key.row..][..rows].contains(&false),
        })
    }

    /// Notes that rows which `place` gave are on their way.
    pub fn mark_uploaded(&mut self, key: WeightKey, rows: usize) {
        if let Some(page) = self.pages.get_mut(&key.page) {
            page.uploaded[key.row..][..rows].fill(true);
        }
    }

    /// Frees them all, once the device is idle.
    pub fn clear(&mut self) {
        self.device.wait_idle();
        *self = Self::new(&self.device, self.cap);
    }

    fn allocate(&mut self, rows: usize, row_bytes: usize) -> VkResult<Page> {
        if (rows as u64).saturating_mul(row_bytes as u64) > self.cap - self.used {
            return Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
        }
        let mut extents = Vec::new();
        let mut first = 0;
        while first < rows {
            let free = match self.free.filter(|free| free.len >= row_bytes) {
                Some(free) => free,
                None => self.add_block()?,
            };
            let count = (rows - first).min(free.len / row_bytes);
            let bytes = count * row_bytes;
            extents.push(Extent { rows: first..first + count, span: free.part(0..bytes) });
            // Shaders count on the alignment of a type's blocks, up to a word.
            self.free = Some(free.part(bytes.next_multiple_of(4)..free.len));
            self.used += bytes as u64;
            first += count;
        }
        Ok(Page { row_bytes, extents, uploaded: vec![false; rows] })
    }

    fn add_block(&mut self) -> VkResult<Span> {
        let bytes = BLOCK_BYTES.min(self.cap - self.used + SLACK_BYTES);
        let block = Buffer::on_device(&self.device, bytes as usize)?;
        let span = block.span();
        self.blocks.push(block);
        Ok(span)
    }
}
