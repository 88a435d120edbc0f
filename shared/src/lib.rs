//! What the host and the firmware must agree on, and nothing else.

#![cfg_attr(not(test), no_std)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
mod code;

pub mod device;
pub mod plan;
pub mod program;
pub mod verify;
pub mod weight;
