//! The programs of `host/examples`, on tiny models.

#![allow(dead_code, reason = "each example has a `main`, which downloads a model")]

#[path = "../../../examples/concurrent.rs"]
mod concurrent;
#[path = "../../../examples/logits_hook.rs"]
mod logits_hook;
#[path = "../../../examples/score.rs"]
mod score;
#[path = "../../../examples/tools.rs"]
mod tools;

use forebay::Model;
use forebay::chat::Role;

use crate::fixture::Fixture;
use crate::rewrite::edit_json;
use crate::talk::{scripted, talker};

#[test]
fn every_question_gets_an_answer_of_its_own() {
    let folder = talker("llama");
    let mut answers = concurrent::answer_all(&Model::open(folder.path()).unwrap()).unwrap();
    answers.dedup_by(|a, b| a.0 == b.0 || a.1 == b.1);
    assert_eq!(answers.len(), 3);
}

#[test]
fn endings_get_the_logprobs_of_transformers() {
    let folder = talker("llama");
    let Fixture { tokens, expected, .. } = Fixture::named("llama");
    // A talker's characters start at token 8.
    let text: String = tokens[..9].iter().map(|&id| char::from(id as u8 - 8 + b'!')).collect();
    let logprob = |at: usize| {
        let row = &expected[at - 1];
        row[tokens[at] as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln()
    };
    let model = Model::open(folder.path()).unwrap();
    let ours = score::score(&model, &text[..6], &[&text[6..9], &text[6..7]]).unwrap();
    let theirs = [(6..9).map(logprob).sum(), logprob(6)];
    assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 5e-3), "{ours:?}, {theirs:?}");
}

#[test]
fn a_hook_forces_a_start_and_bans_a_letter() {
    let folder = scripted();
    let model = Model::open(folder.path()).unwrap();
    let [free, banned] = [b'z', b'm'].map(|it| logits_hook::lipogram(&model, "A cat", it).unwrap());
    assert!(free.starts_with("A catHm"), "{free}");
    assert!(banned.starts_with("A cat") && !banned.contains(['m', 'M']), "{banned}");
}

#[test]
fn a_required_call_fits_its_schema_and_gets_its_result() {
    let folder = calling_talker();
    let messages = tools::ask(&Model::open(folder.path()).unwrap(), "Rain?").unwrap();
    let roles = messages.iter().map(|message| message.role);
    assert!(roles.eq([Role::User, Role::Assistant, Role::Tool, Role::Assistant]), "{messages:?}");
    let [call] = &messages[1].tool_calls[..] else { panic!("{messages:?}") };
    let arguments: serde_json::Value = serde_json::from_str(&call.arguments).unwrap();
    assert_eq!(call.name, "weather");
    assert!(arguments["town"] == "Oslo" || arguments["town"] == "Rome", "{arguments}");
    assert_eq!(messages[2].tool_call_id.as_ref(), Some(&call.id));
}

/// A talker with a closing brace and a newline, which a call needs, in place of two other tokens.
fn calling_talker() -> tempfile::TempDir {
    let folder = talker("llama");
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        for (old, new) in [("!", "}"), ("#", "Ċ")] {
            let id = vocabulary.remove(old).unwrap();
            vocabulary.insert(new.to_owned(), id);
        }
    });
    folder
}
