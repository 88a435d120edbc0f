//! The host-device protocol: the memory that a board shares with its host. `docs/protocol.md`
//! describes it as a whole.
//!
//! ```text
//! | control | tables: programs, page table, step | SRAM | HBM |
//! ```
//!
//! The control block and the tables are 32-bit words, each with one writer, and both sides must see
//! them uncached or coherent. Neither side uses a read-modify-write on them, and neither believes
//! what it reads there before checking it.

mod admin;
mod bounce;
mod capabilities;
mod control;
mod deprecated;
mod exchange;
mod message;
mod page_table;
mod ring;
#[cfg(test)]
mod tests;
mod timeline;
mod words;

// The model checker compiles the rings and the page table with its own atomics in place of these.
use core::sync::atomic;

pub use admin::{AdminCommand, ImagePage, InjectedFault, KernelTest};
pub use bounce::{BounceChannel, BounceDescriptor};
pub use capabilities::{Capabilities, EngineCapabilities, GemmLayout, HardwareFault, WeightTypes};
pub use control::{
    BootRequest, Control, CrashReport, Descriptor, Layout, LogLine, Region,
    UPDATABLE_WIRE_VERSIONS, WIRE_VERSION,
};
pub use deprecated::*;
pub use exchange::{ExchangeArea, ExchangeStatus, MAX_CHIPS};
pub use message::{BranchRow, Command, Event, Failure, MAX_BRANCH_ROWS, SequenceRun, StepReport};
pub use page_table::{Frame, Lease, PageTable};
pub use ring::{Consumer, Producer, Ring, RingError};
pub use timeline::{Activity, TimedSpan, TimelineBuffer};
pub use words::{Table, Words};
