//! Answers a question with a 269 MB model in 192 MiB.

use forebay::{Message, Model, Options, Sampling};

fn main() -> Result<(), forebay::Error> {
    let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let tokenizer = model.tokenizer()?;
    let prompt = tokenizer.encode_chat(&[Message::user("Why is the sky blue?")])?;
    let mut session = model.load(&Options::default().memory(192 << 20))?;
    let mut decoder = tokenizer.vocabulary().decoder();
    for token in session.generate(&prompt, Sampling::default())?.take(64) {
        print!("{}", decoder.push(token?));
    }
    println!("{}", decoder.finish());
    Ok(())
}
