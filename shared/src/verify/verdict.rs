//! The verifier's results: `Verified<T>` and `VerifyError`.

use core::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::program::OpError;

/// A plan that the verifier has accepted. Nothing else makes one.
#[derive(Clone, Debug)]
pub struct Verified<T>(pub(super) T);

impl<T> Verified<T> {
    /// The plan, to be changed and verified again.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> Deref for Verified<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What is unsafe about a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum VerifyError {
    #[error("scratch, buffers and frames do not follow each other inside their bank")]
    Banks,
    #[error("two tables overlap, or one is too short or lies outside the tables")]
    Tables,
    #[error("program {program}, operation {op}: {error}")]
    Op { program: u32, op: u32, error: OpError },
    #[error("program {program}, operation {op} needs {needs} bytes of scratch and has {has}")]
    Scratch { program: u32, op: u32, needs: u64, has: u32 },
    #[error("program {program}, operation {op} uses pages past the end of the page table")]
    PagesOutside { program: u32, op: u32 },
    #[error("program {program}, operation {op} uses buffer {buffer} outside its live range")]
    NotLive { program: u32, op: u32, buffer: u32 },
    #[error("program {program}: buffer {buffer} is out of order, or lies outside the reserve")]
    BufferOutside { program: u32, buffer: u32 },
    #[error("program {program}: buffers {first} and {second} overlap while both are live")]
    BuffersOverlap { program: u32, first: u32, second: u32 },
    #[error("program {program} has no result that lives to its end")]
    Result { program: u32 },
    #[error("page {page} does not hold what its operation expects")]
    PageContent { page: u32 },
    #[error("page {page} overlaps another, or is placed where it cannot be")]
    PageHome { page: u32 },
    #[error(
        "a staging ring or the expert cache overlaps other memory, or is too small for its pages"
    )]
    Window,
    #[error("a chip needs more of a tier than the residency plan gives it")]
    Capacity,
    #[error("the manifest's slices of tensor {tensor} overlap at {at}")]
    SlicesOverlap { tensor: u32, at: u64 },
    #[error("the manifest's slices of tensor {tensor} leave a gap at {at}")]
    SlicesGap { tensor: u32, at: u64 },
    #[error(
        "the exchanges of chip {chip} do not match its exchange area, or those of the other chips"
    )]
    OutOfStep { chip: u32 },
    #[error("the manifest names a chip that the plan does not have")]
    Manifest,
    #[error("two sets or mutable weights share page {page}")]
    PageShared { page: u32 },
    #[error("the memory plan or the reserve of chip {chip} is not what its programs do")]
    Report { chip: u32 },
    #[error("an operation writes page {page}, which is the checkpoint's and so read-only")]
    ReadOnlyPage { page: u32 },
    #[error("program {program} does not find buffer {buffer} as the programs before it left it")]
    NotSaved { program: u32, buffer: u32 },
    #[error("program {program}, operation {op} reads buffer {buffer} before anything writes it")]
    NotWritten { program: u32, op: u32, buffer: u32 },
    #[error("program {program}: buffer {buffer} is not live, or not synced, when the host uses it")]
    HostBuffer { program: u32, buffer: u32 },
    #[error("program {program}, operation {op} cannot run on the unit that it is assigned to")]
    Unit { program: u32, op: u32 },
    #[error("program {program}, operation {op}: buffer {buffer} is packed for another unit")]
    PackedUnit { program: u32, op: u32, buffer: u32 },
}

pub(super) fn require(holds: bool, error: VerifyError) -> Result<(), VerifyError> {
    holds.then_some(()).ok_or(error)
}
