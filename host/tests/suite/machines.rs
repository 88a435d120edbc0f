//! Hosts with a full disk or `/dev/shm`, or with a baseline CPU. `cargo xtask test` installs what
//! these tests need, and runs them.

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
    let model = crate::talk::talker("llama");
    let usual =
        || forebay("run", model.path(), "-p Hello -n 8 --ignore-eos --memory 96MiB --cores 2");
    let mut emulated = Command::new("qemu-x86_64");
    emulated.arg(usual().get_program()).args(usual().get_args()).env_remove("FOREBAY_ISA");
    let report = json(emulated.env("QEMU_CPU", "qemu64").env("FOREBAY_RUNNER", "qemu-x86_64"));
    assert_eq!(
        (&report["kernels"], &report["tokens"]),
        (&"scalar".into(), &json(&mut usual())["tokens"])
    );
}
