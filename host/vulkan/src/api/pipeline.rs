//! Compute pipelines, and the one layout that they share.

use std::io::Cursor;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk;

use super::Device;

/// The storage buffers of every shader.
pub const BINDINGS: usize = 5;

/// The most that every device takes.
const PUSH_CONSTANT_BYTES: u32 = 128;

pub struct Layout {
    pub(super) device: Arc<Device>,
    pub(super) set: vk::DescriptorSetLayout,
    pub(super) raw: vk::PipelineLayout,
}

impl Layout {
    pub fn new(device: &Arc<Device>) -> VkResult<Arc<Self>> {
        let bindings: [_; BINDINGS] = std::array::from_fn(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding as u32)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        });
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: `info` is complete.
        let sets = [unsafe { device.raw.create_descriptor_set_layout(&info, None) }?];
        let mut layout = Self { device: Arc::clone(device), set: sets[0], raw: Default::default() };
        let constants = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(PUSH_CONSTANT_BYTES)];
        let info = vk::PipelineLayoutCreateInfo::default()
            .set_layouts(&sets)
            .push_constant_ranges(&constants);
        // SAFETY: `info` is complete, and the set's layout is this device's.
        layout.raw = unsafe { device.raw.create_pipeline_layout(&info, None) }?;
        Ok(Arc::new(layout))
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: its pipelines and streams hold it, so none is left.
        unsafe {
            self.device.raw.destroy_pipeline_layout(self.raw, None);
            self.device.raw.destroy_descriptor_set_layout(self.set, None);
        }
    }
}

pub struct Pipeline {
    layout: Arc<Layout>,
    pub(super) raw: vk::Pipeline,
}

impl Pipeline {
    /// Compiles a shader, with specialization constant `i` set to `constants[i]`.
    ///
    /// # Safety
    /// `spirv` is valid for the device and the layout, with these constants and this subgroup size.
    pub unsafe fn new(
        layout: &Arc<Layout>,
        spirv: &[u8],
        constants: &[u32],
        subgroup_size: Option<u32>,
    ) -> VkResult<Self> {
        let device = &layout.device.raw;
        let words = ash::util::read_spv(&mut Cursor::new(spirv)).expect("the shader is SPIR-V");
        let info = vk::ShaderModuleCreateInfo::default().code(&words);
        // SAFETY: the caller vouches for the code.
        let module = unsafe { device.create_shader_module(&info, None) }?;

        let entry = |id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..constants.len() as u32).map(entry).collect();
        let specialization = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(constants));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&specialization);
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = subgroup_size {
            required.required_subgroup_size = size;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            stage = stage.push_next(&mut required);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout.raw);
        // SAFETY: all that `info` points to outlives the call, and a pipeline does not need its module.
        let pipelines = unsafe {
            let pipelines =
                device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            pipelines
        };
        Ok(Self { layout: Arc::clone(layout), raw: pipelines.map_err(|(_, status)| status)?[0] })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: whoever submitted work with it has waited for that.
        unsafe { self.layout.device.raw.destroy_pipeline(self.raw, None) };
    }
}
