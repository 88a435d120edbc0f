//! Why Vulkan cannot be used, and the faults that the firmware gets.

use ash::vk;
use forebay_shared::device::HardwareFault;

/// Why the devices cannot be listed, or one cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VulkanError {
    /// There is no loader, no driver, or no device with what the shaders need.
    #[error(
        "this machine has no Vulkan 1.3 device\ninstall the Vulkan loader and the GPU's driver"
    )]
    NoDevice,
    /// The settings name a device past the last.
    #[error("there is no Vulkan device {index}: this machine has {count}, numbered from 0")]
    NoSuchDevice {
        /// The one asked for.
        index: usize,
        /// How many there are.
        count: usize,
    },
    /// The settings force cooperative matrices on a device without them.
    #[error("{0} has no cooperative matrices of 8-bit integers\nuse the shader path `dot`")]
    NoCooperativeMatrices(String),
    /// An environment variable has a value that means nothing.
    #[error("{name} is `{value}`, but must be {expected}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it takes.
        expected: &'static str,
    },
    /// Validation is asked for, and its layer is missing.
    #[error(
        "Vulkan's validation layer is not installed\ninstall it, or unset FOREBAY_VULKAN_VALIDATE"
    )]
    NoValidationLayer,
    /// The cap on pinned weights is more than the device has.
    #[error("{device} has room for {} MiB of weights, not {} MiB\nask for less", room >> 20, asked >> 20)]
    TooLittleMemory {
        /// Its name.
        device: String,
        /// The cap, in bytes.
        asked: u64,
        /// The largest cap that it takes.
        room: u64,
    },
    /// A call to the driver failed.
    #[error("cannot {action}: {fault}")]
    Driver {
        /// What the call was for.
        action: &'static str,
        /// Its status.
        fault: HardwareFault,
    },
    /// The submission thread did not start.
    #[error("cannot start a thread for Vulkan: {0}")]
    Thread(std::io::Error),
}

impl VulkanError {
    /// For `map_err`.
    pub(crate) fn during(action: &'static str) -> impl Fn(vk::Result) -> Self {
        move |status| Self::Driver { action, fault: fault(status) }
    }
}

/// The status of a pipeline that fails its probe. The driver gives it only for images.
pub(crate) const WRONG_RESULTS: vk::Result = vk::Result::ERROR_FORMAT_NOT_SUPPORTED;

pub(crate) fn fault(status: vk::Result) -> HardwareFault {
    match status {
        vk::Result::ERROR_DEVICE_LOST => HardwareFault::DeviceLost,
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            HardwareFault::OutOfMemory
        }
        WRONG_RESULTS => HardwareFault::WrongResults,
        _ => HardwareFault::Status(status.as_raw() as u32),
    }
}
