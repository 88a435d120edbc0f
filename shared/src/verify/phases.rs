//! The checks of values that outlive a step: activations that a forward pass saves for the backward
//! pass, and buffers that the host writes or reads between steps.
//!
//! The checks of each program show that no two of its live buffers overlap. These show that a
//! buffer is live, in one place, through every phase between its first use and its last. A phase
//! may then be skipped, since it can touch a saved value only by naming it.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::verdict::{VerifyError, require};
use crate::plan::{Chip, Program};
use crate::program::{Access, BufferId, BufferRecord, Op, Tables};

pub(super) fn check(chip: &Chip) -> Result<(), VerifyError> {
    let phases: Vec<_> = chip.programs().collect();
    let mut values = Values::default();
    for (phase, program) in phases.iter().zip(0..) {
        values.enter(phase, program)?;
        values.run(phase, program)?;
        values.leave(phase);
    }
    let inputs = host_inputs(&phases);
    phases.iter().zip(0..).try_for_each(|(phase, program)| host_buffers(phase, program, &inputs))
}

/// What decides the bytes that a buffer's rows take.
fn extent(phase: &Program<'_, [u32]>, buffer: &BufferRecord) -> BufferExtent {
    let record = BufferRecord { first_op: 0, last_op: 0, ..*buffer };
    BufferExtent { record, rows: phase.header.capacity(buffer.rows) }
}

#[derive(PartialEq)]
struct BufferExtent {
    record: BufferRecord,
    rows: u32,
}

/// What the phases so far have done to each buffer.
#[derive(Default)]
struct Values {
    written: BTreeSet<BufferId>,
    /// Written, and then not handed on.
    dropped: BTreeSet<BufferId>,
    /// Handed on by the last phase.
    saved: Vec<(BufferId, BufferExtent)>,
}

impl Values {
    fn enter(&self, phase: &Program<'_, [u32]>, program: u32) -> Result<(), VerifyError> {
        self.saved.iter().try_for_each(|(id, saved)| {
            let is_kept =
                |buffer: BufferRecord| buffer.first_op == 0 && extent(phase, &buffer) == *saved;
            let error = VerifyError::NotSaved { program, buffer: id.0 };
            require(phase.buffer(*id).is_some_and(is_kept), error)
        })
    }

    fn run(&mut self, phase: &Program<'_, [u32]>, program: u32) -> Result<(), VerifyError> {
        for (op, index) in phase.ops().zip(0..) {
            let host_reads = matches!(op, Op::Share(sync) if sync.to_host == 1);
            for operand in op.check(phase).into_iter().flat_map(|demands| demands.operands) {
                let id = operand.view.buffer;
                require(
                    !self.dropped.contains(&id),
                    VerifyError::NotSaved { program, buffer: id.0 },
                )?;
                if operand.access == Access::Write && !host_reads {
                    self.written.insert(id);
                }
                let error = VerifyError::NotWritten { program, op: index, buffer: id.0 };
                require(self.written.contains(&id), error)?;
            }
        }
        Ok(())
    }

    fn leave(&mut self, phase: &Program<'_, [u32]>) {
        let buffers = (0..).map(BufferId).zip(phase.buffers());
        let saved = buffers.filter(|(_, buffer)| buffer.outlives_step());
        self.saved = saved.map(|(id, buffer)| (id, extent(phase, &buffer))).collect();
        let is_dropped = |id: &&BufferId| self.saved.iter().all(|(saved, _)| saved != *id);
        self.dropped.extend(self.written.iter().filter(is_dropped));
    }
}

/// The buffers that the host writes before any phase.
fn host_inputs(phases: &[Program<'_, [u32]>]) -> BTreeSet<BufferId> {
    let inputs = phases.iter().flat_map(Program::ops).filter_map(|op| match op {
        Op::Share(sync) if sync.to_host == 0 => Some(sync.values.buffer),
        _ => None,
    });
    inputs.collect()
}

/// An output lives to the end of its phase. An input shares its memory with no other buffer, and a
/// phase that writes one syncs it. Where caches are not coherent, a dirty line that a core had left
/// there could otherwise be evicted over what the host writes next.
fn host_buffers(
    phase: &Program<'_, [u32]>,
    program: u32,
    inputs: &BTreeSet<BufferId>,
) -> Result<(), VerifyError> {
    let require_that = |id: BufferId, holds: &dyn Fn(BufferRecord) -> bool| {
        require(
            phase.buffer(id).is_some_and(holds),
            VerifyError::HostBuffer { program, buffer: id.0 },
        )
    };
    for &id in inputs {
        require_that(id, &|buffer| buffer.first_op == 0 && buffer.outlives_step())?;
    }
    let mut dirty = BTreeSet::new();
    for op in phase.ops() {
        match op {
            Op::Share(sync) if sync.to_host == 1 => {
                let last_op = phase.header.ops.capacity() - 1;
                require_that(sync.values.buffer, &|buffer| buffer.last_op >= last_op)?;
                dirty.remove(&sync.values.buffer);
            }
            Op::Share(_) => {}
            _ => {
                let operands = op.check(phase).into_iter().flat_map(|demands| demands.operands);
                let written = operands.filter(|operand| operand.access == Access::Write);
                dirty.extend(written.map(|operand| operand.view.buffer));
            }
        }
    }
    let unsynced = dirty.intersection(inputs).next();
    unsynced.map_or(Ok(()), |id| Err(VerifyError::HostBuffer { program, buffer: id.0 }))
}
