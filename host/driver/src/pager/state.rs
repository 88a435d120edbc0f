//! Lets the host read and write pages of state wherever they rest, while the device is idle.
//!
//! Weights may still be on their way. State may not, so the pager must be settled.

use forebay_shared::program::PageId;

use super::{Pager, PagerError};

impl Pager {
    /// Whether all the state that steps have written has reached its home.
    pub fn is_settled(&self) -> bool {
        self.demand.len() == 0
    }

    pub fn write_state(&mut self, page: PageId, bytes: &[u8]) -> Result<(), PagerError> {
        assert!(self.is_settled());
        self.store.write_state(page, bytes)
    }

    pub fn read_state(&mut self, page: PageId, bytes: &mut [u8]) -> Result<(), PagerError> {
        assert!(self.is_settled());
        self.store.read_state(page, bytes)
    }
}
