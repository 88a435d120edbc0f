//! What depends on the size of the system's pages. `cargo xtask test` also runs these with pages of
//! 16 and 64 KiB, under qemu-user.

use std::fs;

use forebay_os::{SharedMemory, page_bytes};

use crate::command_line::STREAMED;
use crate::fixture::{Fixture, KIB, assert_refused, forebay, scratch};

#[test]
fn shared_memory_has_the_size_that_was_asked_for_and_can_replace_a_page() {
    let page = page_bytes();
    let bytes = 2 * page + 100;
    let span = SharedMemory::new(bytes).unwrap().map().unwrap();
    assert_eq!(span.len(), bytes);
    span.copy_in(&vec![1; bytes as usize]);

    let middle = SharedMemory::new(page).unwrap();
    span.rest(page).replace_with(&middle).unwrap();
    middle.map().unwrap().copy_in(&vec![2; page as usize]);
    let mut found = vec![0u8; bytes as usize];
    span.copy_out(&mut found);
    assert!(found == [vec![1; page as usize], vec![2; page as usize], vec![1; 100]].concat());
}

#[test]
fn chips_share_an_exchange_area_only_with_small_pages_and_give_the_bits_of_one() {
    let model = Fixture::named("llama").gguf().unwrap();
    let folder = scratch();
    let file = folder.path().join("logits");
    let run = |flags: &str| {
        let mut command =
            forebay("run", &model, &format!("--tokens 5,6,7 -n 3 --ignore-eos {flags}"));
        let output =
            command.env_remove("FOREBAY_RELAY").arg("--logits").arg(&file).output().unwrap();
        let summary = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{summary}");
        (summary, fs::read(&file).unwrap())
    };
    let (_, alone) = run("--memory 64MiB --cores 1");
    let (summary, together) = run("--memory 128MiB --cores 1 --chips 2");
    let way = if page_bytes() == 4 * KIB { "a shared exchange area" } else { "the host" };
    assert!(summary.contains(&format!("collectives through {way}")), "{summary}");
    assert!(together == alone && run(&format!("{STREAMED} --staged")).1 == alone);
}

#[test]
fn a_runner_that_is_missing_is_named() {
    let model = Fixture::named("llama").gguf().unwrap();
    let mut command = forebay("run", &model, "--tokens 5 -n 1 --memory 64MiB --cores 1");
    let output = command.env("FOREBAY_RUNNER", "no-such-runner").output().unwrap();
    assert_refused(&output, 1, &["native", "cannot run no-such-runner"]);
}
