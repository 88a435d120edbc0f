//! Expected values come from transformers, by way of `scripts/make_text_fixtures.py`.

use std::fs;
use std::path::{Path, PathBuf};

use forebay_checkpoint::Checkpoint;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

pub(crate) const TOKENIZERS: [&str; 8] =
    ["smollm", "llama-bpe", "qwen2", "gpt-4o", "kimi-k2", "sentencepiece", "minimax-m2", "gemma4"];

#[derive(Deserialize)]
struct Expected {
    /// A text, its ids, and their decoding.
    texts: Vec<(String, Vec<u32>, String)>,
    chat: Vec<u32>,
    eos: u32,
}

pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text").join(path)
}

pub(crate) fn read<T: DeserializeOwned>(path: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(path)).unwrap()).unwrap()
}

pub(crate) fn load(path: &Path) -> Result<Tokenizer, TextError> {
    Tokenizer::load(&Checkpoint::open(path).unwrap())
}

pub(crate) fn conversation() -> [Message; 4] {
    [
        Message::system("Be brief."),
        Message::user(" Is 1 < 2 & \"é\"? "),
        Message::assistant("<think>hm</think>Yes."),
        Message::user("Why?"),
    ]
}

/// A copy of a fixture's folder, without its GGUF.
pub(crate) struct Folder(pub TempDir);

impl Folder {
    pub(crate) fn of(name: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for file in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            folder.write(file, fs::read(fixture(name).join(file)).unwrap());
        }
        folder
    }

    pub(crate) fn write(&self, file: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.path().join(file), content).unwrap();
        self
    }

    pub(crate) fn set(&self, file: &str, pointer: &str, value: Value) -> &Self {
        let text = fs::read(self.0.path().join(file)).unwrap();
        let mut document: Value = serde_json::from_slice(&text).unwrap();
        *document.pointer_mut(pointer).unwrap() = value;
        self.write(file, document.to_string())
    }

    pub(crate) fn load(&self) -> Result<Tokenizer, TextError> {
        load(self.0.path())
    }
}

pub(crate) fn decode(mut decoder: Decoder, tokens: &[u32]) -> String {
    tokens.iter().map(|&token| decoder.push(token)).collect::<String>() + &decoder.finish()
}

fn render(template: &str) -> Result<String, TextError> {
    let special_tokens = [("bos_token", "<s>".to_owned())].into();
    chat::ChatTemplate::new("t".into(), template, special_tokens)
        .render(&conversation(), Limits::NONE)
}

#[test]
fn both_formats_encode_and_decode_as_transformers_does() {
    for name in TOKENIZERS {
        let expected: Expected = read(&format!("{name}/expected.json"));
        for file in ["model.safetensors", "model.gguf"] {
            let tokenizer = load(&fixture(name).join(file)).unwrap();
            for (text, ids, decoded) in &expected.texts {
                assert_eq!(&tokenizer.encode(text).unwrap(), ids, "{name}/{file}: {text:?}");
                assert_eq!(
                    &decode(tokenizer.vocabulary().decoder(), ids),
                    decoded,
                    "{name}/{file}"
                );
            }
            assert_eq!(tokenizer.encode_chat(&conversation()).unwrap(), expected.chat, "{name}");
            assert_eq!(tokenizer.stop_tokens(), [expected.eos], "{name}/{file}");
        }
    }
}

#[test]
fn a_tiktoken_model_encodes_as_tiktoken_does() {
    let folder = Folder::of("kimi-k2");
    let ranks = fs::read(fixture("kimi-k2/tiktoken.model")).unwrap();
    fs::remove_file(folder.0.path().join("tokenizer.json")).unwrap();
    let tokenizer = folder.write("tiktoken.model", ranks).load().unwrap();
    for (text, ids) in read::<Vec<(String, Vec<u32>)>>("kimi-k2/tiktoken.json") {
        assert_eq!(tokenizer.encode(&text).unwrap(), ids, "{text:?}");
        let printed = text.replace("</s>", "").replace("<s>", "");
        assert_eq!(decode(tokenizer.vocabulary().decoder(), &ids), printed);
    }
    let error = folder.write("tiktoken.model", "IQ== 3\n? 4").load().unwrap_err();
    assert!(error.to_string().contains("line 2"), "{error}");
    for cut in ["", "IQ== 3\n"] {
        let error = folder.write("tiktoken.model", cut).load().unwrap_err();
        assert!(error.to_string().contains("ends after"), "{error}");
    }
    let error =
        folder.set("tokenizer_config.json", "/tokenizer_class", json!("Other")).load().unwrap_err();
    assert!(error.to_string().contains("Other"), "{error}");
}

#[test]
fn harmony_channels_come_out_as_reasoning_calls_and_plain_text() {
    let markers = ["start", "channel", "constrain", "message", "end"].into_iter().zip(600..);
    let added = markers.map(|(name, id)| {
        json!({"id": id, "content": format!("<|{name}|>"), "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let tokenizer = Folder::of("gpt-4o")
        .set("tokenizer.json", "/added_tokens", added.collect())
        .load()
        .unwrap();
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>";
    for (header, body, expected) in [
        ("<|channel|>final", "It is é.", "It is é."),
        ("<|channel|>commentary to=functions.f <|constrain|>json", "{\"a\": 1}", call),
        (" to=functions.f<|channel|>commentary json", "{\"a\": 1}", call),
    ] {
        let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
        let tokens = tokenizer.encode(&format!("{thought}{header}<|message|>{body}")).unwrap();
        assert_eq!(
            decode(tokenizer.vocabulary().decoder(), &tokens),
            format!("<think>Hm.</think>{expected}")
        );
    }
}

#[test]
fn a_character_split_over_tokens_is_held_back_until_it_is_whole() {
    // The halves of 🦀, f0 9f a6 80, in GPT-2's alphabet.
    let pieces = ["ð", "Ł", "¦", "Ģ", "ðŁ", "¦Ģ", "Ł¦Ģ"];
    let vocab: serde_json::Map<_, _> =
        (9..).zip(pieces).map(|(id, p)| (p.into(), id.into())).collect();
    let folder = Folder::of("smollm");
    folder.set("tokenizer.json", "/model", json!({ "vocab": vocab, "merges": [] }));
    let vocabulary = folder.load().unwrap().vocabulary();
    for split in [&[9, 15][..], &[13, 14], &[9, 10, 11, 12], &[9, u32::MAX, 15]] {
        let mut decoder = vocabulary.decoder();
        let (last, start) = split.split_last().unwrap();
        assert!(start.iter().all(|&token| decoder.push(token).is_empty()));
        assert_eq!(decoder.clone().finish(), "\u{fffd}");
        assert_eq!([decoder.push(*last), decoder.finish()], ["🦀", ""]);
    }
}

#[test]
fn a_continuation_keeps_the_space_that_sentencepiece_drops_at_the_start() {
    let tokenizer = load(&fixture("sentencepiece/model.gguf")).unwrap();
    let tokens = tokenizer.encode("the work").unwrap();
    assert_eq!(decode(tokenizer.vocabulary().decoder(), &tokens), "the work");
    assert_eq!(decode(tokenizer.vocabulary().continuing_decoder(), &tokens), " the work");
}

#[test]
fn stored_truncation_and_padding_are_ignored() {
    let folder = Folder::of("smollm");
    let whole = folder.load().unwrap().encode("one two three four").unwrap();
    folder.set("tokenizer.json", "/truncation", json!({ "max_length": 2, "stride": 0 }));
    folder.set("tokenizer.json", "/padding", json!({ "strategy": { "Fixed": 99 } }));
    assert_eq!(folder.load().unwrap().encode("one two three four").unwrap(), whole);
}

#[test]
fn what_cannot_be_used_is_refused_by_name() {
    for (pointer, value, named) in [
        ("/model", json!({ "type": "Unigram", "vocab": [["a", 0.0]] }), "Unigram"),
        ("/model/merges", json!(["no such"]), "nosuch"),
        ("/model/vocab/a", json!(u32::MAX), "token id"),
        ("/model/end_of_word_suffix", json!("</w>"), "</w>"),
        ("/decoder", json!({ "type": "CTC" }), "CTC"),
        ("/post_processor", json!({ "type": "Novel" }), "Novel"),
        ("", json!("cut"), "tokenizer.json"),
    ] {
        let error = Folder::of("smollm").set("tokenizer.json", pointer, value).load().unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }

    let mut gguf = fs::read(fixture("smollm/model.gguf")).unwrap();
    let kind = gguf.windows(6).position(|bytes| bytes == b"smollm").unwrap();
    gguf[kind..][..6].copy_from_slice(b"future");
    let folder = Folder::of("smollm");
    let error = load(&folder.write("a.gguf", gguf).0.path().join("a.gguf")).unwrap_err();
    assert!(error.to_string().contains("tokenizer.ggml.pre \"future\""), "{error}");
}

#[test]
fn a_checkpoint_without_a_tokenizer_says_so_and_plans_no_memory_for_one() {
    let folder = Folder::of("smollm");
    let checkpoint = Checkpoint::open(folder.0.path()).unwrap();
    assert!(has_tokenizer(&checkpoint) && tokenizer_memory(&checkpoint).vocabulary_bytes > 0);
    fs::remove_file(folder.0.path().join("tokenizer.json")).unwrap();
    assert!(!has_tokenizer(&checkpoint));
    assert_eq!(tokenizer_memory(&checkpoint), Default::default());
    assert!(matches!(folder.load(), Err(TextError::NoTokenizer { .. })));
    assert!(matches!(folder.write("tekken.json", "{}").load(), Err(TextError::Tekken { .. })));
}

#[test]
fn the_template_is_found_in_each_of_its_places() {
    let folder = Folder::of("smollm");
    let prompt = || {
        let tokenizer = folder.load()?;
        Ok::<_, TextError>(decode(tokenizer.vocabulary().decoder(), &tokenizer.encode_chat(&[])?))
    };
    folder.write("tokenizer_config.json", r#"{"chat_template": null}"#);
    assert!(!folder.load().unwrap().has_chat_template());
    assert!(
        matches!(prompt(), Err(error) if error.to_string() == TextError::NoChatTemplate.to_string())
    );

    let named = json!([{"name": "rag", "template": "no"}, {"name": "default", "template": "list"}]);
    folder.set("tokenizer_config.json", "/chat_template", named);
    assert_eq!(prompt().unwrap(), "list");
    folder.write("chat_template.jinja", "file {{ eos_token }}\n");
    folder.write("special_tokens_map.json", r#"{"eos_token": {"content": "<think>"}}"#);
    assert_eq!(prompt().unwrap(), "file <think>");
}

#[test]
fn the_template_named_tool_use_is_chosen_for_tools() {
    let folder = Folder::of("smollm");
    let texts = || {
        let tokenizer = folder.load().unwrap();
        [false, true]
            .map(|has_tools| tokenizer.chat_template_for(has_tools).unwrap().text().to_owned())
    };
    folder.write("tokenizer_config.json", r#"{"chat_template": "one"}"#);
    assert_eq!(texts(), ["one", "one"]);
    let named =
        json!([{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]);
    folder.set("tokenizer_config.json", "/chat_template", named);
    assert_eq!(texts(), ["a", "b"]);
    fs::create_dir(folder.0.path().join("additional_chat_templates")).unwrap();
    folder.write("chat_template.jinja", "c").write("additional_chat_templates/tool_use.jinja", "d");
    assert_eq!(texts(), ["c", "d"]);
}

#[test]
fn templates_render_as_in_transformers() {
    for (template, expected) in read::<Vec<(String, String)>>("templates.json") {
        assert_eq!(render(&template).unwrap(), expected, "{template}");
    }
}

#[test]
fn a_template_that_refuses_breaks_or_runs_away_is_an_error() {
    for (template, named) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "syntax error"),
        ("{{ strftime_now('%Q') }}", "%Q"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
    ] {
        let error = render(template).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn a_template_cannot_expand_past_its_limits() {
    let grown = |growth: &str, end: &str| {
        format!(
            "{{% set n = namespace(x='ab') %}}{{% for _ in range(50) %}}{{% set n.x = {growth} %}}\
             {{% endfor %}}{{{{ {end} }}}}"
        )
    };
    for (template, named) in [
        (grown("n.x ~ n.x", "1"), "fuel"),
        (grown("n.x + n.x", "1"), "fuel"),
        (grown("[n.x, n.x]", "n.x | tojson"), "fuel"),
        (grown("[n.x, n.x]", "''.join([n.x])"), "fuel"),
        (grown("[n.x, n.x]", "raise_exception(n.x)"), "fuel"),
        ("{{ 'x' * 10**10 }}".into(), "fuel"),
        ("{{ 'x' * 99999999 }}".into(), "fuel"),
        ("{{ range(10**9) | list }}".into(), "too many elements"),
        ("{{ ([0] * 99999999) | tojson }}".into(), "fuel"),
        ("{{ ''.join(['x' * 999999] * 9999) }}".into(), "fuel"),
        ("{{ '{:9999999999}'.format(1) }}".into(), "fuel"),
        ("{{ ('{0}' * 9999).format('x' * 999999) }}".into(), "fuel"),
        ("{{ (',' * 4000000).split(',') | length }}".into(), "fuel"),
        ("{{ strftime_now('%+' * 2000000) }}".into(), "fuel"),
        ("{{ 'x ' * 999999 }}".into(), "the limit for these messages"),
        ("x".repeat((1 << 20) + 1), "longer than"),
        (format!("{{{{ {}1 }}}}", "1+".repeat(99_999)), "chains"),
        (format!("{{{{ '}}}}' {} }}}}", "|e".repeat(99_999)), "chains"),
        (format!("{{{{ {}1 }}}}", "not ".repeat(99_999)), "chains"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(9999)), "chains"),
    ] {
        let error = render(&template).map(|prompt| prompt.len()).unwrap_err();
        assert!(error.to_string().contains(named), "{template:.200}: {error}");
    }
}

#[test]
fn a_macro_that_calls_itself_for_ever_is_an_error() {
    let endless = || render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}");
    // The frames of an unoptimised build are many times larger.
    let thread = std::thread::Builder::new().stack_size(16 << 20).spawn(endless).unwrap();
    let error = thread.join().unwrap().unwrap_err();
    assert!(error.to_string().contains("recursion limit"), "{error}");
}

#[test]
fn long_messages_and_many_messages_are_within_a_templates_limits() {
    let text = "{% for m in messages %}{{ '<' + m.role + '>' + m.content.strip() + '</' + m.role + '>' }}{% endfor %}";
    let template = chat::ChatTemplate::new("t".into(), text, Default::default());
    for (count, bytes) in [(1, 16 << 20), (20_000, 1)] {
        let messages = vec![Message::user("x".repeat(bytes)); count];
        assert_eq!(template.render(&messages, Limits::NONE).unwrap().len(), count * (bytes + 13));
    }
}

#[test]
fn a_template_file_that_is_too_long_stops_only_a_chat() {
    let folder = Folder::of("smollm");
    let file = fs::File::create(folder.0.path().join("chat_template.jinja")).unwrap();
    file.set_len(1 << 32).unwrap();
    let tokenizer = folder.load().unwrap();
    assert!(!tokenizer.encode("a").unwrap().is_empty());
    let error = tokenizer.encode_chat(&conversation()).unwrap_err();
    assert!(error.to_string().contains("longer than"), "{error}");
}

#[test]
fn a_tokenizer_file_that_is_nested_too_deeply_is_refused() {
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        let deep = format!("{{\"unread\": {}", "[".repeat(1000));
        let error = Folder::of("smollm").write(file, deep).load().unwrap_err().to_string();
        assert!(error.contains(file) && error.contains("128 levels"), "{error}");
    }
}

#[test]
fn any_text_and_any_tokens_agree_with_the_tokenizers_crate() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(128) };
    for name in TOKENIZERS {
        let reference =
            tokenizers::Tokenizer::from_file(fixture(name).join("tokenizer.json")).unwrap();
        let [json, gguf] = ["model.safetensors", "model.gguf"]
            .map(|file| load(&fixture(name).join(file)).unwrap());
        let texts = "( {1,3}|the|'s|[a-t]{1,6}|[A-Z]|[0-9]{1,5}|\n|\t|e\u{301}|\\PC){0,24}";
        proptest!(config.clone(), |(text in texts, ids in prop::collection::vec(0..600u32, 0..24))| {
            let expected = reference.encode(text.as_str(), true).unwrap();
            prop_assert_eq!(json.encode(&text).unwrap(), expected.get_ids(), "{}", name);
            prop_assert_eq!(gguf.encode(&text).unwrap(), expected.get_ids(), "{}", name);
            // On bytes that are not UTF-8, its SentencePiece decoder also loses their neighbours.
            let expected = reference.decode(&ids, true).unwrap();
            if !["sentencepiece", "gemma4"].contains(&name) || !expected.contains('\u{fffd}') {
                prop_assert_eq!(decode(gguf.vocabulary().decoder(), &ids), expected, "{}", name);
            }
        });
    }
}
