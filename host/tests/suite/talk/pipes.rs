//! `forebay run` in a script: its prompt's sources, its context, and its help.

use std::fs;
use std::io::{self, Write};
use std::process::{Command, Output};

use serde_json::json;

use super::{FLAGS, talker};
use crate::fixture::{assert_refused, forebay, json};

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The budget that a command names when it is refused in 1 MiB.
fn named_budget(command: impl Fn(&str) -> Command) -> String {
    let message = assert_refused(&command("1MiB").output().unwrap(), 3, &["try --memory "]);
    message.rsplit("--memory ").next().unwrap().trim().to_owned()
}

#[test]
fn a_prompt_file_follows_the_prompt_after_a_blank_line() {
    let folder = talker("llama");
    let model = folder.path();
    // This tokenizer drops a line end.
    let template = r"{{ messages[0].content | replace('\n', '#') }}";
    fs::write(model.join("chat_template.jinja"), template).unwrap();
    let path = model.join("text");
    let run = || forebay("run", model, &format!("{FLAGS} -n 0"));
    for (saved, whole) in [("\u{feff}a\r\nb\r\n", "Sum:##a#b"), ("\n", "Sum:")] {
        fs::write(&path, saved).unwrap();
        let both = json(run().args(["-p", "Sum:", "--prompt-file"]).arg(&path));
        assert_eq!(both["prompt_tokens"], json(run().args(["-p", whole]))["prompt_tokens"]);
    }
    for flags in ["-p a --tokens 1", "--prompt-file a --batch b", "--tokens 1 --batch b"] {
        let output = run().args(flags.split(' ')).output().unwrap();
        assert_refused(&output, 2, &["cannot be used with"]);
    }
}

#[test]
fn piped_input_that_nothing_reads_gets_a_note_and_an_open_pipe_stops_nothing() {
    let folder = talker("llama");
    for (input, flags, stays_open, is_noted) in [
        ("text", "-p a", true, true),
        ("", "-p a", true, false),
        ("", "-p a", false, false),
        ("text", "-p a --prompt-file -", false, false),
    ] {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(input.as_bytes()).unwrap();
        let _open = stays_open.then_some(writer);
        let mut run = forebay("run", folder.path(), &format!("{FLAGS} -n 1 {flags}"));
        let output = run.stdin(reader).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(stderr(&output).contains("--prompt-file -"), is_noted, "{input:?} {flags}");
    }
}

#[test]
fn the_default_context_grows_to_hold_a_prompt_and_its_answer() {
    let folder = talker("llama");
    let model = folder.path();
    // A quarter of this HBM holds less than the shortest default context.
    let caps = "--cores 1 --hbm 320KiB --ignore-eos";
    let run = |flags: &str| forebay("run", model, &format!("--memory 64MiB {caps} {flags}"));
    let prompt = vec![9; 300];
    let tokens = format!("--tokens {}", json!(prompt).to_string().trim_matches(['[', ']']));
    assert_eq!(json(&mut run("--tokens 9 -n 200"))["context"], 201);
    let grown = json(&mut run(&format!("{tokens} -n 3")));
    assert_eq!([&grown["context"], &grown["finish"]], [&json!(303), &json!("max-tokens")]);
    assert_eq!(json(&mut run(&format!("{tokens} -n 3 --context 999")))["tokens"], grown["tokens"]);
    assert_refused(&run(&format!("{tokens} --context 256")).output().unwrap(), 2, &["--context"]);

    let batch = model.join("in.jsonl");
    let lines = [json!({"tokens": [9], "max_tokens": 1}), json!({"tokens": prompt})];
    fs::write(&batch, format!("{}\n{}", lines[0], lines[1])).unwrap();
    let report = json(run("-n 3 --batch").arg(&batch));
    assert_eq!([&report["context"], &report["answered"]], [303, 2]);
}

#[test]
fn a_budget_too_small_for_the_template_names_one_that_runs() {
    let folder = talker("llama");
    let model = folder.path();
    let path = model.join("chat_template.jinja");
    let unused = "{% set a = b %}".repeat(3000);
    let template = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("{{% if false %}}{unused}{{% endif %}}{template}")).unwrap();
    fs::write(model.join("in.jsonl"), r#"{"prompt": "hi"}"#).unwrap();
    for source in ["-p hi", "--batch in.jsonl"] {
        let run = |memory: &str| {
            let mut run =
                forebay("run", model, &format!("--cores 1 -n 1 --memory {memory} {source}"));
            run.current_dir(model);
            run
        };
        json(&mut run(&named_budget(run)));
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /dev/shm")]
fn a_batch_with_no_disk_waits_in_memory_as_far_as_the_budget_has_room() {
    let folder = talker("llama");
    let model = folder.path();
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let input = model.join("in.jsonl");
    let write = |lines: u32| {
        let id = "x".repeat(15_000);
        let line = |at| format!("{{\"id\": \"{id}{at}\", \"tokens\": [{}]}}\n", 9 + at % 90);
        fs::write(&input, (0..lines).map(line).collect::<String>()).unwrap();
    };
    let batch = |memory: &str, spill_dir| {
        let mut run = forebay("run", model, &format!("--memory {memory} --cores 1 -n 2 -o -"));
        run.arg("--batch").arg(&input).arg("--spill-dir").arg(spill_dir).output().unwrap()
    };
    write(9);
    let on_disk = batch("96MiB", model);
    let held = batch("96MiB", in_memory.path());
    assert!(
        held.status.success() && stderr(&held).contains("waits in memory"),
        "{}",
        stderr(&held)
    );
    assert_eq!(held.stdout.iter().filter(|&&byte| byte == b'\n').count(), 9);
    assert!(held.stdout == on_disk.stdout && !stderr(&on_disk).contains("waits in memory"));
    write(150);
    assert_refused(&batch("9MiB", in_memory.path()), 1, &["in.jsonl", "--spill-dir", "--memory"]);
}

#[test]
fn short_help_has_the_everyday_flags_and_both_helps_put_them_first() {
    let help = |verb, flag| String::from_utf8(forebay(verb, flag, "").output().unwrap().stdout);
    for (verb, first) in [("run", "--prompt "), ("chat", "--system "), ("serve", "--port ")] {
        let [short, whole] = ["-h", "--help"].map(|flag| help(verb, flag).unwrap());
        for text in [&short, &whole] {
            let flags = text.split_once("Options:").unwrap().1;
            let order = [first, "--memory <", "--temperature <", "--board <"];
            assert!(order.map(|flag| flags.find(flag).unwrap()).is_sorted(), "{text}");
        }
        for flag in ["--hbm", "--sram", "--staged", "--chips"] {
            assert!(whole.contains(flag) && !short.contains(flag), "{verb} {flag}");
        }
        assert!(!short.contains("HBM"), "{short}");
    }
}
