//! Hands out what a step has yielded: the scores of a prompt, then the tokens of its answer.
//!
//! Logits stay in the engine's results until they are asked for, so nothing piles up.

use std::time::Instant;

use forebay_driver::engine::Engine;

use super::slot::TARGET_MODEL;
use super::{Finish, Scheduler, SequenceSlot};
use crate::error::Error;
use crate::sampler::{Token, TokenKind, check_finite};

/// The most forced tokens and cached scores that a request hands out between two steps. It bounds
/// what a caller that takes them all has to hold.
const MAX_ROWLESS_TOKENS: usize = 256;
/// A step with more rows than this and one more would count as a prompt's, and take the place of
/// the snapshot of recurrent state from which a chat's next turn goes on.
const MAX_RECURRENT_FORCED_TOKENS: usize = 15;

impl Scheduler {
    /// The request's next token. `None` if that takes another step, or the request has finished.
    /// An error finishes this request alone.
    pub fn take(&mut self, engine: &Engine, slot: SequenceSlot) -> Result<Option<Token>, Error> {
        let index = self.index(slot);
        let taken = match &self.running[index] {
            running if running.finish.is_some() => return Ok(None),
            running if running.is_scoring() => self.take_score(engine, index),
            _ => self.take_answer(engine, index),
        };
        taken.inspect_err(|_| self.running[index].finish = Some(Finish::Failed))
    }

    /// The same for a caller that wants only the ids of the answer.
    #[cfg(any(feature = "cli", test))]
    pub fn next_token(
        &mut self,
        engine: &Engine,
        slot: SequenceSlot,
    ) -> Result<Option<u32>, Error> {
        while let Some(token) = self.take(engine, slot)? {
            if token.kind == TokenKind::Answer {
                return Ok(Some(token.id));
            }
        }
        Ok(None)
    }

    fn take_score(&mut self, engine: &Engine, index: usize) -> Result<Option<Token>, Error> {
        let running = &mut self.running[index];
        let next = running.unscored.start;
        let top_k = running.request.scoring.map_or(0, |scoring| scoring.top_k);
        let token = if let Some(result) = running.score_results.next() {
            self.logits.resize(self.limits.vocabulary, 0.0);
            engine.read_result(result, &mut self.logits);
            check_finite(&self.logits)?;
            let token = Token::new(running.tokens[next], TokenKind::Prompt);
            let token = token.scored(&self.logits, top_k);
            self.scores.insert(running.context(), &token);
            token
        } else if running.rowless_tokens < MAX_ROWLESS_TOKENS
            && let Some(token) = self.scores.get(&running.tokens, next, top_k)
        {
            self.logits.clear();
            running.rowless_tokens += 1;
            running.is_waiting = true;
            token
        } else {
            return Ok(None);
        };
        running.unscored.start += 1;
        running.update_finish(self.limits.context);
        Ok(Some(token))
    }

    /// Draws a token or takes a forced one, and follows it in the tree of draft tokens.
    fn take_answer(&mut self, engine: &Engine, index: usize) -> Result<Option<Token>, Error> {
        let started = Instant::now();
        let running = &mut self.running[index];
        let is_forced = !running.chain.forced_tokens().is_empty();
        let node = running.node.take();
        let max_rowless_tokens = match engine.is_recurrent(TARGET_MODEL) {
            false => MAX_ROWLESS_TOKENS,
            true if running.is_prefilled => MAX_RECURRENT_FORCED_TOKENS,
            true => 0,
        };
        let mut token = if !running.request.needs_all_logits()
            && running.rowless_tokens < max_rowless_tokens
            && let Some(id) = running.chain.take_forced(self.limits.vocabulary)
        {
            self.logits.clear();
            running.rowless_tokens += 1;
            Token::new(id, TokenKind::Answer)
        } else if let Some(node) = node {
            self.draw(engine, index, node)?
        } else {
            return Ok(None);
        };

        let running = &mut self.running[index];
        let stop_tokens = running.request.stop_tokens.as_ref().unwrap_or(&self.stop_tokens);
        if stop_tokens.contains(&token.id) {
            token.kind = TokenKind::Stop;
        } else {
            running.chain.accept(&running.tokens, token.id)?;
        }
        running.node = node.and_then(|node| running.tree.child(node, token.id));
        // A forced token says nothing of how well drafts do, or of what a step yields.
        if let Some(node) = node.filter(|_| !is_forced) {
            self.proposer.learn(running, node, token.id);
            self.timing.accepted_tokens += usize::from(running.node.is_some());
            let is_candidate = |child: usize| running.tree.is_candidate(&running.tree.nodes[child]);
            self.timing.accepted_candidates += usize::from(running.node.is_some_and(is_candidate));
            if self.was_decoding {
                self.proposer.cost_model.record_token();
            }
        }
        running.tokens.push(token.id);
        running.highest_token = running.highest_token.max(token.id);
        self.timing.forced_tokens += usize::from(is_forced);
        if running.is_prefilled && (self.was_decoding || is_forced) {
            self.timing.decode_tokens += 1;
            self.timing.tokens_after_prefill += 1;
            self.timing.decode += started.elapsed();
        }
        match token.kind {
            TokenKind::Stop => running.finish = Some(Finish::StopToken),
            _ => running.update_finish(self.limits.context),
        }
        Ok(Some(token))
    }

    fn draw(&mut self, engine: &Engine, index: usize, node: usize) -> Result<Token, Error> {
        let running = &mut self.running[index];
        let result = running.first_result + node;
        self.logits.resize(self.limits.vocabulary, 0.0);
        engine.read_result(result, &mut self.logits);
        check_finite(&self.logits)?;
        let drawn = running.chain.draw(&mut self.logits, &mut self.candidates);
        // Reading the model's own logits again saves a second row of memory.
        if running.chain.edits_logits() {
            engine.read_result(result, &mut self.logits);
        }
        let token = Token::new(drawn?, TokenKind::Answer);
        Ok(match running.request.logprobs {
            Some(top_k) => token.scored(&self.logits, top_k),
            None => token,
        })
    }
}
