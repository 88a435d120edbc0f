//! Turns a conversation's messages into the values that its template expects.

use std::borrow::Cow;
use std::collections::VecDeque;

use forebay_text::map_bytes;
use minijinja::value::ValueKind;

use super::conversation::{Conversation, Ending};
use super::dialect::{Dialect, PastCalls};
use super::family::{LLAMA, PastIds};
use super::json::{Json, field, json_text, parsed_bytes, text_bytes};
use super::message::{ChatMessage, Role, ToolCall};

/// Marks the end of a message that the model continues. It is transformers' word, which some
/// templates look for.
pub(super) const CONTINUE_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// The tags and the instructions around a text that is rewritten.
const FRAME_BYTES: usize = 512;

/// An upper bound on the heap that [`values`] takes, with the variables beside them.
pub(super) fn values_bytes(conversation: &Conversation, dialect: &Dialect) -> usize {
    /// A text that is joined is held as its parts, in a buffer that doubles, and as a value.
    const COPIES: usize = 4;
    let each = |message: &ChatMessage| {
        let call = |call: &ToolCall| {
            let maps = 2 * map_bytes(3, call.id.len() + call.name.len());
            maps + parsed_bytes(call.arguments.as_bytes())
        };
        let texts = [&message.tool_call_id, &message.name].into_iter().flatten().count();
        let reasoning = message.reasoning.as_ref().map_or(0, |_| 10);
        map_bytes(2 + texts + reasoning, message.content.len() + message.other_bytes())
            + message.tool_calls.iter().map(call).sum::<usize>()
    };
    let tools = conversation.offered_tools();
    let offer = match dialect.reads_tools {
        true => 2 * size_of::<Json>() * tools.len(),
        false => {
            COPIES * tools.iter().map(|it| text_bytes(&it.definition) + FRAME_BYTES).sum::<usize>()
        }
    };
    let names = conversation.variables.keys().map(String::len).sum::<usize>();
    let variables = 2 * map_bytes(conversation.variables.len(), names);

    let messages = &conversation.messages;
    let is_rewritten = |run: &&[ChatMessage]| {
        let first = &run[0];
        let is_last = run.as_ptr_range().end == messages.as_ptr_range().end;
        run.len() > 1
            || !first.tool_calls.is_empty()
            || (first.role == Role::Tool && dialect.past_calls == PastCalls::Inlined)
            || (first.role == Role::System && !dialect.reads_tools && !tools.is_empty())
            || (is_last && conversation.ending == Ending::Continue)
    };
    let text = |it: &ChatMessage| {
        let calls = it.tool_calls.iter().map(|call| call.text_bytes() + FRAME_BYTES);
        FRAME_BYTES + it.content.len() + it.other_bytes() + calls.sum::<usize>()
    };
    let rewritten = runs(conversation, dialect).filter(is_rewritten);
    let largest = rewritten.map(|run| run.iter().map(text).sum()).max().unwrap_or(0);
    messages.iter().map(each).sum::<usize>() + COPIES * largest + offer + variables
}

/// The messages that become one: the leading system messages, and a late one that the template
/// would not show, with the user's beside it.
fn runs<'a>(
    conversation: &'a Conversation,
    dialect: &Dialect,
) -> impl Iterator<Item = &'a [ChatMessage]> {
    let mut rest = conversation.messages.as_slice();
    let mut is_first = true;
    std::iter::from_fn(move || {
        let is_leading = std::mem::take(&mut is_first) && rest.first()?.role == Role::System;
        let joins = |pair: &&[ChatMessage]| match [pair[0].role, pair[1].role] {
            _ if conversation.keeps_system_messages_apart => false,
            roles if is_leading => roles == [Role::System; 2],
            [Role::System, Role::System | Role::User] | [Role::User, Role::System] => {
                !dialect.takes_late_system
            }
            _ => false,
        };
        rest.split_off(..1 + rest.windows(2).take_while(joins).count())
    })
}

pub(super) fn values(conversation: &Conversation, dialect: &Dialect) -> Vec<Json> {
    let messages = &conversation.messages;
    let mut history = History {
        dialect,
        values: Vec::with_capacity(messages.len() + 1),
        calls: 0,
        unanswered: VecDeque::new(),
        deferred: VecDeque::new(),
    };
    let mut offer = offer(conversation, dialect);
    for run in runs(conversation, dialect) {
        let first = &run[0];
        let is_late_system = first.role == Role::System && !history.values.is_empty();
        let role =
            if is_late_system && !dialect.takes_late_system { Role::User } else { first.role };
        let mut content = Cow::from(&first.content);
        for message in &run[1..] {
            content.to_mut().extend(["\n\n", &message.content]);
        }
        match offer.take() {
            Some(offer) if role == Role::System => content.to_mut().extend(["\n\n", &offer]),
            Some(offer) => history.push_text(Role::System, &offer),
            None => {}
        }
        let is_last = run.as_ptr_range().end == messages.as_ptr_range().end;
        if is_last && conversation.ending == Ending::Continue {
            content.to_mut().push_str(CONTINUE_TAG);
        }
        history.push(role, content, first);
    }
    history.push_deferred();
    if dialect.family.past_ids == PastIds::Positional {
        sort_results(&mut history.values);
    }
    history.values
}

/// Puts neighbouring results in the order of their calls, which [`History::open`] has numbered.
fn sort_results(messages: &mut [Json]) {
    let id = |message: &Json| field(message, "tool_call_id");
    for results in messages.chunk_by_mut(|one, next| id(one).is_some() && id(next).is_some()) {
        results.sort_by_key(id);
    }
}

/// The tools in words, for a template that does not read them.
fn offer(conversation: &Conversation, dialect: &Dialect) -> Option<String> {
    let tools = conversation.offered_tools();
    if dialect.reads_tools || tools.is_empty() {
        return None;
    }
    let list: String = tools.iter().map(|tool| json_text(&tool.function()) + "\n").collect();
    let arguments = Json::from_pairs([("a parameter", "its value")]);
    let example = dialect.family.write([("0", "its name", arguments)].into_iter());
    let example = example.replace("\":\"", "\": \"");
    Some(format!(
        "You can use these functions:\n{list}\nTo use one of these functions, answer with\n{example}\n\
         and wait for its result. If none of them is needed, answer in words."
    ))
}

struct History<'a> {
    dialect: &'a Dialect,
    values: Vec<Json>,
    /// So far.
    calls: usize,
    /// The last calls that have no result yet: the id that each came with, and the one it was given.
    unanswered: VecDeque<(&'a str, Cow<'a, str>)>,
    /// Where a message can have only one call, the others wait here, each for its result.
    deferred: VecDeque<&'a ToolCall>,
}

impl<'a> History<'a> {
    fn push_text(&mut self, role: Role, content: &str) {
        self.values.push(Json::from_pairs([("role", role.name()), ("content", content)]));
    }

    fn push(&mut self, role: Role, mut content: Cow<str>, message: &'a ChatMessage) {
        let dialect = self.dialect;
        let is_inlined = dialect.past_calls == PastCalls::Inlined;
        if role == Role::Tool && is_inlined {
            return self
                .push_text(Role::User, &format!("<tool_response>\n{content}\n</tool_response>"));
        }
        let mut call_id = message.tool_call_id.as_deref().map(Cow::from);
        if role == Role::Tool {
            call_id = self.answer(call_id);
        } else {
            self.push_deferred();
            self.unanswered.clear();
        }

        let mut calls = &message.tool_calls[..];
        let mut reasoning = message.reasoning.as_deref().map(Json::from);
        if is_inlined || dialect.past_calls == PastCalls::Written {
            if !calls.is_empty() {
                let gap = if is_inlined && !content.is_empty() { "\n" } else { "" };
                content.to_mut().extend([gap, &self.write(std::mem::take(&mut calls))]);
            }
        } else if !calls.is_empty() && (dialect.has_channels || *dialect.family == LLAMA) {
            self.deferred.extend(&calls[1..]);
            calls = &calls[..1];
            if let Some(thought) =
                reasoning.as_mut().filter(|_| dialect.has_channels && !content.is_empty())
            {
                *thought =
                    format!("{thought}\n\n{}", std::mem::take(&mut content)).trim_start().into();
            }
        }

        let mut fields = vec![("role", role.name().into()), ("content", Json::from(&*content))];
        if let Some(reasoning) = reasoning {
            let names = ["reasoning_content"].iter();
            let others = dialect.reasoning_names.iter().filter(|_| reasoning.is_true());
            fields.extend(names.chain(others).map(|&name| (name, reasoning.clone())));
            if dialect.has_thinking_parts && reasoning.is_true() {
                let part =
                    |kind: &str, text| Json::from_pairs([("type", kind.into()), (kind, text)]);
                fields[1].1 =
                    vec![part("thinking", reasoning), part("text", fields[1].1.clone())].into();
            }
        }
        fields.extend(call_id.map(|id| ("tool_call_id", Json::from(&*id))));
        fields.extend(message.name.as_deref().map(|name| ("name", name.into())));
        fields.extend((!calls.is_empty()).then(|| ("tool_calls", self.call_values(calls))));
        self.values.push(Json::from_pairs(fields));
    }

    /// The id under which the template knows the call that a result answers. A result with no such
    /// id answers the first call that is open.
    fn answer(&mut self, id: Option<Cow<'a, str>>) -> Option<Cow<'a, str>> {
        let is_named = |other: &str| id.as_deref() == Some(other);
        let mut open = self.unanswered.iter().position(|(given, _)| is_named(given));
        if open.is_none() {
            let first = self.unanswered.is_empty().then_some(0);
            let index = self.deferred.iter().position(|call| is_named(&call.id)).or(first);
            if let Some(call) = index.and_then(|index| self.deferred.remove(index)) {
                self.push_call(call);
                open = Some(self.unanswered.len() - 1);
            }
        }
        let answered = self.unanswered.remove(open.unwrap_or(0)).map(|(_, id)| id);
        match self.dialect.family.past_ids {
            PastIds::Any => id,
            PastIds::Kimi | PastIds::Positional => answered.or(id),
            PastIds::Mistral => {
                answered.or_else(|| Some(mistral_id(&id.unwrap_or_default(), 0).into()))
            }
        }
    }

    fn push_deferred(&mut self) {
        while let Some(call) = self.deferred.pop_front() {
            self.push_call(call);
        }
    }

    fn push_call(&mut self, call: &'a ToolCall) {
        let calls = self.call_values(std::slice::from_ref(call));
        let fields = [("role", "assistant".into()), ("content", "".into()), ("tool_calls", calls)];
        self.values.push(Json::from_pairs(fields));
    }

    fn open(&mut self, call: &'a ToolCall) -> Cow<'a, str> {
        let id = match self.dialect.family.past_ids {
            PastIds::Any => Cow::from(&call.id),
            PastIds::Mistral => mistral_id(&call.id, self.calls).into(),
            PastIds::Kimi => format!("functions.{}:{}", call.name, self.calls).into(),
            PastIds::Positional => format!("{:09}", self.calls).into(),
        };
        self.calls += 1;
        self.unanswered.push_back((&call.id, id.clone()));
        id
    }

    fn call_values(&mut self, calls: &'a [ToolCall]) -> Json {
        let value = |call: &'a ToolCall| {
            Json::from_pairs([
                ("id", Json::from(&*self.open(call))),
                ("type", "function".into()),
                ("function", self.function(call)),
            ])
        };
        calls.iter().map(value).collect::<Vec<_>>().into()
    }

    fn function(&self, call: &ToolCall) -> Json {
        Json::from_pairs([("name", call.name.as_str().into()), ("arguments", self.arguments(call))])
    }

    fn write(&mut self, calls: &'a [ToolCall]) -> String {
        if self.dialect.past_calls == PastCalls::Inlined {
            let call =
                |call| format!("<tool_call>\n{}\n</tool_call>", json_text(&self.function(call)));
            return calls.iter().map(call).collect::<Vec<_>>().join("\n");
        }
        let ids: Vec<_> = calls.iter().map(|call| self.open(call)).collect();
        let calls =
            ids.iter().zip(calls).map(|(id, call)| (&**id, &*call.name, self.arguments(call)));
        self.dialect.family.write(calls)
    }

    fn arguments(&self, call: &ToolCall) -> Json {
        let parse = |text: &str| match text.trim() {
            "" => Some(Json::from(())),
            text => serde_json::from_str::<Json>(text).ok(),
        };
        let once = parse(&call.arguments).unwrap_or_else(|| call.arguments.as_str().into());
        // Some clients encode the text a second time.
        let twice = once.as_str().and_then(parse);
        let is_as_given = twice.is_none() && !once.is_none();
        let value = twice.filter(|it| it.is_none() || it.kind() == ValueKind::Map).unwrap_or(once);
        let value = match value.kind() {
            ValueKind::None => Json::from_pairs::<_, &str, Json>([]),
            ValueKind::Map => value,
            _ if self.dialect.takes_any_arguments => value,
            _ => Json::from_pairs([("arguments", value)]),
        };
        match self.dialect.past_calls {
            PastCalls::Texts if is_as_given => call.arguments.as_str().into(),
            PastCalls::Texts => json_text(&value).into(),
            _ => value,
        }
    }
}

/// The same in every request, so that the prefix cache holds.
fn mistral_id(id: &str, index: usize) -> String {
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    // FNV-1a.
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = id.bytes().chain((index as u64).to_le_bytes()).fold(0xcbf2_9ce4_8422_2325, step);
    format!("{:09x}", hash >> 28)
}
