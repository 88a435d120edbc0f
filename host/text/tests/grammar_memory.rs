//! Holds hostile grammars to their `max_bytes`, by the allocator's own count. They compile on a
//! thread of their own, so the count is the process's, and this binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use forebay_checkpoint::Checkpoint;
use forebay_text::{Grammar, GrammarError, GrammarOptions, Syntax, Tokenizer};

const MAX_BYTES: usize = 2 << 20;
const TOKENS: usize = 561;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// A block that grows is always copied, so both count. Each has malloc's header and padding.
struct PeakAllocator;

// SAFETY: both methods pass their arguments on to `System`, and return what that returns.
unsafe impl GlobalAlloc for PeakAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = layout.size() + 16;
        PEAK.fetch_max(LIVE.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() + 16, Relaxed);
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: PeakAllocator = PeakAllocator;

/// `item` for each number below `count`, with that for `#` and the next for `@`.
fn each(count: usize, item: &str, separator: &str) -> String {
    let numbered =
        |at: usize| item.replace('#', &at.to_string()).replace('@', &(at + 1).to_string());
    (0..count).map(numbered).collect::<Vec<_>>().join(separator)
}

/// Compiles `grammar`, and draws so many random tokens under it.
fn answer(grammar: &Grammar, tokenizer: &Tokenizer, length: usize) -> Result<(), GrammarError> {
    let mut options = GrammarOptions::default();
    options.max_bytes = MAX_BYTES;
    let mut matcher = grammar.compile(tokenizer, &options)?;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..length {
        if matcher.is_finished() {
            break;
        }
        let mut logits = [0.0; TOKENS];
        matcher.mask(&mut logits)?;
        let allowed: Vec<_> = (0..TOKENS).filter(|&token| logits[token] == 0.0).collect();
        matcher.accept(rng.choice(allowed).unwrap() as u32)?;
    }
    Ok(())
}

#[test]
fn a_hostile_grammar_runs_or_is_refused_within_its_bytes() {
    use Syntax::{Gbnf, JsonSchema as Json, Lark, Regex};
    let schema = |text: String| text.replace('\'', "\"").replace("%/", "#/");
    let definitions =
        |count, item| format!("'$defs': {{{}, '{count}': {{}}}}", each(count, item, ","));
    let tree = definitions(20, "'#': {'items': [{'$ref': '%/$defs/@'}, {'$ref': '%/$defs/@'}]}");
    let chain = definitions(200, "'#': {'$ref': '%/$defs/@'}");
    let either = "{'anyOf': [{'required': ['a#']}, {'required': ['b#']}]}";
    // The last is part of the error, or empty if the grammar must run.
    let cases = [
        (Json, schema("{'type': 'array', 'minItems': 99, 'maxItems': 2e6}".into()), 9, ""),
        (
            Json,
            schema("{'type': 'string', 'minLength': 1e6, 'pattern': 'a.*b'}".into()),
            0,
            "`pattern`",
        ),
        (Json, schema("{'items':".repeat(100) + "{}" + &"}".repeat(100)), 0, "64 deep"),
        (Json, "[".repeat(200), 0, "recursion limit"),
        (Json, schema(format!("{{'default': [{}]}}", each(50_000, "0", ","))), 0, "memory"),
        (Json, schema(format!("{{'$ref': '%/$defs/0', {chain}}}")), 0, "64 deep"),
        (Json, schema(format!("{{'$ref': '%/$defs/0', {tree}}}")), 9, ""),
        (Json, schema(format!("{{'$ref': '%/$defs/0', 'minItems': 1, {tree}}}")), 0, "memory"),
        (Json, schema(format!("{{'allOf': [{}]}}", each(20, either, ","))), 0, "memory"),
        (Json, schema(format!("{{'properties': {{{}}}}}", each(120, "'k#': {}", ","))), 5, ""),
        (Json, schema(format!("{{'enum': [{}]}}", each(900, "'v#'", ","))), 5, ""),
        (
            Json,
            schema("{'type': 'number', 'multipleOf': 99999989, 'minimum': 1.5}".into()),
            9,
            "memory",
        ),
        (Json, schema("{'type': 'string', 'minLength': 500}".into()), 70, ""),
        (Regex, "(a|b)*a(a|b){2000}".into(), 50, ""),
        (Regex, "a{1000000000}".into(), 500, ""),
        (Regex, "a?".repeat(1000), 0, "memory"),
        (Regex, "(".repeat(3000), 0, "memory"),
        (Regex, each(99, r"[\pL--#]", ""), 0, "memory"),
        (Gbnf, "root ::= root [ab] | \"c\"".into(), 50, ""),
        (Gbnf, "root ::= root root | [ab]".into(), 20, ""),
        (Gbnf, format!("root ::= \"a\"{}", "*".repeat(300)), 9, "work"),
        (Gbnf, format!("root ::= {}", "(".repeat(9999)), 0, "nest"),
        (Gbnf, format!("root ::= r0\n{}r40 ::= [xy]", each(40, "r# ::= r@ r@\n", "")), 9, ""),
        (Gbnf, format!("root ::= r0\n{}r280 ::= [xy]", each(280, "r# ::= r@\n", "")), 9, ""),
        (Gbnf, format!("root ::= {}", each(99, "root{0,1000000#}", " ")), 0, "memory"),
        (Lark, format!("start: R0\n{}R40: /[xy]/", each(40, "R#: R@ R@\n", "")), 0, "memory"),
        (Lark, format!("start: r0\n{}r350: /[xy]/", each(350, "r#: r@\n", "")), 9, ""),
        (Lark, format!("start: {}", each(150, "%json {}", " ")), 0, "memory"),
    ];
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text/smollm/model.gguf");
    let tokenizer = Tokenizer::load(&Checkpoint::open(&path).unwrap()).unwrap();
    for (syntax, text, length, expected) in cases {
        let grammar = Grammar::new(syntax, &text);
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let refusal = answer(&grammar, &tokenizer, length).err().map(|it| it.to_string());
        let peak = PEAK.load(Relaxed) - before;
        assert!(peak <= MAX_BYTES, "{text:.80}: {peak} bytes");
        let is_expected = refusal
            .as_ref()
            .map_or(expected.is_empty(), |it| !expected.is_empty() && it.contains(expected));
        assert!(is_expected, "{text:.80}: {refusal:?}");
    }
}
