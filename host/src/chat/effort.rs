//! Reasoning effort. The APIs have six levels, and each template knows a few of them: Qwen3.8's
//! refuses `high`, and gpt-oss's prints whatever it gets.

pub(super) const VARIABLE: &str = "reasoning_effort";

/// The word for `level` that `template` names, or else the nearest of `low`, `medium` and `high`. An
/// unknown level stays as it is.
pub(super) fn for_template<'a>(level: &'a str, template: &str) -> &'a str {
    // GLM-5.2's takes every word that it does not name, even `low`, for `max`.
    let defaults_to_max = template.contains("else 'max'");
    let (words, otherwise): (&[&str], _) = match level {
        "minimal" | "low" if defaults_to_max => (&["low"], "high"),
        "medium" if defaults_to_max => (&["medium"], "high"),
        "minimal" => (&["minimal"], "low"),
        "high" => (&["high", "xhigh"], "high"),
        "xhigh" => (&["xhigh", "max"], "high"),
        "max" => (&["max", "xhigh"], "high"),
        _ => return level,
    };
    let is_named =
        |word: &&str| ['\'', '"'].iter().any(|it| template.contains(&format!("{it}{word}{it}")));
    words.iter().copied().find(is_named).unwrap_or(otherwise)
}
