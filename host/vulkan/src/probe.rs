//! A small GEMM that each pipeline for quantized weights must get right before it is used.
//!
//! Whether `fma` fuses, and how sums round, is up to the driver's compiler, shader by shader. Among
//! some hundreds of sums of random terms, any other rounding changes many.

use bytemuck::Zeroable;
use fastrand::Rng;
use forebay_firmware::kernels::Shape;
use forebay_firmware::matrix_engine::{ActivationRun, GemmDescriptor, GemmLayout, Operand, RUN};
use forebay_shared::weight::WeightType;

const SHAPE: Shape = Shape { m: 18, n: 34, k: 256 };

pub struct Probe {
    ty: WeightType,
    activations: Vec<ActivationRun>,
    weights: Vec<u8>,
    scales: Vec<u8>,
}

impl Probe {
    pub const RESULTS: usize = SHAPE.m * SHAPE.n;

    pub fn new(ty: WeightType) -> Self {
        let Shape { m, n, k } = SHAPE;
        let mut rng = Rng::with_seed(1);
        let activations = (0..m * k / RUN).map(|_| activation_run(&mut rng)).collect();
        // Every scale must be moderate, or the shader would take its slow path. Without bit 6, no
        // byte is the top of an infinite F16.
        let mut weights: Vec<_> = (0..n * ty.row_bytes(k)).map(|_| rng.u8(..) & !0x40).collect();
        let mut exponent = || rng.u8(120..128);
        if ty == WeightType::Mxfp4 {
            weights.iter_mut().step_by(ty.block_bytes()).for_each(|scale| *scale = exponent());
        }
        let scales = (0..n * ty.row_scale_bytes(k)).map(|_| exponent()).collect();
        Self { ty, activations, weights, scales }
    }

    pub fn gemm<'a>(&'a self, out: &'a mut [f32; Self::RESULTS]) -> GemmDescriptor<'a> {
        let Shape { m, n, k } = SHAPE;
        let row_bytes = self.ty.row_bytes(k);
        let activations = Operand::new(bytemuck::cast_slice(&self.activations), m, 2 * k, 2 * k);
        let weights = Operand::new(&self.weights, n, row_bytes, row_bytes);
        let mut gemm =
            GemmDescriptor::new(GemmLayout::Nt, SHAPE, activations, self.ty, weights, out);
        gemm.scales = &self.scales;
        gemm
    }

    /// Whether these are the bits that the cores give.
    pub fn accepts(&self, results: &[f32; Self::RESULTS]) -> bool {
        let mut expected = [0.0; Self::RESULTS];
        self.gemm(&mut expected).compute_now();
        results.map(f32::to_bits) == expected.map(f32::to_bits)
    }
}

fn activation_run(rng: &mut Rng) -> ActivationRun {
    let mut run = ActivationRun::zeroed();
    run.levels.fill_with(|| rng.i8(-127..=127));
    run.scale = 0.5 + rng.f32();
    let sum = |levels: &[i8]| levels.iter().copied().map(i32::from).sum::<i32>();
    let sums = [sum(&run.levels[..RUN / 2]), sum(&run.levels[RUN / 2..]), sum(&run.levels)];
    run.negated_sums = sums.map(|sum| -sum);
    run.scaled_sums = sums.map(|sum| sum as f32 * run.scale);
    run
}
