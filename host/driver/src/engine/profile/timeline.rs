//! Collects one chip's spans while a step runs, checks them, and groups them by operation.

use std::collections::HashMap;

use forebay_shared::device::{Activity, TimedSpan, TimelineBuffer};
use forebay_shared::plan::Chip;
use forebay_shared::program::{ExpertSet, PageId};

use super::OpCost;
use super::labels::{Labels, OpLabel};
use super::work::WorkCounter;
use crate::engine::step::StepInput;

/// An operation that ran.
pub struct TimedOp<'a> {
    pub label: &'a OpLabel,
    pub spans: &'a [TimedSpan],
    pub cost: OpCost,
}

/// What the board has reported of the step that runs.
#[derive(Default)]
pub struct Timeline {
    spans: Vec<TimedSpan>,
    /// A trace shows each span. A profile needs only an operation's longest of each activity.
    keeps_all: bool,
    /// The spans that were read, kept or not.
    read_spans: u32,
    /// By the first page of each layer's first stack.
    chosen: HashMap<PageId, ExpertSet>,
}

impl Timeline {
    pub fn new(keeps_all: bool) -> Self {
        Self { keeps_all, ..Self::default() }
    }

    pub fn choose_experts(&mut self, layer: PageId, experts: ExpertSet) {
        self.chosen.insert(layer, experts);
    }

    /// Copies `count` spans out, and frees the buffer. `None` if a step of `ops` operations on
    /// `cores` cores cannot have them.
    pub fn read(
        &mut self,
        buffer: TimelineBuffer<'_>,
        count: u32,
        ops: u32,
        cores: u32,
    ) -> Option<()> {
        let cores = u64::from(cores);
        // One for the operation, and for each core its work and its two waits.
        let most = u64::from(ops) * (1 + 3 * cores);
        (count > 0 && u64::from(self.read_spans) + u64::from(count) <= most).then_some(())?;
        self.read_spans = self.read_spans.checked_add(count)?;
        for index in 0..count {
            let span = buffer.get(index)?;
            let is_in_order = self.spans.last().is_none_or(|last| last.op <= span.op);
            let is_known = span.op < ops && span.core < cores && span.activity.is_known();
            (is_in_order && is_known).then(|| self.add(span))?;
        }
        buffer.acknowledge(self.read_spans);
        Some(())
    }

    fn add(&mut self, span: TimedSpan) {
        let mut same_op =
            self.spans.iter_mut().rev().take_while(|it| !self.keeps_all && it.op == span.op);
        match same_op.find(|it| it.activity == span.activity) {
            Some(kept) => kept.ticks = kept.ticks.max(span.ticks),
            None => self.spans.push(span),
        }
    }

    pub fn ops<'a>(
        &'a self,
        labels: &'a Labels,
        chip: &Chip,
        input: &StepInput,
    ) -> Vec<TimedOp<'a>> {
        let labels = labels.of_program(input.program);
        let mut counter = WorkCounter::new(chip, input, &self.chosen);
        let timed = |spans: &'a [TimedSpan]| {
            let of = |activity| spans.iter().filter(move |span| span.activity == activity);
            let longest = |activity| of(activity).map(|span| span.ticks).max().unwrap_or(0);
            let whole = of(Activity::OPERATION).next();
            let cost = OpCost {
                calls: 1,
                ticks: whole.map_or(0, |span| span.end.saturating_sub(span.start)),
                page_wait_ticks: longest(Activity::OPERATION),
                dma_wait_ticks: longest(Activity::DMA),
                engine_wait_ticks: longest(Activity::ENGINE),
                ..counter.count(spans[0].op)
            };
            TimedOp { label: &labels[spans[0].op as usize], spans, cost }
        };
        self.spans.chunk_by(|a, b| a.op == b.op).map(timed).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn a_profile_keeps_the_longest_wait_and_a_trace_that_of_each_core() {
        let wait = |op, ticks| TimedSpan {
            op,
            ticks,
            activity: Activity::DMA,
            ..bytemuck::Zeroable::zeroed()
        };
        for (keeps_all, expected) in [(false, &[7, 1][..]), (true, &[3, 7, 5, 1])] {
            let mut timeline = Timeline::new(keeps_all);
            for span in [wait(0, 3), wait(0, 7), wait(0, 5), wait(1, 1)] {
                timeline.add(span);
            }
            assert_eq!(Vec::from_iter(timeline.spans.iter().map(|span| span.ticks)), expected);
        }
    }

    #[test]
    fn spans_that_a_step_cannot_have_are_refused() {
        let words = [const { AtomicU32::new(0) }; 128];
        let buffer = TimelineBuffer::after(&words, 0).unwrap();
        let read = |spans: &[TimedSpan], count| {
            (0..).zip(spans).for_each(|(index, span)| buffer.set(index, span).unwrap());
            Timeline::default().read(buffer, count, 2, 1).is_some()
        };
        let good = TimedSpan { op: 1, ..bytemuck::Zeroable::zeroed() };
        assert!(read(&[good; 8], 8) && buffer.acknowledged() == 8);
        assert!(!read(&[good; 9], 9) && !read(&[], 0) && !read(&[], u32::MAX));
        for bad in [
            TimedSpan { op: 0, ..good },
            TimedSpan { op: 2, ..good },
            TimedSpan { core: 1, ..good },
            TimedSpan { activity: bytemuck::cast(4u32), ..good },
        ] {
            assert!(!read(&[good, bad], 2), "{bad:?}");
        }
    }
}
