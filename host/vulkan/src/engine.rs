//! The engine as the cores see it: tickets for GEMMs that the submission thread has been given.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::task::Poll;
use std::time::Duration;
use std::{array, mem, thread};

use ash::prelude::VkResult;
use ash::vk;
use forebay_firmware::kernels::Shape;
use forebay_firmware::matrix_engine::{
    EngineCapabilities, GemmDescriptor, GemmTicket, HardwareFault, MatrixEngine, QUEUE_DEPTH,
};

use crate::api::{Device, MappedBuffer, Timeline};
use crate::error::fault;
use crate::info::{self, MAX_K, MAX_M, MAX_N, RESULT_BYTES};
use crate::submitter::Submitter;
use crate::{DeviceInfo, Settings, ShaderPath, VulkanError};

/// How long `poll` waits for the thread, and then for the device.
const POLL_TIMEOUT: Duration = Duration::from_millis(2);

/// The status of a GEMM that is not as the trait says, or of a panic in the thread.
const MISUSE: vk::Result = vk::Result::ERROR_UNKNOWN;

enum Request {
    Gemm { ticket: u32, gemm: GemmDescriptor<'static> },
    UnpinAll,
    Stop,
}

// SAFETY: a descriptor stands for shared borrows of bytes and exclusive ones of floats and bytes.
unsafe impl Send for Request {}

struct InFlight {
    queue: usize,
    /// The step that ends it, once the thread has finished with its operands.
    step: Option<VkResult<u64>>,
}

/// What the cores and the thread share.
#[derive(Default)]
struct Progress {
    tickets: Mutex<HashMap<u32, InFlight>>,
    submitted: Condvar,
    uploaded_bytes: AtomicU64,
}

impl Progress {
    fn tickets(&self) -> MutexGuard<'_, HashMap<u32, InFlight>> {
        self.tickets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A Vulkan device as a matrix engine.
pub struct VulkanEngine {
    info: DeviceInfo,
    capabilities: EngineCapabilities,
    device: Arc<Device>,
    timeline: Arc<Timeline>,
    results: Arc<[MappedBuffer]>,
    progress: Arc<Progress>,
    next_ticket: AtomicU32,
    requests: mpsc::Sender<Request>,
    thread: Option<thread::JoinHandle<()>>,
}

impl VulkanEngine {
    /// Opens a device and allocates its buffers. Pipelines and pinned weights come at their first use.
    pub fn open(settings: &Settings) -> Result<Self, VulkanError> {
        let settings = settings.with_environment()?;
        let adapters = info::adapters(&settings)?;
        let index = settings.device;
        let mut adapter = match (adapters.len(), adapters.into_iter().nth(index)) {
            (_, Some(adapter)) => adapter,
            (0, None) => return Err(VulkanError::NoDevice),
            (count, None) => return Err(VulkanError::NoSuchDevice { index, count }),
        };
        let info = DeviceInfo::new(index, &adapter, &settings);
        if settings.shader_path.is_some_and(|path| path != info.shader_path) {
            return Err(VulkanError::NoCooperativeMatrices(info.name));
        }
        let room = info.capabilities.memory_bytes;
        if settings.pinned_bytes > room {
            let asked = settings.pinned_bytes;
            return Err(VulkanError::TooLittleMemory { device: info.name, asked, room });
        }

        adapter.matrix_shape.take_if(|_| info.shader_path != ShaderPath::CooperativeMatrix);
        let shape = adapter.matrix_shape;
        let device = Device::new(adapter).map_err(VulkanError::during("open the Vulkan device"))?;
        let allocating = VulkanError::during("allocate the Vulkan device's buffers");
        let results = (0..settings.queue_count() as usize * QUEUE_DEPTH)
            .map(|_| MappedBuffer::new(&device, RESULT_BYTES))
            .collect::<VkResult<Arc<[_]>>>()
            .map_err(&allocating)?;
        let submitter =
            Submitter::new(&device, shape, Arc::clone(&results), &settings).map_err(&allocating)?;
        let timeline = Arc::clone(submitter.ring.timeline());

        let progress = Arc::<Progress>::default();
        let (requests, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("vulkan".into()).spawn({
            let progress = Arc::clone(&progress);
            let device = Arc::clone(&device);
            move || serve(submitter, &inbox, &progress, &device)
        });
        Ok(Self {
            capabilities: info.capabilities_with(&settings),
            info,
            device,
            timeline,
            results,
            progress,
            next_ticket: AtomicU32::new(0),
            requests,
            thread: Some(thread.map_err(VulkanError::Thread)?),
        })
    }

    /// The device, with the shader path in use.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The bytes of weights and activations that have gone to the device.
    pub fn uploaded_bytes(&self) -> u64 {
        self.progress.uploaded_bytes.load(Ordering::Relaxed)
    }
}

/// The submission thread.
fn serve(
    mut submitter: Submitter,
    inbox: &mpsc::Receiver<Request>,
    progress: &Progress,
    device: &Device,
) {
    loop {
        let (ticket, gemm) = match inbox.recv() {
            Ok(Request::Gemm { ticket, gemm }) => (ticket, gemm),
            Ok(Request::UnpinAll) => {
                submitter.ring.unpin_all();
                continue;
            }
            Ok(Request::Stop) | Err(_) => return,
        };
        // SAFETY: the result stays borrowed until `poll` or `reset` has seen the step end.
        let submit = AssertUnwindSafe(|| unsafe { submitter.submit(gemm) });
        // A core must get an answer even so, or its `reset` would never return.
        let step = panic::catch_unwind(submit).unwrap_or_else(|_| {
            device.wait_idle();
            Err(MISUSE)
        });
        progress.uploaded_bytes.fetch_add(submitter.ring.take_uploaded_bytes(), Ordering::Relaxed);
        if let Some(in_flight) = progress.tickets().get_mut(&ticket) {
            in_flight.step = Some(step);
        }
        progress.submitted.notify_all();
    }
}

// SAFETY: the thread reads only the operands' rows, and has finished when it reports a step. The
// device writes only the result, and `poll` and `reset` wait for it. Each queue has its own buffers.
unsafe impl MatrixEngine for VulkanEngine {
    fn capabilities(&self) -> EngineCapabilities {
        self.capabilities
    }

    unsafe fn start(
        &self,
        queue: usize,
        gemm: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault> {
        let Shape { m, n, k } = gemm.shape;
        let fits = m <= MAX_M && n <= MAX_N && k <= MAX_K;
        if !fits || !self.capabilities.types(gemm.layout).contains(gemm.weight_type) {
            return Err(fault(MISUSE));
        }
        // SAFETY: the caller keeps the memory borrowed for as long as the thread uses it.
        let gemm = unsafe { mem::transmute::<GemmDescriptor<'_>, GemmDescriptor<'static>>(gemm) };
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        self.progress.tickets().insert(ticket, InFlight { queue, step: None });
        if self.requests.send(Request::Gemm { ticket, gemm }).is_err() {
            self.progress.tickets().remove(&ticket);
            return Err(HardwareFault::DeviceLost);
        }
        Ok(GemmTicket(ticket))
    }

    fn poll(&self, _: usize, GemmTicket(ticket): GemmTicket) -> Poll<Result<(), HardwareFault>> {
        let step_of = |tickets: &HashMap<u32, InFlight>| {
            tickets.get(&ticket).map_or(Some(Err(MISUSE)), |in_flight| in_flight.step)
        };
        let (tickets, _) = (self.progress.submitted)
            .wait_timeout_while(self.progress.tickets(), POLL_TIMEOUT, |it| step_of(it).is_none())
            .unwrap_or_else(PoisonError::into_inner);
        let Some(step) = step_of(&tickets) else { return Poll::Pending };
        drop(tickets);
        let wait =
            |step| self.timeline.wait(step, POLL_TIMEOUT).inspect_err(|_| self.device.wait_idle());
        let ended = step.and_then(wait);
        if ended == Ok(false) {
            return Poll::Pending;
        }
        self.progress.tickets().remove(&ticket);
        Poll::Ready(ended.map(drop).map_err(fault))
    }

    /// Vulkan cannot cancel work. It ends, or the system resets the GPU and the device is lost.
    fn reset(&self, queue: usize) {
        let is_with_the_thread = |it: &InFlight| it.queue == queue && it.step.is_none();
        let mut tickets = (self.progress.submitted)
            .wait_while(self.progress.tickets(), |it| it.values().any(is_with_the_thread))
            .unwrap_or_else(PoisonError::into_inner);
        tickets.retain(|_, in_flight| in_flight.queue != queue);
        drop(tickets);
        self.device.wait_idle();
    }

    fn result_buffers(&self, queue: usize) -> Option<[NonNull<[f32]>; QUEUE_DEPTH]> {
        let buffers = self.results.chunks_exact(QUEUE_DEPTH).nth(queue)?;
        Some(array::from_fn(|index| buffers[index].floats()))
    }

    fn unpin_all(&self) {
        // Without the thread there is nothing to drop.
        let _ = self.requests.send(Request::UnpinAll);
    }
}

impl Drop for VulkanEngine {
    fn drop(&mut self) {
        let _ = self.requests.send(Request::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
