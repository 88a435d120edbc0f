//! The expected prompts are what DeepSeek's encoders give, with [`SCRIPT`]'s texts for theirs.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::tests::Folder;
use crate::{Limits, TextError};

const SCRIPT: &str = "import json\r\n\
    TOOLS_TEMPLATE = \"\"\"{dsml_token} 4\r\n{tool_schemas}\r\n{thinking_start_token}\"\"\"\r\n\
    TOOLS_SYSTEM_TEMPLATE = \"\"\"{{ 3.2 }} {tool_schemas}{thinking_end_token}\"\"\"\r\n";

fn folder(model_type: &str, script: Option<&str>) -> Folder {
    let folder = Folder::of("smollm");
    let tokens = json!({"additional_special_tokens": [super::DSML]});
    folder.write("tokenizer_config.json", tokens.to_string());
    folder.write("config.json", json!({"model_type": model_type}).to_string());
    if let Some(script) = script {
        fs::create_dir(folder.0.path().join("encoding")).unwrap();
        for version in &super::VERSIONS {
            folder.write(version.script, script);
        }
    }
    folder
}

/// Two questions, of which the second is answered with calls.
fn prompt(folder: &Folder, variables: Value) -> Result<String, TextError> {
    let call = |name, arguments| json!({"function": {"name": name, "arguments": arguments}});
    let calls = [call("f", json!({"a": "é", "b": [1, null]})), call("g", json!({}))];
    let messages = json!([
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q1"},
        {"role": "assistant", "content": "A1", "reasoning_content": "R1"},
        {"role": "user", "content": "Q2"},
        {"role": "assistant", "content": "A2", "reasoning_content": "R2", "tool_calls": calls},
        {"role": "tool", "content": "F"},
        {"role": "tool", "content": "G"},
    ]);
    let variables: BTreeMap<_, _> = serde_json::from_value(variables).unwrap();
    let messages = serde_json::from_value(messages).unwrap();
    let prompt = folder.load()?.chat_template()?.render_with(messages, variables, Limits::NONE)?;
    Ok(prompt.replace("｜DSML｜", "$").replace("▁of▁sentence", "").replace('｜', ""))
}

fn with_tools(thinking: bool) -> Value {
    let tools = ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name}}));
    json!({"tools": tools, "thinking": thinking})
}

const SCHEMAS: &str = "{\"name\": \"f\"}\n{\"name\": \"g\"}";
const CALLS: &str = "<$invoke name=\"f\">\n\
    <$parameter name=\"a\" string=\"true\">é</$parameter>\n\
    <$parameter name=\"b\" string=\"false\">[1, null]</$parameter>\n\
    </$invoke>\n<$invoke name=\"g\">\n\n</$invoke>";

#[test]
fn v3_2_keeps_the_reasoning_since_the_last_question() {
    let folder = folder("deepseek_v32", Some(&SCRIPT.replace("{{ 3.2 }}", "3.2")));
    for (thinking, past, next) in [(true, "<think>R2", "<think>"), (false, "", "</think>")] {
        let expected = format!(
            "<begin>S\n\n3.2 {SCHEMAS}</think><User>Q1<Assistant></think>A1<end>\
             <User>Q2<Assistant>{past}</think>A2\n\n<$function_calls>\n{CALLS}\n</$function_calls><end>\
             \n\n<function_results>\n<result>F</result>\n<result>G</result>\n</function_results>\n\n{next}"
        );
        assert_eq!(prompt(&folder, with_tools(thinking)).unwrap(), expected);
    }
}

#[test]
fn v4_keeps_all_reasoning_if_there_are_tools() {
    let folder = folder("deepseek_v4", Some(SCRIPT));
    let offer = format!("\n\n$ 4\n{SCHEMAS}\n<think>");
    for (variables, offer, [first, second], next) in [
        (with_tools(true), &*offer, ["<think>R1", "<think>R2"], "<think>"),
        (json!({"enable_thinking": true}), "", ["", ""], "<think>"),
        (json!({}), "", ["", ""], "</think>"),
    ] {
        let expected = format!(
            "<begin>S{offer}<User>Q1<Assistant>{first}</think>A1<end>\
             <User>Q2<Assistant>{second}</think>A2\n\n<$tool_calls>\n{CALLS}\n</$tool_calls><end>\
             <User><tool_result>F</tool_result>\n\n<tool_result>G</tool_result><Assistant>{next}"
        );
        assert_eq!(prompt(&folder, variables).unwrap(), expected);
    }
}

#[test]
fn without_a_script_tools_are_offered_in_our_words() {
    let prompt = prompt(&folder("deepseek_v32", None), with_tools(false)).unwrap();
    assert!(prompt.contains("results:\n\n<$function_calls>\n<$invoke name="), "{prompt}");
    assert!(prompt.contains(&format!("exist:\n\n{SCHEMAS}\n<User>")), "{prompt}");
}

#[test]
fn a_script_whose_text_cannot_be_read_is_named_once_there_are_tools() {
    for script in [SCRIPT, "import json"] {
        let folder = folder("deepseek_v32", Some(script));
        assert!(prompt(&folder, json!({})).is_ok());
        let error = prompt(&folder, with_tools(false)).unwrap_err().to_string();
        assert!(error.contains("encoding_dsv32.py") && error.contains("chat_template.jinja"));
    }
}

#[test]
fn another_model_gets_no_template_and_a_checkpoints_own_comes_first() {
    assert!(!folder("deepseek_v3", Some(SCRIPT)).load().unwrap().has_chat_template());
    let folder = folder("deepseek_v4", Some(SCRIPT));
    assert_eq!(prompt(folder.write("chat_template.jinja", "own"), json!({})).unwrap(), "own");
}
