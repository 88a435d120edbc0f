//! The checks of a plan's assignment of operations to the cores and the matrix engine.

use alloc::collections::BTreeMap;
use alloc::vec;

use super::verdict::{Verified, VerifyError, require};
use crate::device::{EngineCapabilities, GemmLayout};
use crate::plan::{Chip, Plan, Program};
use crate::program::{BufferId, Op, Tables, Unit};

/// What holds on any board: only GEMMs and float packs leave the cores, all users of packed floats
/// share a unit, and no weight that the device writes is pinned.
pub(super) fn check(chip: &Chip) -> Result<(), VerifyError> {
    for (program, index) in chip.programs().zip(0..) {
        let mut is_for_engine = vec![false; program.header.buffers.capacity() as usize];
        let mut is_packed_here = is_for_engine.clone();
        for (op, decoded, unit) in assigned(&program) {
            let packed = decoded.packed_floats(&program);
            let gemm = decoded.as_gemm(&program);
            let is_allowed = match (unit, gemm) {
                (Unit::CORES, _) | (Unit::ENGINE, Some(_)) => true,
                (Unit::ENGINE, None) => packed.is_some(),
                (_, Some(gemm)) => {
                    gemm.layout == GemmLayout::Nt && !chip.pages.is_mutable(&gemm.weight)
                }
                (_, None) => false,
            };
            require(is_allowed, VerifyError::Unit { program: index, op })?;
            if let Some(packed) = packed.filter(|_| unit != Unit::CORES) {
                is_for_engine[packed.buffer.index()] = true;
                is_packed_here[packed.buffer.index()] |= gemm.is_none();
            }
        }
        for (op, decoded, unit) in assigned(&program) {
            let packed = decoded.packed_floats(&program).filter(|_| unit != Unit::CORES);
            let stays_here = |id: BufferId| {
                is_packed_here[id.index()]
                    && program.buffer(id).is_some_and(|buffer| !buffer.outlives_step())
            };
            for operand in decoded.check(&program).into_iter().flat_map(|it| it.operands) {
                let id = operand.view.buffer;
                let agrees =
                    !is_for_engine[id.index()] || (packed == Some(operand.view) && stays_here(id));
                require(agrees, VerifyError::PackedUnit { program: index, op, buffer: id.0 })?;
            }
        }
    }
    Ok(())
}

/// Verifies one chip's assignment against its board: `engine` takes each GEMM that it is given, and
/// the pinned weights fit in `memory_bytes`. Returns their size.
///
/// # Panics
/// If the plan has no such chip.
pub fn assignment(
    plan: &Verified<Plan>,
    chip: usize,
    engine: Option<&EngineCapabilities>,
    memory_bytes: u64,
) -> Result<u64, VerifyError> {
    let chip = &plan.chips[chip];
    let mut pinned = BTreeMap::new();
    for (program, index) in chip.programs().zip(0..) {
        for (op, decoded, unit) in assigned(&program).filter(|it| it.2 != Unit::CORES) {
            let gemm = decoded.as_gemm(&program);
            let is_taken = engine.is_some_and(|engine| {
                gemm.is_none_or(|it| engine.takes(it.layout, it.weight_type, it.weight.columns))
            });
            require(is_taken, VerifyError::Unit { program: index, op })?;
            if let Some(gemm) = gemm.filter(|_| unit == Unit::ENGINE_PINNED) {
                let weight = gemm.weight;
                let pages = weight.first_page.index()..weight.page(weight.matrices, 0).index();
                pinned.extend(pages.map(|page| (page, u64::from(chip.pages.pages[page].bytes))));
            }
        }
    }
    let bytes = pinned.values().sum();
    require(bytes <= memory_bytes, VerifyError::Capacity).map(|()| bytes)
}

/// Each operation, with its number and its unit.
fn assigned<'a>(program: &'a Program<'_, [u32]>) -> impl Iterator<Item = (u32, Op, Unit)> + 'a {
    (0..).map_while(|op| {
        let record = program.header.ops.get(program.words, op)?;
        Some((op, Op::decode(&record)?, record.unit()))
    })
}
