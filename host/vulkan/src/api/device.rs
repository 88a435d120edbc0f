//! The logical device, and its queues.

use std::sync::{Arc, Mutex};

use ash::prelude::VkResult;
use ash::{khr, vk};

use super::Adapter;

pub struct Device {
    pub(super) raw: ash::Device,
    pub(super) adapter: Adapter,
    /// The compute family, and the transfer family if that is another. Each has one queue.
    pub(super) families: Vec<u32>,
    /// Held during any use of a queue.
    pub(super) queue_lock: Mutex<()>,
}

impl Device {
    /// It has cooperative matrices if the adapter has a shape for them.
    pub fn new(adapter: Adapter) -> VkResult<Arc<Self>> {
        let mut families = vec![adapter.compute_family, adapter.transfer_family];
        families.dedup();
        let queue = |&family| {
            vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])
        };
        let queues: Vec<_> = families.iter().map(queue).collect();
        let cooperative = adapter.matrix_shape.is_some();
        let features = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let mut features12 = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .vulkan_memory_model(cooperative)
            .shader_int8(cooperative);
        let mut features13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(true)
            .maintenance4(true)
            .subgroup_size_control(cooperative)
            .compute_full_subgroups(cooperative);
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut extensions = Vec::new();
        extensions.extend(cooperative.then_some(khr::cooperative_matrix::NAME.as_ptr()));
        extensions.extend(adapter.is_subset.then_some(khr::portability_subset::NAME.as_ptr()));
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut features12)
            .push_next(&mut features13);
        if cooperative {
            info = info.push_next(&mut matrices);
        }
        // SAFETY: an adapter has these features, and all that `info` points to outlives the call.
        let raw = unsafe { adapter.instance.raw.create_device(adapter.raw, &info, None) }?;
        Ok(Arc::new(Self { raw, adapter, families, queue_lock: Mutex::new(()) }))
    }

    /// Returns once the device has stopped using all memory: it has finished, or it is lost.
    pub fn wait_idle(&self) {
        let _queues = self.queue_lock.lock();
        // SAFETY: no other thread uses a queue.
        let wait = || unsafe { self.raw.device_wait_idle() };
        while !matches!(wait(), Ok(()) | Err(vk::Result::ERROR_DEVICE_LOST)) {
            std::thread::yield_now();
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every child holds the device, so none is left.
        unsafe { self.raw.destroy_device(None) };
    }
}
