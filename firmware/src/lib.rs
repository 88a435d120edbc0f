//! The Forebay firmware: runs programs tile by tile in a fixed SRAM, with no heap.

#![cfg_attr(not(test), no_std)]

pub mod kernels;
pub mod sram;
