//! Gated DeltaNet, a linear attention. For each position and head, with `S` its recurrent state:
//!
//! ```text
//! S = exp(-exp(A_log) * softplus(dt)) * S
//! S = S + sigmoid(beta) * k (v - S^T k)^T
//! y = S^T q
//! ```
//!
//! A tile is one value head, whose state stays with a core for all its rows.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::GatedDeltaNet;

use super::recurrent::advance_state;
use super::vector::Vector;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{Delta, nan_unless_finite};
use crate::memory::split::{ByColumns, ByRows};
use crate::memory::{Area, AreaMut};

pub(super) fn apply(
    step: &mut Step<'_, '_>,
    op: &GatedDeltaNet,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut out = operands.write(op.out);
    let heads = Heads {
        op,
        input: operands.read(op.input),
        beta: operands.read(op.strength),
        dt: operands.read(op.time),
        value_width: out.width(),
    };
    let a_log = Vector::acquire(step, operands, op.rates)?;
    advance_state(step, &operands.page_set()?, |workers, state, rows| {
        let state_bytes = state.row_bytes() / heads.count();
        let states = ByRows::new(state.in_rows_of(state_bytes));
        let out = ByColumns::of_bytes(out.reborrow().rows(rows.clone()), 4 * heads.value_dim());
        workers.parallel_for(Tiles::new(heads.count()), (states, out), |core, tiles| {
            let a_log = a_log.decode(core)?;
            tiles.for_each(core, |core, head, (state, out)| {
                let rate = if op.log_rates == 1 { libm::expf(a_log[head]) } else { -a_log[head] };
                let rate = rate + nan_unless_finite(a_log[head]);
                core.update_with(state, |core, state| {
                    heads.advance(core, head, rate, state, rows.clone(), out)
                })
            })
        })
    })?;
    a_log.release(step);
    Ok(())
}

struct Heads<'a> {
    op: &'a GatedDeltaNet,
    input: Area<'a>,
    beta: Area<'a>,
    dt: Area<'a>,
    /// Of all value heads together.
    value_width: usize,
}

impl Heads<'_> {
    fn count(&self) -> usize {
        self.beta.width()
    }

    fn value_dim(&self) -> usize {
        self.value_width / self.count()
    }

    /// Takes one head's state through `rows`, and writes a row of `out` for each.
    fn advance(
        &self,
        core: &mut Core<'_>,
        head: usize,
        decay_rate: f32,
        state: &mut [f32],
        rows: Range<usize>,
        mut out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let key_dim = self.op.key_dim as usize;
        let value_dim = self.value_dim();
        let keys = (self.input.width() - self.value_width) / 2;
        let key_heads = keys / key_dim;
        let key_head =
            if self.op.in_turn == 1 { head % key_heads } else { head / (self.count() / key_heads) };
        for row in rows {
            let kernels = core.kernels;
            let mut core = core.frame();
            let of_head = |area: Area<'_>, core: &mut Core<'_>| {
                core.read::<f32>(area.row(row).columns(head..head + 1)).map(|values| values[0])
            };
            let input = |first: usize, width| self.input.row(row).columns(first..first + width);
            let dt = of_head(self.dt, &mut core)?;
            let beta = of_head(self.beta, &mut core)?;
            let delta = Delta {
                decay: libm::expf(-decay_rate * softplus(dt)) + nan_unless_finite(dt),
                strength: 1.0 / (1.0 + libm::expf(-beta)) + nan_unless_finite(beta),
                query: core.read(input(key_head * key_dim, key_dim))?,
                key: core.read(input(keys + key_head * key_dim, key_dim))?,
                value: core.read(input(2 * keys + head * value_dim, value_dim))?,
            };
            core.update(out.split_off_rows(1), |out| kernels.delta_rule(delta, state, out))?;
        }
        Ok(())
    }
}

/// `ln(1 + exp(x))`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}
