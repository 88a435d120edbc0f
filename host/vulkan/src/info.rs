//! The machine's devices: what each takes, and what using it costs in host memory.

use std::fmt;

use ash::vk;
use forebay_firmware::matrix_engine::{EngineCapabilities, GemmLayout, QUEUE_DEPTH, WeightTypes};

use crate::api::{Adapter, Instance};
use crate::pipelines::TILE;
use crate::{Settings, ShaderPath, VulkanError, pinned, ring};

pub(crate) const MAX_M: usize = 512;
pub(crate) const MAX_N: usize = 2048;
pub(crate) const MAX_K: usize = 1 << 16;
pub(crate) const RESULT_BYTES: usize = MAX_M * MAX_N * size_of::<f32>();

/// With fewer rows a GEMM is bound by its weights' bytes, and the cores are as near to those.
const MIN_ROWS: u32 = 16;

/// Allowances for the driver, its shader compiler and the pipelines of every weight type. Lavapipe
/// takes 337 MiB, mostly for LLVM. No GPU's driver has been measured.
const SOFTWARE_DRIVER_BYTES: u64 = 352 << 20;
const GPU_DRIVER_BYTES: u64 = 256 << 20;

/// What a device is, from the most to the least promising.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with a memory of its own.
    Discrete,
    /// A GPU in the host's memory.
    Integrated,
    /// A virtual GPU, or one of no known kind.
    Other,
    /// The host's cores, as with lavapipe.
    Software,
}

impl DeviceKind {
    pub(crate) fn of(adapter: &Adapter) -> Self {
        match adapter.kind {
            vk::PhysicalDeviceType::DISCRETE_GPU => Self::Discrete,
            vk::PhysicalDeviceType::INTEGRATED_GPU => Self::Integrated,
            vk::PhysicalDeviceType::CPU => Self::Software,
            _ => Self::Other,
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Other => "other",
            Self::Software => "software",
        })
    }
}

/// A device that can be a matrix engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// For [`Settings::device`].
    pub index: usize,
    /// The driver's name for it.
    pub name: String,
    /// What it is.
    pub kind: DeviceKind,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The path that it takes unless the settings force one.
    pub shader_path: ShaderPath,
    /// What it takes, with the most queues and the largest cap on pinned weights.
    pub capabilities: EngineCapabilities,
}

impl DeviceInfo {
    pub(crate) fn new(index: usize, adapter: &Adapter, settings: &Settings) -> Self {
        // The shaders decode none of the optional types, so those stay on the cores.
        let mut capabilities =
            EngineCapabilities::new("vulkan").with_types(GemmLayout::Nt, WeightTypes::DEFAULT);
        // A tenth of what is free is left to the driver and the desktop.
        let usable = adapter.free_bytes / 10 * 9;
        capabilities.memory_bytes = usable.saturating_sub(ring::DEVICE_BYTES + pinned::SLACK_BYTES);
        capabilities.queues = Settings::MAX_QUEUES;
        capabilities.min_rows = MIN_ROWS;
        capabilities.max_m = MAX_M as u32;
        capabilities.max_n = MAX_N as u32;
        capabilities.max_k = MAX_K as u32;
        capabilities.m_multiple = TILE as u32;
        capabilities.n_multiple = TILE as u32;
        capabilities.flags |= EngineCapabilities::READS_HBM;
        let shader_path = match (adapter.matrix_shape, settings.shader_path) {
            (None, _) | (_, Some(ShaderPath::IntegerDot)) => ShaderPath::IntegerDot,
            _ => ShaderPath::CooperativeMatrix,
        };
        Self {
            index,
            name: adapter.name.clone(),
            kind: DeviceKind::of(adapter),
            memory_bytes: adapter.memory_bytes,
            shader_path,
            capabilities,
        }
    }

    /// Whether its memory, and so each pinned weight, takes the host's RAM.
    pub fn shares_host_memory(&self) -> bool {
        self.kind != DeviceKind::Discrete
    }

    /// What an engine that is opened with these settings takes.
    pub fn capabilities_with(&self, settings: &Settings) -> EngineCapabilities {
        let mut capabilities = self.capabilities;
        capabilities.queues = settings.queue_count();
        capabilities.memory_bytes = settings.pinned_bytes;
        capabilities
    }

    /// An upper estimate of the host RAM that such an engine takes: the driver and its pipelines,
    /// staging and result buffers, and device memory where that is the host's.
    pub fn host_bytes(&self, settings: &Settings) -> u64 {
        let result_buffers = u64::from(settings.queue_count()) * QUEUE_DEPTH as u64 + 1;
        let is_software = self.kind == DeviceKind::Software;
        let driver = if is_software { SOFTWARE_DRIVER_BYTES } else { GPU_DRIVER_BYTES };
        let host = driver + ring::STAGING_BYTES + result_buffers * RESULT_BYTES as u64;
        let device = settings.pinned_bytes.saturating_add(ring::DEVICE_BYTES + pinned::SLACK_BYTES);
        host.saturating_add(if self.shares_host_memory() { device } else { 0 })
    }
}

/// The devices that can be a matrix engine, the best first. Without a loader or a driver there is none.
pub fn devices() -> Result<Vec<DeviceInfo>, VulkanError> {
    let settings = Settings::default().with_environment()?;
    let describe = |(index, adapter)| DeviceInfo::new(index, adapter, &settings);
    Ok(adapters(&settings)?.iter().enumerate().map(describe).collect())
}

pub(crate) fn adapters(settings: &Settings) -> Result<Vec<Adapter>, VulkanError> {
    let Some(instance) = Instance::new(settings.validate)? else { return Ok(Vec::new()) };
    let mut adapters =
        Adapter::all(&instance).map_err(VulkanError::during("list Vulkan's devices"))?;
    adapters.sort_by_key(DeviceKind::of);
    Ok(adapters)
}
