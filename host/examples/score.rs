//! Ranks the endings of a text by their likelihood: `cargo run --release --example score [MODEL]`.

use forebay::{Error, Model, Options, Request};

const CONTEXT: &str = "The capital of France is";
const ENDINGS: [&str; 4] = [" Berlin.", " Paris.", " a banana.", " Madrid."];

/// The logprob of each ending. The context is computed once.
pub fn score(model: &Model, context: &str, endings: &[&str]) -> Result<Vec<f32>, Error> {
    let tokenizer = model.tokenizer()?;
    let options = Options::default().memory(192 << 20).context(512).scoring_rows(16);
    let mut session = model.load(&options)?;
    let first = tokenizer.encode(context)?.len();
    let mut logprobs = Vec::new();
    for ending in endings {
        let prompt = tokenizer.encode(&format!("{context}{ending}"))?;
        let request = Request::new(prompt).score_prompt(first, 0).max_tokens(0);
        let mut scores = session.generate_with(request)?;
        let mut sum = 0.0;
        while let Some(token) = scores.next_token() {
            sum += token?.logprob.expect("a scored token has a logprob");
        }
        logprobs.push(sum);
    }
    Ok(logprobs)
}

fn main() -> Result<(), Error> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    for (ending, logprob) in ENDINGS.iter().zip(score(&Model::open(name)?, CONTEXT, &ENDINGS)?) {
        println!("{logprob:7.2}  {CONTEXT}{ending}");
    }
    Ok(())
}
