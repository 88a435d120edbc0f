//! What a caller, or the environment, chooses about the engine.

use std::{env, fmt};

use crate::VulkanError;

/// How quantized weights are multiplied. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShaderPath {
    /// `VK_KHR_cooperative_matrix`, on 8-bit integers.
    CooperativeMatrix,
    /// Dot products of four bytes, which every device has.
    IntegerDot,
}

impl fmt::Display for ShaderPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::CooperativeMatrix => "cooperative matrices",
            Self::IntegerDot => "integer dot products",
        })
    }
}

/// How to open a [`VulkanEngine`](crate::VulkanEngine). Start from the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// An index into [`devices`](crate::devices), which lists the best first.
    pub device: usize,
    /// The cap on weights that stay in device memory. It is allocated as they arrive.
    pub pinned_bytes: u64,
    /// How many cores drive the engine: brought to between 1 and [`MAX_QUEUES`](Self::MAX_QUEUES).
    pub queues: u32,
    /// Forces a path, as `FOREBAY_VULKAN_SHADERS=cooperative` or `=dot` does.
    pub shader_path: Option<ShaderPath>,
    /// Turns on the validation layer, as `FOREBAY_VULKAN_VALIDATE=1` does, with synchronization
    /// validation. Its first message aborts the process.
    pub validate: bool,
    /// For tests: emulates fused multiply-adds even if the device has them.
    pub emulate_fma: bool,
    /// For tests: the device seems lost after so many submissions, as with
    /// `FOREBAY_VULKAN_LOSE_AFTER`.
    pub lose_device_after: Option<u64>,
}

impl Settings {
    /// The most queues. Each has result buffers of its own.
    pub const MAX_QUEUES: u32 = 4;

    pub(crate) fn queue_count(&self) -> u32 {
        self.queues.clamp(1, Self::MAX_QUEUES)
    }

    /// These settings, and the environment's where they leave the choice open.
    pub(crate) fn with_environment(&self) -> Result<Self, VulkanError> {
        let path =
            variable("FOREBAY_VULKAN_SHADERS", "`cooperative` or `dot`", |text| match text {
                "cooperative" => Some(ShaderPath::CooperativeMatrix),
                "dot" => Some(ShaderPath::IntegerDot),
                _ => None,
            })?;
        let validate = variable("FOREBAY_VULKAN_VALIDATE", "0 or 1", |text| match text {
            "0" => Some(false),
            "1" => Some(true),
            _ => None,
        })?;
        let lose_after =
            variable("FOREBAY_VULKAN_LOSE_AFTER", "a count", |text| text.parse().ok())?;
        Ok(Self {
            shader_path: self.shader_path.or(path),
            validate: self.validate || validate == Some(true),
            lose_device_after: self.lose_device_after.or(lose_after),
            ..*self
        })
    }
}

fn variable<T>(
    name: &'static str,
    expected: &'static str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, VulkanError> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let value = value.to_string_lossy().into_owned();
    parse(&value).map(Some).ok_or(VulkanError::Variable { name, value, expected })
}
