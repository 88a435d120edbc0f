//! The cycles of a GEMM: a pipeline of tiles, which goes at the pace of its slowest stage, and has to
//! fill and to drain.

use forebay_shared::plan::ChipPlan;
use forebay_shared::program::{Access, Bank, Op, Operand, PageUse, Unit};
use forebay_shared::weight::{ActivationFormat, WeightType};

use super::arithmetic::{self, Arithmetic};
use super::{Busy, Hardware, at};
use crate::cost::CountedOp;

/// As in the firmware: a staged GEMM's last tiles are halved down to about so many bytes.
const MIN_TAPERED_BYTES: f64 = 24.0 * 1024.0;

/// Some matrices of one shape, each times some rows.
pub(super) struct Gemm<'a> {
    counted: &'a CountedOp,
    ty: WeightType,
    matrices: f64,
    /// Of each matrix. For experts `m` is a mean.
    m: f64,
    n: f64,
    k: f64,
    input: &'a Operand,
    out: &'a Operand,
}

impl<'a> Gemm<'a> {
    pub fn of(counted: &'a CountedOp) -> Option<Self> {
        let is_transposed = match counted.op {
            Op::MatMul(_) | Op::ExpertMatMul(_) => false,
            Op::MatMulTransposed(_) | Op::ExpertMatMulKn(_) | Op::ExpertMatMulTransposed(_) => true,
            Op::MatMulHeads(op) => op.transposed == 1,
            _ => return None,
        };
        let (PageUse::Weight(_, weight) | PageUse::Experts(_, weight)) =
            counted.demands.pages.first()?
        else {
            return None;
        };
        let stored = [weight.rows, weight.columns].map(f64::from);
        let [n, k] = if is_transposed { [stored[1], stored[0]] } else { stored };
        let operands = &counted.demands.operands;
        let inputs = operands.iter().filter(|it| it.access == Access::Read);
        Some(Self {
            counted,
            ty: weight.weight_type()?,
            matrices: f64::from(weight.matrices) * counted.matrix_share,
            m: f64::from(counted.rows) * counted.row_share / counted.matrix_share,
            n,
            k,
            // The other is an expert GEMM's routes.
            input: inputs.max_by_key(|it| it.view.width)?,
            out: operands.iter().find(|it| it.access == Access::Write)?,
        })
    }

    /// How long each part is busy, and how long all of it takes.
    pub fn cycles(&self, hardware: &Hardware, chip: &ChipPlan) -> (Busy, f64) {
        let Self { counted, matrices, m, n, k, .. } = *self;
        let is_assigned = counted.unit != Unit::CORES;
        let engine = hardware.engine.filter(|it| is_assigned && m >= f64::from(it.min_rows));
        let cores = f64::from(engine.map_or(chip.cores, |it| it.queues.min(chip.cores)));
        let limits = engine.map_or([u32::MAX; 2], |it| [it.max_m, it.max_n]).map(f64::from);
        let largest = [m.min(limits[0]), (n / cores).ceil().min(limits[1])];
        let [tile_m, tile_n] = self.tile(largest, hardware.is_staged, chip.scratch_bytes.into());
        let is_fetched = hardware.is_staged && counted.page_bytes()[1] > 0;
        let tapers = engine.is_some() && is_fetched && tile_m >= m && matrices == 1.0;
        let narrowest = MIN_TAPERED_BYTES / self.ty.row_bytes(k as usize) as f64;
        let widths = widths((n / cores).ceil(), tile_n, tapers.then_some(narrowest));
        let panels = widths.len() as f64 * cores;
        let tiles = matrices * (m / tile_m).ceil() * panels;

        let multiply_adds = matrices * m * n * k;
        let results = matrices * m * n;
        let (epilogue_flops, reads_out) = arithmetic::epilogue_of(&counted.op);
        let mut on_cores = Arithmetic { flops: results * epilogue_flops, ..Arithmetic::default() };
        match (engine, self.ty.activation_format()) {
            (Some(_), _) => {}
            (None, ActivationFormat::Block32) => on_cores.quantized_multiply_adds = multiply_adds,
            (None, _) => on_cores.multiply_adds = multiply_adds,
        }
        let driving = tiles * f64::from(hardware.rates.tile_cycles);

        // Activations that do not stay in the scratch come again for each panel of weights.
        let passes = if hardware.is_staged && tile_m < m { panels } else { 1.0 };
        let mut fetched = counted.page_bytes().map(|bytes| bytes as f64);
        fetched[self.input.buffer.bank.index()] += passes * matrices * m * self.packed_row_bytes();
        let fetching = hardware.hbm_cycles(fetched[1], if fetched[1] > 0.0 { tiles } else { 0.0 });
        let crossings = if reads_out { 2.0 } else { 1.0 };
        let mut stored = [0.0; 2];
        stored[self.out.buffer.bank.index()] = crossings * 4.0 * results;
        // Each row of a tile's results is a burst of its own.
        let bursts = if stored[1] > 0.0 { crossings * matrices * m * panels } else { 0.0 };
        let storing = hardware.hbm_cycles(stored[1], bursts);

        let waited_for = if hardware.is_staged { storing } else { 0.0 };
        let rate = hardware.rates.engine_multiply_adds_per_cycle.filter(|_| engine.is_some());
        let busy = Busy {
            cores: (hardware.core_cycles(&on_cores) + driving + waited_for) / cores,
            engine: at(rate, multiply_adds),
            sram: hardware.sram_cycles(fetched[0] + stored[0], fetched[1] + stored[1]),
            hbm: fetching + storing,
        };
        // Nothing overlaps the first tile in the stages before the slowest, or the last in those after.
        let stages = [fetching, busy.engine, busy.cores];
        let slowest =
            (0..stages.len()).max_by(|&a, &b| stages[a].total_cmp(&stages[b])).unwrap_or(0);
        let share = |width: f64| (width / widths.iter().sum::<f64>() * panels / tiles).min(1.0);
        let fill = stages[..slowest].iter().sum::<f64>() * share(widths[0]);
        let drain = stages[slowest + 1..].iter().sum::<f64>() * share(widths[widths.len() - 1]);
        (busy, f64::from(hardware.rates.gemm_cycles) + fill + busy.slowest().1 + drain)
    }

    fn packed_row_bytes(&self) -> f64 {
        self.ty.activation_format().packed_row_bytes(self.k as usize) as f64
    }

    /// The squarest tile within `largest` whose results, and whose operands that DMA must bring, fit
    /// twice in a core's scratch.
    fn tile(&self, largest: [f64; 2], is_staged: bool, scratch_bytes: f64) -> [f64; 2] {
        let if_staged = |is_in_hbm, bytes| if is_staged && is_in_hbm { bytes } else { 0.0 };
        let k = self.k as usize;
        let stored = (self.ty.row_bytes(k) + self.ty.row_scale_bytes(k)) as f64;
        let weight_row = if_staged(self.counted.page_bytes()[1] > 0, stored);
        let input_row = if_staged(self.input.buffer.bank == Bank::HBM, self.packed_row_bytes());
        let bytes = |m: f64, n: f64| {
            let input_buffers = if m >= self.m { 1.0 } else { 2.0 };
            input_buffers * m * input_row + 2.0 * (n * weight_row + 4.0 * m * n)
        };
        let [mut m, mut n] = largest;
        // Activations stay whole while they leave the weights a third of the scratch.
        let keeps_rows =
            m >= self.m && input_row > 0.0 && bytes(m, 1.0) <= scratch_bytes * 2.0 / 3.0;
        while bytes(m, n) > scratch_bytes && m.max(n) > 1.0 {
            let longer = if m > n && !keeps_rows { &mut m } else { &mut n };
            *longer = (*longer * 0.75).floor().max(1.0);
        }
        [m, n]
    }
}

/// The widths of the tiles that cover `columns`.
fn widths(columns: f64, widest: f64, tapers_to: Option<f64>) -> Vec<f64> {
    let mut widths = Vec::new();
    let mut left = columns;
    while left > 0.0 {
        let is_halved = tapers_to.is_some_and(|narrowest| left > 2.0 * narrowest);
        let width = widest.min(if is_halved { (left / 2.0).ceil() } else { left });
        widths.push(width);
        left -= width;
    }
    widths
}
