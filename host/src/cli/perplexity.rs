//! `forebay perplexity`: how well a model predicts a text, scored as `llama-perplexity` does.
//!
//! The text is cut into windows. The first half of each is context, and the second is scored.

use std::path::PathBuf;

use forebay_driver::engine::{BatchEntry, Engine, SequenceId};
use serde_json::json;

use super::flags::ModelFlags;
use super::prompt::{read_text, token_id};
use super::{print, print_json};
use crate::session::TextShare;
use crate::{Error, Options};

/// Tokens that one pass scores.
const OUTPUTS: usize = 32;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The text; - is stdin
    #[arg(required_unless_present = "tokens")]
    text: Option<PathBuf>,
    /// The text as token ids, which need no tokenizer
    #[arg(long, value_name = "1,2,3", conflicts_with = "text", value_delimiter = ',', value_parser = token_id, help_heading = "Scoring")]
    tokens: Vec<u32>,
    /// The tokens in a window
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(3..), help_heading = "Scoring")]
    window: u32,
    /// The most windows to score [default: all that the text fills]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Scoring")]
    windows: Option<u32>,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let (text, window) = (args.text.as_deref().map(read_text).transpose()?, args.window as usize);
    let model = args.model.open()?;
    let (mut tokens, mut opening) = (args.tokens.clone(), Vec::new());
    if let Some(text) = &text {
        let tokenizer = model.tokenizer()?;
        (tokens, opening) = (tokenizer.encode(text)?, tokenizer.encode("")?);
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.vocabulary_size()) {
        let last = model.vocabulary_size() - 1;
        return Err(Error::usage(format!(
            "there is no token {token}\nthe model's ids end at {last}"
        )));
    }
    if tokens.len() < window {
        let path = args.text.as_ref().map_or("--tokens".into(), |path| path.to_string_lossy());
        let count = tokens.len();
        return Err(Error::usage(format!(
            "{path} has {count} tokens, and a window takes {window}\n\
             give a longer text, or a smaller --window"
        )));
    }
    let options = Options {
        outputs: OUTPUTS.min(window) as u32,
        text: TextShare::Vocabulary { prompt_bytes: text.map_or(0, |text| text.len() as u64) },
        ..args.model.options_for(window, Some(0))
    };
    let mut session = model.load(&options.speculation(false))?;
    if session.context() < window {
        let context = session.context();
        return Err(Error::usage(format!(
            "--window is {window}, and the context holds {context} tokens\ntry --window {context}"
        )));
    }

    let (mut surprises, mut logits) = (Vec::new(), vec![0.0; model.vocabulary_size()]);
    let max = args.windows.map_or(usize::MAX, |windows| windows as usize);
    for tokens in tokens.chunks_exact_mut(window).take(max) {
        // A model that opens a text with a token of its own gets it in every window.
        tokens[0] = opening.first().copied().unwrap_or(tokens[0]);
        score(&mut session.engine, tokens, &mut logits, &mut surprises)?;
    }
    let perplexity = (surprises.iter().sum::<f64>() / surprises.len() as f64).exp();
    if args.model.json {
        return print_json(&json!({"perplexity": perplexity, "scored_tokens": surprises.len()}));
    }
    print(format_args!("perplexity {perplexity:.4}, over {} tokens\n", surprises.len()))
}

/// Adds minus the logarithm of the probability of each token after the middle one.
fn score(
    engine: &mut Engine,
    tokens: &[u32],
    logits: &mut [f32],
    surprises: &mut Vec<f64>,
) -> Result<(), Error> {
    let (sequence, middle) = (SequenceId { model: 0, slot: 0 }, tokens.len() / 2);
    engine.roll_back(sequence, 0);
    for tokens in tokens[..middle].chunks(engine.planned().chunk as usize) {
        engine.step(&[BatchEntry { sequence, tokens, outputs: 0 }])?;
    }
    let (fed, predicted) = (&tokens[middle..tokens.len() - 1], &tokens[middle + 1..]);
    for (tokens, predicted) in fed.chunks(OUTPUTS).zip(predicted.chunks(OUTPUTS)) {
        engine.step(&[BatchEntry { sequence, tokens, outputs: tokens.len() }])?;
        for (output, &token) in predicted.iter().enumerate() {
            engine.read_result(output, logits);
            let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let sum: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
            surprises.push(sum.ln() - f64::from(logits[token as usize] - top));
        }
    }
    Ok(())
}
