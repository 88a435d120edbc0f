//! Expected ids come from transformers and sentencepiece, by way of
//! `scripts/make_tokenizer_fixtures.py`.

use std::collections::BTreeMap;
use std::fs;

use forebay_checkpoint::Checkpoint;
use serde::Deserialize;
use serde_json::Value;

use crate::tests::{Folder, conversation, decode, fixture, load, read};
use crate::{Limits, Tokenizer, has_tokenizer};

#[derive(Deserialize)]
struct Case {
    tokenizer: String,
    /// To put beside it.
    files: BTreeMap<String, Value>,
    /// A text, its ids, and their decoding.
    texts: Vec<(String, Vec<u32>, String)>,
}

/// Weights, and `content` as the only other file.
fn folder_with(file: &str, content: impl AsRef<[u8]>) -> Folder {
    let folder = Folder(tempfile::tempdir().unwrap());
    folder.write("model.safetensors", fs::read(fixture("qwen2/model.safetensors")).unwrap());
    folder.write(file, content);
    folder
}

fn load_case(case: &Case) -> Tokenizer {
    let source = fixture(&case.tokenizer);
    let name = match source.extension().unwrap().to_str().unwrap() {
        "gguf" => return load(&source).unwrap(),
        extension => format!("tokenizer.{extension}"),
    };
    let folder = folder_with(&name, fs::read(source).unwrap());
    case.files.iter().for_each(|(file, value)| _ = folder.write(file, value.to_string()));
    folder.load().unwrap()
}

fn assert_all_match(list: &str) {
    for (number, case) in read::<Vec<Case>>(list).iter().enumerate() {
        let tokenizer = load_case(case);
        for (text, ids, decoded) in &case.texts {
            assert_eq!(&tokenizer.encode(text).unwrap(), ids, "case {number}: {text:?}");
            assert_eq!(&decode(tokenizer.vocabulary().decoder(), ids), decoded, "case {number}");
        }
    }
}

#[test]
fn tokens_that_only_the_small_files_list_are_added_as_in_transformers() {
    assert_all_match("forms/listed.json");
}

#[test]
fn a_list_of_added_tokens_in_another_form_is_refused_by_name() {
    for (file, content, named) in [
        ("tokenizer_config.json", r#"{"added_tokens_decoder": []}"#, "added_tokens_decoder"),
        ("tokenizer_config.json", r#"{"added_tokens_decoder": {"x": "a"}}"#, "must map ids"),
        ("tokenizer_config.json", r#"{"added_tokens_decoder": {"1": {}}}"#, "must map ids"),
        ("added_tokens.json", r#"{"a": -1}"#, "added_tokens.json"),
    ] {
        let error = Folder::of("qwen2").write(file, content).load().unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn a_sentencepiece_model_encodes_as_sentencepiece_and_transformers_do() {
    assert_all_match("forms/sentencepiece.json");
}

#[test]
fn a_sentencepiece_model_that_cannot_be_used_is_refused_by_name() {
    let whole = fs::read(fixture("forms/llama.model")).unwrap();
    // A message that comes again is merged into the first.
    let with = |more: &[u8]| [&whole, more].concat();
    for (content, named) in [
        (with(b"\x12\x02\x18\x01"), "model Unigram"),
        (with(b"\x12\x03\xc0\x01\x01"), "treat_whitespace_as_suffix"),
        (with(b"\x1a\x09\x0a\x04nfkc\x12\x01x"), "normalization rule \"nfkc\""),
        (with(b"\x1a\x02\x28\x00"), "escape_whitespaces"),
        (with(b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), "not a SentencePiece model"),
        (b"IQ== 0\nIg== 1\n".to_vec(), "not a SentencePiece model"),
    ] {
        let folder = folder_with("tokenizer.model", content);
        let error = folder.load().unwrap_err().to_string();
        assert!(error.contains("tokenizer.model") && error.contains(named), "{error}");
        assert!(!has_tokenizer(&Checkpoint::open(folder.0.path()).unwrap()));
    }
    let folder = folder_with("tokenizer.model", &whole);
    assert!(has_tokenizer(&Checkpoint::open(folder.0.path()).unwrap()));
    for length in (0..40).chain(whole.len() - 40..whole.len()) {
        assert!(folder.write("tokenizer.model", &whole[..length]).load().is_err(), "{length}");
    }
}

#[test]
fn deepseek_coder_and_llm_split_by_llama_cpps_patterns() {
    assert_all_match("forms/deepseek.json");
}

#[test]
fn ollamas_gemma_has_the_ids_of_its_sentencepiece_model_and_a_template() {
    let original = read::<Vec<Case>>("forms/sentencepiece.json").pop().unwrap();
    let tokenizer = load(&fixture("forms/ollama.gguf")).unwrap();
    for (text, ids, _) in &original.texts {
        assert_eq!(&tokenizer.encode(text).unwrap(), ids, "{text:?}");
        let printed = text.replace("<start_of_turn>", "").replace("<end_of_turn>", "");
        assert_eq!(decode(tokenizer.vocabulary().decoder(), ids), printed);
    }
    assert_eq!(tokenizer.stop_tokens(), [2, 4]);
    let prompt = tokenizer.chat_template().unwrap().render(&conversation(), Limits::NONE);
    assert_eq!(
        prompt.unwrap(),
        "<s><start_of_turn>user\nBe brief.\n\nIs 1 < 2 & \"é\"?<end_of_turn>\n\
         <start_of_turn>model\n<think>hm</think>Yes.<end_of_turn>\n\
         <start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n"
    );
}

#[test]
fn a_listed_token_without_an_embedding_stays_text_and_a_character_prints() {
    let folder = Folder::of("smollm");
    let plain = folder.load().unwrap().encode("a <odd> b!").unwrap();
    folder.write("tokenizer_config.json", r#"{"unk_token": "<odd>", "pad_token": "!"}"#);
    let [appended] = folder.load().unwrap().encode("<odd>").unwrap()[..] else { panic!() };
    let checkpoint = Checkpoint::open(folder.0.path()).unwrap();
    let tokenizer = Tokenizer::load_for(&checkpoint, appended as usize).unwrap();
    assert_eq!(tokenizer.encode("a <odd> b!").unwrap(), plain);
    assert_eq!(decode(tokenizer.vocabulary().decoder(), &plain), "a <odd> b!");
}
