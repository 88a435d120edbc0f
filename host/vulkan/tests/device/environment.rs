//! What environment variables do. Each test runs itself again, in a child process that has them.

use std::env;
use std::process::Command;
use std::thread;

use forebay_shared::weight::WeightType;
use forebay_vulkan::{Settings, ShaderPath, VulkanEngine, VulkanError, devices};

use crate::case::{Case, open};

const IS_CHILD: &str = "FOREBAY_TEST_CHILD";

/// Runs `body` in a child. The parent gets what the child printed, as an error if it failed.
fn in_child(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Result<String, String>> {
    if env::var_os(IS_CHILD).is_some() {
        body();
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = child.env(IS_CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Some(if text.contains("ok. 1 passed") { Ok(text) } else { Err(text) })
}

fn passes_in_child(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(Err(output)) = in_child(variables, body) {
        panic!("{output}");
    }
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

/// So the layer's silence in every other test means something.
#[test]
#[ignore = "needs a Vulkan device"]
fn validation_aborts_two_gemms_that_race_for_one_result() {
    let outcome = in_child(&[("FOREBAY_VULKAN_VALIDATE", "1")], || {
        // With named operands the second uploads nothing, which on one queue would order them.
        let mut case = Case::new(WeightType::F32, 2, 3, 32);
        case.activations_id = Some(0);
        case.page = Some(0);
        let mut settings = Settings::default();
        settings.pinned_bytes = 1 << 20;
        let engine = open(&settings);
        case.start(&engine, 0, 0, 0..3);
        case.start(&engine, 0, 0, 0..3);
    });
    if let Some(outcome) = outcome {
        let output = outcome.unwrap_err();
        assert!(
            output.contains("Vulkan validation") && output.contains("WRITE_AFTER_WRITE"),
            "{output}"
        );
    }
}
