//! Has a model call a tool, with arguments that are held to its schema, and answer from the result:
//! `cargo run --release --example tools [MODEL]`.

use forebay::chat::{ChatCodec, ChatMessage, Conversation, Limits, ReplyDelta, Tool, ToolChoice};
use forebay::{Error, GrammarOptions, Model, Options, Request, Session};

const TOWN: &str = r#"{
    "type": "object",
    "properties": {"town": {"enum": ["Oslo", "Rome"]}},
    "required": ["town"]
}"#;
/// What a grammar may take of the memory.
const GRAMMAR_BYTES: usize = 8 << 20;

/// The assistant's next message.
fn reply(
    session: &mut Session,
    codec: &ChatCodec,
    conversation: &Conversation,
) -> Result<ChatMessage, Error> {
    let mut encoded = codec.encode(conversation, Limits::NONE)?;
    let mut request = Request::new(encoded.prompt).stop_at(codec.stop_tokens()).max_tokens(100);
    if let Some(grammar) = encoded.grammar {
        let mut options = GrammarOptions::default();
        options.stop_tokens = codec.stop_tokens().to_vec();
        options.continues_text = encoded.continues_text;
        options.max_bytes = GRAMMAR_BYTES;
        request = request.processor(grammar.compile(codec.tokenizer(), &options)?);
    }

    let mut deltas = Vec::new();
    for token in session.generate_with(request)? {
        deltas.extend(encoded.reply.push(token?));
        if encoded.reply.is_stopped() {
            break;
        }
    }
    let mut message = ChatMessage::assistant("");
    for delta in deltas.into_iter().chain(encoded.reply.finish()) {
        match delta {
            ReplyDelta::Content(text) => message.content += &text,
            ReplyDelta::ToolCall(call) => message.tool_calls.push(call),
            ReplyDelta::Reasoning(text) => *message.reasoning.get_or_insert_default() += &text,
            _ => {}
        }
    }
    Ok(message)
}

/// The question, the call, its result, and the answer.
pub fn ask(model: &Model, question: &str) -> Result<Vec<ChatMessage>, Error> {
    let codec = ChatCodec::new(model.tokenizer()?, model.stop_tokens());
    let options = Options::default().memory(192 << 20).context(2048).reserve(GRAMMAR_BYTES as u64);
    let mut session = model.load(&options)?;

    let mut conversation = Conversation::new(vec![ChatMessage::user(question)]);
    conversation.tools.push(Tool::new("weather", "The weather in a town", TOWN)?.strict(true));
    conversation.tool_choice = ToolChoice::Required;
    conversation.one_call_at_most = true;
    let calling = reply(&mut session, &codec, &conversation)?;
    conversation.messages.push(calling.clone());
    for call in calling.tool_calls {
        let weather = if call.arguments.contains("Oslo") { "It is raining." } else { "It is dry." };
        conversation.messages.push(ChatMessage::tool(call.id, weather));
    }

    conversation.tool_choice = ToolChoice::None;
    let answer = reply(&mut session, &codec, &conversation)?;
    conversation.messages.push(answer);
    Ok(conversation.messages)
}

fn main() -> Result<(), Error> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    for message in ask(&Model::open(name)?, "What is the weather in Oslo?")? {
        println!("{:?}: {}", message.role, message.content);
        message.tool_calls.iter().for_each(|call| println!("  {}({})", call.name, call.arguments));
    }
    Ok(())
}
