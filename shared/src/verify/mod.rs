//! The plan verifier. It proves a plan safe to run: every access in bounds, no two live buffers
//! overlapping, no write to a read-only page, every saved value intact, every tier within its
//! capacity.
//!
//! It takes what an operation touches from [`Op::check`](crate::program::Op::check), as the planner
//! and the executor do, so a mistake there is common to all three. It shares none of the planner's
//! placement code. The host runs all of it; the firmware runs [`chip`] on what it is given.

mod chip;
#[cfg(feature = "alloc")]
mod manifest;
#[cfg(feature = "alloc")]
mod phases;
#[cfg(feature = "alloc")]
mod units;
mod verdict;
#[cfg(feature = "alloc")]
mod whole;

pub use chip::chip;
#[cfg(feature = "alloc")]
pub use units::assignment;
pub use verdict::{Verified, VerifyError};
#[cfg(feature = "alloc")]
pub use whole::plan;
