//! One use of a page by the device, with its access mode: what the pager must fill, and write back.

use forebay_shared::program::{PageAccess, PageId};

/// One use of a page by the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub page: PageId,
    pub kind: AccessKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    /// Reads it only if the device chooses it: as block `index` from the one in page `first`.
    IfChosen {
        first: PageId,
        index: u32,
    },
    /// Reads and writes it, so it is written back.
    Update,
    /// Overwrites it, so it is written back and need not be read in.
    Create,
    /// Reads the page as a stand-in for a row that another chip holds: zeros.
    Blank,
    /// Reads the page as a stand-in for the bytes at `offset` in the weights' page `of`.
    Row {
        of: PageId,
        offset: u32,
    },
    /// Reads the page as a stand-in for the bytes at `offset` in a weight file, which no page holds.
    FileRow {
        file: u32,
        offset: u64,
    },
    /// Reads the page as a stand-in for the step's input values from number `first` on.
    Input {
        first: usize,
    },
}

impl From<PageAccess> for AccessKind {
    fn from(access: PageAccess) -> Self {
        match access {
            PageAccess::Read => Self::Read,
            PageAccess::Write => Self::Create,
            _ => Self::Update,
        }
    }
}
