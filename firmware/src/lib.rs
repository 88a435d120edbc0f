//! The Forebay firmware: runs programs tile by tile in a fixed SRAM, with no heap.
//!
//! A port implements [`Board`] and [`HostLink`], then calls [`serve`] on its first core and
//! [`Crew::work`] on each of the others.

#![cfg_attr(not(test), no_std)]

mod board;
mod crew;
mod executor;
pub mod kernels;
mod memory;
pub mod sram;

pub use board::{Board, BoardInfo, HostLink, Ticket, Wake};
pub use crew::{Crew, MAX_CORES};
pub use executor::serve;
pub use memory::{Memory, Transfer};
