//! Records the spans of a traced step in the timeline's buffer, and hands them to the host.

use forebay_shared::device::{Activity, Event, Failure, TimedSpan, TimelineBuffer};

use super::step::Step;
use super::stopwatch::Lap;
use crate::board::Board;

pub(super) struct Timeline<'a> {
    board: &'a dyn Board,
    buffer: TimelineBuffer<'a>,
    capacity: u32,
    step_start: u64,
    op_start: u64,
    /// The step's wait for pages, when the operation started.
    stalled_before: u64,
    /// The spans that the host has been told of, and those written since.
    sent: u32,
    pending: u32,
}

impl<'a> Timeline<'a> {
    /// `None` if the host has offered no buffer.
    pub fn new(board: &'a dyn Board, plan_words: u32, step_start: u64) -> Option<Self> {
        let buffer = TimelineBuffer::after(board.memory().tables(), plan_words)?;
        let capacity = Some(buffer.capacity()).filter(|&spans| spans > 0)?;
        Some(Self {
            board,
            buffer,
            capacity,
            step_start,
            op_start: 0,
            stalled_before: 0,
            sent: 0,
            pending: 0,
        })
    }

    pub fn begin_operation(&mut self, step: &mut Step<'_, '_>) {
        self.op_start = self.board.ticks();
        self.stalled_before = step.pages.stalled_ticks;
        step.workers.time_tasks(Some(self.op_start));
    }

    /// A wait for room in the buffer falls between two operations, and counts for neither.
    pub fn end_operation(&mut self, step: &mut Step<'_, '_>, op: u32) -> Result<(), Failure> {
        let last = self.board.ticks() - self.op_start;
        let whole = Lap { first: 0, last, ticks: step.pages.stalled_ticks - self.stalled_before };
        self.record(step, op, Activity::OPERATION, 0, whole)?;
        for core in 0..step.workers.chip().cores {
            let Some(watches) = step.workers.stopwatches(core) else { break };
            for (activity, lap) in [
                (Activity::CORE, watches.tasks.take()),
                (Activity::DMA, watches.waits.dma.take()),
                (Activity::ENGINE, watches.waits.engine.take()),
            ] {
                if lap.ticks > 0 {
                    self.record(step, op, activity, core, lap)?;
                }
            }
        }
        Ok(())
    }

    /// Tells the host of the spans that are left.
    pub fn flush(&mut self, step: &mut Step<'_, '_>) -> Result<(), Failure> {
        let count = core::mem::take(&mut self.pending);
        self.sent += count;
        if count > 0 { step.pages.mailbox.send(&Event::Timed(count)) } else { Ok(()) }
    }

    fn record(
        &mut self,
        step: &mut Step<'_, '_>,
        op: u32,
        activity: Activity,
        core: usize,
        Lap { first, last, ticks }: Lap,
    ) -> Result<(), Failure> {
        if self.pending == self.capacity {
            self.flush(step)?;
            let is_read = || self.buffer.acknowledged() == self.sent;
            step.pages.mailbox.wait_for(|_| Ok(is_read().then_some(())))?;
        }
        let zero = self.op_start - self.step_start;
        let core = core as u64;
        let span = TimedSpan { op, activity, core, start: zero + first, end: zero + last, ticks };
        self.buffer.set(self.pending, &span).ok_or(Failure::BadStep)?;
        self.pending += 1;
        Ok(())
    }
}
