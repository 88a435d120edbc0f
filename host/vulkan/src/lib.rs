//! A [`MatrixEngine`](forebay_firmware::matrix_engine::MatrixEngine) for GPUs, through Vulkan 1.3.
//!
//! It multiplies every weight type in the checkpoint's own encoding, and quantized ones to the cores'
//! bits. The loader is opened at run time, so neither building nor running needs Vulkan.
//!
//! A core's `start` only hands its GEMM to the submission thread. That thread compiles pipelines,
//! stages operands and submits them; the core's `poll` then waits on a timeline semaphore.

mod api;
mod codebooks;
mod engine;
mod error;
mod info;
mod pinned;
mod pipelines;
mod probe;
mod ring;
mod settings;
mod submitter;

pub use engine::VulkanEngine;
pub use error::VulkanError;
pub use info::{DeviceInfo, DeviceKind, devices};
pub use settings::{Settings, ShaderPath};
