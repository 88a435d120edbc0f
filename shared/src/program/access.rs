//! The access mode of each use of a page, from which the pager knows what to write back.

use super::{Op, PageUse};

/// What an operation does to the pages of one [`PageUse`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageAccess {
    /// Leaves them clean.
    Read,
    /// Overwrites them whole, so they need not be read in first.
    Write,
    /// Reads them, and may leave them dirty.
    ReadWrite,
}

impl Op {
    /// The access mode of `used`, which is one of the uses that [`check`](Self::check) lists.
    pub fn page_access(&self, used: &PageUse) -> PageAccess {
        match (self, *used) {
            (Self::Lookup(_) | Self::HashRoute(_), _) => PageAccess::Read,
            // The KV cache, and recurrent state.
            (_, PageUse::Set(..)) => PageAccess::ReadWrite,
            (Self::ExpertWeightGradient(_), _) => PageAccess::Write,
            (Self::Descend(op), PageUse::Weight(id, _)) if id == op.stack => PageAccess::ReadWrite,
            _ => PageAccess::Read,
        }
    }
}
