//! Answers that are held to a grammar, on tiny models with random weights.

use forebay::{
    ErrorKind, Finish, Grammar, GrammarOptions, Model, Request, Sampling, Session, Tokenizer,
};

use crate::fixture::options;
use crate::talk::talker;

const STOP: u32 = 2;
/// The talker has no token for `}`, so the schema is a tuple.
const SCHEMA: &str = r#"{"type": "array", "minItems": 4, "items": false, "prefixItems": [
    {"const": "a-long-forced-text"}, {"enum": ["red", "green"]},
    {"type": "integer", "minimum": 10, "maximum": 99}, {"type": "string", "maxLength": 6}]}"#;

fn request(tokenizer: &Tokenizer, grammar: &Grammar, seed: u64) -> Request {
    let mut options = GrammarOptions::default();
    options.stop_tokens = vec![STOP];
    // The prompt gives n-gram speculation something to draft.
    let prompt = tokenizer.encode(r#"["a-long-forced-text","red",42,"abc"]"#).unwrap();
    let request = Request::new(prompt).sampling(Sampling::default().temperature(1.0).seed(seed));
    request.stop_at(&[STOP]).max_tokens(80).processor(grammar.compile(tokenizer, &options).unwrap())
}

/// Runs `requests` in one batch.
fn answers(session: &mut Session, requests: impl IntoIterator<Item = Request>) -> Vec<Vec<u32>> {
    let ids: Vec<_> = requests.into_iter().map(|it| session.submit(it).unwrap()).collect();
    loop {
        ids.iter().for_each(|&id| while session.next_token(id).unwrap().is_some() {});
        if ids.iter().all(|&id| session.finish(id).unwrap().is_some()) {
            break;
        }
        session.step().unwrap();
    }
    let answer = |id| {
        assert_eq!(session.finish(id).unwrap(), Some(Finish::Processor));
        let answer = session.answer(id).unwrap().to_vec();
        session.release(id).unwrap();
        answer
    };
    ids.into_iter().map(answer).collect()
}

#[test]
fn a_schema_gives_the_same_valid_tokens_alone_in_a_batch_and_with_a_draft_model() {
    // A recurrent model takes only so many forced tokens in a step, and none with its prompt.
    for (name, extra_steps) in [("llama", 0), ("lfm2", 6)] {
        let folder = talker(name);
        let model = Model::open(folder.path()).unwrap();
        let tokenizer = model.tokenizer().unwrap();
        let schema = Grammar::json_schema(SCHEMA);
        let requests = || (0..3).map(|seed| request(&tokenizer, &schema, seed));
        let options = options().cores(1).context(256);

        let mut plain = model.load(&options.clone().speculation(false)).unwrap();
        let alone: Vec<_> = requests().flat_map(|it| answers(&mut plain, [it])).collect();
        let counters = plain.counters();
        let tokens: usize = alone.iter().map(Vec::len).sum();
        assert!(counters.forced_tokens >= 3 * 18);
        assert!(
            counters.decode_steps + counters.forced_tokens <= tokens + extra_steps,
            "{counters:?}"
        );
        assert_ne!(alone[0], alone[1]);
        for answer in &alone {
            let mut decoder = tokenizer.vocabulary().decoder();
            let text: String = answer.iter().map(|&token| decoder.push(token)).collect();
            let (forced, colour, number, word): (String, String, u8, String) =
                serde_json::from_str(&text).unwrap();
            assert!(forced == "a-long-forced-text" && ["red", "green"].contains(&&*colour));
            assert!((10..100).contains(&number) && word.chars().count() <= 6, "{text}");
        }

        let with_logits = requests().flat_map(|it| answers(&mut plain, [it.all_logits()]));
        assert_eq!(with_logits.collect::<Vec<_>>(), alone, "{name}");
        let mut batched = model.load(&options.sequences(3).draft(model.clone())).unwrap();
        assert_eq!(answers(&mut batched, requests()), alone, "{name}");
    }
}

#[test]
fn a_grammar_that_leads_nowhere_fails_only_its_own_request() {
    let folder = talker("llama");
    let model = Model::open(folder.path()).unwrap();
    let tokenizer = model.tokenizer().unwrap();
    let mut session = model.load(&options().cores(1).context(256).sequences(2)).unwrap();
    let [bad, good] = ["[a-z]é", "[a-z]{3}"]
        .map(|regex| session.submit(request(&tokenizer, &Grammar::regex(regex), 1)).unwrap());
    let mut failure = None;
    while session.finish(good).unwrap().is_none() {
        session.step().unwrap();
        while session.next_token(good).unwrap().is_some() {}
        if failure.is_none() {
            failure = session.next_token(bad).err();
            if failure.is_some() {
                session.release(bad).unwrap();
            }
        }
    }
    let failure = failure.unwrap();
    assert!(failure.is_from_processor() && failure.public_message().contains("allows no token"));
}

#[test]
fn a_refusal_says_whether_more_memory_would_help() {
    let kind = |grammar: Grammar, bytes| grammar.check(bytes).unwrap_err().kind();
    assert_eq!(kind(Grammar::json_schema(r#"{"uniqueItems": true}"#), 8 << 20), ErrorKind::Usage);
    assert_eq!(kind(Grammar::json_object(), 1 << 10), ErrorKind::DoesNotFit);

    let folder = talker("llama");
    let tokenizer = Model::open(folder.path()).unwrap().tokenizer().unwrap();
    let large = Grammar::choice((0..4000).map(|number| format!("n{number}")));
    let mut options = GrammarOptions::default();
    options.max_bytes = large.memory(&tokenizer, 0, usize::MAX).unwrap();
    assert!(large.compile(&tokenizer, &options).is_ok());
    let refusal = large.memory(&tokenizer, 0, options.max_bytes / 4).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::DoesNotFit);
}
