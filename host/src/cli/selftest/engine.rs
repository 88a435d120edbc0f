//! Checks a board's matrix engine against the scalar kernels, and times one GEMM on it or on the
//! cores.

use forebay_driver::device::Device;
use forebay_shared::device::{EngineCapabilities, GemmLayout, KernelTest};
use forebay_shared::size::MIB;
use forebay_shared::weight::WeightType;

use super::harness::{Subject, Verdict};
use super::kernels;
use crate::Error;

/// A prompt's chunk in a small model.
const TIMED_SHAPE: [u16; 3] = [64, 576, 576];
const TIMED_SRAM_BYTES: u64 = 2 * MIB;

/// For each weight type that the engine claims, a check's name and its GEMMs.
pub(super) fn kernel_tests(engine: &EngineCapabilities) -> Vec<(String, Vec<KernelTest>)> {
    let of_type = |&ty: &WeightType| {
        let layouts = GemmLayout::ALL.iter().filter(|&&layout| engine.types(layout).contains(ty));
        let tests: Vec<_> = layouts.flat_map(|&layout| gemms(engine, layout, ty)).collect();
        (!tests.is_empty()).then(|| (format!("engine {ty}"), tests))
    };
    WeightType::ALL.iter().filter_map(of_type).collect()
}

/// Sides of 1, and sides that leave a ragged end after any tile.
fn gemms(engine: &EngineCapabilities, layout: GemmLayout, ty: WeightType) -> Vec<KernelTest> {
    let block = ty.block_weights() as u16;
    let max_k = u16::try_from(engine.max_k).unwrap_or(u16::MAX);
    let shapes = [[1, 1, 1], [3, 67, 45], [67, 5, 75], [17, 35, 139], [5, 19, 259]];
    let gemm = |(index, [m, n, k]): (usize, [u16; 3])| {
        let k = k.next_multiple_of(block).min(max_k / block * block);
        let pinned = layout == GemmLayout::Nt && engine.memory_bytes > 0 && index % 2 == 1;
        let type_code = ty as u32;
        KernelTest::Gemm { type_code, layout, shape: [m, n, k], on_engine: true, pinned }
    };
    // Rows of 256 weights or more are lower, to fit a small SRAM.
    let fitted = |[m, n, k]: [u16; 3]| [if block > 32 { m.min(33) } else { m }, n, k];
    let tests = shapes.map(fitted).into_iter().enumerate().map(gemm);
    tests.filter(|&test| forebay_firmware::selftest::OperandLayout::of(test).is_some()).collect()
}

/// The GEMMs whose `kernel_seconds` compare an engine with the cores, packing included.
pub(super) fn timed_gemms() -> Vec<(String, KernelTest)> {
    let of_type = |ty: WeightType| {
        [("cores", false), ("engine", true)].map(|(unit, on_engine)| {
            let test = KernelTest::Gemm {
                type_code: ty as u32,
                layout: GemmLayout::Nt,
                shape: TIMED_SHAPE,
                on_engine,
                pinned: false,
            };
            (format!("timed {unit} {ty}"), test)
        })
    };
    [WeightType::Q8_0, WeightType::Bf16].into_iter().flat_map(of_type).collect()
}

/// Runs one of [`timed_gemms`], on the board started with room for it.
pub(super) fn time(subject: &mut Subject, test: KernelTest) -> Result<Verdict, Error> {
    if subject.board.fixed_layout().is_some_and(|it| it.banks[0].bytes < TIMED_SRAM_BYTES) {
        return Ok(Verdict::Skipped("it needs 2 MiB of SRAM"));
    }
    subject.device = None;
    subject.device = Some(Device::idle(&subject.board, subject.cores, 0, TIMED_SRAM_BYTES)?);
    let verdict = kernels::check(subject, &[test]);
    subject.device = None;
    verdict
}
