//! Forces the start of an answer, and keeps a letter out of the rest:
//! `cargo run --release --example logits_hook [MODEL]`.

use std::collections::VecDeque;

use forebay::{
    Error, LogitsProcessor, Message, Model, Options, ProcessorError, Request, Sampling, Vocabulary,
};

struct Lipogram {
    vocabulary: Vocabulary,
    letter: u8,
    /// What is left of the answer's fixed start.
    start: VecDeque<u32>,
}

impl LogitsProcessor for Lipogram {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        for (token, logit) in (0..).zip(logits) {
            let bytes = self.vocabulary.printed(token);
            if bytes.iter().any(|byte| byte.eq_ignore_ascii_case(&self.letter)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), ProcessorError> {
        self.start.pop_front();
        Ok(())
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        self.start.iter().copied().collect()
    }
}

/// An answer that begins with `start` and has no `letter`.
pub fn lipogram(model: &Model, start: &str, letter: u8) -> Result<String, Error> {
    let tokenizer = model.tokenizer()?;
    let prompt = tokenizer.encode_chat(&[Message::user("Tell me about cats.")])?;
    // A text's encoding may begin with a BOS token, which an answer does not.
    let start = tokenizer.encode(start)?.split_off(tokenizer.encode("")?.len()).into();
    let hook = Lipogram { vocabulary: tokenizer.vocabulary(), letter, start };
    let sampling = Sampling::default().repetition_penalty(1.2);
    let request = Request::new(prompt).sampling(sampling).processor(hook).max_tokens(32);

    let mut session = model.load(&Options::default().memory(192 << 20).context(512))?;
    let mut decoder = tokenizer.vocabulary().decoder();
    let mut text = String::new();
    for token in session.generate_with(request)? {
        text += &decoder.push(token?);
    }
    Ok(text + &decoder.finish())
}

fn main() -> Result<(), Error> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    println!("{}", lipogram(&Model::open(name)?, "A cat is", b'e')?);
    Ok(())
}
