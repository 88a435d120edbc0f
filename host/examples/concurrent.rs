//! Answers several questions in one batch: `cargo run --release --example concurrent [MODEL]`.

use forebay::{Error, Message, Model, Options, Request, Sampling};

const QUESTIONS: [&str; 3] = ["Why is the sky blue?", "Name a fruit.", "What is a prime number?"];

/// Each question with its answer, in the order in which they finish.
pub fn answer_all(model: &Model) -> Result<Vec<(&'static str, String)>, Error> {
    let tokenizer = model.tokenizer()?;
    let options = Options::default().memory(192 << 20).context(512).sequences(2);
    let mut session = model.load(&options)?;
    let sampling = Sampling::default().temperature(0.7).min_p(0.05).repetition_penalty(1.1).seed(1);

    let mut waiting = QUESTIONS.into_iter().peekable();
    let mut running = Vec::new();
    let mut answers = Vec::new();
    while answers.len() < QUESTIONS.len() {
        while let Some(question) = waiting.next_if(|_| session.has_room()) {
            let prompt = tokenizer.encode_chat(&[Message::user(question)])?;
            let request = Request::new(prompt).sampling(sampling).max_tokens(24);
            running.push((question, session.submit(request)?));
        }
        session.step()?;
        for (question, id) in std::mem::take(&mut running) {
            // A caller that streams would show each token here.
            while session.next_token(id)?.is_some() {}
            if session.finish(id)?.is_none() {
                running.push((question, id));
                continue;
            }
            let mut decoder = tokenizer.vocabulary().decoder();
            let text: String = session.answer(id)?.iter().map(|&id| decoder.push(id)).collect();
            answers.push((question, text + &decoder.finish()));
            session.release(id)?;
        }
    }
    Ok(answers)
}

fn main() -> Result<(), Error> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    for (question, answer) in answer_all(&Model::open(name)?)? {
        println!("> {question}\n{answer}\n");
    }
    Ok(())
}
