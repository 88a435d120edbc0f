//! Tool-call parsers, one for each format. The markers are those of each family's chat template.

use forebay_text::map_bytes;
use serde::Deserialize;

use super::json::{Json, json_text, parsed_bytes, text_bytes};

/// A call of a function.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct ToolCall {
    pub name: String,
    /// An object, or a string of JSON as the API has it.
    #[serde(alias = "parameters")]
    arguments: Json,
}

impl ToolCall {
    pub fn arguments(&self) -> String {
        json_text(&self.object())
    }

    pub(super) fn to_json(&self) -> Json {
        Json::from_pairs([("name", self.name.as_str().into()), ("arguments", self.object())])
    }

    /// An upper bound on the heap of [`to_json`](Self::to_json), or of its text.
    pub(super) fn value_bytes(&self) -> usize {
        let text = self.arguments.as_str().map(str::as_bytes);
        let arguments = text.map_or_else(|| text_bytes(&self.arguments), parsed_bytes);
        map_bytes(2, self.name.len()) + arguments
    }

    fn object(&self) -> Json {
        let parsed = self.arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        parsed.unwrap_or_else(|| self.arguments.clone())
    }

    fn new(name: &str, arguments: Json) -> Option<Self> {
        let name = name.trim();
        let is_name =
            !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
        is_name.then(|| Self { name: name.to_owned(), arguments })
    }
}

type Parser = fn(&str, &[Json]) -> Option<Vec<ToolCall>>;

/// How one family marks its tool calls.
#[derive(Debug)]
pub(super) struct ToolCallFormat {
    pub open: &'static str,
    /// Without one, the calls run to the end of the answer.
    pub close: Option<&'static str>,
    inner: &'static [&'static str],
    pub parse: Parser,
}

const DEEPSEEK: [&str; 3] = ["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"];
const KIMI: [&str; 3] =
    ["<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"];
const GLM: [&str; 4] = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];

pub(super) static TOOL_CALL_FORMATS: [ToolCallFormat; 7] = [
    // Qwen, GLM, Granite 4, and gpt-oss as its decoder prints it.
    ToolCallFormat { open: "<tool_call>", close: Some("</tool_call>"), inner: &GLM, parse: tagged },
    // Granite 3.
    ToolCallFormat { open: "<|tool_call|>", close: None, inner: &[], parse: json },
    // Llama 3.
    ToolCallFormat { open: "<|python_tag|>", close: None, inner: &[], parse: json },
    ToolCallFormat { open: "[TOOL_CALLS]", close: None, inner: &["[ARGS]"], parse: mistral },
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
    TOOL_CALL_FORMATS.iter().any(|it| it.open != "<|python_tag|>" && template.contains(it.open))
}

/// The start of an answer that can only continue as a tool call. `template` is one that knows of
/// tools.
pub(super) fn forced_prefix(template: Option<&str>, name: Option<&str>) -> Option<String> {
    let has = |marker: &str| template.is_some_and(|template| template.contains(marker));
    let (before, after) = if has("<function=") {
        ("<tool_call>\n<function=", ">\n")
    } else if has(GLM[0]) {
        ("<tool_call>", "\n")
    } else if has("<tool_call>") || template.is_none() {
        ("<tool_call>\n{\"name\": \"", "\", \"arguments\":")
    } else if has("<|tool_call|>") {
        ("<|tool_call|>[{\"name\": \"", "\", \"arguments\":")
    } else {
        return None;
    };
    Some(name.map_or(before.to_owned(), |name| format!("{before}{name}{after}")))
}

/// The value that `text` starts with.
fn leading<T: for<'de> Deserialize<'de>>(text: &str) -> Option<T> {
    T::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()
}

/// A function's name, and its arguments in JSON.
fn named(name: &str, arguments: &str) -> Option<ToolCall> {
    ToolCall::new(name, leading(arguments)?)
}

fn json(body: &str, _: &[Json]) -> Option<Vec<ToolCall>> {
    leading(body).map(|call| vec![call]).or_else(|| leading(body))
}

/// JSON; or `<function=f><parameter=k>v</parameter>`; or `f<arg_key>k</arg_key><arg_value>v`.
fn tagged(body: &str, tools: &[Json]) -> Option<Vec<ToolCall>> {
    let body = body.trim_start();
    let (name, pairs): (_, Option<Vec<_>>) = if body.starts_with(['{', '[']) {
        return json(body, tools);
    } else if let Some(function) = body.strip_prefix("<function=") {
        let pairs = function.split("<parameter=").skip(1).map(|parameter| {
            let (key, value) = parameter.split_once("</parameter>")?.0.split_once('>')?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            Some((key, value.strip_suffix('\n').unwrap_or(value)))
        });
        (function.split_once('>')?.0, pairs.collect())
    } else {
        let mut parts = body.split(GLM[0]);
        let name = parts.next()?.trim();
        let pairs = parts.map(|part| {
            let (key, rest) = part.split_once(GLM[1])?;
            Some((key, rest.split_once(GLM[2])?.1.split_once(GLM[3])?.0))
        });
        (name, pairs.collect())
    };
    let typed = |(key, value): (&str, &str)| {
        let parsed = (!takes_string(tools, name, key)).then(|| literal(value)).flatten();
        (Json::from(key), parsed.unwrap_or_else(|| value.into()))
    };
    Some(vec![ToolCall::new(name, Json::from_pairs(pairs?.into_iter().map(typed)))?])
}

/// Tags do not quote strings, so only the function's schema tells `"7"` from `7`.
fn takes_string(tools: &[Json], name: &str, key: &str) -> bool {
    let is = |tool: &Json, path: &[&str], wanted: &str| {
        let found = path.iter().try_fold(tool.clone(), |at, key| at.get_attr(key).ok());
        found.is_some_and(|found| found.as_str() == Some(wanted))
    };
    let path = ["function", "parameters", "properties", key, "type"];
    tools.iter().any(|tool| is(tool, &["function", "name"], name) && is(tool, &path, "string"))
}

/// JSON, or one of Python's constants.
fn literal(text: &str) -> Option<Json> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(().into()),
        text => serde_json::from_str(text).ok(),
    }
}

fn mistral(body: &str, tools: &[Json]) -> Option<Vec<ToolCall>> {
    let call = |call: &str| call.split_once("[ARGS]").and_then(|(name, rest)| named(name, rest));
    json(body, tools).or_else(|| body.split("[TOOL_CALLS]").map(call).collect())
}

fn deepseek(body: &str, _: &[Json]) -> Option<Vec<ToolCall>> {
    let call = |call: &str| {
        let (head, rest) = call.split_once(DEEPSEEK[1])?;
        // V3 writes the call's type first, and fences its arguments.
        let (name, arguments) = rest.split_once("\n```json").unwrap_or((head, rest));
        named(name, arguments)
    };
    body.split(DEEPSEEK[0]).skip(1).map(call).collect()
}

fn kimi(body: &str, _: &[Json]) -> Option<Vec<ToolCall>> {
    let call = |call: &str| {
        let (id, arguments) = call.split_once(KIMI[1])?;
        named(id.trim().trim_start_matches("functions.").split(':').next()?, arguments)
    };
    body.split(KIMI[0]).skip(1).map(call).collect()
}

/// `[f(key="value"), g()]`
fn python(body: &str, tools: &[Json]) -> Option<Vec<ToolCall>> {
    let call = |call: &str| {
        let (name, arguments) = call.strip_suffix(')')?.split_once('(')?;
        let pairs = items(arguments).map(|pair| {
            let (key, value) = pair.split_once('=')?;
            let quoted = || Some(value.trim().strip_prefix('\'')?.strip_suffix('\'')?.into());
            Some((key.trim(), literal(value).or_else(quoted)?))
        });
        ToolCall::new(name, Json::from_pairs(pairs.collect::<Option<Vec<_>>>()?))
    };
    json(body, tools)
        .or_else(|| items(body.trim().strip_prefix('[')?.strip_suffix(']')?).map(call).collect())
}

/// Splits at the commas that are outside all brackets and quotes.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let mut quote = None;
    let mut is_escaped = false;
    let is_end = move |character| {
        match (quote, character) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) => quote = (open != character).then_some(open),
            (None, '"' | '\'') => quote = Some(character),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            (None, _) => return character == ',' && depth == 0,
        }
        false
    };
    list.split(is_end).map(str::trim).filter(|item| !item.is_empty())
}
