//! The validation layer does object to a race, so its silence in every other test means something.

use std::process::Command;
use std::{array, env, thread};

use forebay_shared::weight::WeightType;

use super::*;
use crate::pipelines::{self, Arguments, Fma};
use crate::{Settings, info};

/// Submits two uploads to the same bytes, with no barrier between them.
fn race() {
    let settings = Settings::default().with_environment().unwrap();
    let device = Device::new(info::adapters(&settings).unwrap().remove(0)).unwrap();
    let layout = Layout::new(&device).unwrap();
    let pipeline = pipelines::compile(&layout, WeightType::F32, None, Fma::Native).unwrap();
    let staging = MappedBuffer::new(&device, 4).unwrap();
    let buffers: [_; BINDINGS] = array::from_fn(|_| Buffer::on_device(&device, 4).unwrap());
    let arguments =
        Arguments { m: 1, n: 1, k: 1, first_weight_byte: 0, first_result: 0, result_stride: 1 };
    let work = Work {
        uploads: &[(); 2].map(|()| Transfer { from: staging.span(), to: buffers[1].span() }),
        uploads_wait: false,
        dispatch: Dispatch {
            pipeline: &pipeline,
            bindings: buffers.each_ref().map(Buffer::span),
            constants: bytemuck::bytes_of(&arguments),
            workgroups: [1, 1],
        },
        dispatch_waits: false,
    };
    let mut stream = Stream::new(&layout, 2).unwrap();
    // SAFETY: the stream is dropped first. The race is stopped before it reaches the device.
    unsafe { stream.submit(0, &work) }.unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn vulkan_validation_aborts_uploads_that_race() {
    const IS_CHILD: &str = "FOREBAY_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return race();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--ignored", "--exact", thread::current().name().unwrap()]);
    let output = child.env(IS_CHILD, "1").env("FOREBAY_VULKAN_VALIDATE", "1").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("WRITE_AFTER_WRITE"), "{message}");
}
