//! Names, choices of files and transfers, against the mock hub.

mod management;
mod names;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use super::cache::{self, RepoCache};
use super::lookup::full_name;
use super::mock::{COMMIT, Fault, MockHub, REPO};
use super::name::{HubName, Matching};
use super::resolve::{find_cached, resolve};
use super::select::SHARD_INDEX;
use super::settings::Settings;
use super::{Download, HeaderOnlyCheckpoint, HubError, locate};

const WEIGHTS: &str = "model.safetensors";
const PLAIN: &[&str] = &["README.md", "config.json", WEIGHTS, "model.bin", "tokenizer.json"];
/// `git hash-object` of `{}`.
const CONFIG_HASH: &str = "9e26dfeeb6e641a33dae4961196235bdb965b21b";

struct Harness {
    hub: MockHub,
    settings: Settings,
    _cache: TempDir,
}

fn content(file: &str) -> Vec<u8> {
    match file {
        "config.json" => b"{}".into(),
        _ => file.bytes().cycle().take(200_000).collect(),
    }
}

impl Harness {
    fn new(files: &[&str]) -> Self {
        let hub = MockHub::start(files.iter().map(|&file| (file.into(), content(file))).collect());
        let cache = tempfile::tempdir().unwrap();
        let settings = Settings {
            cache: cache.path().into(),
            endpoint: hub.endpoint.clone(),
            token: Some("made-up".into()),
            offline: false,
            proxy: None,
            timeout: Duration::from_secs(60),
            backoff: Duration::ZERO,
            max_range_bytes: 1 << 30,
        };
        Self { hub, settings, _cache: cache }
    }

    fn with_faults(faults: &[Fault]) -> Self {
        let harness = Self::new(PLAIN);
        harness.hub.state().faults.extend(faults);
        harness
    }

    fn with_index(files: &[&str], index: &str) -> Self {
        let harness = Self::new(files);
        harness.hub.state().files.push((SHARD_INDEX.into(), index.into()));
        harness
    }

    fn get(&self, variant: &str) -> Result<PathBuf, HubError> {
        self.get_named(&format!("{REPO}{variant}"))
    }

    fn get_named(&self, model: &str) -> Result<PathBuf, HubError> {
        resolve(&full_name(model, &self.settings, Matching::Lenient)?, &self.settings, &mut |_| {})
    }

    fn assert_gets_whole_weights(&self) {
        assert!(fs::read(self.get("").unwrap().join(WEIGHTS)).unwrap() == content(WEIGHTS));
    }

    fn assert_needs_no_network(&self, variant: &str) {
        self.hub.state().requests.clear();
        self.get(variant).unwrap();
        assert_eq!(self.hub.state().requests.len(), 0);
    }

    /// The files sent since the last call.
    fn sent(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.hub.state().requests);
        requests.iter().filter_map(|it| Some(it.path.strip_prefix("/file/")?.into())).collect()
    }

    fn offsets_of_weights(&self) -> Vec<usize> {
        self.hub.state().requests.iter().filter(|it| it.to_storage).map(|it| it.offset).collect()
    }

    fn in_repo(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--model").join(path)
    }
}

#[test]
fn an_existing_path_wins_and_a_missing_one_is_not_taken_for_a_name() {
    assert_eq!(locate("src/hub", &mut |_| {}).unwrap(), Path::new("src/hub"));
    let harness = Harness::new(&[]);
    for path in [
        "./a", "../a", "/a/b", "~/a", "a/b/c", "a/", "a/b.gguf", "gpt2", "a b/c", "a/b:", "a/b@",
        "",
    ] {
        assert!(matches!(harness.get_named(path), Err(HubError::NoSuchPath(_))), "{path}");
    }
}

#[test]
fn only_the_needed_files_are_fetched_into_the_standard_layout() {
    let harness = Harness::new(PLAIN);
    let mut last = None;
    let mut note = |it: Download| last = Some((it.file.to_owned(), it.done_bytes, it.total_bytes));
    let folder = resolve(&HubName::parse(REPO).unwrap(), &harness.settings, &mut note).unwrap();

    assert_eq!(last, Some((WEIGHTS.into(), 200_000, 200_000)));
    assert_eq!(harness.sent(), ["config.json", "tokenizer.json", WEIGHTS]);
    assert_eq!(folder, harness.in_repo("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(harness.in_repo("refs/main")).unwrap(), COMMIT);
    let link = fs::read_link(folder.join("config.json")).unwrap();
    assert_eq!(link, Path::new("../../blobs").join(CONFIG_HASH));
    harness.assert_gets_whole_weights();
    harness.assert_needs_no_network("");
}

#[test]
fn a_deleted_blob_is_fetched_again_and_nothing_else() {
    let harness = Harness::new(PLAIN);
    for file in ["tokenizer.json", WEIGHTS] {
        fs::remove_file(harness.get("").unwrap().join(file).canonicalize().unwrap()).unwrap();
        harness.sent();
        harness.assert_gets_whole_weights();
        assert_eq!(harness.sent(), [file]);
    }
}

#[test]
fn offline_mode_uses_the_cache_or_says_why_not() {
    let mut harness = Harness::new(PLAIN);
    harness.settings.offline = true;
    assert!(matches!(harness.get(""), Err(HubError::Offline { .. })));
    assert_eq!(harness.hub.state().requests.len(), 0);
    harness.settings.offline = false;
    fs::remove_file(harness.get("").unwrap().join("tokenizer.json")).unwrap();
    harness.settings.offline = true;
    harness.assert_needs_no_network("");
}

#[test]
fn shards_are_those_that_the_index_names() {
    let files = ["config.json", "a.safetensors", "b.safetensors", "consolidated.safetensors"];
    let index =
        r#"{"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "a.safetensors"}}"#;
    let harness = Harness::with_index(&files, index);
    harness.get("").unwrap();
    assert_eq!(harness.sent(), ["config.json", SHARD_INDEX, "a.safetensors", "b.safetensors"]);
    harness.assert_needs_no_network("");
}

#[test]
fn a_type_or_a_file_name_picks_one_gguf_with_all_its_parts() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let others =
        ["m-BF16.gguf", "my m.f16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf"];
    for (variant, expected) in [
        (":q8_0", &parts[..]),
        (":Q8_0/m-Q8_0-00002-of-00002.gguf", &parts),
        (":F16", &["my m.f16.gguf"]),
        (":Q4_K", &["m-Q4_K.gguf"]),
        (":m-BF16.gguf", &["m-BF16.gguf"]),
    ] {
        let harness = Harness::new(&[PLAIN, &others, &parts].concat());
        assert!(fs::read(harness.get(variant).unwrap()).unwrap() == content(expected[0]));
        assert_eq!(harness.sent(), expected);
        harness.assert_needs_no_network(variant);
        harness.assert_gets_whole_weights();
    }
}

#[test]
fn an_unclear_choice_lists_what_there_is() {
    let harness = Harness::new(&["m-Q4_0.gguf", "m-Q8_0.gguf"]);
    for variant in ["", ":Q5_0", ":other.gguf"] {
        let message = harness.get(variant).unwrap_err().to_string();
        assert!(
            message.ends_with("owner/model:m-Q4_0.gguf\n  owner/model:m-Q8_0.gguf"),
            "{message}"
        );
    }
    assert!(Harness::new(&["only.gguf"]).get("").unwrap().ends_with("only.gguf"));
    assert!(matches!(Harness::new(&["model.bin"]).get(""), Err(HubError::NoWeights { .. })));
}

#[test]
fn dropped_connections_and_rate_limits_are_retried() {
    let cut = Fault::CutAfter(1000);
    let harness = Harness::with_faults(&[cut, Fault::Status(429), Fault::Status(503), cut, cut]);
    harness.assert_gets_whole_weights();
    assert_eq!(harness.offsets_of_weights(), [0, 1000, 1000, 1000, 2000, 3000]);
    Harness::with_faults(&[cut; 12]).assert_gets_whole_weights();
    Harness::with_faults(&[cut, Fault::IgnoreRange]).assert_gets_whole_weights();
}

#[test]
fn a_large_file_comes_in_bounded_ranges_which_the_server_may_shorten_or_ignore() {
    let in_ranges = |faults: &[Fault], server_max| {
        let mut harness = Harness::with_faults(faults);
        harness.settings.max_range_bytes = 80_000;
        harness.hub.state().max_range_bytes = server_max;
        harness.assert_gets_whole_weights();
        let state = harness.hub.state();
        let requests = state.requests.iter().filter(|it| it.to_storage);
        requests.map(|it| (it.offset / 1000, it.end.unwrap() / 1000)).collect::<Vec<_>>()
    };
    assert_eq!(in_ranges(&[], None), [(0, 80), (80, 160), (160, 200)]);
    assert_eq!(in_ranges(&[], Some(70_000)), [(0, 80), (70, 150), (140, 200)]);
    assert_eq!(in_ranges(&[Fault::CutAfter(50_000)], None), [(0, 80), (50, 130), (130, 200)]);
    assert_eq!(in_ranges(&[Fault::IgnoreRange], None), [(0, 80)]);
}

#[test]
fn the_template_for_tools_is_fetched_into_its_folder() {
    const TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
    let harness =
        Harness::new(&[PLAIN, &[TEMPLATE, "additional_chat_templates/rag.jinja"]].concat());
    let name = HubName::parse(REPO).unwrap();
    let header_only = HeaderOnlyCheckpoint::fetch(&name, &harness.settings, &mut |_| {}).unwrap();
    for folder in [&header_only.path, &harness.get("").unwrap()] {
        assert!(fs::read(folder.join(TEMPLATE)).unwrap() == content(TEMPLATE));
    }
    let templates = harness.sent().into_iter().filter(|file| file.ends_with(".jinja"));
    assert_eq!(templates.collect::<Vec<_>>(), [TEMPLATE]);
}

#[test]
fn a_server_that_never_delivers_ends_in_an_error() {
    let harness = Harness::with_faults(&[Fault::Status(429); 5]);
    assert!(matches!(harness.get(""), Err(HubError::Status { status: 429, .. })));
    let mut harness = Harness::with_faults(&[Fault::Stall; 5]);
    harness.settings.timeout = Duration::from_secs(1);
    assert!(matches!(harness.get(""), Err(HubError::Interrupted { done_bytes: 0, .. })));
}

#[test]
fn a_later_run_resumes_and_starts_over_if_what_was_left_is_damaged() {
    for (damage, offsets) in [(false, &[5000][..]), (true, &[5000, 0])] {
        let harness = Harness::with_faults(&[5000, 0, 0, 0, 0].map(Fault::CutAfter));
        assert!(matches!(harness.get(""), Err(HubError::Interrupted { done_bytes: 5000, .. })));
        let mut blobs =
            fs::read_dir(harness.in_repo("blobs")).unwrap().map(|it| it.unwrap().path());
        let partial = blobs.find(|path| path.extension().is_some()).unwrap();
        if damage {
            fs::write(partial, [0; 5000]).unwrap();
        }
        harness.sent();
        harness.assert_gets_whole_weights();
        assert_eq!(harness.offsets_of_weights(), offsets);
    }
}

#[test]
fn weights_that_the_disk_cannot_take_are_not_begun() {
    let harness = Harness::new(PLAIN);
    harness.hub.state().overstated_bytes = 1 << 60;
    assert!(matches!(harness.get(""), Err(HubError::NoDiskSpace { .. })));
    assert_eq!(harness.sent(), ["config.json", "tokenizer.json"]);
}

#[test]
fn a_damaged_file_never_enters_the_cache() {
    let harness = Harness::with_faults(&[Fault::FlipByte]);
    assert!(matches!(harness.get(""), Err(HubError::Damaged { .. })));
    assert_eq!(fs::read_dir(harness.in_repo("blobs")).unwrap().count(), 2);
    harness.assert_gets_whole_weights();
}

#[test]
fn runs_at_the_same_time_share_one_download() {
    let harness = Harness::new(PLAIN);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| harness.assert_gets_whole_weights());
        }
    });
    assert_eq!(harness.offsets_of_weights(), [0]);
}

#[test]
fn a_lock_whose_holder_is_stuck_is_named() {
    let mut harness = Harness::new(PLAIN);
    harness.settings.timeout = Duration::from_millis(500);
    let path =
        harness.settings.cache.join(format!(".locks/models--owner--model/{CONFIG_HASH}.lock"));
    cache::create_parent(&path).unwrap();
    let held = File::create(&path).unwrap();
    held.lock().unwrap();
    assert!(matches!(harness.get(""), Err(HubError::Locked { lock, .. }) if lock == path));
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_where_it_redirects() {
    let harness = Harness::new(PLAIN);
    harness.get("").unwrap();
    assert_eq!(harness.offsets_of_weights().len(), 1);
    assert!(harness.hub.state().requests.iter().all(|it| it.has_token != it.to_storage));
}

#[test]
fn gated_and_missing_repositories_are_told_apart() {
    let harness = Harness::new(PLAIN);
    assert!(matches!(harness.get("-misspelt"), Err(HubError::NoSuchRepository { .. })));
    harness.hub.state().gated = true;
    assert!(matches!(harness.get(""), Err(HubError::Gated { .. })));
}

#[test]
fn names_that_leave_the_snapshot_are_refused() {
    let listed = Harness::new(&["../../m-Q4_0.gguf"]);
    let indexed = Harness::with_index(&["config.json", "../a"], r#"{"weight_map": {"x": "../a"}}"#);
    for outcome in [listed.get(":Q4_0"), listed.get(":../m.gguf"), indexed.get("")] {
        assert!(matches!(outcome, Err(HubError::UnsafeName(_))), "{outcome:?}");
    }
}

#[test]
fn a_header_only_checkpoint_has_the_tensors_of_the_real_files_and_none_of_their_weights() {
    use crate::Checkpoint;

    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models/gpt2");
    for (variant, file, max_excess) in [("", WEIGHTS, 0), (":model.gguf", "model.gguf", 4096)] {
        let harness = Harness::new(&[]);
        let read = |file: &str| (file.to_owned(), fs::read(fixture.join(file)).unwrap());
        harness.hub.state().files.extend([read("config.json"), read(file)]);
        harness.hub.state().faults.extend([Fault::CutAfter(4), Fault::IgnoreRange]);
        let name = HubName::parse(&format!("{REPO}{variant}")).unwrap();
        let header_only =
            HeaderOnlyCheckpoint::fetch(&name, &harness.settings, &mut |_| {}).unwrap();

        let real = Checkpoint::open(&fixture.join(file)).unwrap();
        assert!(Checkpoint::open(&header_only.path).unwrap().tensors().eq(real.tensors()));
        let header_end = real.tensors().map(|(_, tensor)| tensor.offset as usize).min().unwrap();
        for request in harness.hub.state().requests.iter().filter(|request| request.to_storage) {
            assert!(request.end.unwrap() <= header_end + max_excess, "{file}");
        }
        assert_eq!(find_cached(&name, &harness.settings).unwrap(), None);
        assert!(!harness.in_repo("snapshots").exists());
    }
}

#[test]
fn files_are_asked_for_as_they_are_stored_under_locks_that_a_group_can_share() {
    let harness = Harness::new(PLAIN);
    harness.get("").unwrap();
    assert!(harness.hub.state().requests.iter().all(|request| request.forbids_compression));
    let lock = RepoCache::new(&harness.settings.cache, REPO).lock(CONFIG_HASH);
    assert_eq!(lock.metadata().unwrap().permissions().mode() & 0o777, 0o664);
}

#[test]
fn a_tokenizer_that_no_reader_would_take_is_not_fetched() {
    let harness = Harness::new(&["config.json", "tiktoken.model", WEIGHTS]);
    harness.hub.state().overstated_bytes = 1 << 30;
    assert!(matches!(harness.get(""), Err(HubError::TooLarge { .. })));
    assert_eq!(harness.sent(), ["config.json"]);
}

#[test]
fn a_sentencepiece_model_is_fetched_only_if_it_is_the_tokenizer() {
    let files = ["config.json", "added_tokens.json", "tokenizer.model", WEIGHTS, "tokenizer.json"];
    let harness = Harness::new(&files);
    assert!(!harness.get("").unwrap().join("tokenizer.model").exists());

    let harness = Harness::new(&files[..4]);
    let snapshot = harness.get("").unwrap();
    assert!(files[..4].iter().all(|file| snapshot.join(file).exists()));
    harness.assert_needs_no_network("");
    // As in a cache that was filled by a client that does not take this file.
    fs::remove_file(snapshot.join("tokenizer.model")).unwrap();
    assert!(harness.get("").unwrap().join("tokenizer.model").exists());
}

#[test]
fn an_adapter_is_refused_before_any_download_but_a_gguf_beside_it_is_not() {
    const ADAPTER: &str = "adapter_model.safetensors";
    for files in [&["adapter_config.json", ADAPTER][..], &["config.json", WEIGHTS, ADAPTER]] {
        let harness = Harness::new(files);
        assert!(matches!(harness.get(""), Err(HubError::Adapter { file: ADAPTER, .. })));
        assert!(harness.sent().is_empty());
    }
    assert!(Harness::new(&[ADAPTER, "merged.gguf"]).get("").unwrap().ends_with("merged.gguf"));
}

#[test]
fn an_index_is_read_as_a_local_one_is() {
    let files = ["config.json", "a.safetensors"];
    let index =
        |more: &str| format!(r#"{{"weight_map": {{"x": "a.safetensors"}}, "more": {more}}}"#);
    Harness::with_index(&files, &format!("\u{feff}{}", index("NaN"))).get("").unwrap();
    let deep = Harness::with_index(&files, &index(&("[".repeat(200) + &"]".repeat(200))));
    assert!(matches!(deep.get(""), Err(HubError::BadIndex { .. })));
}
