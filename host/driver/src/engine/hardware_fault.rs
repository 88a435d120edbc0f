//! Names the operation and the tensor in which a board's DMA engine or matrix engine failed.

use forebay_planner::Planned;
use forebay_shared::device::Failure;
use forebay_shared::plan::ProgramId;

use super::error::EngineError;
use super::profile::Labels;
use crate::device::DeviceError;

/// The error of a step of `program` on `chip`, which is kept as it is unless it is such a fault.
pub(super) fn with_operation(
    error: EngineError,
    planned: &Planned,
    chip: usize,
    program: ProgramId,
) -> EngineError {
    let EngineError::Device(DeviceError::Refused { board, failure }) = &error else { return error };
    let (Failure::DmaFault { op, .. } | Failure::EngineFault { op, .. }) = *failure else {
        return error;
    };
    let labels = Labels::new(&planned.plan.chips[chip], &planned.shards[chip]);
    let Some(label) = labels.of_program(program).get(op as usize) else { return error };
    EngineError::Hardware {
        board: board.clone(),
        failure: *failure,
        operation: label.kind,
        tensor: label.tensor.clone(),
    }
}
