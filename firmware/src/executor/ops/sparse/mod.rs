//! Sparse attention: an indexer picks each row's top-k entries of a cache, and attention gathers
//! those. Blocks that no row has chosen are never fetched.

mod attention;
mod indexer;
mod selection;

use forebay_shared::device::Failure;
use forebay_shared::program::Concatenate;

pub(super) use self::attention::attend;
pub(super) use self::indexer::top_k;
use super::rows::row_tiles;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::memory::split::ByRows;

pub(super) fn concatenate(
    step: &mut Step<'_, '_>,
    op: &Concatenate,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let inputs = [op.first, op.second].map(|view| operands.read(view));
    let out = operands.write(op.out);
    let groups = op.groups as usize;
    step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
        tiles.for_each(core, |core, row, mut out| {
            for group in 0..groups {
                let mut core = core.frame();
                for input in inputs {
                    let width = input.width() / groups;
                    let part = input.row(row).columns(group * width..(group + 1) * width);
                    let values: &[f32] = core.read(part)?;
                    core.store(out.split_off_columns(width), values)?;
                }
            }
            Ok(())
        })
    })
}
