//! What the tests of the Messages and Responses APIs share.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::client::{Server, response};
use super::scripted;

/// Refuses every conversation, with what it was given as the reason.
const TELLING_TEMPLATE: &str = "{% set ns = namespace(s='') %}{% for m in messages %}\
    {% set ns.s = ns.s ~ '<' ~ m.role ~ (m.tool_call_id or '') ~ '>' %}\
    {% if m.reasoning_content %}{% set ns.s = ns.s ~ '(' ~ m.reasoning_content ~ ')' %}{% endif %}\
    {% set ns.s = ns.s ~ m.content | replace('\n', '/') %}{% for c in m.tool_calls or [] %}\
    {% set ns.s = ns.s ~ '[' ~ c.id ~ ' ' ~ c.function.name ~ c.function.arguments | tojson ~ ']' %}\
    {% endfor %}{% endfor %}{% for t in tools or [] %}{% set ns.s = ns.s ~ '+' ~ t.function.name %}\
    {% endfor %}{% if messages[-1].content.endswith('?') or messages[-1].role == 'tool' %}\
    {{ raise_exception('|' ~ ns.s ~ ' ' ~ reasoning_effort ~ '|') }}{% endif %}{{ ns.s }}";

/// A scripted model whose template shows what reaches it, if that ends in a question or a result.
pub fn telling() -> TempDir {
    let model = scripted();
    fs::write(model.path().join("chat_template.jinja"), TELLING_TEMPLATE).unwrap();
    model
}

/// What the template of [`telling`] got.
pub fn told(server: &Server, path: &str, request: &Value) -> String {
    let message = refusal(server, path, request)["error"]["message"].take();
    let message = message.as_str().unwrap();
    message.split('|').nth(1).unwrap_or_else(|| panic!("{message}")).to_owned()
}

pub fn refusal(server: &Server, path: &str, request: &Value) -> Value {
    let (status, body) = response(server.post(path, request));
    assert_eq!(status, 400, "{request}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// `base`, with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let fields = [base, &more].into_iter().flat_map(|it| it.as_object().unwrap().clone());
    Value::Object(fields.collect())
}

/// The events of a streamed answer to `request`, each of which is named after its type.
pub fn stream(server: &Server, path: &str, request: &Value) -> Vec<Value> {
    let request = with(request, serde_json::json!({"stream": true}));
    let (status, body) = response(server.post(path, request));
    assert_eq!(status, 200, "{body}");
    let event = |text: &str| {
        let (name, data) = text.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    body.split_terminator("\n\n").map(event).collect()
}
