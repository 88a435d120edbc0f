//! Gates by the agreement of a query and a key, one for each group of columns.

use forebay_shared::device::Failure;
use forebay_shared::program::DotGate;

use super::rows::row_tiles;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::memory::split::ByRows;

pub(super) fn apply(
    step: &mut Step<'_, '_>,
    op: &DotGate,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let query = operands.read(op.query);
    let key = operands.read(op.key);
    let out = operands.write(op.out);
    let width = query.width() / out.width();
    step.workers.parallel_for(row_tiles(&query), ByRows::new(out), |core, tiles| {
        tiles.for_each(core, |core, row, out| {
            let gates = core.stack.alloc::<f32>(out.width())?;
            for (group, gate) in gates.iter_mut().enumerate() {
                let mut core = core.frame();
                let columns = group * width..(group + 1) * width;
                let query = core.read(query.row(row).columns(columns.clone()))?;
                let key = core.read(key.row(row).columns(columns))?;
                *gate = core.kernels.dot_gate(query, key);
            }
            core.store(out, gates)
        })
    })
}
