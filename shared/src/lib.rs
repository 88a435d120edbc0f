//! What the host and the firmware must agree on, and nothing else. It is `no_std`, with no heap.
//!
//! [`device`] is their protocol over shared memory, [`program`] the operations, [`plan`] the memory
//! plan, [`verify`] its verifier, [`weight`] the quantization types, [`kv`] those of the KV cache,
//! [`flash`] the A/B images, and [`image`] what one of those holds.

#![cfg_attr(not(test), no_std)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

#[macro_use]
mod code;

#[cfg(feature = "std")]
pub mod description;
pub mod device;
pub mod flash;
pub mod image;
pub mod kv;
pub mod plan;
pub mod program;
#[cfg(feature = "std")]
pub mod size;
pub mod verify;
pub mod weight;
