//! The values that models write in calls: JSON, or Python's literals.

use super::json::Json;

/// Of Python's lists and dictionaries.
const MAX_DEPTH: usize = 32;

pub(super) fn inside(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// JSON, or Python's form of it. Single quotes make a string only inside brackets, at a `depth`.
pub(super) fn parse_literal(text: &str, depth: usize) -> Option<Json> {
    let text = text.trim();
    let inner = |text: &str| parse_literal(text, depth + 1).filter(|_| depth < MAX_DEPTH);
    let pair = |pair: &str| match items(pair, ':').collect::<Vec<_>>()[..] {
        [key, value] => Some((inner(key).filter(|key| key.as_str().is_some())?, inner(value)?)),
        _ => None,
    };
    match text {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(().into()),
        _ if depth > MAX_DEPTH => None,
        _ if let Ok(json) = serde_json::from_str(text) => Some(json),
        _ if let Some(list) = inside(text, '[', ']') => {
            items(list, ',').map(inner).collect::<Option<Vec<_>>>().map(Json::from)
        }
        _ if let Some(map) = inside(text, '{', '}') => {
            items(map, ',').map(pair).collect::<Option<Vec<_>>>().map(Json::from_pairs)
        }
        _ => inside(text, '\'', '\'').filter(|_| depth > 0).map(|it| unescaped(it).into()),
    }
}

/// The text of a Python string. An escape that is not known stays as it is written.
fn unescaped(mut rest: &str) -> String {
    let mut text = String::with_capacity(rest.len());
    while let Some((plain, escape)) = rest.split_once('\\') {
        let coded = |digits: usize| {
            let code = u32::from_str_radix(escape.get(1..=digits)?, 16).ok()?;
            Some((char::from_u32(code)?, 1 + digits))
        };
        let known = match escape.chars().next() {
            Some(it @ ('\\' | '\'' | '"')) => Some((it, 1)),
            Some('n') => Some(('\n', 1)),
            Some('r') => Some(('\r', 1)),
            Some('t') => Some(('\t', 1)),
            Some('x') => coded(2),
            Some('u') => coded(4),
            Some('U') => coded(8),
            _ => None,
        };
        let (character, length) = known.unwrap_or(('\\', 0));
        text.push_str(plain);
        text.push(character);
        rest = &escape[length..];
    }
    text + rest
}

/// Splits at the separators that are outside all brackets and quotes.
pub(super) fn items(list: &str, separator: char) -> impl Iterator<Item = &str> {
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
            (None, _) => return character == separator && depth == 0,
        }
        false
    };
    list.split(is_end).map(str::trim).filter(|item| !item.is_empty())
}
