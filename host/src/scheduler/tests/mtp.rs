//! An MTP head drafts what transformers' does, and changes no bit.

use std::fs;

use serde_json::Value;

use super::*;
use crate::KvType;

const VOCABULARY: usize = 101;

/// A folder that `scripts/make_mtp_fixtures.py` has written.
struct Fixture {
    model: Model,
    /// Its head is right on most of the greedy answer to this.
    request: Request,
    answer: Vec<u32>,
    /// After each token of the answer, the logits for each token of the head's chain.
    expected: Vec<f32>,
}

impl Fixture {
    fn open(name: &str, file: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/mtp").join(name);
        let read = |file| fs::read(folder.join(file)).unwrap();
        let texts: Value = serde_json::from_slice(&read("expected.json")).unwrap();
        let tokens = |key: &str| serde_json::from_value::<Vec<u32>>(texts[key].clone()).unwrap();
        let answer = tokens("answer");
        let bytes = read("expected.f32");
        Self {
            model: Model::open(folder.join(file)).unwrap(),
            request: Request::new(tokens("prompt")).stop_at(&[]).max_tokens(answer.len()),
            answer,
            expected: bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        }
    }

    fn named(name: &str) -> Self {
        Self::open(name, "model.safetensors")
    }

    /// The tokens in a chain.
    fn depth(&self) -> usize {
        self.expected.len() / self.answer.len() / VOCABULARY
    }

    fn load(&self, options: &Options) -> Session {
        let session = load(&self.model, options);
        assert!(session.uses_mtp(), "{:?}: {:?}", self.model, session.why_no_mtp());
        session
    }

    fn assert_matches(&self, (length, depth, logits): &(usize, usize, Vec<f32>), case: &str) {
        let row = (length - self.request.prompt.len() - 1) * self.depth() + depth;
        let pairs = logits.iter().zip(&self.expected[row * VOCABULARY..]);
        let error = pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
        // The KV cache rounds, as does GGUF's converter, and each token of a chain compounds that.
        let bound = 0.03 * (1 + depth) as f32;
        assert!(error < bound, "{case}: off by {error} after {length} tokens, at depth {depth}");
    }

    /// Runs the request, and holds each row of the head's logits against transformers'.
    fn assert_drafts_match(&self, session: &mut Session, case: &str) {
        head(session).history.clear();
        let answer = batched(session, std::slice::from_ref(&self.request)).remove(0);
        assert!(answer.iter().map(|(token, _)| token).eq(&self.answer), "{case}");
        let history = &head(session).history;
        history.iter().for_each(|drafted| self.assert_matches(drafted, case));
        assert!(history.iter().any(|&(_, depth, _)| depth == self.depth() - 1), "{case}");
    }
}

fn head(session: &mut Session) -> &mut crate::scheduler::mtp::MtpHead {
    session.scheduler.proposer.mtp_head.as_mut().unwrap()
}

fn without_speculation(model: &Model, options: Options, requests: &[Request]) -> Vec<Answer> {
    batched(&mut model.load(&options.speculation(false)).unwrap(), requests)
}

#[test]
fn every_familys_head_drafts_what_transformers_does() {
    let names = [
        "deepseek-v32",
        "glm4-moe",
        "glm4-moe-lite",
        "glm-moe-dsa",
        "qwen3-next",
        "qwen3.5",
        "qwen3.5-moe",
        "qwen4-exp",
    ];
    let files = names.iter().flat_map(|name| [(*name, "model.safetensors"), (name, "model.gguf")]);
    for (name, file) in
        files.chain(["deepseek-v3", "deepseek-v4"].map(|name| (name, "model.safetensors")))
    {
        let fixture = Fixture::open(name, file);
        let mut session = fixture.load(&resident());
        fixture.assert_drafts_match(&mut session, &format!("{name}/{file}"));
        let Timing { drafted_candidates: drafted, accepted_candidates: accepted, .. } =
            session.scheduler.timing;
        assert!(5 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
    }
}

#[test]
fn the_head_drafts_the_same_in_chunks_from_the_disk_and_on_two_chips() {
    for name in ["deepseek-v3", "qwen3.5-moe"] {
        let fixture = Fixture::named(name);
        let cases = [resident().chunk(7).staged(true), tight(), streamed().chips(2)];
        for (case, options) in cases.iter().enumerate() {
            let mut session = fixture.load(options);
            fixture.assert_drafts_match(&mut session, &format!("{name}, case {case}"));
            assert_eq!(session.engine.planned().traffic.on_disk > 0, case == 1);
        }
    }
}

#[test]
fn a_head_that_reads_several_streams_changes_no_bit_on_two_chips() {
    for name in ["deepseek-v4", "qwen4-exp"] {
        let fixture = Fixture::named(name);
        let requests = [fixture.request.clone(), greedy(4, 5).max_tokens(8)];
        let mut session = fixture.load(&streamed().chips(2).chunk(16).sequences(2));
        fixture.assert_drafts_match(&mut session, name);
        let expected = without_speculation(&fixture.model, resident(), &requests);
        assert!(batched(&mut session, &requests) == expected, "{name}");
    }
}

/// Room for the head's dense weights, and not for all of the model's or for the experts.
fn tight() -> Options {
    spilling().sram(400 << 10).chunk(8)
}

#[test]
fn a_batch_with_accepted_and_rejected_draft_tokens_keeps_its_bits() {
    for name in ["glm4-moe", "qwen3-next"] {
        let fixture = Fixture::named(name);
        let warm = request(2, 9, Sampling::default().temperature(0.5).seed(5)).max_tokens(12);
        let known = || fixture.request.clone();
        let requests = [known(), warm, known(), greedy(4, 1).max_tokens(12), known()];
        for kv_type in [KvType::F16, KvType::Q8_0] {
            let options = resident().kv_type(kv_type);
            let mut session = fixture.load(&options.clone().sequences(3).chunk(16));
            let expected = without_speculation(&fixture.model, options, &requests);
            assert!(batched(&mut session, &requests) == expected, "{name}, {kv_type}");
            let Timing { drafted_candidates: drafted, accepted_candidates: accepted, .. } =
                session.scheduler.timing;
            assert!(10 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
        }
    }
}

#[test]
fn the_requests_of_a_batch_get_the_drafts_that_they_get_alone() {
    let fixture = Fixture::named("glm4-moe");
    let mut session = fixture.load(&resident().sequences(2));
    // It is ahead in every step, and its lengths are beyond those of the fixture's request.
    let other = greedy(3, 60);
    batched(&mut session, &[other, fixture.request.clone()]);
    let history = &head(&mut session).history;
    let own: Vec<_> = history.iter().filter(|(length, ..)| *length < 60).collect();
    assert!(own.len() > 5 && own.len() < history.len());
    own.into_iter().for_each(|drafted| fixture.assert_matches(drafted, "in a batch"));
}

#[test]
fn the_head_keeps_a_cached_prefix_and_survives_a_restart() {
    let fixture = Fixture::named("glm4-moe");
    let mut session = fixture.load(&resident().sequences(2));
    // The second run copies the prompt from the first's sequence.
    for case in ["computed", "copied"] {
        fixture.assert_drafts_match(&mut session, case);
    }
    assert_eq!(session.scheduler.timing.cached_tokens, fixture.request.prompt.len() - 1);

    let id = session.submit(fixture.request.clone()).unwrap();
    for step in 0.. {
        session.step().unwrap();
        while session.next_token(id).unwrap().is_some() {}
        if session.finish(id).unwrap().is_some() {
            break;
        }
        if step == 2 {
            session = session.restart().unwrap();
            head(&mut session).history.clear();
        }
    }
    assert_eq!(session.answer(id).unwrap(), fixture.answer);
    let history = &head(&mut session).history;
    assert!(!history.is_empty());
    history.iter().for_each(|drafted| fixture.assert_matches(drafted, "restarted"));
}

#[test]
fn the_head_drafts_nothing_where_a_row_costs_a_whole_token() {
    let fixture = Fixture::named("qwen3.5");
    let mut session = fixture.load(&resident());
    session.scheduler.proposer.cost_model.fix(1.0);
    batched(&mut session, std::slice::from_ref(&fixture.request));
    assert_eq!(session.scheduler.timing.drafted_tokens, 0);
    assert!(head(&mut session).history.is_empty());
}
