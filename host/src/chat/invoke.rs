//! Tool calls as `<invoke name="f"><parameter name="k">v</parameter></invoke>`, several of them
//! inside one pair of markers: MiniMax-M2's, and DeepSeek's DSML.
//!
//! DSML has the token [`DSML`] in each tag, and says of each value whether it is a string or JSON.

use super::family::{Arguments, Family, PastIds, Tags, TypeMarks};
use super::json::Json;
use super::literal::parse_literal;
use super::message::ToolCall;
use super::signatures::Signatures;
use super::tool_calls::{ToolCallFormat, each_after, named, value_before};

pub(super) const DSML: &str = "｜DSML｜";

/// Each element's start, up to the value of its `name`, and its end.
pub(super) struct Elements {
    pub invoke: [&'static str; 2],
    pub parameter: [&'static str; 2],
}

pub(super) const MINIMAX_ELEMENTS: Elements = Elements {
    invoke: ["<invoke name=", "</invoke>"],
    parameter: ["<parameter name=", "</parameter>"],
};

pub(super) const DSML_ELEMENTS: Elements = Elements {
    invoke: ["<｜DSML｜invoke name=", "</｜DSML｜invoke>"],
    parameter: ["<｜DSML｜parameter name=", "</｜DSML｜parameter>"],
};

pub(super) const MINIMAX: Family = Family {
    openers: &["<minimax:tool_call>"],
    begin: "<minimax:tool_call>\n",
    before_name: "<invoke name=\"",
    after_name: "\">\n",
    id: None,
    arguments: Arguments::Tagged(&Tags {
        before_key: "<parameter name=\"",
        after_key: "\">",
        type_marks: None,
        padding: "",
        close: MINIMAX_ELEMENTS.parameter[1],
        after_close: "\n",
    }),
    after_arguments: "</invoke>\n",
    between: Some(""),
    end: "</minimax:tool_call>",
    past_ids: PastIds::Any,
};

pub(super) const DEEPSEEK_V32: Family = Family {
    openers: &["<｜DSML｜function_calls>"],
    begin: "\n\n<｜DSML｜function_calls>\n",
    before_name: "<｜DSML｜invoke name=\"",
    arguments: Arguments::Tagged(&Tags {
        before_key: "<｜DSML｜parameter name=\"",
        after_key: "\" string=\"",
        type_marks: Some(TypeMarks { string: "true\">", json: "false\">" }),
        padding: "",
        close: DSML_ELEMENTS.parameter[1],
        after_close: "\n",
    }),
    after_arguments: "</｜DSML｜invoke>\n",
    end: "</｜DSML｜function_calls>",
    past_ids: PastIds::Positional,
    ..MINIMAX
};

pub(super) const DEEPSEEK_V4: Family = Family {
    openers: &["<｜DSML｜tool_calls>"],
    begin: "\n\n<｜DSML｜tool_calls>\n",
    end: "</｜DSML｜tool_calls>",
    ..DEEPSEEK_V32
};

pub(super) const MINIMAX_FORMAT: ToolCallFormat = ToolCallFormat {
    open: MINIMAX.openers[0],
    close: Some(MINIMAX.end),
    inner: &[],
    parse: |body, tools| MINIMAX_ELEMENTS.parse(body, tools),
};

pub(super) const fn dsml_format(family: &Family) -> ToolCallFormat {
    ToolCallFormat {
        open: family.openers[0],
        close: Some(family.end),
        inner: &[DSML],
        parse: |body, tools| DSML_ELEMENTS.parse(body, tools),
    }
}

impl Elements {
    fn parse(&self, body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
        let [open, close] = self.parameter;
        each_after(self.invoke[0], body, |text| {
            let (name, mut rest) = text.split_once('>')?;
            let name = unquoted(name);
            let mut pairs = Vec::new();
            while let Some(parameter) = rest.trim_start().strip_prefix(open) {
                let (attributes, value) = parameter.split_once('>')?;
                let (key, is_string) =
                    attributes.split_once(" string=").unwrap_or((attributes, ""));
                let key = unquoted(key);
                let text;
                (text, rest) = value_before(close, value)?;
                let value = match unquoted(is_string) {
                    "true" => text.into(),
                    "false" => parse_literal(text, 0).unwrap_or_else(|| text.into()),
                    _ => tools.typed(name, key, text, parse_literal(text, 0)),
                };
                pairs.push((key, value));
            }
            let rest = rest.trim_start().strip_prefix(self.invoke[1])?;
            Some((named(name, &Json::from_pairs(pairs), tools)?, rest))
        })
    }
}

/// An attribute's value, in either kind of quotes or none.
fn unquoted(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}
