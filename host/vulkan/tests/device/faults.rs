//! Too little memory, a lost device, and settings that no device meets.

use forebay_firmware::matrix_engine::{HardwareFault, MatrixEngine};
use forebay_shared::weight::WeightType::{F32, Q8_0};
use forebay_vulkan::{ShaderPath, VulkanEngine, VulkanError, devices};

use crate::case::{Case, open, settings};

#[test]
#[ignore = "needs a Vulkan device"]
fn a_cap_beyond_the_devices_memory_and_a_missing_device_are_refused() {
    let devices = devices().unwrap();
    let mut settings = settings(ShaderPath::IntegerDot);
    settings.pinned_bytes = 1 << 50;
    let error = VulkanEngine::open(&settings).err().unwrap().to_string();
    assert!(error.contains(&devices[0].name) && error.contains("not 1073741824 MiB"), "{error}");

    settings.device = devices.len();
    let error = VulkanEngine::open(&settings).err().unwrap();
    assert!(matches!(error, VulkanError::NoSuchDevice { .. }), "{error}");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_page_past_the_cap_runs_out_of_memory_and_the_engine_goes_on() {
    let mut settings = settings(ShaderPath::IntegerDot);
    settings.pinned_bytes = 2 * 3 * 34;
    let engine = open(&settings);
    let mut case = Case::new(Q8_0, 2, 3, 32);
    for page in 0..2 {
        case.page = Some(page);
        case.check(&engine).unwrap();
    }
    case.page = Some(2);
    assert_eq!(case.start(&engine, 0, 0, 0..3).wait(), Err(HardwareFault::OutOfMemory));
    engine.reset(0);
    engine.unpin_all();
    case.check(&engine).unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_lost_device_fails_every_later_gemm() {
    let mut settings = settings(ShaderPath::IntegerDot);
    settings.lose_device_after = Some(1);
    let engine = open(&settings);
    let case = Case::new(F32, 2, 3, 32);
    case.check(&engine).unwrap();
    for _ in 0..2 {
        assert_eq!(case.start(&engine, 0, 0, 0..3).wait(), Err(HardwareFault::DeviceLost));
        engine.reset(0);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_reset_leaves_nothing_in_flight() {
    let engine = open(&settings(ShaderPath::IntegerDot));
    let abandoned = Case::new(Q8_0, 130, 130, 512);
    abandoned.start(&engine, 0, 0, 0..130);
    abandoned.start(&engine, 0, 1, 0..130);
    engine.reset(0);
    drop(abandoned);
    // A GEMM that still ran would write past this smaller result.
    Case::new(Q8_0, 2, 3, 32).check(&engine).unwrap();
}
