//! The prefix cache on disk, through the library: a new session computes only what the folder lacks,
//! and gives the logits of a session that has no cache.

mod faults;
mod identity;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forebay::{ExecutionResidency, KvType, Model, Options, Request, Session};
use tempfile::TempDir;

use crate::fixture::{self, Fixture, KIB, MIB, scratch};
use crate::rewrite::configure;

const NEW_TOKENS: usize = 4;

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static COPIES: RefCell<Vec<TempDir>> = const { RefCell::new(Vec::new()) };
}

/// What a request gave, and took.
struct Answer {
    logits: Vec<u32>,
    /// The prompt's tokens that went through a step.
    computed: usize,
}

/// A copy of a fixture that lasts as long as the test.
fn model(name: &str) -> Model {
    let copy = Fixture::named(name).safetensors().unwrap();
    if name == "gpt-oss" {
        // A preference for cached experts changes neither of the first two choices.
        configure(copy.path(), "num_experts_per_tok", 3.into());
    }
    let model = Model::open(copy.path()).unwrap();
    COPIES.with_borrow_mut(|all| all.push(copy));
    model
}

fn plain() -> Options {
    let options = fixture::options().memory(64 * MIB).cores(1).context(512).speculation(false);
    options.on_warning(|warning| WARNINGS.with_borrow_mut(|all| all.push(warning.to_owned())))
}

fn cached(folder: &Path) -> Options {
    plain().prefix_cache(folder)
}

/// Those since the last call. The scratch folder may be in RAM.
fn warnings() -> Vec<String> {
    WARNINGS.take().into_iter().filter(|warning| !warning.contains("takes RAM")).collect()
}

/// Each part has its seed and length. Two seeds start with different tokens, and none is a stop token.
fn prompt(parts: &[(u64, usize)]) -> Vec<u32> {
    let part = |&(seed, length): &(u64, usize)| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..length).map(move |at| if at == 0 { 3 + seed as u32 } else { rng.u32(3..100) })
    };
    parts.iter().flat_map(part).collect()
}

fn request(prompt: &[u32]) -> Request {
    Request::new(prompt).stop_at(&[]).max_tokens(NEW_TOKENS)
}

fn ask(session: &mut Session, prompt: &[u32]) -> Answer {
    let mut generation = session.generate_with(request(prompt)).unwrap();
    let mut logits = Vec::new();
    while generation.next().transpose().unwrap().is_some() {
        logits.extend(generation.logits().iter().map(|logit| logit.to_bits()));
    }
    let cached = generation.cached_tokens();
    // A generation starts the counters anew.
    let computed = session.counters().prefill_tokens;
    assert_eq!(computed + cached, prompt.len());
    Answer { logits, computed }
}

/// In a session of its own, as after a restart.
fn ask_anew(model: &Model, options: &Options, prompt: &[u32]) -> Answer {
    ask(&mut model.load(options).unwrap(), prompt)
}

/// The same, and holds the logits against those without a cache. Returns the computed tokens.
#[track_caller]
fn computed(model: &Model, options: &Options, prompt: &[u32]) -> usize {
    let answer = ask_anew(model, options, prompt);
    assert!(answer.logits == ask_anew(model, &plain(), prompt).logits, "{model:?}: other logits");
    answer.computed
}

fn entries(folder: &Path) -> BTreeMap<PathBuf, Metadata> {
    let paths = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "prefix"));
    paths.map(|path| (path.clone(), fs::symlink_metadata(path).unwrap())).collect()
}

#[test]
fn every_kind_of_state_is_resumed_under_another_plan_with_the_same_bits() {
    let streamed = |it: Options| it.residency(ExecutionResidency::LayerwiseHost);
    let spilling = |it: Options| {
        it.hbm(0).sram(320 * KIB).host_cache(0).residency(ExecutionResidency::DenseDiskStream)
    };
    let q8 = |it: Options| it.kv_type(KvType::Q8_0);
    let two_chips = |it: Options| it.chips(2);
    let preferring = |it: Options| it.prefer_cached_experts(0.9).assume_cached_experts(2);
    // What both runs need for the same bits, what only the second has, and where it resumes: at the
    // fork, or at a snapshot 64 tokens before the first prompt's end.
    type Change = fn(Options) -> Options;
    let cases: [(&str, Change, Change, usize); 11] = [
        ("llama", q8, spilling, 300),
        ("llama", two_chips, streamed, 300),
        ("deepseek-v3", |it| it, streamed, 300),
        ("glm-moe-dsa", |it| it, spilling, 300),
        ("gemma3", q8, |it| it.sequences(2), 300),
        ("mistral", |it| it, |it| it.context(384), 300),
        ("gpt-oss", preferring, streamed, 276),
        ("deepseek-v4", |it| it, spilling, 276),
        ("lfm2", two_chips, streamed, 276),
        ("qwen3.5", |it| it, spilling, 276),
        ("qwen4-exp", |it| it, spilling, 276),
    ];
    let [first, second] = [1, 2].map(|user| prompt(&[(0, 300), (user, 40)]));
    for (name, both, later, resumed) in cases {
        let model = model(name);
        let folder = scratch();
        let options = both(cached(folder.path()));
        assert_eq!(ask_anew(&model, &options, &first).computed, 340, "{name}");
        let answer = ask_anew(&model, &later(options).memory(48 * MIB).chunk(23), &second);
        assert_eq!(answer.computed, 340 - resumed, "{name}");
        assert!(answer.logits == ask_anew(&model, &both(plain()), &second).logits, "{name}");
    }
    assert_eq!(warnings(), [""; 0]);
}

#[test]
fn a_prefix_is_found_to_the_token_among_prompts_that_diverge_in_one_block() {
    let model = model("qwen2-window");
    let folder = scratch();
    let options = cached(folder.path());
    let prompts = [
        (prompt(&[(0, 40)]), 40),
        (prompt(&[(0, 50)]), 10),
        (prompt(&[(0, 45), (1, 30)]), 30),
        (prompt(&[(0, 45), (1, 5), (2, 9)]), 9),
        (prompt(&[(0, 50)]), 1),
        (prompt(&[(0, 45), (1, 31)]), 1),
        (prompt(&[(0, 32), (3, 2)]), 2),
    ];
    for (case, (prompt, expected)) in prompts.iter().enumerate() {
        assert_eq!(computed(&model, &options, prompt), *expected, "case {case}");
    }
}

#[test]
fn recurrent_state_is_kept_after_the_first_message_and_at_a_fork() {
    let model = model("lfm2");
    let folder = scratch();
    let options = cached(folder.path());
    let stop_token = model.stop_tokens()[0];
    let chat = |user| [prompt(&[(0, 50)]), vec![stop_token], prompt(&[(user, 150)])].concat();
    assert_eq!([1, 2].map(|user| computed(&model, &options, &chat(user))), [201, 150]);
    let text = |user| prompt(&[(5, 50), (user, 150)]);
    assert_eq!([1, 2, 3].map(|user| computed(&model, &options, &text(user))), [200, 200, 150]);
}

#[test]
fn a_growing_conversation_rewrites_only_its_last_block() {
    let model = model("llama");
    let folder = scratch();
    let mut session = model.load(&cached(folder.path())).unwrap();
    ask(&mut session, &prompt(&[(0, 200)]));
    // An open file keeps its inode's number from being used again.
    let open = |path| (fs::File::open(&path).unwrap(), path);
    let before: Vec<_> = entries(folder.path()).into_keys().map(open).collect();
    ask(&mut session, &prompt(&[(0, 200), (1, 100)]));
    let after = entries(folder.path());
    let kept =
        before.iter().filter(|(file, path)| file.metadata().unwrap().ino() == after[path].ino());
    assert_eq!([before.len(), kept.count(), after.len()], [7, 6, 10]);
}

#[test]
fn a_sequence_is_extended_in_place_and_a_queued_request_takes_what_another_has_stored() {
    for name in ["gemma3", "lfm2"] {
        let model = model(name);
        let folder = scratch();
        let long = prompt(&[(0, 400)]);
        let expected = ask_anew(&model, &plain(), &long).logits;
        let mut early = model.load(&cached(folder.path())).unwrap();
        ask(&mut early, &long[..50]);

        let mut session = model.load(&cached(folder.path()).sequences(2).chunk(8)).unwrap();
        let ids = [&long, &long].map(|prompt| session.submit(request(prompt)).unwrap());
        while ids.iter().any(|&id| session.finish(id).unwrap().is_none()) {
            session.step().unwrap();
            ids.iter().for_each(|&id| while session.next_token(id).unwrap().is_some() {});
        }
        assert!(session.cached_tokens(ids[1]).unwrap() >= 32, "{name}");

        let answer = ask(&mut early, &long);
        assert!(answer.logits == expected && answer.computed <= 16, "{name}");
        assert!(early.counters().disk_cached_tokens <= 399 - 32, "{name} loaded what it held");
    }
}

#[test]
fn others_decode_while_a_long_prefix_in_memory_is_stored() {
    let model = model("llama");
    let folder = scratch();
    let mut session = model.load(&cached(folder.path()).sequences(2)).unwrap();
    let long = prompt(&[(0, 500)]);
    ask(&mut session, &long);
    let other = session.submit(request(&[5]).max_tokens(99)).unwrap();
    session.step().unwrap();
    session.next_token(other).unwrap().unwrap();
    fs::remove_dir_all(folder.path()).unwrap();

    let again = session.submit(request(&long)).unwrap();
    session.step().unwrap();
    assert!(session.next_token(other).unwrap().is_some());
    assert!(session.next_token(again).unwrap().is_none());
    assert_eq!(entries(folder.path()).len(), 8);
    session.step().unwrap();
    assert!(session.next_token(again).unwrap().is_some());
    assert_eq!(computed(&model, &cached(folder.path()), &long), 1);
}

#[test]
fn a_draft_model_has_entries_of_its_own() {
    let target = model("llama");
    let prompt = prompt(&[(0, 200)]);
    for (name, own_entries) in [("gemma3", 2 * 7), ("lfm2", 7 + 3)] {
        let folder = scratch();
        let draft = model(name);
        let options = cached(folder.path()).draft(draft.clone());
        assert_eq!(computed(&target, &options, &prompt), 200);
        assert_eq!(entries(folder.path()).len(), 7 + own_entries, "{name}");
        assert_eq!(computed(&target, &options, &prompt), 1);
        // They are those that it would store as a target.
        assert!(computed(&draft, &cached(folder.path()), &prompt) <= 16, "{name}");
    }
}

#[test]
fn a_prompt_that_is_scored_loads_only_what_comes_before_its_first_score() {
    let model = model("llama");
    let folder = scratch();
    let prompt = prompt(&[(0, 100)]);
    let score = |options: &Options| {
        let mut session = model.load(options).unwrap();
        let request = request(&prompt).score_prompt(70, 0).max_tokens(1);
        let mut generation = session.generate_with(request).unwrap();
        let tokens = std::iter::from_fn(|| generation.next_token());
        let scores: Vec<_> = tokens.filter_map(|token| token.unwrap().logprob).collect();
        (scores, generation.cached_tokens())
    };
    let (expected, _) = score(&plain());
    assert_eq!(expected.len(), 30);
    assert_eq!(score(&cached(folder.path())), (expected.clone(), 0));
    assert_eq!(score(&cached(folder.path())), (expected, 69));
}
