//! Runs the firmware's kernel tests on the board, and compares with the scalar kernels on the host.

use forebay_driver::device::DeviceError;
use forebay_firmware::kernels::{Kernels, WeightTile};
use forebay_firmware::selftest::{self, OperandLayout};
use forebay_shared::device::{AdminCommand, Capabilities, Failure, GemmLayout, KernelTest};
use forebay_shared::program::{OpKind, OpKinds};
use forebay_shared::weight::{ActivationFormat, WeightType};

use super::harness::{SRAM_BYTES, Subject, Verdict};
use super::protocol::measure_stacks;
use crate::Error;

/// Of the largest output. Only the order of summation differs, since the inputs fit in BF16.
const TOLERANCE: f32 = 2e-5;

/// Blocks that each matrix is drawn from.
const PALETTE: usize = 13;

/// The other GEMMs' rows are one block of 256 weights.
const THREE_SUPER_BLOCKS: [u16; 3] = [5, 2, 768];

/// Activations this small have a scale that is subnormal once a weight's scale multiplies it.
const TINY: f32 = 2e-36;

/// Each check's name and its kernel tests.
pub(super) fn kernel_tests() -> Vec<(String, Vec<KernelTest>)> {
    let gemm = KernelTest::Product { type_code: WeightType::Bf16 as u32, rows: 32 };
    let untyped = [
        ("allocators", KernelTest::Allocators),
        ("norms", KernelTest::Norms),
        ("rope", KernelTest::Rope),
        ("activations", KernelTest::Activations),
        ("attention", KernelTest::Attention),
        ("q8_0 kv cache", KernelTest::KvQ8_0),
        ("latent attention", KernelTest::LatentAttention),
        ("recurrences", KernelTest::Recurrences),
        ("gradients", KernelTest::Gradients),
        ("gemm", gemm),
    ];
    let typed = WeightType::ALL.iter().map(|&ty| {
        let type_code = ty as u32;
        let mut kernel_tests = vec![KernelTest::Decode { type_code }];
        kernel_tests.extend([1, 3, 17].map(|rows| KernelTest::Product { type_code, rows }));
        kernel_tests.extend(ty.is_float().then_some(KernelTest::Transposed { type_code }));
        kernel_tests.extend((ty.block_weights() == 256).then_some(KernelTest::Gemm {
            type_code,
            layout: GemmLayout::Nt,
            shape: THREE_SUPER_BLOCKS,
            on_engine: false,
            pinned: false,
        }));
        (format!("weights {ty}"), kernel_tests)
    });
    untyped.into_iter().map(|(name, one)| (name.to_owned(), vec![one])).chain(typed).collect()
}

pub(super) fn check(subject: &mut Subject, kernel_tests: &[KernelTest]) -> Result<Verdict, Error> {
    let mut worst = 0.0f32;
    let mut ticks = 0.0;
    let stated = *subject.device()?.capabilities();
    let held: Vec<_> =
        kernel_tests.iter().filter(|&&test| lacking(&stated, test).is_none()).collect();
    if let Some(what) = lacking(&stated, kernel_tests[0]).filter(|_| held.is_empty()) {
        return Ok(Verdict::NotInImage(what));
    }
    for &test in held {
        let layout = OperandLayout::of(test).expect("the kernel tests are valid");
        let mut memory = operands(&layout);
        let is_exact = matches!(test, KernelTest::Product { .. } | KernelTest::Gemm { .. })
            && layout.ty.activation_format() == ActivationFormat::Block32;
        if let (KernelTest::Product { rows: rows @ 2.., .. }, true) = (test, is_exact) {
            let inputs = &mut memory[layout.inputs.start / 4..layout.inputs.end / 4];
            let columns = inputs.len() / usize::from(rows);
            inputs[..columns].iter_mut().for_each(|input| *input *= TINY);
        }
        let ours = bytemuck::cast_slice_mut(&mut memory);
        let outputs = layout.outputs.clone();

        let device = subject.device()?;
        let sram = device.memory().banks[0].clone();
        if sram.len() < outputs.end as u64 {
            return Ok(Verdict::Failed(format!("it needs {} bytes of SRAM", outputs.end)));
        }
        sram.part(0, outputs.end as u64).copy_in(&ours[..outputs.end]);
        ticks += match device.admin_command(AdminCommand::Exercise(test)) {
            Err(DeviceError::Refused { failure: Failure::Unsupported, .. })
                if is_on_engine(test) && device.capabilities().engine().is_none() =>
            {
                return Ok(Verdict::Skipped("it has no matrix engine"));
            }
            answer => f64::from(answer?),
        };
        let mut found = vec![0.0f32; outputs.len() / 4];
        sram.part(outputs.start as u64, outputs.len() as u64).copy_out(&mut found);

        selftest::run(Kernels::SCALAR, test, &layout, ours).expect("the kernel tests fit");
        let expected = &ours[outputs];
        let error = relative_error(&found, bytemuck::cast_slice(expected));
        if is_exact && bytemuck::cast_slice::<f32, u8>(&found) != expected {
            return Ok(Verdict::Failed(format!("{test:?} has other bits, off by {error:.1e}")));
        }
        if error.is_nan() || error > TOLERANCE {
            return Ok(Verdict::Failed(format!("{test:?} is off by {error:.1e}")));
        }
        worst = worst.max(error);
    }
    subject.kernel_seconds = Some(ticks / subject.device()?.descriptor().ticks_per_second as f64);
    measure_stacks(subject)?;
    Ok(Verdict::Passed(format!("within {worst:.0e} of the scalar reference")))
}

/// What an image that states these capabilities lacks for a test.
fn lacking(stated: &Capabilities, test: KernelTest) -> Option<String> {
    let operations = OpKinds::from_words(stated.operations);
    if let Some(ty) = test.weight_type().filter(|&ty| !stated.weight_types.contains(ty)) {
        return Some(format!("the weight type {ty}"));
    }
    let names: Vec<_> = test.operations().iter().map(OpKind::name).collect();
    match test {
        _ if test.operations().intersects(operations) => None,
        KernelTest::Gradients => Some("the operations of `training`".to_owned()),
        _ => Some(format!("the operation {}", names.join(" or "))),
    }
}

fn is_on_engine(test: KernelTest) -> bool {
    matches!(test, KernelTest::Gemm { on_engine: true, .. })
}

/// The largest difference, over the largest value that was expected. NaN if there is one.
pub(super) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let largest = |values: Vec<f32>| values.into_iter().map(f32::abs).max_by(f32::total_cmp);
    let errors = found.iter().zip(expected).map(|(found, expected)| found - expected).collect();
    largest(errors).zip(largest(expected.to_vec())).map_or(f32::NAN, |(error, size)| error / size)
}

/// An SRAM with a kernel test's operands, and NaN everywhere else.
fn operands(layout: &OperandLayout) -> Vec<f32> {
    let mut memory = vec![f32::NAN; (SRAM_BYTES as usize).max(2 * layout.outputs.end) / 4];
    let mut noise = Noise::default();
    memory[layout.inputs.start / 4..layout.inputs.end / 4].fill_with(|| noise.float());
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut memory);
    let ty = layout.ty;
    let [data, scales] = &layout.weights;
    let palette: Vec<_> = (0..PALETTE).map(|_| noise.block(ty)).collect();
    for index in 0..data.len() / ty.block_bytes() {
        let (block, scale) = palette[noise.word() as usize % PALETTE].split_at(ty.block_bytes());
        for (start, part) in [(data.start, block), (scales.start, scale)] {
            bytes[start + index * part.len()..][..part.len()].copy_from_slice(part);
        }
    }
    memory
}

/// The same numbers in every run, from an LCG with Knuth's MMIX constants.
#[derive(Default)]
pub(super) struct Noise(u64);

impl Noise {
    fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    /// From -1 to 1, and exact in BF16.
    pub fn float(&mut self) -> f32 {
        f32::from((self.word() >> 24) as i8) / 128.0
    }

    /// A block and its separate scales, whose largest weight is neither tiny nor huge.
    fn block(&mut self, ty: WeightType) -> Vec<u8> {
        let mut values = vec![0.0; ty.block_weights()];
        // With no scale to shrink them, random E4M3 are too large: this clears the top of the exponent.
        let mask = if ty == WeightType::Fp8PerTensor { 0xbf } else { 0xff };
        loop {
            let length = ty.block_bytes() + ty.block_scale_bytes();
            let bytes: Vec<u8> = (0..length).map(|_| (self.word() >> 24) as u8 & mask).collect();
            let (data, scales) = bytes.split_at(ty.block_bytes());
            let tile = WeightTile { ty, rows: 1, columns: values.len(), data, scales };
            Kernels::SCALAR.decode(tile, &mut values);
            if values.iter().all(|w| w.abs() < 16.0) && values.iter().any(|w| w.abs() > 0.5) {
                return bytes;
            }
        }
    }
}
