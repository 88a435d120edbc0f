//! Restores what Ollama's converter drops of Gemma 3's tokenizer: token types, and the template.

use super::gguf::{CONTROL, NORMAL, USER_DEFINED};

/// Gemma 3's turns. It has no system role, so a system message opens the first turn.
pub(crate) const GEMMA3_TEMPLATE: &str = r"
{{- bos_token }}
{%- set has_system = messages and messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role not in ['user', 'assistant'] %}
        {{- raise_exception('Gemma 3 has no turn for the role ' ~ message.role) }}
    {%- endif %}
    {{- '<start_of_turn>user\n' if message.role == 'user' else '<start_of_turn>model\n' }}
    {%- if has_system and loop.first %}
        {{- messages[0].content ~ '\n\n' }}
    {%- endif %}
    {{- message.content | trim }}
    {{- '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<start_of_turn>model\n' }}
{%- endif %}";

/// Ollama stores SentencePiece's user-defined symbols as normal tokens, but they keep their score of
/// 0. Runs of white space merge as they are; no merge leads to a tag such as `<table>`.
pub(super) fn restore_token_types(tokens: &[String], scores: &[f64], types: &mut [i64]) {
    let all = tokens.iter().zip(scores).zip(types);
    for ((token, &score), kind) in all.filter(|(_, kind)| **kind == NORMAL) {
        if token == "<start_of_turn>" || token == "<end_of_turn>" {
            *kind = CONTROL;
        } else if score == 0.0 && token.starts_with(['<', '[']) && token.ends_with(['>', ']']) {
            *kind = USER_DEFINED;
        }
    }
}
