//! Makes a model call a tool, and gives it the result.
//!
//! `cargo run --release --example tools -- MODEL`

use forebay::chat::{ChatCodec, ChatMessage, Conversation, Limits, ReplyDelta, Tool, ToolChoice};
use forebay::{Error, GrammarOptions, Model, Options, Request, Session};

const TOWN: &str = r#"{"type": "object", "required": ["town"],
    "properties": {"town": {"type": "string", "maxLength": 40}}}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(std::env::args().nth(1).ok_or("give the path of a model")?)?;
    let codec = ChatCodec::new(model.tokenizer()?, model.stop_tokens());
    let mut session = model.load(&Options::default())?;

    let mut conversation = Conversation::new(vec![ChatMessage::user("Is it raining in Oslo?")]);
    conversation.tools.push(Tool::new("weather", "The weather in a town", TOWN)?.strict(true));
    conversation.tool_choice = ToolChoice::Required;
    let asked = answer(&codec, &mut session, &conversation)?;

    conversation.messages.push(asked.clone());
    for call in asked.tool_calls {
        println!("{}({})", call.name, call.arguments);
        conversation.messages.push(ChatMessage::tool(call.id, "Rain, 9 degrees"));
    }
    conversation.tool_choice = ToolChoice::None;
    println!("{}", answer(&codec, &mut session, &conversation)?.content);
    Ok(())
}

fn answer(
    codec: &ChatCodec,
    session: &mut Session,
    conversation: &Conversation,
) -> Result<ChatMessage, Error> {
    let mut encoded = codec.encode(conversation, Limits::NONE)?;
    let mut request = Request::new(encoded.prompt).stop_at(codec.stop_tokens()).max_tokens(64);
    if let Some(grammar) = encoded.grammar {
        let mut options = GrammarOptions::default();
        options.stop_tokens = codec.stop_tokens().to_vec();
        options.continues_text = encoded.continues_text;
        request = request.processor(grammar.compile(codec.tokenizer(), &options)?);
    }

    let mut deltas = Vec::new();
    for token in session.generate_with(request)? {
        deltas.extend(encoded.reply.push(token?));
        if encoded.reply.is_stopped() {
            break;
        }
    }
    deltas.extend(encoded.reply.finish());

    let mut message = ChatMessage::assistant("");
    for delta in deltas {
        match delta {
            ReplyDelta::Content(text) => message.content += &text,
            ReplyDelta::Reasoning(text) => *message.reasoning.get_or_insert_default() += &text,
            ReplyDelta::ToolCall(call) => message.tool_calls.push(call),
        }
    }
    Ok(message)
}
