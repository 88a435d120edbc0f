//! Commands from the host and events from the device. The host has one command outstanding at a
//! time.
//!
//! A variant's place is its number on the wire, and those of an update never change: add new ones last.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{AdminCommand, Table};
use crate::flash::FlashError;
use crate::program::{BlockSet, ExpertMode, ExpertSet, OpError, PageId, PrefetchList};
use crate::verify::VerifyError;

/// From the host to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Verify a chip's plan, and hold its programs in place of any others.
    Load {
        /// A plan container with the chip's section, padded to whole words.
        container: Table<u32>,
    },
    /// Run one program over the step that the tables describe.
    Step {
        /// The program's place in the plan.
        program: u32,
        /// The number of [`SequenceRun`]s.
        runs: u32,
        /// The number of [`BranchRow`]s.
        branches: u32,
        /// The number of rows that want a result.
        outputs: u32,
        /// Whether to time each operation, into the [`TimelineBuffer`](super::TimelineBuffer).
        trace: bool,
        /// How to treat experts.
        experts: ExpertMode,
    },
    /// Test, measure or update the board itself.
    Admin(AdminCommand),
}

/// Rows of a step that continue one sequence. The runs of a step follow each other from row 0,
/// each with its [`BranchRow`]s behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SequenceRun {
    /// The number of rows.
    pub rows: u32,
    /// The position of the first.
    pub first_position: u32,
    /// The sequence's state slot: its page in each set of recurrent state.
    pub slot: u32,
    /// The page whose state the run starts from: `slot`, or a snapshot that it rolls back to.
    pub source: u32,
    /// The page that gets a copy of the state after `snapshot_rows` rows.
    pub snapshot: u32,
    /// 0 if the run leaves no snapshot.
    pub snapshot_rows: u32,
    /// Where its block table starts. Entry `i` is the page of block `i` in each KV cache.
    pub block_table: u32,
}

/// The most [`BranchRow`]s of one run.
pub const MAX_BRANCH_ROWS: usize = 64;

/// A row of a tree of draft tokens that lies off its run's chain of rows. It has the position after
/// its parent's, attends to its ancestors, and leaves nothing in the KV cache. A step lists them in
/// the order of their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C, align(4))]
pub struct BranchRow {
    /// The run's place in the step.
    pub run: u16,
    /// An earlier row, counted from the run's first, and on through its branch rows.
    pub parent: u16,
}

/// From the device to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The plan is sound.
    Loaded,
    /// The device waits for this page.
    PageFault(PageId),
    /// The device has posted a round of an exchange, for which another chip wants to be rung.
    Posted,
    /// The step's results are in place.
    StepDone(StepReport),
    /// The command was refused or abandoned.
    Failed(Failure),
    /// An [`AdminCommand`] has been served, with its answer or 0.
    Done(u32),
    /// The device will use every page of these experts, and no other expert until it has. The
    /// missing ones are a fault, all at once.
    ExpertsChosen {
        /// The first page of the layer's first stack.
        layer: PageId,
        /// Counted from the stack's first.
        experts: ExpertSet,
    },
    /// The device expects to choose these experts soon, so the host may prefetch them.
    PrefetchExperts {
        /// The first page of the layer's first stack.
        layer: PageId,
        /// Counted from the stack's first.
        experts: PrefetchList,
    },
    /// This many spans lie at the start of the [`TimelineBuffer`](super::TimelineBuffer).
    Timed(u32),
    /// Of these blocks of a sequence, sparse attention will use only some. The host fetches none of
    /// them before it hears which, so the device says nothing if all are present.
    BlocksChosen {
        /// The page of the first, whose number is a multiple of [`BlockSet::CAPACITY`].
        first: PageId,
        /// Counted from that.
        blocks: BlockSet,
    },
}

/// What the device measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepReport {
    /// The step's length.
    pub ticks: u64,
    /// The part of it spent waiting for pages.
    pub stalled_ticks: u64,
    /// The part spent waiting for DMA, by the core that waited longest.
    pub dma_wait_ticks: u64,
    /// The same for the matrix engine.
    pub engine_wait_ticks: u64,
    /// The most of SRAM and of HBM that has been in use since the plan was loaded.
    pub peak_bytes: [u64; 2],
    /// The multiply-adds that it gave to the matrix engine.
    pub engine_multiply_adds: u64,
    /// The choices of experts that cache-aware routing made.
    pub preferred_choices: u64,
    /// Those that plain top-k would not have made.
    pub changed_choices: u64,
}

/// Why the device gave up on a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The command ring is corrupt.
    #[error("it could not read the host's command")]
    BadCommand,
    /// The plan's container is corrupt.
    #[error("it could not decode the plan")]
    BadContainer,
    /// The plan wants more cores or memory than the board has.
    #[error("the plan wants more cores or memory than the board has")]
    PlanTooLarge,
    /// The verifier refused the plan.
    #[error("its verifier refused the plan: {0}")]
    Unsound(VerifyError),
    /// The step names no loaded program, or has more rows, blocks or sequences than planned.
    #[error("the step does not fit the loaded plan")]
    BadStep,
    /// An operation changed after it was verified.
    #[error("operation {op} changed after it was verified: {error}")]
    BadOp {
        /// Its place in the program.
        op: u32,
        /// What is wrong with it.
        error: OpError,
    },
    /// A buffer changed after it was verified.
    #[error("a buffer lies outside its place, or overlaps another operand")]
    BadBuffer,
    /// A page table entry points outside the memory that is set aside for pages, or at a
    /// frame that overlaps one which is being written.
    #[error("page {} lies outside the frames, or overlaps another", .0.0)]
    BadFrame(PageId),
    /// A core's scratch is too small.
    #[error("a core wanted {wanted} bytes of SRAM, and had {free} left")]
    OutOfSram {
        /// Bytes asked for.
        wanted: u64,
        /// Bytes that were left.
        free: u64,
    },
    /// A row's choice names an expert that does not exist, or a choice slot that is not its own.
    #[error("the rows are not grouped into the segments of its experts")]
    BadSegments,
    /// The step asks for a kernel that the board does not have for these weights.
    #[error("it has no matrix instructions for the experts' weights")]
    NoMatrixUnit,
    /// The host went away in the middle of a step.
    #[error("the host hung up")]
    HostGone,
    /// The board has no flash, or no stacks of its own to measure. In answer to a load or a kernel
    /// test: its firmware lacks the `training` feature.
    #[error("it has no means to do that")]
    Unsupported,
    /// An update failed.
    #[error("{0}")]
    Flash(FlashError),
    /// The plan assigns an operation to a matrix engine that is absent, or does not take it.
    #[error("it has no matrix engine that takes operation {op} of program {program}")]
    NotForEngine {
        /// The program's place in the plan.
        program: u32,
        /// The operation's place in the program.
        op: u32,
    },
    /// A DMA transfer failed or hung.
    #[error("its DMA engine failed in operation {op}: {fault}")]
    DmaFault {
        /// The operation's place in the step's program.
        op: u32,
        /// The cause.
        fault: super::HardwareFault,
    },
    /// A GEMM on the matrix engine failed or hung.
    #[error("its matrix engine failed in operation {op}: {fault}")]
    EngineFault {
        /// The operation's place in the step's program.
        op: u32,
        /// The cause.
        fault: super::HardwareFault,
    },
    /// The host asked for a stack overflow, which nothing would catch.
    #[error("its stacks have no guard")]
    NoStackGuard,
}
