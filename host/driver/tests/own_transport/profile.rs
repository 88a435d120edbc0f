//! The profile's times, on a board whose clock advances only inside its DMA and its matrix engine.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use forebay_driver::engine::{OpCost, Profile};
use forebay_firmware::matrix_engine::{
    EngineCapabilities, GemmDescriptor, GemmLayout, GemmTicket, HardwareFault, MatrixEngine,
    WeightTypes,
};

use super::*;

/// The ticks that have passed in each unit. Their sum is the board's clock.
#[derive(Default)]
pub struct SlowUnits {
    pub dma: AtomicU64,
    pub engine: AtomicU64,
}

impl SlowUnits {
    pub fn ticks(&self) -> [u64; 2] {
        [self.dma.load(Relaxed), self.engine.load(Relaxed)]
    }
}

// SAFETY: it has finished with a GEMM when `start` returns.
unsafe impl MatrixEngine for SlowUnits {
    fn capabilities(&self) -> EngineCapabilities {
        let floats = WeightTypes::of(&[WeightType::F32]);
        let engine = EngineCapabilities::new("slow");
        GemmLayout::ALL.iter().fold(engine, |engine, &layout| engine.with_types(layout, floats))
    }

    unsafe fn start(
        &self,
        _: usize,
        gemm: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault> {
        gemm.compute_now();
        Ok(GemmTicket::default())
    }

    fn poll(&self, _: usize, _: GemmTicket) -> Poll<Result<(), HardwareFault>> {
        self.engine.fetch_add(1000, Relaxed);
        Poll::Ready(Ok(()))
    }

    fn reset(&self, _: usize) {}
}

fn start(model: &Model, layout: Layout) -> (Engine, Arc<SlowUnits>) {
    let units = Arc::<SlowUnits>::default();
    let device = Device::open("simulator", Simulator::with(layout, Some(units.clone()))).unwrap();
    let files = [WeightFile::at(model.file.path()).unwrap()];
    (Engine::start(model.plan(1), Setup::on_devices(vec![device], &files)).unwrap(), units)
}

fn profile_a_step(model: &Model, engine: &mut Engine) -> Profile {
    engine.start_profile();
    engine.step(&[BatchEntry::new(FIRST, &[5, 90, 17], 1)]).unwrap();
    model.assert_results(engine, &[(17, 2)]);
    engine.take_profile().unwrap()
}

#[test]
fn every_tick_inside_the_dma_or_the_engine_is_reported_as_a_wait_for_it() {
    let model = Model::new();
    let (mut engine, units) = start(&model, LAYOUT);
    let profile = profile_a_step(&model, &mut engine);
    let [dma, gemms] = units.ticks();
    assert!(dma > 0 && gemms > 0);

    let OpCost { ticks, page_wait_ticks, dma_wait_ticks, engine_wait_ticks, .. } = profile.total();
    assert_eq!([dma_wait_ticks, engine_wait_ticks], [dma, gemms]);
    assert_eq!([ticks, page_wait_ticks], [dma + gemms, 0]);
    let matmuls = profile.by_operation()["MatMul"];
    assert_eq!([matmuls.calls, matmuls.engine_wait_ticks], [3, gemms]);
    assert_eq!(matmuls.multiply_adds as usize, 3 * 2 * INNER * HIDDEN + VOCABULARY * HIDDEN);
    assert_eq!(matmuls.weight_bytes as usize, 4 * (2 * INNER + VOCABULARY) * HIDDEN);
}

#[test]
fn the_waits_are_counted_without_a_profile_too() {
    let model = Model::new();
    let (mut engine, units) = start(&model, LAYOUT);
    engine.step(&[BatchEntry::new(FIRST, &[5, 90, 17], 1)]).unwrap();
    assert!(engine.take_profile().is_none());
    let totals = engine.totals();
    assert_eq!([totals.dma_wait, totals.engine_wait], units.ticks().map(Duration::from_micros));
    assert!(!totals.dma_wait.is_zero() && !totals.engine_wait.is_zero());
}

/// On a clock that runs, so the waits are whatever they were.
#[test]
fn the_operations_waits_for_pages_add_up_to_the_steps() {
    let model = Model::new();
    let mut engine = model.load(1, &[LAYOUT]).unwrap();
    let total = profile_a_step(&model, &mut engine).total();
    assert_eq!(Duration::from_micros(total.page_wait_ticks), engine.totals().stalled);
    assert!(Duration::from_micros(total.ticks) <= engine.totals().running);
}

#[test]
fn a_board_with_room_for_a_few_spans_reports_them_all() {
    let model = Model::new();
    // Enough for the plan's container, and for 5 spans in its place.
    let table_bytes = 4 * u64::from(model.plan(1).plan.chips[0].plan.table_words) + 224;
    let [roomy, tight] = [LAYOUT, Layout::packed(table_bytes, SRAM_BYTES, HBM_BYTES)]
        .map(|layout| profile_a_step(&model, &mut start(&model, layout).0).by_operation());
    assert!(roomy.values().map(|cost| cost.calls).sum::<u64>() > 5);
    assert_eq!(tight, roomy);
}

#[test]
fn a_trace_has_the_engines_waits_on_a_track_of_their_own() {
    let model = Model::new();
    let (mut engine, units) = start(&model, LAYOUT);
    let file = NamedTempFile::new().unwrap();
    engine.start_trace(Box::new(file.reopen().unwrap())).unwrap();
    engine.step(&[BatchEntry::new(FIRST, &[5, 90, 17], 1)]).unwrap();
    engine.finish_trace().unwrap();

    // An event is a line.
    let text = std::fs::read_to_string(file.path()).unwrap();
    let number = |line: &str, key: &str| {
        line.split_once(&format!("\"{key}\":"))?.1.split([',', '}']).next()?.parse::<f64>().ok()
    };
    for (track, ticks) in ["DMA, core 0", "matrix engine, core 0"].into_iter().zip(units.ticks()) {
        let id = number(text.lines().find(|line| line.contains(track)).unwrap(), "tid");
        let spans = text.lines().filter(|line| number(line, "tid") == id);
        assert!(spans.clone().any(|line| line.contains("\"MatMul down\"")));
        assert_eq!(spans.filter_map(|line| number(line, "wait_us")).sum::<f64>(), ticks as f64);
    }
}
