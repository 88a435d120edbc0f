//! What environment variables do. Each test runs itself again, in a child process that has them.

use std::env;
use std::process::Command;
use std::thread;

use forebay_vulkan::{Settings, ShaderPath, VulkanEngine, VulkanError, devices};

use crate::case::open;

const IS_CHILD: &str = "FOREBAY_TEST_CHILD";

fn passes_in_child(variables: &[(&str, &str)], body: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        return body();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = child.env(IS_CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(text.contains("ok. 1 passed"), "{text}");
}

#[test]
fn a_machine_without_a_driver_has_no_devices() {
    passes_in_child(
        &[("VK_DRIVER_FILES", "/nonexistent"), ("FOREBAY_VULKAN_VALIDATE", "0")],
        || {
            assert!(devices().unwrap().is_empty());
            assert!(matches!(VulkanEngine::open(&Settings::default()), Err(VulkanError::NoDevice)));
        },
    );
}

#[test]
fn an_unknown_shader_path_is_refused() {
    passes_in_child(&[("FOREBAY_VULKAN_SHADERS", "fast")], || {
        let error = devices().unwrap_err().to_string();
        assert_eq!(error, "FOREBAY_VULKAN_SHADERS is `fast`, but must be `cooperative` or `dot`");
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_variable_forces_the_shader_path() {
    passes_in_child(&[("FOREBAY_VULKAN_SHADERS", "dot")], || {
        assert_eq!(devices().unwrap()[0].shader_path, ShaderPath::IntegerDot);
        assert_eq!(open(&Settings::default()).info().shader_path, ShaderPath::IntegerDot);
    });
}
