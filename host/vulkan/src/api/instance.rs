//! The loader and the instance, with the validation layer if it is asked for.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::{io, process};

use ash::ext::{debug_utils, layer_settings};
use ash::{Entry, vk};

use crate::VulkanError;

const VALIDATION: &CStr = c"VK_LAYER_KHRONOS_validation";

pub struct Instance {
    pub(super) entry: &'static Entry,
    pub(super) raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
}

impl Instance {
    /// `None` if the machine has no loader or no driver.
    pub fn new(validate: bool) -> Result<Option<Arc<Self>>, VulkanError> {
        static LOADER: OnceLock<Option<Entry>> = OnceLock::new();
        // SAFETY: this is the system's Vulkan loader, and it is never unloaded.
        let Some(entry) = LOADER.get_or_init(|| unsafe { Entry::load() }.ok()) else {
            return Ok(None);
        };
        let application =
            vk::ApplicationInfo::default().engine_name(c"Forebay").api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);

        let layers = [VALIDATION.as_ptr()];
        let extensions = [debug_utils::NAME.as_ptr(), layer_settings::NAME.as_ptr()];
        let on = vk::TRUE;
        let switches = [c"validate_sync", c"syncval_shader_accesses_heuristic"].map(|name| {
            vk::LayerSettingEXT {
                value_count: 1,
                p_values: (&raw const on).cast(),
                ..vk::LayerSettingEXT::default()
                    .layer_name(VALIDATION)
                    .setting_name(name)
                    .ty(vk::LayerSettingTypeEXT::BOOL32)
            }
        });
        let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(&switches);
        // This one hears of the instance's own creation and destruction.
        let mut early_messenger = messenger_info();
        if validate {
            info = info.enabled_layer_names(&layers).enabled_extension_names(&extensions);
            info = info.push_next(&mut settings).push_next(&mut early_messenger);
        }

        // SAFETY: all that `info` points to outlives the call.
        let raw = match unsafe { entry.create_instance(&info, None) } {
            Ok(raw) => raw,
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => return Ok(None),
            Err(vk::Result::ERROR_LAYER_NOT_PRESENT) if validate => {
                return Err(VulkanError::NoValidationLayer);
            }
            Err(status) => return Err(VulkanError::during("start Vulkan")(status)),
        };
        let mut instance = Self { entry, raw, messenger: None };
        if validate {
            let utils = debug_utils::Instance::new(entry, &instance.raw);
            // SAFETY: the extension is enabled.
            let messenger = unsafe { utils.create_debug_utils_messenger(&messenger_info(), None) };
            instance.messenger = Some(messenger.map_err(VulkanError::during("validate Vulkan"))?);
        }
        Ok(Some(Arc::new(instance)))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every other child holds the instance, so none is left.
        unsafe {
            if let Some(messenger) = self.messenger {
                let utils = debug_utils::Instance::new(self.entry, &self.raw);
                utils.destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

fn messenger_info() -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
    use vk::{
        DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Type,
    };
    vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(Severity::WARNING | Severity::ERROR)
        .message_type(Type::VALIDATION | Type::PERFORMANCE)
        .pfn_user_callback(Some(abort_with_message))
}

/// The call that the layer objects to would be undefined behaviour, so it must not go on.
unsafe extern "system" fn abort_with_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a valid message.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    // Not `eprintln`, which a test would capture and lose.
    let _ = writeln!(io::stderr(), "error: Vulkan validation: {}", message.to_string_lossy());
    process::abort()
}
