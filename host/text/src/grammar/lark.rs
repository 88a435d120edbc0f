//! Scans Lark for what must be checked or counted before llguidance parses it: regexes, tokens,
//! embedded schemas and references to parts.

use std::collections::HashMap;

use serde::de::IgnoredAny;

use super::lexeme_size::Definitions;
use super::lower::{Budget, Lowering};
use super::{Grammar, GrammarError, Syntax, pattern, token_set};

/// For each byte of a string: its expression in the lexer, and in the lexer's two copies.
pub(super) const LITERAL_BYTE: usize = 24;

/// A string that matches `text`.
pub(super) fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn lower(
    grammar: &Grammar,
    lowering: &mut Lowering<'_>,
) -> Result<String, GrammarError> {
    let mut scanner = Scanner {
        grammar,
        lowering,
        part_names: HashMap::new(),
        definitions: Definitions::default(),
    };
    let mut lowered = String::new();
    let mut rest = &*grammar.text;
    while !rest.is_empty() {
        let (item, after) = rest.split_at(item_length(rest));
        let replacement = scanner.replacement(item).map_err(|error| match error {
            GrammarError::Invalid(why) => {
                let line = grammar.text[..grammar.text.len() - rest.len()].split('\n').count();
                GrammarError::invalid(format!("line {line}: {why}"))
            }
            error => error,
        })?;
        lowered.push_str(replacement.as_deref().unwrap_or(item));
        rest = after;
    }
    scanner.definitions.charge(&mut scanner.lowering.budget)?;
    Ok(lowered)
}

struct Scanner<'a, 'b> {
    grammar: &'a Grammar,
    lowering: &'a mut Lowering<'b>,
    part_names: HashMap<&'a str, String>,
    definitions: Definitions<'a>,
}

impl<'a> Scanner<'a, '_> {
    /// Counts `item`, and gives what stands in its place unless it stays.
    fn replacement(&mut self, item: &'a str) -> Result<Option<String>, GrammarError> {
        let budget = &mut self.lowering.budget;
        if item.starts_with([' ', '\t', '#']) || item.starts_with("//") {
            return Ok(None);
        }
        self.definitions.push(item);
        // Punctuation is one of the Lark parser's lexemes, and no node.
        let is_punctuation = item.starts_with(['|', ':', ')', ']', '\r', '\n']);
        budget.charge(1, if is_punctuation { Budget::NODE / 4 } else { Budget::NODE })?;

        if let Some(schema) = item.strip_prefix("%json") {
            let name = self.lowering.add(&Grammar::new(Syntax::JsonSchema, schema))?;
            return Ok(Some(format!("@{name} ")));
        } else if let Some(name) = item.strip_prefix('@') {
            return self.part(name).map(|name| Some(format!("@{name}")));
        } else if item.starts_with('<') {
            budget.charge(item.len(), 4 * LITERAL_BYTE)?;
            let set = self.lowering.tokens.resolve(item, false).map_err(GrammarError::invalid)?;
            return Ok(Some(token_set::to_lark(&set)));
        } else if let Some((regex, flags)) =
            item.strip_prefix('/').and_then(|it| it.rsplit_once('/'))
        {
            pattern::charge_unicode(regex, flags, budget)?;
        } else if item.starts_with("%regex") || item.ends_with("\"i") {
            budget.charge(item.len(), Budget::NODE / 2)?;
        } else if ["%llguidance", "%lark", "::"].contains(&item) {
            return Err(GrammarError::invalid(format_args!("{item} is not supported")));
        } else if let Ok(count) = item.parse() {
            budget.charge_repetition(count)?;
            budget.count_characters(count);
        } else {
            budget.charge(item.len(), LITERAL_BYTE)?;
        }
        Ok(None)
    }

    fn part(&mut self, name: &'a str) -> Result<String, GrammarError> {
        if let Some(known) = self.part_names.get(name) {
            return Ok(known.clone());
        }
        let part = self.grammar.parts.iter().find(|(other, _)| **other == *name);
        let (_, part) =
            part.ok_or_else(|| GrammarError::invalid(format!("@{name} is not defined")))?;
        let lowered = self.lowering.add(part)?;
        self.part_names.insert(name, lowered.clone());
        Ok(lowered)
    }
}

/// The bytes of the comment, string, regex, directive, name or other character that starts `text`.
fn item_length(text: &str) -> usize {
    let span = |from: usize, is_inside: fn(char) -> bool| {
        text.len() - text[from..].trim_start_matches(is_inside).len()
    };
    let is_in_name = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '-';
    let first = text.chars().next().unwrap_or_default();
    match first {
        '#' => span(0, |it| it != '\n'),
        '/' if text.starts_with("//") => span(0, |it| it != '\n'),
        '/' => span(quoted_length(text), |flag| "imslux".contains(flag)),
        '"' => span(quoted_length(text), |flag| flag == 'i'),
        '<' => text.find('>').map_or(text.len(), |end| end + 1),
        ':' if text.starts_with("::") => 2,
        '@' => span(1, is_in_name),
        '%' => match ["%json", "%regex", "%llguidance", "%lark"]
            .iter()
            .find(|it| text.starts_with(**it))
        {
            Some(keyword @ (&"%json" | &"%regex")) => {
                keyword.len() + json_length(&text[keyword.len()..])
            }
            keyword => keyword.map_or(1, |keyword| keyword.len()),
        },
        _ if is_in_name(first) => span(0, is_in_name),
        _ => first.len_utf8(),
    }
}

/// Up to and including the next unescaped copy of the first character.
fn quoted_length(text: &str) -> usize {
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            _ if byte == text.as_bytes()[0] => return at + 1,
            _ => {}
        }
    }
    text.len()
}

/// The bytes of the value that starts `text`. If there is none, all of them, for the error's sake.
fn json_length(text: &str) -> usize {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next().and_then(Result::ok).map_or(text.len(), |_| values.byte_offset())
}
