//! The cost model of decode: the bytes and operations of one token on one chip, counted from its
//! program and its pages' placements.
//!
//! Experts are taken to be chosen evenly, which is the worst case for their cache.

use std::ops::Add;

use forebay_shared::plan::{Chip, Content, PagePlacement, PlannedPage};
use forebay_shared::program::{Op, PageSetRecord, PageUse, Rows, Tables, WeightRecord};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::routing::ChoiceProbabilities;

/// Bytes moved and arithmetic done for one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenCost {
    /// What the cores read from SRAM and from HBM, and write there.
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
        let mut cost = Self::default();
        let program = chip.program(0);
        // What all experts would cost, each weighed by its probability of being chosen.
        let mut experts = Self::default();
        let mut probabilities = ChoiceProbabilities::default();
        let mut off_chip_bytes = 0;
        for op in (0..).map_while(|index| program.op(index)) {
            let demands = op.check(&program).expect("the plan is verified");
            if demands.rows == Rows::PREFETCH {
                continue;
            }
            let probability = probabilities.follow(&op);
            if let Op::Exchange(exchange) = op {
                cost.exchanged += 4 * u64::from(exchange.widths[chip.plan.exchange.chip as usize]);
            }
            for operand in &demands.operands {
                cost.banks[operand.buffer.bank.index()] += 4 * u64::from(operand.view.width);
            }
            for used in &demands.pages {
                match used {
                    PageUse::Weight(_, weight) => cost.add_weight(chip, weight),
                    PageUse::Experts(..) if matches!(op, Op::Announce(_)) => {}
                    PageUse::Experts(_, stack) => {
                        let mut all = Self::default();
                        all.add_weight(chip, stack);
                        off_chip_bytes += all.host + all.disk;
                        experts = experts + all.scaled(probability, probability);
                    }
                    PageUse::Set(_, set) => cost.add_set(chip, &op, set, length),
                }
            }
        }
        cost.disk = cost.disk.saturating_sub(unused_kv_bytes(chip, length));
        let cached = chip.pages.expert_cache.bytes as f64 / off_chip_bytes.max(1) as f64;
        cost + experts.scaled(1.0, 1.0 - cached.min(1.0))
    }

    /// With one factor on the chip's own work, and one on what is brought to it.
    fn scaled(self, work: f64, brought: f64) -> Self {
        let times = |count: u64, factor: f64| (count as f64 * factor).round() as u64;
        Self {
            banks: self.banks.map(|bytes| times(bytes, work)),
            host: times(self.host, brought),
            disk: times(self.disk, brought),
            exchanged: self.exchanged,
            operations: times(self.operations, work),
        }
    }

    fn add_weight(&mut self, chip: &Chip, weight: &WeightRecord) {
        let pages = weight.first_page.index()..weight.page(weight.matrices, 0).index();
        chip.pages.pages[pages].iter().for_each(|page| self.add_page(chip, page));
        self.operations +=
            2 * u64::from(weight.matrices) * u64::from(weight.rows) * u64::from(weight.columns);
    }

    fn add_set(&mut self, chip: &Chip, op: &Op, set: &PageSetRecord, length: u32) {
        const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;
        // The positions that are attended to, and the multiply-adds for each.
        let (seen, multiply_adds) = match op {
            Op::Attention(op) if op.window > 0 => {
                (length.saturating_sub(op.window)..length, 2 * op.query.width)
            }
            Op::Attention(op) => (0..length, 2 * op.query.width),
            Op::LatentAttention(op) => (0..length, 2 * op.query.width + op.rotary_query.width),
            _ => (0..1, 0),
        };
        self.operations += 2 * seen.len() as u64 * u64::from(multiply_adds);
        let picked = seen.start / BLOCK..seen.end.div_ceil(BLOCK);
        for index in picked.take_while(|&index| index < set.pages) {
            self.add_page(chip, &chip.pages.pages[(set.first_page.0 + index) as usize]);
        }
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

/// The room on the chip of the KV blocks past `length`, which caches streamed weights until then.
fn unused_kv_bytes(chip: &Chip, length: u32) -> u64 {
    let program = chip.program(0);
    let caches = (0..).map_while(|index| program.op(index)).filter_map(|op| match op {
        Op::Attention(op) => program.page_set(op.cache),
        Op::LatentAttention(op) => program.page_set(op.cache),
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
