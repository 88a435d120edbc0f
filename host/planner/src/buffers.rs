//! Places one program's activation buffers: in SRAM, spilling to HBM those that cost least there.

use forebay_shared::program::{Bank, Rows};

use crate::liveness::{Analysis, row_bytes};
use crate::pack::{self, Block, Packing};

/// Costs of spilling that lie within this factor count as alike.
const SMALL_SAVING: f64 = 1.25;

/// The largest step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StepShape {
    pub rows: u32,
    pub outputs: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Buffers {
    pub shape: StepShape,
    /// Indexed by `BufferId`, like `places`.
    pub blocks: Vec<Block>,
    /// Offsets count from the start of the bank's buffers.
    pub places: Vec<(Bank, u64)>,
    /// What they take of SRAM and of HBM.
    pub bytes: [u64; 2],
}

fn blocks(model: &Analysis<'_>, shape: StepShape) -> Vec<Block> {
    let live_ranges = model.graph().values.iter().zip(&model.live_ranges);
    live_ranges
        .map(|(value, live_range)| {
            let rows = if value.rows == Rows::STEP { shape.rows } else { shape.outputs };
            let bytes = u64::from(rows) * u64::from(row_bytes(value));
            Block { live_range: live_range.first_op..live_range.last_op + 1, bytes }
        })
        .collect()
}

/// The least that the buffers of such a step can take.
pub(super) fn lower_bound(model: &Analysis<'_>, shape: StepShape) -> u64 {
    pack::lower_bound(&blocks(model, shape)).1
}

/// What does not fit in `sram_bytes` goes to HBM.
pub(super) fn place(model: &Analysis<'_>, shape: StepShape, sram_bytes: u64) -> Buffers {
    let blocks = blocks(model, shape);
    if pack::lower_bound(&blocks).1 <= sram_bytes {
        let Packing { offsets, height } = pack::pack(&blocks);
        if height <= sram_bytes {
            let places = offsets.into_iter().map(|offset| (Bank::SRAM, offset)).collect();
            return Buffers { shape, blocks, places, bytes: [height, 0] };
        }
    }

    let in_sram = least_costly_split(model, &blocks, sram_bytes);
    let [kept, spilled] = [true, false].map(|is_kept| part(&blocks, &in_sram, is_kept));
    let as_chosen = Packing::new(&kept, in_sram.iter().flatten().copied().collect());
    let sram = std::cmp::min_by_key(as_chosen, pack::pack(&kept), |packing| packing.height);
    let packings = [sram, pack::pack(&spilled)];

    let bytes = packings.each_ref().map(|packing| packing.height);
    let mut offsets = packings.map(|packing| packing.offsets.into_iter());
    let banks = in_sram.iter().map(|offset| if offset.is_some() { Bank::SRAM } else { Bank::HBM });
    let places = banks.filter_map(|bank| Some((bank, offsets[bank.index()].next()?))).collect();
    Buffers { shape, blocks, places, bytes }
}

/// An offset for each block that stays in SRAM. Spilling one costs a crossing for each of its uses.
fn least_costly_split(model: &Analysis<'_>, blocks: &[Block], sram_bytes: u64) -> Vec<Option<u64>> {
    let uses = |index: usize| f64::from(model.live_ranges[index].uses);
    let cost = |index: usize| uses(index) * blocks[index].bytes as f64;
    let density = |index: usize| uses(index) / blocks[index].live_range.len() as f64;
    // It is a knapsack in two dimensions, for which no one order is best.
    let splits = [&density as &dyn Fn(usize) -> f64, &cost, &uses].map(|priority| {
        let mut order: Vec<_> = (0..blocks.len()).collect();
        order.sort_by(|&a, &b| priority(b).total_cmp(&priority(a)));
        pack::first_fit(blocks, &order, sram_bytes)
    });
    let splits = splits.into_iter().chain([vec![None; blocks.len()]]).map(|split| {
        let cost: f64 = (0..blocks.len()).filter(|&index| split[index].is_none()).map(cost).sum();
        let bounds =
            [true, false].map(|is_kept| pack::lower_bound(&part(blocks, &split, is_kept)).1);
        (cost, bounds[0] + bounds[1], split)
    });
    let mut splits: Vec<_> = splits.collect();
    splits.sort_by(|a, b| a.0.total_cmp(&b.0));
    // Two banks that peak at different times waste memory, which a small saving does not repay.
    let least_cost = splits[0].0;
    let bound = pack::lower_bound(blocks).1;
    let tight = splits.iter().position(|&(cost, bytes, _)| {
        bytes <= bound + bound / 50 && cost <= least_cost * SMALL_SAVING
    });
    splits.swap_remove(tight.unwrap_or(0)).2
}

fn part(blocks: &[Block], in_sram: &[Option<u64>], is_kept: bool) -> Vec<Block> {
    let chosen = blocks.iter().zip(in_sram).filter(|(_, offset)| offset.is_some() == is_kept);
    chosen.map(|(block, _)| block.clone()).collect()
}
