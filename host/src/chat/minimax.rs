//! MiniMax-M2's tool calls: `<invoke name="f"><parameter name="k">v</parameter></invoke>`, several
//! of them inside one pair of markers.

use super::family::{Arguments, Family, PastIds, Tags};
use super::json::Json;
use super::message::ToolCall;
use super::signatures::Signatures;
use super::tool_calls::{ToolCallFormat, each_after, literal, named, value_before};

pub(super) const OPEN: &str = "<minimax:tool_call>";
const CLOSE: &str = "</minimax:tool_call>";
pub(super) const INVOKE: [&str; 2] = ["<invoke name=", "</invoke>"];
pub(super) const PARAMETER: [&str; 2] = ["<parameter name=", "</parameter>"];

pub(super) const FAMILY: Family = Family {
    openers: &[OPEN],
    begin: "<minimax:tool_call>\n",
    before_name: "<invoke name=\"",
    after_name: "\">\n",
    id: None,
    arguments: Arguments::Tagged(&Tags {
        before_key: "<parameter name=\"",
        after_key: "\">",
        padding: "",
        close: PARAMETER[1],
        after_close: "\n",
    }),
    after_arguments: "</invoke>\n",
    between: Some(""),
    end: CLOSE,
    past_ids: PastIds::Any,
};

pub(super) const FORMAT: ToolCallFormat =
    ToolCallFormat { open: OPEN, close: Some(CLOSE), inner: &[], parse };

fn parse(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    each_after(INVOKE[0], body, |text| {
        let (name, mut rest) = attribute(text)?;
        let mut pairs = Vec::new();
        while let Some(parameter) = rest.trim_start().strip_prefix(PARAMETER[0]) {
            let (key, value) = attribute(parameter)?;
            let text;
            (text, rest) = value_before(PARAMETER[1], value)?;
            pairs.push((key, tools.typed(name, key, text, literal(text, 0))));
        }
        let rest = rest.trim_start().strip_prefix(INVOKE[1])?;
        Some((named(name, &Json::from_pairs(pairs), tools)?, rest))
    })
}

/// A tag's name, in either kind of quotes or none, and the text after the tag.
fn attribute(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text.split_once('>')?;
    Some((name.trim().trim_matches(['"', '\'']), rest))
}
