//! Turns a graph and its placed buffers into programs: decode and prefill for a model, or one for
//! each phase of a training graph.

use std::ops::Range;

use forebay_shared::plan::ProgramId;
use forebay_shared::program::BufferRecord;

use crate::buffers::Buffers;
use crate::fit::Fit;
use crate::liveness::{Analysis, row_bytes};

/// One program of a graph.
pub(super) struct ProgramLayout<'a> {
    pub id: ProgramId,
    /// Which of the graph's operations it runs.
    pub ops: Range<u32>,
    pub placed: &'a Buffers,
    /// Indexed by `BufferId`. Live ranges count from the program's first operation.
    pub buffers: Vec<BufferRecord>,
}

/// The programs of `model`, which is number `index` in `fit`.
pub(super) fn of_model<'a>(
    index: usize,
    model: &Analysis<'_>,
    fit: &'a Fit,
) -> Vec<ProgramLayout<'a>> {
    let graph = model.graph();
    let programs = ProgramId::of_model(index).map(|id| {
        let placed = &fit.programs[id.index()];
        let buffers = buffer_records(model, placed, fit);
        ProgramLayout { id, ops: 0..graph.ops.len() as u32, placed, buffers }
    });
    if !graph.has_phases() {
        return programs.into();
    }
    // Phases share one packing, so a saved value stays where it is.
    let [whole, _] = &programs;
    let phases = graph.phases.iter().enumerate().map(|(number, ops)| ProgramLayout {
        id: ProgramId::phase(number),
        ops: ops.clone(),
        placed: whole.placed,
        buffers: whole.buffers.iter().map(|buffer| within_phase(buffer, ops)).collect(),
    });
    phases.collect()
}

fn buffer_records(model: &Analysis<'_>, placed: &Buffers, fit: &Fit) -> Vec<BufferRecord> {
    let values = model.graph().values.iter().zip(&model.live_ranges).zip(&placed.places);
    values
        .map(|((value, live_range), &(bank, offset))| BufferRecord {
            offset: fit.banks[bank.index()].buffers + offset,
            bank,
            rows: value.rows,
            row_bytes: row_bytes(value),
            first_op: live_range.first_op,
            last_op: live_range.last_op,
            reserved: 0,
        })
        .collect()
}

/// The part of a buffer's live range that lies in one phase. A buffer that is dead throughout keeps
/// its id, and has no bytes.
fn within_phase(buffer: &BufferRecord, ops: &Range<u32>) -> BufferRecord {
    let first_op = buffer.first_op.clamp(ops.start, ops.end) - ops.start;
    if buffer.last_op < ops.start || buffer.first_op >= ops.end {
        return BufferRecord { row_bytes: 0, first_op, last_op: first_op, ..*buffer };
    }
    let is_saved = buffer.last_op >= ops.end;
    let last_op = if is_saved { BufferRecord::OUTLIVES_STEP } else { buffer.last_op - ops.start };
    BufferRecord { first_op, last_op, ..*buffer }
}
