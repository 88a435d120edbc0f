//! The grammar that holds an answer: its reasoning is free, its content has the response format, and
//! its calls are written as the model's family writes them, with arguments that fit their schemas.

mod arguments;
mod bare;
mod calls;
mod gemma;
mod lark;

pub(super) use self::bare::is_quoted;
use self::calls::Calls;
use self::lark::{ANY_TEXT, Lark, any_of, literal, without};
use super::family::{Family, HARMONY, LLAMA};
use super::reply::thinking_markers;
use super::tool::Tool;
use crate::error::{Error, ErrorKind};
use crate::grammar::Grammar;
use crate::tokenizer::Tokenizer;

/// What a template puts between the reasoning and the answer.
const GAP: &str = r"/\n{1,2}/?";

/// Where the answer stands when the model takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    /// At its start, and it may not reason.
    Plain,
    /// At its start, where it may reason between these markers.
    MayReason([&'static str; 2]),
    /// In reasoning that this marker ends.
    Reasoning(&'static str),
    /// In content that was written for the model.
    Content,
    /// This many bytes into a call.
    Call(usize),
}

/// What is asked of an answer.
pub(super) struct Constraint<'a> {
    pub family: &'static Family,
    pub special_markers: &'a [(u32, &'static str)],
    pub opening: Opening,
    /// Those that may be called.
    pub tools: &'a [Tool],
    pub requires_call: bool,
    pub is_one_call: bool,
    pub format: Option<&'a Grammar>,
}

impl Constraint<'_> {
    /// `None` if the answer is free.
    ///
    /// What is strict must be enforced. The other tools are held to as much as can be, in a part of
    /// `room`: to their schemas, or to any arguments, or only to the start that the prompt has.
    pub fn grammar(&self, tokenizer: &Tokenizer, room: usize) -> Result<Option<Grammar>, Error> {
        let is_strict = self.tools.iter().any(|tool| tool.is_strict);
        if !self.requires_call && !is_strict && self.format.is_none() {
            return Ok(None);
        }
        let build = |is_held: &dyn Fn(usize) -> bool| self.build(is_held, room / 4);
        if self.tools.is_empty() {
            let is_plain = matches!(self.opening, Opening::Plain) && *self.family != HARMONY;
            return if is_plain { Ok(self.format.cloned()) } else { build(&|_| true).map(Some) };
        }
        let within = |room: usize, grammar: Result<Grammar, Error>| {
            grammar.and_then(|grammar| grammar.memory(tokenizer, 0, room).map(|_| grammar))
        };
        let mut outcome = within(room / 2, build(&|_| true));
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Usage) {
            self.format.map_or(Ok(()), |format| format.check(room))?;
            let each = self.tools.iter().map(|tool| self.can_hold(tool, room));
            let can_hold = each.collect::<Result<Vec<_>, _>>()?;
            outcome = within(room / 2, build(&|index| can_hold[index]));
        }
        if outcome.is_ok() {
            return outcome.map(Some);
        }
        let only_strict = build(&|index| self.tools[index].is_strict);
        match self.opening {
            Opening::Call(_) if !is_strict => Ok(within(room / 4 * 3, only_strict).ok()),
            _ => only_strict.map(Some),
        }
    }

    /// A strict tool that cannot be held is an error.
    fn can_hold(&self, tool: &Tool, room: usize) -> Result<bool, Error> {
        let mut lark = Lark::new(self.special_markers, room / 4);
        let checked = arguments::arguments(&mut lark, self.family.arguments, tool, true)
            .and_then(|arguments| lark.finish(&format!("\"(\" {arguments} \")\"")))
            .and_then(|grammar| grammar.check(room / 4 * 3));
        match checked {
            Err(error) if tool.is_strict && error.kind() == ErrorKind::Usage => {
                Err(Error::usage(format!(
                    "the tool `{:.64}` is strict, but {error}\nchange its schema, or leave `strict` out",
                    tool.name()
                )))
            }
            Err(error) if tool.is_strict => Err(error),
            checked => Ok(checked.is_ok()),
        }
    }

    /// `is_held` gets the index of a tool.
    fn build(&self, is_held: &dyn Fn(usize) -> bool, max_bytes: usize) -> Result<Grammar, Error> {
        let mut lark = Lark::new(self.special_markers, max_bytes);
        let mut arguments = Vec::with_capacity(self.tools.len());
        for (index, tool) in self.tools.iter().enumerate() {
            // A name is copied before its rule is counted.
            lark.charge(2 * (tool.name().len() + 64))?;
            arguments.push(arguments::arguments(
                &mut lark,
                self.family.arguments,
                tool,
                is_held(index),
            )?);
        }
        let format = self.format.filter(|_| !self.requires_call).map(|it| lark.part(it.clone()));
        let start = match *self.family == HARMONY {
            true => self.channels(&mut lark, &arguments, format)?,
            false => self.answer(&mut lark, &arguments, format)?,
        };
        lark.finish(&start)
    }

    fn answer(
        &self,
        lark: &mut Lark,
        arguments: &[String],
        format: Option<String>,
    ) -> Result<String, Error> {
        let family = self.family;
        if self.tools.is_empty() {
            return self.after_reasoning(lark, &format.unwrap_or_default(), Vec::new());
        }
        let calls = Calls::new(self, lark, arguments)?;
        if let Opening::Call(written) = self.opening {
            return calls.after(lark, written);
        }
        // Any text up to a marker that opens calls, and those calls.
        let mut interruptions = Vec::new();
        for &opener in family.openers {
            let start = [family.begin, family.before_name].concat();
            let written = start.find(opener).map_or(0, |at| at + opener.len());
            interruptions.push(format!(
                "{} {}",
                lark.through(opener)?,
                calls.after(lark, written)?
            ));
        }
        if !self.requires_call && format.is_none() {
            return self.free_text(lark, &calls, interruptions);
        }

        let calls = match format.is_some() && *family == LLAMA {
            true => self.bare_call_beside_json(arguments),
            false => calls.after(lark, 0)?,
        };
        let body = lark.rule(&any_of(format.into_iter().chain([calls])))?;
        self.after_reasoning(lark, &body, interruptions)
    }

    /// `body`, after any reasoning. That may also end in one of the `interruptions`.
    fn after_reasoning(
        &self,
        lark: &mut Lark,
        body: &str,
        interruptions: Vec<String>,
    ) -> Result<String, Error> {
        let reasoning = |lark: &mut Lark, close| {
            let ended = format!("{} {GAP} {body}", lark.through(close)?);
            Ok::<_, Error>(any_of([ended].into_iter().chain(interruptions)))
        };
        Ok(match self.opening {
            Opening::Reasoning(close) => reasoning(lark, close)?,
            Opening::MayReason([open, close]) => {
                format!("{body} | {} {}", lark.text(open), reasoning(lark, close)?)
            }
            _ => body.to_owned(),
        })
    }

    /// Text that may end anywhere, with any reasoning in it, or go on as calls.
    fn free_text(
        &self,
        lark: &mut Lark,
        calls: &Calls,
        interruptions: Vec<String>,
    ) -> Result<String, Error> {
        if *self.family == LLAMA && self.opening == Opening::Plain {
            // An answer that starts with a brace is taken for a call.
            let opener = LLAMA.openers[0];
            let text = lark.terminal(&without(r"/\s*[^{\s](?s:.*)/", opener))?;
            return Ok(format!("{text} | ({})? {}", lark.text(opener), calls.after(lark, 0)?));
        }
        let tokens: Vec<_> = thinking_markers().filter_map(|it| lark.token(it)).collect();
        let reasoning = if tokens.is_empty() {
            String::new()
        } else {
            format!("({ANY_TEXT}? {})*", any_of(tokens))
        };
        Ok(format!(
            "{reasoning} {}",
            any_of([format!("{ANY_TEXT}?")].into_iter().chain(interruptions))
        ))
    }

    /// Llama's call starts as a format's JSON may. So it is cut into the same lexemes.
    fn bare_call_beside_json(&self, arguments: &[String]) -> String {
        let call = |(tool, arguments): (&Tool, &String)| {
            let name = serde_json::Value::from(tool.name()).to_string();
            let lexemes = ["{", "\"name\"", ":", &name, ",", "\"parameters\"", ":"].map(literal);
            format!("{} {arguments} \"}}\"", lexemes.join(" "))
        };
        any_of(self.tools.iter().zip(arguments).map(call))
    }

    /// gpt-oss's messages: each a header, which names a channel and perhaps a function, and a body.
    fn channels(
        &self,
        lark: &mut Lark,
        arguments: &[String],
        format: Option<String>,
    ) -> Result<String, Error> {
        // The parser would take this marker for a call.
        let text = lark.terminal(&without(ANY_TEXT, HARMONY.openers[0]))?;
        if self.opening == Opening::Content {
            return Ok(format.unwrap_or_else(|| format!("{text}?")));
        }
        let [channel, message] = ["<|channel|>", "<|message|>"].map(|it| lark.text(it));
        let constrain = lark.text("<|constrain|>json");
        let json = lark.rule(&format!("(\" json\" | \" \"? {constrain})? {message}"))?;
        let call = |(tool, arguments): (&Tool, &String)| {
            let recipient = format!(" to=functions.{}", tool.name());
            let before = format!("{} {channel} \"commentary\"", literal(&recipient));
            let after = format!("{channel} {}", literal(&format!("commentary{recipient}")));
            format!("({before} | {after}) {json} {arguments}")
        };
        let mut last: Vec<_> = self.tools.iter().zip(arguments).map(call).collect();
        let is_free = !self.requires_call && format.is_none();
        last.extend(is_free.then(|| format!("{channel} \"final\" {message} {text}?")));
        last.extend(format.map(|it| format!("{channel} \"final\" {json} {it}")));

        // Commentary for the user is content.
        let name = if is_free { "(\"analysis\" | \"commentary\")" } else { "\"analysis\"" };
        let next = lark.text("<|end|><|start|>assistant");
        let earlier = format!("{channel} {name} {message} {text}? {next}");
        Ok(match self.opening {
            _ if is_free => format!("({earlier})* {}", any_of(last)),
            Opening::MayReason(_) => format!("({earlier})? {}", any_of(last)),
            _ => any_of(last),
        })
    }
}
