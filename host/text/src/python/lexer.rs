//! Finds a template's tags, and cuts their code into tokens. MiniJinja reports what is malformed.

use std::ops::Range;

/// The words that end an operand.
const KEYWORDS: [&str; 7] = ["and", "else", "if", "in", "not", "or", "recursive"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Name,
    /// Also a statement's first word.
    Keyword,
    Literal,
    Open,
    Close,
    Sign,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub start: u32,
    /// The brackets around it. A bracket is outside itself.
    pub depth: u16,
}

impl Token<'_> {
    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.text.len()
    }

    pub fn ends_value(&self) -> bool {
        matches!(self.kind, Kind::Name | Kind::Literal | Kind::Close)
    }
}

pub(super) struct Tag<'a> {
    /// Empty for `{{ }}`.
    pub statement: &'a str,
    pub tokens: Vec<Token<'a>>,
}

/// They end at a tag that is not closed, or has more than `max_tokens`.
pub(super) fn tags(template: &str, max_tokens: usize) -> impl Iterator<Item = Tag<'_>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            at += template[at..].find('{')? + 1;
            let rest = &template[at..];
            if rest.starts_with('#') {
                at += rest.find("#}")? + 2;
            } else if rest.starts_with(['{', '%']) {
                let tag = tag(template, &mut at, max_tokens)?;
                if tag.statement == "raw" {
                    let is_end = |tag: &str| {
                        tag.trim_start_matches(['-', '+']).trim_start().starts_with("endraw")
                    };
                    let rest = &template[at..];
                    at += rest.match_indices("{%").find(|(at, _)| is_end(&rest[at + 2..]))?.0;
                }
                return Some(tag);
            }
        }
    })
}

/// `at` is the tag's second character, and is moved past its last.
fn tag<'a>(template: &'a str, at: &mut usize, max_tokens: usize) -> Option<Tag<'a>> {
    let is_statement = template[*at..].starts_with('%');
    let end = if is_statement { "%}" } else { "}}" };
    let without_mark = |text: &'a str| text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut rest = without_mark(&template[*at + 1..]);
    let mut tokens: Vec<Token> = Vec::new();
    let mut depth = 0u16;
    while tokens.len() <= max_tokens {
        rest = rest.trim_start();
        if let Some(after) = without_mark(rest).strip_prefix(end).filter(|_| depth == 0) {
            *at = template.len() - after.len();
            let statement = tokens.first().filter(|_| is_statement).map_or("", |first| first.text);
            return Some(Tag { statement, tokens });
        }
        let (mut kind, length) = next_token(rest)?;
        let text = &rest[..length];
        let is_keyword = match tokens.last() {
            None if is_statement => true,
            Some(last) if [".", "|", "is"].contains(&last.text) => false,
            _ => KEYWORDS.contains(&text),
        };
        if kind == Kind::Name && is_keyword {
            kind = Kind::Keyword;
        }
        depth = depth.checked_sub((kind == Kind::Close).into())?;
        tokens.push(Token { kind, text, start: (template.len() - rest.len()) as u32, depth });
        depth = depth.checked_add((kind == Kind::Open).into())?;
        rest = &rest[length..];
    }
    None
}

fn next_token(text: &str) -> Option<(Kind, usize)> {
    let is_in_name = |it: char| it.is_alphanumeric() || it == '_';
    let name_end = |from: usize| text.len() - text[from..].trim_start_matches(is_in_name).len();
    let first = text.chars().next()?;
    Some(match first {
        '(' | '[' | '{' => (Kind::Open, 1),
        ')' | ']' | '}' => (Kind::Close, 1),
        '"' | '\'' => {
            let mut is_escaped = false;
            let is_end = |it: char| {
                let was_escaped = is_escaped;
                is_escaped = !was_escaped && it == '\\';
                !was_escaped && it == first
            };
            (Kind::Literal, text[1..].find(is_end)? + 2)
        }
        '0'..='9' => {
            let mut end = name_end(0);
            while let [sign, b'0'..=b'9', ..] = text.as_bytes()[end..]
                && (sign == b'.' || (b"+-".contains(&sign) && text[..end].ends_with(['e', 'E'])))
            {
                end = name_end(end + 1);
            }
            (Kind::Literal, end)
        }
        '=' | '!' | '<' | '>' if text[1..].starts_with('=') => (Kind::Sign, 2),
        '*' | '/' if text[1..].starts_with(first) => (Kind::Sign, 2),
        _ if is_in_name(first) => (Kind::Name, name_end(0)),
        _ => (Kind::Sign, first.len_utf8()),
    })
}
