//! How each family of models writes its tool calls. Prompts and grammars are spelled from this table.

use super::json::{Json, entries, json_text};
use super::{gemma, invoke};

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arguments {
    /// One object.
    Json,
    /// Each between tags, with no quotes around a string.
    Tagged(&'static Tags),
    /// `key=value, ..`
    Python,
    /// `key:value,..`, with quotes of its own.
    Gemma,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Tags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    /// What follows that, in a format that states each value's type.
    pub type_marks: Option<TypeMarks>,
    /// White space between a value and its closing tag.
    pub padding: &'static str,
    pub close: &'static str,
    pub after_close: &'static str,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct TypeMarks {
    pub string: &'static str,
    pub json: &'static str,
}

/// What a template wants of the ids of past calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PastIds {
    Any,
    /// Nine letters and digits.
    Mistral,
    /// `functions.NAME:INDEX`, counted through the conversation.
    Kimi,
    /// The prompt shows none, so results must come in the order of their calls.
    Positional,
}

/// Calls are `begin`, then each call with `between` them, then `end`. A call is `before_name`, the
/// name, `after_name`, perhaps an id, the arguments and `after_arguments`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Family {
    /// The markers at which the parser takes text for calls.
    pub openers: &'static [&'static str],
    pub begin: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    /// The pattern of the id that the model writes, and the text after it.
    pub id: Option<[&'static str; 2]>,
    pub arguments: Arguments,
    pub after_arguments: &'static str,
    /// `None` if a turn has only one call.
    pub between: Option<&'static str>,
    pub end: &'static str,
    pub past_ids: PastIds,
}

/// Qwen, Granite 4, and any template whose own format is not known. Most models have seen it.
pub(super) const HERMES: Family = Family {
    openers: &["<tool_call>"],
    begin: "",
    before_name: "<tool_call>\n{\"name\": \"",
    after_name: "\", \"arguments\":",
    id: None,
    arguments: Arguments::Json,
    after_arguments: "}\n</tool_call>",
    between: Some("\n"),
    end: "",
    past_ids: PastIds::Any,
};

/// gpt-oss, as its decoder prints it. The grammar spells its channels.
pub(super) const HARMONY: Family = Family { between: None, ..HERMES };

const QWEN_CODER: Family = Family {
    openers: &["<tool_call>", "<function="],
    before_name: "<tool_call>\n<function=",
    after_name: ">\n",
    arguments: Arguments::Tagged(&Tags {
        before_key: "<parameter=",
        after_key: ">\n",
        type_marks: None,
        padding: "\n",
        close: "</parameter>",
        after_close: "\n",
    }),
    after_arguments: "</function>\n</tool_call>",
    ..HERMES
};

const GLM_TAGS: Tags = Tags {
    before_key: "<arg_key>",
    after_key: "</arg_key>\n<arg_value>",
    type_marks: None,
    padding: "",
    close: "</arg_value>",
    after_close: "\n",
};

const GLM: Family = Family {
    before_name: "<tool_call>",
    after_name: "\n",
    arguments: Arguments::Tagged(&GLM_TAGS),
    after_arguments: "</tool_call>",
    ..HERMES
};

/// GLM-4.7 and later.
const GLM_ONE_LINE: Family = Family {
    after_name: "",
    arguments: Arguments::Tagged(&Tags {
        after_key: "</arg_key><arg_value>",
        after_close: "",
        ..GLM_TAGS
    }),
    between: Some(""),
    ..GLM
};

const GRANITE_3: Family = Family {
    openers: &["<|tool_call|>"],
    begin: "<|tool_call|>[",
    before_name: "{\"name\": \"",
    after_arguments: "}",
    between: Some(", "),
    end: "]",
    ..HERMES
};

/// An answer that is nothing but the call.
pub(super) const LLAMA: Family = Family {
    openers: &["<|python_tag|>"],
    begin: "",
    after_name: "\", \"parameters\":",
    between: None,
    end: "",
    ..GRANITE_3
};

/// Mistral NeMo and earlier.
const MISTRAL_LIST: Family = Family {
    openers: &["[TOOL_CALLS]"],
    begin: "[TOOL_CALLS][",
    past_ids: PastIds::Mistral,
    ..GRANITE_3
};

const MISTRAL_SPACED_LIST: Family = Family { begin: "[TOOL_CALLS] [", ..MISTRAL_LIST };

const MISTRAL: Family = Family {
    begin: "",
    before_name: "[TOOL_CALLS]",
    after_name: "[ARGS]",
    after_arguments: "",
    between: Some(""),
    end: "",
    ..MISTRAL_LIST
};

const MISTRAL_WITH_ID: Family =
    Family { after_name: "[CALL_ID]", id: Some(["[a-zA-Z0-9]{9}", "[ARGS]"]), ..MISTRAL };

/// V3.1.
const DEEPSEEK: Family = Family {
    openers: &["<｜tool▁calls▁begin｜>"],
    begin: "<｜tool▁calls▁begin｜>",
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    after_arguments: "<｜tool▁call▁end｜>",
    between: Some(""),
    end: "<｜tool▁calls▁end｜>",
    ..HERMES
};

/// V3 and R1.
const DEEPSEEK_FENCED: Family = Family {
    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name: "\n```json\n",
    after_arguments: "\n```<｜tool▁call▁end｜>",
    between: Some("\n"),
    ..DEEPSEEK
};

const KIMI: Family = Family {
    openers: &["<|tool_calls_section_begin|>"],
    begin: "<|tool_calls_section_begin|>",
    before_name: "<|tool_call_begin|>functions.",
    after_name: ":",
    id: Some(["[0-9]{1,4}", "<|tool_call_argument_begin|>"]),
    arguments: Arguments::Json,
    after_arguments: "<|tool_call_end|>",
    between: Some(""),
    end: "<|tool_calls_section_end|>",
    past_ids: PastIds::Kimi,
};

pub(super) const LFM2: Family = Family {
    openers: &["<|tool_call_start|>"],
    begin: "<|tool_call_start|>[",
    before_name: "",
    after_name: "(",
    arguments: Arguments::Python,
    after_arguments: ")",
    between: Some(", "),
    end: "]<|tool_call_end|>",
    ..HERMES
};

/// Gemma 4. Its template prints no id, but names a result by the call whose id that has.
pub(super) const GEMMA: Family = Family {
    openers: &["<|tool_call>"],
    before_name: "<|tool_call>call:",
    after_name: "{",
    arguments: Arguments::Gemma,
    after_arguments: "}<tool_call|>",
    between: Some(""),
    past_ids: PastIds::Kimi,
    ..HERMES
};

/// A family, by the texts that its template has. The first row that fits applies.
const SIGNS: [(&[&str], &Family); 22] = [
    (&[invoke::DSML, "function_calls"], &invoke::DEEPSEEK_V32),
    (&[invoke::DSML], &invoke::DEEPSEEK_V4),
    (&["<|tool_call>"], &GEMMA),
    (&["<function="], &QWEN_CODER),
    (&["</arg_key><arg_value>"], &GLM_ONE_LINE),
    (&["<arg_key>"], &GLM),
    (&[invoke::MINIMAX.openers[0], invoke::MINIMAX_ELEMENTS.invoke[0]], &invoke::MINIMAX),
    (&["<tool_call>"], &HERMES),
    (&["<|tool_call|>"], &GRANITE_3),
    (&["[TOOL_CALLS]", "[CALL_ID]"], &MISTRAL_WITH_ID),
    (&["[TOOL_CALLS]", "[ARGS]"], &MISTRAL),
    (&["[TOOL_CALLS] ["], &MISTRAL_SPACED_LIST),
    (&["[TOOL_CALLS]"], &MISTRAL_LIST),
    (&["<｜tool▁calls▁begin｜>", "```json"], &DEEPSEEK_FENCED),
    (&["<｜tool▁calls▁begin｜>"], &DEEPSEEK),
    (&["<|tool_calls_section_begin|>"], &KIMI),
    (&["<|tool_call_begin|>"], &KIMI),
    (&["<|tool_call_start|>"], &LFM2),
    (&["<|tool_list_start|>"], &LFM2),
    (&["List of tools: ["], &LFM2),
    (&["<|python_tag|>"], &LLAMA),
    (&["<|start_header_id|>", "\"parameters\": "], &LLAMA),
];

impl Family {
    pub fn of(template: &str) -> Option<&'static Self> {
        let fits = |signs: &[&str]| signs.iter().all(|sign| template.contains(sign));
        SIGNS.iter().find(|(signs, _)| fits(signs)).map(|&(_, family)| family)
    }

    /// Whether a whole call is a JSON object.
    pub fn is_json(&self) -> bool {
        self.arguments == Arguments::Json && self.before_name.ends_with('"')
    }

    pub fn spell_name(&self, name: &str) -> String {
        let quoted = json_text(&name.into());
        if self.is_json() { &quoted[1..quoted.len() - 1] } else { name }.to_owned()
    }

    /// The start of a call, up to its id or its arguments.
    pub fn head(&self, name: &str) -> String {
        [self.before_name, &self.spell_name(name), self.after_name].concat()
    }

    /// The text of these calls, each an id, a name and an object.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a str, Json)>) -> String {
        let call = |(id, name, arguments): (&str, &str, Json)| {
            let id = id.rsplit(':').next().unwrap_or_default();
            let id = match self.id {
                Some([_, after]) => [id, after].concat(),
                None if self.is_json() => " ".to_owned(),
                None => String::new(),
            };
            [&self.head(name), &id, &self.write_arguments(&arguments), self.after_arguments]
                .concat()
        };
        let calls: Vec<_> = calls.map(call).collect();
        [self.begin, &calls.join(self.between.unwrap_or("\n")), self.end].concat()
    }

    fn write_arguments(&self, arguments: &Json) -> String {
        match self.arguments {
            Arguments::Json => json_text(arguments),
            Arguments::Gemma => gemma::write_members(arguments),
            Arguments::Python => {
                let pair = |(key, value)| format!("{key}={}", json_text(&value));
                entries(arguments).map(pair).collect::<Vec<_>>().join(", ")
            }
            Arguments::Tagged(tags) => entries(arguments).map(|it| tags.write(it)).collect(),
        }
    }
}

impl Tags {
    fn write(&self, (key, value): (Json, Json)) -> String {
        let Self { before_key, after_key, type_marks, padding, close, after_close } = self;
        let (mark, value) = match value.as_str() {
            Some(text) => (type_marks.as_ref().map(|it| it.string), text.to_owned()),
            None => (type_marks.as_ref().map(|it| it.json), json_text(&value)),
        };
        let mark = mark.unwrap_or_default();
        format!("{before_key}{key}{after_key}{mark}{value}{padding}{close}{after_close}")
    }
}
