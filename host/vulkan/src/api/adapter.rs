//! Physical devices: which have what the shaders need, and their queues, memory and matrix shapes.

use std::ffi::CStr;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::{ext, khr, vk};

use super::Instance;
use crate::pipelines::{INVOCATIONS, SHARED_BYTES, TILE};

/// A cooperative multiplication of `m x k` by `k x n` signed bytes, in subgroups of a fixed size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub subgroup_size: u32,
}

impl MatrixShape {
    /// Whether the shader can give each subgroup whole fragments from one row of them.
    fn suits_the_tile(&self) -> bool {
        [self.m, self.n, self.k].iter().all(|side| [8, 16, 32].contains(side))
            && INVOCATIONS / self.subgroup_size >= TILE as u32 / self.m
    }
}

pub struct Adapter {
    pub(super) instance: Arc<Instance>,
    pub(super) raw: vk::PhysicalDevice,
    pub(super) memory: vk::PhysicalDeviceMemoryProperties,
    pub(super) compute_family: u32,
    /// The copy engine's family, or else the compute one.
    pub(super) transfer_family: u32,
    /// Then a device must enable `VK_KHR_portability_subset`.
    pub(super) is_subset: bool,
    pub name: String,
    pub kind: vk::PhysicalDeviceType,
    /// Of its largest heap of device memory.
    pub memory_bytes: u64,
    pub free_bytes: u64,
    pub matrix_shape: Option<MatrixShape>,
}

impl Adapter {
    /// Those that can run the shaders.
    pub fn all(instance: &Arc<Instance>) -> VkResult<Vec<Self>> {
        // SAFETY: the instance is alive.
        let all = match unsafe { instance.raw.enumerate_physical_devices() } {
            // The loader's answer when drivers are installed and none finds its hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            all => all?,
        };
        Ok(all.into_iter().filter_map(|raw| Self::new(instance, raw)).collect())
    }

    fn new(instance: &Arc<Instance>, raw: vk::PhysicalDevice) -> Option<Self> {
        let api = &instance.raw;
        // SAFETY: these only ask about one of the instance's devices.
        let (properties, features, families, extensions) = unsafe {
            (
                api.get_physical_device_properties(raw),
                api.get_physical_device_features(raw),
                api.get_physical_device_queue_family_properties(raw),
                api.enumerate_device_extension_properties(raw).ok()?,
            )
        };
        // Vulkan 1.3 brings integer dot products, timeline semaphores and the memory model.
        let limits = properties.limits;
        if properties.api_version < vk::API_VERSION_1_3
            || features.shader_int64 == vk::FALSE
            || limits.max_compute_shared_memory_size < SHARED_BYTES
            || limits.max_compute_work_group_invocations < INVOCATIONS
            || limits.max_compute_work_group_size[0] < INVOCATIONS
        {
            return None;
        }
        let has =
            |name: &CStr| extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(name));

        let family = |wanted, unwanted| {
            let suits =
                |flags: vk::QueueFlags| flags.contains(wanted) && !flags.intersects(unwanted);
            families.iter().position(|family| suits(family.queue_flags)).map(|index| index as u32)
        };
        let compute_family = family(vk::QueueFlags::COMPUTE, vk::QueueFlags::empty())?;
        let shading = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS;
        let transfer_family = family(vk::QueueFlags::TRANSFER, shading).unwrap_or(compute_family);

        let has_budget = has(ext::memory_budget::NAME);
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
        if has_budget {
            memory = memory.push_next(&mut budget);
        }
        // SAFETY: the device has each structure of the chain.
        unsafe { api.get_physical_device_memory_properties2(raw, &mut memory) };
        let memory = memory.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let local =
            heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (heap_index, heap) = local.max_by_key(|(_, heap)| heap.size)?;

        Some(Self {
            instance: Arc::clone(instance),
            raw,
            memory,
            compute_family,
            transfer_family,
            is_subset: has(khr::portability_subset::NAME),
            name: properties.device_name_as_c_str().ok()?.to_string_lossy().into_owned(),
            kind: properties.device_type,
            memory_bytes: heap.size,
            free_bytes: if has_budget { budget.heap_budget[heap_index] } else { heap.size },
            matrix_shape: has(khr::cooperative_matrix::NAME)
                .then(|| matrix_shape(instance, raw))
                .flatten(),
        })
    }
}

/// The largest shape that suits the shader, of a device with the extension.
fn matrix_shape(instance: &Instance, raw: vk::PhysicalDevice) -> Option<MatrixShape> {
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    let mut features12 = vk::PhysicalDeviceVulkan12Features::default();
    let mut features =
        vk::PhysicalDeviceFeatures2::default().push_next(&mut matrices).push_next(&mut features12);
    let mut subgroups = vk::PhysicalDeviceVulkan13Properties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut subgroups);
    let extension = khr::cooperative_matrix::Instance::new(instance.entry, &instance.raw);
    // SAFETY: the device has Vulkan 1.3 and the extension.
    let shapes = unsafe {
        instance.raw.get_physical_device_features2(raw, &mut features);
        instance.raw.get_physical_device_properties2(raw, &mut properties);
        extension.get_physical_device_cooperative_matrix_properties(raw).ok()?
    };
    let subgroup_size = 32.max(subgroups.min_subgroup_size).min(subgroups.max_subgroup_size);
    if matrices.cooperative_matrix == vk::FALSE
        || features12.shader_int8 == vk::FALSE
        || !subgroups.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
        || subgroup_size * subgroups.max_compute_workgroup_subgroups < INVOCATIONS
    {
        return None;
    }
    shapes
        .iter()
        .filter(|it| it.scope == vk::ScopeKHR::SUBGROUP && it.saturating_accumulation == vk::FALSE)
        .filter(|it| [it.a_type, it.b_type] == [vk::ComponentTypeKHR::SINT8; 2])
        .filter(|it| [it.c_type, it.result_type] == [vk::ComponentTypeKHR::SINT32; 2])
        .map(|it| MatrixShape { m: it.m_size, n: it.n_size, k: it.k_size, subgroup_size })
        .filter(MatrixShape::suits_the_tile)
        .max_by_key(|shape| shape.m * shape.n * shape.k)
}
