//! The shaders, and what the host must know of them. `cargo xtask shaders` builds their SPIR-V.

use std::sync::Arc;

use ash::prelude::VkResult;
use bytemuck::{Pod, Zeroable};
use forebay_firmware::matrix_engine::RunForm;
use forebay_shared::weight::{ActivationFormat, WeightType};

use crate::api::{Layout, MatrixShape, Pipeline};

const FLOAT: &[u8] = include_bytes!("../shaders/float.spv");
const DOT: &[u8] = include_bytes!("../shaders/dot.spv");
const COOPERATIVE: &[u8] = include_bytes!("../shaders/cooperative.spv");

/// A workgroup computes a square of results with this side.
pub const TILE: usize = 64;
pub const INVOCATIONS: u32 = 256;
/// The most shared memory that a shader takes.
pub const SHARED_BYTES: u32 = 18 << 10;

/// The push constants of `gemm.glsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub first_weight_byte: u32,
    pub first_result: u32,
    pub result_stride: u32,
}

/// How a shader for quantized weights rounds a multiply-add once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fma {
    /// With `fma`, which GPUs fuse though Vulkan does not promise it.
    Native,
    Emulated,
}

pub fn is_quantized(ty: WeightType) -> bool {
    ty.activation_format() == ActivationFormat::Block32
}

/// Compiles the pipeline of a weight type. `shape` is the device's, for the cooperative path.
pub fn compile(
    layout: &Arc<Layout>,
    ty: WeightType,
    shape: Option<MatrixShape>,
    fma: Fma,
) -> VkResult<Pipeline> {
    let form = RunForm::of(ty);
    let mut constants = vec![
        ty as u32,
        ty.block_weights() as u32,
        ty.block_bytes() as u32,
        form.groups as u32,
        form.has_minimum.into(),
        (fma == Fma::Native).into(),
    ];
    let (spirv, subgroup_size) = match shape {
        _ if !is_quantized(ty) => (FLOAT, None),
        None => (DOT, None),
        Some(MatrixShape { m, n, k, subgroup_size }) => {
            constants.extend([m, n, k, subgroup_size]);
            (COOPERATIVE, Some(subgroup_size))
        }
    };
    // SAFETY: the shaders are written for this layout, and use only what every adapter has.
    unsafe { Pipeline::new(layout, spirv, &constants, subgroup_size) }
}
