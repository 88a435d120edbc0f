//! Stands in for the Vulkan engine in a build without the `vulkan` feature.

use forebay_firmware::matrix_engine::MatrixEngine;

use super::gpu::{Gpu, GpuRequest};

const NOT_BUILT: &str = "this program was built without the `vulkan` feature";

pub(super) fn devices() -> Result<Vec<Gpu>, String> {
    Err(NOT_BUILT.to_owned())
}

pub(super) fn open(_request: GpuRequest, _cores: u32) -> Result<Box<dyn MatrixEngine>, String> {
    Err(NOT_BUILT.to_owned())
}
