//! Predicts the cycles of a step on one chip, from the rates in its board's description.
//!
//! Operations run one after another, so their times add up. Only inside a GEMM do the DMA engine,
//! the matrix engine and the cores overlap. Pages are taken to be on the chip when they are needed.

mod arithmetic;
mod gemm;

use std::collections::BTreeMap;

use forebay_shared::description::{Rate, Rates};
use forebay_shared::device::EngineCapabilities;
use forebay_shared::plan::Chip;
use forebay_shared::program::{Access, Bank, Op};

use self::arithmetic::Arithmetic;
use self::gemm::Gemm;
use crate::cost::{CountedOp, Step};

/// What a chip's speed depends on, beside its plan.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// How fast its parts are.
    pub rates: Rates,
    /// Whether only the DMA engine reaches HBM.
    pub is_staged: bool,
    /// The matrix engine that the plan was assigned to.
    pub engine: Option<EngineCapabilities>,
}

/// A part of a chip that a step can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The cores.
    Cores,
    /// The matrix engine.
    Engine,
    /// SRAM.
    Sram,
    /// HBM.
    Hbm,
}

/// Where a step's cycles go.
#[derive(Clone, Debug, Default)]
pub struct StepCycles {
    /// By the name of the operation, as in a profile.
    pub by_operation: BTreeMap<&'static str, f64>,
    /// By the slowest part in each operation.
    pub by_part: BTreeMap<Part, f64>,
}

impl StepCycles {
    /// All of them.
    pub fn total(&self) -> f64 {
        self.by_part.values().sum()
    }
}

/// The cycles for which each part is busy in one operation.
#[derive(Clone, Copy, Debug, Default)]
struct Busy {
    cores: f64,
    engine: f64,
    sram: f64,
    hbm: f64,
}

impl Busy {
    fn slowest(self) -> (Part, f64) {
        let others = [(Part::Engine, self.engine), (Part::Sram, self.sram), (Part::Hbm, self.hbm)];
        let slower = |a: (Part, f64), b: (Part, f64)| if b.1 > a.1 { b } else { a };
        others.into_iter().fold((Part::Cores, self.cores), slower)
    }
}

impl Hardware {
    /// Of `step` on `chip`. Without a rate for the matrix engine, its GEMMs take no time there.
    pub fn cycles(&self, chip: &Chip, step: &Step) -> StepCycles {
        let mut all = StepCycles::default();
        for counted in step.ops(chip) {
            let (busy, cycles) = match Gemm::of(&counted) {
                Some(gemm) => gemm.cycles(self, &chip.plan),
                None => self.on_cores(&counted, step, chip.plan.cores),
            };
            let fixed = f64::from(self.rates.operation_cycles);
            *all.by_operation.entry(counted.op.name()).or_default() += fixed + cycles;
            *all.by_part.entry(Part::Cores).or_default() += fixed;
            *all.by_part.entry(busy.slowest().0).or_default() += cycles;
        }
        all
    }

    /// An operation with no pipeline: a core of a staged board waits for each of its transfers.
    fn on_cores(&self, counted: &CountedOp, step: &Step, cores: u32) -> (Busy, f64) {
        let arithmetic = Arithmetic::of(counted, step);
        let cores = f64::from(cores).min(arithmetic.tiles);
        let pages = counted.page_bytes();
        let operands = counted.operand_bytes();
        let [sram, hbm] = [0, 1].map(|bank| (pages[bank] + operands[bank]) as f64);

        // What is written in HBM is read first, and each row of an operand is a transfer.
        let in_hbm = counted.demands.operands.iter().filter(|it| it.buffer.bank == Bank::HBM);
        let written = in_hbm.clone().filter(|it| self.is_staged && it.access == Access::Write);
        let rows = f64::from(counted.rows);
        let read_back: f64 = written.map(|it| 4.0 * rows * f64::from(it.view.width)).sum();
        let transfers = rows * in_hbm.count() as f64 + f64::from(pages[1] > 0);
        let busy = Busy {
            cores: self.core_cycles(&arithmetic) / cores,
            engine: 0.0,
            sram: self.sram_cycles(sram, hbm),
            hbm: self.hbm_cycles(hbm + read_back, transfers),
        };
        let is_waited_for = self.is_staged && !matches!(counted.op, Op::Announce(_));
        (busy, if is_waited_for { busy.cores.max(busy.sram) + busy.hbm } else { busy.slowest().1 })
    }

    /// On one core.
    fn core_cycles(&self, arithmetic: &Arithmetic) -> f64 {
        let flops = self.rates.core_flops_per_cycle.get();
        let floats = self.rates.core_multiply_adds_per_cycle.map_or(flops / 2.0, Rate::get);
        let quantized = self.rates.core_quantized_multiply_adds_per_cycle.map_or(floats, Rate::get);
        arithmetic.flops / flops
            + arithmetic.multiply_adds / floats
            + arithmetic.quantized_multiply_adds / quantized
    }

    /// For `bytes` that lie in SRAM, and `hbm_bytes` that a staged board passes through it.
    fn sram_cycles(&self, bytes: f64, hbm_bytes: f64) -> f64 {
        let passing = if self.is_staged { 2.0 * hbm_bytes } else { 0.0 };
        at(self.rates.sram_bytes_per_cycle, bytes + passing)
    }

    fn hbm_cycles(&self, bytes: f64, transfers: f64) -> f64 {
        at(self.rates.hbm_bytes_per_cycle, bytes)
            + transfers * f64::from(self.rates.hbm_latency_cycles)
    }
}

/// The cycles that `amount` takes, or none without a rate.
fn at(rate: Option<Rate>, amount: f64) -> f64 {
    rate.map_or(0.0, |rate| amount / rate.get())
}
