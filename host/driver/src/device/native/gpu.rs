//! The GPUs that the native board can drive as its matrix engine, and the choice among them.

use forebay_shared::device::EngineCapabilities;

use super::vulkan;
use crate::device::error::DeviceError;

/// What a Vulkan device is, from the best choice to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum GpuKind {
    /// A card with its own memory.
    Discrete,
    /// It shares the host's RAM.
    Integrated,
    /// A virtual GPU, or one of no known kind.
    Other,
    /// A driver that runs on the host's cores, such as lavapipe.
    Software,
}

impl GpuKind {
    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Other => "other",
            Self::Software => "software",
        }
    }
}

/// A Vulkan device of this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// The `N` of `--engine vulkan:N`.
    pub number: usize,
    /// What its driver calls it.
    pub name: String,
    /// What it is.
    pub kind: GpuKind,
    /// The instructions with which it multiplies.
    pub shaders: String,
    /// What it takes.
    pub capabilities: EngineCapabilities,
    /// What its driver and its staging buffers take of the host's RAM.
    pub host_bytes: u64,
}

impl Gpu {
    /// Every GPU that can serve as an engine. It loads the Vulkan loader and its drivers.
    pub fn all() -> Result<Vec<Self>, DeviceError> {
        vulkan::devices().map_err(|cause| DeviceError::NoGpu { cause })
    }

    /// The GPU with this number, or else the best.
    pub fn find(number: Option<usize>) -> Result<Self, DeviceError> {
        let all = Self::all()?.into_iter();
        let wanted = all.filter(|gpu| number.is_none_or(|number| number == gpu.number));
        wanted.min_by_key(|gpu| gpu.kind).ok_or_else(|| DeviceError::NoGpu {
            cause: match number {
                Some(number) => format!("there is no usable Vulkan device number {number}"),
                None => "this machine has no Vulkan 1.3 device, or no driver for it".to_owned(),
            },
        })
    }

    /// Whether the weights that it keeps take the host's RAM.
    pub fn shares_host_memory(&self) -> bool {
        self.kind != GpuKind::Discrete
    }

    /// The weights that each of `chips` boards pins in it by default. Only a budget can say how
    /// much of the host's RAM it may fill.
    pub fn default_pinned_bytes(&self, chips: usize) -> u64 {
        if self.shares_host_memory() { 0 } else { self.capabilities.memory_bytes / chips as u64 }
    }
}

/// How a native board opens its GPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct GpuRequest {
    pub number: usize,
    /// The most that it may keep of the weights. It keeps less if it has less room.
    pub pinned_bytes: u64,
}

impl GpuRequest {
    /// As one argument of a board's process.
    pub fn argument(self) -> String {
        format!("{},{}", self.number, self.pinned_bytes)
    }

    pub fn parse(argument: &str) -> Option<Self> {
        let (number, pinned_bytes) = argument.split_once(',')?;
        Some(Self { number: number.parse().ok()?, pinned_bytes: pinned_bytes.parse().ok()? })
    }
}
