//! Devices: starts a board, maps its memory, and exchanges commands and events with its firmware.
//!
//! Above [`Transport`] nothing asks which board it is. Three transports are built in, and a
//! [`BoardSpec`] names one: `native`, QEMU or a simulator, and a card behind a PCI BAR or UIO. All
//! that a board writes is checked.

mod attached;
mod emulated;
mod engine_choice;
mod error;
mod lines;
mod link;
mod memory;
mod native;
mod qemu;
mod running;
mod simulator;
mod spec;
mod transport;
mod update;

pub use forebay_os::doorbell::Doorbell;
pub use forebay_os::{SharedMemory, Span, UnmappedMemory};

pub use self::engine_choice::EngineChoice;
pub use self::error::DeviceError;
pub use self::memory::DeviceMemory;
pub use self::native::{Gpu, GpuKind, kernels as native_kernels, serve_if_board_process};
pub use self::running::Device;
pub use self::spec::BoardSpec;
pub use self::transport::Transport;
pub use self::update::{Updated, update};
