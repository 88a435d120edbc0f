//! Bounds the time, the memory and the output of a chat template, which is untrusted code.
//!
//! MiniJinja charges one unit of fuel for an instruction, and one for 64 bytes that it allocates.
//! Code that it calls is charged only afterwards, so any function whose output can be far larger
//! than its input is charged in advance here.

use std::fmt::{self, Write};

use minijinja::value::{Value, ValueKind};
use minijinja::{Error, ErrorKind, State};
use minijinja_contrib::pycompat;

/// Six times the largest template that llama.cpp ships.
pub(crate) const MAX_TEMPLATE_BYTES: usize = 1 << 20;

const BYTES_PER_FUEL: usize = 64;
/// Real templates take some hundreds of units for each message, and some look at all the others for
/// each.
const BASE_FUEL: usize = 250_000;
const FUEL_PER_MESSAGE: usize = 20_000;
const MAX_FUEL: usize = 16_000_000;
/// Encoding takes a hundred times the size of a prompt, so the prompt has a tighter bound.
const BASE_OUTPUT_BYTES: usize = 256 << 10;
const OUTPUT_PER_INPUT_BYTE: usize = 8;
/// The bytes charged for a value beside its text.
const VALUE_BYTES: usize = 24;

/// MiniJinja recurses once for each link of a chain, be it of operators or of `elif`s, with no
/// limit.
pub(crate) const MAX_LINKS: usize = 512;

/// An upper bound on the longest chain: the operators of one tag, or the template's `elif`s.
pub(crate) fn longest_chain(template: &str) -> usize {
    const WORDS: [&str; 6] = ["and", "if", "in", "is", "not", "or"];
    let mut longest = template.matches("elif").count();
    let mut rest = template;
    while let Some(start) = rest.find('{') {
        rest = &rest[start + 1..];
        if rest.starts_with('#') {
            rest = rest.split_once("#}").map_or("", |(_, after)| after);
        } else if rest.starts_with(['{', '%']) {
            let code = take_code(&mut rest);
            let words = code.split(|letter: char| !letter.is_alphabetic());
            let signs = code.matches(|sign| "+-*/%~|.([<>=".contains(sign));
            longest = longest.max(signs.count() + words.filter(|it| WORDS.contains(it)).count());
        }
    }
    longest
}

/// Takes a tag off `rest`, which starts with its second character. Returns it without its strings.
fn take_code(rest: &mut &str) -> String {
    let end = if rest.starts_with('%') { "%}" } else { "}}" };
    let mut code = String::new();
    let mut letters = rest[1..].chars();
    let mut braces = 0usize;
    while (braces > 0 || !letters.as_str().starts_with(end))
        && let Some(letter) = letters.next()
    {
        match letter {
            '{' => braces += 1,
            '}' => braces = braces.saturating_sub(1),
            '"' | '\'' => {
                while let Some(inner) = letters.next().filter(|&inner| inner != letter) {
                    if inner == '\\' {
                        letters.next();
                    }
                }
            }
            _ => {}
        }
        code.push(letter);
    }
    *rest = letters.as_str();
    code
}

/// The limits of one rendering.
pub(crate) struct RenderLimits {
    pub fuel: u64,
    pub output_bytes: usize,
}

impl RenderLimits {
    /// `messages` counts the tools too.
    pub fn new(template: &str, variables: &Value, messages: usize) -> Self {
        let input = bytes_in(variables);
        Self {
            fuel: (BASE_FUEL + FUEL_PER_MESSAGE * messages + input).min(MAX_FUEL) as u64,
            output_bytes: BASE_OUTPUT_BYTES + template.len() + OUTPUT_PER_INPUT_BYTE * input,
        }
    }
}

/// For values that were parsed from JSON, whose depth is bounded.
fn bytes_in(value: &Value) -> usize {
    let items = || value.try_iter().into_iter().flatten();
    let entry = |key: Value| bytes_in(&key) + value.get_item(&key).map_or(0, |it| bytes_in(&it));
    VALUE_BYTES
        + match value.kind() {
            ValueKind::Seq => items().map(|item| bytes_in(&item)).sum(),
            ValueKind::Map => items().map(entry).sum(),
            _ => value.as_str().map_or(0, str::len),
        }
}

/// Charges fuel for `bytes` that are about to be allocated.
pub(crate) fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes.div_ceil(BYTES_PER_FUEL) as u64)
}

/// Charges fuel for `copies` of a value's text, without allocating it.
pub(crate) fn charge_for_text(state: &State, value: &Value, copies: usize) -> Result<(), Error> {
    struct Meter<F>(F);
    impl<F: Fn(usize) -> bool> Write for Meter<F> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            if (self.0)(text.len()) { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut meter = Meter(|bytes: usize| charge(state, bytes.saturating_mul(copies)).is_ok());
    write!(meter, "{value}").map_err(|_| ErrorKind::OutOfFuel.into())
}

/// Python's methods of strings, lists and dictionaries.
pub(crate) fn python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method, args) {
        (Some(_), "join", [items]) => {
            for item in items.try_iter()? {
                charge(state, VALUE_BYTES)?;
                charge_for_text(state, &item, 1)?;
            }
        }
        (Some(text), "format", _) => {
            let fields = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            // Widths and precisions.
            let specs = fields.clone().filter_map(|field| Some(field.split_once(':')?.1));
            for digits in specs.flat_map(|spec| spec.split(|it: char| !it.is_ascii_digit())) {
                charge(state, digits.parse().unwrap_or(0))?;
            }
            let copies = fields.count();
            args.iter().try_for_each(|arg| charge_for_text(state, arg, copies))?;
        }
        (Some(text), "split" | "splitlines", _) => {
            let parts = match args.first().and_then(Value::as_str) {
                Some(separator) => text.matches(separator).count(),
                None if method == "split" => text.split_whitespace().count(),
                None => text.lines().count(),
            };
            charge(state, parts * VALUE_BYTES)?;
        }
        (None, "count", [wanted]) if value.kind() == ValueKind::Seq => {
            charge_for_text(state, wanted, value.len().unwrap_or(1))?;
        }
        _ => {}
    }
    pycompat::unknown_method_callback(state, value, method, args)
}
