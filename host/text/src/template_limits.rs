//! Bounds the time, the memory and the output of a chat template, which is untrusted code.
//!
//! MiniJinja charges one unit of fuel for an instruction, and one for 64 bytes that it allocates.
//! Code that it calls is charged only afterwards, so any function whose output can be far larger
//! than its input is charged in advance here.
//!
//! So fuel bounds memory, and one message gets only the fuel that the caller's room pays for. But
//! fuel is never given back, and a long conversation takes far more instructions than memory. Further
//! messages therefore bring fuel of their own. What they can make a template build is bounded
//! where it grows: in the prompt, in `split`, and by an [`Allowance`] for all of `tojson` and the
//! containers that it changes.

use std::fmt::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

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
/// A buffer that doubles takes three times its text while it moves.
pub(crate) const GROWTH: usize = 3;
const HEAP_PER_FUEL: usize = GROWTH * BYTES_PER_FUEL;
const TURNS_PER_MESSAGE: usize = 64;
/// A loop that prints or keeps no more than this for each turn is not short of memory.
const IDLE_BYTES_PER_TURN: usize = 32;
const BASE_OUTPUT_BYTES: usize = 256 << 10;
const OUTPUT_PER_INPUT_BYTE: usize = 8;
/// The bytes charged for a value beside its text.
const VALUE_BYTES: usize = 24;

/// MiniJinja recurses once for each link of a chain, be it of operators or of `elif`s, with no
/// limit.
pub(crate) const MAX_LINKS: usize = 512;

/// The environment, with its tables of filters and tests.
const ENVIRONMENT_BYTES: usize = 32 << 10;
/// The syntax tree and the instructions, for each word and each sign in a tag.
const BYTES_PER_LEXEME: usize = 160;

/// What can be told of a template before it is compiled.
pub(crate) struct Code {
    /// An upper bound on the operators of one tag, and on the template's `elif`s.
    pub longest_chain: usize,
    pub compiled_bytes: usize,
}

impl Code {
    pub fn of(template: &str) -> Self {
        const WORDS: [&str; 6] = ["and", "if", "in", "is", "not", "or"];
        let mut longest_chain = template.matches("elif").count();
        let mut lexemes = 0;
        let mut rest = template;
        while let Some(start) = rest.find('{') {
            rest = &rest[start + 1..];
            if rest.starts_with('#') {
                rest = rest.split_once("#}").map_or("", |(_, after)| after);
                lexemes += 1;
            } else if rest.starts_with(['{', '%']) {
                let code = take_code(&mut rest);
                let words = code.split(|letter: char| !letter.is_alphabetic());
                let signs = code.matches(|sign| "+-*/%~|.([<>=".contains(sign)).count();
                let links = signs + words.filter(|it| WORDS.contains(it)).count();
                longest_chain = longest_chain.max(links);
                let names = code.split(|it: char| !it.is_alphanumeric() && it != '_');
                let literals = code.matches(['"', '\'', '{']).count();
                lexemes += 2 + signs + literals + names.filter(|it| !it.is_empty()).count();
            }
        }
        let compiled_bytes = ENVIRONMENT_BYTES + 2 * template.len() + BYTES_PER_LEXEME * lexemes;
        Self { longest_chain, compiled_bytes }
    }

    /// No valid tag has more tokens: each word or sign brings two commas or brackets at most.
    pub fn max_tokens(&self) -> usize {
        3 * self.compiled_bytes / BYTES_PER_LEXEME
    }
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
    /// Whether more room would have bought more fuel.
    pub is_short_of_room: bool,
    /// Whether there is more fuel than the room pays for.
    pub exceeds_room: bool,
    /// The longest prompt that these messages could honestly make.
    pub output_bytes: usize,
    /// The heap for the prompt's buffer.
    pub output_room: usize,
    /// The heap for the [`Allowance`].
    pub value_room: usize,
    /// More turns of loops than real templates take for such input.
    pub many_turns: usize,
    input_bytes: usize,
}

impl RenderLimits {
    /// `messages` counts the tools too. `room` is the heap that the rendering may take.
    pub fn new(template: &str, variables: &Value, messages: usize, room: usize) -> Self {
        let input = bytes_in(variables);
        let ample = (BASE_FUEL + FUEL_PER_MESSAGE * messages + input).min(MAX_FUEL);
        let paid = room / HEAP_PER_FUEL;
        let brought = if messages > 1 { FUEL_PER_MESSAGE * (messages - 1) + input } else { 0 };
        let fuel = ample.min(paid + brought);
        Self {
            fuel: fuel as u64,
            is_short_of_room: paid < ample,
            exceeds_room: paid < fuel,
            output_bytes: BASE_OUTPUT_BYTES + template.len() + OUTPUT_PER_INPUT_BYTE * input,
            output_room: room / 2,
            value_room: room / 2,
            many_turns: TURNS_PER_MESSAGE * messages + input / 8,
            input_bytes: input,
        }
    }
}

/// The heap that one rendering's `tojson` and changing containers may take, all together.
#[derive(Debug)]
pub(crate) struct Allowance {
    left: AtomicUsize,
    is_spent: AtomicBool,
}

impl Allowance {
    pub fn new(bytes: usize) -> Self {
        Self { left: bytes.into(), is_spent: false.into() }
    }

    pub fn take(&self, bytes: usize) -> Result<(), Error> {
        let taken = self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        self.is_spent.fetch_or(taken.is_err(), Relaxed);
        taken.map(drop).map_err(|_| ErrorKind::OutOfFuel.into())
    }

    pub fn give_back(&self, bytes: usize) {
        self.left.fetch_add(bytes, Relaxed);
    }

    /// Whether it has refused something.
    pub fn is_spent(&self) -> bool {
        self.is_spent.load(Relaxed)
    }
}

/// What a template spent its fuel on. Fuel pays for both time and memory, and only this tells which
/// of them ran out.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    turns: AtomicUsize,
    printed_bytes: AtomicUsize,
    largest_stored: AtomicUsize,
}

impl Tally {
    /// A loop's body or a macro has begun.
    pub fn turn(&self) {
        self.turns.fetch_add(1, Relaxed);
    }

    pub fn print(&self, value: &Value) {
        self.printed_bytes.fetch_add(value.as_str().map_or(0, str::len), Relaxed);
    }

    pub fn store(&self, value: &Value) {
        self.largest_stored.fetch_max(bytes_in(value), Relaxed);
    }

    /// The turns, if they were many and built little.
    pub fn idle_turns(&self, bounds: &RenderLimits) -> Option<usize> {
        let turns = self.turns.load(Relaxed);
        let built = self.printed_bytes.load(Relaxed) + self.largest_stored.load(Relaxed);
        let is_idle = built <= IDLE_BYTES_PER_TURN * turns + bounds.input_bytes;
        (turns >= bounds.many_turns && is_idle).then_some(turns)
    }
}

/// For values whose depth is bounded: parsed from JSON, or checked when they were stored.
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

/// Python's methods of strings, lists and dictionaries. A list of parts must fit the `allowance`.
pub(crate) fn python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
    allowance: &Allowance,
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
            allowance.take(GROWTH * parts * VALUE_BYTES)?;
            allowance.give_back(GROWTH * parts * VALUE_BYTES);
            charge(state, parts * VALUE_BYTES)?;
        }
        (None, "count", [wanted]) if value.kind() == ValueKind::Seq => {
            charge_for_text(state, wanted, value.len().unwrap_or(1))?;
        }
        _ => {}
    }
    pycompat::unknown_method_callback(state, value, method, args)
}
