//! Tool-call parsers, one for each format. The markers are those of each family's chat template.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::json::{Json, StringTracker, json_text};
use super::literal::{inside, items, parse_literal};
use super::message::ToolCall;
use super::signatures::Signatures;
use super::{gemma, invoke};

/// A call has an id only if the model wrote one.
type Parser = fn(&str, &Signatures) -> Option<Vec<ToolCall>>;

/// How one family marks its tool calls.
#[derive(Debug)]
pub(super) struct ToolCallFormat {
    pub open: &'static str,
    /// Without one, the calls run to the end of the answer.
    pub close: Option<&'static str>,
    pub inner: &'static [&'static str],
    /// Gets the text between the two.
    pub parse: Parser,
}

const DEEPSEEK: [&str; 3] = ["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"];
const KIMI: [&str; 3] =
    ["<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"];
const GLM: [&str; 4] = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const MISTRAL: [&str; 3] = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"];
pub(super) const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];
pub(super) const END_TOOL_CALL: &str = "</tool_call>";

pub(super) static TOOL_CALL_FORMATS: [ToolCallFormat; 12] = [
    // Qwen, GLM, Granite 4, and gpt-oss as its decoder prints it.
    ToolCallFormat { open: "<tool_call>", close: Some(END_TOOL_CALL), inner: &GLM, parse: tagged },
    // Qwen3-Coder, when it leaves the outer tag out.
    ToolCallFormat {
        open: FUNCTION,
        close: Some(END_FUNCTION),
        inner: &PARAMETER,
        parse: untagged,
    },
    invoke::MINIMAX_FORMAT,
    invoke::dsml_format(&invoke::DEEPSEEK_V32),
    invoke::dsml_format(&invoke::DEEPSEEK_V4),
    // Granite 3.
    ToolCallFormat { open: "<|tool_call|>", close: None, inner: &[], parse: json },
    // Llama 3.
    ToolCallFormat { open: "<|python_tag|>", close: None, inner: &[], parse: json },
    ToolCallFormat {
        open: MISTRAL[0],
        close: None,
        inner: &[MISTRAL[1], MISTRAL[2]],
        parse: mistral,
    },
    ToolCallFormat {
        open: "<｜tool▁calls▁begin｜>",
        close: Some("<｜tool▁calls▁end｜>"),
        inner: &DEEPSEEK,
        parse: deepseek,
    },
    ToolCallFormat {
        open: "<|tool_calls_section_begin|>",
        close: Some("<|tool_calls_section_end|>"),
        inner: &KIMI,
        parse: kimi,
    },
    // Gemma 4.
    ToolCallFormat {
        open: "<|tool_call>",
        close: Some("<tool_call|>"),
        inner: &[gemma::QUOTE],
        parse: gemma::parse,
    },
    // LFM2.
    ToolCallFormat {
        open: "<|tool_call_start|>",
        close: Some("<|tool_call_end|>"),
        inner: &[],
        parse: python,
    },
];

/// Llama 3 may also answer with nothing but the call.
pub(super) static BARE: ToolCallFormat =
    ToolCallFormat { open: "", close: None, inner: &[], parse: json };

pub(super) fn markers() -> impl Iterator<Item = &'static str> {
    TOOL_CALL_FORMATS
        .iter()
        .flat_map(|it| [it.open].into_iter().chain(it.close).chain(it.inner.iter().copied()))
}

/// Whether a template's model always starts its calls with a marker.
pub(super) fn is_marked_in(template: &str) -> bool {
    let is_sure = |open: &&str| !["<|python_tag|>", FUNCTION].contains(open);
    let openers = TOOL_CALL_FORMATS.iter().map(|it| it.open).filter(is_sure);
    // DSML's templates put their tags together from parts.
    openers.chain([invoke::DSML]).any(|it| template.contains(it))
}

/// Whether the text of calls so far ends inside a value, where a marker is only text.
pub(super) fn ends_in_value(body: &str) -> bool {
    if body.starts_with(gemma::CALL) {
        return gemma::ends_in_string(body);
    }
    let of_invoke = [invoke::MINIMAX_ELEMENTS.parameter, invoke::DSML_ELEMENTS.parameter];
    let tags = [PARAMETER, [GLM[2], GLM[3]]].into_iter().chain(of_invoke);
    if let Some((_, [open, close])) = tags.filter_map(|it| Some((body.find(it[0])?, it))).min()
        && !body.trim_start().starts_with(['{', '['])
    {
        return body.rfind(open) > body.rfind(close);
    }
    let Some(start) = body.find(['{', '(']) else { return false };
    let mut strings = StringTracker::default();
    body[start..].bytes().for_each(|byte| _ = strings.push(byte));
    strings.is_in_string()
}

/// The value that `text` starts with, and the text after it.
pub(super) fn leading<T: DeserializeOwned>(text: &str) -> Option<(T, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

/// Some models write the arguments as the API has them, in a string.
fn arguments_text(arguments: &Json) -> String {
    let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
    json_text(parsed.as_ref().unwrap_or(arguments))
}

pub(super) fn named(name: &str, arguments: &Json, tools: &Signatures) -> Option<ToolCall> {
    let name = name.trim();
    let is_name =
        !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
    (is_name || tools.has(name)).then(|| ToolCall::new("", name, arguments_text(arguments)))
}

/// `{"name": "f", "arguments": {}}`, or a list of those.
fn json(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    #[derive(Deserialize)]
    struct Call {
        name: String,
        #[serde(alias = "parameters")]
        arguments: Option<Json>,
        id: Option<Json>,
    }
    let call = |Call { name, arguments, id }| {
        let none = || tools.has(&name).then(|| "{}".to_owned());
        let arguments = arguments.as_ref().map(arguments_text).or_else(none)?;
        Some(ToolCall::new(id.as_ref().and_then(Json::as_str).unwrap_or_default(), name, arguments))
    };
    let calls = leading(body).map(|(call, _)| vec![call]).or_else(|| Some(leading(body)?.0))?;
    calls.into_iter().map(call).collect()
}

/// JSON; or `<function=f><parameter=k>v</parameter>`; or `f<arg_key>k</arg_key><arg_value>v`.
fn tagged(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    if body.starts_with(['{', '[']) {
        json(body, tools)
    } else if body.starts_with(FUNCTION) {
        each_after(FUNCTION, body, |text| function(text, tools))
    } else {
        let (name, mut rest) = body.split_at(body.find(GLM[0]).unwrap_or(body.len()));
        let mut pairs = Vec::new();
        while let Some((_, pair)) = rest.split_once(GLM[0]) {
            let (key, value) = pair.split_once(GLM[1])?;
            let text;
            (text, rest) = value_before(GLM[3], value.split_once(GLM[2])?.1)?;
            pairs.push((key, tools.typed(name.trim(), key, text, parse_literal(text, 0))));
        }
        // A word after the tag is not enough.
        (!pairs.is_empty() || tools.has(name)).then_some(())?;
        Some(vec![named(name, &Json::from_pairs(pairs), tools)?])
    }
}

/// Text may well mention `<function=`, so only a tool's name makes it a call.
fn untagged(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    let (call, _) = function(body, tools)?;
    tools.has(&call.name).then(|| vec![call])
}

/// What follows `<function=`.
fn function<'a>(text: &'a str, tools: &Signatures) -> Option<(ToolCall, &'a str)> {
    let (name, mut rest) = text.split_once('>')?;
    if rest.trim_start().starts_with('{') {
        let (arguments, rest) = leading(rest)?;
        return Some((named(name, &arguments, tools)?, rest));
    }
    let mut pairs = Vec::new();
    while let Some((gap, parameter)) = rest.split_once(PARAMETER[0])
        && !gap.contains(END_FUNCTION)
    {
        let (key, value) = parameter.split_once('>')?;
        let text;
        (text, rest) = value_before(PARAMETER[1], value)?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        pairs.push((key, tools.typed(name.trim(), key, text, parse_literal(text, 0))));
    }
    // Without parameters, only white space may lie between the tags.
    let inside = rest.split(END_FUNCTION).next()?;
    let is_call = !pairs.is_empty() || inside.trim().is_empty();
    Some((named(name, &Json::from_pairs(pairs), tools).filter(|_| is_call)?, rest))
}

/// Splits at `close`, unless that is inside a string of a value that is all JSON.
pub(super) fn value_before<'a>(close: &str, text: &'a str) -> Option<(&'a str, &'a str)> {
    let after_json = leading::<serde::de::IgnoredAny>(text).map(|(_, rest)| rest.trim_start());
    match after_json.filter(|rest| rest.starts_with(close)) {
        Some(rest) => Some((&text[..text.len() - rest.len()], &rest[close.len()..])),
        None => text.split_once(close),
    }
}

/// Parses a call after each `marker`. `parse` gives back the text that it left.
pub(super) fn each_after<'a>(
    marker: &str,
    mut rest: &'a str,
    parse: impl Fn(&'a str) -> Option<(ToolCall, &'a str)>,
) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while let Some((_, text)) = rest.split_once(marker) {
        let call;
        (call, rest) = parse(text)?;
        calls.push(call);
    }
    Some(calls)
}

/// `f[CALL_ID]a1b2c3d4e[ARGS]{}`, with or without the id; or a list in JSON.
fn mistral(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    json(body, tools).or_else(|| {
        each_after(MISTRAL[0], &[MISTRAL[0], body].concat(), |text| {
            let (head, rest) = text.split_once(MISTRAL[2])?;
            let (name, id) = head.split_once(MISTRAL[1]).unwrap_or((head, ""));
            let (arguments, rest) = leading(rest)?;
            Some((ToolCall { id: id.trim().to_owned(), ..named(name, &arguments, tools)? }, rest))
        })
    })
}

fn deepseek(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    each_after(DEEPSEEK[0], body, |text| {
        let (head, rest) = text.split_once(DEEPSEEK[1])?;
        // V3 writes the call's type first, and fences its arguments.
        let fenced = rest.split_once("\n```json").filter(|_| !rest.trim_start().starts_with('{'));
        let (name, rest) = fenced.unwrap_or((head, rest));
        let (arguments, rest) = leading(rest)?;
        Some((named(name, &arguments, tools)?, rest))
    })
}

/// The function is named only by the id, `functions.f:0`.
fn kimi(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    each_after(KIMI[0], body, |text| {
        let (id, rest) = text.split_once(KIMI[1])?;
        let id = id.trim();
        let name = id.strip_prefix("functions.").unwrap_or(id);
        let name = name.rsplit_once(':').map_or(name, |(name, _)| name);
        let (arguments, rest) = leading(rest)?;
        Some((ToolCall { id: id.to_owned(), ..named(name, &arguments, tools)? }, rest))
    })
}

/// `[f(key="value"), g()]`
fn python(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    let call = |call: &str| {
        let (name, arguments) = call.strip_suffix(')')?.split_once('(')?;
        let pairs = items(arguments, ',').map(|pair| {
            let (key, value) = pair.split_once('=')?;
            Some((key.trim(), parse_literal(value, 1)?))
        });
        named(name, &Json::from_pairs(pairs.collect::<Option<Vec<_>>>()?), tools)
    };
    json(body, tools).or_else(|| items(inside(body, '[', ']')?, ',').map(call).collect())
}
