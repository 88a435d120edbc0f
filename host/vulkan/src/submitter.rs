//! The submission thread's state: it finds each GEMM's pipeline and result buffer, and feeds the ring.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ash::prelude::VkResult;
use forebay_firmware::matrix_engine::GemmDescriptor;
use forebay_shared::weight::WeightType;

use crate::Settings;
use crate::api::{Device, Layout, MappedBuffer, MatrixShape, Pipeline};
use crate::error::WRONG_RESULTS;
use crate::info::RESULT_BYTES;
use crate::pipelines::{self, Fma};
use crate::probe::Probe;
use crate::ring::Ring;

pub struct Submitter {
    /// First, so that dropping it waits for the device before a pipeline or a result buffer goes.
    pub ring: Ring,
    device: Arc<Device>,
    layout: Arc<Layout>,
    shape: Option<MatrixShape>,
    /// What the next pipeline tries first.
    fma: Fma,
    pipelines: HashMap<WeightType, Arc<Pipeline>>,
    results: Arc<[MappedBuffer]>,
    /// For a result that goes elsewhere than to `results`.
    bounce: MappedBuffer,
}

impl Submitter {
    pub fn new(
        device: &Arc<Device>,
        shape: Option<MatrixShape>,
        results: Arc<[MappedBuffer]>,
        settings: &Settings,
    ) -> VkResult<Self> {
        let layout = Layout::new(device)?;
        Ok(Self {
            ring: Ring::new(device, &layout, settings)?,
            device: Arc::clone(device),
            layout,
            shape,
            fma: if settings.emulate_fma { Fma::Emulated } else { Fma::Native },
            pipelines: HashMap::new(),
            results,
            bounce: MappedBuffer::new(device, RESULT_BYTES)?,
        })
    }

    /// Submits a GEMM, and returns the step that ends it. After an error, nothing is in flight.
    ///
    /// # Safety
    /// Nothing else uses its result until that step has ended.
    pub unsafe fn submit(&mut self, gemm: GemmDescriptor) -> VkResult<u64> {
        let out = self.results.iter().find_map(|buffer| buffer.find(gemm.out()));
        let pipeline = self.pipeline(gemm.weight_type)?;
        let Some(out) = out else { return self.run_bounced(gemm, &pipeline) };
        // SAFETY: the pipeline and the buffer outlive the ring, and the caller vouches for the rest.
        unsafe { self.ring.submit(&gemm, &pipeline, out) }.inspect_err(|_| self.device.wait_idle())
    }

    /// Runs a GEMM to its end, and copies its result out.
    fn run_bounced(&mut self, mut gemm: GemmDescriptor, pipeline: &Pipeline) -> VkResult<u64> {
        let bytes = gemm.out().len() * size_of::<f32>();
        // SAFETY: both are borrowed until the step has ended, or the device is idle.
        let submitted =
            unsafe { self.ring.submit(&gemm, pipeline, self.bounce.span().part(0..bytes)) };
        let ended = submitted.and_then(|step| {
            while !self.ring.timeline().wait(step, Duration::MAX)? {}
            Ok(step)
        });
        let step = ended.inspect_err(|_| self.device.wait_idle())?;
        let (out, _) = gemm.out_and_workspace();
        bytemuck::cast_slice_mut(out).copy_from_slice(&self.bounce.bytes()[..bytes]);
        Ok(step)
    }

    /// The pipeline of a weight type, which is compiled and tried at its first use.
    fn pipeline(&mut self, ty: WeightType) -> VkResult<Arc<Pipeline>> {
        while !self.pipelines.contains_key(&ty) {
            let pipeline = pipelines::compile(&self.layout, ty, self.shape, self.fma)?;
            if !pipelines::is_quantized(ty) || self.gives_the_cores_bits(ty, &pipeline)? {
                self.pipelines.insert(ty, Arc::new(pipeline));
            } else if self.fma == Fma::Native {
                self.fma = Fma::Emulated;
            } else {
                return Err(WRONG_RESULTS);
            }
        }
        Ok(Arc::clone(&self.pipelines[&ty]))
    }

    fn gives_the_cores_bits(&mut self, ty: WeightType, pipeline: &Pipeline) -> VkResult<bool> {
        let probe = Probe::new(ty);
        let mut results = [0.0; Probe::RESULTS];
        self.run_bounced(probe.gemm(&mut results), pipeline)?;
        Ok(probe.accepts(&results))
    }
}
