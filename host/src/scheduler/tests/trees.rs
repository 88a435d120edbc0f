//! Each row of a tree must have the bits that it has in a chain, so that trees change no token.

use forebay_driver::engine::EngineError;

use forebay_driver::engine::BatchEntry;

use super::*;
use crate::KvType;

/// Three rows of trunk; two siblings; a fork within a branch; a branch after the trunk's end.
const PARENTS: [usize; 10] = [0, 0, 1, 3, 6, 6, 8, 2, 9, 11];
const TRUNK_ROWS: usize = 3;

fn result_bits(session: &Session, result: usize) -> Vec<u32> {
    let mut logits = vec![0.0f32; session.scheduler.limits.vocabulary];
    session.engine.read_result(result, &mut logits);
    bytemuck::cast_slice(&logits).to_vec()
}

/// Makes a sequence hold `tokens`, and nothing else.
fn prefill(engine: &mut Engine, slot: u32, tokens: &[u32]) {
    let sequence = SequenceSlot(slot).sequence();
    let kept = engine.roll_back(sequence, prefix_cache::common_prefix(engine, sequence, tokens));
    for chunk in tokens[kept..].chunks(engine.planned().chunk as usize) {
        engine.step(&[BatchEntry::new(sequence, chunk, 0)]).unwrap();
    }
}

/// The logits of each token of a tree after `prompt`, each from a chain of its own.
fn in_chains(
    session: &mut Session,
    prompt: &[u32],
    tokens: &[u32],
    parents: &[usize],
) -> Vec<Vec<u32>> {
    let trunk_rows = tokens.len() - parents.len();
    let mut texts: Vec<_> =
        (1..=trunk_rows).map(|rows| [prompt, &tokens[..rows]].concat()).collect();
    for (&token, &parent) in tokens[trunk_rows..].iter().zip(parents) {
        texts.push([&texts[parent][..], &[token]].concat());
    }
    let logits = |text: &Vec<u32>| {
        let (before, last) = text.split_at(text.len() - 1);
        prefill(&mut session.engine, 0, before);
        session.engine.step(&[BatchEntry::new(SequenceSlot(0).sequence(), last, 1)]).unwrap();
        result_bits(session, 0)
    };
    texts.iter().map(logits).collect()
}

fn tree_tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|row| (row * 17 + 5) % 101).collect()
}

#[test]
fn each_row_of_a_tree_has_the_bits_of_its_chain() {
    let tokens = tree_tokens(TRUNK_ROWS + PARENTS.len());
    // Forks before a block's end, at it and after it, and branches beyond the trunk's last block.
    let prompts =
        [[2, 29], [30, 63], [60, 31]].map(|pair| pair.map(|length| greedy(length, length).prompt));
    let staged = streamed().staged(true).sram(64 << 10);
    // Grouped queries, learned positions, a sliding window, sinks and experts, and queries whose
    // scale changes at positions 32 and 64.
    let in_f16 =
        ["llama", "gpt2", "gemma3", "gpt-oss", "ministral3"].map(|name| (name, KvType::F16));
    for (name, kv_type) in in_f16.into_iter().chain([("gemma3", KvType::Q8_0)]) {
        let model = model(name);
        let mut plain = model.load(&resident().context(96).kv_type(kv_type)).unwrap();
        let expected = prompts.each_ref().map(|pair| {
            pair.each_ref().map(|prompt| in_chains(&mut plain, prompt, &tokens, &PARENTS)).concat()
        });
        let cases = [resident().cores(3), streamed().chips(2), staged.clone(), spilling()];
        for (case, options) in cases.into_iter().enumerate() {
            let min_outputs = 2 * tokens.len() as u32;
            let options = Options { sequences: 2, min_outputs, kv_type, ..options.context(96) };
            let mut session = model.load(&options).unwrap();
            for (pair, expected) in prompts.iter().zip(&expected) {
                let entries = [0, 1].map(|slot| {
                    prefill(&mut session.engine, slot, &pair[slot as usize]);
                    BatchEntry::new(SequenceSlot(slot).sequence(), &tokens, tokens.len())
                        .with_branches(&PARENTS)
                });
                session.engine.step(&entries).unwrap();
                for (result, expected) in expected.iter().enumerate() {
                    assert!(
                        result_bits(&session, result) == *expected,
                        "{name} in {kv_type}, case {case}, {result}"
                    );
                }
                let held = session.engine.tokens(SequenceSlot(0).sequence());
                assert_eq!(held, [&pair[0], &tokens[..TRUNK_ROWS]].concat());
            }
        }
    }
}

#[test]
fn a_malformed_tree_is_refused_and_changes_nothing() {
    let sequence = SequenceSlot::FIRST.sequence();
    let step = |name, tokens: &[u32], parents: &[usize]| {
        let mut session =
            model(name).load(&Options { min_outputs: 8, ..resident().context(8) }).unwrap();
        prefill(&mut session.engine, 0, &[1; 5]);
        let outcome =
            session.engine.step(&[BatchEntry::new(sequence, tokens, 1).with_branches(parents)]);
        assert_eq!(session.engine.tokens(sequence).len() == 5, outcome.is_err());
        outcome
    };
    // More rows than positions are left, but no path is too long.
    step("llama", &[1, 2, 3, 4, 5], &[0, 0, 0, 1]).unwrap();
    let too_deep = step("llama", &[1, 2, 3, 4], &[0, 1, 2]);
    assert!(matches!(too_deep, Err(EngineError::ContextFull { tokens: 9, context: 8 })));
    for (name, parents) in [
        ("llama", &[1][..]),
        ("llama", &[0, 0]),
        ("llama", &[0, 0, 0]),
        ("lfm2", &[0]),
        ("deepseek-v3", &[0]),
    ] {
        assert!(matches!(step(name, &[1, 2], parents), Err(EngineError::BadBatch(_))), "{name}");
    }
}

#[test]
fn trees_change_no_token_and_take_fewer_steps_than_chains() {
    let sampled = |seed, length| {
        request(seed, length, Sampling::default().temperature(1.0).seed(seed.into()))
    };
    let requests = [sampled(1, 20), greedy(2, 50), sampled(3, 9)];
    // A draft model that takes trees, and one that takes only chains.
    for (name, draft) in [("llama", "llama"), ("gemma3", "gemma3"), ("llama", "lfm2")] {
        let model = model(name);
        let expected = alone(&model, &requests);
        let steps = |options: Options| {
            let mut session = model.load(&options.draft(self::model(draft))).unwrap();
            session.scheduler.proposer.cost_model.fix(0.01);
            assert!(batched(&mut session, &requests) == expected, "{name} with {draft}");
            session.scheduler.timing.decode_steps
        };
        let in_chains = steps(resident());
        let in_trees = steps(streamed());
        assert!(
            in_trees < in_chains,
            "{name} with {draft}: {in_trees} steps, {in_chains} in chains"
        );
        steps(Options { sequences: 3, ..streamed().chips(2) });
    }
}

#[test]
fn trees_change_no_token_where_the_kv_cache_has_spilled() {
    let model = model("llama");
    let requests = [request(1, 150, Sampling::default().temperature(1.0).seed(1)), greedy(2, 120)];
    let options = Options { sequences: 2, ..spilling().sram(900 << 10).draft(model.clone()) };
    let mut session = model.load(&options).unwrap();
    session.scheduler.proposer.cost_model.fix(0.01);
    assert!(batched(&mut session, &requests) == alone(&model, &requests));
    assert!(session.engine.totals().disk.spilled_bytes > 0);
    assert!(session.scheduler.timing.accepted_tokens > 0);
}
