//! A matrix engine that is as late as its contract allows, and holds the firmware to its
//! capabilities.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use forebay_firmware::matrix_engine::{
    EngineCapabilities, GemmDescriptor, GemmLayout, GemmTicket, HardwareFault, MatrixEngine,
    QUEUE_DEPTH, WeightTypes,
};
use forebay_shared::weight::WeightType;

use super::queue::{POISON, Queue};

/// The three kinds of engine that the seam is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// One small array that all cores share, which reads only SRAM.
    Array,
    /// Large tiles, and memory of its own for results and weights.
    Gpu { queues: u32 },
    /// Matrix instructions: a queue for each core, and done when `start` returns.
    Instructions,
}

/// What it has seen.
#[derive(Default)]
pub struct Seen {
    /// For each layout.
    pub gemms: [AtomicU32; 3],
    /// GEMMs that were queued behind another.
    pub queued: AtomicU32,
    /// GEMMs whose activations, and whose weights, it had already.
    pub known_activations: AtomicU32,
    pub known_weights: AtomicU32,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "the firmware reads it through a pointer")] [f32; 16]);

pub struct StrictEngine {
    /// A synchronous GEMM is `None` here.
    pub queue: Queue<Option<GemmDescriptor<'static>>>,
    pub seen: Seen,
    kind: Kind,
    capabilities: EngineCapabilities,
    /// The addresses that it can read.
    reach: Range<usize>,
    /// The addresses of each queue's buffers, which are never freed.
    results: Vec<[usize; QUEUE_DEPTH]>,
    activations: Mutex<HashMap<u64, Vec<u8>>>,
    /// By page and row.
    weights: Mutex<HashMap<(u32, usize), Vec<u8>>>,
}

impl StrictEngine {
    /// It takes `types`. `reached` is what the cores can read, and `sram` a part of that.
    pub fn new(kind: Kind, types: WeightTypes, sram: Range<usize>, reached: Range<usize>) -> Self {
        let floats = types.iter().filter(|ty| ty.is_float()).collect();
        let f32_only = types.iter().filter(|&ty| ty == WeightType::F32).collect();
        let mut it = EngineCapabilities::new("strict")
            .with_types(GemmLayout::Nt, types)
            .with_types(GemmLayout::Nn, floats)
            .with_types(GemmLayout::Tn, f32_only);
        match kind {
            Kind::Array => {
                (it.max_m, it.max_n, it.m_multiple, it.n_multiple) = (13, 20, 4, 8);
                (it.alignment, it.workspace_bytes, it.min_rows) = (32, 200, 2);
            }
            Kind::Gpu { queues } => {
                (it.max_m, it.max_n, it.queues, it.min_rows) = (128, 256, queues, 8);
                it.memory_bytes = 24 << 10;
            }
            Kind::Instructions => (it.queues, it.alignment, it.workspace_bytes) = (2, 4, 4096),
        }
        if kind != Kind::Array {
            it.flags |= EngineCapabilities::READS_HBM;
        }
        let buffer = |_| {
            let lines = vec![Line([0.0; 16]); (it.max_m * it.max_n / 16) as usize];
            lines.leak().as_mut_ptr().expose_provenance()
        };
        let own_queues = if let Kind::Gpu { queues } = kind { queues } else { 0 };
        Self {
            queue: Queue::default(),
            seen: Seen::default(),
            kind,
            capabilities: it,
            reach: if kind == Kind::Array { sram } else { reached },
            results: (0..own_queues).map(|_| std::array::from_fn(buffer)).collect(),
            activations: Mutex::default(),
            weights: Mutex::default(),
        }
    }

    fn check(&self, queue: usize, gemm: &GemmDescriptor<'_>) {
        let it = &self.capabilities;
        let shape = gemm.shape;
        assert!(queue < it.queues as usize);
        assert!(it.takes(gemm.layout, gemm.weight_type, shape.k as u32), "{gemm:?}");
        assert!(shape.m <= it.max_m as usize && shape.n <= it.max_n as usize, "{shape:?}");
        let scales = gemm.scales.first().map(std::ptr::from_ref);
        for start in [gemm.activations.as_ptr(), gemm.weights.as_ptr()].into_iter().chain(scales) {
            assert!(self.reach.contains(&start.addr()), "out of reach: {shape:?}");
            assert!(start.addr() % it.alignment as usize == 0, "unaligned: {shape:?}");
        }
        let workspace = gemm.workspace();
        assert!(workspace.len() >= it.workspace_bytes as usize);
        assert!(workspace.is_empty() || workspace.addr().get().is_multiple_of(64));
        let out = gemm.out().addr().get();
        assert!(self.results.get(queue).is_none_or(|own| own.contains(&out)));
    }

    /// Reads the operands, and compares them with those that have had their names before.
    fn run(&self, gemm: GemmDescriptor<'_>) {
        if let Some(id) = gemm.activations_id {
            let bytes = if gemm.weight_type.is_float() { 4 } else { 1 } * gemm.shape.k;
            let rows = (0..gemm.shape.m).flat_map(|row| &gemm.activations.row(row)[..bytes]);
            let rows: Vec<u8> = rows.copied().collect();
            if let Some(known) = self.activations.lock().unwrap().insert(id, rows.clone()) {
                assert!(known == rows, "other activations have had the id {id:#x}");
                self.seen.known_activations.fetch_add(1, Relaxed);
            }
        }
        if let Some(key) = gemm.pinned {
            assert!(key.row + gemm.shape.n <= key.page_rows);
            let mut weights = self.weights.lock().unwrap();
            for row in 0..gemm.shape.n {
                let bytes = gemm.weights.row(row);
                if let Some(known) = weights.insert((key.page, key.row + row), bytes.to_vec()) {
                    assert!(known == bytes, "other weights have had {key:?}");
                    self.seen.known_weights.fetch_add(1, Relaxed);
                }
            }
            let kept: usize = weights.values().map(Vec::len).sum();
            assert!(kept as u64 <= self.capabilities.memory_bytes);
        }
        gemm.compute_now();
    }
}

// SAFETY: it uses a descriptor's memory only until that leaves the queue, and the result buffers are
// leaked.
unsafe impl MatrixEngine for StrictEngine {
    fn capabilities(&self) -> EngineCapabilities {
        self.capabilities
    }

    unsafe fn start(
        &self,
        queue: usize,
        mut gemm: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault> {
        self.check(queue, &gemm);
        self.seen.gemms[gemm.layout as usize].fetch_add(1, Relaxed);
        let (out, workspace) = gemm.out_and_workspace();
        out.fill(f32::NAN);
        workspace.fill(POISON);
        // SAFETY: the caller keeps its memory borrowed for as long as it is in the queue.
        let mut gemm = Some(unsafe {
            std::mem::transmute::<GemmDescriptor<'_>, GemmDescriptor<'static>>(gemm)
        });
        if let Some(gemm) = gemm.take_if(|_| self.kind == Kind::Instructions) {
            self.run(gemm);
        }
        let (ticket, depth) = self.queue.start(queue, gemm);
        assert!(depth <= QUEUE_DEPTH, "queue {queue} has {depth} GEMMs in flight");
        self.seen.queued.fetch_add((depth > 1).into(), Relaxed);
        Ok(GemmTicket(ticket))
    }

    fn poll(&self, queue: usize, ticket: GemmTicket) -> Poll<Result<(), HardwareFault>> {
        self.queue.poll(queue, ticket.0, |gemm| gemm.into_iter().for_each(|gemm| self.run(gemm)))
    }

    fn reset(&self, queue: usize) {
        self.queue.abandon(queue, None);
    }

    fn result_buffers(&self, queue: usize) -> Option<[NonNull<[f32]>; QUEUE_DEPTH]> {
        let buffers = self.results.get(queue)?;
        let floats = (self.capabilities.max_m * self.capabilities.max_n) as usize;
        Some(buffers.map(|address| {
            let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap();
            NonNull::slice_from_raw_parts(start, floats)
        }))
    }

    fn unpin_all(&self) {
        assert!(self.queue.is_empty());
        self.weights.lock().unwrap().clear();
    }
}
