//! Regular expressions: what one costs to compile, and whether a lexer can follow it.

use std::ops::Range;

use llguidance::regex_to_lark;
use regex_syntax::ast::{self, Ast};
use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::GrammarError;
use super::lower::Budget;

/// A character's nodes in the two syntax trees.
const CHARACTER_BYTES: usize = 256;
/// A class such as `\pL` has hundreds of ranges, and each becomes sequences of UTF-8 bytes.
const UNICODE_CLASS_BYTES: usize = 128 << 10;

/// Counts a regex that goes through [`with_ascii_classes`].
pub(super) fn charge(regex: &str, budget: &mut Budget) -> Result<(), GrammarError> {
    let ascii_classes = [r"\d", r"\D", r"\w", r"\W"].map(|class| regex.matches(class).count());
    budget.charge(ascii_classes.iter().sum(), 4 * CHARACTER_BYTES)?;
    charge_classes(regex, "pP", ignores_case(regex), budget)
}

/// Counts a regex whose `\d` and `\w` are Unicode's.
pub(super) fn charge_unicode(
    regex: &str,
    flags: &str,
    budget: &mut Budget,
) -> Result<(), GrammarError> {
    charge_classes(regex, "pPdDwW", flags.contains('i') || ignores_case(regex), budget)
}

fn charge_classes(
    regex: &str,
    large: &str,
    ignores_case: bool,
    budget: &mut Budget,
) -> Result<(), GrammarError> {
    // llguidance hides what a group of this name matches, by taking tokens back.
    if regex.contains("(?P<stop>") || regex.contains("(?<stop>") {
        return Err(GrammarError::invalid(
            "a group of a regex or `pattern` may not be named `stop`",
        ));
    }
    let counts = regex.split('{').skip(1).filter_map(|rest| rest.split_once('}'));
    for (counts, _) in counts {
        let counts = counts.split(',').filter_map(|count| count.trim().parse().ok());
        budget.count_characters(counts.max().unwrap_or(0));
    }
    let escapes =
        regex.split('\\').skip(1).filter(|rest| rest.starts_with(|it| large.contains(it)));
    // Folding the case of a range visits each of its characters.
    let folded = if ignores_case { regex.matches(['[', ']']).count() } else { 0 };
    budget.charge(escapes.count() + folded / 2, UNICODE_CLASS_BYTES)?;
    budget.charge(regex.len() + 2 * regex.matches('(').count(), CHARACTER_BYTES)?;
    charge_optional_parts(optional_parts(regex), budget)
}

/// No fewer than the parts of `regex` that may match no text.
pub(super) fn optional_parts(regex: &str) -> usize {
    let marks = ["?", "*", "{0", "(|", ":|", ">|", "||", "|)"].map(|it| regex.matches(it).count());
    marks.iter().sum::<usize>() - regex.matches("(?:").count()
}

/// One derivative of a run of optional parts has each of its ends, for each of its starts.
pub(super) fn charge_optional_parts(count: usize, budget: &mut Budget) -> Result<(), GrammarError> {
    budget.charge(count.saturating_mul(count), 2 * size_of::<u32>())
}

fn ignores_case(regex: &str) -> bool {
    let mut groups = regex.split("(?").skip(1);
    groups.any(|rest| rest.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i'))
}

/// `regex` for Lark, with `\d` and `\w` as in JavaScript; or why a lexer cannot follow it.
pub(super) fn with_ascii_classes(regex: &str) -> Result<String, String> {
    let reason = |error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        error => error.to_string(),
    };
    // The rewriting drops a last backslash.
    ast::parse::Parser::new().parse(regex).map_err(|it| reason(it.into()))?;
    let regex = regex_to_lark(regex, "dw");
    let looks = regex_syntax::parse(&regex).map_err(reason)?.properties().look_set();
    match looks.remove(Look::Start).remove(Look::End).is_empty() {
        true => Ok(regex),
        false => Err("word and line boundaries are not supported".into()),
    }
}

/// Escapes what JavaScript and Python take literally and Rust refuses: a `[` in a class, a `-` beside
/// a class such as `\w`, and a `{` that starts no count. A regex that Rust reads stays as it is.
pub(super) fn from_javascript(regex: &str) -> String {
    if ast::parse::Parser::new().parse(regex).is_ok() {
        return regex.to_owned();
    }
    let is_class = |escape: &str| [r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"].contains(&escape);
    let mut escaped = String::with_capacity(regex.len());
    let mut is_in_class = false;
    let mut previous = "";
    let mut rest = regex;
    while let Some(first) = rest.chars().next() {
        let length = rest.chars().take(1 + usize::from(first == '\\')).map(char::len_utf8).sum();
        let atom;
        (atom, rest) = rest.split_at(length);
        let is_literal = match atom {
            "[" => std::mem::replace(&mut is_in_class, true),
            "-" => is_in_class && (is_class(previous) || rest.get(..2).is_some_and(is_class)),
            "{" => {
                let is_argument = [r"\p", r"\P", r"\u", r"\x"].contains(&previous);
                !is_argument && !rest.starts_with(|it: char| it.is_ascii_digit() || it == ',')
            }
            _ => false,
        };
        is_in_class &= atom != "]";
        escaped.extend([if is_literal { r"\" } else { "" }, atom]);
        previous = atom;
    }
    escaped
}

/// Takes NUL out of each class that has it and lacks `"` or `\`. In a JSON string, llguidance lets
/// a class with every control character match every escape, and so `[^"]` would match `\"`.
pub(super) fn for_json_string(regex: &str) -> String {
    let tree = ast::parse::Parser::new().parse(regex).ok();
    let classes = tree.and_then(|tree| ast::visit(&tree, Classes(Vec::new())).ok());
    let mut narrowed = regex.to_owned();
    for span in classes.into_iter().flatten().rev() {
        let class = &regex[span.clone()];
        let Ok(HirKind::Class(Class::Unicode(set))) =
            regex_syntax::parse(class).map(Hir::into_kind)
        else {
            continue;
        };
        let has = |character| set.iter().any(|it| (it.start()..=it.end()).contains(&character));
        if has('\0') && !(has('"') && has('\\')) {
            narrowed.replace_range(span, &format!(r"[{class}--\x00]"));
        }
    }
    narrowed
}

/// Collects where the outermost classes are, from left to right.
struct Classes(Vec<Range<usize>>);

impl ast::Visitor for Classes {
    type Output = Vec<Range<usize>>;
    type Err = ();

    fn visit_pre(&mut self, node: &Ast) -> Result<(), ()> {
        if let Ast::ClassBracketed(_) | Ast::ClassUnicode(_) = node {
            self.0.push(node.span().start.offset..node.span().end.offset);
        }
        Ok(())
    }

    fn finish(self) -> Result<Self::Output, ()> {
        Ok(self.0)
    }
}
