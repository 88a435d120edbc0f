//! Under a low `ulimit`, a run fits, or ends with an error that names the limit.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::fixture::{MIB, assert_refused, forebay, json, scratch, under_ulimit};
use crate::rewrite::configure;
use crate::talk::talker;

fn run(model: &Path, flags: &str) -> Command {
    forebay("run", model, &format!("--tokens 5,6 --ignore-eos --cores 2 --engine cpu {flags}"))
}

/// `sh` counts this limit in blocks of 512 bytes.
fn file_size(bytes: u64) -> String {
    format!("-f {}", bytes / 512)
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn a_kv_cache_beyond_the_address_space_or_the_file_size_fits_by_default() {
    let folder = talker("llama");
    let model = folder.path();
    configure(model, "max_position_embeddings", (1 << 20).into());
    let long = || {
        let mut command = run(model, "-n 4 --context 600000");
        command.arg("--spill-dir").arg(model);
        command
    };
    let free = json(long().args(["--memory", "2GiB"]));
    assert!(free["planned_bytes"]["hbm"].as_u64().unwrap() > 128 * MIB, "{free}");
    for limit in ["-v 131072".to_owned(), file_size(16 * MIB)] {
        assert_eq!(json(&mut under_ulimit(&limit, &long()))["tokens"], free["tokens"], "{limit}");
    }
    let too_much = under_ulimit("-v 131072", long().args(["--memory", "2GiB"])).output().unwrap();
    assert_refused(&too_much, 1, &["`ulimit -v`", "128 MiB", "--memory"]);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn a_file_or_a_plan_beyond_the_file_size_names_the_limit() {
    let model = talker("llama");
    let folder = scratch();
    let mut command = run(model.path(), "-n 1000 --memory 64MiB");
    command.arg("--trace").arg(folder.path().join("trace"));
    let output = under_ulimit(&file_size(2 * MIB), &command).output().unwrap();
    assert_refused(&output, 1, &["trace", "`ulimit -f`", "2 MiB"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    let output = under_ulimit("-f 8", &run(model.path(), "-n 1")).output().unwrap();
    assert_refused(&output, 3, &["`ulimit -f`", "4 KiB"]);
}

#[test]
fn each_number_of_descriptors_runs_or_names_the_limit() {
    let model = talker("llama");
    let command = || run(model.path(), "-n 2 --memory 64MiB");
    let expected = json(&mut command());
    let mut outcomes = Vec::new();
    for limit in (4..14).chain([64]) {
        let output = under_ulimit(&format!("-n {limit}"), &command()).arg("--json").output();
        let output = output.unwrap();
        if output.status.success() {
            let report: Value = serde_json::from_slice(&output.stdout).unwrap();
            assert_eq!(report["tokens"], expected["tokens"]);
        } else if output.status.code() != Some(127) {
            // That status is the dynamic loader's, where the harness has left descriptors open.
            assert_refused(&output, 1, &[&format!("`ulimit -n` limits the open files to {limit}")]);
        }
        outcomes.push(output.status.code());
    }
    assert!(outcomes.contains(&Some(1)) && outcomes.ends_with(&[Some(0)]), "{outcomes:?}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn a_heap_or_a_stack_beyond_the_data_limit_names_it() {
    let folder = talker("llama");
    let model = folder.path();
    let many_cores = forebay("run", model, "--tokens 5 -n 1 --cores 16 --memory 64MiB");
    assert_refused(&under_ulimit("-d 12288", &many_cores).output().unwrap(), 1, &["`ulimit -d`"]);

    configure(model, "comment", "x".repeat(12 << 20).into());
    let output = under_ulimit("-d 16384", &run(model, "-n 1 --memory 256MiB")).output().unwrap();
    assert_refused(&output, 3, &["out of memory", "`ulimit -d`", "16 MiB"]);
}
