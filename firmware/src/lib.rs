//! The Forebay firmware: runs programs tile by tile in a fixed SRAM, with no heap.
//!
//! A port implements [`Board`] and [`HostLink`], then calls [`serve`] on its first core and
//! [`WorkerPool::work`] on each of the others. On bare metal, the `bare` feature does both. On a
//! target without atomic instructions the firmware runs on one core, and `work` does not exist.
//!
//! The default feature `training` adds the backward pass and the SGD step. On bare metal,
//! `matrix-engine` adds the tile loop for a board's engine. `compact` trades the kernels' speed for size.

#![cfg_attr(not(test), no_std)]

mod atomics;
#[cfg(all(feature = "bare", target_os = "none"))]
pub mod bare;
mod board;
mod deprecated;
mod executor;
mod image;
pub mod kernels;
pub mod matrix_engine;
mod memory;
#[doc(hidden)]
pub mod selftest;
pub mod sram;
#[doc(hidden)]
pub mod work_counter;
#[cfg_attr(not(target_has_atomic = "32"), path = "worker_pool/one_core.rs")]
mod worker_pool;

pub use board::{Board, BoardInfo, DmaTicket, HostLink, MAX_TILE_MULTIPLY_ADDS, Wake};
pub use deprecated::*;
pub use executor::serve;
pub use memory::{DmaAlignment, DmaTransfer, Memory};
pub use worker_pool::{MAX_CORES, WorkerPool};

/// The name and the description file of each bare-metal board in this package.
pub const ALL_BOARDS: &[(&str, &str)] = &[
    ("qemu-riscv64", include_str!("../boards/qemu-riscv64/board.toml")),
    ("qemu-aarch64", include_str!("../boards/qemu-aarch64/board.toml")),
    ("qemu-cortex-m55", include_str!("../boards/qemu-cortex-m55/board.toml")),
];

/// The first two of [`ALL_BOARDS`]. Its length is part of its type, so it cannot grow.
pub const BOARDS: [(&str, &str); 2] = [ALL_BOARDS[0], ALL_BOARDS[1]];
