//! Pools groups of positions into the entries of a compressed KV cache.
//!
//! The unfinished entries are recurrent state, so no position's values are kept. Each row needs
//! those before it, so a tile is a range of columns.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::Compress;

use super::recurrent::advance_state;
use super::vector::Vector;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::memory::split::ByColumns;
use crate::memory::{Area, AreaMut};

pub(super) fn compress(
    step: &mut Step<'_, '_>,
    op: &Compress,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut out = operands.write(op.out);
    let states = operands.page_set()?;
    let bias = Vector::acquire_optional(step, operands, op.position_bias)?;
    let input = step.input;
    advance_state(step, &states, |workers, state, rows| {
        let run = input.runs().flatten().find(|run| run.rows.contains(&rows.start));
        let run = run.ok_or(Failure::BadStep)?;
        let pooling = Pooling {
            values: operands.read(op.values).rows(rows.clone()),
            gates: operands.read(op.gates).rows(rows.clone()),
            bias: bias.as_ref(),
            width: out.width(),
            ratio: op.ratio as usize,
            first_position: run.positions.start as usize + (rows.start - run.rows.start),
        };
        let tiles = Tiles::new(out.width()).sized(Compress::TILE_COLUMNS, Compress::TILE_COLUMNS);
        let state = ByColumns::new(state.in_rows_of(out.row_bytes()));
        let out = ByColumns::new(out.reborrow().rows(rows));
        workers.parallel_for(tiles, (state, out), |core, tiles| {
            while let Some((columns, (state, out))) = tiles.claim(core) {
                pooling.advance(&mut core.frame(), columns, state, out)?;
            }
            Ok(())
        })
    })?;
    if let Some(bias) = bias {
        bias.release(step);
    }
    Ok(())
}

/// Consecutive rows of one sequence.
struct Pooling<'a> {
    values: Area<'a>,
    gates: Area<'a>,
    bias: Option<&'a Vector<'a>>,
    /// Of an entry.
    width: usize,
    ratio: usize,
    first_position: usize,
}

impl Pooling<'_> {
    /// `state` has a part for each half of the values: if groups overlap, that of the next entry,
    /// and then that of the present one.
    fn advance(
        &self,
        core: &mut Core<'_>,
        columns: Range<usize>,
        state: AreaMut<'_>,
        mut out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let part = Compress::STATE_WORDS * columns.len();
        let parts = core.load::<f32>(state.shared())?;
        let present = parts.len() - part;
        for row in 0..out.row_count() {
            let position = self.first_position + row;
            if position == 0 {
                kernels.start_pool(&mut parts[..part]);
            }
            if position.is_multiple_of(self.ratio) {
                parts.copy_within(..part, present);
                kernels.start_pool(&mut parts[..part]);
            }
            for (half, state) in parts.chunks_exact_mut(part).enumerate() {
                let mut core = core.frame();
                let columns = half * self.width + columns.start..half * self.width + columns.end;
                let values = core.load(self.values.row(row).columns(columns.clone()))?;
                let gates = self.gates(&mut core, row, columns)?;
                kernels.pool(state, values, gates);
                if half * part == present {
                    core.store(out.reborrow().row(row), values)?;
                }
            }
        }
        core.store(state, parts)
    }

    /// Some gates of a row, with their bias.
    fn gates<'c>(
        &self,
        core: &mut Core<'c>,
        row: usize,
        columns: Range<usize>,
    ) -> Result<&'c [f32], TaskError> {
        let gates = core.load(self.gates.row(row).columns(columns.clone()))?;
        let Some(bias) = self.bias else {
            gates.fill(0.0);
            return Ok(gates);
        };
        let first = (self.first_position + row) % self.ratio * self.gates.width();
        let bias = bias.decode_within_blocks(core, first + columns.start..first + columns.end)?;
        core.kernels.add_scaled(gates, bias, 1.0);
        Ok(gates)
    }
}
