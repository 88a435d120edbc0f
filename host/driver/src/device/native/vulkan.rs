//! Lists and opens Vulkan devices for the native board. Errors are text, since they may have to
//! leave the board's process.

use forebay_firmware::matrix_engine::MatrixEngine;
use forebay_vulkan::{DeviceInfo, DeviceKind, Settings, VulkanEngine, VulkanError};

use super::gpu::{Gpu, GpuKind, GpuRequest};

const IS_STATIC: &str = "this program is linked statically and cannot load Vulkan; the one in the \
                         `forebay-vulkan` archive can";

pub(super) fn devices() -> Result<Vec<Gpu>, String> {
    if forebay_os::linkage::is_static() {
        return Err(IS_STATIC.to_owned());
    }
    let devices = forebay_vulkan::devices().map_err(|error| one_line(&error))?;
    Ok(devices.into_iter().map(describe).collect())
}

pub(super) fn open(request: GpuRequest, cores: u32) -> Result<Box<dyn MatrixEngine>, String> {
    let mut settings = Settings::default();
    settings.device = request.number;
    settings.pinned_bytes = request.pinned_bytes;
    settings.queues = cores;
    let opened = match VulkanEngine::open(&settings) {
        // The plan pins only what the engine then states.
        Err(VulkanError::TooLittleMemory { room, .. }) => {
            settings.pinned_bytes = room - room / 16;
            VulkanEngine::open(&settings)
        }
        opened => opened,
    };
    Ok(Box::new(opened.map_err(|error| one_line(&error))?))
}

fn describe(device: DeviceInfo) -> Gpu {
    let mut settings = Settings::default();
    settings.queues = Settings::MAX_QUEUES;
    Gpu {
        number: device.index,
        kind: match device.kind {
            DeviceKind::Discrete => GpuKind::Discrete,
            DeviceKind::Integrated => GpuKind::Integrated,
            DeviceKind::Software => GpuKind::Software,
            _ => GpuKind::Other,
        },
        shaders: device.shader_path.to_string(),
        capabilities: device.capabilities,
        host_bytes: device.host_bytes(&settings),
        name: device.name,
    }
}

fn one_line(error: &VulkanError) -> String {
    error.to_string().replace('\n', "; ")
}
