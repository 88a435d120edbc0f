//! The gated delta rule. A tile is one value head, whose state stays with a core for all its rows.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::GatedDeltaNet;

use super::recurrent::advance_state;
use super::vector::Vector;
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::Delta;
use crate::memory::Area;
use crate::sram::OutOfSram;

pub(super) fn apply<'a>(
    step: &mut Step<'_, 'a>,
    op: &GatedDeltaNet,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let heads = Heads {
        op,
        input: operands.area(op.input)?,
        beta: operands.area(op.strength)?,
        dt: operands.area(op.time)?,
        out: operands.area(op.out)?,
    };
    let a_log = Vector::acquire(step, operands, op.rates)?;
    advance_state(step, &operands.page_set()?, |workers, state, rows| {
        let states = state.in_rows_of(state.row_bytes() / heads.count());
        workers.parallel_for(Tiles::new(heads.count()), &|core, tiles| {
            let a_log = a_log.decode(core)?;
            core.for_each(tiles, |core, head| {
                let rate = if op.log_rates == 1 { libm::expf(a_log[head]) } else { -a_log[head] };
                core.update_with(states.row(head), |core, state| {
                    heads.advance(core, head, rate, state, rows.clone())
                })
            })
        })
    })?;
    step.pages.release(&[a_log.page]);
    Ok(())
}

struct Heads<'o, 'a> {
    op: &'o GatedDeltaNet,
    input: Area<'a>,
    beta: Area<'a>,
    dt: Area<'a>,
    out: Area<'a>,
}

impl Heads<'_, '_> {
    fn count(&self) -> usize {
        self.beta.width()
    }

    fn advance(
        &self,
        core: &mut Core<'_>,
        head: usize,
        rate: f32,
        state: &mut [f32],
        rows: Range<usize>,
    ) -> Result<(), OutOfSram> {
        let (key_dim, value_dim) = (self.op.key_dim as usize, self.out.width() / self.count());
        let keys = (self.input.width() - self.out.width()) / 2;
        let key_heads = keys / key_dim;
        let key_head =
            if self.op.in_turn == 1 { head % key_heads } else { head / (self.count() / key_heads) };
        for row in rows {
            let (kernels, mut core) = (core.kernels, core.frame());
            let part = |area: Area<'_>, core: &mut Core<'_>, first: usize| {
                core.read::<f32>(area.row(row).columns(first..first + 1)).map(|values| values[0])
            };
            let input = |first: usize, width| self.input.row(row).columns(first..first + width);
            let delta = Delta {
                decay: libm::expf(-rate * softplus(part(self.dt, &mut core, head)?)),
                strength: 1.0 / (1.0 + libm::expf(-part(self.beta, &mut core, head)?)),
                query: core.read(input(key_head * key_dim, key_dim))?,
                key: core.read(input(keys + key_head * key_dim, key_dim))?,
                value: core.read(input(2 * keys + head * value_dim, value_dim))?,
            };
            let out = self.out.row(row).columns(head * value_dim..(head + 1) * value_dim);
            core.update(out, |out| kernels.delta_rule(delta, state, out))?;
        }
        Ok(())
    }
}

/// `ln(1 + exp(x))`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}
