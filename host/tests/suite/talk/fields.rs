//! `forebay serve`: each field of OpenAI's API, llama.cpp's and vLLM's is obeyed or refused by name.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::client::{CHAT, Server, TEXT, response};
use super::{scripted, talker};

/// `fields`, with a prompt or messages unless they have their own.
fn request(path: &str, mut fields: Value) -> Value {
    let (key, default) = match path {
        CHAT => ("messages", json!([{"role": "user", "content": "hi"}])),
        _ => ("prompt", json!("a")),
    };
    fields.as_object_mut().unwrap().entry(key).or_insert(default);
    fields
}

fn choice(server: &Server, path: &str, fields: Value) -> Value {
    server.answer(path, &request(path, fields))["choices"][0].take()
}

#[test]
fn biases_limits_and_stops_take_every_form() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0 --context 64");
    // The script is <think> (3, which prints nothing), Hm, </think>, So (6), and a call.
    for (fields, text, reason) in [
        (json!({"max_tokens": 2.0}), "Hm", "length"),
        (json!({"n_predict": 3, "max_tokens": 1}), "Hm</think>", "length"),
        (json!({"max_tokens": -1, "stop_token_ids": [6]}), "Hm</think>", "stop"),
        (json!({"ignore_eos": true, "stop_token_ids": [5]}), "Hm", "stop"),
        (json!({"stop": ["", null, "/th"]}), "Hm<", "stop"),
        (json!({"stop": "<think>"}), "", "stop"),
        (
            json!({"stop": (0..100).map(|n| format!("{n}#")).chain(["m".into()]).collect::<Value>()}),
            "H",
            "stop",
        ),
        (json!({"max_tokens": 2, "logit_bias": {"6": 100}}), "SoSo", "length"),
        (json!({"max_tokens": 2, "logit_bias": {"Hm": 100}}), "HmHm", "length"),
        (json!({"max_tokens": 1, "logit_bias": [[3, false], ["x", 0.5]]}), "x", "length"),
        (json!({"max_tokens": 1, "logit_bias": [["x", 0.5]]}), "", "length"),
    ] {
        let choice = choice(&server, TEXT, fields.clone());
        assert_eq!([&choice["text"], &choice["finish_reason"]], [text, reason], "{fields}");
    }

    let messages =
        json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ab"}]);
    // The template writes `user:hi</s>assistant:ab</s>:`.
    for (continues, tokens) in [(false, 22), (true, 20)] {
        let request =
            json!({"messages": messages, "max_tokens": 1, "continue_final_message": continues});
        assert_eq!(server.answer(CHAT, &request)["usage"]["prompt_tokens"], tokens);
    }
}

#[test]
fn reasoning_is_switched_and_limited_in_each_publishers_form() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0 --context 64 --thinking off");
    let on = json!({"type": "enabled"});
    for (fields, reasons) in [
        (json!({"reasoning": {}}), false),
        (json!({"reasoning": {"effort": "high"}}), true),
        (json!({"reasoning": {"enabled": true}}), true),
        (json!({"reasoning": {"max_tokens": 9}}), true),
        (json!({"reasoning": {"effort": "high", "enabled": false}}), false),
        (json!({"reasoning": {"effort": "high"}, "reasoning_effort": "none"}), false),
        (json!({"thinking": true}), true),
        (json!({"thinking": on}), true),
        (json!({"thinking": on, "reasoning": {"max_tokens": 0}}), false),
        (json!({"thinking": {"type": "enabled", "budget_tokens": 0}}), false),
    ] {
        let message = choice(&server, CHAT, fields.clone())["message"].take();
        assert_eq!(message["reasoning_content"] == "Hm", reasons, "{fields}: {message}");
    }
}

#[test]
fn a_limit_of_minus_one_leaves_the_servers_own() {
    let model = talker("llama");
    for (flags, asked, tokens) in [("", -1, 31), ("-n 3", -1, 3), ("-n 3", 5, 5)] {
        let server = Server::start(model.path(), &format!("--context 32 {flags}"));
        let request = json!({"prompt": [9], "max_tokens": asked, "ignore_eos": true});
        assert_eq!(server.answer(TEXT, &request)["usage"]["completion_tokens"], tokens);
    }
}

#[test]
fn penalties_and_min_p_reach_the_sampler() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--temperature 0 --context 128");
    // Alone, this bias repeats one token.
    let distinct = |mut fields: Value| {
        fields["logit_bias"] = json!({"50": 1000});
        fields["logprobs"] = 0.into();
        fields["max_tokens"] = 70.into();
        fields["ignore_eos"] = true.into();
        let tokens = choice(&server, TEXT, fields)["logprobs"]["tokens"].take();
        let tokens = tokens.as_array().unwrap();
        let repeats = tokens.iter().filter(|&token| *token == tokens[0]).count();
        (repeats, tokens.iter().collect::<HashSet<_>>().len())
    };
    assert_eq!(distinct(json!({})), (70, 1));
    assert_eq!(distinct(json!({"presence_penalty": 2000})), (1, 70));
    assert_eq!(distinct(json!({"presence_penalty": 400})), (70, 1));
    assert_eq!(distinct(json!({"frequency_penalty": 400})).0, 3);
    assert_eq!(distinct(json!({"repetition_penalty": 1e6})).0, 1);
    assert_eq!(distinct(json!({"repeat_penalty": 1e6})).0, 2);
    assert_eq!(distinct(json!({"repeat_penalty": 1e6, "repeat_last_n": 9})).0, 7);
    assert_eq!(distinct(json!({"repeat_penalty": 1e6, "repeat_last_n": 0})), (70, 1));

    let text = |fields| choice(&server, TEXT, fields)["text"].take();
    assert_eq!(text(json!({"temperature": 5, "seed": 1, "min_p": 1})), text(json!({})));
    assert_ne!(text(json!({"temperature": 5, "seed": 1})), text(json!({})));
    let unseeded = json!({"temperature": 99, "seed": -1, "ignore_eos": true});
    assert_ne!(text(unseeded.clone()), text(unseeded));
}

#[test]
fn every_field_for_a_grammar_holds_each_choice_to_it() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 128 --thinking off");
    let schema = json!({"enum": [17, 42]});
    let gbnf = r#"root ::= "17" | "42""#;
    for mut fields in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        json!({"response_format": {"type": "json_object", "schema": schema}}),
        json!({"response_format": {"type": "json_object"}, "json_schema": schema}),
        json!({"response_format": {"type": "text"}, "grammar": gbnf}),
        json!({"guided_json": schema.to_string()}),
        json!({"guided_regex": "17|42"}),
        json!({"guided_choice": ["17", "42"]}),
        json!({"guided_grammar": r#"start: "17" | "42""#}),
        json!({"structured_outputs": {"json": schema, "regex": null, "disable_fallback": false}}),
        json!({"structured_outputs": {"grammar": gbnf}}),
    ] {
        fields["n"] = 2.into();
        fields["seed"] = 1.into();
        fields["max_tokens"] = 60.into();
        for (path, pointer) in [(CHAT, "/message/content"), (TEXT, "/text")] {
            let answer = server.answer(path, &request(path, fields.clone()));
            for choice in answer["choices"].as_array().unwrap() {
                let text = choice.pointer(pointer).unwrap().as_str().unwrap().trim();
                assert!(["17", "42"].contains(&text), "{fields}: {choice}");
                assert_eq!(choice["finish_reason"], "stop");
            }
        }
    }
    let object = json!({"response_format": {"type": "json_object"}, "max_tokens": 1, "seed": 1});
    assert_eq!(choice(&server, TEXT, object)["text"], "{");
}

#[test]
fn what_cannot_be_obeyed_is_refused_by_name_unless_it_asks_for_nothing() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 64");
    let unique = json!({"type": "array", "uniqueItems": true});
    let format = json!({"type": "json_schema", "json_schema": {"schema": unique}});
    let all_banned: Value = (0..101).map(|token| json!([token, false])).collect();
    for (path, fields, param, words) in [
        (CHAT, json!({"response_format": format}), "response_format", "uniqueItems"),
        (TEXT, json!({"json_schema": unique}), "json_schema", "uniqueItems"),
        (CHAT, json!({"response_format": {"type": "xml"}}), "response_format", "json_object"),
        (TEXT, json!({"grammar": "root ::= other"}), "grammar", "other"),
        (
            TEXT,
            json!({"grammar": "root ::= \"a\"", "guided_regex": "a"}),
            "guided_regex",
            "not both",
        ),
        (
            TEXT,
            json!({"structured_outputs": {"structural_tag": "{}"}}),
            "structured_outputs",
            "_tag",
        ),
        (CHAT, json!({"n": 129}), "n", "1 to 128"),
        (CHAT, json!({"reasoning": {"exclude": true}}), "reasoning", "`exclude`"),
        (CHAT, json!({"reasoning": {"effort": "great"}}), "reasoning", "xhigh"),
        (CHAT, json!({"thinking": {"type": "on"}}), "thinking", "enabled"),
        (CHAT, json!({"n": 0}), "n", "1 to 128"),
        (TEXT, json!({"best_of": 2}), "best_of", "not supported"),
        (TEXT, json!({"max_tokens": 1.5}), "max_tokens", "whole number"),
        (TEXT, json!({"logprobs": 21}), "logprobs", "0 to 20"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs", "`logprobs`"),
        (CHAT, json!({"echo": true}), "echo", "not supported"),
        (CHAT, json!({"min_p": 2}), "min_p", "0 to 1"),
        (CHAT, json!({"repeat_penalty": 0}), "repeat_penalty", "more than 0"),
        (TEXT, json!({"logit_bias": {"101": 1}}), "logit_bias", "vocabulary"),
        (TEXT, json!({"logit_bias": {"-1": 1}}), "logit_bias", "token id"),
        (TEXT, json!({"logit_bias": all_banned}), "", "no token"),
        (TEXT, json!({"stop_token_ids": [101]}), "stop_token_ids", "vocabulary"),
        (TEXT, json!({"prompt": ["a", 1]}), "prompt", "list"),
        (TEXT, json!({"prompt": vec!["a"; 2049]}), "prompt", "2048"),
        (TEXT, json!({"prompt": ["a", ""]}), "", "no tokens"),
        (CHAT, json!({"mirostat": 2}), "mirostat", "give 0"),
        (CHAT, json!({"chat_template": "x"}), "chat_template", "not supported"),
        (TEXT, json!({"add_special_tokens": false}), "add_special_tokens", "give true"),
        (
            CHAT,
            json!({"continue_final_message": true, "add_generation_prompt": true}),
            "continue_final_message",
            "add_generation_prompt",
        ),
    ] {
        let (status, body) = response(server.post(path, request(path, fields)));
        let error = serde_json::from_str::<Value>(&body).unwrap()["error"].take();
        let is_named = error["param"].as_str().unwrap_or_default() == param;
        assert!(status == 400 && is_named && body.contains(words), "{param}: {status} {body}");
    }

    let neutral = json!({"max_tokens": 1, "n": 1, "best_of": 1, "echo": false, "logprobs": false,
        "top_logprobs": 0, "logit_bias": {}, "grammar": "", "typical_p": 1.0, "top_n_sigma": 0,
        "mirostat": 0, "mirostat_tau": 5, "bad_words": [], "samplers": null, "user": "someone"});
    for path in [CHAT, TEXT] {
        assert!(choice(&server, path, neutral.clone())["logprobs"].is_null());
    }
}
