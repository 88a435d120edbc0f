//! The driver alone, as a board vendor uses it: a transport of one's own, a small graph, and steps
//! whose results are held against plain loops.
//!
//! The host's side imports only the driver, the planner and `forebay_shared`. The module `board`
//! stands in for the vendor's hardware.

mod capabilities;
mod profile;

use std::io::Write;
use std::sync::Arc;
use std::thread::JoinHandle;

use forebay_driver::device::{Device, DeviceError, Doorbell, SharedMemory, Span, Transport};
use forebay_driver::engine::{BatchEntry, Engine, EngineError, SequenceId, Setup, WeightFile};
use forebay_planner::graph::{Builder, Epilogue, Function, Graph, Input, Location, Weight};
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest, Planned, Workload};
use forebay_shared::device::Layout;
use forebay_shared::size::{KIB, MIB};
use forebay_shared::weight::WeightType;
use tempfile::NamedTempFile;

use self::profile::SlowUnits;

const SRAM_BYTES: u64 = 128 * KIB;
/// Less than the weights, so that some of them stream.
const HBM_BYTES: u64 = 512 * KIB;
const LAYOUT: Layout = Layout::packed(256 * KIB, SRAM_BYTES, HBM_BYTES);

const VOCABULARY: usize = 96;
const CONTEXT: usize = 32;
const HIDDEN: usize = 128;
const INNER: usize = 768;

const FIRST: SequenceId = SequenceId { model: 0, slot: 0 };
const SECOND: SequenceId = SequenceId { model: 0, slot: 1 };

/// The transport: memory that both sides map, and a doorbell.
struct Simulator {
    memory: Span,
    doorbell: Doorbell,
    firmware: Option<JoinHandle<()>>,
}

impl Simulator {
    fn power_on(layout: Layout) -> Self {
        Self::with(layout, None)
    }

    /// With `units` it is staged, has a matrix engine, and takes its time from them.
    fn with(layout: Layout, units: Option<Arc<SlowUnits>>) -> Self {
        let memory = SharedMemory::new(layout.bytes()).unwrap().map().unwrap();
        let (doorbell, board_end) = Doorbell::pair().unwrap();
        let firmware = Some(board::spawn(memory.clone(), layout, board_end, units));
        Self { memory, doorbell, firmware }
    }
}

impl Transport for Simulator {
    fn memory(&self) -> &Span {
        &self.memory
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        self.doorbell.hang_up();
        self.firmware.take().map(JoinHandle::join);
    }
}

/// The firmware on a thread.
mod board {
    use std::convert::Infallible;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::{Duration, Instant};
    use std::{fmt, thread};

    use embedded_hal::delay::DelayNs;
    use embedded_hal::digital::{ErrorType, OutputPin};
    use forebay_firmware::kernels::Kernels;
    use forebay_firmware::matrix_engine::MatrixEngine;
    use forebay_firmware::{Board, BoardInfo, DmaTicket, HostLink, Memory, Wake, WorkerPool};

    use super::{Arc, Doorbell, Layout, SlowUnits, Span};

    pub fn spawn(
        span: Span,
        layout: Layout,
        doorbell: Doorbell,
        units: Option<Arc<SlowUnits>>,
    ) -> thread::JoinHandle<()> {
        thread::spawn(move || {
            // SAFETY: `span` starts on a page and outlives `memory`, which only this firmware uses.
            let memory = unsafe { Memory::new(span.start(), span.len() as usize, layout) }.unwrap();
            let chip = Chip { memory, booted: Instant::now(), units };
            forebay_firmware::serve(&chip, &WorkerPool::new(), &mut Interrupts(doorbell));
        })
    }

    struct Chip<'a> {
        memory: Memory<'a>,
        booted: Instant,
        units: Option<Arc<SlowUnits>>,
    }

    impl Board for Chip<'_> {
        fn info(&self) -> BoardInfo {
            BoardInfo {
                name: "simulator",
                cores: 1,
                staged: self.units.is_some(),
                ticks_per_second: 1_000_000,
                kernels: Kernels::best(),
            }
        }

        fn memory(&self) -> Memory<'_> {
            self.memory
        }

        fn ticks(&self) -> u64 {
            match &self.units {
                Some(units) => units.ticks().iter().sum(),
                None => self.booted.elapsed().as_micros() as u64,
            }
        }

        fn matrix_engine(&self) -> Option<&dyn MatrixEngine> {
            Some(self.units.as_deref()?)
        }

        fn wait_dma(&self, _: usize, _: DmaTicket) {
            self.units.iter().for_each(|units| _ = units.dma.fetch_add(7, Relaxed));
        }

        fn log(&self, _: fmt::Arguments<'_>) {}
    }

    struct Interrupts(Doorbell);

    impl HostLink for Interrupts {
        fn line(&mut self) -> &mut impl OutputPin {
            self
        }

        fn delay(&mut self) -> &mut impl DelayNs {
            self
        }

        fn sleep(&mut self) -> Wake {
            if self.0.wait() { Wake::Rung } else { Wake::HungUp }
        }
    }

    impl ErrorType for Interrupts {
        type Error = Infallible;
    }

    impl OutputPin for Interrupts {
        fn set_high(&mut self) -> Result<(), Infallible> {
            self.0.ring();
            Ok(())
        }

        fn set_low(&mut self) -> Result<(), Infallible> {
            Ok(())
        }
    }

    impl DelayNs for Interrupts {
        fn delay_ns(&mut self, nanoseconds: u32) {
            thread::sleep(Duration::from_nanos(nanoseconds.into()));
        }
    }
}

type Matrix = Vec<Vec<f32>>;

/// Token and position embeddings, one residual MLP, and an output head.
struct Model {
    /// Tokens, positions, up, down and head, as they lie in `file`.
    matrices: [Matrix; 5],
    file: NamedTempFile,
    graph: Graph,
}

impl Model {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut graph = Builder::default();
        let mut declare = |name, rows: usize, columns: usize| {
            let row = |_| (0..columns).map(|_| (rng.f32() - 0.5) / 2.0).collect();
            let matrix: Matrix = (0..rows).map(row).collect();
            let data = Location { file: 0, offset: file.as_file().metadata().unwrap().len() };
            let bytes: Vec<u8> = matrix.iter().flatten().flat_map(|it| it.to_le_bytes()).collect();
            file.write_all(&bytes).unwrap();
            let weight = Weight::new(name, WeightType::F32, rows as u32, columns as u32, data);
            (graph.weight(weight), matrix)
        };
        let weights = [
            declare("tokens", VOCABULARY, HIDDEN),
            declare("positions", CONTEXT, HIDDEN),
            declare("up", INNER, HIDDEN),
            declare("down", HIDDEN, INNER),
            declare("head", VOCABULARY, HIDDEN),
        ];
        let [tokens, positions, up, down, head] = weights.each_ref().map(|(id, _)| *id);

        let hidden = graph.embed(tokens, 1.0);
        graph.add_positions(hidden, positions);
        let inner = graph.linear("inner", &mut Input::new(hidden), up, 1.0);
        graph.activate(inner, Function::SILU);
        graph.linear_into(hidden, Epilogue::ADD, &mut Input::new(inner), down, 1.0);
        let selected = graph.select_outputs(hidden);
        let logits = graph.linear("logits", &mut Input::new(selected), head, 1.0);
        Self { matrices: weights.map(|(_, matrix)| matrix), file, graph: graph.finish(logits) }
    }

    fn plan(&self, chips: u32) -> Planned {
        let workload = Workload {
            graph: &self.graph,
            first_file: 0,
            max_positions: CONTEXT as u32,
            is_draft: false,
        };
        let request = PlanRequest {
            memory: 64 * MIB,
            sram: Some(SRAM_BYTES),
            hbm: Some(HBM_BYTES),
            host_cache: Some(0),
            residency: None,
            chips,
            machines: 1,
            board: Default::default(),
            cores: 1,
            context: Some(CONTEXT as u32),
            longest_sequence: None,
            longest_prompt: Some(8),
            sequences: 2,
            outputs: 3,
            optional: OptionalCapacity::default(),
            host: HostShare::default(),
        };
        forebay_planner::plan(&[workload], &request).unwrap()
    }

    /// Loads a plan for `chips` chips on a simulator for each of `layouts`.
    fn load(&self, chips: u32, layouts: &[Layout]) -> Result<Engine, EngineError> {
        let open = |&layout| Device::open("simulator", Simulator::power_on(layout));
        let devices = layouts.iter().map(open).collect::<Result<_, _>>()?;
        let files = [WeightFile::at(self.file.path()).unwrap()];
        Engine::start(self.plan(chips), Setup::on_devices(devices, &files))
    }

    /// The logits of `token` at `position`, by plain loops in double precision.
    fn expected(&self, token: u32, position: usize) -> Vec<f64> {
        let times = |matrix: &Matrix, input: &[f64]| -> Vec<f64> {
            let dot = |row: &Vec<f32>| row.iter().zip(input).map(|(&w, x)| f64::from(w) * x).sum();
            matrix.iter().map(dot).collect()
        };
        let [tokens, positions, up, down, head] = &self.matrices;
        let embedded = tokens[token as usize].iter().zip(&positions[position]);
        let hidden: Vec<f64> = embedded.map(|(&a, &b)| f64::from(a) + f64::from(b)).collect();
        let inner: Vec<f64> = times(up, &hidden).iter().map(|x| x / (1.0 + (-x).exp())).collect();
        let hidden: Vec<f64> = hidden.iter().zip(times(down, &inner)).map(|(a, b)| a + b).collect();
        times(head, &hidden)
    }

    /// Holds the last step's results against those of these tokens, each with its position.
    fn assert_results(&self, engine: &Engine, rows: &[(u32, usize)]) {
        for (output, &(token, position)) in rows.iter().enumerate() {
            let mut logits = [f32::NAN; VOCABULARY];
            engine.read_result(output, &mut logits);
            for (got, expected) in logits.into_iter().zip(self.expected(token, position)) {
                let error = (f64::from(got) - expected).abs();
                assert!(error < 1e-4, "token {token} at {position}: {got}, not {expected}");
            }
        }
    }
}

#[test]
fn prefill_and_batched_decode_match_plain_loops_on_one_chip_and_on_two() {
    let model = Model::new();
    for chips in [1, 2] {
        let mut engine = model.load(chips, &vec![LAYOUT; chips as usize]).unwrap();
        engine.step(&[BatchEntry::new(FIRST, &[5, 90, 17, 0, 33, 64], 2)]).unwrap();
        model.assert_results(&engine, &[(33, 4), (64, 5)]);
        for (at, token) in [95, 1, 48].into_iter().enumerate() {
            engine
                .step(&[BatchEntry::new(SECOND, &[token], 1), BatchEntry::new(FIRST, &[7], 1)])
                .unwrap();
            model.assert_results(&engine, &[(token, at), (7, 6 + at)]);
        }
        assert!(chips > 1 || engine.totals().disk.streamed_bytes > HBM_BYTES);
    }
}

#[test]
fn a_bad_batch_is_refused_and_changes_nothing() {
    let model = Model::new();
    let mut engine = model.load(1, &[LAYOUT]).unwrap();
    let good = BatchEntry::new(FIRST, &[3], 1);
    let refusals: [(&[BatchEntry<'_>], &str); _] = [
        (&[], "sequences that the plan has"),
        (
            &[BatchEntry::new(SequenceId { model: 1, slot: 0 }, &[3], 1)],
            "sequences that the plan has",
        ),
        (
            &[good, BatchEntry::new(SequenceId { model: 0, slot: 2 }, &[3], 1)],
            "sequences that the plan has",
        ),
        (&[good, BatchEntry::new(SequenceId { model: 1, slot: 0 }, &[3], 1)], "of one model"),
        (&[good, good], "a sequence once"),
        (&[good, BatchEntry::new(SECOND, &[], 0)], "a token for each"),
        (&[good, BatchEntry::new(SECOND, &[3], 2)], "a token for each"),
        (
            &[good, BatchEntry::new(SECOND, &[VOCABULARY as u32], 1)],
            "not in the model's vocabulary",
        ),
        (&[good, BatchEntry::new(SECOND, &[3; CONTEXT + 1], 1)], "do not fit in a context"),
        (&[good, BatchEntry::new(SECOND, &[3; CONTEXT], 1)], "33 rows"),
        (&[good, BatchEntry::new(SECOND, &[3; 3], 3)], "4 outputs"),
    ];
    for (batch, words) in refusals {
        let message = engine.step(batch).unwrap_err().to_string();
        assert!(message.contains(words), "{batch:?}: {message}");
    }
    engine.step(&[good]).unwrap();
    model.assert_results(&engine, &[(3, 0)]);
}

#[test]
fn devices_that_cannot_hold_the_plan_are_refused() {
    let model = Model::new();
    let error = model.load(2, &[LAYOUT]).err().unwrap();
    assert!(matches!(error, EngineError::DeviceCount { given: 1, needed: 2 }), "{error}");
    let error = model.load(1, &[Layout::packed(256 * KIB, SRAM_BYTES, 0)]).err().unwrap();
    let is_too_small =
        matches!(error, EngineError::Device(DeviceError::TooSmall { part: "HBM", .. }));
    assert!(is_too_small, "{error}");
}

#[test]
fn a_transport_with_no_board_behind_it_is_an_error() {
    for (bytes, words) in [(16, "no whole, aligned control block"), (MIB, "died while booting")] {
        let memory = SharedMemory::new(bytes).unwrap().map().unwrap();
        let (doorbell, _) = Doorbell::pair().unwrap();
        let transport = Simulator { memory, doorbell, firmware: None };
        let message = Device::open("empty", transport).err().unwrap().to_string();
        assert!(message.starts_with("board empty") && message.contains(words), "{message}");
    }
}
