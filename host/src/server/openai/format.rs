//! Reads the fields that hold an answer to a grammar: OpenAI's `response_format`, llama.cpp's
//! `json_schema` and `grammar`, and vLLM's `structured_outputs` and `guided_*`.

use serde::Deserialize;
use serde_json::Value;

use crate::Grammar;
use crate::server::api_error::ApiError;
use crate::server::fields::{Fields, invalid};

/// Gives `None` for a value that asks for no grammar, and advice for one that is wrong.
type Reader = fn(&Value) -> Result<Option<Grammar>, String>;

const FIELDS: [(&str, Reader); 8] = [
    ("response_format", response_format),
    ("json_schema", schema),
    ("grammar", grammar),
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
];

/// The request's grammar, and the field that gives it.
pub(super) fn read(fields: &Fields) -> Result<Option<(&'static str, Grammar)>, ApiError> {
    let mut found = None;
    for (name, read) in FIELDS.into_iter().filter(|(name, _)| !fields[name].is_null()) {
        let Some(grammar) = read(&fields[name]).map_err(|advice| invalid(name, advice))? else {
            continue;
        };
        // Clients ask for any object in OpenAI's field, and give its schema in another.
        let narrows = |other| other == Grammar::json_object() && name.contains("json");
        if let Some((other_name, other)) = found.replace((name, grammar))
            && !narrows(other)
        {
            return Err(invalid(name, format_args!("give this or `{other_name}`, not both")));
        }
    }
    Ok(found)
}

fn response_format(format: &Value) -> Result<Option<Grammar>, String> {
    // llama.cpp takes a schema beside the type, too.
    let given = [&format["json_schema"]["schema"], &format["schema"]];
    match (format["type"].as_str(), given.into_iter().find(|it| !it.is_null())) {
        (Some("text"), _) => Ok(None),
        (Some("json_object" | "json_schema"), Some(given)) => schema(given),
        (Some("json_object"), None) => Ok(Some(Grammar::json_object())),
        (Some("json_schema"), None) => Err("give the schema as `json_schema.schema`".into()),
        _ => Err("give a `type` of text, json_object or json_schema".into()),
    }
}

fn structured_outputs(options: &Value) -> Result<Option<Grammar>, String> {
    let mut found = None;
    for (key, value) in options.as_object().ok_or("give an object")? {
        let grammar = match key.as_str() {
            _ if value.is_null() || *value == false => None,
            "json" => schema(value)?,
            "json_object" => Some(Grammar::json_object()),
            "regex" => regex(value)?,
            "choice" => choice(value)?,
            "grammar" => grammar(value)?,
            "disable_fallback" => None,
            _ => return Err(format!("`{key}` is not supported")),
        };
        if grammar.is_some() && found.is_some() {
            return Err("give only one of json, json_object, regex, choice and grammar".into());
        }
        found = found.or(grammar);
    }
    Ok(found)
}

fn schema(schema: &Value) -> Result<Option<Grammar>, String> {
    Ok(Some(match schema {
        Value::Object(keywords) if keywords.is_empty() => Grammar::json_object(),
        Value::Object(_) | Value::Bool(true) => Grammar::json_schema(&schema.to_string()),
        Value::String(text) => Grammar::json_schema(text),
        _ => return Err("give a JSON schema".into()),
    }))
}

fn grammar(text: &Value) -> Result<Option<Grammar>, String> {
    let text = text.as_str().ok_or("give a grammar in GBNF or Lark, as a string")?;
    // Every Lark grammar has a rule `start`, and none of GBNF's has a lone colon.
    let starts_lark = |line: &str| {
        let rest = line.trim_start().trim_start_matches('?').strip_prefix("start");
        rest.map(str::trim_start).is_some_and(|it| it.starts_with(':') && !it.starts_with("::="))
    };
    let read = if text.lines().any(starts_lark) { Grammar::lark } else { Grammar::gbnf };
    Ok((!text.is_empty()).then(|| read(text)))
}

fn regex(pattern: &Value) -> Result<Option<Grammar>, String> {
    Ok(Some(Grammar::regex(pattern.as_str().ok_or("give a regex, as a string")?)))
}

fn choice(choices: &Value) -> Result<Option<Grammar>, String> {
    let choices = Vec::<&str>::deserialize(choices).ok().filter(|choices| !choices.is_empty());
    Ok(Some(Grammar::choice(choices.ok_or("give a list of one string or more")?)))
}
