//! A chat that outgrows its context, and its commands.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::chat::chat;
use super::{scripted, talker};
use crate::fixture::assert_refused;
use crate::rewrite::configure;

/// The report, and stderr.
fn talk(model: &Path, flags: &str, lines: &str) -> (Value, String) {
    let output = chat(model, &format!("--json {flags}"), lines);
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{stderr}");
    (serde_json::from_slice(&output.stdout).unwrap(), stderr)
}

fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|item| &item[field]).collect()
}

#[test]
fn a_chat_goes_on_for_50_turns_in_a_context_of_512() {
    let folder = scripted();
    let lines: String = (0..50).map(|turn| format!("message {turn:02}\n")).collect();
    let (report, stderr) = talk(folder.path(), "--context 512 --system Brief.", &lines);
    assert!(!stderr.contains("error"), "{stderr}");
    assert_eq!(column(&report["answers"], "finish"), [&json!("stop-token"); 50]);

    let counts =
        |field| column(&report["answers"], field).into_iter().map(|it| it.as_u64().unwrap());
    let prompts: Vec<_> = counts("prompt_tokens").collect();
    assert!(
        prompts.iter().all(|&tokens| tokens <= 384),
        "a quarter is for the answer: {prompts:?}"
    );
    let drops = stderr.matches("oldest turns, and kept the system prompt").count();
    assert!((2..=9).contains(&drops), "{stderr}");
    let prefilled = prompts.iter().zip(counts("cached_tokens")).map(|(all, cached)| all - cached);
    assert_eq!(prefilled.filter(|&tokens| tokens > 100).count(), drops, "{report}");

    let messages = column(&report["messages"], "content");
    let turns = messages.len() / 2;
    let kept = (50 - turns..50).map(|turn| json!(format!("message {turn:02}")));
    assert!(turns >= 5 && messages[0] == "Brief.", "{messages:?}");
    assert!(messages[1..].iter().step_by(2).map(|&it| it.clone()).eq(kept), "{messages:?}");
}

#[test]
fn an_answer_that_fills_the_context_does_not_end_the_chat() {
    let folder = scripted();
    // No token ends an answer now.
    configure(folder.path(), "eos_token_id", Value::Null);
    let (report, stderr) = talk(folder.path(), "--context 64 --prompt-cache cache", "a\nhi\nhi\n");
    assert_eq!(column(&report["answers"], "finish"), [&json!("context-full"); 3], "{stderr}");
    let lengths =
        column(&report["answers"], "tokens").into_iter().map(|it| it.as_array().unwrap().len());
    assert!(lengths.min() >= Some(16), "{report}");
    let (resumed, stderr) = talk(folder.path(), "--context 64 --prompt-cache cache", "hi\n");
    assert!(stderr.contains("resuming") && stderr.contains("dropped the oldest turn"), "{stderr}");
    assert_eq!(resumed["answers"][0]["text"], report["answers"][2]["text"]);
}

#[test]
fn what_cannot_fit_even_alone_is_refused_and_displaces_nothing() {
    let folder = scripted();
    let long = "x".repeat(130);
    let lines = format!("a\n{long}\n/set system {long}\nb\n");
    let (report, stderr) = talk(folder.path(), "--context 128 -n 2", &lines);
    assert_eq!(stderr.matches("error: ").count(), 2, "{stderr}");
    assert_eq!(column(&report["messages"], "content"), ["a", "", "b", ""]);
    let output = chat(folder.path(), &format!("--context 128 --system {long}"), "a\n");
    assert_refused(&output, 2, &["system prompt", "--context"]);
}

#[test]
fn old_turns_also_make_room_in_the_memory_for_text() {
    let folder = talker("llama");
    // It leaves the padding out, so that fills no context.
    let template = "{% for m in messages %}{{ m.content[:1] }}{% endfor %}:";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let lines: String =
        ('a'..='l').map(|start| format!("{start}{}\n", "x".repeat(100_000))).collect();
    let (report, stderr) = talk(folder.path(), "--context 512 -n 1 --system S", &lines);
    assert!(
        stderr.contains("the memory for text is full") && !stderr.contains("error"),
        "{stderr}"
    );
    assert_eq!(report["answers"].as_array().unwrap().len(), 12);
    assert_eq!(report["messages"][0]["content"], "S");
}

#[test]
fn undo_retry_and_set_give_the_answers_of_a_chat_that_began_so() {
    let folder = talker("llama");
    let talk = |flags: &str, lines| talk(folder.path(), flags, lines).0;
    let sampling = "--temperature 3 --top-k 50 --min-p 0.01 --presence-penalty 1";
    let direct = talk(&format!("{sampling} -n 9 --seed 5 --thinking off --system S"), "a\nc\n");
    let lines = "/set temperature 3\n/set top_k=50\n/set parameter min-p 0.01\n/set seed 5\n\
        /set presence-penalty 1\n/set max-tokens 9\n/set thinking off\n/set system S\n\
        a\nb\n/undo\nc\n";
    assert_eq!(talk("", lines)["messages"], direct["messages"]);

    let retried =
        talk(&format!("{sampling} -n 9 --seed 4 --thinking off --system S"), "a\n/retry\n");
    assert_ne!(retried["answers"][0]["tokens"], retried["answers"][1]["tokens"]);
    assert_eq!(
        retried["messages"].as_array().unwrap(),
        &direct["messages"].as_array().unwrap()[..3]
    );
}

#[test]
fn no_line_that_starts_with_one_slash_reaches_the_model() {
    let folder = talker("llama");
    let bad = [
        ("/undo", "nothing to undo"),
        ("/retry", "nothing to retry"),
        ("/exti", "no command `/exti`"),
        (" /usr/bin is a folder", "start with //"),
        ("/", "no command `/`"),
        ("/clear all", "takes nothing"),
        ("/set heat 1", "no setting `heat`"),
        ("/set temperature", "give a number"),
        ("/set temperature -1", "temperature of -1"),
        ("/set top-k 0.5", "give a whole number"),
    ];
    let lines = bad.map(|(line, _)| format!("{line}\n")).concat() + "/help\n/set\n//usr/bin\n";
    let (report, stderr) = talk(folder.path(), "-n 1 -q", &lines);
    assert_eq!(report["answers"].as_array().unwrap().len(), 1);
    assert_eq!(report["messages"][0]["content"], "/usr/bin");
    assert!(
        stderr.starts_with("error: ") && stderr.matches("error: ").count() == bad.len(),
        "{stderr}"
    );
    for words in
        bad.map(|(_, words)| words).into_iter().chain(["/set NAME", "temperature 0 (greedy)"])
    {
        assert!(stderr.contains(words), "no `{words}` in {stderr}");
    }
}
