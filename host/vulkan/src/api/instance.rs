//! The loader and the instance, with the validation layer if it is asked for.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::{io, process};

use ash::ext::{debug_utils, layer_settings};
use ash::{Entry, khr, vk};

use crate::VulkanError;

const VALIDATION: &CStr = c"VK_LAYER_KHRONOS_validation";

/// Where the Vulkan SDK and Homebrew put the loader on macOS, whose `dlopen` may look in neither place.
const MACOS_LOADERS: [&str; 2] =
    ["/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib"];

pub struct Instance {
    pub(super) entry: &'static Entry,
    pub(super) raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
}

impl Instance {
    /// `None` if the machine has no loader or no driver.
    pub fn new(validate: bool) -> Result<Option<Arc<Self>>, VulkanError> {
        static LOADER: OnceLock<Option<Entry>> = OnceLock::new();
        let Some(entry) = LOADER.get_or_init(load) else { return Ok(None) };
        let application =
            vk::ApplicationInfo::default().engine_name(c"Forebay").api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);

        let layers = [VALIDATION.as_ptr()];
        let mut extensions = Vec::new();
        if hides_portable_drivers(entry) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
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
            extensions.extend([debug_utils::NAME.as_ptr(), layer_settings::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers);
            info = info.push_next(&mut settings).push_next(&mut early_messenger);
        }
        info = info.enabled_extension_names(&extensions);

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

fn load() -> Option<Entry> {
    let mut elsewhere = MACOS_LOADERS.into_iter().filter(|_| cfg!(target_os = "macos"));
    // SAFETY: this is the system's Vulkan loader, and it is never unloaded.
    unsafe { Entry::load().ok().or_else(|| elsewhere.find_map(|path| Entry::load_from(path).ok())) }
}

/// Whether the loader lists MoltenVK, which has only a subset of Vulkan, only if it is asked to.
fn hides_portable_drivers(entry: &Entry) -> bool {
    // SAFETY: this only asks the loader.
    let extensions = || unsafe { entry.enumerate_instance_extension_properties(None) };
    let is_it = |extension: &vk::ExtensionProperties| {
        extension.extension_name_as_c_str() == Ok(khr::portability_enumeration::NAME)
    };
    cfg!(target_os = "macos") && extensions().is_ok_and(|all| all.iter().any(is_it))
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
