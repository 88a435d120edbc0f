//! Lets the host read and write pages of state wherever they rest, while the device is idle.

use forebay_shared::program::PageId;

use super::store::Progress;
use super::{Access, AccessKind, Pager, PagerError};
use crate::os::doorbell;

impl Pager {
    pub fn write_state(&mut self, page: PageId, bytes: &[u8]) -> Result<(), PagerError> {
        let (memory, frame) = self.store.home_or(page, self.demand.first_frame());
        memory.part(0, bytes.len() as u64).copy_in(bytes);
        let progress = frame.map(|frame| self.store.write_back(page, frame));
        self.finish(progress)
    }

    pub fn read_state(&mut self, page: PageId, bytes: &mut [u8]) -> Result<(), PagerError> {
        let (memory, frame) = self.store.home_or(page, self.demand.first_frame());
        let progress =
            frame.map(|frame| self.store.fill(Access { page, kind: AccessKind::Read }, frame));
        self.finish(progress)?;
        memory.part(0, bytes.len() as u64).copy_out(bytes);
        Ok(())
    }

    /// Waits for the one transfer that there may be.
    fn finish(&mut self, progress: Option<Progress>) -> Result<(), PagerError> {
        while progress == Some(Progress::Started) {
            self.store.submit()?;
            let waited = doorbell::wait([self.readiness()], None);
            waited.map_err(|source| PagerError::Setup { what: "a wait for the disk", source })?;
            if self.store.next_finished()?.is_some() {
                break;
            }
        }
        Ok(())
    }
}
