//! Places one program's intermediates: in SRAM, or in HBM for those that cost least there.

use forebay_shared::program::{Bank, Rows};

use super::liveness::{Analysis, row_bytes};
use super::pack::{self, Block};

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
    let lives = model.graph().values.iter().zip(&model.lives);
    lives
        .map(|(value, life)| {
            let rows = if value.rows == Rows::STEP { shape.rows } else { shape.outputs };
            let bytes = u64::from(rows) * u64::from(row_bytes(value));
            Block { life: life.first_op..life.last_op + 1, bytes }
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
        let (offsets, height) = pack::pack(&blocks);
        if height <= sram_bytes {
            let places = offsets.into_iter().map(|offset| (Bank::SRAM, offset)).collect();
            return Buffers { shape, blocks, places, bytes: [height, 0] };
        }
    }

    // A byte of SRAM saves one crossing to HBM for each use, and is held for a whole life.
    let worth = |index: usize| f64::from(model.lives[index].uses) / blocks[index].life.len() as f64;
    let mut order: Vec<_> = (0..blocks.len()).collect();
    order.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
    let in_sram = pack::first_fit(&blocks, &order, sram_bytes);

    let spilled = blocks.iter().zip(&in_sram).filter(|(_, offset)| offset.is_none());
    let (hbm_offsets, hbm_height) =
        pack::pack(&spilled.map(|(block, _)| block.clone()).collect::<Vec<_>>());
    let mut in_hbm = hbm_offsets.into_iter().map(|offset| (Bank::HBM, offset));
    let places = in_sram
        .iter()
        .filter_map(|offset| offset.map(|at| (Bank::SRAM, at)).or_else(|| in_hbm.next()));
    let sram_ends =
        in_sram.iter().zip(&blocks).filter_map(|(offset, block)| Some((*offset)? + block.bytes));
    let (places, bytes) = (places.collect(), [sram_ends.max().unwrap_or(0), hbm_height]);
    Buffers { shape, blocks, places, bytes }
}
