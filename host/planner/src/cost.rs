//! What a step moves on one chip: the bytes in each tier, counted from its program and its pages'
//! placements.
//!
//! Experts are taken to be chosen evenly, which is the worst case for their cache.

use std::iter;
use std::ops::{Add, Range};

use forebay_shared::plan::{Chip, Content, PagePlacement, PlannedPage, ProgramId};
use forebay_shared::program::{Demands, Op, PageUse, Rows, Tables, Unit};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::routing::ChoiceProbabilities;
use crate::work::OpWork;

/// A step of one sequence of a chip's first model. Its last row wants a result.
#[derive(Clone, Debug)]
pub struct Step {
    program: ProgramId,
    pub(crate) positions: Range<u32>,
}

impl Step {
    /// The token that makes a sequence `length` long.
    pub fn decode(length: u32) -> Self {
        Self { program: ProgramId::decode(0), positions: length - 1..length }
    }

    /// The first `rows` tokens of a prompt.
    pub fn prefill(rows: u32) -> Self {
        Self { program: ProgramId::prefill(0), positions: 0..rows }
    }

    /// The operations that it runs on `chip`.
    pub(crate) fn ops(&self, chip: &Chip) -> impl Iterator<Item = CountedOp> {
        let program = chip.program(self.program.index());
        let mut probabilities = ChoiceProbabilities::default();
        (0..program.header.ops.capacity()).filter_map(move |index| {
            let record = program.header.ops.get(program.words, index)?;
            let op = Op::decode(&record)?;
            let demands = op.check(&program).expect("the plan is verified");
            let rows = match demands.rows {
                Rows::STEP => self.positions.len() as u32,
                Rows::OUTPUT => 1,
                _ => return None,
            };
            let row_share = probabilities.follow(&op);
            let matrix_share = 1.0 - (1.0 - row_share).powi(rows as i32);
            let work = OpWork::of(&op, &demands);
            let pages = self.pages(chip, &op, &demands, work);
            let unit = record.unit();
            Some(CountedOp { op, demands, unit, work, rows, row_share, matrix_share, pages })
        })
    }

    /// What an operation's pages move, if every expert is chosen.
    fn pages(&self, chip: &Chip, op: &Op, demands: &Demands, work: OpWork) -> TokenCost {
        const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;
        let mut cost = TokenCost::default();
        for used in &demands.pages {
            let picked = match (used, op) {
                (_, Op::Announce(_)) => continue,
                (PageUse::Weight(..) | PageUse::Experts(..), _) => 0..u32::MAX,
                (_, Op::Lookup(_) | Op::HashRoute(_)) => 0..self.positions.len() as u32,
                _ if work.per_position > 0 => {
                    let first = work.visible(self.positions.start).start;
                    first / BLOCK..self.positions.end.div_ceil(BLOCK)
                }
                _ => 0..1,
            };
            // A sliding window reuses its pages, about in turn.
            let is_cache = matches!(used, PageUse::Set(..)) && work.per_position > 0;
            let turns = if is_cache { picked.len() + 1 } else { 1 };
            let pages = iter::repeat_n(used.pages(), turns).flatten();
            let first = picked.start as usize % used.pages().len().max(1);
            // At worst, each entry that sparse attention meets lies in a block of its own.
            let stride = match op {
                Op::SparseAttention(_) if is_cache => {
                    let entries = self.positions.clone().map(|at| work.attended(at) as usize);
                    (picked.len() / entries.sum::<usize>().max(1)).max(1)
                }
                _ => 1,
            };
            let pages = pages.skip(first).take(picked.len()).step_by(stride);
            pages.for_each(|page| cost.add_page(chip, &chip.pages.pages[page as usize]));
        }
        cost
    }
}

/// One operation of a [`Step`].
pub(crate) struct CountedOp {
    pub op: Op,
    pub demands: Demands,
    pub unit: Unit,
    pub work: OpWork,
    pub rows: u32,
    /// The part of the rows that one matrix sees, and the part of the matrices that see any. Both
    /// are 1 but for experts.
    pub row_share: f64,
    pub matrix_share: f64,
    /// What all its weights, and the step's part of its state, move.
    pages: TokenCost,
}

impl CountedOp {
    /// The bytes of its operands in SRAM and in HBM.
    pub fn operand_bytes(&self) -> [u64; 2] {
        let mut bytes = [0; 2];
        for operand in &self.demands.operands {
            bytes[operand.buffer.bank.index()] +=
                4 * u64::from(self.rows) * u64::from(operand.view.width);
        }
        bytes
    }

    /// The same for the pages that it uses.
    pub fn page_bytes(&self) -> [u64; 2] {
        self.pages.banks.map(|bytes| times(bytes, self.matrix_share))
    }

    /// Its multiply-adds with weights and recurrent state.
    pub fn multiply_adds(&self) -> u64 {
        times(u64::from(self.rows) * self.work.matrices * self.work.per_matrix, self.row_share)
    }
}

fn times(count: u64, factor: f64) -> u64 {
    (count as f64 * factor).round() as u64
}

/// Bytes moved and arithmetic done for one token, or for one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenCost {
    /// What the chip reads from SRAM and from HBM, and writes there.
    pub banks: [u64; 2],
    /// What reaches the chip from the host's RAM.
    pub host: u64,
    /// What reaches it from the disk.
    pub disk: u64,
    /// What it hands to the other chips.
    pub exchanged: u64,
    /// Multiplications and additions.
    pub operations: u64,
}

impl TokenCost {
    /// For the token that makes a sequence of the chip's first model `length` long.
    pub fn of(chip: &Chip, length: u32) -> Self {
        Self::of_step(chip, &Step::decode(length))
    }

    /// For all the rows of a step.
    pub fn of_step(chip: &Chip, step: &Step) -> Self {
        let mut cost = Self::default();
        // What the experts that are off the chip hold, and what the step takes of them.
        let mut expert_bytes = 0;
        let mut chosen = [0; 2];
        for counted in step.ops(chip) {
            let CountedOp { op, work, rows, matrix_share, pages, .. } = counted;
            for bytes in [counted.operand_bytes(), counted.page_bytes()] {
                cost = cost + Self { banks: bytes, ..Self::default() };
            }
            cost.operations +=
                2 * (counted.multiply_adds() + work.in_attention(step.positions.clone()));
            if let Op::Exchange(exchange) = op {
                let width = exchange.widths[chip.plan.exchange.chip as usize];
                cost.exchanged += 4 * u64::from(rows) * u64::from(width);
            }
            if counted.demands.pages.iter().any(|used| matches!(used, PageUse::Experts(..))) {
                expert_bytes += pages.host + pages.disk;
                chosen[0] += times(pages.host, matrix_share);
                chosen[1] += times(pages.disk, matrix_share);
            } else {
                cost.host += pages.host;
                cost.disk += pages.disk;
            }
        }
        // Unused KV blocks cache streamed weights first, then experts.
        let unused = unused_kv_bytes(chip, step.positions.end);
        let cached_weights = unused.min(cost.disk);
        cost.disk -= cached_weights;
        let expert_cache = chip.pages.expert_cache.bytes + unused - cached_weights;
        let cached = expert_cache as f64 / expert_bytes.max(1) as f64;
        let [host, disk] = chosen.map(|bytes| times(bytes, 1.0 - cached.min(1.0)));
        cost + Self { host, disk, ..Self::default() }
    }

    /// The same on a staged board. Each byte of HBM crosses SRAM twice there: with the DMA engine,
    /// and with whatever computes on it.
    #[must_use]
    pub fn staged(self) -> Self {
        let [sram, hbm] = self.banks;
        Self { banks: [sram + 2 * hbm, hbm], ..self }
    }

    fn add_page(&mut self, chip: &Chip, page: &PlannedPage) {
        let plan = &chip.pages;
        let bytes = u64::from(page.bytes);
        let ring = if page.is_weights() { plan.weight_window } else { plan.demand_window };
        let bank = if let PagePlacement::Device(bank, _) = page.home { bank } else { ring.bank };
        self.banks[bank.index()] += bytes;
        match (page.home, page.content) {
            // A row that is looked up is nothing beside the rest, wherever its table is placed.
            (PagePlacement::Device(..), _) | (_, Content::Row) => {}
            (PagePlacement::Host(_), _) => self.host += bytes,
            (PagePlacement::Source | PagePlacement::Spill(_), _) => self.disk += bytes,
        }
    }
}

/// The room on the chip of the KV blocks past `length`, which caches weights until then.
fn unused_kv_bytes(chip: &Chip, length: u32) -> u64 {
    let program = chip.program(0);
    let caches = (0..).map_while(|index| program.op(index)).filter_map(|op| match op {
        Op::Attention(op) => program.page_set(op.cache),
        Op::LatentAttention(op) => program.page_set(op.cache),
        Op::IndexTopK(op) => program.page_set(op.cache),
        Op::SparseAttention(op) => program.page_set(op.cache),
        _ => None,
    });
    let reached = length.div_ceil(KV_BLOCK_POSITIONS as u32);
    let pages =
        caches.flat_map(|set| (reached..set.pages).map(move |block| set.first_page.0 + block));
    let pages = pages.map(|page| &chip.pages.pages[page as usize]);
    pages
        .filter(|page| matches!(page.home, PagePlacement::Device(..)))
        .map(PlannedPage::span_bytes)
        .sum()
}

impl Add for TokenCost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            banks: [0, 1].map(|bank| self.banks[bank] + other.banks[bank]),
            host: self.host + other.host,
            disk: self.disk + other.disk,
            exchanged: self.exchanged + other.exchanged,
            operations: self.operations + other.operations,
        }
    }
}
