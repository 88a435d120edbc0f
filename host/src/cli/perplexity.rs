//! `forebay perplexity`: how well a model predicts a text, scored as `llama-perplexity` does.
//!
//! The text is cut into sequences of `--window` tokens. Only the second half of each is
//! scored, so that every scored token has context.

use std::path::PathBuf;

use forebay_driver::engine::{BatchEntry, Engine};
use forebay_text::{Limits, Overflow};
use serde_json::json;

use super::console::{note, print, print_json};
use super::flags::ModelFlags;
use super::prompt::{as_usage, token_id};
use super::prompt_file::PromptFile;
use super::routing::{self, RoutingReport};
use crate::sampler::check_finite;
use crate::scheduler::SequenceSlot;
use crate::session::budget::text_room;
use crate::{Error, Options};

/// Tokens that one step scores.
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
    /// The tokens in each of the sequences that the text is cut into
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(3..), help_heading = "Scoring")]
    window: u32,
    /// The most sequences to score [default: all that the text fills]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Scoring")]
    windows: Option<u32>,
}

#[derive(Default)]
struct Losses {
    sum: f64,
    count: usize,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let text = args.text.as_deref().map(PromptFile::open).transpose()?;
    let length = args.window as usize;
    let model = args.model.open()?;
    let mut tokens = args.tokens.clone();
    let mut bos = None;
    let max = args.windows.map_or(usize::MAX, |windows| windows as usize);
    if let Some(text) = text {
        let tokenizer = model.tokenizer()?;
        let bytes = text_room(args.model.options().memory)?;
        let limits = Limits::new(max.saturating_mul(length), bytes);
        tokens = tokenizer.0.encode_stream(text, limits, Overflow::KeepStart).map_err(as_usage)?;
        bos = tokenizer.encode("")?.first().copied();
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.vocabulary_size()) {
        let last = model.vocabulary_size() - 1;
        return Err(Error::usage(format!(
            "there is no token {token}\nthe model's ids end at {last}"
        )));
    }
    if tokens.len() < length {
        let path = args.text.as_ref().map_or("--tokens".into(), |path| path.to_string_lossy());
        let count = tokens.len();
        return Err(Error::usage(format!(
            "{path} has {count} tokens, and --window is {length}\n\
             give a longer text, or a smaller --window"
        )));
    }
    let options = Options {
        min_outputs: OUTPUTS.min(length) as u32,
        reserved_bytes: size_of_val(tokens.as_slice()) as u64,
        ..args.model.options_for(length, Some(0))
    };
    let mut session = model.load(&options.vocabulary_only(0).speculation(false))?;
    super::engine::note_choice(&session);
    if session.context() < length {
        let context = session.context();
        return Err(Error::usage(format!(
            "--window is {length}, and the context holds {context} tokens\ntry --window {context}"
        )));
    }

    let mut losses = Losses::default();
    let mut logits = vec![0.0; model.vocabulary_size()];
    for tokens in tokens.chunks_exact_mut(length).take(max) {
        // A model that has a BOS token gets it in every sequence.
        tokens[0] = bos.unwrap_or(tokens[0]);
        score(&mut session.engine, tokens, &mut logits, &mut losses)?;
    }
    let perplexity = (losses.sum / losses.count as f64).exp();
    let report = RoutingReport::of(&session);
    report.iter().for_each(note);
    if args.model.json {
        let mut whole = json!({"perplexity": perplexity, "scored_tokens": losses.count});
        whole[routing::JSON_KEY] = report.as_ref().map(RoutingReport::json).into();
        return print_json(&whole);
    }
    print(format_args!("perplexity {perplexity:.4}, over {} tokens\n", losses.count))
}

/// Adds the negative log-likelihood of each token after the middle one.
fn score(
    engine: &mut Engine,
    tokens: &[u32],
    logits: &mut [f32],
    losses: &mut Losses,
) -> Result<(), Error> {
    let sequence = SequenceSlot::FIRST.sequence();
    let middle = tokens.len() / 2;
    engine.roll_back(sequence, 0);
    for tokens in tokens[..middle].chunks(engine.planned().chunk as usize) {
        engine.step(&[BatchEntry::new(sequence, tokens, 0)])?;
    }
    let inputs = &tokens[middle..tokens.len() - 1];
    let predicted = &tokens[middle + 1..];
    for (tokens, predicted) in inputs.chunks(OUTPUTS).zip(predicted.chunks(OUTPUTS)) {
        engine.step(&[BatchEntry::new(sequence, tokens, tokens.len())])?;
        for (output, &token) in predicted.iter().enumerate() {
            engine.read_result(output, logits);
            check_finite(logits)?;
            let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let sum: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
            losses.sum += sum.ln() - f64::from(logits[token as usize] - top);
            losses.count += 1;
        }
    }
    Ok(())
}
