//! `forebay chat`, with its messages on a pipe.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{CALL, FLAGS, scripted, talker};
use crate::fixture::{assert_refused, forebay};
use crate::rewrite::{configure, edit_tensors};

fn start(model: &Path, flags: &str, messages: &str) -> Child {
    let mut command = forebay("chat", model, &format!("{FLAGS} {flags}"));
    command.current_dir(model).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A chat that refuses to start reads nothing.
    let _ = child.stdin.take().unwrap().write_all(messages.as_bytes());
    child
}

pub(super) fn chat(model: &Path, flags: &str, messages: &str) -> Output {
    start(model, flags, messages).wait_with_output().unwrap()
}

fn answers(model: &Path, flags: &str, messages: &str) -> Vec<Value> {
    let output = chat(model, &format!("--json -n 6 {flags}"), messages);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["answers"].as_array().unwrap().clone()
}

#[test]
fn a_prompt_cache_resumes_a_conversation_in_the_next_run() {
    let first = "a message that fills more than one block of the cache, and then some more of it\n";
    for name in ["llama", "lfm2"] {
        let folder = talker(name);
        let unbroken = answers(folder.path(), "", &format!("{first}second\n"));
        answers(folder.path(), "--prompt-cache cache", first);
        let resumed = answers(folder.path(), "--prompt-cache cache", "second\n");
        assert_eq!(resumed[0], unbroken[1], "{name}");
        assert!(resumed[0]["cached_tokens"].as_u64().unwrap() > 64, "{name}: {}", resumed[0]);
    }
}

#[test]
fn a_prompt_cache_serves_only_the_routing_that_made_it() {
    let folder = talker("granite-moe");
    let first = "a message that fills more than one block of the cache, and then some more of it\n";
    let prefer = |strength, cached| {
        format!("--prefer-cached-experts {strength} --assume-cached-experts {cached}")
    };
    let routings = [prefer(9, 3), prefer(1, 3), prefer(9, 2), String::new()];
    for (made, used) in [(0, 0), (0, 1), (0, 2), (0, 3), (3, 0)] {
        let _ = fs::remove_file(folder.path().join("cache"));
        let with_cache = |at: usize| format!("{} --prompt-cache cache", routings[at]);
        answers(folder.path(), &with_cache(made), first);
        let resumed = answers(folder.path(), &with_cache(used), "second\n").remove(0);
        assert_eq!(resumed["cached_tokens"] != 0, made == used, "{made} {used}: {resumed}");
        if made == used {
            let unbroken = answers(folder.path(), &routings[made], &format!("{first}second\n"));
            assert_eq!(resumed, unbroken[1]);
        }
    }
}

#[test]
fn a_prompt_cache_resumes_with_its_kv_type_and_is_prefilled_again_with_another() {
    let first = "a message that fills more than one block of the cache, and then some more of it\n";
    let folder = talker("llama");
    let model = folder.path();
    let unbroken = answers(model, "--kv-type q8_0", &format!("{first}second\n"));
    answers(model, "--kv-type q8_0 --prompt-cache cache", first);
    let resumed = answers(model, "--kv-type q8_0 --prompt-cache cache", "second\n");
    assert_eq!(resumed[0], unbroken[1]);
    assert!(resumed[0]["cached_tokens"].as_u64().unwrap() > 64, "{}", resumed[0]);
    for ty in ["f16", "q8_0"] {
        let output = chat(model, &format!("-n 1 --kv-type {ty} --prompt-cache cache"), "more\n");
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && stderr.contains("another --kv-type"), "{stderr}");
        assert!(stderr.contains("resuming after"), "{stderr}");
    }
}

#[test]
fn a_prompt_cache_of_another_model_or_a_damaged_one_is_refused_and_kept() {
    let folder = talker("llama");
    let flags = "--prompt-cache cache";
    let model = folder.path();
    let cache = model.join("cache");
    answers(model, flags, "hello\n");
    let whole = fs::read(&cache).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 100] ^= 1;
    let damaged = [
        (&flipped[..], "damaged"),
        (&whole[..whole.len() / 2], "cut short"),
        (b"notes", "not a prompt cache"),
    ];
    for (bytes, cause) in damaged {
        fs::write(&cache, bytes).unwrap();
        assert_refused(&chat(model, flags, "hi\n"), 1, &["cache", cause]);
        assert!(fs::read(&cache).unwrap() == bytes);
    }

    let rescaled = talker("llama");
    let tuned = talker("llama");
    configure(rescaled.path(), "rope_theta", 999.into());
    edit_tensors(tuned.path(), |tensors| tensors.get_mut("lm_head.weight").unwrap().bytes[0] ^= 1);
    for other in [rescaled, tuned] {
        fs::write(other.path().join("cache"), &whole).unwrap();
        assert_refused(&chat(other.path(), flags, "hi\n"), 1, &["another model"]);
    }
}

#[test]
fn reasoning_goes_to_stderr_and_a_message_too_long_ends_nothing() {
    let folder = scripted();
    let output =
        chat(folder.path(), "--context 64", &format!("{}\nhi\n/exit\nhi\n", "x".repeat(99)));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(stdout, format!("So{CALL}\n"));
    assert!(output.status.success() && stderr.contains("context of 64") && stderr.contains("Hm"));
    assert!(!stderr.contains('\x1b'));
}

#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    let folder = scripted();
    // No token ends an answer now.
    configure(folder.path(), "eos_token_id", Value::Null);
    let mut child = start(folder.path(), "--context 30000", "hi\n/help\n");
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains("(stopped)\n/clear"), "{stderr}");
}

#[test]
fn a_line_too_long_to_hold_is_skipped_with_the_lines_that_continue_it() {
    let folder = talker("llama");
    let messages = format!("{}\\\ncontinued\r\nHi\\\r\nthere", "é".repeat(300_000));
    let output = chat(folder.path(), "--json -n 1", &messages);
    assert!(String::from_utf8_lossy(&output.stderr).contains("of text do not fit"));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["messages"][0]["content"], "Hi\nthere");
    assert_eq!(report["answers"].as_array().unwrap().len(), 1);
    assert_eq!(answers(folder.path(), "", ""), [] as [Value; 0]);
}

#[test]
fn a_large_template_gets_the_memory_to_be_compiled() {
    let folder = talker("llama");
    let expected = answers(folder.path(), "", "hi\n");
    let path = folder.path().join("chat_template.jinja");
    let unused = "{% set a = b %}".repeat(3000);
    let template = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("{{% if false %}}{unused}{{% endif %}}{template}")).unwrap();
    assert_eq!(answers(folder.path(), "", "hi\n"), expected);
}

#[test]
fn the_memory_for_text_follows_the_default_context_of_a_sliding_window() {
    let folder = talker("mistral");
    // This tokenizer drops a tab, so tabs fill no context.
    let message = format!("a{}b\n", "\t".repeat(250_000));
    assert_eq!(answers(folder.path(), "", &message).len(), 1);
    assert_eq!(answers(folder.path(), "--context 4096", &message).len(), 0);
}
