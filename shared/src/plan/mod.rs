//! Plans: where every byte of a run lives.
//!
//! A plan is a [`container`] of postcard sections. The firmware decodes one of them, its
//! [`ChipPlan`], which has a fixed size. The rest need the `alloc` feature.

mod chip;
pub mod container;
#[cfg(feature = "alloc")]
mod deprecated;
#[cfg(feature = "alloc")]
mod fingerprint;
#[cfg(feature = "alloc")]
mod manifest;
#[cfg(feature = "alloc")]
mod memory;
#[cfg(feature = "alloc")]
mod pages;
mod program_id;
#[cfg(feature = "alloc")]
mod residency;
#[cfg(feature = "alloc")]
mod whole;

pub use chip::{BankPlan, ChipPlan, MAX_PROGRAMS, Program, ProgramHeader, StepTables};
pub use program_id::{ProgramId, ProgramKind};
#[cfg(feature = "alloc")]
pub use {deprecated::*, fingerprint::*, manifest::*, memory::*, pages::*, residency::*, whole::*};
