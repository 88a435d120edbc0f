//! Keeps a conversation inside the context and the memory for text, by dropping its oldest turns.
//!
//! What follows the system prompt must then be prefilled again. So half of the room is freed at once,
//! and the next turns find their prefix cached.

use std::ops::Range;

use super::share::TextShare;
use crate::chat::{ChatCodec, ChatMessage, Conversation, Encoded, Role};
use crate::cli::console::tell;
use crate::{Error, ErrorKind};

/// The room that a prompt has.
pub(super) struct Room<'a> {
    pub codec: &'a ChatCodec,
    pub share: TextShare,
    pub context: usize,
    pub max_tokens: Option<usize>,
}

/// Where each turn starts. A turn is a message of the user's, and its answer.
fn turn_starts(messages: &[ChatMessage]) -> impl Iterator<Item = usize> {
    (0..messages.len()).filter(|&index| messages[index].role == Role::User)
}

/// The turns before the one that waits for its answer.
fn past_turns(messages: &[ChatMessage]) -> usize {
    turn_starts(messages).count().saturating_sub(1)
}

/// The messages of the `count` oldest turns.
fn oldest(messages: &[ChatMessage], count: usize) -> Range<usize> {
    let start = |turn| turn_starts(messages).nth(turn).unwrap_or(messages.len());
    start(0)..start(count)
}

pub(super) fn last_turn_start(messages: &[ChatMessage]) -> Option<usize> {
    turn_starts(messages).last()
}

/// The fewest of `turns` that are `enough`, or else the end of the range.
fn fewest(turns: Range<usize>, mut is_enough: impl FnMut(usize) -> bool) -> usize {
    let counts: Vec<_> = turns.clone().collect();
    counts.get(counts.partition_point(|&count| !is_enough(count))).map_or(turns.end, |&it| it)
}

fn is_short_of_memory(error: &Error) -> bool {
    error.kind() == ErrorKind::DoesNotFit
}

impl Room<'_> {
    /// The prompt for the answer to the last message. A message that would not fit even alone is
    /// refused, and displaces nothing from the context.
    pub fn encode(&self, conversation: &mut Conversation) -> Result<Encoded, Error> {
        if !self.share.holds(&conversation.messages) {
            let messages = &conversation.messages;
            let is_enough = |count| self.share.is_roomy(messages, oldest(messages, count));
            let count = fewest(0..past_turns(messages), is_enough);
            self.drop_oldest(conversation, count, true);
        }
        self.encode_dropping(conversation).map_err(|error| {
            if !error.is_too_many_tokens() && !is_short_of_memory(&error) {
                return error;
            }
            // A chat's room for text follows from its context.
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            Error::usage(format!("{cause}\nshorten the message, or raise --context"))
        })
    }

    /// What an answer is sure to have, unless the system prompt and the message take it.
    fn answer_tokens(&self) -> usize {
        self.max_tokens.map_or(self.context / 4, |tokens| tokens.min(self.context / 2))
    }

    fn encode_dropping(&self, conversation: &mut Conversation) -> Result<Encoded, Error> {
        let turns = past_turns(&conversation.messages);
        let max_prompt = self.context - if turns == 0 { 0 } else { self.answer_tokens() };
        let is_for_memory = match self.encode_without(conversation, 0, max_prompt) {
            Err(error) if turns > 0 && error.is_too_many_tokens() => false,
            Err(error) if turns > 0 && is_short_of_memory(&error) => true,
            outcome => return outcome,
        };
        let alone = self.encode_without(conversation, turns, self.context);
        let count = match alone.map(|encoded| encoded.prompt.len()) {
            Ok(alone) => {
                let half_full = alone + max_prompt.saturating_sub(alone) / 2;
                let min_count = if is_for_memory { turns.div_ceil(2) } else { 1 };
                fewest(min_count..turns, |count| {
                    self.encode_without(conversation, count, half_full).is_ok()
                })
            }
            // Turns that are only set aside still take their memory.
            Err(error)
                if is_short_of_memory(&error) && self.share.is_crowded(&conversation.messages) =>
            {
                turns
            }
            Err(error) => return Err(error),
        };
        self.drop_oldest(conversation, count, is_for_memory);
        self.encode_without(conversation, 0, self.context)
    }

    /// Encodes into `max_tokens` at most, as if the `count` oldest turns were gone.
    fn encode_without(
        &self,
        conversation: &mut Conversation,
        count: usize,
        max_tokens: usize,
    ) -> Result<Encoded, Error> {
        let limits = self.share.limits(&conversation.messages, max_tokens);
        let range = oldest(&conversation.messages, count);
        let set_aside: Vec<_> = conversation.messages.drain(range.clone()).collect();
        let encoded = self.codec.encode(conversation, limits);
        conversation.messages.splice(range.start..range.start, set_aside);
        encoded
    }

    fn drop_oldest(&self, conversation: &mut Conversation, count: usize, is_for_memory: bool) {
        let messages = &mut conversation.messages;
        let range = oldest(messages, count);
        let kept = if range.start > 0 { ", and kept the system prompt" } else { "" };
        messages.drain(range);
        messages.shrink_to_fit();
        let what = match is_for_memory {
            true => "the memory for text".to_owned(),
            false => format!("the context of {} tokens", self.context),
        };
        let turns = match count {
            0 => return,
            1 => "oldest turn".to_owned(),
            _ => format!("{count} oldest turns"),
        };
        tell(format_args!("({what} is full: dropped the {turns}{kept}; --context raises it)"));
    }
}
