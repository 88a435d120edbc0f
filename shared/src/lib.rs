//! What the host and the firmware must agree on, and nothing else.

#![cfg_attr(not(test), no_std)]

#[macro_use]
mod code;

pub mod program;
pub mod weight;
