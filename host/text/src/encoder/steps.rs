//! Translates a tokenizer's components into the steps of a pipeline.

use std::collections::BTreeMap;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    AddedToken, NormalizedString, Normalizer, NormalizerWrapper, PreTokenizerWrapper,
    SplitDelimiterBehavior,
};
use unicode_categories::UnicodeCategories;

use super::Stage;
use super::added::AddedTokens;
use super::pattern::Regex;
use super::rewrite::{ByteLevel, NormalForm, PrefixRule, Prepend, Replace};
use super::split::{Delimiter, Split};
use crate::formats::GPT2_PATTERN;

pub(crate) enum Step {
    Added(AddedTokens),
    Normalize(NormalForm),
    Prepend(String, PrefixRule),
    Replace(Replace),
    Split(Split),
    ByteLevel,
}

impl Step {
    pub(super) fn start(&self) -> Box<dyn Stage + '_> {
        match self {
            Self::Added(tokens) => Box::new(tokens.start()),
            Self::Normalize(form) => Box::new(*form),
            Self::Prepend(prefix, rule) => {
                Box::new(Prepend { prefix, rule: *rule, is_inside_word: false })
            }
            Self::Replace(replace) => Box::new(*replace),
            Self::Split(split) => split.start(),
            Self::ByteLevel => Box::new(ByteLevel),
        }
    }

    fn split(delimiter: Delimiter, behavior: SplitDelimiterBehavior) -> Self {
        Self::Split(Split { delimiter, behavior, invert: false })
    }
}

/// Each step is a level of recursion. Real tokenizers have under ten.
const MAX_STEPS: usize = 32;

/// `None` if a component has no step.
pub(super) fn of(
    added: &[(u32, AddedToken)],
    normalizer: Option<&NormalizerWrapper>,
    pre_tokenizer: Option<&PreTokenizerWrapper>,
) -> Option<Vec<Step>> {
    // Of two tokens with one text, the later counts.
    let by_content: BTreeMap<_, _> = added.iter().map(|it| (it.1.content.as_str(), it)).collect();
    let mut raw = Vec::new();
    let mut normalized = Vec::new();
    for (id, token) in by_content.into_values().filter(|(_, token)| !token.content.is_empty()) {
        let mut text = NormalizedString::from(token.content.as_str());
        if let Some(normalizer) = normalizer.filter(|_| token.normalized) {
            normalizer.normalize(&mut text).ok()?;
        }
        let list = if token.normalized { &mut normalized } else { &mut raw };
        list.push((text.get().to_owned(), *id, token));
    }

    let mut steps = Vec::new();
    add_tokens(&raw, &mut steps)?;
    normalizer.map_or(Some(()), |it| add_normalizer(it, &mut steps))?;
    add_tokens(&normalized, &mut steps)?;
    let mut splitting = Vec::new();
    pre_tokenizer.map_or(Some(()), |it| add_pre_tokenizer(it, &mut splitting))?;
    steps.extend(splitting);
    (steps.len() <= MAX_STEPS).then_some(steps)
}

fn add_tokens(tokens: &[(String, u32, &AddedToken)], steps: &mut Vec<Step>) -> Option<()> {
    if !tokens.is_empty() {
        steps.push(Step::Added(AddedTokens::new(tokens)?));
    }
    Some(())
}

fn add_normalizer(normalizer: &NormalizerWrapper, steps: &mut Vec<Step>) -> Option<()> {
    let step = match normalizer {
        NormalizerWrapper::Sequence(all) => {
            return all.as_ref().iter().try_for_each(|it| add_normalizer(it, steps));
        }
        NormalizerWrapper::NFC(_) => Step::Normalize(NormalForm::Nfc),
        NormalizerWrapper::NFKC(_) => Step::Normalize(NormalForm::Nfkc),
        NormalizerWrapper::Prepend(it) if !it.prepend.is_empty() => {
            Step::Prepend(it.prepend.clone(), PrefixRule::Always)
        }
        NormalizerWrapper::Replace(replace) => {
            // Its pattern is a private field.
            let fields = serde_json::to_value(replace).ok()?;
            let from = fields["pattern"]["String"].as_str()?.parse().ok()?;
            Step::Replace(Replace { from, to: replace.content.parse().ok()? })
        }
        _ => return None,
    };
    steps.push(step);
    Some(())
}

fn add_pre_tokenizer(pre_tokenizer: &PreTokenizerWrapper, steps: &mut Vec<Step>) -> Option<()> {
    use SplitDelimiterBehavior::{Contiguous, Isolated, MergedWithNext};
    let regex = |pattern: &str| Some(Delimiter::Regex(Box::new(Regex::new(pattern)?)));
    if steps.len() > MAX_STEPS {
        return None;
    }
    match pre_tokenizer {
        PreTokenizerWrapper::Sequence(all) => {
            all.as_ref().iter().try_for_each(|it| add_pre_tokenizer(it, steps))?;
        }
        PreTokenizerWrapper::Split(split) => {
            let delimiter = match &split.pattern {
                SplitPattern::Regex(pattern) if pattern == r"\s+$" => Delimiter::TrailingSpace,
                SplitPattern::Regex(pattern) => regex(pattern)?,
                SplitPattern::String(text) => match text.parse() {
                    Ok(character) => Delimiter::Character(character),
                    Err(_) => regex(&regex_syntax::escape(text))?,
                },
            };
            let behavior = split.behavior;
            steps.push(Step::Split(Split { delimiter, behavior, invert: split.invert }));
        }
        PreTokenizerWrapper::Digits(digits) => {
            let behavior = if digits.individual_digits { Isolated } else { Contiguous };
            steps.push(Step::split(Delimiter::Class(char::is_numeric), behavior));
        }
        PreTokenizerWrapper::Punctuation(punctuation) => {
            let class = |it: char| it.is_ascii_punctuation() || it.is_punctuation();
            steps.push(Step::split(Delimiter::Class(class), punctuation.behavior));
        }
        PreTokenizerWrapper::ByteLevel(byte_level) => {
            if byte_level.add_prefix_space {
                steps.push(Step::Prepend(" ".into(), PrefixRule::IfMissing));
            }
            if byte_level.use_regex {
                steps.push(Step::split(regex(GPT2_PATTERN)?, Isolated));
            }
            steps.push(Step::ByteLevel);
        }
        PreTokenizerWrapper::Metaspace(metaspace) => {
            let rule = match metaspace.prepend_scheme {
                PrependScheme::Always => Some(PrefixRule::IfMissing),
                PrependScheme::First if steps.is_empty() => Some(PrefixRule::IfMissingAtStart),
                // After a split, only offsets tell which word is the first.
                PrependScheme::First => return None,
                PrependScheme::Never => None,
            };
            let to = metaspace.get_replacement();
            steps.push(Step::Replace(Replace { from: ' ', to }));
            steps.extend(rule.map(|rule| Step::Prepend(to.into(), rule)));
            if metaspace.split {
                steps.push(Step::split(Delimiter::Character(to), MergedWithNext));
            }
        }
        _ => return None,
    }
    Some(())
}
