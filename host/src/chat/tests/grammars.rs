//! What the grammar of an answer allows, and that whatever it allows is parsed to valid calls.

use super::families::{CALLS, SAMPLES, Sample};
use super::*;
use crate::{ErrorKind, Grammar, GrammarMatcher, GrammarOptions, LogitsProcessor};

const VOCABULARY: usize = 300;

pub(super) struct Answer<'a> {
    codec: &'a ChatCodec,
    /// What the prompt has of the answer.
    prefix: String,
    reply: ReplyParser,
    matcher: GrammarMatcher,
}

impl<'a> Answer<'a> {
    pub fn new(codec: &'a ChatCodec, conversation: &Conversation) -> Self {
        let encoded = codec.encode(conversation, Limits::NONE).unwrap();
        let mut options = GrammarOptions::default();
        options.stop_tokens = vec![EOS];
        let matcher = encoded.grammar.unwrap().compile(codec.tokenizer(), &options).unwrap();
        let prompt = spelled(codec, &encoded.prompt);
        let prefix = prompt.rsplit_once("[assistant]").map_or("", |(_, prefix)| prefix).to_owned();
        Self { codec, prefix, reply: encoded.reply, matcher }
    }

    /// Its parts, unless the grammar masks one of its tokens or its end.
    pub fn script(&self, text: &str) -> Option<[String; 3]> {
        let tokens = tokens(self.codec, text.strip_prefix(&self.prefix)?);
        let mut matcher = self.matcher.clone();
        for &token in tokens.iter().chain(&[EOS]) {
            if matcher.is_finished() {
                (token == EOS).then_some(())?;
                break;
            }
            let mut logits = [0.0; VOCABULARY];
            matcher.process(&mut logits).unwrap();
            logits[token as usize].is_finite().then_some(())?;
            if token != EOS {
                matcher.accept(token).unwrap();
            }
        }
        Some(joined(deltas(self.reply.clone(), &tokens)))
    }

    /// The answer of a model that knows nothing, but is fond of what could confuse the parser.
    fn random(&self, seed: u64) -> Vec<ReplyDelta> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut matcher = self.matcher.clone();
        let mut tokens = Vec::new();
        while !matcher.is_finished() {
            let mut logits: Vec<_> = (0..VOCABULARY).map(|_| random.f32()).collect();
            b"\"\\\n <>{}[](),'=7".iter().for_each(|&byte| logits[byte as usize] *= 1.2);
            logits[EOS as usize] *= 3.0;
            matcher.process(&mut logits).unwrap();
            let token =
                (0..VOCABULARY).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
            if token == EOS {
                break;
            }
            matcher.accept(token).unwrap();
            tokens.push(token);
        }
        deltas(self.reply.clone(), &tokens)
    }
}

fn two_tools(choice: ToolChoice, is_strict: bool) -> Conversation {
    let properties =
        json!({"zip": {"type": ["string", "null"]}, "n": {"type": "integer", "maximum": 7}});
    let f = tool("f", json!({"properties": properties, "required": ["n"]})).strict(is_strict);
    Conversation { tools: vec![f, tool("g", Value::Null)], tool_choice: choice, ..question() }
}

fn parts(texts: [&str; 3]) -> Option<[String; 3]> {
    Some(texts.map(String::from))
}

#[test]
fn each_family_may_write_valid_calls_and_no_others() {
    for sample in &SAMPLES {
        let calls = if sample.has_one_call() { CALLS.trim_end_matches("g{}") } else { CALLS };
        let text = match sample.name {
            "gpt-oss" => {
                "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So"
            }
            _ => "So",
        };
        for (choice, markers) in
            [(ToolChoice::Required, Markers::Added), (ToolChoice::Auto, Markers::Special)]
        {
            let codec = codec_with(&sample.template(), markers);
            let case = format!("{} {markers:?} {choice:?}", sample.name);
            let answer =
                Answer::new(&codec, &two_tools(choice.clone(), choice == ToolChoice::Auto));
            assert_eq!(answer.script(sample.text), parts(["", "", calls]), "{case}");
            let renamed = sample.text.replacen("zip", "zap", 1);
            for wrong in [sample.text.replace('7', "8"), renamed] {
                assert_eq!(answer.script(&wrong), None, "{case}: {wrong}");
            }
            let content = answer.script(text).map(|[_, content, _]| content);
            assert_eq!(content, (choice == ToolChoice::Auto).then(|| "So".into()), "{case}");
        }
    }
}

#[test]
fn a_model_that_knows_nothing_makes_valid_calls_in_each_family() {
    let short = json!({"type": "string", "minLength": 2, "maxLength": 4});
    let parameters = json!({
        "properties": {
            "flag": {"type": "boolean"},
            "short": short,
            "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "n": {"type": "integer", "minimum": -3, "maximum": 12},
            "list": {"type": "array", "items": {"$ref": "#/properties/short"}, "maxItems": 2},
        },
        "required": ["short", "code", "n"],
        "$defs": {"unit": {"enum": ["1", "1.0", "true"]}},
    });
    let is_short = |it: &Value| it.as_str().is_some_and(|it| (2..=4).contains(&it.chars().count()));
    let is_valid = |(key, value): (&String, &Value)| match key.as_str() {
        "flag" => value.is_boolean(),
        "short" => is_short(value),
        "unit" => value.is_null() || ["1", "1.0", "true"].map(Value::from).contains(value),
        "code" => value.as_str().is_some_and(|it| it.len() == 2 && it.parse::<u8>().is_ok()),
        "n" => value.as_i64().is_some_and(|n| (-3..=12).contains(&n)),
        "list" => value.as_array().is_some_and(|it| it.len() <= 2 && it.iter().all(is_short)),
        _ => false,
    };
    let mut conversation = two_tools(ToolChoice::Function("a".into()), false);
    conversation.tools.push(tool("a", parameters).strict(true));
    let others = [PLAIN, "{{ tools | length }}", gemma::TEMPLATE, gemma::TEMPLATE];
    let templates = SAMPLES.iter().map(Sample::template).chain(others.map(String::from));
    for (template, markers) in
        templates.zip([Markers::Spelled, Markers::Special].into_iter().cycle())
    {
        let codec = codec_with(&template, markers);
        let answer = Answer::new(&codec, &conversation);
        for seed in 0..6 {
            let deltas = answer.random(seed);
            let [ReplyDelta::ToolCall(call)] = &deltas[..] else {
                panic!("{template}: {deltas:?}")
            };
            let arguments: serde_json::Map<_, _> = serde_json::from_str(&call.arguments).unwrap();
            let is_whole = ["short", "code", "n"].iter().all(|&key| arguments.contains_key(key));
            assert!(
                call.name == "a" && is_whole && arguments.iter().all(is_valid),
                "{template}: {call:?}"
            );
        }
    }
}

#[test]
fn with_strict_tools_text_is_free_until_a_call_opens() {
    let sample = Sample::named("qwen3-coder");
    for markers in [Markers::Spelled, Markers::Added, Markers::Special] {
        let codec = codec_with(&sample.template(), markers);
        let answer = Answer::new(&codec, &two_tools(ToolChoice::Auto, true));
        let after = |text: &str, calls: &str| answer.script(&format!("{text}{calls}"));
        assert_eq!(
            after("<think>Hm</think>So <tool>\n", sample.text),
            parts(["Hm", "So <tool>", CALLS])
        );
        assert_eq!(after("<think>Hm", sample.text), parts(["Hm", "", CALLS]));
        let untagged = sample.text.trim_start_matches("<tool_call>\n");
        assert_eq!(after("So", untagged), parts(["", "So", CALLS]));
        assert_eq!(after("So", &untagged.replace('7', "8")), None);
    }
    // Another family's call is not held, so it is no call.
    let codec = codec(&sample.template());
    let foreign = Sample::named("ministral").text;
    assert_eq!(
        Answer::new(&codec, &two_tools(ToolChoice::Auto, true)).script(foreign),
        parts(["", foreign, ""])
    );
    assert!(
        codec.encode(&two_tools(ToolChoice::Auto, false), Limits::NONE).unwrap().grammar.is_none()
    );
}

#[test]
fn a_call_in_json_may_leave_its_white_space_out_and_end_its_line() {
    let codec = codec(&Sample::named("hermes").template());
    let answer = Answer::new(&codec, &two_tools(ToolChoice::Auto, true));
    let compact = Sample::named("hermes").text.replace([' ', '\n'], "") + "\n";
    assert_eq!(answer.script(&compact), parts(["", "", CALLS]));
}

#[test]
fn gpt_oss_may_name_the_function_after_the_channel() {
    let codec = codec(&Sample::named("gpt-oss").template());
    let answer = Answer::new(&codec, &two_tools(ToolChoice::Auto, true));
    let text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant\
        <|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":7}";
    assert_eq!(answer.script(text), parts(["Hm", "", r#"f{"n":7}"#]));
    assert_eq!(answer.script(&text.replace(".f", ".h")), None);
}

#[test]
fn a_model_that_knows_no_tools_is_held_to_one_call() {
    let codec = codec(&format!("{PLAIN}[assistant]"));
    let answer = Answer::new(&codec, &two_tools(ToolChoice::Required, false));
    let two = Sample::named("hermes").text;
    let (one, _) = two.rsplit_once("\n<tool_call>").unwrap();
    assert!(answer.script(one).is_some() && answer.script(two).is_none());
}

#[test]
fn a_format_applies_after_the_reasoning() {
    let conversation = Conversation {
        tools: Vec::new(),
        format: Some(Grammar::gbnf(r#"root ::= "yes" | "no""#)),
        ..question()
    };
    for markers in [Markers::Spelled, Markers::Added, Markers::Special] {
        for (template, reasoning) in [
            ("<think>\n", "Hm\n</think>\n\n"),
            ("{# </think> #}", "<think>Hm</think>"),
            ("{# [THINK] #}", "[THINK]Hm[/THINK]"),
        ] {
            let codec = codec_with(template, markers);
            let answer = Answer::new(&codec, &conversation);
            assert_eq!(
                answer.script(&format!("{reasoning}yes")),
                parts(["Hm", "yes", ""]),
                "{template} {markers:?}"
            );
            assert_eq!(answer.script(&format!("{reasoning}maybe")), None);
            assert_eq!(answer.script("no").is_some(), template != "<think>\n");
        }
    }
    for template in [PLAIN, "<think></think>\n"] {
        assert_eq!(
            Answer::new(&codec(template), &conversation).script("<think>Hm</think>yes"),
            None
        );
    }

    let harmony = codec("<|channel|>");
    let answer = Answer::new(&harmony, &conversation);
    let header =
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>";
    assert_eq!(answer.script(&format!("{header}yes")), parts(["Hm", "yes", ""]));
    assert_eq!(answer.script(&format!("{header}maybe")), None);
}

#[test]
fn with_tools_and_a_format_the_answer_is_either() {
    let format =
        Grammar::json_schema(r#"{"type": "object", "properties": {"name": {"type": "string"}}}"#);
    let conversation = Conversation { format: Some(format), ..two_tools(ToolChoice::Auto, false) };
    let object = r#"{"name": "Ada"}"#;
    for (name, call) in [
        ("hermes", "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>"),
        ("llama", r#"{"name":"g","parameters":{}}"#),
    ] {
        let codec = codec(&Sample::named(name).template());
        let answer = Answer::new(&codec, &conversation);
        assert_eq!(answer.script(call), parts(["", "", "g{}"]), "{name}");
        assert_eq!(answer.script(object), parts(["", object, ""]), "{name}");
        assert_eq!(answer.script("So"), None);
    }
}

#[test]
fn a_required_call_waits_only_for_reasoning_that_is_asked_for() {
    let sample = Sample::named("hermes");
    let always = "{{ raise_exception('it always reasons') if enable_thinking is false }}";
    let codec = codec(&format!("{always}{}<think>", sample.template()));
    let mut conversation = two_tools(ToolChoice::Required, false);
    assert!(
        Answer::new(&codec, &conversation)
            .prefix
            .ends_with("</think>\n\n<tool_call>\n{\"name\": \"")
    );
    conversation.thinking = Some(true);
    let answer = Answer::new(&codec, &conversation);
    assert_eq!(
        answer.script(&format!("<think>Hm</think>\n{}", sample.text)),
        parts(["Hm", "", CALLS])
    );
    assert_eq!(answer.script("<think>Hm</think>\nSo"), None);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name_only_if_it_is_strict() {
    let list = json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true});
    for (family, parameters, keyword) in [
        (
            "hermes",
            json!({"properties": {"zip": {"type": "string"}, "n": {}, "list": list}}),
            "uniqueItems",
        ),
        (
            "qwen3-coder",
            json!({"properties": {"zip": {"type": "string"}, "n": {}, "list": list}}),
            "uniqueItems",
        ),
        ("hermes", json!({"properties": {"zip": {}, "n": {"type": "whole number"}}}), "type"),
        ("lfm2", json!({"properties": {"zip": {}, "n": {}}, "minProperties": 1}), "minProperties"),
    ] {
        let sample = Sample::named(family);
        let codec = codec(&sample.template());
        let mut conversation = two_tools(ToolChoice::Required, false);
        conversation.tools[0] = tool("f", parameters);
        let answer = Answer::new(&codec, &conversation);
        assert_eq!(answer.script(sample.text), parts(["", "", CALLS]), "{family} {keyword}");
        assert_eq!(
            answer.script(
                &sample
                    .text
                    .replace("{}", "{\"n\": 1}")
                    .replace("g()", "g(n=1)")
                    .replace("=g>", "=h>")
            ),
            None
        );

        conversation.tools[0].is_strict = true;
        let error = codec.encode(&conversation, Limits::NONE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Usage);
        assert!(
            error.to_string().contains("`f`") && error.to_string().contains(keyword),
            "{error}"
        );
    }
}

#[test]
fn a_required_call_is_held_to_less_when_memory_is_short() {
    let codec = codec(&Sample::named("hermes").template());
    let properties =
        Value::from_iter((0..600).map(|index| (format!("p{index}"), json!({"type": "null"}))));
    let mut conversation = two_tools(ToolChoice::Function("g".into()), false);
    conversation.tools[1] = tool("g", json!({"properties": properties}));
    let encode = |conversation: &Conversation, bytes| {
        codec.encode(conversation, Limits::new(usize::MAX, bytes))
    };
    let [ample, short] = [64 << 20, 2 << 20].map(|bytes| encode(&conversation, bytes).unwrap());
    assert!(short.grammar.is_some());
    assert_ne!(short.grammar, ample.grammar);
    // The grammar must go before the prompt is refused.
    let mut shorter = (1..=16).rev().map(|it| encode(&conversation, it * (32 << 10)).unwrap());
    let none = shorter.find(|it| it.grammar.is_none()).unwrap();
    assert_eq!(none.prompt, ample.prompt);

    conversation.tools[1].is_strict = true;
    assert_eq!(
        encode(&conversation, 2 << 20).unwrap().grammar.unwrap().check(1 << 20).unwrap_err().kind(),
        ErrorKind::DoesNotFit
    );
}
