//! Hosts with a full disk or `/dev/shm`, or with a baseline CPU. `cargo xtask test` installs what
//! these tests need, and runs them.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::command_line::STREAMED;
use crate::fixture::{Fixture, assert_refused, forebay, json, scratch};

/// `command` with mounts of its own, in which `folder` holds only so many `bytes`.
fn with_small(folder: &str, bytes: u32, command: &Command) -> Command {
    let script = format!("mount -t tmpfs -o size={bytes} small '{folder}' && \"$@\"");
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
    unshare.arg(command.get_program()).args(command.get_args());
    unshare
}

fn run(flags: &str) -> Command {
    let flags = format!("--tokens 5,6,7 -n 40 --ignore-eos {flags}");
    forebay("run", Fixture::named("llama").gguf().unwrap(), &flags)
}

#[test]
#[cfg(not(feature = "posix"))]
#[ignore = "needs user namespaces"]
fn a_full_dev_shm_changes_nothing() {
    for flags in ["--memory 64MiB", STREAMED] {
        let [small, usual] = [with_small("/dev/shm", 4096, &run(flags)), run(flags)];
        assert_eq!(json(&mut { small })["tokens"], json(&mut { usual })["tokens"]);
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn an_output_that_fills_its_disk_is_an_error() {
    let folder = scratch();
    let folder = folder.path().to_str().unwrap();
    for (flag, words) in [("--logits", "could not write"), ("--trace", "the trace")] {
        let mut command =
            with_small(folder, 8192, &run(&format!("{STREAMED} {flag} {folder}/out")));
        assert_refused(&command.output().unwrap(), 1, &[words, "No space left"]);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs qemu-x86_64"]
fn a_baseline_x86_64_cpu_gives_the_same_tokens() {
    use std::fs;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;
    use std::process::Stdio;

    const EMULATOR: &str = "qemu-x86_64 -cpu qemu64";
    let model = crate::talk::talker("llama");
    let folder = scratch();
    let [program, prompt] = ["forebay", "prompt"].map(|name| folder.path().join(name));
    let flags = "--memory 96MiB --cores 2 -n 8 --ignore-eos --json";
    let expected = json(forebay("run", model.path(), "-n 8 --ignore-eos").args(["-p", "Hello"]));

    // The emulator lets a program that is started anew escape to the real CPU. So once the host
    // waits for its prompt, its file becomes a script that starts the board in an emulator too.
    let real = env!("CARGO_BIN_EXE_forebay");
    fs::hard_link(real, &program).unwrap();
    nix::unistd::mkfifo(&prompt, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut host = Command::new("env");
    host.args(EMULATOR.split(' ')).arg(&program).arg("run").arg(model.path());
    host.args(flags.split(' ')).arg("--prompt-file").arg(&prompt).env_remove("FOREBAY_ISA");
    let host = host.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let feeder = std::thread::spawn(move || {
        let mut prompt = fs::File::options().write(true).open(prompt).unwrap();
        fs::remove_file(&program).unwrap();
        fs::write(&program, format!("#!/bin/sh\nexec {EMULATOR} '{real}' \"$@\"\n")).unwrap();
        fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
        prompt.write_all(b"Hello").unwrap();
    });
    let output = crate::seeds::finish(host);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    feeder.join().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["kernels"], &report["tokens"]), (&"scalar".into(), &expected["tokens"]));
}
