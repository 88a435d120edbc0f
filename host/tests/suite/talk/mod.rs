//! Batches, chats and the server, on tiny models that have been given a tokenizer.

mod anthropic;
mod batch;
mod chat;
mod choices;
mod client;
mod constraints;
mod dialect;
mod fields;
mod front_door;
mod load;
mod logprobs;
mod long_chat;
#[cfg(target_os = "linux")]
mod mtp;
mod pipes;
mod prefix_cache;
mod publisher;
mod responses;
mod serve;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{Fixture, assert_refused, forebay};
use crate::rewrite::{configure, edit_json, edit_tensors};

const FLAGS: &str = "--memory 96MiB --cores 1";
const CALL: &str = r#"<tool_call>{"name":"f","arguments":{"n":1}}</tool_call>"#;
/// Tokens 3 and on. A scripted model says them in this order, and then ends its answer.
const SCRIPT: [&str; 5] = ["<think>", "Hm", "</think>", "So", CALL];
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}\
    {% if tools %}+{% endif %}{% if enable_thinking is false %}<think></think>{% else %}:{% endif %}";

/// A fixture with a chat template and a tokenizer, whose 101 tokens are three special ones, the
/// script's, and single characters.
pub fn talker(name: &str) -> TempDir {
    let folder = Fixture::named(name).safetensors().unwrap();
    let added = ["<unk>", "<s>", "</s>"].into_iter().chain(SCRIPT);
    let characters = ('!'..='|').chain(['Ġ']).map(String::from);
    let pieces = added.clone().map(String::from).chain(characters);
    let vocabulary: serde_json::Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let added: Vec<_> = (0..).zip(added).map(|(id, content)| {
        json!({"id": id, "content": content, "special": id < 4, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    }).collect();

    let tokenizer = folder.path().join("tokenizer.json");
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/text");
    fs::copy(text.join("smollm/tokenizer.json"), &tokenizer).unwrap();
    edit_json(&tokenizer, |tokenizer| {
        tokenizer["model"]["vocab"] = vocabulary.into();
        tokenizer["model"]["merges"] = json!([]);
        tokenizer["added_tokens"] = added.into();
    });
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    configure(folder.path(), "max_position_embeddings", 30_000.into());
    folder
}

/// The token whose embedding is NaN in [`with_nan_token`].
const NAN_TOKEN: usize = 99;

/// A talker whose LM head never chooses [`NAN_TOKEN`], so that only a prompt with it gives NaN.
fn with_nan_token(name: &str) -> TempDir {
    let folder = talker(name);
    configure(folder.path(), "tie_word_embeddings", false.into());
    edit_tensors(folder.path(), |tensors| {
        let mut embedding = tensors["model.embed_tokens.weight"].clone();
        let row_bytes = embedding.bytes.len() / embedding.shape[0] as usize;
        let row = NAN_TOKEN * row_bytes..(NAN_TOKEN + 1) * row_bytes;
        let head = tensors.entry("lm_head.weight".into()).or_insert(embedding.clone());
        head.bytes[row.clone()].fill(0);
        embedding.bytes[row].fill(0xff);
        tensors.insert("model.embed_tokens.weight".into(), embedding);
    });
    folder
}

/// A talker whose layers do nothing, and whose LM head maps each token to the script's next.
pub fn scripted() -> TempDir {
    const HIDDEN_SIZE: usize = 64;
    const ONE: [u8; 2] = [0x80, 0x3f];
    let folder = talker("llama");
    let end = 3 + SCRIPT.len();
    let next = |token: usize| {
        if (3..end - 1).contains(&token) {
            token + 1
        } else if token == end - 1 {
            2
        } else {
            3
        }
    };
    edit_tensors(folder.path(), |tensors| {
        tensors.values_mut().for_each(|tensor| tensor.bytes.fill(0));
        let mut set = |name: &str, row: usize, column: usize| {
            let at = 2 * (row * HIDDEN_SIZE + column);
            tensors.get_mut(name).unwrap().bytes[at..at + 2].copy_from_slice(&ONE);
        };
        (0..101).for_each(|token| set("model.embed_tokens.weight", token, token.min(end)));
        (0..HIDDEN_SIZE).for_each(|column| set("model.norm.weight", 0, column));
        (0..=end).for_each(|token| set("lm_head.weight", next(token), token));
    });
    folder
}

#[test]
fn completions_name_the_verbs_and_every_verb_has_an_example() {
    let printed = |verb, argument| {
        let output = forebay(verb, argument, "").output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    let script = printed("completions", "fish");
    assert!(script.contains("-l prompt-cache") && !script.contains("__native"));
    for verb in ["run", "chat", "serve", "plan", "inspect", "devices", "bench", "completions"] {
        assert!(script.contains(&format!("-a \"{verb}\"")), "{verb}");
        assert!(printed(verb, "--help").contains(&format!("\n  forebay {verb}")), "{verb}");
    }
}

#[test]
fn a_prompt_that_is_far_too_long_is_refused_from_its_start() {
    let folder = talker("llama");
    let path = folder.path().join("prompt.txt");
    let run = |flag| forebay("run", folder.path(), &format!("{FLAGS} {flag}")).arg(&path).output();
    fs::write(&path, "x ".repeat(4 << 20)).unwrap();
    assert_refused(&run("--prompt-file").unwrap(), 2, &["do not fit", "context of 30000"]);
    fs::File::create(&path).unwrap().set_len(1 << 32).unwrap();
    for flag in ["--prompt-file", "--batch"] {
        assert_refused(&run(flag).unwrap(), 1, &["prompt.txt", "longer than"]);
    }
}

#[test]
fn a_message_too_large_for_the_memory_is_refused_for_what_would_not_help() {
    let folder = talker("llama");
    let path = folder.path().join("prompt.txt");
    // This tokenizer drops a tab, so tabs fill no context.
    for (unit, named) in [("x", "context of 30000"), ("\t", "raise --memory")] {
        fs::write(&path, unit.repeat(1 << 20)).unwrap();
        let output =
            forebay("run", folder.path(), "--memory 1MiB --prompt-file").arg(&path).output();
        assert_refused(&output.unwrap(), 2, &[named]);
    }
}

#[test]
fn perplexity_reads_no_more_of_a_text_than_its_windows_need() {
    let folder = talker("llama");
    let path = folder.path().join("text.txt");
    let score = |text: &[u8]| {
        fs::write(&path, text).unwrap();
        let flags = format!("{FLAGS} --window 8 --windows 2");
        forebay("perplexity", folder.path(), &flags).arg(&path).output().unwrap()
    };
    let start = "It is 1 text of 2 windows. ";
    let exact = score(&start.as_bytes()[..16]);
    assert!(exact.status.success());
    assert_eq!(score(&[start.repeat(999).as_bytes(), b"\xff"].concat()).stdout, exact.stdout);
    assert_refused(&score(b"It is \xff"), 1, &["text.txt", "not UTF-8"]);
}
