//! A chat template for DeepSeek-V3.2 and V4, which are published with a Python script in place of one.
//!
//! The script is never run. It holds the text that introduced tools in training, and that is read
//! from it. A checkpoint that has no script gets [`OWN_TOOLS_TEXT`].

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use forebay_checkpoint::Checkpoint;

use crate::bpe::Bpe;
use crate::chat::ChatTemplate;
use crate::config::{read_or_null, template_file};
use crate::error::TextError;

const DSML: &str = "｜DSML｜";

/// With the fields that the scripts' texts have.
const OWN_TOOLS_TEXT: &str = r#"## Tools

To call functions, end your answer with one block in this form, and wait for their results:

<{dsml_token}{block}
<{dsml_token}invoke name="a function">
<{dsml_token}parameter name="a text parameter" string="true">its text</{dsml_token}parameter>
<{dsml_token}parameter name="any other parameter" string="false">its JSON</{dsml_token}parameter>
</{dsml_token}invoke>
</{dsml_token}{block}

These functions exist:

{tool_schemas}
"#;

struct Version {
    model_type: &'static str,
    architecture: &'static str,
    script: &'static str,
    /// The script's constant that holds the text for tools.
    constant: &'static str,
    /// The end of the tag around a message's calls.
    block: &'static str,
    is_v4: bool,
}

const VERSIONS: [Version; 2] = [
    Version {
        model_type: "deepseek_v32",
        architecture: "deepseek32",
        script: "encoding/encoding_dsv32.py",
        constant: "TOOLS_SYSTEM_TEMPLATE",
        block: "function_calls>",
        is_v4: false,
    },
    Version {
        model_type: "deepseek_v4",
        architecture: "deepseek4",
        script: "encoding/encoding_dsv4.py",
        constant: "TOOLS_TEMPLATE",
        block: "tool_calls>",
        is_v4: true,
    },
];

/// `None` for any other model.
pub(crate) fn template(
    checkpoint: &Checkpoint,
    bpe: &Bpe,
) -> Result<Option<ChatTemplate>, TextError> {
    if bpe.token(DSML.as_bytes()).is_none() {
        return Ok(None);
    }
    let Some(version) = Version::of(checkpoint)? else { return Ok(None) };
    let Version { block, is_v4, .. } = version;
    let (path, tools_text) = match template_file(checkpoint.folder().join(version.script))? {
        Some((path, script)) => (path, string_constant(&script, version.constant)),
        None => {
            (checkpoint.files()[0].path.clone(), Some(OWN_TOOLS_TEXT.replace("{block}", block)))
        }
    };
    let source = format!(
        "{{%- set is_v4 = {is_v4} %}}{{%- set block = '{block}' %}}{}",
        include_str!("template.jinja")
    );
    let constants = tools_text.as_deref().and_then(around_schemas).unwrap_or_default();
    Ok(Some(ChatTemplate::new(path, &source, constants)))
}

impl Version {
    fn of(checkpoint: &Checkpoint) -> Result<Option<&'static Self>, TextError> {
        if let Some(metadata) = checkpoint.gguf() {
            let architecture = metadata.string("general.architecture");
            return Ok(VERSIONS.iter().find(|it| architecture == Some(it.architecture)));
        }
        let config = read_or_null(&checkpoint.folder().join("config.json"))?;
        Ok(VERSIONS.iter().find(|it| config["model_type"] == it.model_type))
    }
}

/// The value of `name = """.."""`, unless it has escapes.
fn string_constant(script: &str, name: &str) -> Option<String> {
    const QUOTES: &str = r#"""""#;
    let (_, rest) = script.split_once(&format!("\n{name} = {QUOTES}"))?;
    let (text, _) = rest.split_once(QUOTES)?;
    (!text.contains('\\')).then(|| text.replace("\r\n", "\n"))
}

/// The template's variables for the text before the tools' schemas and after them. `None` if the text
/// has a field that is not known.
fn around_schemas(text: &str) -> Option<BTreeMap<&'static str, String>> {
    let text = text
        .replace("{dsml_token}", DSML)
        .replace("{thinking_start_token}", "<think>")
        .replace("{thinking_end_token}", "</think>");
    let (before, after) = text.split_once("{tool_schemas}")?;
    let parts = [("before_schemas", before), ("after_schemas", after)];
    parts
        .into_iter()
        .map(|(name, part)| (!part.contains('{')).then(|| (name, part.into())))
        .collect()
}
