//! Files and reports that a command writes: what a kill leaves of them, and what they hold in memory.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::fixture::{forebay, json, scratch, under_ulimit};
use crate::rewrite::{Tensor, edit_tensors};
use crate::talk::talker;

/// A run that writes `folder/logits`, and has given its first token.
fn start(model: &Path, folder: &Path) -> Child {
    let mut command = forebay("run", model, "--tokens 5 --ignore-eos --memory 64MiB --cores 1");
    command.args(["--context", "30000", "--logits"]).arg(folder.join("logits"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_kill_leaves_the_old_file_and_nothing_else() {
    let model = talker("llama");
    let folder = scratch();
    let logits = folder.path().join("logits");
    fs::write(&logits, "old").unwrap();
    let mut child = start(model.path(), folder.path());
    child.kill().unwrap();
    child.wait().unwrap();
    // Without `O_TMPFILE` another process removes the name.
    let is_alone = |_| {
        sleep(Duration::from_millis(10));
        fs::read_dir(folder.path()).unwrap().count() == 1
    };
    assert!((0..3000).any(is_alone));
    assert_eq!(fs::read_to_string(&logits).unwrap(), "old");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
fn the_file_that_is_written_is_the_one_that_appears_and_no_copy() {
    use nix::sys::signal::{Signal, kill};
    let model = talker("llama");
    let folder = scratch();
    let real_folder = folder.path().canonicalize().unwrap();
    let child = start(model.path(), folder.path());
    let mut open = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
    let is_output = |path: &Path| fs::read_link(path).is_ok_and(|to| to.starts_with(&real_folder));
    // Held open, so that its number cannot go to another file.
    let written = fs::File::open(open.find(|it| is_output(&it.path())).unwrap().path()).unwrap();
    kill(nix::unistd::Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    crate::seeds::finish(child);
    let appeared = fs::metadata(folder.path().join("logits")).unwrap();
    assert_eq!(appeared.ino(), written.metadata().unwrap().ino());
    assert!(appeared.len() > 0 && appeared.len().is_multiple_of(4 * 101));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn a_report_on_many_tensors_takes_little_more_heap_than_their_headers() {
    const TENSORS: usize = 20_000;
    let model = talker("llama");
    edit_tensors(model.path(), |tensors| {
        let empty =
            Tensor { shape: vec![0], bytes: Vec::new(), ..tensors["lm_head.weight"].clone() };
        tensors.clear();
        tensors.extend((0..TENSORS).map(|number| (number.to_string(), empty.clone())));
    });
    let inspect = forebay("inspect", model.path(), "--tensors");
    let report = json(&mut under_ulimit("-d 14336", &inspect));
    assert_eq!(report["tensors"].as_array().unwrap().len(), TENSORS);
}
