//! JSON whose keys keep their order, as a model was trained to see them.

pub(crate) type Json = minijinja::Value;

pub(super) fn json_text(json: &Json) -> String {
    serde_json::to_string(json).unwrap_or_default()
}
