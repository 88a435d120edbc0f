//! The prefix cache's tier on the disk: loads prompts before a step, and stores them after it.
//!
//! A prompt is on the disk before its first token is drawn, so an answer proves that it is kept.
//! Answers are stored only when they come back in a prompt, and so decoding never waits for a write.

use forebay_driver::engine::{BatchEntry, Engine, EngineError};

use super::request::ModelLimits;
use super::running::Running;
use super::timing::Timing;
use crate::disk_cache::{Cursor, DiskCache};

pub(crate) struct DiskTier {
    pub cache: DiskCache,
    /// Those of the draft model, if the engine holds one.
    pub draft: Option<ModelLimits>,
}

/// A request's progress in the tier.
#[derive(Debug, Default)]
pub(super) struct OnDisk {
    /// While its prompt is prefilled.
    cursor: Option<Cursor>,
    /// The tokens that its sequence held when the cursor last saw it.
    held: usize,
    /// Whether a step has computed any of its tokens.
    has_begun: bool,
    has_prefilled_draft: bool,
    /// The length that the next step must not pass.
    pub step_end: Option<usize>,
}

impl DiskTier {
    /// Each sequence must have been rolled back to a prefix of its request's tokens.
    pub(super) fn before_step(
        &mut self,
        engine: &mut Engine,
        requests: &mut [Running],
        timing: &mut Timing,
    ) -> Result<(), EngineError> {
        for running in requests.iter_mut().filter(|running| running.is_active()) {
            if engine.tokens(running.slot.sequence()).len() < running.request.prompt.len() {
                self.prepare_prefill(engine, running, timing)?;
            } else {
                running.on_disk.step_end = None;
                self.prefill_draft(engine, running)?;
            }
        }
        Ok(())
    }

    pub(super) fn after_step(
        &mut self,
        engine: &mut Engine,
        running: &mut Running,
    ) -> Result<(), EngineError> {
        let Running { on_disk, request, slot, .. } = running;
        on_disk.has_begun = true;
        on_disk.held = engine.tokens(slot.sequence()).len();
        if let Some(cursor) = &mut on_disk.cursor {
            cursor.store(&mut self.cache, engine, slot.sequence(), &request.prompt)?;
        }
        on_disk.cursor.take_if(|_| on_disk.held >= request.prompt.len());
        Ok(())
    }

    fn prepare_prefill(
        &mut self,
        engine: &mut Engine,
        running: &mut Running,
        timing: &mut Timing,
    ) -> Result<(), EngineError> {
        // The last token is computed for its logits, and so is each that a score needs.
        let limit = running.context().len().min(running.request.prompt.len()) - 1;
        let Running { on_disk, request, slot, cached_tokens, .. } = running;
        let sequence = slot.sequence();
        let before = engine.tokens(sequence).len();
        // Requests ahead of one that has not begun may have stored its prefix meanwhile.
        let was_queued = !on_disk.has_begun && on_disk.step_end > Some(before);
        // A restarted board has lost its tokens.
        let is_stale = was_queued || before != on_disk.held;
        let mut cursor = match on_disk.cursor.take().filter(|_| !is_stale) {
            Some(cursor) => cursor,
            None => Cursor::load(&mut self.cache, engine, sequence, &request.prompt, limit)?,
        };
        on_disk.held = engine.tokens(sequence).len();
        if !on_disk.has_begun {
            *cached_tokens = on_disk.held;
            timing.disk_cached_tokens += on_disk.held.saturating_sub(before);
        }
        // With a long backlog, such as the last turn's answer, it sits out some steps of the others.
        let is_ready = cursor.store_backlog(&mut self.cache, engine, sequence, &request.prompt)?;
        on_disk.step_end =
            Some(if is_ready { cursor.step_end(engine, sequence) } else { on_disk.held });
        on_disk.cursor = Some(cursor);
        Ok(())
    }

    /// Takes the draft model through the prompt, before it would catch up in its own chunks.
    fn prefill_draft(
        &mut self,
        engine: &mut Engine,
        running: &mut Running,
    ) -> Result<(), EngineError> {
        let prompt = &running.request.prompt;
        let takes_prompt = self.draft.is_some_and(|draft| {
            prompt.len() < draft.context && (running.highest_token as usize) < draft.vocabulary
        });
        if !takes_prompt || std::mem::replace(&mut running.on_disk.has_prefilled_draft, true) {
            return Ok(());
        }
        let sequence = running.slot.draft_sequence();
        running.in_draft.roll_back(engine, sequence, &running.tokens, &[]);
        let mut cursor = Cursor::load(&mut self.cache, engine, sequence, prompt, prompt.len())?;
        loop {
            cursor.store(&mut self.cache, engine, sequence, prompt)?;
            let held = engine.tokens(sequence).len();
            if held >= prompt.len() {
                return Ok(());
            }
            let chunk_end = prompt.len().min(held + engine.planned().chunk as usize);
            let end = chunk_end.min(cursor.step_end(engine, sequence));
            engine.step(&[BatchEntry::new(sequence, &prompt[held..end], 0)])?;
        }
    }
}
