//! What a checkpoint says about using its tokenizer: special tokens, stop tokens and chat template.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forebay_checkpoint::{Checkpoint, GgufMetadata, read_json};
use serde_json::Value;

use crate::bpe::Bpe;
use crate::chat::ChatTemplate;
use crate::error::TextError;
use crate::template_limits::MAX_TEMPLATE_BYTES;
use crate::{deepseek, formats};

/// Each special token's name in templates, and in GGUF keys.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

/// A GGUF often names one stop token where `generation_config.json` had several. These are the
/// others, in Llama 3, ChatML, Gemma, Phi-3 and gpt-oss.
const END_OF_TURN_TOKENS: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
];

/// Gemma 4's. A vocabulary with the first has them all.
const GEMMA_4_TURN_ENDS: [&str; 3] = ["<turn|>", "<|tool_response>", "<eos>"];

pub(crate) struct Config {
    pub stop_tokens: Vec<u32>,
    pub template: Option<ChatTemplate>,
    /// The one named `tool_use`.
    pub tool_template: Option<ChatTemplate>,
}

impl Config {
    pub fn read(checkpoint: &Checkpoint, bpe: &Bpe) -> Result<Self, TextError> {
        let mut config = match formats::embedded(checkpoint) {
            Some(metadata) => Self::from_gguf(metadata, bpe),
            None => Self::from_folder(checkpoint.folder(), bpe)?,
        };
        if config.template.is_none() {
            config.template = deepseek::template(checkpoint, bpe)?;
        }
        Ok(config)
    }

    fn from_gguf(metadata: &GgufMetadata, bpe: &Bpe) -> Self {
        let id = |name: &str| {
            u32::try_from(metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?).ok()
        };
        let implied = metadata.is_ollama_gemma3().then_some(formats::GEMMA3_TEMPLATE);
        let default = metadata.string("tokenizer.chat_template").or(implied);
        let for_tools = metadata.string("tokenizer.chat_template.tool_use");
        let [template, tool_template] = [default, for_tools].map(|text| {
            let text = text?;
            let special_tokens = SPECIAL_TOKENS.iter().filter_map(|&(name, key)| {
                Some((name, String::from_utf8_lossy(bpe.piece(id(key)?)).into_owned()))
            });
            Some(ChatTemplate::new(metadata.file().path.clone(), text, special_tokens.collect()))
        });

        // In gpt-oss `<|end|>` closes a message inside the turn.
        let is_inside_turn = |piece: &str| piece == "<|end|>" && bpe.token(b"<|return|>").is_some();
        let turn_ends = END_OF_TURN_TOKENS.iter().filter(|piece| !is_inside_turn(piece));
        let mut stop_tokens: Vec<u32> = ["eos", "eot", "eom"].into_iter().filter_map(id).collect();
        stop_tokens.extend(turn_ends.filter_map(|piece| bpe.token(piece.as_bytes())));
        stop_tokens.extend(GEMMA_4_TURN_ENDS.iter().map_while(|piece| bpe.token(piece.as_bytes())));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Self { stop_tokens, template, tool_template }
    }

    fn from_folder(folder: &Path, bpe: &Bpe) -> Result<Self, TextError> {
        let config = read_or_null(&folder.join("tokenizer_config.json"))?;
        let map = read_or_null(&folder.join("special_tokens_map.json"))?;
        let special_tokens: BTreeMap<_, _> = SPECIAL_TOKENS
            .iter()
            .filter_map(|&(name, _)| {
                let content =
                    |token: &Value| Some(token.as_str().or(token["content"].as_str())?.into());
                Some((name, content(&config[name]).or(content(&map[name]))?))
            })
            .collect();

        let eos =
            special_tokens.get("eos_token").and_then(|eos: &String| bpe.token(eos.as_bytes()));
        let [template, tool_template] = find_templates(folder, &config)?.map(|found| {
            found.map(|(path, text)| ChatTemplate::new(path, &text, special_tokens.clone()))
        });
        Ok(Self { stop_tokens: eos.into_iter().collect(), template, tool_template })
    }
}

/// A template's file, and its text.
type Found = Option<(PathBuf, String)>;

/// The default template, and the one for tools. Looks where transformers does, in its order.
fn find_templates(folder: &Path, config: &Value) -> Result<[Found; 2], TextError> {
    let for_tools = template_file(folder.join("additional_chat_templates/tool_use.jinja"))?;
    if let default @ Some(_) = template_file(folder.join("chat_template.jinja"))? {
        return Ok([default, for_tools]);
    }
    let for_processor = read_or_null(&folder.join("chat_template.json"))?;
    let named = |name: &str| {
        let documents = [(config, "tokenizer_config.json"), (&for_processor, "chat_template.json")];
        documents.into_iter().find_map(|(document, file)| {
            let text = match &document["chat_template"] {
                Value::Array(list) => &list.iter().find(|it| it["name"] == name)?["template"],
                Value::Object(by_name) => by_name.get(name)?,
                single => (name == "default").then_some(single)?,
            };
            Some((folder.join(file), text.as_str()?.to_owned()))
        })
    };
    Ok([named("default"), for_tools.or_else(|| named("tool_use"))])
}

pub(crate) fn template_file(path: PathBuf) -> Result<Found, TextError> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let text = match path.is_file() {
        true => read_template(&path),
        false => Err(io::Error::other("not a regular file")),
    };
    match text {
        Ok(text) => Ok(Some((path, text))),
        Err(cause) => Err(TextError::Unreadable { path, reason: cause.to_string() }),
    }
}

/// Of a template that is too long, only enough to show that it is.
fn read_template(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_TEMPLATE_BYTES as u64 + 1).read_to_end(&mut bytes)?
        > MAX_TEMPLATE_BYTES
    {
        return Ok(String::from_utf8_lossy(&bytes).into_owned());
    }
    String::from_utf8(bytes).map_err(io::Error::other)
}

pub(crate) fn read_or_null(path: &Path) -> Result<Value, TextError> {
    Ok(read_json(path).map_err(TextError::unreadable)?.unwrap_or_default())
}
