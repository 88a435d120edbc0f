//! What the host and the firmware must agree on, and nothing else.

#![no_std]

pub mod weight;
