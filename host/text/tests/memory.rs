//! Holds encodings to their [`Limits`], by the allocator's own count.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_text::{Limits, Message, TextError, Tokenizer};

thread_local! {
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

/// A block that grows is always copied, so both count.
struct PeakAllocator;

// SAFETY: both methods pass their arguments on to `System`, and return what that returns.
unsafe impl GlobalAlloc for PeakAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.set(LIVE.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(LIVE.get()));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get() - layout.size() as isize);
        // SAFETY: the caller keeps the same contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: PeakAllocator = PeakAllocator;

/// The number of ids, or what the refusal is about.
fn within(
    limits: Limits,
    encode: impl FnOnce(Limits) -> Result<Vec<u32>, TextError>,
) -> Result<usize, &'static str> {
    let before = LIVE.get();
    PEAK.set(before);
    let outcome = encode(limits);
    let peak = (PEAK.get() - before) as usize;
    assert!(peak <= limits.bytes, "{peak} bytes, and {limits:?}");
    outcome.map(|ids| ids.len()).map_err(|error| match error {
        TextError::TooManyTokens { .. } => "tokens",
        TextError::NoRoom { .. } => "room",
        error => panic!("{error}"),
    })
}

fn load(name: &str, template: &str) -> Tokenizer {
    let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text").join(name);
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json"] {
        fs::copy(from.join(file), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    Tokenizer::load(&Checkpoint::open(folder.path()).unwrap()).unwrap()
}

#[test]
fn a_text_of_any_kind_and_length_is_refused_at_the_context_in_constant_memory() {
    let limits = Limits::new(500, 256 << 10);
    for name in ["smollm", "qwen2", "gpt-4o", "sentencepiece"] {
        let tokenizer = load(name, "");
        for unit in
            ["7", "12,3;", "漢字", "🦀", "a", "thequick", " ", "\n ", "\u{301}", "e\u{301} "]
        {
            // The pattern's states are the tokenizer's own memory.
            tokenizer.encode(&unit.repeat(4)).unwrap();
            let text = unit.repeat(300_000 / unit.len());
            let refusal = within(limits, |limits| tokenizer.encode_within(&text, limits));
            let cannot_be_cut = name == "qwen2" && unit == "\u{301}";
            assert_eq!(
                refusal,
                Err(if cannot_be_cut { "room" } else { "tokens" }),
                "{name} {unit:?}"
            );
        }
    }
}

#[test]
fn only_a_run_that_cannot_be_cut_takes_memory_beside_its_ids() {
    const BYTES: usize = 20_000;
    let tokenizer = load("sentencepiece", "");
    let encode = |unit: &str, bytes_per_byte: usize| {
        let text = unit.repeat(BYTES / unit.len());
        let limits = Limits::new(usize::MAX, (48 << 10) + bytes_per_byte * BYTES);
        within(limits, |limits| tokenizer.encode_within(&text, limits)).map(drop)
    };
    assert_eq!(encode("the work ", 3), Ok(()));
    assert_eq!(encode("l", 3), Err("room"));
    assert_eq!(encode("l", forebay_text::UNLIMITED_BYTES_PER_BYTE), Ok(()));
}

#[test]
fn a_template_builds_no_more_than_its_room() {
    let limits = Limits::new(usize::MAX, 1 << 20);
    let repeated = |body: &str| {
        format!(
            "{{% set n = namespace(x='ab', l=[]) %}}{{% for i in range(99999) %}}{body}{{% endfor %}}"
        )
    };
    for template in [
        "{{ 'x' * 9999999 }}".into(),
        "{{ (',' * 200000).split(',') | length }}".into(),
        "{{ (['x' * 9999] * 999) | tojson }}".into(),
        "{{ 1 }}".repeat(99_999),
        repeated("{% set n.x = n.x ~ n.x %}"),
        repeated("{% set n.l = n.l + [n.x * 999] %}"),
        repeated("{% set _ = n.l.append(n.x * 999) %}"),
        repeated("{{ n.x * 99 }}"),
        format!("{{% set all %}}{}{{% endset %}}", repeated("{{ n.x * 999 }}")),
    ] {
        let tokenizer = load("sentencepiece", &template);
        for count in [1, 500] {
            let messages = vec![Message::user("Hi"); count];
            let refusal = within(limits, |limits| tokenizer.encode_chat_within(&messages, limits));
            assert_eq!(refusal, Err("room"), "{template:.99}");
        }
    }
}

#[test]
fn the_json_of_many_messages_is_held_to_the_room_all_together() {
    let deep = format!("{}[0] * 200{}", "[".repeat(20), "]".repeat(20));
    let each =
        format!("{{% for m in messages %}}{{{{ {deep} | tojson(indent=4) }}}}{{% endfor %}}");
    let tokenizer = load("sentencepiece", &format!("{{% set all %}}{each}{{% endset %}}"));
    let limits = Limits::new(usize::MAX, 1 << 20);
    let encode = |count| {
        let messages = vec![Message::user("Hi"); count];
        within(limits, |limits| tokenizer.encode_chat_within(&messages, limits)).map(drop)
    };
    assert_eq!([encode(5), encode(200)], [Ok(()), Err("room")]);
}

#[test]
fn many_messages_are_rendered_or_refused_within_the_room() {
    let each = "{{ '<' + m.role + '>' }}{% for i in range(20) %}{% endfor %}{{ m.content | trim }}";
    let tokenizer =
        load("sentencepiece", &format!("{{% for m in messages %}}{each}{{% endfor %}}"));
    let encode = |count: usize, bytes: usize| {
        let messages = vec![Message::user("a ".repeat(bytes / 2)); count];
        let limits = Limits::new(usize::MAX, 1 << 20);
        within(limits, |limits| tokenizer.encode_chat_within(&messages, limits)).map(drop)
    };
    assert_eq!([encode(1500, 2), encode(1, 60_000)], [Ok(()); 2]);
    assert_eq!([encode(5000, 2), encode(1, 600_000), encode(6, 100_000)], [Err("room"); 3]);
}
