//! The engine on a real device, with the validation layer on: its first message aborts the run.
//!
//! `cargo xtask test` runs these on lavapipe. On a GPU: `cargo test -p forebay-vulkan -- --ignored`.

mod arithmetic;
mod case;
mod environment;
mod faults;
mod memory;
