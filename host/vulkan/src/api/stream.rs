//! Submission: each step is an upload on the transfer queue, then a dispatch on the compute queue.

use std::sync::Arc;
use std::time::Duration;

use ash::prelude::VkResult;
use ash::vk;

use super::{BINDINGS, Device, Layout, Pipeline, Span};

/// A timeline semaphore, which counts steps.
pub struct Timeline {
    device: Arc<Device>,
    raw: vk::Semaphore,
}

impl Timeline {
    fn new(device: &Arc<Device>) -> VkResult<Self> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the feature is enabled.
        let raw = unsafe { device.raw.create_semaphore(&info, None) }?;
        Ok(Self { device: Arc::clone(device), raw })
    }

    /// Whether `step` has ended, after waiting for it at most this long.
    pub fn wait(&self, step: u64, timeout: Duration) -> VkResult<bool> {
        let semaphores = [self.raw];
        let steps = [step];
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&steps);
        let nanoseconds = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        // SAFETY: the semaphore is this device's, and any thread may wait.
        match unsafe { self.device.raw.wait_semaphores(&info, nanoseconds) } {
            Err(vk::Result::TIMEOUT) => Ok(false),
            ended => ended.map(|()| true),
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: its stream has waited for the device.
        unsafe { self.device.raw.destroy_semaphore(self.raw, None) };
    }
}

/// A copy between spans of one length.
pub struct Transfer {
    pub from: Span,
    pub to: Span,
}

pub struct Dispatch<'a> {
    pub pipeline: &'a Pipeline,
    pub bindings: [Span; BINDINGS],
    pub constants: &'a [u8],
    pub workgroups: [u32; 2],
}

/// One step.
pub struct Work<'a> {
    pub uploads: &'a [Transfer],
    /// Whether the uploads wait for the last step's dispatch.
    pub uploads_wait: bool,
    pub dispatch: Dispatch<'a>,
    /// Whether the dispatch does. It always waits for the uploads so far.
    pub dispatch_waits: bool,
}

/// A queue, with a command buffer for each step in flight.
struct Lane {
    queue: vk::Queue,
    pool: vk::CommandPool,
    commands: Vec<vk::CommandBuffer>,
    timeline: Arc<Timeline>,
    /// The value that its last submission signals.
    submitted: u64,
}

impl Lane {
    fn new(device: &Arc<Device>, family: u32, depth: u32) -> VkResult<Self> {
        let timeline = Arc::new(Timeline::new(device)?);
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family);
        // SAFETY: the device has a queue of this family.
        unsafe {
            let queue = device.raw.get_device_queue(family, 0);
            let pool = device.raw.create_command_pool(&info, None)?;
            let mut lane = Self { queue, pool, commands: Vec::new(), timeline, submitted: 0 };
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(pool)
                .command_buffer_count(depth);
            lane.commands = device.raw.allocate_command_buffers(&info)?;
            Ok(lane)
        }
    }

    /// The semaphore and the value that say that all its submissions have ended.
    fn end(&self) -> (vk::Semaphore, u64) {
        (self.timeline.raw, self.submitted)
    }

    /// # Safety
    /// The slot's last submission has ended, and `record` records valid commands.
    unsafe fn submit(
        &mut self,
        slot: usize,
        waits: &[(vk::Semaphore, u64)],
        record: impl FnOnce(&ash::Device, vk::CommandBuffer),
    ) -> VkResult<()> {
        let device = &self.timeline.device;
        let commands = [self.commands[slot]];
        let (semaphores, values): (Vec<_>, Vec<_>) = waits.iter().copied().unzip();
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()];
        let signalled = [self.timeline.raw];
        let next = [self.submitted + 1];
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&next);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&commands)
            .signal_semaphores(&signalled)
            .push_next(&mut timeline);
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the command buffer is idle, and the lock gives this thread the queue.
        unsafe {
            device.raw.begin_command_buffer(commands[0], &once)?;
            record(&device.raw, commands[0]);
            device.raw.end_command_buffer(commands[0])?;
            let _queues = device.queue_lock.lock();
            device.raw.queue_submit(self.queue, &[info], vk::Fence::null())?;
        }
        self.submitted += 1;
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // SAFETY: its stream has waited for the device.
        unsafe { self.timeline.device.raw.destroy_command_pool(self.pool, None) };
    }
}

/// Steps, numbered from 1, of which a few are in flight. Dropping it waits for them.
pub struct Stream {
    layout: Arc<Layout>,
    transfer: Lane,
    compute: Lane,
    pool: vk::DescriptorPool,
    sets: Vec<vk::DescriptorSet>,
}

impl Stream {
    pub fn new(layout: &Arc<Layout>, depth: usize) -> VkResult<Self> {
        let device = &layout.device;
        let transfer = Lane::new(device, device.adapter.transfer_family, depth as u32)?;
        let compute = Lane::new(device, device.adapter.compute_family, depth as u32)?;
        let sizes = [vk::DescriptorPoolSize::default()
            .ty(vk::DescriptorType::STORAGE_BUFFER)
            .descriptor_count((depth * BINDINGS) as u32)];
        let info =
            vk::DescriptorPoolCreateInfo::default().max_sets(depth as u32).pool_sizes(&sizes);
        // SAFETY: `info` is complete.
        let pool = unsafe { device.raw.create_descriptor_pool(&info, None) }?;
        let mut stream =
            Self { layout: Arc::clone(layout), transfer, compute, pool, sets: Vec::new() };
        let layouts = vec![layout.set; depth];
        let info =
            vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        // SAFETY: the pool has room for these.
        stream.sets = unsafe { device.raw.allocate_descriptor_sets(&info) }?;
        Ok(stream)
    }

    /// Counts the steps whose results the host can read.
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.compute.timeline
    }

    /// The number of the last step.
    pub fn submitted(&self) -> u64 {
        self.compute.submitted
    }

    /// Waits until the next step has a slot, whose last step has ended, and returns its index.
    pub fn next_slot(&self) -> VkResult<usize> {
        let depth = self.sets.len() as u64;
        let last_in_slot = (self.submitted() + 1).saturating_sub(depth);
        while !self.timeline().wait(last_in_slot, Duration::MAX)? {}
        Ok((self.submitted() % depth) as usize)
    }

    /// Submits a step. After an error, nothing is in flight.
    ///
    /// # Safety
    /// `slot` is from `next_slot`. The shader stays inside its bindings. Until the step has ended, its
    /// buffers and its pipeline live, and neither the host nor another step races with it.
    pub unsafe fn submit(&mut self, slot: usize, work: &Work) -> VkResult<()> {
        // SAFETY: as the caller promises.
        let result = unsafe { self.upload(slot, work).and_then(|()| self.dispatch(slot, work)) };
        result.inspect_err(|_| self.layout.device.wait_idle())
    }

    /// # Safety
    /// As `submit`.
    unsafe fn upload(&mut self, slot: usize, work: &Work) -> VkResult<()> {
        if work.uploads.is_empty() {
            return Ok(());
        }
        let waits = work.uploads_wait.then(|| self.compute.end());
        // SAFETY: the slot's last upload ended before its dispatch, and spans lie in their buffers.
        unsafe {
            self.transfer.submit(slot, waits.as_slice(), |device, commands| {
                for Transfer { from, to } in work.uploads {
                    let region = vk::BufferCopy {
                        src_offset: from.start as u64,
                        dst_offset: to.start as u64,
                        size: from.len.min(to.len) as u64,
                    };
                    device.cmd_copy_buffer(commands, from.buffer, to.buffer, &[region]);
                }
            })
        }
    }

    /// # Safety
    /// As `submit`.
    unsafe fn dispatch(&mut self, slot: usize, work: &Work) -> VkResult<()> {
        const COMPUTE: vk::PipelineBindPoint = vk::PipelineBindPoint::COMPUTE;
        let Dispatch { pipeline, bindings, constants, workgroups: [x, y] } = work.dispatch;
        let layout = self.layout.raw;
        let set = self.sets[slot];
        let buffers = bindings.map(|span| vk::DescriptorBufferInfo {
            buffer: span.buffer,
            offset: span.start as u64,
            range: span.len as u64,
        });
        // A write runs on through consecutive bindings of one type.
        let write = vk::WriteDescriptorSet::default()
            .dst_set(set)
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .buffer_info(&buffers);
        let to_host = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ);
        let waits = [self.transfer.end(), self.compute.end()];
        let waits = &waits[..1 + usize::from(work.dispatch_waits)];
        // SAFETY: the slot's set and command buffer are idle, and the caller vouches for the shader.
        unsafe {
            self.compute.submit(slot, waits, |device, commands| {
                device.update_descriptor_sets(&[write], &[]);
                device.cmd_bind_pipeline(commands, COMPUTE, pipeline.raw);
                device.cmd_bind_descriptor_sets(commands, COMPUTE, layout, 0, &[set], &[]);
                device.cmd_push_constants(
                    commands,
                    layout,
                    vk::ShaderStageFlags::COMPUTE,
                    0,
                    constants,
                );
                device.cmd_dispatch(commands, x, y, 1);
                device.cmd_pipeline_barrier(
                    commands,
                    vk::PipelineStageFlags::COMPUTE_SHADER,
                    vk::PipelineStageFlags::HOST,
                    vk::DependencyFlags::empty(),
                    &[to_host],
                    &[],
                    &[],
                );
            })
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.layout.device.wait_idle();
        // SAFETY: the device is idle.
        unsafe { self.layout.device.raw.destroy_descriptor_pool(self.pool, None) };
    }
}
