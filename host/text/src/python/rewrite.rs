//! Inserts calls of our functions into a template's source. Its lines keep their numbers.
//!
//! | source | becomes | when |
//! |---|---|---|
//! | `set ns.a = b` | `set ns.a = _store((b), ns)[0]` | always |
//! | `set a = b`; `[]`, `{}` | `set a = _store((b))[0]`; `_own([])` | the template changes a container |
//! | `a ~ b`; `a\|trim` | `_printed(a) ~ _printed(b)`; `a\|_printed\|trim` | a float may be printed |
//! | `{% for .. %}` | `{% for .. %}{% do _turn() %}` | loops are counted |

use super::containers::METHODS;
use super::lexer::{Kind, Tag, Token, tags};

/// The filters that turn their operand into text.
const TEXT_FILTERS: [&str; 11] = [
    "capitalize",
    "e",
    "escape",
    "indent",
    "join",
    "lower",
    "replace",
    "safe",
    "string",
    "trim",
    "upper",
];

/// Which of the calls a rendering needs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hooks {
    pub has_mutation: bool,
    pub prints_floats: bool,
    pub counts_loops: bool,
}

impl Hooks {
    /// Those that a template needs whatever its input.
    pub fn of(template: &str, max_tokens: usize) -> Self {
        let mut hooks = Self::default();
        for Tag { tokens, .. } in tags(template, max_tokens) {
            let is_method = |it: &[Token]| {
                it[0].text == "." && METHODS.contains(&it[1].text) && it[2].text == "("
            };
            let makes_float = |it: &Token| {
                let is_number = it.text.starts_with(|first: char| first.is_ascii_digit());
                ["/", "**", "float"].contains(&it.text)
                    || (is_number && it.text.contains(['.', 'e', 'E']))
            };
            hooks.has_mutation |= tokens.windows(3).any(is_method);
            hooks.prints_floats |= tokens.iter().any(makes_float);
        }
        hooks
    }
}

/// Of two insertions at one place, the earlier kind comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Insertion {
    Close,
    /// With the namespaces that are assigned to.
    CloseStore,
    Turn,
    Store,
    Printed,
    Own,
    PrintedFilter,
}

pub(crate) fn rewrite(template: &str, hooks: Hooks, max_tokens: usize) -> String {
    let mut rewritten = String::with_capacity(template.len());
    let mut copied = 0;
    for tag in tags(template, max_tokens) {
        let mut insertions = insertions(&tag, hooks);
        insertions.sort_unstable();
        for (at, insertion) in insertions {
            rewritten += &template[std::mem::replace(&mut copied, at)..at];
            match insertion {
                Insertion::Close => rewritten += ")",
                Insertion::CloseStore => {
                    rewritten += ")";
                    holders(&tag.tokens).for_each(|holder| rewritten.extend([", ", &holder]));
                    rewritten += ")[0]";
                }
                Insertion::Turn => rewritten += " %}{% do _turn()",
                Insertion::Store => rewritten += "_store((",
                Insertion::Printed => rewritten += " _printed(",
                Insertion::Own => rewritten += " _own(",
                Insertion::PrintedFilter => rewritten += "_printed|",
            }
        }
    }
    rewritten + &template[copied..]
}

fn insertions(Tag { statement, tokens }: &Tag, hooks: Hooks) -> Vec<(usize, Insertion)> {
    let mut all = Vec::new();
    let mut wrap = |tokens: &[Token], open, close| {
        if let (Some(first), Some(last)) = (tokens.first(), tokens.last()) {
            all.extend([(first.range().start, open), (last.range().end, close)]);
        }
    };
    let assignment = tokens.iter().position(|it| it.text == "=" && it.depth == 0);
    if let Some(at) = assignment.filter(|_| *statement == "set") {
        let value = &tokens[at + 1..];
        let is_needed = hooks.has_mutation || holders(tokens).next().is_some();
        if is_needed && (hooks.counts_loops || !is_scalar(value)) {
            wrap(value, Insertion::Store, Insertion::CloseStore);
        }
    }
    let mut filters = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let before = at.checked_sub(1).map(|at| &tokens[at]);
        match token.text {
            "[" | "{"
                if hooks.has_mutation
                    && before.is_none_or(|it| !it.ends_value() && it.text != "in") =>
            {
                let length =
                    tokens[at + 1..].iter().take_while(|it| it.depth > token.depth).count();
                wrap(&tokens[at..at + length + 2], Insertion::Own, Insertion::Close);
            }
            "~" if hooks.prints_floats => {
                let is_inside = |&index: &usize| !ends_operand(tokens, index, token.depth);
                let start = at - (0..at).rev().take_while(is_inside).count();
                let end = at + 1 + (at + 1..tokens.len()).take_while(is_inside).count();
                let is_wrapped = start > 0 && tokens[start - 1].text == "~";
                let operands = [&tokens[start..at], &tokens[at + 1..end]].into_iter();
                for operand in operands.skip(is_wrapped.into()) {
                    if !matches!(operand, [only] if only.text.starts_with(['"', '\''])) {
                        wrap(operand, Insertion::Printed, Insertion::Close);
                    }
                }
            }
            name if hooks.prints_floats
                && TEXT_FILTERS.contains(&name)
                && before.is_some_and(|it| it.text == "|") =>
            {
                filters.push((token.range().start, Insertion::PrintedFilter));
            }
            _ => {}
        }
    }
    if let Some(last) =
        tokens.last().filter(|_| hooks.counts_loops && ["for", "macro"].contains(statement))
    {
        all.push((last.range().end, Insertion::Turn));
    }
    all.extend(filters);
    all
}

/// What comes before the last dot of each target of a `set`.
fn holders<'a>(tokens: &'a [Token]) -> impl Iterator<Item = String> + 'a {
    let count = tokens.iter().take_while(|it| it.text != "=").count();
    tokens[..count].split(|it| it.kind != Kind::Name && it.text != ".").filter_map(|target| {
        let last_dot = target.iter().rposition(|it| it.text == ".")?;
        Some(target[..last_dot].iter().map(|it| it.text).collect())
    })
}

/// Whether an expression surely gives a string, a number or a constant.
fn is_scalar(tokens: &[Token]) -> bool {
    const CONSTANTS: [&str; 6] = ["true", "false", "none", "True", "False", "None"];
    let has = |is_it: fn(&Token) -> bool| tokens.iter().any(|it| it.depth == 0 && is_it(it));
    let is_constant = |term: &[Token]| matches!(term, [only] if only.kind == Kind::Literal || CONSTANTS.contains(&only.text));
    let mut terms = tokens.split(|it| it.depth == 0 && it.text == "+");
    !has(|it| it.kind == Kind::Keyword || it.text == ",")
        && (has(|it| it.text == "~") || terms.any(is_constant))
}

/// Whether a token binds no tighter than a `~` at `depth`.
fn ends_operand(tokens: &[Token], index: usize, depth: u16) -> bool {
    let token = &tokens[index];
    match token.text {
        _ if token.depth != depth => token.depth < depth,
        "-" => index > 0 && tokens[index - 1].ends_value(),
        "." | "|" | "*" | "**" | "/" | "//" | "%" => false,
        _ => matches!(token.kind, Kind::Keyword | Kind::Sign),
    }
}
