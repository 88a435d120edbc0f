//! Random GEMMs, what the firmware's scalar kernels make of them, and a core that drives an engine.

use std::ops::Range;
use std::task::Poll;

use fastrand::Rng;
use forebay_firmware::kernels::{Kernels, Shape, WeightTile};
use forebay_firmware::matrix_engine::{
    GemmDescriptor, GemmLayout, GemmTicket, HardwareFault, MatrixEngine, Operand, RUN, WeightKey,
    WeightRun,
};
use forebay_shared::weight::{ActivationFormat, WeightType};
use forebay_vulkan::{Settings, ShaderPath, VulkanEngine};

pub const PATHS: [ShaderPath; 2] = [ShaderPath::CooperativeMatrix, ShaderPath::IntegerDot];

pub fn settings(path: ShaderPath) -> Settings {
    let mut settings = Settings::default();
    settings.shader_path = Some(path);
    settings.validate = true;
    settings
}

pub fn open(settings: &Settings) -> VulkanEngine {
    VulkanEngine::open(settings).unwrap_or_else(|error| panic!("{error}"))
}

pub fn is_quantized(ty: WeightType) -> bool {
    ty.activation_format() == ActivationFormat::Block32
}

pub struct Case {
    pub ty: WeightType,
    pub shape: Shape,
    /// Packed rows, with a gap after each.
    activations: Vec<u32>,
    /// After one byte, so that they are not aligned.
    weights: Vec<u8>,
    pub scales: Vec<u8>,
    pub activations_id: Option<u64>,
    /// The page that the weights are, if they are pinned.
    pub page: Option<u32>,
}

impl Case {
    pub fn new(ty: WeightType, m: usize, n: usize, k: usize) -> Self {
        let mut rng = Rng::with_seed((ty as usize + 31 * m + 977 * n + k) as u64);
        let blocks = n * k / ty.block_weights();
        let mut weights = vec![0];
        // Drawing a block is slow, so large operands repeat a prime number of them.
        let drawn: Vec<_> = (0..blocks.min(4099)).map(|_| block(ty, &mut rng)).collect();
        drawn.iter().cycle().take(blocks).for_each(|block| weights.extend_from_slice(block));
        let scales = match ty {
            WeightType::Mxfp4Split => (0..blocks).map(|_| rng.u8(118..130)).collect(),
            WeightType::Fp8 => (0..k / 128).flat_map(|_| rng.f32().to_le_bytes()).collect(),
            WeightType::Fp8Bf16 => (0..k / 128).flat_map(|_| [rng.u8(..), 0x3e]).collect(),
            _ => Vec::new(),
        };
        let shape = Shape { m, n, k };
        let activations = Vec::new();
        let mut case =
            Self { ty, shape, activations, weights, scales, activations_id: None, page: None };
        case.set_activations(|_, _| 2.0 * rng.f32() - 1.0);
        case
    }

    /// Packs the value at each row and column.
    pub fn set_activations(&mut self, mut value: impl FnMut(usize, usize) -> f32) {
        let Shape { m, k, .. } = self.shape;
        let stride = self.stride();
        let packing = Kernels::SCALAR.packing(self.ty.activation_format(), k, 1, 0);
        self.activations = vec![u32::MAX; m * stride / 4];
        let rows = bytemuck::cast_slice_mut(&mut self.activations).chunks_exact_mut(stride);
        for (index, packed) in rows.enumerate() {
            let row: Vec<_> = (0..k).map(|column| value(index, column)).collect();
            Kernels::SCALAR.pack(packing, &row, packed);
        }
    }

    pub fn weights(&mut self) -> &mut [u8] {
        &mut self.weights[1..]
    }

    fn stride(&self) -> usize {
        self.ty.activation_format().packed_row_bytes(self.shape.k) + 64
    }

    fn tile(&self, rows: Range<usize>) -> WeightTile<'_> {
        let ty = self.ty;
        let columns = self.shape.k;
        let data = &self.weights[1..][rows.start * ty.row_bytes(columns)..];
        let first_scale =
            if is_quantized(ty) { rows.start * ty.row_scale_bytes(columns) } else { 0 };
        WeightTile { ty, rows: rows.len(), columns, data, scales: &self.scales[first_scale..] }
    }

    /// The GEMM with some rows of the weights.
    pub fn gemm<'a>(&'a self, rows: Range<usize>, out: &'a mut [f32]) -> GemmDescriptor<'a> {
        let Shape { m, n, k } = self.shape;
        let tile = self.tile(rows.clone());
        let packed_bytes = if is_quantized(self.ty) { 2 * k } else { 4 * k };
        let packed = bytemuck::cast_slice(&self.activations);
        let activations = Operand::new(packed, m, packed_bytes, self.stride());
        let row_bytes = self.ty.row_bytes(k);
        let weights = Operand::new(tile.data, tile.rows, row_bytes, row_bytes);
        let shape = Shape { m, n: tile.rows, k };
        let mut gemm =
            GemmDescriptor::new(GemmLayout::Nt, shape, activations, self.ty, weights, out);
        gemm.scales = tile.scales;
        gemm.activations_id = self.activations_id;
        gemm.pinned = self.page.map(|page| WeightKey::new(page, n, rows.start));
        gemm
    }

    /// Starts it into one of a queue's result buffers.
    pub fn start<'a>(
        &'a self,
        engine: &'a VulkanEngine,
        queue: usize,
        buffer: usize,
        rows: Range<usize>,
    ) -> Started<'a> {
        // SAFETY: each test has one GEMM at a time in each buffer.
        let out = unsafe { engine.result_buffers(queue).unwrap()[buffer].as_mut() };
        let len = self.shape.m * rows.len();
        let guarded = out.len().min(len + 4096);
        let out = &mut out[..guarded];
        out.fill(POISON);
        // SAFETY: `Started` keeps the borrows, and every test waits for it.
        let ticket =
            unsafe { engine.start(queue, self.gemm(rows.clone(), &mut out[..len])) }.unwrap();
        Started { case: self, engine, queue, ticket, rows, out }
    }

    /// Runs all of it, and compares the result.
    pub fn check(&self, engine: &VulkanEngine) -> Result<(), String> {
        self.start(engine, 0, 0, 0..self.shape.n).check()
    }

    /// Quantized weights must give the cores' bits, and floats an error like that of an F32 sum.
    pub fn compare(&self, rows: Range<usize>, results: &[f32]) -> Result<(), String> {
        let Shape { m, k, .. } = self.shape;
        let n = rows.len();
        let wrong = |index: usize, expected: f64| {
            let Self { ty, shape, .. } = self;
            let at = (index / n, rows.start + index % n);
            Err(format!("{ty} {shape:?} at {at:?}: {:e}, not {expected:e}", results[index]))
        };
        if is_quantized(self.ty) {
            let mut expected = vec![0.0; m * n];
            self.gemm(rows.clone(), &mut expected).compute_now();
            let same =
                |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            let first_wrong = results.iter().zip(&expected).position(|pair| !same(pair));
            return first_wrong.map_or(Ok(()), |index| wrong(index, expected[index].into()));
        }
        let mut weights = vec![0.0; n * k];
        Kernels::SCALAR.decode(self.tile(rows.clone()), &mut weights);
        let activations: &[f32] = bytemuck::cast_slice(&self.activations);
        for (index, &result) in results.iter().enumerate() {
            let x = &activations[index / n * self.stride() / 4..][..k];
            let w = &weights[index % n * k..][..k];
            let terms = x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w));
            let exact: f64 = terms.clone().sum();
            let bound = 4.0 * f64::from(f32::EPSILON) * terms.map(f64::abs).sum::<f64>();
            if result.is_nan() || (f64::from(result) - exact).abs() > bound {
                return wrong(index, exact);
            }
        }
        Ok(())
    }
}

const POISON: f32 = -12345.0;

pub struct Started<'a> {
    case: &'a Case,
    engine: &'a VulkanEngine,
    queue: usize,
    ticket: GemmTicket,
    rows: Range<usize>,
    /// The result, and what follows it.
    out: &'a [f32],
}

impl Started<'_> {
    pub fn wait(&self) -> Result<(), HardwareFault> {
        wait(self.engine, self.queue, self.ticket)
    }

    pub fn check(self) -> Result<(), String> {
        self.wait().map_err(|fault| format!("{}: {fault}", self.case.ty))?;
        let (results, after) = self.out.split_at(self.case.shape.m * self.rows.len());
        assert!(after.iter().all(|&value| value == POISON), "it wrote past its result");
        self.case.compare(self.rows, results)
    }
}

pub fn wait(engine: &VulkanEngine, queue: usize, ticket: GemmTicket) -> Result<(), HardwareFault> {
    loop {
        if let Poll::Ready(ended) = engine.poll(queue, ticket) {
            return ended;
        }
    }
}

/// Random bytes whose weights are finite, and neither huge nor tiny. F16 scales may be subnormal.
fn block(ty: WeightType, rng: &mut Rng) -> Vec<u8> {
    let mut data = vec![0; ty.block_bytes()];
    loop {
        rng.fill(&mut data);
        if ty.block_weights() == 128 {
            // FP8's NaNs are too many to draw a block without one.
            data.iter_mut().filter(|byte| **byte & 0x7f == 0x7f).for_each(|byte| *byte = 1);
            return data;
        }
        let tile =
            WeightTile { ty, rows: 1, columns: ty.block_weights(), data: &data, scales: &[127] };
        let mut values = [0.0; 4];
        if ty.is_float() {
            Kernels::SCALAR.decode(tile, &mut values[..1]);
        } else {
            let run = WeightRun::unpack(tile, ty.block_weights() / RUN - 1);
            values = bytemuck::cast([run.scales, run.minimums]);
        }
        if values.iter().all(|value| *value == 0.0 || (1e-9..1e7).contains(&value.abs())) {
            return data;
        }
    }
}
