//! `forebay serve`: a server for OpenAI's and Anthropic's APIs.

use std::net::TcpListener;
use std::time::Duration;

use forebay_os::{platform, signals};
use forebay_shared::size::{KIB, MIB, Size};
use serde_json::json;

use super::answer_flags::TurnFlags;
use super::console::{note, print_json};
use super::flags::ModelFlags;
use super::sampling_flags::SamplingSource;
use super::server_log;
use crate::chat::ChatCodec;
use crate::server::{self, Defaults, Origin, Settings, StartError};
use crate::session::budget::default_memory;
use crate::{Error, Options, Sampling};

/// By default a request may be one part in this many of the budget, since parsing it takes far
/// more.
const REQUEST_SHARE: u64 = 4096;
/// A coding agent's first request has about 100 KB. The smallest default heap parses this much.
const MIN_DEFAULT_BODY_BYTES: u64 = 192 * KIB;

#[derive(Debug, clap::Args)]
#[command(after_help = r#"The flags under Answer apply where a request does not say.

Examples:
  forebay serve HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB
  curl localhost:8080/v1/chat/completions -d '{"messages": [{"role": "user", "content": "Hi"}]}'"#)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,

    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080, help_heading = "Server")]
    port: u16,
    /// Ask for this key, as a bearer token or in x-api-key, everywhere but at /health [default: $FOREBAY_API_KEY]
    #[arg(long, value_name = "KEY", help_heading = "Server")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let the web pages of this origin call the server; * is every origin. May be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', help_heading = "Server")]
    cors: Vec<Origin>,
    /// Write no line to stderr for each request
    #[arg(long, help_heading = "Server")]
    no_request_log: bool,
    /// The batch size: the requests that are answered at once
    #[arg(long, value_name = "N", default_value_t = 8, help_heading = "Server")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    parallel: u32,
    /// The fewest prompt tokens that one pass scores, for `echo` with `logprobs` [default: as many as slow nothing else]
    #[arg(long, value_name = "N", help_heading = "Server")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=512))]
    scoring_rows: Option<u32>,
    /// The requests that may wait; further ones get 429
    #[arg(long, value_name = "N", default_value_t = 16, help_heading = "Server")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=512))]
    queue: u32,
    /// The largest request; a larger one gets 413 [default: 1/4096 of the memory, 192 KiB to 4 MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Server")]
    max_request: Option<Size>,
    /// How long a response may be silent before a keep-alive is sent
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds, help_heading = "Server")]
    keep_alive: Duration,

    #[command(flatten)]
    turn: TurnFlags,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.001 to 86400")
}

fn timeout_scale() -> Result<u32, Error> {
    const NAME: &str = "FOREBAY_TIMEOUT_SCALE";
    let Some(text) = std::env::var_os(NAME).filter(|text| !text.is_empty()) else { return Ok(1) };
    let scale = text.to_str().and_then(|text| text.parse().ok());
    scale.filter(|scale| (1..=1000).contains(scale)).ok_or_else(|| {
        Error::usage(format!("{NAME} is `{}`\ngive a whole number from 1 to 1000", text.display()))
    })
}

fn explain(error: StartError) -> Error {
    match error {
        StartError::OpenFiles { limit, needed } => Error::usage(format!(
            "a limit of {limit} open files leaves the server no connections\n\
             raise it with `ulimit -n {needed}`, or more"
        )),
        StartError::System { part, source } => Error::file("start", part)(source),
    }
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    // What one thread frees must serve the others, or the heap's count would understate its pages.
    platform::use_one_malloc_arena();
    let answer = &args.turn.answer;
    answer.sampling.check()?;
    let bound = TcpListener::bind((args.host.as_str(), args.port));
    let bound = bound.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = bound.map_err(|error| {
        let cause = std::io::Error::other(format!("{error}\nchoose another --host or --port"));
        Error::file("listen on", format!("{}:{}", args.host, args.port))(cause)
    })?;
    let model = args.model.open()?;
    let as_openai = Sampling::default().temperature(1.0);
    let defaults = Defaults {
        sampling: answer.sampling.resolve(&model, as_openai, SamplingSource::Builtin)?,
        max_tokens: answer.max_tokens,
        thinking: answer.thinking(),
    };
    let options = args.turn.options(&args.model)?;

    let memory = options.memory.map_or_else(default_memory, Ok)?;
    let affordable = (memory / REQUEST_SHARE).clamp(64 * KIB, 4 * MIB);
    let max_request = args.max_request.map(|size| size.0.min(u32::MAX.into()));
    let inherited_key =
        std::env::var_os("FOREBAY_API_KEY").map(|key| key.to_string_lossy().into_owned());
    let settings = Settings {
        model_name: if args.model.model.exists() {
            model.name().to_owned()
        } else {
            args.model.model.display().to_string()
        },
        api_key: args.api_key.clone().or(inherited_key.filter(|key| !key.is_empty())),
        cors_origins: args.cors.clone(),
        permits: (args.parallel + args.queue) as usize,
        max_request_bytes: max_request.unwrap_or(affordable),
        max_body_bytes: max_request.unwrap_or(affordable.max(MIN_DEFAULT_BODY_BYTES)),
        keep_alive: args.keep_alive,
        timeout_scale: timeout_scale()?,
        defaults,
        logs_requests: !args.no_request_log,
        log: server_log::note,
    };
    let options = options.sequences(args.parallel).scoring(true).reserve(settings.reserved_bytes());
    let options = args.scoring_rows.into_iter().fold(options, Options::scoring_rows);
    let options =
        options.on_warning(|warning| server_log::note(format_args!("warning: {warning}")));
    let codec = ChatCodec::new(model.tokenizer()?, &model.description().stop_tokens);
    let _ = signals::catch_stop_requests();
    let mut session = model.load(&options)?;
    super::engine::note_choice(&session);
    super::routing::note_settings(&session.model);
    super::mtp::note_use(&session.mtp);
    let mtp = super::mtp::json(&session.mtp);
    session.warm_up()?;

    let url = format!("http://{address}");
    let context = session.context();
    let name = settings.model_name.clone();
    let placement = format!("{} in {}", session.residency(), Size(session.memory()));
    let is_open_to_all = !address.ip().is_loopback() && settings.api_key.is_none();
    let is_open_to_pages = args.cors.iter().any(Origin::is_any) && settings.api_key.is_none();
    server_log::start()?;
    let server = server::start(listener, session, codec, settings).map_err(explain)?;
    server_log::flush();
    note(format_args!("{name}: {placement}, context {context}\nlistening on {url}"));
    if is_open_to_pages {
        note("warning: any web page can use the model; --api-key asks for a key");
    }
    if is_open_to_all {
        note(
            "warning: anyone who can reach this address can use the model; --api-key asks for a key",
        );
    }
    if args.model.json {
        print_json(&json!({"url": url, "model": name, "context": context, "mtp": mtp}))?;
    }
    let outcome = server.run();
    server_log::flush();
    outcome
}
