//! Pre-tokenizers: the regular expressions by which each byte-level BPE splits text into words.
//!
//! A GGUF names its kind in `tokenizer.ggml.pre` and leaves out the patterns. These are the ones in
//! the publishers' tokenizers, under the names that llama.cpp's converter gives them.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

pub(crate) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const WORD_START: &str = r"[^\r\n\p{L}\p{N}]?";

/// DeepSeek LLM's letters: those with a case, less some blocks such as Georgian and the mathematical
/// alphabets.
const CASED_LETTER: &str = concat!(
    r"[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}-\x{588}\x{10c6}-\x{10ff}\x{1c80}-\x{1c8f}",
    r"\x{2d00}-\x{2d2f}\x{a78f}-\x{ab6f}\x{10500}-\x{10bff}\x{10d00}-\x{1189f}",
    r"\x{11900}-\x{1e8ff}]]",
);
/// Its punctuation: ASCII and its full-width forms without the digits, quotes, and CJK stops.
const MARK: &str = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]";

pub(super) const KIMI: &str = "kimi-k2";

pub(crate) struct PreTokenizerKind {
    /// Each splits what the one before it left.
    patterns: Vec<String>,
    /// Whether text is normalised to Unicode NFC first.
    pub nfc: bool,
    pub ignore_merges: bool,
    /// Whether a text starts with the BOS token when the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizerKind {
    pub fn named(kind: &str) -> Option<Self> {
        let plain = |patterns| Self { patterns, nfc: false, ignore_merges: false, adds_bos: false };
        Some(match kind {
            "gpt-2" | "phi-2" => plain(vec![GPT2.into()]),
            "olmo" | "mpt" => Self { nfc: true, ..plain(vec![GPT2.into()]) },
            "smollm" | "refact" | "starcoder" => plain(vec![DIGIT.into(), GPT2.into()]),
            "command-r" | "exaone" => Self { nfc: true, ..plain(vec![DIGIT.into(), GPT2.into()]) },
            "llama-bpe" | "llama3" | "llama-v3" | "lfm2" => {
                Self { ignore_merges: true, adds_bos: true, ..plain(vec![gpt4(THREE_DIGITS)]) }
            }
            "glm4" | "glm5" => Self { ignore_merges: true, ..plain(vec![gpt4(THREE_DIGITS)]) },
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => plain(vec![gpt4(THREE_DIGITS)]),
            "qwen2" | "deepseek-r1-qwen" => Self { nfc: true, ..plain(vec![gpt4(DIGIT)]) },
            "stablelm2" => plain(vec![gpt4(DIGIT)]),
            "qwen35" => Self { nfc: true, ..plain(vec![qwen35()]) },
            "tekken" | "pixtral" => Self {
                ignore_merges: true,
                adds_bos: true,
                ..plain(vec![cased("", "", DIGIT, "/")])
            },
            "gpt-4o" | "llama4" => {
                let pattern = cased("", &format!("{CONTRACTION}?"), THREE_DIGITS, "/");
                Self { ignore_merges: true, ..plain(vec![pattern]) }
            }
            "minimax-m2" => plain(vec![cased("", &format!("{CONTRACTION}?"), THREE_DIGITS, "/")]),
            KIMI => {
                let rest = cased(r"&&[^\p{Han}]", &format!("{CONTRACTION}?"), THREE_DIGITS, "");
                Self { ignore_merges: true, ..plain(vec![format!(r"\p{{Han}}+|{rest}")]) }
            }
            "deepseek-coder" => plain(deepseek(r"\p{L}", r"\p{P}", None, DIGIT)),
            "deepseek-llm" => plain(deepseek(CASED_LETTER, MARK, Some(r"\s+$"), r"\p{N}+")),
            "deepseek-v3" | "joyai-llm" => plain(deepseek_v3()),
            _ => return None,
        })
    }

    /// Splits by the patterns, then spells each word's bytes in GPT-2's alphabet.
    pub fn build(&self) -> tokenizers::Result<PreTokenizerWrapper> {
        let mut components: Vec<PreTokenizerWrapper> = Vec::new();
        for pattern in &self.patterns {
            let pattern = SplitPattern::Regex(pattern.clone());
            components.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        components.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());
        Ok(Sequence::new(components).into())
    }
}

fn gpt4(number: &str) -> String {
    format!(r"{CONTRACTION}|{WORD_START}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// As Qwen2, but combining marks belong to their word.
fn qwen35() -> String {
    let rest = r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*";
    format!("{CONTRACTION}|{WORD_START}{rest}|{SPACES}")
}

/// A word ends where lower case turns to upper. `letters` narrows both classes, and `trailing` may
/// follow punctuation as a line break may.
fn cased(letters: &str, ending: &str, number: &str, trailing: &str) -> String {
    let [upper, lower] = [r"\p{Lu}\p{Lt}", r"\p{Ll}"]
        .map(|case| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{letters}]"));
    let words =
        format!("{WORD_START}{upper}*{lower}+{ending}|{WORD_START}{upper}+{lower}*{ending}");
    format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{trailing}]*|{SPACES}")
}

/// DeepSeek Coder and DeepSeek LLM cut out one kind of word after another.
fn deepseek(letter: &str, mark: &str, spaces: Option<&str>, number: &str) -> Vec<String> {
    let mut patterns = vec![r"[\r\n]".into(), format!(r"\s?{letter}+"), format!(r"\s?{mark}+")];
    patterns.extend(spaces.map(String::from));
    patterns.extend([r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+".into(), number.into()]);
    patterns
}

fn deepseek_v3() -> Vec<String> {
    let han_and_kana = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
    let words = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
    vec![THREE_DIGITS.into(), han_and_kana.into(), format!("{words}|{SPACES}")]
}
